"""Work out for how long collectives held each rank, in each column of a job's timeline."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.attribution.calls import fresh_ns, spread_evenly
from scalability_profiling.shared.bandwidth import SYMMETRIC
from scalability_profiling.shared.job.calls import RECV, SEND, Calls, groups_on_device, match_calls
from scalability_profiling.shared.job.timeline import Timeline
from scalability_profiling.shared.job.traffic import TIMED_SHARE, Transfers, transfers_of

#: The most rows of ranks and columns of time in the heat map of lateness.
HEAT_ROWS, HEAT_COLUMNS = 64, 60


@dataclass(frozen=True, eq=False)
class Lateness:
    """How long after the first of its group a rank reached a collective, as a mean in seconds."""

    #: The first rank of each row. Where a row holds several, it shows the latest.
    ranks: list[int]
    length_s: float
    #: Rows of ranks × equal stretches of `length_s`.
    values_s: Floats
    #: It covers only the profiled steps.
    from_profile: bool = False


@dataclass(frozen=True, eq=False)
class Holding:
    """The time that ranks spent in collectives during `span`, a stretch of the timeline.

    Arrays have an entry for each column of the span.
    """

    span: slice
    #: By rank and column: the time with any collective under way, and of that the waiting for
    #: peers. Waiting for a peer's section is in neither. None if no call was timed.
    held_ns: Floats | None
    waiting_ns: Floats | None
    #: Over all ranks, as two rows: how many calls were kept and their bytes; and the timed ones'.
    amounts: Floats
    timed_amounts: Floats
    #: From this column on, single columns of `held_ns` are chance, and only longer sums hold.
    whole_until: int
    #: From this column on steps are merged, and all arrays hold means over longer stretches.
    even_from: int
    transfers: list[Transfers]
    lateness: Lateness | None

    @property
    def apart(self) -> Mask:
        """The columns in which ranks are known not to meet, as under DDP's no_sync."""
        apart = (self.amounts[0] == 0) & self.amounts[0].any()
        apart[self.whole_until :] = False
        return np.asarray(apart)

    def is_timed(self, columns: Integers | slice) -> bool:
        """Whether nearly all calls in these columns were timed, by number and by size."""
        return self.held_ns is not None and _nearly_all(
            self.timed_amounts[:, columns], self.amounts[:, columns]
        )


class _Arrivals(NamedTuple):
    """The calls of a batch of ranks that show who was late."""

    per_rank: Integers
    column: NDArray[np.int32]
    late_s: Floats


def find_holding(timeline: Timeline, profiled: slice | None = None) -> Holding:
    """Sum the time for which collectives held each rank, column by column.

    Given the `profiled` columns, it uses the calls that the profile timed, and otherwise all calls.
    """
    span = profiled or slice(0, timeline.columns)
    width = span.stop - span.start
    slowing_flags = 0 if profiled else schema.STEP_PROFILED
    # These two have one more entry, for the calls outside the span.
    slowed = np.append(timeline.flags[span] & slowing_flags != 0, False)
    is_merged = timeline.is_merged[span]
    disturbed = slowed | np.append(timeline.waited_ns[:, span].any(axis=0) & ~is_merged, True)
    held, waiting = (np.zeros((len(timeline.ranks), width)) for _ in range(2))
    amounts, timed_amounts = np.zeros((2, 2, width))
    all_calls = np.zeros(width)
    on_device = any(groups_on_device(rank).any() for rank in timeline.ranks)
    whole_until, transfers, arrivals = width, [], []
    for calls in match_calls(timeline.ranks, "profiled_calls" if profiled else "collectives"):
        columns = _columns(timeline, calls, span)
        counted = (columns >= 0) & (calls.group_size > 1)
        whole_until = int(columns[counted & (calls.weight > 1)].min(initial=whole_until))
        transfers.append(transfers_of(calls, ~slowed[columns]))
        arrivals.append(_arrivals(calls, columns, disturbed, pairs_too=on_device))
        all_calls += np.bincount(columns[counted], calls.weight[counted], width)
        durations_ns = calls.rows["duration_ns"]
        timed = counted & np.isfinite(durations_ns)
        for sums, chosen in ((amounts, counted), (timed_amounts, timed)):
            sums[0] += np.bincount(columns[chosen], minlength=width)
            sums[1] += np.bincount(columns[chosen], calls.rows["size_bytes"][chosen], width)
        if timed.any():
            excused_ns = timeline.waited_ns[calls.ranks, span]
            for matrix, ns in ((held, durations_ns), (waiting, durations_ns - calls.shortest_ns)):
                sums_ns = _sums_ns(calls, columns, timed, np.nan_to_num(ns), width)
                matrix[calls.ranks] = np.maximum(sums_ns - excused_ns, 0)
    even_from = int(np.append(is_merged, True).argmax())
    whole_until = min(whole_until, even_from)
    if even_from < width:
        late = slice(span.start + even_from, span.stop)
        counts, times = (
            [m[:, even_from:] for m in ms] for ms in ((amounts, timed_amounts), (held, waiting))
        )
        _even_out(
            timeline, late, all_calls[even_from:], counts, times if timed_amounts.any() else []
        )
    if not timed_amounts.any():
        return Holding(
            span, None, None, amounts, timed_amounts, whole_until, even_from, transfers, None
        )
    if on_device and timeline.ranks[0].info.time_devices is None:
        whole_until = 0  # Such a recording has the host's starts, which may be steps too early.
    whole = _nearly_all(timed_amounts, amounts)
    lateness = _lateness(timeline, span, arrivals, bool(profiled)) if whole else None
    return Holding(
        span, held, waiting, amounts, timed_amounts, whole_until, even_from, transfers, lateness
    )


def _even_out(
    timeline: Timeline, columns: slice, calls: Floats, amounts: list[Floats], times_ns: list[Floats]
) -> None:
    """Give each step its stretch's mean, in place, since few kept calls lie in the sampled steps.

    `calls` are those that each column's kept ones stand for. A long step keeps its own times, so
    that one stall does not make a rank seem slow for a whole stretch.
    """
    is_long = (timeline.flags[columns] & schema.STEP_LONG != 0) & ~timeline.is_merged[columns]
    for matrix in times_ns:
        matrix[:, is_long] = np.minimum(matrix[:, is_long], timeline.net_ns[:, columns][:, is_long])
    is_usual, is_shared = (timeline.steps[columns] > 0) & ~is_long, timeline.on_all_ranks[columns]
    # Steps that a rank lacks, as after it was killed, would dilute its mean.
    for at in map(np.flatnonzero, (is_usual & is_shared, is_usual & ~is_shared)):
        if not calls[at].any():
            continue
        kept, steps = amounts[0][0, at] / len(timeline.ranks), timeline.steps[columns][at]
        covered = calls[at] * (steps.sum() / calls[at].sum())
        for matrix in (*amounts, *times_ns):
            matrix[:, at] = spread_evenly(matrix[:, at], kept, steps, covered=covered)
        for matrix in times_ns:  # A longer step has that much more of its stretch's time.
            net_ns = timeline.net_ns[:, columns][:, at].astype(float)
            matrix[:, at] *= net_ns / np.maximum(spread_evenly(net_ns, kept, steps), 1)


def _nearly_all(timed_amounts: Floats, amounts: Floats) -> bool:
    return bool((timed_amounts.sum(axis=1) >= TIMED_SHARE * amounts.sum(axis=1)).all())


def _columns(timeline: Timeline, calls: Calls, span: slice) -> Integers:
    """Return the span's column in which each call began; -1 outside the span, and in a section."""
    columns = np.full(len(calls.weight), -1)
    bounds = pairwise(calls.bounds) if span.stop > span.start else ()
    begins_ns = timeline.begin_ns(calls.ranks)[:, span]
    for index, (first, last) in enumerate(bounds, calls.ranks.start):
        starts = calls.rows["start_ns"][first:last]
        begin_ns, end_ns = begins_ns[index - calls.ranks.start], timeline.end_ns[index, span]
        at = end_ns.searchsorted(starts, side="right")
        inside = (at < len(end_ns)) & (starts >= begin_ns.take(at, mode="clip"))
        # Pauses are disjoint and in order, so an odd number of their edges means inside one.
        inside &= timeline.pauses[index].ravel().searchsorted(starts, side="right") & 1 == 0
        columns[first:last] = np.where(inside, at, -1)
    return columns


def _sums_ns(calls: Calls, columns: Integers, chosen: Mask, ns: Floats, width: int) -> Floats:
    """Sum the first `ns` of the chosen calls by rank and column. Calls that overlap count once."""
    matrix = np.zeros((len(calls.bounds) - 1, width))
    for index, (first, last) in enumerate(pairwise(calls.bounds)):
        at = first + np.flatnonzero(chosen[first:last])
        own_ns = fresh_ns(calls.rows["start_ns"][at], ns[at]) * calls.weight[at]
        matrix[index] = np.bincount(columns[at], own_ns, width)
    return matrix


def _arrivals(calls: Calls, columns: Integers, disturbed: Mask, *, pairs_too: bool) -> _Arrivals:
    """Return how late the ranks came to each matched symmetric call outside `disturbed` columns.

    `pairs_too` takes in sends and receives, which on a GPU last until the peer has come.
    """
    meeting = np.array([name in SYMMETRIC for name in schema.OPERATIONS])
    meeting[[SEND, RECV]] = pairs_too
    chosen = meeting[calls.rows["operation"]] & np.isfinite(calls.shortest_ns)
    at = np.flatnonzero(chosen & ~disturbed[columns])
    late_s = (calls.longest_ns[at] - calls.rows["duration_ns"][at]) / 1e9
    return _Arrivals(np.diff(at.searchsorted(calls.bounds)), columns[at].astype(np.int32), late_s)


def _lateness(
    timeline: Timeline, span: slice, arrivals: list[_Arrivals], from_profile: bool
) -> Lateness | None:
    """Average the arrivals into a heat map of ranks by time. Returns None if there are none."""
    elapsed_ns = np.cumsum(timeline.longest_ns[span])
    met = np.zeros(len(elapsed_ns), dtype=bool)
    for batch in arrivals:
        met[batch.column] = True
    if not met.any():
        return None
    ranks = len(timeline.ranks)
    count = int(min(HEAT_COLUMNS, max(met.sum() // 2, 1)))
    bins = np.minimum(elapsed_ns * count // max(elapsed_ns[-1], 1), count - 1)
    means_s = []
    for per_rank, column, late_s in arrivals:
        cells = np.repeat(np.arange(len(per_rank)), per_rank) * count + bins[column]
        sums, counts = (np.bincount(cells, w, len(per_rank) * count) for w in (late_s, None))
        means_s.append((sums / np.where(counts, counts, np.nan)).reshape(-1, count))
    firsts = np.arange(0, ranks, -(-ranks // HEAT_ROWS))
    values = np.fmax.reduceat(np.concatenate(means_s), firsts)
    numbers = [timeline.ranks[i].number for i in firsts]
    return Lateness(numbers, elapsed_ns[-1] / 1e9, values, from_profile)
