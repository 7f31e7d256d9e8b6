"""Where the logs end, compared within each communicator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Final

import numpy as np

from scalability_profiling.shared.schema import OPERATIONS
from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import MEGATRACE, RECV, SEND, UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block
from scalability_report.diagnosis.hangs.mismatch import has_transfers
from scalability_report.diagnosis.hangs.positions import (
    ALWAYS_POSSIBLE,
    MOST_AHEAD,
    collectives,
    is_transfer,
)
from scalability_report.diagnosis.layout.topology import TP, Communicator, Topology

#: A hang leaves a group's members at two places: before the call, and as far beyond it as their
#: launch queues reach. In a group larger than this, a second stalled rank may add a third.
_SMALL_GROUP: Final = 8
#: A communicator has come round several times once it has had this many calls.
_SEVERAL_CALLS: Final = 3


@dataclass
class Ends:
    """What the last calls in the logs show about who is ahead and who is behind."""

    blocks: list[Block] = field(default_factory=list)
    #: The calls that a rank lacks and some peer has, in all and in its tensor-parallel group.
    lacking: Counter[int] = field(default_factory=Counter)
    lacking_in_tp: Counter[int] = field(default_factory=Counter)
    #: A rank's first row that some peer lacks.
    first_ahead: dict[int, int] = field(default_factory=dict)
    #: Members of one group stopped at more places than a hang leaves.
    scattered: bool = False
    #: The logger has lost calls somewhere, so a log may lack its last ones too.
    lossy: bool = False


def compare_ends(topology: Topology) -> Ends:
    """Compare the members' last calls in each communicator, and return who lacks which."""
    evidence, table = topology.evidence, topology.evidence.operations
    gaps = _last_gaps(evidence)
    ends, heads = Ends(lossy=bool(gaps)), []
    for group in topology.communicators:
        lasts = _last_numbers(evidence, group, gaps)
        if len(set(lasts.values())) < 2:
            continue
        low, high = min(lasts.values()), max(lasts.values())
        ahead = {}
        for rank in (rank for rank, last in lasts.items() if last > low):
            rows = collectives(evidence, group.streams[rank])
            ahead[rank] = int(rows[(table.sequence[rows] > low).argmax()])
        absent = [rank for rank in lasts if rank not in ahead]
        if group.inferred and _held_nobody(topology, absent, ahead):
            continue
        ends.scattered |= _count_places(lasts.values()) > (2 if len(lasts) <= _SMALL_GROUP else 3)
        lacking = {rank: high - last for rank, last in lasts.items()}
        ends.lacking.update(lacking)
        ends.lacking_in_tp.update(lacking if group.role == TP else {})
        silent = [rank for rank in group.members if rank not in evidence.ranks]
        name = OPERATIONS[table.operation[next(iter(ahead.values()))]]
        ends.blocks.append(Block(group.name, name, low + 1, list(ahead), absent, silent=silent))
        heads.append(ahead)
    # A lost line shifts the count of transfers for good, so they only add to other evidence.
    for block, row in _unanswered(topology) if ends.blocks else ():
        ends.lacking.update(block.absent)
        ends.blocks.append(block)
        heads.append({block.waiters[0]: row})
    for ahead in heads:
        for rank, row in ahead.items():
            ends.first_ahead[rank] = min(row, ends.first_ahead.get(rank, row))
    ends.blocks = [
        replace(block, first_for=[r for r, row in ahead.items() if ends.first_ahead[r] == row])
        for block, ahead in zip(ends.blocks, heads, strict=True)
    ]
    return ends


def _last_numbers(
    evidence: Evidence, group: Communicator, gaps: Mapping[int, int]
) -> dict[int, int]:
    """Return the number of each member's last collective, unless its log may have lost that."""
    sequence = evidence.operations.sequence
    views = {rank: collectives(evidence, stream) for rank, stream in group.streams.items()}
    views = {rank: rows for rank, rows in views.items() if len(rows)}
    if not views or (evidence.format == MEGATRACE and has_transfers(evidence, group)):
        return {}
    high = max(int(sequence[rows[-1]]) for rows in views.values())
    unused = min(int(sequence[rows[0]]) for rows in views.values()) - 1
    lasts = {}
    for rank in (rank for rank in group.members if rank in evidence.ranks):
        last = int(sequence[views[rank][-1]]) if rank in views else unused
        # Its last calls on a seldom used communicator may have fallen into a gap.
        lost = rank in gaps and (rank not in views or views[rank][-1] <= gaps[rank])
        if last == high or not (lost or evidence.ranks[rank].cut_short):
            lasts[rank] = last
    return lasts


def _last_gaps(evidence: Evidence) -> dict[int, int]:
    """Return, for each rank whose log has lost calls, the row before the last loss."""
    gaps: dict[int, int] = {}
    for index, stream in enumerate(evidence.streams):
        rows = evidence.rows_of_stream(index)
        before = rows[:-1][np.diff(evidence.operations.sequence[rows]) > 1]
        if len(before) and (evidence.format == MEGATRACE or not is_transfer(evidence, rows).any()):
            gaps[stream.rank] = max(int(before[-1]), gaps.get(stream.rank, 0))
    return gaps


def _held_nobody(topology: Topology, absent: Collection[int], ahead: Mapping[int, int]) -> bool:
    """Return whether all members worked on long after a call that some of them lack.

    Their streams were then joined by mistake, and are not one group.
    """
    if not all(went_on(topology.evidence, *call, ALWAYS_POSSIBLE) for call in ahead.items()):
        return False
    rank, row = min(ahead.items())
    halfway_ns = (time_ns(topology, rank, row) + time_ns(topology, rank)) // 2
    return all(time_ns(topology, other) > halfway_ns for other in absent)


def time_ns(topology: Topology, rank: int, row: int | None = None) -> int:
    """Return when a rank issued a row, by default its last, on the clock that all ranks share."""
    evidence = topology.evidence
    row = evidence.rows_of_rank(rank).stop - 1 if row is None else row
    return int(evidence.operations.time_ns[row]) - topology.clock_offset_ns.get(rank, 0)


def _count_places(numbers: Collection[int]) -> int:
    """Return at how many places logs end. A file that is one line short is not counted apart."""
    places, covered = 0, None
    for number in sorted(set(numbers), reverse=True):
        if covered is None or number < covered:
            places, covered = places + 1, number - 1
    return places


def _unanswered(topology: Topology) -> Iterator[tuple[Block, int]]:
    """Yield each rank's first recent transfer that its named peer lacks, with its row."""
    evidence, table = topology.evidence, topology.evidence.operations
    for group in topology.communicators:
        for rank, stream in group.streams.items():
            rows = evidence.rows_of_stream(stream)
            rows = rows[rows.searchsorted(evidence.rows_of_rank(rank).stop - ALWAYS_POSSIBLE) :]
            made: dict[tuple[int, int], int] = {}
            for row in rows[table.peer[rows] != UNKNOWN].tolist():
                peer, operation = int(table.peer[row]), int(table.operation[row])
                if peer not in group.streams or evidence.ranks[peer].cut_short:
                    continue
                if (peer, operation) not in made:
                    other = evidence.rows_of_stream(group.streams[peer])
                    other = other[table.peer[other] == rank]
                    answers = other[table.operation[other] == (RECV if operation == SEND else SEND)]
                    made[peer, operation] = int(table.sequence[answers].max(initial=0))
                if (number := int(table.sequence[row])) > made[peer, operation]:
                    yield Block(group.name, OPERATIONS[operation], number, [rank], [peer]), row
                    break


def went_on(evidence: Evidence, rank: int, row: int, calls: int = MOST_AHEAD) -> bool:
    """Return whether the rank made too many calls after `row` to have been held there.

    A host runs ahead of a blocked device, but only until the launch queue is full, and not through
    whole steps. Those have gone by once most of its communicators have come round several times.
    """
    own, streams = evidence.rows_of_rank(rank), evidence.operations.stream
    beyond = streams[row + 1 : own.stop]
    if not ALWAYS_POSSIBLE < len(beyond) <= calls:
        return len(beyond) > calls
    in_use = len(np.unique(streams[(own.start + own.stop) // 2 : own.stop]))
    recurring = int((np.unique(beyond, return_counts=True)[1] >= _SEVERAL_CALLS).sum())
    return in_use > 2 and 3 * recurring > 2 * in_use


def uneven_ends_caution(topology: Topology) -> str | None:
    """Return a warning that names the ranks whose logs end early, or None if none does."""
    lacking = +compare_ends(topology).lacking
    if not lacking:
        return None
    one = len(lacking) == 1
    logs = f"The {'log' if one else 'logs'} of {named(lacking)} {'ends' if one else 'end'}"
    peers = f"{'its' if one else 'their'} peers'"
    if max(lacking.values()) == 1:
        return (
            f"{logs} one call before {peers}. "
            "Healthy logs do that too; but if the job did hang, look there first."
        )
    return (
        f"{logs} before {peers}, as happens in a copy of a running job's logs. Copy them again: "
        "if they have not grown, the job is stuck, and that is where to look first."
    )
