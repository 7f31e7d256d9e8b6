"""The verdict from logs, which say only what each host has enqueued.

Logs end unevenly for harmless reasons too. In a hang, a few ranks are overdue, and the others went
on for a short way and then stopped at the same places as their like.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

import numpy as np

from scalability_profiling.schema import OPERATIONS
from scalability_report.diagnosis.evidence import MEGATRACE, UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block, cycles
from scalability_report.diagnosis.hangs.history import left_the_pattern
from scalability_report.diagnosis.hangs.mismatch import explain, find_mismatches, has_transfers
from scalability_report.diagnosis.hangs.positions import MOST_AHEAD, collectives, is_transfer
from scalability_report.diagnosis.hangs.result import Hang
from scalability_report.diagnosis.hangs.schedule import due_times_ns, usual_pause_ns
from scalability_report.diagnosis.hangs.verdict import (
    Finding,
    are_few,
    conclude,
    never_arrived,
    no_data,
)
from scalability_report.diagnosis.topology import TP, Communicator, Topology

# A host can be this far ahead whatever the length of a step.
_ALWAYS_POSSIBLE: Final = 64
_OVERDUE: Final = 1.2


@dataclass
class _Ends:
    """Where the logs end, compared within each communicator."""

    blocks: list[Block] = field(default_factory=list)
    #: The groups whose calls could be compared.
    groups: list[Communicator] = field(default_factory=list)
    #: The calls that a rank lacks and some peer has, in all and in its tensor-parallel group.
    lacking: Counter[int] = field(default_factory=Counter)
    lacking_in_tp: Counter[int] = field(default_factory=Counter)
    #: A rank's first row that some peer lacks, and how many such calls it has made.
    first_ahead: dict[int, int] = field(default_factory=dict)
    #: Members of one group stopped at more places than a hang leaves.
    scattered: bool = False


def judge_enqueued(topology: Topology) -> Hang | None:
    evidence = topology.evidence
    ends = _compare_ends(topology)
    explained = [
        explain(evidence, mismatch)
        for mismatch in find_mismatches(topology)
        if not any(_went_on(evidence, rank, row) for rank, row in mismatch.rows.items())
    ]
    if explained:
        blocks = [block for _, own in explained for block in own]
        return conclude(evidence, [finding for finding, _ in explained], blocks + ends.blocks)
    if ends.scattered or any(_went_on(evidence, *ahead) for ahead in ends.first_ahead.items()):
        return None
    free = [rank for rank in evidence.ranks if rank not in ends.first_ahead]
    in_transfer = {rank for rank in free if _ends_in_transfer(evidence, rank)}
    behind = max(ends.lacking.values(), default=0) > 1
    if not behind and not in_transfer:
        return None
    findings = _roots(topology, ends, free, in_transfer) if free else []
    if findings is None:
        return None
    findings = findings or [_deadlock(evidence, ends, ring) for ring in cycles(ends.blocks)]
    if not findings:
        return None
    blamed = {rank for finding in findings for rank in finding.ranks}
    return conclude(evidence, findings, ends.blocks + _transfers(topology, in_transfer, blamed))


def _compare_ends(topology: Topology) -> _Ends:
    evidence, table = topology.evidence, topology.evidence.operations
    ends, heads = _Ends(), []
    for group in topology.communicators:
        if len(group.members) < 2 or (
            evidence.format == MEGATRACE and has_transfers(evidence, group)
        ):
            continue
        views = {rank: collectives(evidence, stream) for rank, stream in group.streams.items()}
        lasts = {rank: int(table.sequence[rows[-1]]) for rank, rows in views.items() if len(rows)}
        if not lasts:
            continue
        ends.groups.append(group)
        before_first = min(int(table.sequence[views[rank][0]]) for rank in lasts) - 1
        lasts = {r: lasts.get(r, before_first) for r in group.members if r in evidence.ranks}
        low, high = min(lasts.values()), max(lasts.values())
        if low == high:
            continue
        ends.scattered |= _places(lasts.values()) > 2 + (len(lasts) > 8)
        ahead = {}
        for rank, last in lasts.items():
            ends.lacking[rank] += high - last
            ends.lacking_in_tp[rank] += (high - last) * (group.role == TP)
            if last > low:
                ahead[rank] = row = int(views[rank][(table.sequence[views[rank]] > low).argmax()])
                ends.first_ahead[rank] = min(row, ends.first_ahead.get(rank, row))
        absent = [rank for rank in lasts if rank not in ahead]
        silent = [rank for rank in group.members if rank not in evidence.ranks]
        name = OPERATIONS[table.operation[next(iter(ahead.values()))]]
        ends.blocks.append(Block(group.name, name, low + 1, list(ahead), absent, silent=silent))
        heads.append(ahead)
    ends.blocks = [
        replace(block, first_for=[r for r, row in ahead.items() if ends.first_ahead[r] == row])
        for block, ahead in zip(ends.blocks, heads, strict=True)
    ]
    return ends


def _places(numbers: Collection[int]) -> int:
    """How many differ, if a file that is one line short is not counted apart."""
    count, covered = 0, None
    for number in sorted(set(numbers), reverse=True):
        if covered is None or number < covered:
            count, covered = count + 1, number - 1
    return count


def _went_on(evidence: Evidence, rank: int, row: int) -> bool:
    """It got further beyond that call than a host can with its device held there."""
    own = evidence.rows_of_rank(rank)
    beyond = evidence.operations.stream[row + 1 : own.stop]
    if len(beyond) > MOST_AHEAD:
        return True
    if len(beyond) <= _ALWAYS_POSSIBLE:
        return False
    # Whole steps have gone by once every communicator in use has come round several times.
    in_use = np.unique(evidence.operations.stream[(own.start + own.stop) // 2 : own.stop])
    streams, counts = np.unique(beyond, return_counts=True)
    return len(in_use) > 2 and 3 * int((counts >= 3).sum()) > 2 * len(in_use) > len(streams)


def _ends_in_transfer(evidence: Evidence, rank: int) -> bool:
    own = evidence.rows_of_rank(rank)
    return own.stop > own.start and bool(is_transfer(evidence, slice(own.stop - 1, own.stop))[0])


def _roots(
    topology: Topology, ends: _Ends, free: Sequence[int], in_transfer: set[int]
) -> list[Finding] | None:
    """Among the ranks that no collective holds. None if they do not look like a hang."""
    evidence = topology.evidence
    piped = bool(is_transfer(evidence, slice(None)).any())
    short = _one_short(topology, ends)
    candidates = [rank for rank in free if ends.lacking[rank] > (not piped) or piped]
    # A pipeline holds all of a stage's tensor-parallel peers, so it does not explain these.
    astray = [r for r in candidates if ends.lacking_in_tp[r] > 1 and r not in in_transfer]
    if not are_few(len(astray), topology.world_size):
        return None
    if not candidates:
        return []
    if astray and (len(astray) == 1 or not piped):
        roots, certain = astray, True
    elif piped:
        roots, certain = _due_first(topology, ends, astray or candidates, short)
    else:
        most = max(ends.lacking[rank] for rank in candidates)
        roots = [r for r in candidates if r not in short or ends.lacking[r] == most]
        certain = are_few(len(roots), topology.world_size) and (
            len(roots) == 1 or short.isdisjoint(roots)
        )
    if not any(_is_overdue(topology, rank, ends.lacking[rank] > 1) for rank in roots[:8]):
        return None
    if not certain and max(ends.lacking.values(), default=0) < 2:
        return None
    silent = [] if astray else _silent_partners(topology, roots)
    if silent and not all(ends.lacking_in_tp[rank] for rank in roots):
        return silent
    return _describe(topology, ends, roots, certain=certain and not silent) + [
        replace(finding, certain=False) for finding in silent
    ]


def _one_short(topology: Topology, ends: _Ends) -> set[int]:
    """Ranks whose log would equal that of a rank of the same stage, but for its last call."""
    evidence, table = topology.evidence, topology.evidence.operations
    counts: dict[int, dict[int, int]] = {rank: {} for rank in evidence.ranks}
    for index, stream in enumerate(evidence.streams):
        if len(rows := evidence.rows_of_stream(index)):
            counts[stream.rank][index] = int(table.sequence[rows[-1]])
    totals = {rank: sum(own.values()) for rank, own in counts.items()}
    stage = topology.layout.stage if topology.layout else lambda _: 0
    seen = {(stage(rank), total) for rank, total in totals.items()}
    return {rank for rank, total in totals.items() if (stage(rank), total + 1) in seen}


def _due_first(
    topology: Topology, ends: _Ends, candidates: Sequence[int], short: set[int]
) -> tuple[list[int], bool]:
    """The candidates whose next call was due first, and whether that singles one out."""
    if len(candidates) == 1:
        return list(candidates), True
    common = [g for g in ends.groups if all(rank in g.streams for rank in candidates)]
    for group in sorted(common, key=lambda group: -len(group.members)):
        due = due_times_ns(topology, group, candidates)
        times_ns = np.array([due[rank][:, int(rank in short)] for rank in candidates])
        if not times_ns.size or np.isnan(times_ns).all(axis=1).any():
            continue
        lateness_ns = np.nanmedian(times_ns - np.nanmin(times_ns, axis=0), axis=1)
        first = int(lateness_ns.argmin())
        # A rival is any that has come earlier in some step: no rank that it held up could have.
        rivals = (times_ns <= times_ns[first]).any(axis=1)
        roots = [rank for rank, rival in zip(candidates, rivals, strict=True) if rival]
        return roots, len(roots) == 1
    behind = [rank for rank in candidates if ends.lacking[rank] > 1]
    outside = [rank for rank in behind if not _ends_in_transfer(topology.evidence, rank)]
    whole = [rank for rank in outside if rank not in short] or outside
    return (whole, True) if len(whole) == 1 else (behind or list(candidates), False)


def _is_overdue(topology: Topology, rank: int, lacks_several: bool) -> bool:
    """If all logs were cut at one moment, no rank would have been silent for longer than usual."""
    evidence, times_ns = topology.evidence, topology.evidence.operations.time_ns
    lasts_ns = {}
    for other in evidence.ranks:
        own = evidence.rows_of_rank(other)
        if own.stop > own.start and times_ns[own.stop - 1] != UNKNOWN:
            lasts_ns[other] = int(times_ns[own.stop - 1]) - topology.clock_offset_ns.get(other, 0)
    usual_ns = usual_pause_ns(evidence, rank, 1 if lacks_several else 2)
    if rank not in lasts_ns or usual_ns is None:
        return lacks_several
    return max(lasts_ns.values()) - lasts_ns[rank] > _OVERDUE * usual_ns


def _silent_partners(topology: Topology, roots: Sequence[int]) -> list[Finding]:
    """Ranks without a log, which these may be waiting for."""
    evidence, table = topology.evidence, topology.evidence.operations
    rows = {rank: evidence.rows_of_rank(rank) for rank in roots}
    last = {
        int(table.stream[own.stop - 1]): own.stop - 1
        for own in rows.values()
        if own.stop > own.start
    }
    for group in sorted(topology.communicators, key=lambda group: len(group.members)):
        silent = [rank for rank in group.members if rank not in evidence.ranks]
        waiters = [rank for rank in group.streams if rank in rows]
        ending = [last[stream] for stream in group.streams.values() if stream in last]
        if silent and waiters and (ending or len(group.members) < topology.world_size):
            row = ending[0] if ending else evidence.rows_of_stream(group.streams[waiters[0]])[-1:]
            name = OPERATIONS[int(table.operation[row].max(initial=-1))]
            return [no_data(topology, silent, Block(group.name, name, None, waiters), certain=True)]
    return []


def _describe(
    topology: Topology, ends: _Ends, roots: Sequence[int], *, certain: bool
) -> list[Finding]:
    left, findings = set(roots), []
    for block in sorted(ends.blocks, key=lambda block: (len(block.absent), len(block.waiters))):
        if ranks := left.intersection(block.absent):
            findings.append(never_arrived(ranks, block, certain=certain))
            left -= ranks
    if left:
        predicate = "stopped before a call that was due, while the rest of the pipeline went on"
        findings.append(Finding(left, "never_arrived", predicate, certain))
    return findings


def _deadlock(evidence: Evidence, ends: _Ends, ring: list[int]) -> Finding:
    strayed = left_the_pattern(evidence, {rank: ends.first_ahead[rank] for rank in ring})
    if strayed and are_few(len(strayed), len(evidence.ranks)):
        return Finding(
            strayed, "deadlock", "left the usual order of calls, closing a cycle of waits"
        )
    return Finding(ring, "deadlock", "wait for each other in different calls", certain=False)


def _transfers(topology: Topology, ranks: set[int], blamed: set[int]) -> list[Block]:
    """Where a log names no peer, a stage waits for its neighbour on the side of the cause."""
    evidence, table, layout = topology.evidence, topology.evidence.operations, topology.layout
    names = {s: group.name for group in topology.communicators for s in group.streams.values()}
    blocks = []
    for rank in sorted(ranks - blamed):
        row = evidence.rows_of_rank(rank).stop - 1
        stream, peer = int(table.stream[row]), int(table.peer[row])
        if peer == UNKNOWN and layout and len(blamed) == 1:
            towards = int(np.sign(layout.stage(min(blamed)) - layout.stage(rank)))
            peer = rank + towards * layout.tp * layout.dp if towards else UNKNOWN
        name = names.get(stream, evidence.streams[stream].label)
        absent = [] if peer == UNKNOWN else [peer]
        call = OPERATIONS[table.operation[row]], int(table.sequence[row])
        blocks.append(Block(name, *call, [rank], absent, first_for=[rank]))
    return blocks
