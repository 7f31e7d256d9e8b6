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

#: The quantile that counts as undelayed: among a stage's ranks or, with one replica, over time.
_USUAL_AMONG_RANKS, _USUAL_OVER_TIME = 0.25, 0.15


def first_pass_delays(arrivals: Arrivals, bounds_s: Floats) -> Floats:
    """Return the delay that each rank added to each window's first micro-batch.

    The result is a (ranks, windows) array in seconds, and all 0 without a pipeline.
    """
    layout, count = arrivals.topology.layout, len(bounds_s) - 1
    if layout is None or layout.pp == 1:
        return np.zeros((arrivals.topology.world_size, count))
    began, sent, went_on = _first_sends(arrivals, bounds_s).reshape(3, layout.pp, -1, count)
    start = np.fmax.reduce(began[0], axis=0)

    def lag(time_s: Floats) -> Floats:
        """Return how much later than usual each time is, counted from the step's start."""
        since_s = time_s - start
        if layout.dp > 1:
            return np.asarray(since_s - quantile(since_s, _USUAL_AMONG_RANKS, 1)[:, None])
        return np.asarray(since_s - quantile(since_s, _USUAL_OVER_TIME, 2)[..., None])

    # A host enqueues its send early, and shows a slow device's delay only in the call after it.
    out_s = np.maximum(lag(sent), lag(went_on))
    out_s[-1] = lag(sent)[-1]
    added_s = np.diff(out_s.clip(0), axis=0, prepend=0)
    return np.asarray(np.nan_to_num(added_s).clip(0).reshape(-1, count))


def _first_sends(arrivals: Arrivals, bounds_s: Floats) -> Floats:
    """Return the times around each window's first send, as (3, ranks, windows) in seconds.

    The three are the collective that ends a step, the next send, and the call after it. They are
    NaN where they were not seen.
    """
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
