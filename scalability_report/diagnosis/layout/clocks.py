"""Estimate the constant offsets between the hosts' clocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.attribution.arrays import Floats, median, quantile
from scalability_report.diagnosis.evidence import RECORDING
from scalability_report.diagnosis.layout.grid import CallGrid, grid_of
from scalability_report.diagnosis.layout.inference import LARGE_SIZE
from scalability_report.diagnosis.layout.topology import Communicator, Topology

#: Only a communicator's last calls are used. Small calls alone are used if there are enough.
_MAX_CALLS, _ENOUGH_SMALL_CALLS = 600, 16
#: The fewest and most ranks that are guessed to share a host, and the largest TP group assumed to
#: be on one. In a block of two, all lags but one always agree.
_MIN_RANKS_PER_HOST, _MAX_RANKS_PER_HOST, _MAX_TP_PER_HOST = 4, 16, 8
#: Ranks that arrive within this time of each other count as arriving together.
_RESOLUTION_NS = 20_000
#: `_tightest` chooses only among this many calls or more, looks at about this many ranks, seeks a
#: recurrence within this many calls, and gives this weight to the pause before a call.
_LEAST_CALLS, _SAMPLED_RANKS, _RECURRENCE_CALLS, _PAUSE_WEIGHT = 5, 64, 25, 0.05
#: A block's lags agree if the second largest deviation is within this share of the largest.
_AGREEING_SHARE = 0.2
#: Quantiles that stand for the least and the most, so that a few odd calls do not decide.
#: Lags are taken at a low quantile, since delays only add to them. The interval between steps is
#: taken at a high one, since few of the gaps between calls span it.
_LOW, _HIGH, _LAG_QUANTILE, _INTERVAL_QUANTILE = 0.1, 0.9, 0.25, 0.98
#: `_tightest` keeps at least one call in this many, and this many in all, to take quantiles of.
_CALLS_PER_TIGHT, _LEAST_TIGHT = 5, 4


def clock_offsets(topology: Topology) -> dict[int, int]:
    """Return each rank's clock offset in nanoseconds, where it can be estimated.

    Starts at the widest communicator, and goes on through those that share a rank with earlier
    ones.
    """
    offsets: dict[int, int] = {}
    pending = sorted(topology.communicators, key=lambda c: -len(c.streams))
    interval, linked_only = 0.0, False
    while pending := [
        c for c in pending if len(c.streams) > 1 and c.streams.keys() - offsets.keys()
    ]:
        before = len(offsets)
        for communicator in list(pending):
            known = [rank for rank in communicator.streams if rank in offsets]
            if len(known) == len(communicator.streams) or (linked_only and not known):
                continue
            ranks = communicator.streams.keys()
            twins = [communicator] if offsets else [c for c in pending if c.streams.keys() == ranks]
            found, longest = _of_communicators(topology, twins)
            pending = (
                [c for c in pending if c is not communicator]
                if len(found) < len(ranks)
                else pending
            )
            shifts = [offsets[rank] - found[rank] for rank in known if rank in found]
            shift = int(np.median(shifts)) if shifts else 0
            offsets.update({r: value + shift for r, value in found.items() if r not in offsets})
            interval, linked_only = max(interval, longest), True
        linked_only = len(offsets) > before
    if topology.evidence.format == RECORDING or not offsets:
        return offsets
    numbers = np.array(sorted(offsets))
    lags = np.array([offsets[rank] for rank in numbers.tolist()], dtype=float)
    return _as_dict(numbers, _per_host(topology, numbers, lags, interval))


def _of_communicators(
    topology: Topology, twins: list[Communicator]
) -> tuple[dict[int, int], float]:
    """Return each rank's lag, and the usual longest time between calls, both in nanoseconds.

    The communicators in `twins` all have the same members.
    """
    table = topology.evidence.operations
    grids = [grid for c in twins if len((grid := grid_of(topology.evidence, c)).sequence)]
    if not grids:
        return {}, 0
    # Prefer small calls: gradients are sent when the work is done, so they include steady lateness.
    small = [grid for grid in grids if np.median(table.size[grid.any_row]) < LARGE_SIZE]
    grids = small if sum(len(grid.sequence) for grid in small) >= _ENOUGH_SMALL_CALLS else grids
    return _of_grids(topology, grids, int(table.time_ns[grids[0].any_row[0]]))


def _of_grids(
    topology: Topology, grids: list[CallGrid], origin_ns: int
) -> tuple[dict[int, int], float]:
    table, ranks = topology.evidence.operations, grids[0].ranks
    rows = np.concatenate([grid.rows[:, -_MAX_CALLS:] for grid in grids], axis=1)
    times = np.where(rows >= 0, table.time_ns[rows] - origin_ns, np.nan)
    if topology.evidence.format == RECORDING:
        ends = np.where(table.duration_ns[rows] >= 0, times + table.duration_ns[rows], np.nan)
        # Members leave a collective together, however they arrived.
        return _as_dict(ranks, _lags(ends if np.isfinite(ends).any() else times, 0.5)), 0
    # The call after a collective also shows when its members left it.
    rank_of, last = topology.evidence.rank_of_row, len(table) - 1
    near = [np.clip(rows + step, 0, last) for step in (-1, 1)]
    before, after = (
        np.where((rows >= 0) & (rank_of[r] == ranks[:, None]), table.time_ns[r] - origin_ns, np.nan)
        for r in near
    )
    pauses = [quantile(gaps, _LOW, 0) for gaps in (times - before, after - times)]
    tight = _tightest([times, after], pauses)
    tight = tight if np.isfinite(tight).any(axis=1).all() else times
    lags = _lags(tight, _LAG_QUANTILE)
    # Most clocks agree, so a rank that at times arrives with the median rank gets no offset.
    middle = int(np.argsort(lags)[(np.isfinite(lags).sum() - 1) // 2])
    low, high = (quantile(tight - tight[middle], share, 1) for share in (_LOW, _HIGH))
    lags = np.where((low <= _RESOLUTION_NS) & (high >= -_RESOLUTION_NS), 0, lags - lags[middle])
    ordered = np.sort(median(times - np.nan_to_num(lags)[:, None], 0))
    interval = (
        float(np.nanquantile(np.diff(ordered[len(ordered) // 3 :]), _INTERVAL_QUANTILE))
        if len(ordered) > 2
        else 0.0
    )
    return _as_dict(ranks, lags), interval


def _as_dict(ranks: NDArray[np.int64], lags: Floats) -> dict[int, int]:
    return {int(r): round(lag) for r, lag in zip(ranks, lags, strict=True) if np.isfinite(lag)}


def _residuals(times: Floats) -> tuple[Floats, Floats]:
    """Split (ranks, calls) times into each rank's usual lag and a (ranks, calls) remainder.

    The remainder is what is left of each time after that lag and the call's own time.
    """
    complete = np.argmax(np.isfinite(times).sum(axis=1))
    usual = median(times - times[complete], 1)
    centred = times - usual[:, None]
    return usual, centred - median(centred, 0)


def _lags(times: Floats, share: float) -> Floats:
    """Return the `share` quantile of each rank's lag, from (ranks, calls) times."""
    usual, left = _residuals(times)
    return usual + quantile(left, share, 1)


def _tightest(all_times: list[Floats], pauses: list[Floats]) -> Floats:
    """Return the times of the calls that show the clocks best, as a (ranks, calls) array.

    Those follow another call at once, and their pattern of arrivals recurs most exactly.
    """
    count = all_times[0].shape[1]
    if count < _LEAST_CALLS:
        return all_times[0]
    scores = []
    for times, pause in zip(all_times, pauses, strict=True):
        _, left = _residuals(times)
        some = left[:: max(len(left) // _SAMPLED_RANKS, 1)]
        nearest = np.full(count, np.inf)
        for lag in range(1, min(count, _RECURRENCE_CALLS)):
            change = some[:, lag:] - some[:, :-lag]
            change = quantile(np.abs(change - median(change, 0)), _HIGH, 0)
            nearest[lag:] = np.fmin(nearest[lag:], change)
        nearest[np.isfinite(times).mean(axis=0) <= 0.5] = np.inf
        scores.append(nearest + _PAUSE_WEIGHT * np.abs(pause))
    score = np.concatenate(scores)
    order = np.argsort(score, kind="stable")
    least = max(count // _CALLS_PER_TIGHT, _LEAST_TIGHT)
    alike = np.count_nonzero(score <= 2 * score[order[least - 1]])
    return np.concatenate(all_times, axis=1)[:, order[: max(least, min(alike, count))]]


def _per_host(
    topology: Topology, ranks: NDArray[np.int64], lags: Floats, interval: float
) -> Floats:
    """Return the lags with each host's ranks set to one offset.

    Ranks of a host share its clock. One that trails them by less than a step is late.
    """
    names = [topology.evidence.ranks[int(rank)].host for rank in ranks]
    tp = topology.layout.tp if topology.layout and topology.layout.tp <= _MAX_TP_PER_HOST else 1
    if all(names):
        return _pooled(lags, names, -interval, interval)
    size = _ranks_per_host(ranks, lags, tp)
    lags = _pooled(lags, (ranks // size).tolist(), 0, interval)
    return _pooled(lags, (ranks // tp).tolist(), -interval, interval)


def _pooled(lags: Floats, hosts: Sequence[object], least: float, most: float) -> Floats:
    """Return the lags, with each that is within these bounds of its host's median set to that."""
    members: dict[object, list[int]] = defaultdict(list)
    for index, host in enumerate(hosts):
        members[host].append(index)
    pooled = lags.copy()
    for own in members.values():
        clock = np.sort(lags[own])[(len(own) - 1) // 2]
        pooled[own] = np.where(
            (least < lags[own] - clock) & (lags[own] - clock < most), clock, lags[own]
        )
    return pooled


def _ranks_per_host(ranks: NDArray[np.int64], lags: Floats, tp: int) -> int:
    """Guess the ranks per host: the largest blocks in which all lags but at most one agree."""
    best, size = tp, _MIN_RANKS_PER_HOST
    while size <= min(_MAX_RANKS_PER_HOST, ranks[-1] + 1):
        blocks = np.full((ranks[-1] // size + 1) * size, np.nan)
        blocks[ranks] = lags
        table = blocks.reshape(-1, size)
        apart = np.sort(np.nan_to_num(np.abs(table - median(table, 1)[:, None])), axis=1)
        if apart[:, -2].max() > _AGREEING_SHARE * apart[:, -1].max():
            break
        best, size = max(best, size), 2 * size
    return best
