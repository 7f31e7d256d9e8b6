"""Each run's figures once its warm-up is left out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.job.steady import WARMUP_EPOCHS, counted_periods, mean_energy_wh
from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.wording import counted
from scalability_report.model import Exclusion, Measurement, Run


@dataclass(frozen=True)
class SteadyRun:
    """A run, with the measurements that remain once its warm-up is left out."""

    run: Run
    #: The epochs, or the period of settled steps, that the run's figures come from.
    counted: tuple[Measurement, ...]

    @property
    def time_s(self) -> float:
        return fmean(measurement.time_s for measurement in self.counted)

    @property
    def energy_wh(self) -> float | None:
        """The mean energy of a counted period. One without a reading gets the others' power."""
        return mean_energy_wh([m.time_s for m in self.counted], [m.energy_wh for m in self.counted])

    @property
    def total_energy_wh(self) -> float | None:
        """The energy of all the run's epochs, warm-up included."""
        whole = SteadyRun(self.run, self.run.epochs)
        return whole.energy_wh and whole.energy_wh * len(self.run.epochs)

    @property
    def work(self) -> int | None:
        """The samples that the job is asked to do in the time that is measured."""
        facts = self.run.facts
        work = {"epoch": facts.dataset_size, "step": facts.global_batch_size, "sample": 1}
        return work[self.run.basis]

    @property
    def samples(self) -> int | None:
        """The samples really processed: an epoch can be padded, or lose a short last batch."""
        facts = self.run.facts
        return (facts.samples_per_epoch if self.run.basis == "epoch" else None) or self.work

    def mean(self, name: str) -> float | None:
        """Return the mean of the field `name` over the counted measurements that have it."""
        return mean_of_known(getattr(measurement, name) for measurement in self.counted)


def steady_run(run: Run, warmup_epochs: int | None, unfinished: bool) -> SteadyRun | Exclusion:
    """Return the run without its warm-up, or an exclusion that says why it cannot be used.

    With `unfinished`, a run that did not finish is used too.
    """
    if run.status != FINISHED and not unfinished:
        return Exclusion.of(run, f"its status is {run.status}", "unfinished")
    warmup = WARMUP_EPOCHS if warmup_epochs is None else warmup_epochs
    if warmup > WARMUP_EPOCHS and 0 < len(run.epochs) <= warmup:
        return Exclusion.of(
            run, f"it has {counted(len(run.epochs), 'epoch')}, and {warmup} are warm-up"
        )
    if periods := counted_periods(run.epochs, run.settled, warmup):
        return SteadyRun(run, periods)
    return Exclusion.of(
        run, "it completed no epoch or step in recorder.epochs() or recorder.steps()"
    )


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
