"""What a job communicated, and how fast."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.attribution.calls import shared_transfers_ns
from scalability_profiling.shared.bandwidth import SYMMETRIC, bus_factor
from scalability_profiling.shared.job.calls import Calls
from scalability_profiling.shared.job.timeline import Timeline

#: An operation with more sizes than this is shown by the powers of two that they reach.
MAX_SIZES = 12
#: Calls count as timed if this share of them is. On a GPU, the first use of a buffer may not be.
TIMED_SHARE = 0.9

_ALL_TO_ALL = schema.OPERATIONS.index("all_to_all")
#: Takes the place of the size in the key of an all-to-all whose ranks pass different sizes.
_ANY_SIZE = 2**62
#: Fewer sends than this for each rank are set-up or logging.
_LEAST_SENDS = 8

#: An operation, the size of its group, and a size in bytes.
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


class Transfers(NamedTuple):
    """The transfer of each matched call, as the rank that came last saw it."""

    operation: Integers
    group_size: Integers
    size_bytes: Integers
    transfer_ns: Floats


def transfers_of(calls: Calls, undisturbed: Mask) -> Transfers:
    """Return the transfers of those calls to which one of these ranks came last."""
    rows, transfers_ns = calls.rows, calls.shortest_ns.copy()
    came_last = (rows["duration_ns"] == calls.shortest_ns) & undisturbed
    for first, last in pairwise(calls.bounds) if came_last.any() else ():
        at = first + np.flatnonzero(
            np.isfinite(transfers_ns[first:last]) & (rows["peer"][first:last] < 0)
        )
        ends_ns = rows["start_ns"][at] + rows["duration_ns"][at]
        transfers_ns[at] = shared_transfers_ns(
            ends_ns, transfers_ns[at], rows["size_bytes"][at], rows["group"][at]
        )
    at = np.flatnonzero(came_last & np.isfinite(transfers_ns))
    return Transfers(
        rows["operation"][at], calls.group_size[at], rows["size_bytes"][at], transfers_ns[at]
    )


def list_traffic(timeline: Timeline, transfers: Sequence[Transfers]) -> list[Traffic]:
    """Return a row for each operation and size, from the ranks' exact totals."""
    exact: dict[_Key, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    exchanged: set[frozenset[int]] = set()
    for rank in timeline.ranks:
        groups = rank.info.groups
        totals = rank.info.collective_totals
        exchanged.add(frozenset(row[2] for row in totals if row[1] == _ALL_TO_ALL))
        for group, operation, _, *sums in totals:
            if group < len(groups):
                key = (operation, groups[group].size, sums[1] // sums[0])
                exact[key] = [a + b for a, b in zip(exact[key], sums, strict=True)]
    sizes = np.bincount([key[0] for key in exact], minlength=len(schema.OPERATIONS))
    merged: dict[_Key, list[list[int]]] = defaultdict(list)
    for (operation, members, size), sums in sorted(exact.items()):
        binned = size and sizes[operation] > MAX_SIZES
        top = 1 << (size - 1).bit_length() if binned else size
        # Where ranks pass different sizes to one call, no size is that of the call.
        uneven = operation == _ALL_TO_ALL and len(exchanged - {frozenset()}) > 1
        merged[operation, members, _ANY_SIZE if uneven else top].append(sums)
    codes, group_sizes, bytes_each, transfers_ns = map(np.concatenate, zip(*transfers, strict=True))
    on_gloo = "gloo" in str(timeline.ranks[0].info.backend)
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
        calls = count / len(timeline.ranks)
        traffic.append(
            Traffic(
                operation=name,
                size_bytes=round(total_bytes / count),
                mixed_sizes=len(parts) > 1,
                group_size=members,
                calls=calls,
                time_s=calls * total_ns / timed / 1e9 if timed >= TIMED_SHARE * count else None,
                transfer_s=float(np.median(times_ns)) / 1e9 if measurable else None,
                busbw_gb_s=rate * bus_factor(name, members) if rate and name in SYMMETRIC else None,
                bound_only=on_gloo and name == "reduce_scatter",
            )
        )
    return traffic


def untimed(traffic: Sequence[Traffic]) -> list[str]:
    """Return the operations that were not timed, unless they are too few and small to matter."""
    moving = [one for one in traffic if one.group_size > 1]
    amounts = np.array([(one.calls, one.calls * one.size_bytes) for one in moving]).reshape(-1, 2)
    lacking = np.array([one.time_s is None for one in moving], dtype=bool)
    if (amounts[lacking].sum(axis=0) <= (1 - TIMED_SHARE) * amounts.sum(axis=0)).all():
        return []
    return list(dict.fromkeys(one.operation for one in moving if one.time_s is None))


def is_pipeline(traffic: Sequence[Traffic]) -> bool:
    """Whether ranks pass data on from one to the next."""
    return sum(one.calls for one in traffic if one.operation == "send") >= _LEAST_SENDS
