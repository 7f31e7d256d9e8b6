"""The times of epochs and of stretches of steps, from a timeline."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import (
    Floats,
    Integers,
    Lengths,
    Mask,
    columns_of,
)
from scalability_profiling.shared.job.placing import EpochSpan
from scalability_profiling.shared.job.stand_ins import UNUSABLE, stand_ins, whole_cycles
from scalability_profiling.shared.job.timeline import (
    STEP_SKIPPED,
    Timeline,
)

#: The length of a block of steps, in a job without epochs.
BLOCK_NS = 5 * 10**9
#: The warm-up is over once so many steps in a row are not slow.
_SETTLED_RUN = 5
#: A step is slow if it exceeds both the late steps' median and their upper quantile by these
#: factors, plus the slack. The quantile lets through steps that are slow by nature, such as every
#: fourth one.
_OVER_MEDIAN, _OVER_UPPER, _UPPER_QUANTILE, _SLACK_NS = 1.15, 1.1, 0.95, 100_000


@dataclass(frozen=True)
class Period:
    """An epoch, or in a job without epochs the mean of some steps. Times are the slowest rank's."""

    #: The epoch's number, or the index of the last step.
    number: int
    columns: slice
    #: Of the epoch as far as it ran, or of one step.
    time_s: float
    #: The same, but of the whole epoch if it was cut short.
    full_time_s: float
    steps: int
    full_steps: int
    step_time_s: float | None
    #: Means over ranks, for what `full_time_s` covers.
    fetch_s: float | None
    data_loading_s: float | None
    replaced_steps: int = 0
    #: Why the figure deserves less trust than usual.
    caution: str | None = None
    readings: dict[str, float] = field(default_factory=dict)
    #: Only an epoch of a run that joins several attempts has this. See `counted_periods`.
    index_in_attempt: int | None = None

    @property
    def full_energy_wh(self) -> float | None:
        """The GPUs' energy during `full_time_s`, or None without a reading of their power."""
        power_w = self.readings.get("power_w")
        return None if power_w is None else power_w * self.full_time_s / 3600


def epoch_periods(timeline: Timeline) -> list[Period]:
    """Return a period for each epoch, except those in which every step was profiled."""
    plain = timeline.lacks(UNUSABLE | schema.STEP_FIRST)
    unprofiled = timeline.lacks(schema.STEP_PROFILED)
    periods = []
    for epoch, planned in zip(timeline.epochs, _planned_steps(timeline), strict=True):
        own = np.arange(epoch.head + 1, epoch.tail)
        if len(own) and not unprofiled[own].any():
            continue
        pool = stand_ins(timeline, epoch, plain)
        # Where the epoch's length is unknown, the step that ended it is simply part of it.
        unusable = schema.STEP_PROFILED | STEP_SKIPPED if planned is None else UNUSABLE
        replaced = (timeline.flags[own] & unusable) != 0
        periods.append(_epoch_period(timeline, epoch, planned, pool, replaced))
    return periods


def settled_period(timeline: Timeline) -> tuple[Period, int] | None:
    """Return the period after the warm-up, and the number of steps that were left out.

    It is for a job with one epoch or none. Returns None if no step is usable.
    """
    steps = np.flatnonzero(timeline.lacks(UNUSABLE))
    if not len(steps):
        return None
    first = first_settled(timeline.longest_ns[steps] // timeline.steps[steps])
    pool = steps[first:]
    left_out = int(timeline.steps_before[pool[0]])
    if not timeline.epochs:
        return steps_period(timeline, pool), left_out
    epoch = timeline.epochs[0]
    replaced = ~np.isin(np.arange(epoch.head + 1, epoch.tail), pool)
    period = _epoch_period(timeline, epoch, _planned_steps(timeline)[0], pool, replaced, pool[0])
    return period, left_out


def block_periods(timeline: Timeline, *, complete: bool) -> list[Period]:
    """Return a period for each block of a few seconds of steps.

    More data never changes an earlier block, so the last is left out unless the job is `complete`.
    """
    usable = timeline.lacks(UNUSABLE)
    if not complete:
        usable &= timeline.on_all_ranks & timeline.lacks(schema.STEP_LATEST)
    steps = np.flatnonzero(usable)
    # By the first rank, so that blocks are the same whichever other ranks are read. A recording
    # without `whole_steps` has been published in blocks by the slowest.
    ranks = slice(1 if timeline.ranks[0].info.whole_steps else None)
    blocks = np.cumsum(timeline.net_ns[ranks].max(axis=0)[steps]) // BLOCK_NS
    pools = np.split(steps, np.flatnonzero(np.diff(blocks)) + 1)
    return [steps_period(timeline, p) for p in (pools if complete else pools[:-1]) if len(p)]


def first_settled(durations_ns: Integers) -> int:
    """Return the index of the first of five steps in a row that are like the job's last steps."""
    count = len(durations_ns)
    if count < 3:
        return count - 1
    late_from = count - max(2, count // 3)
    late = durations_ns[late_from:]
    high = np.quantile(late, _UPPER_QUANTILE, method="lower")
    slow = durations_ns > max(_OVER_MEDIAN * np.median(late), _OVER_UPPER * high) + _SLACK_NS
    slow_before = np.concatenate([[0], np.cumsum(slow)])
    candidates = np.arange(1, late_from + 1)
    calm = slow_before[np.minimum(candidates + _SETTLED_RUN, count)] == slow_before[candidates]
    if not calm.any():
        calm = ~slow[candidates]
    return int(candidates[calm][0]) if calm.any() else late_from


def _planned_steps(timeline: Timeline) -> list[Floats | None]:
    """Return for each epoch the steps that each rank would do in all of it, or None if unknown."""
    epochs = timeline.epochs
    if any((epoch.rows["flags"] & schema.EPOCH_CARRIED).any() for epoch in epochs):
        return [None] * len(epochs)  # One iterator feeds all epochs, so none has its length.
    planned: list[Floats | None] = []
    last_whole = None
    for epoch in epochs:
        was_cut = _was_cut(timeline, epoch)
        if not was_cut:  # A loader that ran out did all there was, whatever its length claimed.
            last_whole = timeline.steps_in(epoch.steps).sum(axis=1).astype(float)
        stated = epoch.rows["planned_steps"]
        planned.append(stated if was_cut and np.isfinite(stated).all() else last_whole)
    return planned


def _was_cut(timeline: Timeline, epoch: EpochSpan) -> bool:
    short = (epoch.rows["flags"] & schema.EPOCH_SHORT).any()
    return bool(short or (timeline.flags[epoch.steps] & schema.STEP_CUT).any())


def _epoch_period(
    timeline: Timeline,
    epoch: EpochSpan,
    planned: Floats | None,
    pool: Integers,
    replaced: Mask,
    first_column: int | None = None,
) -> Period:
    """Return an epoch's period. The mean of `pool` stands in for steps replaced or not run."""
    present = timeline.steps_in(epoch.steps)
    done = present.sum(axis=1)
    not_run = np.zeros(len(done)) if planned is None else np.maximum(planned - done, 0)
    stood_in = present[:, replaced].sum(axis=1)
    if (stood_in + not_run).any():
        pool = whole_cycles(timeline, pool)

    def total_s(matrix: Lengths, extra_steps: Floats) -> Floats:
        cells = matrix[:, epoch.head : epoch.tail + 1]
        kept = cells.sum(axis=1) - cells[:, 1:-1][:, replaced].sum(axis=1)
        return np.asarray(kept / 1e9 + (stood_in + extra_steps) * _means_s(timeline, matrix, pool))

    has_steps = bool(done.any())
    return Period(
        number=epoch.number,
        columns=slice(epoch.head if first_column is None else first_column, epoch.tail + 1),
        time_s=float(total_s(timeline.net_ns, not_run * 0).max()),
        full_time_s=float(total_s(timeline.net_ns, not_run).max()),
        steps=int(done.max()),
        full_steps=int((done + not_run).max()),
        step_time_s=_step_time_s(timeline, epoch, pool) if has_steps else None,
        fetch_s=float(total_s(timeline.fetch_ns, not_run).mean()) if has_steps else None,
        data_loading_s=float(total_s(timeline.stall_ns, not_run).mean()) if has_steps else None,
        replaced_steps=int(((timeline.flags[epoch.steps] & schema.STEP_PROFILED) != 0).sum()),
        caution=_caution(timeline, epoch, planned, pool if (stood_in + not_run).any() else None),
    )


def _step_time_s(timeline: Timeline, epoch: EpochSpan, pool: Integers) -> float:
    """Return the slowest rank's mean step time, of steps with a whole batch if there are any."""
    whole = pool[(timeline.flags[pool] & schema.STEP_SHORT) == 0]
    if len(pool) and not len(whole):
        own = np.arange(epoch.head + 1, epoch.tail)
        whole = own[(timeline.flags[own] & (UNUSABLE | schema.STEP_SHORT)) == 0]
    return float(_means_s(timeline, timeline.net_ns, whole if len(whole) else pool).max())


def _caution(
    timeline: Timeline, epoch: EpochSpan, planned: Floats | None, pool: Integers | None
) -> str | None:
    """Return a sentence on why the epoch's time deserves less trust than usual, or None."""
    carried = (epoch.rows["flags"] & schema.EPOCH_CARRIED).any()
    if _was_cut(timeline, epoch) and planned is None and not carried:
        return (
            "The loop was left before its loader ran out, and the loader has no length, so an "
            "epoch is only the steps that ran."
        )
    if pool is not None and len(pool) and (timeline.flags[pool] & schema.STEP_FIRST).all():
        return (
            "The time is scaled up from the loop's first step alone, which includes starting the "
            "loader. Let each epoch run for at least a dozen steps."
        )
    return None


def steps_period(timeline: Timeline, pool: Integers) -> Period:
    """Return the mean of the steps in these columns."""
    took_part = timeline.steps_in(pool).any(axis=1)
    time_s = float(_means_s(timeline, timeline.net_ns, pool).max())
    steps = int(timeline.steps[pool].sum())
    return Period(
        number=int(timeline.steps_before[pool[-1]] + timeline.steps[pool[-1]]) - 1,
        columns=slice(int(pool[0]), int(pool[-1]) + 1),
        time_s=time_s,
        full_time_s=time_s,
        steps=steps,
        full_steps=steps,
        step_time_s=time_s,
        fetch_s=float(_means_s(timeline, timeline.fetch_ns, pool)[took_part].mean()),
        data_loading_s=float(_means_s(timeline, timeline.stall_ns, pool)[took_part].mean()),
    )


def _means_s(timeline: Timeline, matrix: Lengths, pool: Integers) -> Floats:
    """Return each rank's mean over the columns of `pool` in which it has a step; 0 if none."""
    is_even = timeline.counts is None and timeline.on_all_ranks[pool].all()
    counts = len(pool) if is_even else timeline.steps_in(pool).sum(axis=1)
    return np.asarray(columns_of(matrix, pool).sum(axis=1) / np.maximum(counts, 1) / 1e9)
