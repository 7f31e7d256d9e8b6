"""How far each rank has come on each communicator."""

from __future__ import annotations

from typing import Final

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import CODES, COMPLETED, RECV, SEND, UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.result import LastOperation
from scalability_report.diagnosis.layout.topology import Topology

#: CUDA's launch queue holds about this many kernels, so no host is further ahead of its device.
MOST_AHEAD: Final = 1024
#: A host can be this many calls ahead, whatever the length of a step.
ALWAYS_POSSIBLE: Final = 64
#: Streams that were joined by inference have proved to be one group after this many equal calls.
WELL_MATCHED: Final = 12
#: No member finishes one of these before all have begun it.
SYNCHRONISING: Final = [
    CODES[name] for name in ("all_reduce", "all_gather", "reduce_scatter", "barrier")
]


def is_transfer(evidence: Evidence, rows: NDArray[np.intp] | slice) -> NDArray[np.bool_]:
    """Return, for each of the rows, whether it is a send or a receive."""
    operation = evidence.operations.operation[rows]
    return np.asarray((operation == SEND) | (operation == RECV))


def collectives(evidence: Evidence, stream: int) -> NDArray[np.intp]:
    """Return the stream's rows without its sends and receives, in the order of issue."""
    rows = evidence.rows_of_stream(stream)
    return rows[~is_transfer(evidence, rows)]


def stated(value: int | np.integer) -> int | None:
    """Return a value from the table of operations, or None if the source does not state it."""
    return None if value == UNKNOWN else int(value)


def last_operations(topology: Topology) -> list[LastOperation]:
    """Return each rank's last call on each communicator, ordered by rank.

    A stream that is in no communicator goes by its own label.
    """
    evidence, table = topology.evidence, topology.evidence.operations
    names = {s: group.name for group in topology.communicators for s in group.streams.values()}
    found = []
    for index, stream in enumerate(evidence.streams):
        name, rows = names.get(index, stream.label), evidence.rows_of_stream(index)
        if len(rows):
            row = rows[-1]
            state = stated(table.state[row])
            found.append(
                LastOperation(
                    stream.rank,
                    name,
                    OPERATIONS[table.operation[row]],
                    stated(table.sequence[row]),
                    stated(table.size[row]),
                    stated(table.time_ns[row]),
                    None if state is None else state == COMPLETED,
                )
            )
        elif last := stream.last_enqueued:
            done = None if stream.last_completed is None else stream.last_completed >= last
            found.append(LastOperation(stream.rank, name, None, last, None, None, done))
    return sorted(found, key=lambda operation: operation.rank)
