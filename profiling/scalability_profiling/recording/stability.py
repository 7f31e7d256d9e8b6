"""End a job once its step time is known precisely enough, on all ranks at the same step.

Rank 0 decides, and writes a step that lies some seconds ahead into the job's folder. The other
ranks read it there. All this happens in the spool's thread, and no rank waits for another.
"""

from __future__ import annotations

import contextlib
import math
from array import array
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev

from scalability_profiling.recording.stopwatch import Stopwatch
from scalability_profiling.shared import schema
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.spool import LAST_STEP_FILE, RANK_FILES
from scalability_profiling.shared.spool.writer import FLUSH_INTERVAL_S

#: Neighbouring steps are alike, so the interval comes from the means of so many runs of steps.
_BATCHES = 10
#: Student's t for 95 % and 9 degrees of freedom. A rank need not have SciPy.
_T_95 = 2.262
#: The fewest steps, and the least time, from which a step time is trusted.
_LEAST_STEPS, _LEAST_TIME_S = 2 * _BATCHES, 3.0
#: The time that the other ranks get to read the decision, and some steps more for slow steps.
_NOTICE_S, _NOTICE_STEPS = 4 * FLUSH_INTERVAL_S, 2

_log = get_logger()


class StepTimes:
    """The times of a series of steps, and how well their mean is known."""

    def __init__(self) -> None:
        self._sums_s = array("d", [0.0])

    def add(self, time_s: float) -> None:
        self._sums_s.append(self._sums_s[-1] + time_s)

    @property
    def mean_s(self) -> float:
        return self._sums_s[-1] / (len(self._sums_s) - 1)

    def uncertainty(self) -> float:
        """Return the half-width of the mean's 95 % interval, as a share of the mean.

        It is at least the difference between the two halves, so that a drift does not pass.
        """
        count, sums_s = len(self._sums_s) - 1, self._sums_s
        if count < _LEAST_STEPS or sums_s[-1] < _LEAST_TIME_S:
            return math.inf
        edges = [count * batch // _BATCHES for batch in range(_BATCHES + 1)]
        means_s = [(sums_s[end] - sums_s[start]) / (end - start) for start, end in pairwise(edges)]
        drift_s = abs(fmean(means_s[: _BATCHES // 2]) - fmean(means_s[_BATCHES // 2 :]))
        return max(_T_95 * stdev(means_s) / math.sqrt(_BATCHES), drift_s) / self.mean_s


class StabilityJudge:
    """On rank 0: follows the steps that a report will count, and chooses the job's last step."""

    def __init__(self, watch: Stopwatch, job_folder: Path, ranks: int, within_pct: float) -> None:
        self._watch, self._folder, self._ranks = watch, job_folder, ranks
        self._within_pct = within_pct
        self._times = StepTimes()
        self._epoch = schema.NO_EPOCH
        # A file that exists is read afresh, but NFS remembers for a minute that a name was missing.
        (job_folder / LAST_STEP_FILE).touch()

    def see(self, steps: Mapping[str, Sequence[int]]) -> None:
        """Take the columns of the steps that have ended since the last call."""
        if self._watch.has_last_step:
            return
        for epoch, duration_ns, flags in zip(
            steps["epoch"], steps["duration_ns"], steps["flags"], strict=True
        ):
            # A report leaves out the first epoch if there is a second, and the warm-up in any case.
            if self._epoch < 1 <= epoch or flags & schema.STEP_PROFILED:
                self._times = StepTimes()
            self._epoch = epoch
            if not flags:
                self._times.add(duration_ns / 1e9)
        if self._watch.awaits_profile or 100 * self._times.uncertainty() > self._within_pct:
            return
        # Ranks whose files are elsewhere would never learn of the decision.
        if (last := self._choose()) and len(list(self._folder.glob(RANK_FILES))) == self._ranks:
            (self._folder / LAST_STEP_FILE).write_text(f"{last}\n")
            self._watch.last_step = last
            _log.warning(
                "scalability: a step takes %.4g s, within %g %%, so the job ends after step %d.",
                *(self._times.mean_s, self._within_pct, last),
            )

    def _choose(self) -> int | None:
        """Return the step after which to stop, or None if it is better to decide later."""
        steps, epoch_steps, left = self._watch.place_in_epoch()
        notice = math.ceil(_NOTICE_S / self._times.mean_s) + _NOTICE_STEPS
        if epoch_steps is None or (self._epoch <= 1 and notice <= left):
            return steps + notice
        if self._epoch < 1:
            return None
        # A report gives each epoch the same weight, so a further one must not be a stub.
        return steps + left + math.ceil(max(notice - left, 0) / epoch_steps) * epoch_steps


def follow_decision(watch: Stopwatch, job_folder: Path) -> None:
    """On the other ranks: take over the last step, once rank 0 has written all of it."""
    if not watch.has_last_step:
        with contextlib.suppress(OSError, ValueError):
            text = (job_folder / LAST_STEP_FILE).read_text()
            if text.endswith("\n"):
                watch.last_step = int(text)
