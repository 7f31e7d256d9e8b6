"""Estimate the constant offsets between the hosts' clocks."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from scalability_report.diagnosis.evidence import RECORDING
from scalability_report.diagnosis.grid import Floats, Grid, grid_of, median, quantile
from scalability_report.diagnosis.inference import LARGE_SIZE
from scalability_report.diagnosis.topology import Topology

_MAX_CALLS = 600
_MAX_RANKS_PER_HOST = 16


def clock_offsets(topology: Topology) -> dict[int, int]:
    """Widest communicators first; narrower ones then reach the ranks that those leave out."""
    offsets: dict[int, int] = {}
    table = topology.evidence.operations
    wide_first = sorted(topology.communicators, key=lambda c: -len(c.streams))
    while wide_first and len(offsets) < len(topology.evidence.ranks):
        first = wide_first.pop(0)
        if len(first.streams) < 2 or all(rank in offsets for rank in first.streams):
            continue
        twins = [first]
        if not offsets:
            twins += [c for c in wide_first if c.streams.keys() == first.streams.keys()]
        grids = [grid_of(topology.evidence, c) for c in twins]
        grids = [grid for grid in grids if len(grid.sequence)]
        if not grids:
            continue
        # Gradients come when the work is done, and so with any steady lateness. Flags do not.
        small = [grid for grid in grids if np.median(table.size[grid.any_row]) < LARGE_SIZE]
        grids = small if sum(len(grid.sequence) for grid in small) >= 16 else grids
        origin_ns = int(table.time_ns[grids[0].any_row[0]])
        found = _of_grids(topology, grids, origin_ns)
        known = [offsets[rank] - value for rank, value in found.items() if rank in offsets]
        shift = int(np.median(known)) if known else 0
        offsets = {rank: value + shift for rank, value in found.items()} | offsets
    return offsets


def _of_grids(topology: Topology, grids: list[Grid], origin_ns: int) -> dict[int, int]:
    table, ranks = topology.evidence.operations, grids[0].ranks
    rows = np.concatenate([grid.rows[:, -_MAX_CALLS:] for grid in grids], axis=1)
    times = np.where(rows >= 0, table.time_ns[rows] - origin_ns, np.nan)
    if topology.evidence.format == RECORDING:
        ends = np.where(table.duration_ns[rows] >= 0, times + table.duration_ns[rows], np.nan)
        # Members leave a collective together, however they arrived.
        return _as_dict(ranks, _lags(ends if np.isfinite(ends).any() else times, 0.5))
    lags = _lags(_tightest(times), 0.25)
    ordered = np.sort(median(times - np.nan_to_num(lags)[:, None], 0))
    interval = (
        float(np.nanquantile(np.diff(ordered[len(ordered) // 3 :]), 0.98))
        if len(ordered) > 2
        else 0.0
    )
    return _as_dict(ranks, _per_host(topology, ranks, lags, interval))


def _as_dict(ranks: NDArray[np.int64], lags: Floats) -> dict[int, int]:
    return {int(r): round(lag) for r, lag in zip(ranks, lags, strict=True) if np.isfinite(lag)}


def _residuals(times: Floats) -> tuple[Floats, Floats]:
    """Each rank's usual lag, and what is left of each time after that and the call's own time."""
    complete = np.argmax(np.isfinite(times).sum(axis=1))
    usual = median(times - times[complete], 1)
    centred = times - usual[:, None]
    return usual, centred - median(centred, 0)


def _lags(times: Floats, share: float) -> Floats:
    usual, left = _residuals(times)
    return usual + quantile(left, share, 1)


def _tightest(times: Floats) -> Floats:
    """The calls whose pattern of arrivals recurs most exactly, as when one follows another."""
    count = times.shape[1]
    if count < 8:
        return times
    _, left = _residuals(times)
    some = left[:: max(len(left) // 64, 1)]
    nearest = np.full(count, np.inf)
    for lag in range(1, min(count, 25)):
        change = some[:, lag:] - some[:, :-lag]
        change = quantile(np.abs(change - median(change, 0)), 0.9, 0)
        nearest[lag:] = np.fmin(nearest[lag:], change)
    nearest[np.isfinite(times).mean(axis=0) <= 0.5] = np.inf
    chosen = times[:, np.argsort(nearest, kind="stable")[: max(count // 5, 6)]]
    return chosen if np.isfinite(chosen).any(axis=1).all() else times


def _per_host(
    topology: Topology, ranks: NDArray[np.int64], lags: Floats, interval: float
) -> Floats:
    """Ranks of a host share its clock. One that trails them by less than a step is late."""
    names = [topology.evidence.ranks[int(rank)].host for rank in ranks]
    if not all(names):
        size = _ranks_per_host(ranks, lags, topology.layout.tp if topology.layout else 1)
        names = [str(rank // size) for rank in ranks]
    hosts: dict[str | None, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        if np.isfinite(lags[index]):
            hosts[name].append(index)
    shared = lags.copy()
    for members in hosts.values():
        clock = np.sort(lags[members])[(len(members) - 1) // 2]
        behind = lags[members] - clock
        shared[members] = np.where((behind > 0) & (behind < interval), clock, lags[members])
    return shared


def _ranks_per_host(ranks: NDArray[np.int64], lags: Floats, tp: int) -> int:
    """The largest blocks in which all ranks but at most one agree."""
    best, size = tp if tp <= 8 else 1, 4
    while size <= min(_MAX_RANKS_PER_HOST, ranks[-1] + 1):
        blocks = np.full((ranks[-1] // size + 1) * size, np.nan)
        blocks[ranks] = lags
        table = blocks.reshape(-1, size)
        apart = np.sort(np.nan_to_num(np.abs(table - median(table, 1)[:, None])), axis=1)
        if apart[:, -2].max() > 0.2 * apart[:, -1].max():
            break
        best, size = max(best, size), 2 * size
    return best
