"""The speed of a job's ranks, as a diagnosis shows it; and how to get it from calls' arrivals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.attribution.arrivals import (
    MIN_WINDOWS,
    SlowRank,
    Windows,
    find_slow_ranks,
)
from scalability_report.diagnosis.layout.topology import TP, Topology
from scalability_report.diagnosis.slow import statistics
from scalability_report.diagnosis.slow.arrivals import find_arrivals
from scalability_report.diagnosis.slow.lateness import find_lateness, make_windows
from scalability_report.diagnosis.slow.patterns import Patterns, find_patterns

#: Of ranks that were late together, one is named if it was this many times as late as the next.
_CLEARLY_LATER = 1.7


@dataclass(frozen=True)
class Timing:
    """What is known of a job's speed: its steps, its slow ranks and each rank's statistics."""

    topology: Topology
    patterns: Patterns | None
    windows: Windows
    #: How late each rank's own work made it, as ranks × windows. NaN where that was not seen.
    own_s: Floats
    #: Costliest first.
    slow_ranks: Sequence[SlowRank]
    rates: Sequence[statistics.CallRate]
    #: None if the calls' times do not show who came last.
    last_arrivals: statistics.LastArrivals | None
    #: Ranks that were late together, so that no one of them can be named.
    inseparable: Sequence[int] = ()
    #: The ranks run different programs, so only a change over time can tell.
    unlike: bool = False
    #: What the slow ranks cost together, where that is known. Their own costs overlap.
    joint_cost_s: float | None = None
    #: The costs are upper limits.
    at_most: bool = False
    #: Other things that kept ranks waiting, and what the verdict rests on. Whole sentences.
    remarks: Sequence[str] = ()
    #: What happened at time 0.
    origin: str = "the first call"
    #: The part of each window that `own_s` covers, where some steps were left out.
    judged_s: Floats | None = None


def timing_of_arrivals(topology: Topology, *, given: bool) -> Timing | None:
    """Return the timing that the calls' arrivals show, or None if they are too few or untimed.

    `given` says that the layout was stated, not inferred.
    """
    arrivals = find_arrivals(topology)
    if arrivals is None or not arrivals.grids:
        return None
    patterns = find_patterns(arrivals)
    windows = make_windows(arrivals, patterns)
    if len(windows.steps) < MIN_WINDOWS:
        return None
    lateness = find_lateness(arrivals, windows.bounds_s)
    if not lateness.seen.any():
        return None
    slow = find_slow_ranks(lateness, windows)
    unsure = _late_together(slow, topology, given=given)
    late = sorted(
        (s for s in slow if s.rank in unsure and not s.by_pipeline), key=lambda s: s.late_s
    )
    if len(late) > 1 and late[-1].late_s > _CLEARLY_LATER * late[-2].late_s:
        slow, unsure = [s for s in slow if s is late[-1] or s.rank not in unsure], []
    slow = [one for one in slow if one.rank not in unsure]
    own_s = np.maximum(lateness.own_wide_s, lateness.own_tensor_s)
    if unsure or any(one.by_pipeline for one in slow):
        own_s = np.maximum(own_s, lateness.own_pipeline_s)
    from_s = float(windows.bounds_s[0])
    return Timing(
        topology,
        patterns,
        windows,
        np.where(lateness.seen, own_s, np.nan),
        slow,
        statistics.call_rates(arrivals, from_s, lateness.twins),
        statistics.last_arrivals(arrivals, from_s),
        inseparable=unsure,
        unlike=lateness.unlike,
    )


def _late_together(slow: Sequence[SlowRank], topology: Topology, *, given: bool) -> list[int]:
    """Return the ranks that were late together, so that none of them can be singled out.

    Neighbours that are late at once may be a group that was not recognised, with one cause.
    """
    layout, by_rank = topology.layout, {one.rank: one for one in slow}
    inferred = not given and any(one.inferred for one in topology.communicators)
    unsure: set[int] = set()
    for one in slow:
        if one.by_pipeline and layout and layout.tp > 1:
            unsure.update(layout.group(TP, one.rank))
        other = by_rank.get(one.rank + 1)
        if (
            inferred
            and other
            and one.rank % 2 == 0
            and other.from_s < one.until_s
            and one.from_s < other.until_s
        ):
            unsure.update((one.rank, other.rank))
    return sorted(unsure)
