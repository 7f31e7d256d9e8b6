"""The verdict from dumps, watchdog messages and recordings, which say what is unfinished."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Final

import numpy as np

from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import (
    COMPLETED,
    FLIGHT_RECORDER,
    RECORDING,
    UNKNOWN,
    WATCHDOG,
    Evidence,
)
from scalability_report.diagnosis.hangs import endings, silence
from scalability_report.diagnosis.hangs.graph import Block, cycles
from scalability_report.diagnosis.hangs.history import left_the_pattern
from scalability_report.diagnosis.hangs.mismatch import explain, find_mismatches
from scalability_report.diagnosis.hangs.pending import Standing, find_standing
from scalability_report.diagnosis.hangs.result import Hang
from scalability_report.diagnosis.hangs.verdict import (
    Suspicion,
    are_few,
    conclude,
    never_arrived,
    no_data,
)
from scalability_report.diagnosis.layout.topology import Topology

#: The shortest silence that counts as a stop.
#: A dump is asked for because something looks wrong, while a recording may be read at any time.
_LEAST_PATIENCE_NS: Final = {FLIGHT_RECORDER: 400_000_000, RECORDING: 60_000_000_000}
#: Dumps further apart than this are not of one moment of a running job.
_SAME_MOMENT_NS: Final = 60_000_000_000


def judge_blocked(topology: Topology) -> Hang | None:
    """Return the hang that the unfinished calls show, or None if they show none."""
    evidence = topology.evidence
    stuck = [
        r for r, state in evidence.ranks.items() if state.timed_out and state.status != FINISHED
    ]
    standing = find_standing(topology)
    blocks = standing.blocks
    explained = [explain(evidence, mismatch) for mismatch in find_mismatches(topology)]
    lost = any(map(endings.lost_a_peer, evidence.ranks.values()))
    quiet = _has_gone_quiet(evidence, standing.oldest)
    if evidence.format == RECORDING and not (stuck or lost or quiet):
        return None
    if explained:
        disputed = [block for _, own in explained for block in own]
        calls = {(block.communicator, block.sequence) for block in disputed}
        others = [block for block in blocks if (block.communicator, block.sequence) not in calls]
        findings = [finding for finding, _ in explained]
        if evidence.format == WATCHDOG:
            findings = silence.weigh(topology, standing, findings)
        return conclude(evidence, findings, disputed + others)
    if lost and not stuck:
        gone = endings.vanished(topology, standing)
        if gone is None:
            return None
        if gone:
            return conclude(evidence, gone, blocks)
    dumped = evidence.format == FLIGHT_RECORDER
    if dumped and not stuck and (quiet is False or _was_moving(evidence, standing)):
        return None
    # Without a timeout, calls that all members are in may simply be under way.
    stopped = bool(stuck) or not dumped or _looks_aborted(evidence, blocks)
    findings = [*_stalled(topology, standing, stopped=stopped), *_absent(topology, standing)]
    findings += _silent(topology, standing, explained=bool(findings))
    if not findings:
        findings = [_deadlock(evidence, standing, ring) for ring in cycles(blocks)]
        if not stopped and not all(_is_certain_cycle(blocks, f.ranks) for f in findings):
            return None
    if not findings and not stopped:
        return None
    if evidence.format == WATCHDOG:
        findings = silence.weigh(topology, standing, findings)
        if not blocks:
            return None
        return conclude(evidence, findings, blocks, silence.why_nobody(topology, standing))
    findings = findings or _unawaited(topology, standing, stuck)
    inside = [block for block in blocks if block.first_for and not block.targets]
    if findings or (inside and (stuck or quiet or dumped)):
        return conclude(evidence, findings or _all_inside(topology, inside), blocks, _why(inside))
    return conclude(evidence, [], blocks, f"{named(stuck)} timed out") if stuck else None


def _has_gone_quiet(evidence: Evidence, waiters: Collection[int]) -> bool | None:
    """Return whether most waiting ranks have made no call for far longer than usual.

    Returns None if their times do not tell.
    """
    verdicts = []
    for rank in waiters:
        times_ns = evidence.operations.time_ns[evidence.rows_of_rank(rank)]
        until_ns = evidence.ranks[rank].seen_until_ns
        if until_ns is not None and times_ns[-1] != UNKNOWN:
            # The first half holds the start-up, and a pause that came only once is not usual.
            pauses_ns = np.sort(np.diff(times_ns[len(times_ns) // 2 :]))
            usual_ns = int(pauses_ns[:-1].max(initial=0))
            patience_ns = max(_LEAST_PATIENCE_NS.get(evidence.format, 0), 2 * usual_ns)
            verdicts.append(until_ns - int(times_ns[-1]) > patience_ns)
    return statistics.median_high(verdicts) if verdicts else None


def _was_moving(evidence: Evidence, standing: Standing) -> bool:
    """Return whether the job made progress between one rank's dump and another's."""
    times_ns = evidence.operations.time_ns
    latest_ns = int(times_ns.max(initial=0))
    for rank in standing.outdated:
        own_ns = times_ns[evidence.rows_of_rank(rank)]
        if not len(own_ns) or latest_ns - int(own_ns[-1]) < _SAME_MOMENT_NS:
            return True
    return 2 * len(standing.overtaken) > len(evidence.ranks)


def _looks_aborted(evidence: Evidence, blocks: Sequence[Block]) -> bool:
    """Return whether the dumps look like a fault handler's, and some rank waits for another.

    Fault handlers dump only what is unfinished.
    """
    trimmed = not (evidence.operations.state == COMPLETED).any()
    counted = any(stream.last_completed for stream in evidence.streams)
    return trimmed and counted and any(block.first_for and block.targets for block in blocks)


def _stalled(topology: Topology, standing: Standing, *, stopped: bool) -> Iterator[Suspicion]:
    """Yield suspicions of the ranks that never completed a call which their peers did."""
    awaited = {rank for block in standing.blocks for rank in (*block.absent, *block.held)}
    calls: dict[str, list[int]] = {}
    for rank, call in standing.overtaken.items():
        # Being one call behind is how any two dumps of a running job differ.
        behind = stopped or standing.overtaken_calls[rank] > 1
        if behind and rank not in standing.outdated and (rank in awaited or stopped):
            calls.setdefault(call, []).append(rank)
    for call, ranks in calls.items():
        predicate = f"enqueued {call} but never completed it, though peers did"
        # When a member dies in mid-call, those next to it in the ring are left unfinished too.
        telling = len(ranks) == 1 or all(standing.overtaken_calls[rank] > 1 for rank in ranks)
        alone = not topology.missing_ranks or standing.overtaken_calls[ranks[0]] > 1
        yield Suspicion(ranks, "stalled", predicate, telling and alone)


def _absent(topology: Topology, standing: Standing) -> Iterator[Suspicion]:
    """Yield suspicions of the ranks that never issued a call which others wait in.

    A rank with nothing unfinished waits for no one, so every wait for it ends there.
    """
    evidence = topology.evidence
    where: dict[int, Block] = {}
    for block in sorted(standing.blocks, key=lambda b: (not b.first_for, -len(b.waiters))):
        for rank in block.absent:
            if rank not in standing.oldest or rank in standing.outdated:
                where.setdefault(rank, block)
    # If most ranks stay away, the mistake is as likely that of the few that came.
    minority = 2 * len(where) <= topology.world_size
    if evidence.format == WATCHDOG:  # A rank's own timeout may not have come before its end.
        stated = all(_has_status(evidence, block, ranks) for block, ranks in _grouped(where))
        minority = minority and (stated or are_few(len(where), topology.world_size))
    own_code = set(endings.in_own_code(evidence, where)) if evidence.format == RECORDING else None
    for block, ranks in _grouped(where):
        inside = {rank for rank in ranks if own_code and rank not in own_code}
        if rest := [rank for rank in ranks if rank not in inside]:
            finding = never_arrived(rest, block, certain=minority)
            lost = any(endings.lost_a_peer(evidence.ranks[rank]) for rank in block.waiters)
            state = evidence.ranks[rest[0]]
            how = endings.ending(state, peers_lost_it=lost) if len(rest) == 1 else ""
            yield Suspicion(rest, finding.kind, finding.predicate + how, minority)
        if inside:
            yield never_arrived(inside, block, certain=False)
        if not minority and 2 * len(block.waiters) < len(ranks):
            predicate = f"called {block}, which most members never did"
            yield Suspicion(block.waiters, "mismatch", predicate, certain=False)


def _grouped(where: dict[int, Block]) -> list[tuple[Block, list[int]]]:
    """Return each block with the ranks that `where` maps to it."""
    ranks: dict[Block, list[int]] = {}
    for rank, block in where.items():
        ranks.setdefault(block, []).append(rank)
    return list(ranks.items())


def _has_status(evidence: Evidence, block: Block, ranks: Collection[int]) -> bool:
    """Return whether all the ranks gave their call count, and the job shows no other group."""
    counted = {stream.rank for stream in evidence.streams if stream.last_enqueued is not None}
    only = all(stream.description == block.communicator for stream in evidence.streams)
    return only and counted.issuperset(ranks)


def _silent(topology: Topology, standing: Standing, *, explained: bool) -> Iterator[Suspicion]:
    """Yield suspicions of the ranks that may be awaited, but of which nothing is known.

    A rank without data may itself wait, so it is blamed only if nothing else explains it.
    """
    evidence = topology.evidence
    where: dict[int, Block] = {}
    for block in standing.blocks:
        for rank in block.silent if block.first_for and not block.held else ():
            where.setdefault(rank, block)
    hidden = [] if explained else _hidden_behind(topology, standing, where.keys())
    for block, ranks in _grouped(where):
        if ranks[0] not in evidence.ranks:
            # Of several without data, one that nobody is seen to wait for may hold the rest up.
            all_awaited = len(where) == topology.world_size - len(evidence.ranks)
            certain = not explained and not hidden and all_awaited
            yield no_data(topology, ranks, block, certain=certain)
        elif not explained:
            yield never_arrived(ranks, block, certain=len(where) == 1)
    if hidden:
        predicate = "had nothing unfinished, and may be what a rank without data waits for"
        yield Suspicion(hidden, "never_arrived", predicate, certain=False)


def _hidden_behind(topology: Topology, standing: Standing, silent: Collection[int]) -> list[int]:
    """Return the idle ranks whose only partners in some group left no data."""
    evidence, hidden = topology.evidence, set()
    for group in topology.communicators if silent else ():
        present = [rank for rank in group.members if rank in evidence.ranks]
        if len(present) == 1 and present[0] not in standing.oldest and present[0] not in silent:
            stated = any(evidence.streams[stream].members for stream in group.streams.values())
            if not stated or any(rank in silent for rank in group.members):
                hidden.add(present[0])
    return sorted(hidden)


def _deadlock(evidence: Evidence, standing: Standing, ring: list[int]) -> Suspicion:
    """Return who is to blame for a cycle of waits, or the whole ring if no rank stands out."""
    members = set(ring)
    inside = [b for b in standing.blocks if b.targets and not members.isdisjoint(b.first_for)]
    calls = {rank: block for block in inside for rank in block.first_for if rank in members}
    sizes = Counter(calls.values())
    told = "; ".join(
        f"{named([r for r in block.first_for if r in members])} in {block}" for block in inside[:4]
    )
    strayed = left_the_pattern(evidence, {rank: standing.oldest[rank] for rank in ring})
    if strayed and are_few(len(strayed), len(evidence.ranks)):
        return Suspicion(
            strayed, "deadlock", f"left the usual order of calls, closing a cycle ({told})"
        )
    odd = [rank for rank, block in calls.items() if sizes[block] == 1]
    if len(sizes) == 2 and len(odd) == 1:
        return Suspicion(
            odd, "deadlock", f"went to another call than the rest, closing a cycle ({told})"
        )
    return Suspicion(ring, "deadlock", f"wait for each other ({told})", certain=False)


def _is_certain_cycle(blocks: Sequence[Block], ranks: Collection[int]) -> bool:
    """Return whether one of the ranks never issued a call that others wait in.

    Overlapped calls can be issued in any order, but not be left out.
    """
    members = set(ranks)
    return any(b.first_for and not members.isdisjoint(b.absent) for b in blocks)


def _unawaited(topology: Topology, standing: Standing, stuck: Sequence[int]) -> list[Suspicion]:
    """Suspect the ranks that their own watchdog found stuck, though no call waits for them."""
    evidence = topology.evidence
    idle = endings.in_own_code(evidence, [rank for rank in stuck if rank not in standing.oldest])
    if not idle:
        return []
    # Where ends are not seen, a host that waits for its device looks like one in its own code.
    unseen = any(
        (evidence.operations.state[evidence.rows_of_rank(rank)][-1:] == UNKNOWN).any()
        for rank in idle
    )
    predicate = "stopped making progress, outside any collective"
    certain = len(idle) == 1 or not unseen
    return [Suspicion(idle, "never_arrived", predicate if certain else "stopped", certain)]


def _all_inside(topology: Topology, inside: Sequence[Block]) -> list[Suspicion]:
    """Suspect the ranks in calls that never end although no member is missing.

    If only part of the job is in such a call, the fault is in that part.
    """
    ranks = {rank for block in inside for rank in block.first_for}
    if len(ranks) == len(topology.evidence.ranks):
        return []
    return [
        Suspicion(
            block.first_for,
            "stalled",
            f"entered {block}, which never ended although no member is missing",
            certain=False,
        )
        for block in inside
    ]


def _why(inside: Sequence[Block]) -> str:
    """Return what to say when no rank can be named, given the calls that lack no member."""
    if not inside:
        return ""
    return (
        f"no member is seen to be missing from {inside[0]}; the cause is a rank that left no "
        "trace, a device or the network"
    )
