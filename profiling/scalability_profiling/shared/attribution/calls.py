"""How long one rank's collectives held it, and how much of each call was transfer.

A collective ends at about the same moment on all its ranks, and the rank that came last waited for
no one. So a call's transfer is its shortest duration among its ranks, and the rest is waiting.
No clocks need agree. The arrays here have one entry for each call.
"""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask

#: A call with less than this share of the mean size of those it overlaps says nothing of its speed.
_TELLING_SHARE = 0.125
#: Once only some calls are kept, a rank's held time is judged over so many: eight bursts.
_LEAST_KEPT_CALLS = 512


def fresh_ns(starts_ns: Integers, lengths_ns: Floats) -> Floats:
    """Return the part of each stretch that no earlier one covers, so that overlaps count once."""
    order = np.argsort(starts_ns, kind="stable")
    starts = starts_ns[order]
    reach = np.maximum.accumulate(starts + lengths_ns[order])
    fresh = np.empty(len(order))
    fresh[order] = np.maximum(reach - np.maximum(starts, np.append(starts[:1], reach[:-1])), 0)
    return fresh


def one_after_another(issued_ns: Integers, durations_ns: Floats) -> Integers:
    """Return the earliest starts of calls that one queue ran in the order of their issue."""
    before_ns = np.cumsum(durations_ns) - durations_ns
    return np.asarray(before_ns + np.maximum.accumulate(issued_ns - before_ns), dtype=np.int64)


def shared_transfers_ns(
    ends_ns: Floats, shortest_ns: Floats, size_bytes: Integers, group: Integers
) -> Floats:
    """Return each call's transfer. Calls that overlap in a group share its busy time by size.

    The result is NaN for a small call among large ones.
    """
    # Each group gets a stretch of the time axis to itself.
    ends = ends_ns + group * 2 * ends_ns.max(initial=0)
    order = np.argsort(ends - shortest_ns, kind="stable")
    ends, own_ns = ends[order], shortest_ns[order]
    starts, reach = ends - own_ns, np.maximum.accumulate(ends)
    fresh = starts >= np.append(-np.inf, reach[:-1])
    if fresh.all():
        return shortest_ns
    busy, firsts = np.cumsum(fresh) - 1, np.flatnonzero(fresh)
    length = (np.maximum.reduceat(ends, firsts) - starts[firsts])[busy]
    size = size_bytes[order] + 1.0
    share = size / np.bincount(busy, size)[busy]
    telling = share * np.bincount(busy)[busy] > _TELLING_SHARE
    transfers_ns = np.empty(len(order))
    transfers_ns[order] = np.where(telling, np.minimum(length * share, own_ns), np.nan)
    return transfers_ns


def spread_evenly(
    values: Floats,
    kept_calls: Floats,
    steps: Mask | Integers,
    least_calls: int = _LEAST_KEPT_CALLS,
    covered: Floats | None = None,
) -> Floats:
    """Average a rows × columns matrix over stretches of steps that each hold so many calls.

    Where only some calls were kept, each standing for many, a single column is mostly chance.
    `steps` counts each column's steps, and `covered` those that its values are of, if other.
    """
    before = np.cumsum(kept_calls) - kept_calls
    last = max(kept_calls.sum() // least_calls - 1, 0)
    stretch = np.minimum(before // least_calls, last)
    # The calls that were left out come after those that stand for them.
    stretch = np.maximum.accumulate(np.where((kept_calls > 0) & (steps > 0), stretch, 0))
    firsts = np.flatnonzero(np.diff(stretch, prepend=-1))
    totals = np.add.reduceat(steps if covered is None else covered, firsts, dtype=float)
    means = np.add.reduceat(values, firsts, axis=1) / np.maximum(totals, 1)
    return np.asarray(np.repeat(means, np.diff(firsts, append=len(stretch)), axis=1) * steps)
