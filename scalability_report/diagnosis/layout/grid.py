"""A communicator's collectives side by side: a row per member, a column per call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_report.diagnosis.evidence import Evidence
from scalability_report.diagnosis.layout.series import is_pairwise
from scalability_report.diagnosis.layout.topology import Communicator


@dataclass(frozen=True)
class CallGrid:
    """Where each member's view of each collective is. `rows` has shape (ranks, calls)."""

    communicator: Communicator
    ranks: NDArray[np.int64]
    sequence: NDArray[np.int64]
    #: Positions in the table of operations; -1 where a member's log lacks the call.
    rows: NDArray[np.int32]

    def of(self, column: NDArray[Any], absent: Any = np.nan) -> NDArray[Any]:
        """Return a column's values as a (ranks, calls) array, with `absent` for missing calls."""
        return np.where(self.rows >= 0, column[self.rows], absent)

    @property
    def any_row(self) -> NDArray[np.int32]:
        """For each call, one member's row."""
        return np.asarray(self.rows.max(axis=0))


def grid_of(evidence: Evidence, communicator: Communicator) -> CallGrid:
    """Line up a communicator's collectives by sequence number. Calls with no time are left out."""
    table, ranks = evidence.operations, sorted(communicator.streams)
    own = [evidence.rows_of_stream(communicator.streams[rank]) for rank in ranks]
    own = [r[~is_pairwise(table.operation[r]) & (table.time_ns[r] >= 0)][::-1] for r in own]
    numbers = [table.sequence[rows] for rows in own]
    sequence = np.unique(np.concatenate(numbers))
    rows = np.full((len(ranks), len(sequence)), -1, dtype=np.int32)
    for member, (backwards, number) in enumerate(zip(own, numbers, strict=True)):
        # Of grouped calls that share a number, the first is written last, and stays.
        rows[member, np.searchsorted(sequence, number)] = backwards
    return CallGrid(communicator, np.array(ranks, dtype=np.int64), sequence, rows)
