"""Find the time that a rank spent waiting for a peer's section or profiler."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import Integers, Lengths, Mask

#: A peer's pause can hold a rank up this many steps later: the next collective may come only at
#: the end of a cycle of gradient accumulation.
REACH_STEPS = 64
#: Pauses that differ between ranks by no more than this hold no one up.
_NEGLIGIBLE_NS = 100_000


def waiting_for_pauses(
    net_ns: Integers, paused_ns: Lengths, ordinary: Mask, groups: list[slice]
) -> Integers:
    """Return each rank's waiting for its peers' pauses, as (ranks, columns) in nanoseconds.

    A rank that has paused less than a peer is ahead of it, and may have to wait for that long.
    It did wait only where its column took longer both than that of the rank furthest behind and
    than its own usual step. So ranks that never meet, or one that is slow anyway, lose nothing.

    Args:
        net_ns: Each column's length less the rank's own pauses.
        paused_ns: The rank's pauses since the end of the column before.
        ordinary: The columns that are steps like any other.
        groups: The columns of each epoch's steps, within which a usual step is judged.
    """
    waited = np.zeros(net_ns.shape, dtype=np.int64)  # Takes no memory until it is written.
    uneven = np.flatnonzero(paused_ns.max(axis=0) - _NEGLIGIBLE_NS > paused_ns.min(axis=0))
    if not len(uneven):
        return waited
    columns = net_ns.shape[1]
    undisturbed = ordinary.copy()
    # A pause disturbs its own column and the next two.
    undisturbed[np.minimum(uneven[:, None] + np.arange(3), columns - 1)] = False
    usual = np.zeros((len(groups) + 1, len(net_ns)), dtype=np.int64)
    group_of = np.full(columns, len(groups))
    for index, group in enumerate(groups):
        if undisturbed[group].any():
            # Waiting only lengthens steps, and either set of them may be mostly waiting.
            pools = (net_ns[:, group][:, chosen[group]] for chosen in (undisturbed, ordinary))
            usual[index] = np.minimum(*(np.median(pool, axis=1) for pool in pools))
            group_of[group] = index

    ahead = np.zeros(len(net_ns), dtype=np.int64)
    for first, following in zip(uneven, [*uneven[1:], columns], strict=True):
        for column in range(first, min(following, first + REACH_STEPS)):
            # The collective may have come before this column's pauses, or after them.
            after = ahead - paused_ns[:, column]
            after -= after.min()
            limit = np.maximum(ahead, after)
            if limit.max() <= _NEGLIGIBLE_NS:
                break
            behind = [lead.argmin() for lead in (ahead, after) if lead.max() > _NEGLIGIBLE_NS]
            expected = np.maximum(net_ns[behind, column].min(), usual[group_of[column]])
            waited[:, column] = np.clip(net_ns[:, column] - expected, 0, limit)
            ahead = after - waited[:, column]
            ahead -= ahead.min()
        if following > first + REACH_STEPS:
            ahead[:] = 0
    return waited
