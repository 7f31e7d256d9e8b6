"""How late each rank was in each window of time, and how much of that was its own doing.

A rank is late through its own work only if it left its previous collective together with the ranks
that it is compared with. After a receive, or another group's call, it may just pass a delay on.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.attribution.arrays import Floats, Integers, median
from scalability_profiling.shared.attribution.arrivals import OwnLateness, Windows
from scalability_profiling.shared.attribution.stragglers import first_of_each_window
from scalability_report.diagnosis.layout.grid import CallGrid
from scalability_report.diagnosis.layout.series import is_pairwise
from scalability_report.diagnosis.layout.topology import TP, Topology
from scalability_report.diagnosis.slow.arrivals import Arrivals
from scalability_report.diagnosis.slow.patterns import Patterns
from scalability_report.diagnosis.slow.pipeline import first_pass_delays

#: In place of a grid or a set of peers, for a call that has none.
_UNRELATED = -1
#: How many kinds of call are tested for inherited lag, and on how many pairs of ranks.
_MAX_KINDS, _MAX_PAIRS = 32, 24
#: Lateness is marked if it is above this share of the time since the rank's previous call.
_MARKED_SHARE = 0.12
#: Spreads that differ by less than this count as equal.
_RESOLUTION_S = 2e-6
#: A rank is seen in a window if its log holds more than this share of the calls.
_SEEN_SHARE = 0.9
#: Without steps: the share of calls that is taken for start-up, the collectives that a window
#: needs, the most windows, and about how many times are sampled to place them.
_START_UP_SHARE, _CALLS_PER_WINDOW, _MAX_WINDOWS, _SAMPLED_TIMES = 0.1, 4, 40, 100_003


def make_windows(arrivals: Arrivals, patterns: Patterns | None) -> Windows:
    """Divide the run into the windows of time in which ranks are compared.

    They are whole steps if those were found, or else equal stretches of the calls after the first
    tenth.
    """
    if patterns is None:
        known = arrivals.time_s[:: max(len(arrivals.time_s) // _SAMPLED_TIMES, 1)]
        known = known[np.isfinite(known)]
        calls = max((len(grid.sequence) for grid in arrivals.grids), default=0)
        shares = np.linspace(
            _START_UP_SHARE, 1, min(max(calls // _CALLS_PER_WINDOW, 1), _MAX_WINDOWS) + 1
        )
        bounds_s = np.unique(np.quantile(known, shares))
        return Windows(bounds_s, np.full(len(bounds_s) - 1, np.nan))
    count = len(patterns.step_s)
    firsts = first_of_each_window(count)
    steps = np.add.reduceat(np.where(np.isfinite(patterns.step_s), 1.0, np.nan), firsts)
    bounds_s = patterns.bounds_s[[*firsts, count]]
    real = np.diff(bounds_s) > 0
    return Windows(bounds_s[np.append(True, real)], steps[real])


def find_lateness(arrivals: Arrivals, bounds_s: Floats) -> OwnLateness:
    """Return how late each rank's own work made it in each window between `bounds_s`."""
    topology = arrivals.topology
    layout, world_size = topology.layout, topology.world_size
    if layout and layout.pp > 1:
        unlike = layout.pp == world_size
    else:
        unlike = bool(is_pairwise(topology.evidence.operations.operation).any()) and not layout
    twins = np.arange(world_size) // (
        layout.tp * layout.dp if layout and not unlike else world_size
    )
    tensor, wide, marked, peak, logged, made = np.zeros((6, world_size, len(bounds_s) - 1))
    previous, communicator_of_row = _previous_calls(arrivals)
    circle, across_stages = _circles(arrivals.topology, twins)
    for grid in arrivals.grids:
        time_s = grid.of(arrivals.comparable_s)
        last_s: Floats = np.fmax.reduce(grid.of(arrivals.time_s), axis=0)
        window = np.searchsorted(bounds_s, last_s) - 1
        inside = np.flatnonzero((window >= 0) & (window < len(bounds_s) - 1))
        if not len(inside):
            continue
        inside = inside[np.argsort(window[inside], kind="stable")]
        time_s, rows, window = time_s[:, inside], grid.rows[:, inside], window[inside]
        before = np.where(rows >= 0, previous[rows], -1)
        left = np.where(before >= 0, communicator_of_row[before], _UNRELATED)
        peers = np.where(left >= 0, left * world_size + circle[grid.ranks, None], _UNRELATED)
        before_s = np.where(before >= 0, arrivals.comparable_s[before], np.nan)
        middle_s = _stage_middle(grid, time_s, twins)
        shift_s = middle_s if across_stages else 0
        earlier_s = before_s - (_stage_middle(grid, before_s, twins) if across_stages else 0)
        ahead = _behind_most(time_s, peers)[1] < before_s if across_stages else None
        kinds = _kinds(arrivals, rows, before)
        carried = _carries(time_s - shift_s, earlier_s, peers, kinds, window)
        own_s = _own(time_s - shift_s, earlier_s, peers, carried, ahead)
        firsts = np.flatnonzero(np.diff(window, prepend=-1))
        cells = np.ix_(grid.ranks, window[firsts])
        (tensor if grid.communicator.role == TP else wide)[cells] += np.add.reduceat(
            own_s, firsts, 1
        )
        if grid.communicator.role != TP:
            marked_s = np.where(own_s > _MARKED_SHARE * (time_s - before_s), own_s, 0)
            marked[cells] += np.add.reduceat(marked_s, firsts, 1)
        logged[cells] += np.add.reduceat(np.isfinite(time_s), firsts, 1, dtype=int)
        made[cells] += np.diff(firsts, append=len(window))
        behind_s = np.fmax(time_s - middle_s, 0)
        peak[cells] = np.maximum(peak[cells], np.maximum.reduceat(behind_s, firsts, 1))
    return OwnLateness(
        tensor.clip(0),
        wide.clip(0),
        first_pass_delays(arrivals, bounds_s),
        marked,
        peak,
        logged > _SEEN_SHARE * made,
        twins,
        np.array([layout.replica(rank) for rank in range(world_size)]) if layout else twins,
        unlike,
    )


def _circles(topology: Topology, twins: Integers) -> tuple[Integers, bool]:
    """Return a number for each rank, equal for comparable ranks, and whether those span stages.

    What looks like a call of all ranks may join only each replica's. Ranks of two replicas then do
    not leave it together, so where members were inferred, a rank is compared within its own.
    """
    layout, ranks = topology.layout, np.arange(topology.world_size)
    if layout is None or layout.dp in (1, layout.world_size):
        return twins, False
    if layout.tp == 1:
        return ranks % layout.dp, True
    inferred = any(communicator.inferred for communicator in topology.communicators)
    return ranks // layout.tp if inferred else twins, False


def _previous_calls(arrivals: Arrivals) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return each row's previous call that involved a peer, and each row's grid.

    Both are (rows,) arrays of indices, with -1 for none. The previous call is the same rank's.
    """
    evidence = arrivals.topology.evidence
    table = evidence.operations
    of_stream = np.full(len(evidence.streams), _UNRELATED, dtype=np.int32)
    for index, grid in enumerate(arrivals.grids):
        of_stream[list(grid.communicator.streams.values())] = index
    pairwise = is_pairwise(table.operation)
    communicator = np.where(pairwise, _UNRELATED, of_stream[table.stream]).astype(np.int32)
    position = np.where(pairwise | (communicator >= 0), np.arange(len(table), dtype=np.int32), -1)
    previous = np.concatenate([[-1], np.maximum.accumulate(position)[:-1]]).astype(np.int32)
    previous[evidence.rank_of_row[previous] != evidence.rank_of_row] = -1
    return previous, communicator


def _kinds(arrivals: Arrivals, rows: NDArray[np.int32], before: NDArray[np.int32]) -> Integers:
    """Return a number for each call, equal for those that play the same part in each step."""
    table = arrivals.topology.evidence.operations
    kind = np.zeros(rows.shape[1], dtype=np.int64)
    for row in (rows.max(axis=0), before.max(axis=0)):
        kind = (kind * 1_000_003 + table.size[row]) * 16 + table.operation[row]
    return kind


def _own(
    time_s: Floats,
    before_s: Floats,
    peers: Integers,
    carried: NDArray[np.bool_],
    ahead: NDArray[np.bool_] | None,
) -> Floats:
    """Return the lateness that is each member's own, as a (members, calls) array in seconds.

    A host that runs ahead of its device carries its lateness on; it is counted only once.

    `ahead` says where a peer made this call before the rank made its last, if the times cannot.
    """
    late_s, first_s = _behind_most(time_s, peers)
    earlier_s, _ = _behind_most(before_s, peers)
    carried = carried | (first_s < before_s if ahead is None else ahead)
    gained_s = np.where(late_s >= earlier_s / 2, late_s - earlier_s, 0)
    return np.where(carried, gained_s, late_s)


def _behind_most(time_s: Floats, peers: Integers) -> tuple[Floats, Floats]:
    """Return how long after half of its peers each member came, and when the first of them did.

    Both are (members, calls) arrays in seconds. For a pair this is the last arrival less the
    second-last. In a larger group, two slow ranks do not hide each other.
    """
    peers = np.where(np.isfinite(time_s), peers, _UNRELATED)
    order = np.lexsort((time_s, peers), axis=0)
    group, ordered = (np.take_along_axis(v, order, 0) for v in (peers, time_s))
    place = np.arange(len(time_s))[:, None]
    edge = np.diff(group, axis=0, prepend=-2, append=-2) != 0
    first = np.maximum.accumulate(np.where(edge[:-1], place, 0))
    last = np.minimum.accumulate(np.where(edge[1:], place, len(time_s))[::-1])[::-1]
    reference = (first + last) // 2
    behind = np.maximum(ordered - np.take_along_axis(ordered, reference, 0), 0)
    late_s, first_s = np.empty((2, *time_s.shape))
    np.put_along_axis(late_s, order, np.where(group == _UNRELATED, 0, behind), 0)
    np.put_along_axis(first_s, order, np.take_along_axis(ordered, first, 0), 0)
    return late_s, first_s


def _carries(
    time_s: Floats, before_s: Floats, peers: Integers, kinds: Integers, window: Integers
) -> NDArray[np.bool_]:
    """Return, for each call, whether its kind inherits the lags of the call before it.

    If it does, the lag between two ranks varies more than its change from call to call. If the
    earlier call made them wait for each other, the change varies more. Each call is compared with
    the one a window later, so that its place in the step makes no difference.
    """
    upper = np.unique(np.linspace(0, len(time_s) - 2, _MAX_PAIRS).astype(int))
    related = (peers[upper] == peers[upper + 1]) & (peers[upper] != _UNRELATED)
    lag = np.where(related, time_s[upper] - time_s[upper + 1], np.nan)
    change = lag - (before_s[upper] - before_s[upper + 1])
    carried = np.zeros(len(kinds), dtype=bool)
    values, counts = np.unique(kinds, return_counts=True)
    for value in values[np.argsort(-counts)[:_MAX_KINDS]]:
        at = np.flatnonzero(kinds == value)
        apart = max(int(np.median(np.unique(window[at], return_counts=True)[1])), 1)
        spreads = [
            median(np.abs(v[:, at[apart:]] - v[:, at[:-apart]]).reshape(1, -1), 1)[0]
            for v in (change, lag)
        ]
        carried[at] = spreads[0] + _RESOLUTION_S < spreads[1]
    return carried


def _stage_middle(grid: CallGrid, time_s: Floats, twins: Integers) -> Floats:
    """Return the lower median arrival of each member's stage, as (members, calls) in seconds."""
    middle_s = np.empty(time_s.shape)
    firsts = np.flatnonzero(np.diff(twins[grid.ranks], prepend=-1)).tolist()
    for start, stop in zip(firsts, [*firsts[1:], len(time_s)], strict=True):
        ordered = np.sort(time_s[start:stop], axis=0)
        middle = np.maximum(np.isfinite(ordered).sum(axis=0, keepdims=True) - 1, 0) // 2
        middle_s[start:stop] = np.take_along_axis(ordered, middle, 0)
    return middle_s
