"""Run each analysis on the evidence that suits it best, and collect the warnings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import counted, format_numbers, listing, number
from scalability_report.diagnosis.evidence import (
    FLIGHT_RECORDER,
    MAX_WORLD_SIZE,
    MEGATRACE,
    NCCL_LOG,
    RECORDING,
    WATCHDOG,
    Evidence,
)
from scalability_report.diagnosis.failures import Ending, judge_ending
from scalability_report.diagnosis.hangs import Hang, find_hang, hang_cautions
from scalability_report.diagnosis.layout.config import Stated
from scalability_report.diagnosis.layout.matching import find_topology
from scalability_report.diagnosis.layout.topology import RankGrid, Topology
from scalability_report.diagnosis.slow.recorded_timing import timing_of_recording
from scalability_report.diagnosis.slow.timing import Timing, timing_of_arrivals
from scalability_report.endings import Transcript

TESTS = ("all", "hang", "slow", "parallel")

#: Best first. For a hang, completion counts; for a slowdown, length and true durations.
_FOR_HANGS = (RECORDING, FLIGHT_RECORDER, MEGATRACE, NCCL_LOG, WATCHDOG)
_FOR_TIMES = (RECORDING, MEGATRACE, NCCL_LOG, FLIGHT_RECORDER)
#: Fewer steps than this before a hang say nothing of speed.
_LEAST_STEPS_BEFORE_HANG = 8
#: With fewer ranks than this, a steady lag is reported as a possible slow rank if it is over
#: this share of the usual step.
_FEW_RANKS, _NOTABLE_LAG_SHARE = 4, 0.05
_NCCL_TIMES = (
    " NCCL 2.26 and later log times with NCCL_DEBUG_TIMESTAMP_LEVELS=ALL and "
    "NCCL_DEBUG_TIMESTAMP_FORMAT='[%F %T.%6f] '."
)


@dataclass(frozen=True)
class Examination:
    """The results of all analyses of one job."""

    test: str
    #: One for each format of collectives, if any. The verdict on a hang rests on the first.
    topologies: Sequence[Topology]
    layout: RankGrid | None
    layout_given: bool
    hang: Hang | None
    #: None if it was not asked for, or the calls are too few or have no times.
    timing: Timing | None
    warnings: Sequence[str]
    #: Why a slow rank may have been missed, and what would show it. Whole sentences.
    blind_spots: Sequence[str] = ()
    ending: Ending = field(default_factory=Ending)


def examine(
    found: Sequence[Evidence], stated: Stated, test: str = "all", output: Transcript | None = None
) -> Examination:
    """Look for a hang, for slow ranks or for the layout alone, as `test` (one of TESTS) asks.

    A failure is always looked for. `output` is what the job's ordinary output says.
    """
    if found:
        result = _examine_calls(found, stated, test)
    else:
        result = Examination(test, (), None, False, None, None, ())
    evidence = [topology.evidence for topology in result.topologies]
    ending, hang = judge_ending(output or Transcript(), evidence, result.hang, stated.world_size)
    if found and test not in ("all", "hang"):
        hang = None
    warnings = result.warnings
    if ending.failure and ending.failure.explains_waits and not hang and found:
        # These are about the search for a hang, which the failure has made needless.
        needless = hang_cautions(result.topologies[0], result.hang)
        warnings = [warning for warning in warnings if warning not in needless]
    if output and len(jobs := output.slurm_jobs) > 1:
        mixed = (
            f"This is the output of {len(jobs):,} SLURM jobs ({listing(jobs, 3)}), but it was "
            "judged as that of one. Give one job's files at a time."
        )
        warnings = [mixed, *warnings]
    return replace(result, hang=hang, ending=ending, warnings=warnings)


def _examine_calls(found: Sequence[Evidence], stated: Stated, test: str) -> Examination:
    """Return what the evidence on collectives shows by itself."""
    found = sorted(found, key=lambda evidence: _FOR_HANGS.index(evidence.format))
    for evidence in found:
        _check_size(evidence)
    if stated.world_size or any(e.world_size for e in found if e.format != WATCHDOG):
        # A size that was picked from a job's output yields to the flag and to other sources.
        found = [replace(e, world_size=None) if e.format == WATCHDOG else e for e in found]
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
    blind_spots: list[str] = []
    if test in ("all", "hang"):
        hang, topologies = _choose_hang(topologies, warnings)
        warnings += hang_cautions(topologies[0], hang)
    if test in ("all", "slow"):
        timing, blind_spots = _find_timing(topologies, given=given is not None)
        if hang and timing and not _shows_speed(timing):
            timing = None
        if timing and timing.slow_ranks:
            warnings += blind_spots  # Otherwise they are the verdict.
        if timing or not blind_spots:
            warnings += _timing_cautions(timing, [e.format for e in found], quiet=hang is not None)
    layout = next((topology.layout for topology in topologies if topology.layout), None)
    if layout is None and any(t.evidence.format == MEGATRACE for t in topologies):
        warnings.append(
            "The layout could not be inferred, so ranks that make the same calls count as one "
            "group, and a cost may be far too low. Give --tp and --pp, or --config-path."
        )
    unique = list(dict.fromkeys(warnings))
    return Examination(
        test, topologies, layout, given is not None, hang, timing, unique, blind_spots
    )


def _check_size(evidence: Evidence) -> None:
    highest = max((evidence.world_size or 1) - 1, *evidence.ranks, 0)
    if highest >= MAX_WORLD_SIZE:
        raise InputError(
            f"By the {evidence.format}, the job has a rank {highest}, but the limit is "
            f"{MAX_WORLD_SIZE:,} ranks. If that number is damage, remove the lines that have it."
        )


def _shows_speed(timing: Timing) -> bool:
    """Whether a job that hung did enough before that for its ranks to be compared."""
    enough = (
        timing.topology.evidence.pace is None
        or len(timing.windows.steps) >= _LEAST_STEPS_BEFORE_HANG
    )
    return timing.patterns is not None and enough


def _choose_hang(
    topologies: Sequence[Topology], warnings: list[str]
) -> tuple[Hang | None, list[Topology]]:
    """Return the hang by the best source that names a rank, or else by the best that sees one.

    Also returns the topologies with that source first. Warns if another source blames other ranks.
    """
    verdicts = [(hang, topology) for topology in topologies if (hang := find_hang(topology))]
    if not verdicts:
        return None, list(topologies)
    hang, source = min(verdicts, key=lambda verdict: not verdict[0].culprits)
    for other, topology in verdicts:
        if other.culprits and other.culprits != hang.culprits:
            warnings.append(f"By the {topology.evidence.format} alone: {other.headline}")
    return hang, [source, *(topology for topology in topologies if topology is not source)]


def _find_timing(topologies: Sequence[Topology], *, given: bool) -> tuple[Timing | None, list[str]]:
    """Return the timing by the best source that has one, and why a slow rank may be missing."""
    timing, blind_spots = None, []
    for topology in (t for name in _FOR_TIMES for t in topologies if t.evidence.format == name):
        evidence = topology.evidence
        if evidence.pace:
            timing, blind_spots = (
                timing_of_recording(topology, evidence.pace),
                evidence.pace.blind_spots,
            )
            if timing and (timing.slow_ranks or not blind_spots):
                return timing, blind_spots
            # Untimed calls show only when hosts issued them, however slow a GPU was.
            if timing or not (evidence.operations.duration_ns >= 0).any():
                continue
        by_arrivals = timing_of_arrivals(topology, given=given)
        if by_arrivals and (by_arrivals.slow_ranks or evidence.pace or not blind_spots):
            return by_arrivals, []
    return timing, blind_spots


def count_gaps(evidence: Evidence) -> tuple[int, int, list[int]]:
    """Return how many gaps the sequence numbers have, the calls in them, and the ranks affected."""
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
    """Yield warnings about what one source lacks. With `several` sources, they name the format."""
    evidence = topology.evidence
    where = f" in the {evidence.format}" if several else ""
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
    """Yield warnings about the search for slow ranks; if `quiet`, only when one was found."""
    if timing is None:
        if not quiet:
            yield (
                "Slow ranks were not looked for: that needs the times of several steps' "
                "collectives on at least two ranks."
            ) + (_NCCL_TIMES if NCCL_LOG in formats else "")
        return
    if quiet and not timing.slow_ranks:
        return
    if timing.patterns is None and timing.joint_cost_s is None:
        yield "No call repeats regularly, so steps and start-up could not be told apart."
    if timing.unlike:
        yield (
            "No two ranks are known to do the same work, so a rank that was slow throughout would "
            "look like a heavier pipeline stage, and is not named."
        )
    topology = timing.topology
    offsets = topology.clock_offset_ns
    unnamed = not all(state.host for state in topology.evidence.ranks.values())
    if timing.patterns and unnamed and not timing.slow_ranks and 1 < len(offsets) < _FEW_RANKS:
        last = max(offsets, key=lambda rank: offsets[rank])
        lag_s = (offsets[last] - min(offsets.values())) / 1e9
        if _NOTABLE_LAG_SHARE < lag_s / timing.patterns.usual_s < 1:
            yield (
                f"Rank {last} is always {number(lag_s * 1000)} ms behind, which was taken for an "
                "offset of its clock. If the ranks share a host, it is slow by that much."
            )
