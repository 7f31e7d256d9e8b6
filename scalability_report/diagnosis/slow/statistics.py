"""Megatrace's figures for each rank. They describe; the verdict rests on lateness.py."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_report.diagnosis.evidence import MEGATRACE
from scalability_report.diagnosis.layout.topology import DP, GLOBAL, OTHER, PP, TP
from scalability_report.diagnosis.slow.arrivals import Arrivals

COLUMNS = (GLOBAL, TP, PP, DP, "Total")
#: A figure stands out at this many times that of the stage's median rank.
_STANDS_OUT = 1.3
#: The intervals that are left out around a gap, since another stream's call may end it.
_BEFORE_GAP, _AFTER_GAP = 5, 4


@dataclass(frozen=True)
class CallRate:
    """Statistics of the intervals between a rank's calls, after start-up and outside gaps."""

    rank: int
    #: The mean of its mean, p95 and maximum interval, each over the median rank's of its stage.
    score: float
    calls_per_s: float
    interval_mean_s: float
    interval_std_s: float
    interval_p95_s: float
    interval_max_s: float
    interval_cv: float
    #: Two of score, rate and CV are 30 % worse than the median.
    stands_out: bool


@dataclass(frozen=True)
class LastArrivals:
    """How often each rank came last to a collective, and by how much.

    Each field maps a name in COLUMNS to a (ranks,) array. Total also holds groups of no named kind.
    """

    participations: Mapping[str, NDArray[np.int64]]
    times_last: Mapping[str, NDArray[np.int64]]
    #: The sum of its arrival less the second-last, where it was last.
    slow_s: Mapping[str, Floats]

    def times_last_above_least(self, column: str) -> NDArray[np.int64]:
        """Return how many more times each rank came last than the rank that did so least."""
        taking_part, counts = self.participations[column] > 0, self.times_last[column]
        return (counts - counts[taking_part].min()) * taking_part if taking_part.any() else counts


def call_rates(arrivals: Arrivals, from_s: float, twins: NDArray[np.int64]) -> list[CallRate]:
    """Return the call rate of each rank that has enough calls after `from_s`.

    Ranks with the same number in `twins`, a (ranks,) array, are compared with each other.
    """
    evidence = arrivals.topology.evidence
    after_gap = np.zeros(len(evidence.operations), dtype=bool)
    for stream in range(
        len(evidence.streams) if evidence.format == MEGATRACE or evidence.thinned else 0
    ):
        rows = evidence.rows_of_stream(stream)
        after_gap[rows[1:]] = np.diff(evidence.operations.sequence[rows]) > 1
    ranks, figures = [], []
    for rank in sorted(evidence.ranks):
        own = evidence.rows_of_rank(rank)
        time_s = arrivals.time_s[own]
        gaps_s = np.diff(time_s)
        usable = (time_s[:-1] >= from_s) & (gaps_s >= 0)
        for row in np.flatnonzero(after_gap[own]):
            usable[max(row - _BEFORE_GAP, 0) : row + _AFTER_GAP] = False
        if len(gaps_s := gaps_s[usable]) > 1 and gaps_s.any():
            ranks.append(rank)
            figures.append((gaps_s.mean(), np.quantile(gaps_s, 0.95), gaps_s.max(), gaps_s.std()))
    if not ranks:
        return []
    table, stage = np.array(figures), twins[ranks]
    table = np.column_stack([table, table[:, 3] / table[:, 0]])
    relative = np.ones(table.shape)
    for one in np.unique(stage):
        usual = np.median(table[stage == one], axis=0)
        relative[stage == one] = np.where(
            usual > 0, table[stage == one] / np.maximum(usual, 1e-12), 1
        )
    score = relative[:, :3].mean(axis=1)
    odd = (np.column_stack([score, relative[:, 0], relative[:, 4]]) > _STANDS_OUT).sum(axis=1) >= 2
    return [
        CallRate(rank, own, 1 / mean, mean, std, p95, most, cv, flagged)
        for rank, own, (mean, p95, most, std, cv), flagged in zip(
            ranks, score.tolist(), table.tolist(), odd.tolist(), strict=True
        )
    ]


def last_arrivals(arrivals: Arrivals, from_s: float) -> LastArrivals:
    """Count who came last, over the collectives after `from_s` that every member logged."""
    # The three rows are the three fields of the result.
    sums = {
        role: np.zeros((3, arrivals.topology.world_size)) for role in (GLOBAL, TP, PP, DP, OTHER)
    }
    for grid in arrivals.grids:
        time_s = grid.of(arrivals.comparable_s)
        time_s = time_s[:, (time_s >= from_s).all(axis=0)]
        second, last = np.partition(time_s, -2, axis=0)[-2:]
        who = time_s.argmax(axis=0)[last > second]
        target = sums[grid.communicator.role]
        target[0, grid.ranks] += time_s.shape[1]
        target[1, grid.ranks] += np.bincount(who, minlength=len(time_s))
        target[2, grid.ranks] += np.bincount(who, (last - second)[last > second], len(time_s))
    sums["Total"] = np.sum(list(sums.values()), axis=0)
    return LastArrivals(
        {column: sums[column][0].astype(np.int64) for column in COLUMNS},
        {column: sums[column][1].astype(np.int64) for column in COLUMNS},
        {column: sums[column][2] for column in COLUMNS},
    )
