"""The recorded collectives of all ranks in one table, each matched with its peers' views of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling import schema
from scalability_profiling.job.data import Rank, Table, concatenate

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

SEND, RECV = (schema.OPERATIONS.index(name) for name in ("send", "recv"))


@dataclass(frozen=True)
class Calls:
    """Rows are in the order of ranks. A rank's are `slice(*bounds[i : i + 2])`."""

    rows: Table
    bounds: Integers
    group_size: Integers
    #: How many calls a row stands for.
    weight: Floats
    #: The shortest and longest duration among the peers; NaN for a call that was not matched.
    shortest_ns: Floats
    longest_ns: Floats


def match_calls(ranks: Sequence[Rank]) -> Calls:
    tables = [rank.tables["collectives"] for rank in ranks]
    rows = concatenate("collectives", tables)
    counts = [len(table["group"]) for table in tables]
    identities: dict[tuple[str, str], int] = {}
    groups, sizes = [], []
    for rank, table in zip(ranks, tables, strict=True):
        own = [
            (identities.setdefault((g["name"], g["members"]), len(identities)), g["size"])
            for g in rank.info.get("groups", [])
        ]
        # The record that named a group may have been lost.
        lost = max(int(table["group"].max(initial=0)) + 1 - len(own), 0)
        known = np.array(own + [(-1, 0)] * lost, dtype=np.int64)[table["group"]]
        groups.append(known[:, 0])
        sizes.append(known[:, 1])
    group, size = np.concatenate(groups), np.concatenate(sizes)
    owner = np.repeat([rank.number for rank in ranks], counts)
    shortest, longest = _match(rows, group, owner)
    bits = np.frexp(rows["sequence"])[1]
    weight = 2.0 ** np.maximum(bits - schema.ALL_CALLS_BITS, 0)
    return Calls(rows, np.cumsum([0, *counts]), size, weight, shortest, longest)


def _match(rows: Table, group: Integers, owner: Integers) -> tuple[Floats, Floats]:
    operation, peer, duration = rows["operation"], rows["peer"], rows["duration_ns"]
    shortest, longest = np.full(len(peer), np.nan), np.full(len(peer), np.nan)
    sends, receives = operation == SEND, operation == RECV
    usable = np.isfinite(duration) & (group >= 0)
    if (receives & (peer < 0)).any():
        usable &= ~(sends | receives)  # After a receive from anyone, the counts no longer agree.
    at = np.flatnonzero(usable)
    if not len(at):
        return shortest, longest
    span = int(max(owner.max(), peer.max())) + 1
    pair = np.select([sends, receives], [owner * span + peer, peer * span + owner], -1)
    kind = np.where(receives, SEND, operation)
    stream = (group * len(schema.OPERATIONS) + kind) * (span * span + 1) + pair + 1
    at = at[np.lexsort((rows["sequence"][at], stream[at]))]
    changes = (np.diff(stream[at]) != 0) | (np.diff(rows["sequence"][at]) != 0)
    firsts = np.flatnonzero(np.concatenate([[True], changes]))
    seen = np.diff(firsts, append=len(at))
    for target, reduce in ((shortest, np.minimum), (longest, np.maximum)):
        values = np.where(seen > 1, reduce.reduceat(duration[at], firsts), np.nan)
        target[at] = np.repeat(values, seen)
    return shortest, longest
