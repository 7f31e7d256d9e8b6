"""What a period would gain if one cause of delay were gone.

Ranks meet in every step, so a step lasts as long as the longest work in it. A cause costs what
that critical path loses without it: less than its own length, where another hides behind it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from scalability_profiling.shared.attribution.arrays import (
    Floats,
    Integers,
    Mask,
    lower_median,
    row_blocks,
)
from scalability_profiling.shared.attribution.stages import Stages, beyond_stage, usual_by_stage

#: Work that a rank does alone counts from this share of the period.
_LEAST_ALONE_SHARE = 0.025
#: Work in more of the steps than this is no occasional job, such as a checkpoint.
_OCCASIONAL_SHARE = 0.34
#: Up to so many long steps are work that is done once, if the period has at least so many steps.
_MOST_ONCE_STEPS, _LEAST_STEPS_FOR_ONCE = 2, 5


@dataclass(frozen=True, eq=False)
class Work:
    """The ranks' own work in a period, in seconds, without communication."""

    #: Ranks × columns, with the wait for batches, and without what a rank does alone.
    shared_s: Floats
    #: How many times each column counts.
    weight: Floats
    #: The columns before which ranks meet. Under DDP's no_sync, that is only some of the steps.
    meetings: Integers
    #: The ranks that now and then work alone, and that work: a row for each.
    serial_ranks: tuple[int, ...]
    alone_s: Floats
    #: For each column, the work that all ranks do once in the period, as between epochs.
    once_s: Floats
    #: In a pipeline: its stages, and what each has more than the mean one, as stages × columns.
    stages: Stages | None = None
    stage_extra_s: Floats | None = None

    @property
    def comparable_s(self) -> Floats:
        """`shared_s` without the differences between a pipeline's stages."""
        if self.stages is None or self.stage_extra_s is None:
            return self.shared_s
        return np.asarray(self.shared_s - self.stage_extra_s[self.stages.of_rank])


@dataclass(frozen=True)
class Slowness:
    """When in a period a straggler was slow."""

    columns: Mask
    #: How much longer steps were then than at other times, which it cannot cost more than.
    most_per_step_s: float = np.inf
    #: The share of its extra work by which steps are longer. Below 1 in a pipeline, and
    #: beside transfers that take longer than the computation.
    felt_share: float = 1.0
    #: In the profiled steps its GPU was idle for most of its extra time.
    on_host: bool = False


@dataclass(frozen=True)
class Delays:
    """What each cause of delay costs a period, in seconds. Ranks are positions in the timeline."""

    #: The longest work of each step, summed.
    critical_s: float
    #: Occasional work that these ranks do alone.
    serial_ranks: tuple[int, ...]
    serial_s: float
    #: Work that all ranks do once in the period, as between epochs.
    once_s: float
    stragglers: tuple[int, ...]
    straggler_s: float
    #: Of the worst straggler's extra work: the share that is waiting for batches, and its size
    #: as a share of a usual rank's work.
    straggler_input: float
    straggler_excess: float
    #: Whether the profile shows its GPU idle for most of that work, and so its host at fault.
    straggler_on_host: bool
    #: Of the other ranks: waiting for batches, and for whichever is slowest in each step.
    loading_s: float
    uneven_s: float
    #: The middle rank's work, without its batches and what is done alone or once.
    usual_work_s: float
    #: In a pipeline: the same for each stage, and what sharing it out evenly would recover.
    stage_work_s: tuple[float, ...] = ()
    imbalance_s: float = 0.0


def separate_work(
    work_s: Floats, stall_s: Floats, weight: Floats, is_step: Mask, apart: Mask, *, first: bool
) -> Work:
    """Set aside what ranks do alone now and then, which makes none of them a straggler.

    `work_s` includes the stalls, and is overwritten. Ranks do not meet in a column that is
    `apart`. `first` says whether row 0 is rank 0.
    """
    meetings = np.flatnonzero(np.append(True, ~(apart & is_step)[:-1]))
    period_s = _path_s(work_s, weight, meetings)
    busy_s = work_s - stall_s
    usual_s = lower_median(busy_s)
    if not is_step.any():
        return Work(work_s, weight, meetings, (), work_s[:0], np.zeros(len(weight)))
    step_s = float(np.median(usual_s[is_step]))
    # A large job has room for few such matrices, so this one is reused.
    excess_s = np.subtract(busy_s, usual_s, out=busy_s)
    alone_s = _alone(excess_s, weight, is_step, step_s, period_s, first=first)
    work_s -= alone_s
    once_s = usual_s * ~is_step
    long_steps = is_step & (usual_s > 2 * step_s)
    if long_steps.sum() <= _MOST_ONCE_STEPS and is_step.sum() >= _LEAST_STEPS_FOR_ONCE:
        once_s += (usual_s - step_s) * long_steps
    serial = np.flatnonzero(alone_s.any(axis=1))
    return Work(work_s, weight, meetings, tuple(serial.tolist()), alone_s[serial], once_s)


def extra_work_s(work: Work, slow: Mapping[int, Slowness]) -> Floats:
    """Return what each straggler did beyond a usual rank while it was slow, a row for each."""
    if not slow:
        return np.zeros((0, len(work.weight)))
    work_s = work.comparable_s
    usual_s = np.median(np.delete(work_s, list(slow), axis=0), axis=0)
    extra_s = np.maximum(work_s[list(slow)] - usual_s, 0)
    for own_s, slowness in zip(extra_s, slow.values(), strict=True):
        own_s *= slowness.columns
        most_s = slowness.most_per_step_s * max(int(slowness.columns.sum()), 1)
        if own_s.sum() > most_s:
            own_s *= most_s / own_s.sum()
    return np.asarray(extra_s)


def cost_of_stragglers_s(work: Work, slow: Mapping[int, Slowness]) -> float:
    """Return what the critical path would lose if they all worked like a usual rank."""
    mended_s = work.shared_s.copy()
    felt = np.array([slowness.felt_share for slowness in slow.values()])
    extra_s = extra_work_s(work, slow)
    mended_s[list(slow)] -= extra_s * felt[:, None]
    with_s, without_s = (_path_s(m, work.weight, work.meetings) for m in (work.shared_s, mended_s))
    if work.stages is None or not slow:
        return with_s - without_s
    # Extra work that the busiest stage hides still lengthens the filling and draining.
    fill_share = work.stages.fill_share
    return (1 - fill_share) * (with_s - without_s) + fill_share * float(
        (extra_s @ work.weight).max()
    )


def find_delays(work: Work, stall_s: Floats, slow: Mapping[int, Slowness]) -> Delays:
    """Cost each cause. `slow` holds the job's stragglers, whether or not this period has them."""
    weight, rows = work.weight, list(slow)
    extra_s = extra_work_s(work, slow)
    extra_totals_s = extra_s @ weight
    shared_path_s = _path_s(work.shared_s, weight, work.meetings)
    critical_s, once_s = shared_path_s, float(work.once_s @ weight)
    if work.serial_ranks:
        whole_s = work.shared_s.copy()
        whole_s[list(work.serial_ranks)] += work.alone_s
        critical_s = _path_s(whole_s, weight, work.meetings)
        del whole_s
    straggler_s = cost_of_stragglers_s(work, slow) if slow else 0.0
    from_input, excess, on_host = 0.0, 0.0, False
    if extra_totals_s.any():
        worst = int(extra_totals_s.argmax())
        then = weight * (extra_s[worst] > 0)
        stalled_s = beyond_stage(stall_s @ then, work.stages.of_rank if work.stages else None)
        extra_stall_s = stalled_s[rows[worst]] - np.median(np.delete(stalled_s, rows))
        from_input = float(np.clip(extra_stall_s / extra_totals_s[worst], 0, 1))
        needed_s = work.shared_s[rows[worst]] @ weight - extra_totals_s[worst]
        excess = float(extra_totals_s[worst] / max(needed_s, 1e-9))
        on_host = slow[rows[worst]].on_host
    busy_s = work.shared_s - stall_s
    if rows:  # Once mended, a straggler would have a usual rank's batches too.
        share = (work.stages.weight if work.stages else np.ones(len(busy_s)))[:, None]
        usual_s = np.median(
            np.delete(busy_s, rows, axis=0) / np.delete(share, rows, axis=0), axis=0
        )
        busy_s[rows] = usual_s * share[rows]
    busy_path_s, totals_s = _path_s(busy_s, weight, work.meetings), busy_s @ weight
    loading_s = shared_path_s - straggler_s - busy_path_s
    found = Delays(
        critical_s=critical_s,
        serial_ranks=work.serial_ranks,
        serial_s=critical_s - shared_path_s,
        once_s=once_s,
        stragglers=tuple(sorted(row for row, s in zip(rows, extra_totals_s, strict=True) if s)),
        straggler_s=straggler_s,
        straggler_input=from_input,
        straggler_excess=excess,
        straggler_on_host=on_host,
        loading_s=min(max(loading_s, 0), _path_s(stall_s, weight, work.meetings)),
        uneven_s=busy_path_s - float(totals_s.mean()),
        usual_work_s=max(float(lower_median(totals_s)) - once_s, 0),
    )
    return _in_pipeline(found, work.stages, totals_s - once_s, stall_s @ weight)


def _in_pipeline(found: Delays, stages: Stages | None, busy_s: Floats, stall_s: Floats) -> Delays:
    """Tell the stages' imbalance from jitter, given each rank's totals for the period."""
    if stages is None:
        return found
    stage_s = np.maximum(usual_by_stage(busy_s, stages.of_rank), 0)
    heavier_s = float(stage_s.max() - stage_s.mean())
    # Nothing runs until the first stage has its batch, so no busier stage hides that wait.
    unhidden_s = max(float(usual_by_stage(stall_s, stages.of_rank)[0]) - found.loading_s, 0)
    return replace(
        found,
        critical_s=found.critical_s + unhidden_s,
        loading_s=found.loading_s + unhidden_s,
        uneven_s=max(found.uneven_s - heavier_s, 0),
        usual_work_s=float(stage_s.mean()),
        stage_work_s=tuple(stage_s.tolist()),
        imbalance_s=heavier_s * (1 - stages.fill_share),
    )


def _path_s(matrix_s: Floats, weight: Floats, meetings: Integers) -> float:
    """Sum the longest work between each two meetings."""
    if len(meetings) == len(weight):
        return float(matrix_s.max(axis=0) @ weight)
    longest_s = [
        np.add.reduceat(matrix_s[rows] * weight, meetings, axis=1).max(axis=0)
        for rows in row_blocks(matrix_s)
    ]
    return float(np.max(longest_s, axis=0).sum())


def _alone(
    excess_s: Floats, weight: Floats, is_step: Mask, step_s: float, period_s: float, *, first: bool
) -> Floats:
    """Return long work between the steps on any rank, or now and then within them on rank 0."""
    bursts_s = np.where(excess_s > 0.5 * step_s, excess_s, 0)
    own = bursts_s[0, is_step] > 0
    in_a_row = np.count_nonzero(own[1:] & own[:-1]) > own.sum() / 2
    occasional = first and own.sum() <= max(_OCCASIONAL_SHARE * len(own), 1) and not in_a_row
    in_steps_s = bursts_s @ (weight * is_step)
    occasional = occasional and in_steps_s[0] > 2 * lower_median(in_steps_s)
    first_cleared = 1 if occasional else 0  # Only rank 0 may keep its bursts within steps.
    bursts_s[first_cleared:, is_step] = 0
    # A rank that is slow anyway has long steps too, and they are part of that.
    within_s = bursts_s @ (weight * is_step)
    steady_s = excess_s @ (weight * is_step) - within_s
    bursts_s[np.ix_(within_s < steady_s, is_step)] = 0
    bursts_s[bursts_s @ weight <= _LEAST_ALONE_SHARE * period_s] = 0
    return bursts_s
