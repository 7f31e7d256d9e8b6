"""A logged job's steady speed, and what else its step lines tell."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Mask
from scalability_profiling.shared.job.quality import Quality, Score
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.model import Basis
from scalability_report.sources.logs.description import Logged
from scalability_report.sources.warmup import first_steady

#: A log that begins after more than so many of its intervals is of a job that resumed.
_LATE_START = 2


@dataclass(frozen=True)
class Speed:
    """A job's step lines, with the steady ones marked."""

    logged: Logged
    basis: Basis
    #: For each line: the seconds per step, sample or token, and the steps since the line before.
    times_s: Floats
    steps: Floats
    steady: Mask
    #: Whether the log has the job's steps from the first on.
    is_from_start: bool

    @property
    def time_s(self) -> float:
        return float(np.average(self.times_s[self.steady], weights=self.steps[self.steady]))

    @property
    def warmup_steps(self) -> int:
        return int(self.steps[: self.steady.argmax()].sum())

    def mean(self, column: str) -> float | None:
        """Return a figure's mean over the steady lines, or None if they lack it."""
        values = self.logged.steps.get(column, np.full(len(self.steady), np.nan))[self.steady]
        return float(values[values > 0].mean()) if (values > 0).any() else None

    def per_step(self, work: float) -> Speed:
        """Return the speed by the step, given the samples or tokens of one."""
        return replace(self, basis="step", times_s=self.times_s * work)

    def wall(self, startup_s: float | None) -> WallTime | None:
        """Return the time that the log covers, if it times its steps."""
        if self.basis != "step" or not self.is_from_start:
            return WallTime(startup_s) if startup_s is not None else None
        is_early = np.arange(len(self.steady)) < self.steady.argmax()
        extra_s = np.maximum(self.times_s - self.time_s, 0) * self.steps * ~self.steady
        warmup_s, other_s = float(extra_s[is_early].sum()), float(extra_s[~is_early].sum())
        training_s = float(self.times_s @ self.steps) - warmup_s - other_s
        return WallTime(startup_s, warmup_s, training_s, other=other_s)

    def quality(self, batch: int | None) -> Quality:
        """Return the losses, each at the time that the steps up to it took."""
        if self.basis != "step" or not self.is_from_start:
            return Quality()
        columns = self.logged.steps
        numbers, ends_s = columns["step"], np.cumsum(self.times_s * self.steps)
        batches = columns.get("batch", np.full(len(numbers), batch or np.nan))
        samples = np.cumsum(batches * self.steps)

        def score(step: float, loss: float) -> Score:
            time_s, done = (
                float(np.interp(step, np.r_[0, numbers], np.r_[0, totals]))
                for totals in (ends_s, samples)
            )
            return Score(loss, time_s, done if np.isfinite(done) else None)

        losses = columns.get("loss", np.zeros(0))
        losses = np.where(losses > 0, losses, np.inf)
        # Only a new low can be the first to reach a target.
        lows = np.flatnonzero(losses < np.r_[np.inf, np.minimum.accumulate(losses)[:-1]])
        known = np.isfinite(samples)
        scores = {
            "loss": tuple(
                Score(
                    float(losses[at]), float(ends_s[at]), float(samples[at]) if known[at] else None
                )
                for at in lows
            ),
            "val_loss": tuple(score(*pair) for pair in sorted(self.logged.val_loss.items())),
        }
        return Quality({name: own for name, own in scores.items() if own})


def has_speed(logged: Logged) -> bool:
    """Return whether any step line gives a speed."""
    return _times_s(logged, 1) is not None


def find_speed(logged: Logged, gpus: int) -> Speed | str:
    """Return the job's speed, or why its lines give none. Drops the lines without one."""
    found = _times_s(logged, gpus)
    assert found is not None
    basis, times_s = found
    numbers = logged.steps["step"]
    gaps = np.diff(numbers)
    usual = float(np.median(gaps)) if len(gaps) else numbers[0]
    is_from_start = numbers[0] <= _LATE_START * usual
    steps = np.r_[max(numbers[0], 1) if is_from_start else usual, gaps]
    has_time = np.isfinite(times_s)
    # A line that is lost leaves its steps to the next.
    steps = np.diff(np.cumsum(steps)[has_time], prepend=0)
    logged.steps = {name: values[has_time] for name, values in logged.steps.items()}
    times_s, numbers = times_s[has_time], numbers[has_time]
    if len(times_s) < 2:
        return "it logs one step time only, which may hold the warm-up. Two are needed"
    first = _end_of_ramp(logged, len(times_s))
    steady = np.arange(len(times_s)) >= first + first_steady(times_s[first:])
    # Some versions count a validation or a checkpoint in the interval that follows it.
    paused = np.isin(np.arange(len(numbers)), numbers.searchsorted([*logged.paused_after], "right"))
    if (steady & ~paused).any():
        steady &= ~paused
    return Speed(logged, basis, times_s, steps, steady, bool(is_from_start))


def _times_s(logged: Logged, gpus: int) -> tuple[Basis, Floats] | None:
    """Return each line's seconds per step, sample or token. NaN where it has none."""
    sources: dict[Basis, str] = {
        "step": "seconds",
        "sample": "samples_per_s",
        "token": "tokens_per_gpu_s",
    }
    for basis, column in sources.items():
        values = logged.steps.get(column)
        if values is not None and (values > 0).any():
            values = np.where(values > 0, values, np.nan)
            if basis == "step":
                return basis, values
            return basis, 1 / values / (gpus if basis == "token" else 1)
    return None


def _end_of_ramp(logged: Logged, lines: int) -> int:
    """Return the first line from which the global batch stays as it is at the end."""
    batches = logged.steps.get("batch", np.full(lines, np.nan))
    known = np.flatnonzero(np.isfinite(batches))
    earlier = known[batches[known] != batches[known[-1]]] if len(known) else known
    return int(earlier[-1]) + 1 if len(earlier) else 0
