"""Find the recorded calls in which waiting is no rank's fault.

A rank that writes a checkpoint in a named section, or reduces a profile, comes late to its next
collectives, and so do those that it holds up. Ranks share no clock, but they share the order of
their steps, so the steps around such a pause are set aside on all of them. Unlike the report's
timeline, this covers an epoch that never ended.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Integers, Mask
from scalability_profiling.shared.attribution.pauses import REACH_STEPS
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.job.merged_steps import align_steps, index_in_epoch
from scalability_profiling.shared.job.tables import Table
from scalability_profiling.shared.job.timeline import pauses_of
from scalability_profiling.shared.trace.intervals import Intervals, covered_before

#: Pauses that differ between ranks by less than both of these hold no one up noticeably.
NEGLIGIBLE_NS = 200_000
NEGLIGIBLE_SHARE_OF_STEP = 0.01


def find_excused(ranks: Sequence[Rank], calls: Sequence[Table]) -> list[Mask]:
    """Return for each rank a mask of the calls whose waiting a pause may explain.

    Each table in `calls` is in order of issue.
    """
    stepped = all(len(rank.tables["steps"]["epoch"]) for rank in ranks)
    ranks = align_steps(ranks, by_epoch=True)
    # Without steps, the calls themselves are the order that ranks share.
    turns = [
        _steps(rank) if stepped else (table["start_ns"], np.arange(len(table["start_ns"])))
        for rank, table in zip(ranks, calls, strict=True)
    ]
    names = np.unique(np.concatenate([name for _, name in turns]))
    columns = [names.searchsorted(name) for _, name in turns]
    starts_ns = [start_ns for start_ns, _ in turns]
    pauses = [pauses_of(rank) for rank in ranks]
    disturbed = _uneven(len(names), columns, starts_ns, pauses)
    for rank, own in zip(ranks, columns, strict=True) if stepped else ():
        disturbed[own[(rank.tables["steps"]["flags"] & schema.STEP_PROFILED) != 0]] = True
    count = np.concatenate([[0], np.cumsum(disturbed)])
    masks = []
    for table, own, edges_ns, spans in zip(calls, columns, starts_ns, pauses, strict=True):
        issued_ns = table["start_ns"]
        at = own[np.maximum(edges_ns.searchsorted(issued_ns, side="right") - 1, 0)]
        excused = covered_before(spans, issued_ns + 1) > covered_before(spans, issued_ns)
        for group in np.unique(table["group"]):
            rows = np.flatnonzero(table["group"] == group)
            excused[rows] |= count[at[rows] + 1] > count[_previous(at[rows])]
        masks.append(excused)
    return masks


def _steps(rank: Rank) -> tuple[Integers, Integers]:
    """Return when each step began, in nanoseconds, and an id for it that all ranks share."""
    steps = rank.tables["steps"]
    changes = np.diff(steps["epoch"], prepend=steps["epoch"][0]) != 0
    # Counted from each epoch's start, so that a rank with a batch more stays in line.
    within = index_in_epoch(steps)
    return np.maximum.accumulate(steps["start_ns"]), (np.cumsum(changes) << 32) + within


def _uneven(
    count: int, columns: list[Integers], starts_ns: list[Integers], pauses: list[Intervals]
) -> Mask:
    """Return a mask of the steps in or after which some rank paused for longer than another."""
    most, least = np.zeros(count, np.int64), np.full(count, np.iinfo(np.int64).max)
    usual_ns = []
    for own, edges_ns, spans in zip(columns, starts_ns, pauses, strict=True):
        if len(own):
            until_ns = np.append(edges_ns[1:], max(spans.max(initial=0), edges_ns[-1]))
            paused_ns = np.diff(covered_before(spans, until_ns), prepend=0)
            most[own] = np.maximum(most[own], paused_ns)
            least[own] = np.minimum(least[own], paused_ns)
            usual_ns.append(np.median(until_ns - edges_ns))
    limit_ns = max(NEGLIGIBLE_NS, NEGLIGIBLE_SHARE_OF_STEP * min(usual_ns, default=0))
    return np.asarray(most - least > limit_ns)


def _previous(at: Integers) -> Integers:
    """Return, for each of a group's calls, the last earlier step in which the group met.

    It is at most REACH_STEPS back.
    """
    met = np.unique(at)
    before = np.concatenate([[0], met[:-1]])[met.searchsorted(at)]
    return np.asarray(np.maximum(before, at - REACH_STEPS))
