"""A job's figures once its warm-up is left out, for reports and MLflow's pages alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol, TypeVar

from scalability_profiling.shared.job.periods import Period
from scalability_profiling.shared.job.summary import JobSummary

WARMUP_EPOCHS = 1


class _HasSteps(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def replaced_steps(self) -> int: ...

    @property
    def index_in_attempt(self) -> int | None: ...


_Period = TypeVar("_Period", bound=_HasSteps)


@dataclass(frozen=True)
class SteadyFigures:
    """What a report gives one job by default. None means not measured."""

    #: The periods that the figures are the mean of.
    counted: tuple[Period, ...]
    #: Of a whole epoch or, in a job without epochs, of a step.
    time_s: float
    step_time_s: float | None
    samples_per_s: float | None
    #: Of all GPUs, during `time_s`.
    energy_wh: float | None


def counted_periods(
    epochs: Sequence[_Period], settled: _Period | None, warmup_epochs: int = WARMUP_EPOCHS
) -> tuple[_Period, ...]:
    """Return the periods whose mean stands for a run.

    These are the epochs after the warm-up. A run that has none is judged by its settled steps or,
    failing that, by the epochs that it has. Where attempts were joined, each has its own warm-up.
    """
    later = tuple(
        epoch
        for index, epoch in enumerate(epochs)
        if (index if epoch.index_in_attempt is None else epoch.index_in_attempt) >= warmup_epochs
    )
    if later:
        # An epoch that was mostly profiled says little that the others do not say better.
        return tuple(epoch for epoch in later if epoch.replaced_steps <= epoch.steps / 2) or later
    return (settled,) if settled else tuple(epochs)


def mean_energy_wh(times_s: Sequence[float], energies_wh: Sequence[float | None]) -> float | None:
    """Return the mean energy of periods. Those without a reading count at the others' power."""
    known = [(s, wh) for s, wh in zip(times_s, energies_wh, strict=True) if wh is not None]
    if not known:
        return None
    return sum(wh for _, wh in known) / sum(s for s, _ in known) * fmean(times_s)


def steady_figures(summary: JobSummary) -> SteadyFigures | None:
    """Return a job's mean time, throughput and energy after its warm-up.

    Returns None for a job that completed no epoch or step, or one that took no time.
    """
    counted = counted_periods(summary.periods if summary.has_epochs else [], summary.settled)
    times_s = [period.full_time_s for period in counted]
    if not times_s or min(times_s) <= 0:
        return None
    time_s, facts = fmean(times_s), summary.facts
    step_times_s = [period.step_time_s for period in counted if period.step_time_s is not None]
    if summary.has_epochs:
        samples = facts.samples_per_epoch or facts.dataset_size
    else:
        samples = facts.global_batch_size
    return SteadyFigures(
        counted=counted,
        time_s=time_s,
        step_time_s=fmean(step_times_s) if step_times_s else None,
        samples_per_s=samples / time_s if samples else None,
        energy_wh=mean_energy_wh(times_s, [period.full_energy_wh for period in counted]),
    )
