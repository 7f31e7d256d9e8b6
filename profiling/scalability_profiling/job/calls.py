"""The recorded collectives of all ranks, each matched with its peers' views of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scalability_profiling import schema
from scalability_profiling.job.data import Rank, Table, batches, concatenate

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

SEND, RECV = (schema.OPERATIONS.index(name) for name in ("send", "recv"))


@dataclass(frozen=True)
class Calls:
    """The calls of some ranks, in their order. The i-th rank's are `slice(*bounds[i : i + 2])`."""

    #: Which of the ranks these are.
    ranks: slice
    rows: Table
    bounds: Integers
    group_size: Integers
    #: How many calls a row stands for.
    weight: Floats
    #: The shortest and longest duration among the peers; NaN for a call that was not matched.
    shortest_ns: Floats
    longest_ns: Floats


class _Views(NamedTuple):
    """Per call: how many ranks timed it, and the least and the most that they saw."""

    stream: Integers
    sequence: Integers
    seen: Integers
    shortest_ns: Floats
    longest_ns: Floats


def match_calls(ranks: Sequence[Rank]) -> Iterator[Calls]:
    """In batches, since a copy of a large job's calls would not fit beside them."""
    identities: dict[tuple[str, str], int] = {}
    groups = [_groups(rank, identities) for rank in ranks]
    tables = [rank.tables["collectives"] for rank in ranks]
    parts = list(batches(ranks, "collectives"))
    # After a receive from anyone, the counts of sends and receives no longer agree.
    paired = not any(((t["operation"] == RECV) & (t["peer"] < 0)).any() for t in tables)
    span = 1 + max(
        max(rank.number, int(table["peer"].max(initial=0)))
        for rank, table in zip(ranks, tables, strict=True)
    )

    def gather(part: slice) -> tuple[Table, Integers, Integers]:
        own = [
            known.take(t["group"], axis=0)
            for known, t in zip(groups[part], tables[part], strict=True)
        ]
        bounds = np.cumsum([0, *map(len, own)])
        return concatenate("collectives", tables[part]), np.concatenate(own), bounds

    found: list[tuple[NDArray[np.int32], int]] = []
    partial: list[_Views] = []
    for part in parts:
        rows, known, bounds = gather(part)
        owner = np.repeat([rank.number for rank in ranks[part]], np.diff(bounds))
        views, at = _views_of(rows, known[:, 0], owner, span, paired=paired)
        found.append((at, len(views.seen)))
        partial.append(views)
    whole, merged_at = _merge(_Views(*map(np.concatenate, zip(*partial, strict=True))))
    del partial
    shortest, longest = (
        np.where(whole.seen > 1, ns, np.nan) for ns in (whole.shortest_ns, whole.longest_ns)
    )
    first = 0
    for part, (at, count) in zip(parts, found, strict=True):
        rows, known, bounds = gather(part)
        own, first = merged_at[first : first + count], first + count
        extremes = (np.append(ns[own], np.nan)[at] for ns in (shortest, longest))
        bits = np.frexp(rows["sequence"])[1]
        weight = np.ldexp(1.0, np.maximum(bits - schema.ALL_CALLS_BITS, 0))
        yield Calls(part, rows, bounds, known[:, 1], weight, *extremes)


def _groups(rank: Rank, identities: dict[tuple[str, str], int]) -> Integers:
    """The job-wide number and the size of each of the rank's groups."""
    own = [
        (identities.setdefault((g["name"], g["members"]), len(identities)), g["size"])
        for g in rank.info.get("groups", [])
    ]
    # The record that named a group may have been lost.
    lost = max(int(rank.tables["collectives"]["group"].max(initial=0)) + 1 - len(own), 0)
    return np.array(own + [(-1, 0)] * lost, dtype=np.int64)


def _views_of(
    rows: Table, group: Integers, owner: Integers, span: int, *, paired: bool
) -> tuple[_Views, NDArray[np.int32]]:
    """Also each row's position in the views, or -1."""
    usable = np.isfinite(rows["duration_ns"]) & (group >= 0)
    if not paired:
        usable &= (rows["operation"] != SEND) & (rows["operation"] != RECV)
    operation, peer, sequence, duration = (
        rows[column][usable] for column in ("operation", "peer", "sequence", "duration_ns")
    )
    sends, receives, owner = operation == SEND, operation == RECV, owner[usable]
    pair = np.select([sends, receives], [owner * span + peer, peer * span + owner], -1)
    kind = np.where(receives, SEND, operation)
    stream = (group[usable] * len(schema.OPERATIONS) + kind) * (span * span + 1) + pair + 1
    at = np.full(len(usable), -1, dtype=np.int32)
    views, at[usable] = _merge(_Views(stream, sequence, np.ones_like(stream), duration, duration))
    return views, at


def _merge(views: _Views) -> tuple[_Views, Integers]:
    """One entry for each call, and where each of the given ones went."""
    order = np.lexsort((views.sequence, views.stream))
    stream, sequence = views.stream[order], views.sequence[order]
    fresh = (np.diff(stream, prepend=-1) != 0) | (np.diff(sequence, prepend=-1) != 0)
    firsts, at = np.flatnonzero(fresh), np.empty_like(order)
    at[order] = np.cumsum(fresh) - 1
    merged = _Views(
        stream[firsts],
        sequence[firsts],
        np.add.reduceat(views.seen[order], firsts),
        np.minimum.reduceat(views.shortest_ns[order], firsts),
        np.maximum.reduceat(views.longest_ns[order], firsts),
    )
    return merged, at
