"""What the counts of sends and receives say about a pipeline."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import RECV, SEND, UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block
from scalability_report.diagnosis.hangs.positions import ALWAYS_POSSIBLE, is_transfer
from scalability_report.diagnosis.layout.topology import Topology


def unanswered(topology: Topology) -> Iterator[tuple[Block, int]]:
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


def are_settled(evidence: Evidence) -> bool:
    """Return whether a gradient has come back for every activation, as between steps.

    One rank's sends and receives may differ in number, since its file may be short.
    """
    uneven = 0
    for rank in evidence.ranks:
        own = evidence.rows_of_rank(rank)
        operation = evidence.operations.operation[own][is_transfer(evidence, own)]
        if 2 * np.count_nonzero(operation == SEND) != len(operation):
            uneven += 1
    return uneven <= 1
