"""Run the analyses on the evidence that suits each, and collect the doubts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scalability_profiling.job.data import format_numbers
from scalability_report.diagnosis import statistics
from scalability_report.diagnosis.arrivals import Arrivals, find_arrivals
from scalability_report.diagnosis.config import Stated
from scalability_report.diagnosis.evidence import (
    FLIGHT_RECORDER,
    MEGATRACE,
    NCCL_LOG,
    RECORDING,
    WATCHDOG,
    Evidence,
)
from scalability_report.diagnosis.hangs import Hang, find_hang, one_call_behind
from scalability_report.diagnosis.lateness import Lateness, find_lateness
from scalability_report.diagnosis.matching import find_topology
from scalability_report.diagnosis.patterns import Patterns, find_patterns
from scalability_report.diagnosis.slow import (
    MIN_WINDOWS,
    SlowRank,
    Windows,
    find_slow_ranks,
    make_windows,
)
from scalability_report.diagnosis.topology import TP, Layout, Topology
from scalability_report.wording import counted, number

TESTS = ("all", "hang", "slow", "parallel")

#: Best first. For a hang, completion counts; for a slowdown, length and true durations.
_FOR_HANGS = (RECORDING, FLIGHT_RECORDER, MEGATRACE, NCCL_LOG, WATCHDOG)
_FOR_TIMES = (RECORDING, MEGATRACE, NCCL_LOG, FLIGHT_RECORDER)
_CLEARLY_LATER = 1.7
_NCCL_TIMES = (
    " NCCL 2.26 and later log times with NCCL_DEBUG_TIMESTAMP_LEVELS=ALL and "
    "NCCL_DEBUG_TIMESTAMP_FORMAT='[%F %T.%6f] '."
)


@dataclass(frozen=True)
class Timing:
    arrivals: Arrivals
    patterns: Patterns | None
    windows: Windows
    lateness: Lateness
    slow_ranks: Sequence[SlowRank]
    #: Ranks that were late together, so that no one of them can be named.
    inseparable: Sequence[int]
    rates: Sequence[statistics.CallRate]
    last_arrivals: statistics.LastArrivals


@dataclass(frozen=True)
class Examination:
    test: str
    #: One for each format that was found. The verdict on a hang rests on the first.
    topologies: Sequence[Topology]
    layout: Layout | None
    layout_given: bool
    hang: Hang | None
    #: None if it was not asked for, or the calls are too few or have no times.
    timing: Timing | None
    warnings: Sequence[str]


def examine(found: Sequence[Evidence], stated: Stated, test: str = "all") -> Examination:
    found = sorted(found, key=lambda evidence: _FOR_HANGS.index(evidence.format))
    sized = next((evidence.world_size for evidence in found if evidence.world_size), None)
    highest = max(rank for evidence in found for rank in (0, *evidence.ranks))
    given = stated.layout(
        max(sized or 0, highest + 1),
        exact=found[0].world_size is not None and found[0].format != WATCHDOG,
    )
    if given and not (stated.tp and stated.pp):
        # What was not stated is inferred, if the logs agree with what was.
        guess = find_topology(found[0]).layout
        if guess and all(getattr(guess, name) == value for name, value in stated.known.items()):
            given = guess
    world_size = stated.world_size or sized
    topologies = [
        find_topology(
            replace(e, world_size=world_size) if world_size and not e.world_size else e, given
        )
        for e in found
    ]
    warnings = [note for topology in topologies for note in _cautions(topology, len(found) > 1)]
    hang = timing = None
    if test in ("all", "hang"):
        hang, topologies = _choose_hang(topologies, warnings)
        if hang is None and (behind := one_call_behind(topologies[0])):
            warnings.append(
                f"The log of rank {format_numbers(behind)} ends one call before its peers'. "
                "Healthy logs do that too; but if the job did hang, look there first."
            )
    if test in ("all", "slow"):
        timed = [t for name in _FOR_TIMES for t in topologies if t.evidence.format == name]
        timing = next(filter(None, (_timing(t, given=given is not None) for t in timed)), None)
        if hang and timing and timing.patterns is None:
            timing = None  # The few calls around a hang say nothing of speed.
        warnings += _timing_cautions(timing, [e.format for e in found], quiet=hang is not None)
    layout = next((topology.layout for topology in topologies if topology.layout), None)
    if layout is None and any(t.evidence.format == MEGATRACE for t in topologies):
        warnings.append(
            "The layout could not be inferred, so ranks that make the same calls count as one "
            "group, and a cost may be far too low. Give --tp and --pp, or --config-path."
        )
    unique = list(dict.fromkeys(warnings))
    return Examination(test, topologies, layout, given is not None, hang, timing, unique)


def _choose_hang(
    topologies: Sequence[Topology], warnings: list[str]
) -> tuple[Hang | None, list[Topology]]:
    """The best source that names a rank, else the best that sees a hang."""
    verdicts = [(hang, topology) for topology in topologies if (hang := find_hang(topology))]
    if not verdicts:
        return None, list(topologies)
    hang, source = min(verdicts, key=lambda verdict: not verdict[0].culprits)
    for other, topology in verdicts:
        if other.culprits and other.culprits != hang.culprits:
            warnings.append(f"By the {topology.evidence.format} alone: {other.headline}")
    return hang, [source, *(topology for topology in topologies if topology is not source)]


def _timing(topology: Topology, *, given: bool) -> Timing | None:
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
    from_s = float(windows.bounds_s[0])
    return Timing(
        arrivals,
        patterns,
        windows,
        lateness,
        [one for one in slow if one.rank not in unsure],
        unsure,
        statistics.call_rates(arrivals, from_s, lateness.twins),
        statistics.last_arrivals(arrivals, from_s),
    )


def _late_together(slow: Sequence[SlowRank], topology: Topology, *, given: bool) -> list[int]:
    """Neighbours that are late at once may be a group that was not recognised, with one cause."""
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


def count_gaps(evidence: Evidence) -> tuple[int, int, list[int]]:
    """How many jumps the sequence numbers make, the calls that they skip, and on which ranks."""
    gaps = calls = 0
    ranks = []
    for index in range(len(evidence.streams) if evidence.format in (MEGATRACE, NCCL_LOG) else 0):
        rows = evidence.rows_of_stream(index)
        if evidence.format == NCCL_LOG:
            rows = rows[evidence.operations.peer[rows] < 0]
        jumps = np.diff(np.maximum.accumulate(evidence.operations.sequence[rows])) - 1
        if len(jumps := jumps[jumps > 0]):
            gaps, calls = gaps + len(jumps), calls + int(jumps.sum())
            ranks.append(evidence.streams[index].rank)
    return gaps, calls, sorted(set(ranks))


def _cautions(topology: Topology, several: bool) -> Iterator[str]:
    evidence = topology.evidence
    where = f" in the {evidence.format}" * several
    yield from evidence.warnings
    yield from topology.warnings
    if evidence.skipped_lines:
        yield f"{counted(evidence.skipped_lines, 'line')}{where} could not be read."
    if (missing := topology.missing_ranks) and evidence.format != WATCHDOG:
        yield (
            f"There is no data{where} from {len(missing):,} of {topology.world_size:,} ranks: "
            f"{format_numbers(missing)}."
        )
    gaps, calls, ranks = count_gaps(evidence)
    if gaps:
        yield (
            f"The logs lack {counted(calls, 'call')} in {counted(gaps, 'gap')}, on "
            f"{'rank' if len(ranks) == 1 else 'ranks'} {format_numbers(ranks)}. "
            "A rank cannot be found slow within its gaps."
        )


def _timing_cautions(
    timing: Timing | None, formats: Sequence[str], *, quiet: bool
) -> Iterator[str]:
    if timing is None:
        if not quiet:
            yield (
                "Slow ranks were not looked for: that needs the times of several steps' "
                "collectives on at least two ranks."
            ) + _NCCL_TIMES * (NCCL_LOG in formats)
        return
    if quiet and not timing.slow_ranks:
        return
    if timing.patterns is None:
        yield "No call repeats regularly, so steps and start-up could not be told apart."
    if timing.lateness.unlike:
        yield (
            "No two ranks are known to do the same work, so a rank that was slow throughout would "
            "look like a heavier pipeline stage, and is not named."
        )
    topology = timing.arrivals.topology
    offsets = topology.clock_offset_ns
    unnamed = not all(state.host for state in topology.evidence.ranks.values())
    if timing.patterns and unnamed and not timing.slow_ranks and 1 < len(offsets) < 4:
        last = max(offsets, key=lambda rank: offsets[rank])
        lag_s = (offsets[last] - min(offsets.values())) / 1e9
        if 0.05 < lag_s / timing.patterns.usual_s < 1:
            yield (
                f"Rank {last} is always {number(lag_s * 1000)} ms behind, which was taken for an "
                "offset of its clock. If the ranks share a host, it is slow by that much."
            )
