"""Which stage delays a pipeline.

Once a pipeline is full, every stage runs at the pace of the slowest. But the first micro-batch of a
step passes through idle stages, and each adds only its own time to it.
"""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, quantile
from scalability_report.diagnosis.evidence import SEND
from scalability_report.diagnosis.layout.topology import DP, GLOBAL
from scalability_report.diagnosis.slow.arrivals import Arrivals


def first_pass_delays(arrivals: Arrivals, bounds_s: Floats) -> Floats:
    """Ranks × windows: the delay that a rank added to the window's first micro-batch."""
    layout, count = arrivals.topology.layout, len(bounds_s) - 1
    if layout is None or layout.pp == 1:
        return np.zeros((arrivals.topology.world_size, count))
    began, sent, went_on = _first_sends(arrivals, bounds_s).reshape(3, layout.pp, -1, count)
    start = np.fmax.reduce(began[0], axis=0)

    def lag(time_s: Floats) -> Floats:
        since_s = time_s - start
        if layout.dp > 1:
            return np.asarray(since_s - quantile(since_s, 0.25, 1)[:, None])
        return np.asarray(since_s - quantile(since_s, 0.15, 2)[..., None])

    # A host enqueues its send early, and shows a slow device's delay only in the call after it.
    out_s = np.maximum(lag(sent), lag(went_on))
    out_s[-1] = lag(sent)[-1]
    added_s = np.diff(out_s.clip(0), axis=0, prepend=0)
    return np.asarray(np.nan_to_num(added_s).clip(0).reshape(-1, count))


def _first_sends(arrivals: Arrivals, bounds_s: Floats) -> Floats:
    """The times of the collective that ends a step, of the next send, and of the call after it."""
    evidence = arrivals.topology.evidence
    table, count = evidence.operations, len(bounds_s) - 1
    roles = {grid.communicator.role for grid in arrivals.grids}
    ends_step = np.zeros(len(table), dtype=bool)
    for grid in arrivals.grids:
        if grid.communicator.role == (GLOBAL if GLOBAL in roles else DP):
            ends_step[grid.rows[grid.rows >= 0]] = True
    events = np.flatnonzero(ends_step | (table.operation == SEND))
    fresh = ends_step[events[:-1]] & ~ends_step[events[1:]]
    before, send = events[:-1][fresh], events[1:][fresh]
    # The calls of one batch share a sequence number.
    last = len(table) - 1
    after = np.minimum(send + 1, last)
    batched = (table.stream[after] == table.stream[send]) & (
        table.sequence[after] == table.sequence[send]
    )
    after = np.minimum(after + batched, last)
    rank, time_s = evidence.rank_of_row, arrivals.time_s
    window = np.searchsorted(bounds_s, time_s[send]) - 1
    # A gap in the log shows as a step's end that lies windows back.
    recent = time_s[send] - time_s[before] < np.diff(bounds_s)[window.clip(0, count - 1)]
    usable = (rank[before] == rank[after]) & (window >= 0) & (window < count) & recent
    times = np.full((3, arrivals.topology.world_size, count), np.nan)
    for target, rows in zip(times, (before, send, after), strict=True):
        target[rank[send][usable][::-1], window[usable][::-1]] = time_s[rows[usable][::-1]]
    return times
