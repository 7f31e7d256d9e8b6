"""When each rank reached each collective, on one clock that starts with the first call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, median
from scalability_report.diagnosis.evidence import CODES
from scalability_report.diagnosis.layout.grid import CallGrid, grid_of
from scalability_report.diagnosis.layout.topology import Topology

#: No member can leave these before the last has come.
_SYMMETRIC = [
    CODES[name] for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
]


@dataclass(frozen=True)
class Arrivals:
    """The time at which each call was issued, in seconds since the job's first call."""

    topology: Topology
    grids: Sequence[CallGrid]
    #: For each row of the operations; NaN without a time.
    time_s: Floats
    #: The same, but NaN for a call whose lateness is no one's fault or cannot be known.
    comparable_s: Floats


def find_arrivals(topology: Topology) -> Arrivals | None:
    """Return the calls' times on one clock, or None if the source has no times."""
    evidence = topology.evidence
    table, timed = evidence.operations, evidence.operations.time_ns >= 0
    if not timed.any():
        return None
    offsets = [topology.clock_offset_ns.get(stream.rank, 0) for stream in evidence.streams]
    time_ns = table.time_ns - np.array(offsets, dtype=np.int64)[table.stream]
    origin_ns = int(time_ns.min(where=timed, initial=np.iinfo(np.int64).max))
    time_s = np.where(timed, (time_ns - origin_ns) / 1e9, np.nan)
    grids = [grid_of(evidence, c) for c in topology.communicators if len(c.streams) > 1]
    grids = [grid for grid in grids if len(grid.sequence)]
    comparable_s = time_s
    if (table.duration_ns >= 0).any():
        # A common end less each duration needs no clocks to agree, even ones that drift.
        known = (table.duration_ns >= 0) & np.isin(table.operation, _SYMMETRIC)
        all_durations_s = np.where(known, table.duration_ns / 1e9, np.nan)
        comparable_s = np.full(len(table), np.nan)
        for grid in grids:
            duration_s, present = grid.of(all_durations_s), grid.rows >= 0
            arrival_s = median(grid.of(time_s) + duration_s, 0) - duration_s
            comparable_s[grid.rows[present]] = arrival_s[present]
    return Arrivals(topology, grids, time_s, comparable_s)
