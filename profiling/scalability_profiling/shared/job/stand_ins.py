"""Choose the steps whose mean stands in for those that were profiled, skipped or not run."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Integers, Mask
from scalability_profiling.shared.job.placing import EpochSpan
from scalability_profiling.shared.job.timeline import (
    STEP_SKIPPED,
    Timeline,
)

#: The flags of steps whose time is not that of an ordinary step.
UNUSABLE = schema.STEP_PROFILED | schema.STEP_CUT | STEP_SKIPPED

#: An epoch with fewer plain steps than the first number borrows from earlier epochs: the latest
#: steps, up to the second number or its own length, whichever is more.
_ENOUGH, _BORROWED_STEPS = 3, 100
#: Cycles are sought up to this many steps. In a pool of more than so many of the longest cycles,
#: a part cycle is negligible.
_LONGEST_CYCLE, _MOST_CYCLES = 64, 16
#: Steps are even if their standard deviation is below the first share of their mean. A cycle fits
#: if it leaves less than the second share of their variance.
_EVEN_SPREAD, _MOST_UNEXPLAINED = 0.1, 0.1


def stand_ins(timeline: Timeline, epoch: EpochSpan, plain: Mask) -> Integers:
    """Return the columns of the steps that stand in for an epoch's missing ones.

    They are from this epoch or earlier ones, so that a published value is final. `plain` marks the
    usable steps that are not the first of their loop.
    """
    own = np.arange(epoch.head + 1, epoch.tail)
    pool = own[plain[own]]
    warm_up = timeline.epochs[0]
    enough = max(_ENOUGH, timeline.steps[own].sum() // 2)
    if timeline.steps[pool].sum() < enough and epoch is not warm_up:
        pool = warm_up.tail + np.flatnonzero(plain[warm_up.tail : epoch.tail])
        pool = pool[-max(_BORROWED_STEPS, len(own)) :]
        if len(pool) < _ENOUGH:
            early = np.flatnonzero(plain[: warm_up.tail])
            pool = np.concatenate([early[len(early) // 2 :], pool])
    if len(pool):
        return pool
    # A loop's first step includes starting the loader, so it is the last resort.
    firsts = own[(timeline.flags[own] & UNUSABLE) == 0]
    unprofiled = own[(timeline.flags[own] & schema.STEP_PROFILED) == 0]
    return np.asarray(firsts if len(firsts) else unprofiled)


def whole_cycles(timeline: Timeline, pool: Integers) -> Integers:
    """Return `pool`, cut to equally many steps of each phase if the step time repeats in a cycle.

    It does so with gradient accumulation.
    """
    if not 4 <= len(pool) <= _MOST_CYCLES * _LONGEST_CYCLE:  # Two cycles take four steps.
        return pool
    if timeline.is_merged[pool].any():
        return pool
    heads = np.array([epoch.head for epoch in timeline.epochs])
    positions = pool - heads[heads.searchsorted(pool) - 1]
    times = timeline.longest_ns[pool].astype(float)
    if times.std() < _EVEN_SPREAD * times.mean():
        return pool
    for cycle in range(2, min(_LONGEST_CYCLE, len(pool) // 2) + 1):
        phases = positions % cycle
        counts = np.bincount(phases, minlength=cycle)
        if counts.min() < 2:
            continue
        means = np.bincount(phases, times) / counts
        if (times - means[phases]).var() < _MOST_UNEXPLAINED * times.var():
            return np.sort(
                np.concatenate([pool[phases == p][-counts.min() :] for p in range(cycle)])
            )
    return pool
