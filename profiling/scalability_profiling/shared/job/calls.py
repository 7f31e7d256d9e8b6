"""The recorded collectives of all ranks, each matched with its peers' views of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.attribution.calls import one_after_another
from scalability_profiling.shared.job.data import Rank, batches, concatenate
from scalability_profiling.shared.job.tables import Table, count_rows, join

SEND, RECV = (schema.OPERATIONS.index(name) for name in ("send", "recv"))


@dataclass(frozen=True)
class Calls:
    """The calls of a batch of ranks, one rank after another, with an array entry for each call.

    The i-th rank's calls are `slice(*bounds[i : i + 2])`.
    """

    #: Their positions among the ranks that were given to `match_calls`.
    ranks: slice
    rows: Table
    bounds: Integers
    group_size: Integers
    #: How many calls a row stands for.
    weight: Floats
    #: The shortest and longest duration among the peers; NaN for a call that was not matched.
    shortest_ns: Floats
    longest_ns: Floats
    #: A number that a call has on all ranks that timed it; -1 if this one did not.
    match: Integers


class _Views(NamedTuple):
    """For each call, how many ranks timed it, and the shortest and longest duration they saw.

    `stream` encodes its group, operation and pair of ranks, and `sequence` is its number in that
    stream.
    """

    stream: Integers
    sequence: Integers
    seen: Integers
    shortest_ns: Floats
    longest_ns: Floats


_NONE = np.zeros(0, dtype=np.int64)
_NO_VIEWS = _Views(_NONE, _NONE, _NONE, np.zeros(0), np.zeros(0))


def groups_on_device(rank: Rank) -> Mask:
    """Say for each of the rank's groups whether its calls run on a GPU."""
    by_backend = "nccl" in str(rank.info.backend)
    groups = rank.info.groups
    return np.array(
        [by_backend if g.on_device is None else g.on_device for g in groups], dtype=bool
    )


def calls_as_run(rank: Rank) -> Table:
    """Return the rank's collectives, each timed one with the moment at which it really began.

    A host can issue a call many steps before its GPU gets there. Where the GPU's start was not
    recorded, all that is known is that it ran the calls one after another.
    A send or receive on the host counts from when the rank began to wait for it.
    """
    table, starts = rank.tables["collectives"], rank.tables["device_starts"]
    if np.isnan(table["duration_ns"]).all() and not count_rows(starts):
        return table
    on_device = np.append(groups_on_device(rank), False).take(table["group"], mode="clip")
    if len(starts["issued_ns"]) and not on_device.all():
        table = _from_their_waits(table, starts, ~on_device)
    timed = np.flatnonzero(on_device & np.isfinite(table["duration_ns"]))
    if not len(timed):
        return table
    issued_ns, start_ns = table["start_ns"], table["start_ns"].copy()
    timed = timed[np.argsort(issued_ns[timed], kind="stable")]
    if len(starts["issued_ns"]):
        at = timed.take(issued_ns[timed].searchsorted(starts["issued_ns"]), mode="clip")
        found = issued_ns[at] == starts["issued_ns"]
        start_ns[at[found]] = starts["start_ns"][found]
    else:
        start_ns[timed] = one_after_another(issued_ns[timed], table["duration_ns"][timed])
    return {**table, "start_ns": start_ns}


def _from_their_waits(table: Table, starts: Table, on_host: Mask) -> Table:
    """Cut the calls on the host down to the wait for them, where its start was recorded."""
    order = np.argsort(starts["issued_ns"])
    at = order.take(starts["issued_ns"].searchsorted(table["start_ns"], sorter=order), mode="clip")
    found = on_host & (starts["issued_ns"][at] == table["start_ns"])
    later_ns = np.where(found, starts["start_ns"][at] - table["start_ns"], 0)
    duration_ns = np.maximum(table["duration_ns"] - later_ns, 0)
    return {**table, "start_ns": table["start_ns"] + later_ns, "duration_ns": duration_ns}


def match_calls(ranks: Sequence[Rank], name: str = "collectives") -> Iterator[Calls]:
    """Yield the calls in the ranks' table of this name, with their peers' durations.

    They come in batches, since a copy of a large job's calls would not fit beside them.
    """
    identities: dict[tuple[str, str], int] = {}
    groups = [_groups(rank, name, identities) for rank in ranks]
    tables = [calls_as_run(r) if name == "collectives" else r.tables[name] for r in ranks]
    parts = list(batches(ranks, name))
    # After a receive from anyone, the counts of sends and receives no longer agree.
    paired, span = True, 1 + max(rank.number for rank in ranks)
    for part in parts:
        operation, peer = join(tables[part], ("operation", "peer")).values()
        paired &= not ((operation == RECV) & (peer < 0)).any()
        span = max(span, 1 + int(peer.max(initial=0)))

    def gather(part: slice) -> tuple[Table, Integers, Integers]:
        """Return some ranks' calls, each one's group as `_groups` has it, and their bounds."""
        rows, counts = concatenate(name, tables[part]), [*map(count_rows, tables[part])]
        firsts = np.cumsum([0, *map(len, groups[part])])[:-1].repeat(counts)
        known = np.concatenate(groups[part]).take(rows["group"] + firsts, axis=0)
        return rows, known, np.cumsum([0, *counts])

    found: list[tuple[NDArray[np.int32] | None, int]] = []
    partial = [_NO_VIEWS]
    for part in parts:
        if np.isnan(join(tables[part], ["duration_ns"])["duration_ns"]).all():
            found.append((None, 0))
            continue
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
    for part, (places, count) in zip(parts, found, strict=True):
        rows, known, bounds = gather(part)
        at = np.full(len(known), -1) if places is None else places
        own, first = merged_at[first : first + count], first + count
        shortest_ns, longest_ns = (np.append(ns[own], np.nan)[at] for ns in (shortest, longest))
        # As `schema.weight_of_call`. Only the table of collectives is thinned out.
        doublings = np.maximum(np.frexp(rows["sequence"])[1] - schema.ALL_CALLS_BITS, 0)
        weight = np.ldexp(1.0, doublings) if name == "collectives" else np.ones(len(doublings))
        yield Calls(
            part, rows, bounds, known[:, 1], weight, shortest_ns, longest_ns, np.append(own, -1)[at]
        )


def _groups(rank: Rank, name: str, identities: dict[tuple[str, str], int]) -> Integers:
    """Return the job-wide number and the size of each of the rank's groups, as (groups, 2)."""
    own = [
        (identities.setdefault((g.name, g.members), len(identities)), g.size)
        for g in rank.info.groups
    ]
    # The record that named a group may have been lost.
    lost = max(int(rank.tables[name]["group"].max(initial=0)) + 1 - len(own), 0)
    return np.array(own + [(-1, 0)] * lost, dtype=np.int64).reshape(-1, 2)


def _views_of(
    rows: Table, group: Integers, owner: Integers, span: int, *, paired: bool
) -> tuple[_Views, NDArray[np.int32]]:
    """Merge the rows of each timed call. Return the views, and each row's position there or -1.

    `span` exceeds every rank's number. Sends and receives are left out unless they can be `paired`.
    """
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
    """Merge the entries of each call. Return them, and each given entry's position among them."""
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
