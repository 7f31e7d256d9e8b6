"""Members that disagree on what a collective is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np

from scalability_profiling.shared.schema import OPERATIONS
from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import (
    CODES,
    COMPLETED,
    FLIGHT_RECORDER,
    MEGATRACE,
    RECORDING,
    UNKNOWN,
    Evidence,
)
from scalability_report.diagnosis.hangs.graph import Block
from scalability_report.diagnosis.hangs.history import left_the_pattern
from scalability_report.diagnosis.hangs.positions import (
    ALWAYS_POSSIBLE,
    MOST_AHEAD,
    WELL_MATCHED,
    collectives,
)
from scalability_report.diagnosis.hangs.verdict import Suspicion
from scalability_report.diagnosis.layout.topology import GLOBAL, Communicator, Topology

#: Operations in which every member must give the same size.
_EQUAL_SIZES: Final = [
    CODES[name] for name in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
]


@dataclass(frozen=True)
class Mismatch:
    """A collective whose members called different operations, or gave different sizes."""

    group: Communicator
    sequence: int
    #: Each member's row of the call.
    rows: Mapping[int, int]


def find_mismatches(topology: Topology) -> Iterator[Mismatch]:
    """Yield each communicator's first mismatch, among the calls that can still be unfinished."""
    evidence, table = topology.evidence, topology.evidence.operations
    for group in topology.communicators:
        views = [collectives(evidence, stream) for stream in group.streams.values()]
        if len(views) < 2:
            continue
        if evidence.format == MEGATRACE and has_transfers(evidence, group):
            continue
        rows = np.concatenate([view[-MOST_AHEAD:] for view in views])
        rows = rows[(table.sequence[rows] >= 0) & (table.operation[rows] != CODES["unknown"])]
        rows = rows[np.argsort(table.sequence[rows], kind="stable")]
        if not len(rows):
            continue
        numbers, starts = np.unique(table.sequence[rows], return_index=True)
        operation = table.operation[rows]
        size = np.where(np.isin(operation, _EQUAL_SIZES), table.size[rows], UNKNOWN)
        smallest = np.where(size == UNKNOWN, np.iinfo(np.int64).max, size)
        differ = np.maximum.reduceat(operation, starts) != np.minimum.reduceat(operation, starts)
        differ |= np.maximum.reduceat(size, starts) > np.minimum.reduceat(smallest, starts)
        differ &= np.logical_or.reduceat(table.state[rows] != COMPLETED, starts)
        first = int(differ.argmax())
        at = rows[table.sequence[rows] == numbers[first]]
        by_rank = dict(zip(evidence.rank_of_row[at].tolist(), at.tolist(), strict=True))
        # Grouped collectives share a number.
        if not differ[first] or len(by_rank) < len(at):
            continue
        beyond = max(evidence.rows_of_rank(rank).stop - row for rank, row in by_rank.items())
        # Each stream must have proved itself, and one with a gap has had fewer calls to do so.
        agreed = np.bincount(
            evidence.rank_of_row[rows[: starts[first]]], minlength=max(by_rank) + 1
        )
        proved = agreed[list(by_rank)].min() >= WELL_MATCHED
        whole = group.role != GLOBAL or len(by_rank) == len(evidence.ranks)
        if not group.inferred or proved or (first and whole and beyond <= ALWAYS_POSSIBLE):
            yield Mismatch(group, int(numbers[first]), by_rank)


def has_transfers(evidence: Evidence, group: Communicator) -> bool:
    """Return whether any member sends or receives on this communicator.

    Megatrace counts transfers with the collectives, so the members' numbers then differ.
    """
    return any(
        len(collectives(evidence, stream)) < len(evidence.rows_of_stream(stream))
        for stream in group.streams.values()
    )


def explain(evidence: Evidence, mismatch: Mismatch) -> tuple[Suspicion, list[Block]]:
    """Return which ranks made the wrong call, and a block for each side of the mismatch.

    The majority is right or, without one, whoever keeps to its own pattern.
    """
    table = evidence.operations
    one_operation = len({int(table.operation[row]) for row in mismatch.rows.values()}) == 1
    unit = " bytes" if evidence.format in (FLIGHT_RECORDER, RECORDING) else ""
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, row in mismatch.rows.items():
        name, size = OPERATIONS[table.operation[row]], int(table.size[row])
        if not one_operation:
            sides[name].append(rank)
        elif size != UNKNOWN:
            sides[f"{name} of size {size:,}{unit}"].append(rank)
    ordered = sorted(sides, key=lambda side: -len(sides[side]))
    right, reason = None, ""
    if len(sides[ordered[0]]) > len(sides[ordered[1]]):
        right = ordered[0]
    else:
        strayed = set(left_the_pattern(evidence, mismatch.rows))
        kept = [side for side in ordered if strayed.isdisjoint(sides[side])]
        if len(kept) == 1:
            right, reason = kept[0], " as in earlier steps"
    call = f"call #{mismatch.sequence} on {mismatch.group.name}"
    everyone = [rank for side in ordered for rank in sides[side]]
    if right is None:
        views = ", ".join(f"{side} on {named(sides[side])}" for side in ordered[:4])
        finding = Suspicion(everyone, "mismatch", f"disagree on {call}: {views}", certain=False)
    else:
        wrong = [side for side in ordered if side != right]
        odd = [rank for side in wrong for rank in sides[side]]
        predicate = (
            f"made {call} as {' or '.join(wrong[:3])}, while {named(sides[right])} "
            f"made it as {right}{reason}"
        )
        finding = Suspicion(odd, "mismatch", predicate)
    blocks = []
    for side in ordered[:4]:
        ranks, own = sides[side], set(sides[side])
        others = [
            rank for rank in (finding.ranks if side == right else everyone) if rank not in own
        ]
        name = OPERATIONS[table.operation[mismatch.rows[ranks[0]]]]
        blocks.append(
            Block(mismatch.group.name, name, mismatch.sequence, ranks, others, first_for=ranks)
        )
    return finding, blocks
