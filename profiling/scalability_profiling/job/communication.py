"""What a job communicated, how fast, and who waited for whom."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from scalability_profiling import schema
from scalability_profiling.bandwidth import SYMMETRIC, bus_factor
from scalability_profiling.job.calls import Calls, Floats, Integers, match_calls
from scalability_profiling.job.timeline import Timeline
from scalability_profiling.trace.intervals import covered_before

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


def analyse_communication(timeline: Timeline) -> Communication:
    calls = match_calls(timeline.ranks)
    columns = _columns(timeline, calls)
    profiled = np.append((timeline.flags & schema.STEP_PROFILED) != 0, False)
    traffic = _traffic(timeline, calls, ~profiled[columns])
    counted = (columns >= 0) & (calls.group_size > 1)
    whole_until = int(columns[counted & (calls.weight > 1)].min(initial=timeline.columns))
    apart = np.bincount(columns[counted], minlength=timeline.columns) == 0
    apart[whole_until if counted.any() else 0 :] = False
    if not counted.any() or np.isfinite(calls.rows["duration_ns"][counted]).mean() < 0.9:
        return Communication(traffic, apart)
    waits_ns = np.nan_to_num(calls.rows["duration_ns"] - calls.shortest_ns)
    held, waiting = (
        np.maximum(_spread(timeline, calls, columns, counted, ns) - timeline.waited_ns, 0)
        for ns in (np.nan_to_num(calls.rows["duration_ns"]), waits_ns)
    )
    lateness = _lateness(timeline, calls, columns)
    return Communication(traffic, apart, lateness, held, waiting, whole_until)


def _columns(timeline: Timeline, calls: Calls) -> Integers:
    """The column in which each call began; -1 outside the timeline, and in a section."""
    columns = np.full(len(calls.weight), -1)
    for index in range(len(timeline.ranks) if timeline.columns else 0):
        own = slice(*calls.bounds[index : index + 2])
        starts = calls.rows["start_ns"][own]
        at = timeline.end_ns[index].searchsorted(starts, side="right")
        inside = starts >= np.append(timeline.begin_ns[index], np.iinfo(np.int64).max)[at]
        if len(pauses := timeline.pauses[index]):
            inside &= covered_before(pauses, starts + 1) == covered_before(pauses, starts)
        columns[own] = np.where(inside, at, -1)
    return columns


def _spread(
    timeline: Timeline, calls: Calls, columns: Integers, counted: NDArray[np.bool_], ns: Floats
) -> Floats:
    """Sum, per rank and column, of the calls' first `ns`. Calls that overlap count once."""
    matrix = np.zeros(timeline.net_ns.shape)
    for index in range(len(matrix)):
        first, last = calls.bounds[index : index + 2]
        at = first + np.flatnonzero(counted[first:last])
        at = at[np.argsort(calls.rows["start_ns"][at], kind="stable")]
        starts = calls.rows["start_ns"][at]
        reach = np.maximum.accumulate(starts + ns[at])
        fresh = np.maximum(reach - np.maximum(starts, np.append(0, reach)[:-1]), 0)
        matrix[index] = np.bincount(columns[at], fresh * calls.weight[at], timeline.columns)
    return matrix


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


def _traffic(timeline: Timeline, calls: Calls, undisturbed: NDArray[np.bool_]) -> list[Traffic]:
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
    rows, transfers_ns = calls.rows, _transfers_ns(calls)
    on_gloo = "gloo" in str(timeline.ranks[0].info.get("backend"))
    # One row for each matched call: that of the rank that came last.
    lasts = np.flatnonzero(
        (rows["duration_ns"] == calls.shortest_ns) & undisturbed & np.isfinite(transfers_ns)
    )
    codes, group_sizes, bytes_each = (
        column[lasts] for column in (rows["operation"], calls.group_size, rows["size_bytes"])
    )
    traffic = []
    for (operation, members, top), parts in merged.items():
        count, total_bytes, timed, total_ns = map(sum, zip(*parts, strict=True))
        bottom = top // 2 + 1 if top and sizes[operation] > MAX_SIZES else top
        alike = (codes == operation) & (group_sizes == members)
        alike &= (bytes_each >= (0 if top == _ANY_SIZE else bottom)) & (bytes_each <= top)
        times_ns, name = transfers_ns[lasts[alike]].clip(1), schema.OPERATIONS[operation]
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


def _lateness(timeline: Timeline, calls: Calls, columns: Integers) -> Lateness | None:
    symmetric = np.array([name in SYMMETRIC for name in schema.OPERATIONS])
    disturbed = (timeline.flags & schema.STEP_PROFILED != 0) | timeline.waited_ns.any(axis=0)
    chosen = symmetric[calls.rows["operation"]] & np.isfinite(calls.shortest_ns)
    chosen &= ~np.append(disturbed, True)[columns]
    if not chosen.any():
        return None
    ranks = len(timeline.ranks)
    elapsed_ns = np.cumsum(timeline.net_ns.max(axis=0))
    count = int(min(HEAT_COLUMNS, max(len(np.unique(columns[chosen])) // 2, 1)))
    bins = np.minimum(elapsed_ns * count // max(elapsed_ns[-1], 1), count - 1)
    cells = (
        np.repeat(np.arange(ranks), np.diff(calls.bounds))[chosen] * count + bins[columns[chosen]]
    )
    late_s = (calls.longest_ns - calls.rows["duration_ns"])[chosen] / 1e9
    sums, counts = (np.bincount(cells, w, ranks * count).reshape(ranks, -1) for w in (late_s, None))
    firsts = np.arange(0, ranks, -(-ranks // HEAT_ROWS))
    values = np.fmax.reduceat(sums / np.where(counts, counts, np.nan), firsts)
    return Lateness([timeline.ranks[i].number for i in firsts], elapsed_ns[-1] / 1e9, values)
