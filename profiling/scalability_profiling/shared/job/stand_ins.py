"""Choose the steps whose mean stands in for those that were profiled, skipped or not run."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.timeline import (
    STEP_SKIPPED,
    EpochSpan,
    Mask,
    Matrix,
    Timeline,
)

UNUSABLE = schema.STEP_PROFILED | schema.STEP_CUT | STEP_SKIPPED

_ENOUGH = 3
_LONGEST_CYCLE = 64


def stand_ins(timeline: Timeline, epoch: EpochSpan, plain: Mask) -> Matrix:
    """Columns, from this epoch or earlier ones, so that a published value is final.

    `plain` marks the usable steps that are not the first of their loop.
    """
    own = np.arange(epoch.head + 1, epoch.tail)
    pool = own[plain[own]]
    warm_up = timeline.epochs[0]
    if len(pool) < max(_ENOUGH, len(own) // 2) and epoch is not warm_up:
        pool = warm_up.tail + np.flatnonzero(plain[warm_up.tail : epoch.tail])
        pool = pool[-max(100, len(own)) :]
        if len(pool) < _ENOUGH:
            early = np.flatnonzero(plain[: warm_up.tail])
            pool = np.concatenate([early[len(early) // 2 :], pool])
    if len(pool):
        return pool
    # A loop's first step includes starting the loader, so it is the last resort.
    firsts = own[(timeline.flags[own] & UNUSABLE) == 0]
    unprofiled = own[(timeline.flags[own] & schema.STEP_PROFILED) == 0]
    return np.asarray(firsts if len(firsts) else unprofiled)


def whole_cycles(timeline: Timeline, pool: Matrix) -> Matrix:
    """Where step time repeats, as with gradient accumulation, equally many steps of each phase."""
    if not 4 <= len(pool) <= 16 * _LONGEST_CYCLE:  # In a longer pool, a part cycle is negligible.
        return pool
    heads = np.array([epoch.head for epoch in timeline.epochs])
    positions = pool - heads[heads.searchsorted(pool) - 1]
    times = timeline.net_ns[:, pool].max(axis=0).astype(float)
    if times.std() < 0.1 * times.mean():
        return pool
    for cycle in range(2, min(_LONGEST_CYCLE, len(pool) // 2) + 1):
        phases = positions % cycle
        counts = np.bincount(phases, minlength=cycle)
        if counts.min() < 2:
            continue
        means = np.bincount(phases, times) / counts
        if (times - means[phases]).var() < 0.1 * times.var():
            return np.sort(
                np.concatenate([pool[phases == p][-counts.min() :] for p in range(cycle)])
            )
    return pool
