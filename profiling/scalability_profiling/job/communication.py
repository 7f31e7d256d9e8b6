"""What a job communicated, how fast, and who waited for whom."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scalability_profiling import schema
from scalability_profiling.bandwidth import SYMMETRIC, bus_factor
from scalability_profiling.job.calls import Calls, Floats, Integers, match_calls
from scalability_profiling.job.timeline import Timeline

#: An operation with more sizes than this is shown by the powers of two that they reach.
MAX_SIZES = 12
HEAT_ROWS, HEAT_COLUMNS = 64, 60

_ALL_TO_ALL = schema.OPERATIONS.index("all_to_all")
_ANY_SIZE = 2**62

_Key = tuple[int, int, int]


@dataclass(frozen=True)
class Traffic:
    """One operation at one size, over the whole run. Counts and times are means over ranks."""

    operation: str
    #: Of the full buffer; the mean, where sizes were put together.
    size_bytes: int
    mixed_sizes: bool
    group_size: int
    calls: float
    time_s: float | None
    #: Medians over the calls that could be matched.
    transfer_s: float | None
    busbw_gb_s: float | None
    #: The transfer is an upper bound, and so the bandwidth a lower one.
    bound_only: bool = False


@dataclass(frozen=True, eq=False)
class Lateness:
    """How long after the first of its group a rank reached a collective, as a mean in seconds."""

    #: The first rank of each row. Where a row holds several, it shows the latest.
    ranks: list[int]
    length_s: float
    values_s: Floats


@dataclass(frozen=True, eq=False)
class Communication:
    traffic: list[Traffic]
    #: The columns in which ranks are known not to meet, as under DDP's no_sync.
    apart: NDArray[np.bool_]
    lateness: Lateness | None = None
    #: On the timeline: the time with any collective under way, and of that the waiting for peers.
    #: Waiting for a peer's section is in neither. None unless nearly all calls were timed.
    held_ns: Floats | None = None
    waiting_ns: Floats | None = None
    #: From this column on only some calls were kept, so those two hold only in their sums.
    whole_until: int = 0


class _Transfers(NamedTuple):
    """One row for each matched call: that of the rank that came last."""

    operation: Integers
    group_size: Integers
    size_bytes: Integers
    transfer_ns: Floats


class _Arrivals(NamedTuple):
    """The undisturbed symmetric calls of a batch of ranks."""

    per_rank: Integers
    column: NDArray[np.int32]
    late_s: Floats


def analyse_communication(timeline: Timeline) -> Communication:
    profiled = np.append((timeline.flags & schema.STEP_PROFILED) != 0, False)
    disturbed = np.append(profiled[:-1] | timeline.waited_ns.any(axis=0), True)
    held, waiting = np.zeros(timeline.net_ns.shape), np.zeros(timeline.net_ns.shape)
    apart, whole_until = np.ones(timeline.columns, dtype=bool), timeline.columns
    count = timed = 0
    transfers, arrivals = [], []
    for calls in match_calls(timeline.ranks):
        columns = _columns(timeline, calls)
        counted = (columns >= 0) & (calls.group_size > 1)
        whole_until = int(columns[counted & (calls.weight > 1)].min(initial=whole_until))
        apart[columns[counted]] = False
        transfers.append(_transfers(calls, ~profiled[columns]))
        arrivals.append(_arrivals(calls, columns, disturbed))
        durations_ns = calls.rows["duration_ns"]
        count += int(counted.sum())
        if here := int(np.isfinite(durations_ns[counted]).sum()):
            timed += here
            for matrix, ns in ((held, durations_ns), (waiting, durations_ns - calls.shortest_ns)):
                sums_ns = _spread(timeline, calls, columns, counted, np.nan_to_num(ns))
                matrix[calls.ranks] = np.maximum(sums_ns - timeline.waited_ns[calls.ranks], 0)
    traffic = _traffic(timeline, _Transfers(*map(np.concatenate, zip(*transfers, strict=True))))
    apart[whole_until if count else 0 :] = False
    if not count or timed / count < 0.9:
        return Communication(traffic, apart)
    lateness = _lateness(timeline, arrivals)
    return Communication(traffic, apart, lateness, held, waiting, whole_until)


def _columns(timeline: Timeline, calls: Calls) -> Integers:
    """The column in which each call began; -1 outside the timeline, and in a section."""
    columns = np.full(len(calls.weight), -1)
    spans = pairwise(calls.bounds) if timeline.columns else ()
    for index, (first, last) in enumerate(spans, calls.ranks.start):
        starts = calls.rows["start_ns"][first:last]
        at = timeline.end_ns[index].searchsorted(starts, side="right")
        inside = (at < timeline.columns) & (
            starts >= timeline.begin_ns[index].take(at, mode="clip")
        )
        # Pauses are disjoint and in order, so an odd number of their edges means inside one.
        inside &= timeline.pauses[index].ravel().searchsorted(starts, side="right") & 1 == 0
        columns[first:last] = np.where(inside, at, -1)
    return columns


def _spread(
    timeline: Timeline, calls: Calls, columns: Integers, counted: NDArray[np.bool_], ns: Floats
) -> Floats:
    """Sum, per rank and column, of the calls' first `ns`. Calls that overlap count once."""
    matrix = np.zeros((len(calls.bounds) - 1, timeline.columns))
    for index, (first, last) in enumerate(pairwise(calls.bounds)):
        at = first + np.flatnonzero(counted[first:last])
        at = at[np.argsort(calls.rows["start_ns"][at], kind="stable")]
        starts = calls.rows["start_ns"][at]
        reach = np.maximum.accumulate(starts + ns[at])
        fresh = np.maximum(reach - np.maximum(starts, np.append(0, reach)[:-1]), 0)
        matrix[index] = np.bincount(columns[at], fresh * calls.weight[at], timeline.columns)
    return matrix


def _transfers(calls: Calls, undisturbed: NDArray[np.bool_]) -> _Transfers:
    rows = calls.rows
    came_last = (rows["duration_ns"] == calls.shortest_ns) & undisturbed
    transfers_ns = _transfers_ns(calls) if came_last.any() else calls.shortest_ns
    at = np.flatnonzero(came_last & np.isfinite(transfers_ns))
    return _Transfers(
        rows["operation"][at], calls.group_size[at], rows["size_bytes"][at], transfers_ns[at]
    )


def _transfers_ns(calls: Calls) -> Floats:
    """Calls that overlap in a group queue for it. They share the time that it was busy by size."""
    rows, transfers_ns = calls.rows, calls.shortest_ns.copy()
    for first, last in pairwise(calls.bounds):
        at = first + np.flatnonzero(
            np.isfinite(transfers_ns[first:last]) & (rows["peer"][first:last] < 0)
        )
        ends = rows["start_ns"][at] + rows["duration_ns"][at]
        # Each group gets a stretch of the time axis to itself.
        ends = ends + rows["group"][at] * 2 * ends.max(initial=0)
        order = np.argsort(ends - transfers_ns[at], kind="stable")
        at, ends = at[order], ends[order]
        starts, reach = ends - transfers_ns[at], np.maximum.accumulate(ends)
        fresh = starts >= np.append(-np.inf, reach[:-1])
        if fresh.all():
            continue
        busy, firsts = np.cumsum(fresh) - 1, np.flatnonzero(fresh)
        length = (np.maximum.reduceat(ends, firsts) - starts[firsts])[busy]
        size = rows["size_bytes"][at] + 1.0
        share = size / np.bincount(busy, size)[busy]
        # A small call among large ones tells nothing of its own speed.
        telling = share * np.bincount(busy)[busy] > 0.125
        transfers_ns[at] = np.where(telling, np.minimum(length * share, transfers_ns[at]), np.nan)
    return transfers_ns


def _traffic(timeline: Timeline, transfers: _Transfers) -> list[Traffic]:
    exact: dict[_Key, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    exchanged: set[frozenset[int]] = set()
    for rank in timeline.ranks:
        groups = rank.info.get("groups", [])
        totals = rank.info.get("collective_totals", [])
        exchanged.add(frozenset(row[2] for row in totals if row[1] == _ALL_TO_ALL))
        for group, operation, _, *sums in totals:
            if group < len(groups):
                key = (operation, groups[group]["size"], sums[1] // sums[0])
                exact[key] = [a + b for a, b in zip(exact[key], sums, strict=True)]
    sizes = np.bincount([key[0] for key in exact], minlength=len(schema.OPERATIONS))
    merged: dict[_Key, list[list[int]]] = defaultdict(list)
    for (operation, members, size), sums in sorted(exact.items()):
        binned = size and sizes[operation] > MAX_SIZES
        top = 1 << (size - 1).bit_length() if binned else size
        # Where ranks pass different sizes to one call, no size is that of the call.
        uneven = operation == _ALL_TO_ALL and len(exchanged - {frozenset()}) > 1
        merged[operation, members, _ANY_SIZE if uneven else top].append(sums)
    codes, group_sizes, bytes_each, transfers_ns = transfers
    on_gloo = "gloo" in str(timeline.ranks[0].info.get("backend"))
    traffic = []
    for (operation, members, top), parts in merged.items():
        count, total_bytes, timed, total_ns = map(sum, zip(*parts, strict=True))
        bottom = top // 2 + 1 if top and sizes[operation] > MAX_SIZES else top
        alike = (codes == operation) & (group_sizes == members)
        alike &= (bytes_each >= (0 if top == _ANY_SIZE else bottom)) & (bytes_each <= top)
        times_ns, name = transfers_ns[alike].clip(1), schema.OPERATIONS[operation]
        # A send or a broadcast's root may be done before its data has arrived.
        measurable = len(times_ns) > 0 and name not in ("send", "recv")
        rate = float(np.median(bytes_each[alike] / times_ns)) if measurable else 0
        traffic.append(
            Traffic(
                operation=name,
                size_bytes=round(total_bytes / count),
                mixed_sizes=len(parts) > 1,
                group_size=members,
                calls=count / len(timeline.ranks),
                time_s=total_ns / 1e9 / len(timeline.ranks) if timed >= 0.99 * count else None,
                transfer_s=float(np.median(times_ns)) / 1e9 if measurable else None,
                busbw_gb_s=rate * bus_factor(name, members) if rate and name in SYMMETRIC else None,
                bound_only=on_gloo and name == "reduce_scatter",
            )
        )
    return traffic


def _arrivals(calls: Calls, columns: Integers, disturbed: NDArray[np.bool_]) -> _Arrivals:
    symmetric = np.array([name in SYMMETRIC for name in schema.OPERATIONS])
    chosen = symmetric[calls.rows["operation"]] & np.isfinite(calls.shortest_ns)
    at = np.flatnonzero(chosen & ~disturbed[columns])
    late_s = (calls.longest_ns[at] - calls.rows["duration_ns"][at]) / 1e9
    return _Arrivals(np.diff(at.searchsorted(calls.bounds)), columns[at].astype(np.int32), late_s)


def _lateness(timeline: Timeline, arrivals: list[_Arrivals]) -> Lateness | None:
    met = np.zeros(timeline.columns, dtype=bool)
    for batch in arrivals:
        met[batch.column] = True
    if not met.any():
        return None
    ranks = len(timeline.ranks)
    elapsed_ns = np.cumsum(timeline.net_ns.max(axis=0))
    count = int(min(HEAT_COLUMNS, max(met.sum() // 2, 1)))
    bins = np.minimum(elapsed_ns * count // max(elapsed_ns[-1], 1), count - 1)
    means_s = []
    for per_rank, column, late_s in arrivals:
        cells = np.repeat(np.arange(len(per_rank)), per_rank) * count + bins[column]
        sums, counts = (np.bincount(cells, w, len(per_rank) * count) for w in (late_s, None))
        means_s.append((sums / np.where(counts, counts, np.nan)).reshape(-1, count))
    firsts = np.arange(0, ranks, -(-ranks // HEAT_ROWS))
    values = np.fmax.reduceat(np.concatenate(means_s), firsts)
    return Lateness([timeline.ranks[i].number for i in firsts], elapsed_ns[-1] / 1e9, values)
