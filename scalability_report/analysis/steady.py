"""Each run's figures once its warm-up is left out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from scalability_profiling.shared.job.steady import WARMUP_EPOCHS, counted_periods, mean_energy_wh
from scalability_profiling.shared.schema import FINISHED, KILLED
from scalability_profiling.shared.wording import counted
from scalability_report.analysis.workloads import Workload
from scalability_report.model import Exclusion, Measurement, Run

#: Profiled steps are unlike the others if their share of exposed communication is off by this
#: factor, and by this much. A communication finding needs more, so it never stands beside 100 %.
_UNLIKE_FACTOR, _UNLIKE_SHARE = 1.5, 0.1


@dataclass(frozen=True)
class SteadyRun:
    """A run, with the measurements that remain once its warm-up is left out."""

    run: Run
    #: The epochs, or the period of settled steps, that the run's figures come from.
    counted: tuple[Measurement, ...]
    workload: Workload = field(default_factory=Workload)
    #: Whether the run's computation fractions are those of all steps, in place of the profile's.
    profile_overruled: bool = False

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
        return work.get(self.run.basis)

    @property
    def samples(self) -> int | None:
        """The samples really processed: an epoch can be padded, or lose a short last batch."""
        facts = self.run.facts
        return (facts.samples_per_epoch if self.run.basis == "epoch" else None) or self.work

    @property
    def steps(self) -> float | None:
        """The optimizer steps in the time that is measured."""
        if self.run.basis == "step":
            return 1
        if self.samples and (batch := self.run.facts.global_batch_size):
            return self.samples / batch
        if self.run.basis == "token" and (tokens := self.run.training.tokens_per_step):
            return 1 / tokens
        return mean_of_known(m.steps / m.completed for m in self.counted if m.steps)

    @property
    def tokens(self) -> float | None:
        """The tokens in the time that is measured."""
        training = self.run.training
        if self.run.basis == "token":
            return 1
        return _product(training.tokens_per_step, self.steps) or _product(
            training.sequence_length, self.samples
        )

    @property
    def sample_count(self) -> float | None:
        """`samples`, or else the number of sequences that its tokens make."""
        length = self.run.training.sequence_length
        return self.samples or _product(self.tokens, length and 1 / length)

    @property
    def flops(self) -> float | None:
        """The model FLOPs in the time that is measured."""
        training = self.run.training
        if self.run.basis == "flop":
            return 1
        return (
            _product(training.flops_per_step, self.steps)
            or _product(training.flops_per_token, self.tokens)
            or _product(training.flops_per_s, self.time_s)
        )

    def mean(self, name: str) -> float | None:
        """Return the mean of the field `name` over the counted measurements that have it."""
        return mean_of_known(getattr(measurement, name) for measurement in self.counted)


def steady_run(run: Run, warmup_epochs: int | None, unfinished: bool) -> SteadyRun | Exclusion:
    """Return the run without its warm-up, or an exclusion that says why it cannot be used.

    With `unfinished`, a run that did not finish is used too.
    """
    if run.memory.ran_out and not (unfinished and (run.epochs or run.settled)):
        return Exclusion.of(run, "it ran out of memory", "out_of_memory")
    # A logged job is often cancelled once it has shown its speed.
    is_cancelled_log = run.source == "log" and run.status == KILLED
    if run.status != FINISHED and not (unfinished or is_cancelled_log):
        return Exclusion.of(run, f"its status is {run.status}", "unfinished")
    warmup = WARMUP_EPOCHS if warmup_epochs is None else warmup_epochs
    if warmup > WARMUP_EPOCHS and 0 < len(run.epochs) <= warmup:
        return Exclusion.of(
            run, f"it has {counted(len(run.epochs), 'epoch')}, and {warmup} are warm-up"
        )
    if periods := counted_periods(run.epochs, run.settled, warmup):
        return _check_profile(SteadyRun(run, periods))
    if is_untimed(run):
        return Exclusion.of(run, "it never reached its target, and counts only as a miss", "failed")
    return Exclusion.of(
        run, "it completed no epoch or step in recorder.epochs() or recorder.steps()"
    )


def _check_profile(steady: SteadyRun) -> SteadyRun:
    """Take the computation fractions from all steps, if their timed calls contradict the profile.

    A few profiled steps miss a collective that comes only now and then, or make too much of it.
    """
    compute_s = exposed_s = 0.0
    for times in (measurement.ranks for measurement in steady.counted):
        if times is None or times.compute_s is None or times.exposed_s is None:
            return steady
        if times.exposed_from != "collectives":
            return steady
        compute_s += float(times.compute_s.mean())
        exposed_s += float(times.exposed_s.mean())
    if steady.run.computation_fraction is None or not compute_s:
        return steady
    fraction = compute_s / (compute_s + exposed_s)
    low, high = sorted([1 - fraction, 1 - steady.run.computation_fraction])
    if high < max(_UNLIKE_FACTOR * low, low + _UNLIKE_SHARE):
        return steady
    of_all = min(compute_s / sum(measurement.time_s for measurement in steady.counted), 1)
    run = replace(steady.run, computation_fraction=fraction, computation_vs_other=of_all)
    return replace(steady, run=run, profile_overruled=True)


def is_untimed(run: Run) -> bool:
    """Return whether the run ended before its source's target, and has no other time."""
    return run.basis == "run" and run.settled is None


def comparable_work(runs: Sequence[SteadyRun]) -> list[float] | None:
    """Return each run's work in the first unit that all of them know: samples, tokens or FLOPs."""
    for amounts in zip(*((run.work, run.tokens, _counted_flops(run)) for run in runs), strict=True):
        if all(amounts):
            return [amount or 0 for amount in amounts]
    return None


def _counted_flops(steady: SteadyRun) -> float | None:
    """Return the run's FLOPs, unless they come from a rounded rate."""
    return None if steady.run.training.flops_per_s and steady.run.basis != "flop" else steady.flops


def _product(one: float | None, other: float | None) -> float | None:
    return one * other if one and other else None


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
