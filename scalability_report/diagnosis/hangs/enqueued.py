"""The verdict from logs, which say only what each host has enqueued.

A rank is named only if its peers issued several calls that it lacks, and nothing else can have
held it. Where a send, a receive or a rank without a log may have, the candidates are suspects.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Final

from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block, cycles
from scalability_report.diagnosis.hangs.history import left_the_pattern, longest_pause_ns
from scalability_report.diagnosis.hangs.log_ends import Ends, compare_ends, time_ns, went_on
from scalability_report.diagnosis.hangs.mismatch import explain, find_mismatches
from scalability_report.diagnosis.hangs.positions import ALWAYS_POSSIBLE, is_transfer
from scalability_report.diagnosis.hangs.result import Hang
from scalability_report.diagnosis.hangs.verdict import (
    Suspicion,
    are_few,
    conclude,
    never_arrived,
    no_data,
)
from scalability_report.diagnosis.layout.topology import Topology

#: A healthy rank's file can end a line short, so a rank is behind only if it lacks this many calls.
_LEAST_LACKING: Final = 2
#: Only this many of the ranks that are behind have their history searched.
_MOST_ASKED: Final = 8


def judge_enqueued(topology: Topology) -> Hang | None:
    """Return the hang that the ends of the logs show, or None if they show none."""
    evidence = topology.evidence
    ends = compare_ends(topology)
    explained = [
        explain(evidence, mismatch)
        for mismatch in find_mismatches(topology)
        if not any(went_on(evidence, *call) for call in mismatch.rows.items())
    ]
    if explained:
        blocks = [block for _, own in explained for block in own]
        return conclude(evidence, [finding for finding, _ in explained], blocks + ends.blocks)
    behind = [rank for rank, calls in ends.lacking.most_common() if calls >= _LEAST_LACKING]
    if not behind or ends.scattered:
        return None
    if any(went_on(evidence, *ahead) for ahead in ends.first_ahead.items()):
        return None
    roots = [rank for rank in behind if rank not in ends.first_ahead]
    if not roots and (rings := cycles(ends.blocks)):
        return conclude(evidence, [_deadlock(evidence, ends, ring) for ring in rings], ends.blocks)
    roots = roots or behind
    overdue = any(_is_overdue(topology, rank) for rank in roots[:_MOST_ASKED])
    if not overdue or not _has_spread(topology, ends, roots):
        return None
    findings = _suspicions(topology, ends, roots)
    return conclude(evidence, findings, ends.blocks + _last_transfers(topology, ends, findings))


def _is_overdue(topology: Topology, rank: int) -> bool:
    """Return whether the rank has been silent for longer than it lately was at this place.

    In a copy of a running job's logs no rank has. Without times, the missing calls must suffice.
    """
    evidence = topology.evidence
    pause_ns = longest_pause_ns(evidence, rank)
    if pause_ns is None:
        return True
    timed = (other for other in evidence.ranks if _last_row(evidence, other) is not None)
    return max(time_ns(topology, other) for other in timed) - time_ns(topology, rank) > pause_ns


def _has_spread(topology: Topology, ends: Ends, roots: Collection[int]) -> bool:
    """Return whether most other copies of the model wait for the `roots`, as in a hang.

    Nothing holds another copy until it reaches a call that spans the copies.
    """
    layout = topology.layout
    if layout is None or layout.dp == 1:
        return True
    stopped = {layout.replica(rank) for rank in (*roots, *_unseen(topology))}
    waiting = {
        layout.replica(rank)
        for block in ends.blocks
        if any(layout.replica(rank) in stopped for rank in block.targets)
        for rank in block.waiters
    }
    others = layout.dp - len(stopped)
    # A short file or a gap can hide a wait.
    return 2 * len(waiting - stopped) > others


def _unseen(topology: Topology) -> list[int]:
    """Return the ranks whose last calls are not known: their file is missing or cut short."""
    cut = [rank for rank, state in topology.evidence.ranks.items() if state.cut_short]
    return [*topology.missing_ranks, *cut]


def _suspicions(topology: Topology, ends: Ends, roots: Collection[int]) -> list[Suspicion]:
    """Return the suspicions of the `roots`, which are behind, and of what may be holding them."""
    evidence, unseen = topology.evidence, _unseen(topology)
    free = set(evidence.ranks).difference(ends.first_ahead, unseen)
    if is_transfer(evidence, slice(None)).any():
        # A transfer holds all of a stage's tensor-parallel ranks, so it does not explain these.
        alone = [
            rank
            for rank in free
            if ends.lacking_in_tp[rank] >= _LEAST_LACKING and not _ends_in_transfer(evidence, rank)
        ]
        certain = len(alone) == 1
        # Logs do not say which transfers have ended, so any stage may hold up the others.
        ranks = set(alone) if certain else free.union(roots)
    else:
        ranks = set(roots)
        certain = ranks <= free and are_few(len(ranks), topology.world_size)
    # Without a layout, a group that was not recovered may hold any rank that seems free.
    if topology.layout is None and any(group.inferred for group in topology.communicators):
        certain = certain and len(ranks) == 1 and free == ranks
        ranks = ranks | free
    # A logger that is known to lose calls may have lost the last ones. That is the likelier cause
    # if several logs end early, or if their peers got unusually far.
    far = any(went_on(evidence, *call, ALWAYS_POSSIBLE) for call in ends.first_ahead.items())
    may_be_lost = ends.lossy and (far or len(ranks) > 1)
    findings = _describe(ends, ranks, certain=certain and not unseen and not may_be_lost)
    if unseen:
        findings.append(no_data(topology, unseen, ends.blocks[0], certain=False))
    return findings


def _describe(ends: Ends, ranks: Collection[int], *, certain: bool) -> list[Suspicion]:
    """Return suspicions of the ranks, each with the call that it missed if one is known."""
    left, findings = set(ranks), []
    for block in sorted(ends.blocks, key=lambda block: (len(block.absent), len(block.waiters))):
        if absent := left.intersection(block.absent):
            findings.append(never_arrived(absent, block, certain=certain))
            left -= absent
    if left:
        predicate = "waited in no collective, and may have held up the others"
        findings.append(Suspicion(left, "never_arrived", predicate, certain=False))
    return findings


def _deadlock(evidence: Evidence, ends: Ends, ring: list[int]) -> Suspicion:
    """Return who is to blame for a cycle of waits, or the whole ring if no rank stands out."""
    strayed = left_the_pattern(evidence, {rank: ends.first_ahead[rank] for rank in ring})
    if strayed and are_few(len(strayed), len(evidence.ranks)):
        return Suspicion(
            strayed, "deadlock", "left the usual order of calls, closing a cycle of waits"
        )
    return Suspicion(ring, "deadlock", "wait for each other in different calls", certain=False)


def _last_transfers(topology: Topology, ends: Ends, findings: Collection[Suspicion]) -> list[Block]:
    """Return a block for each rank whose log ends in a send or a receive that may hold it."""
    evidence, table = topology.evidence, topology.evidence.operations
    names = {s: group.name for group in topology.communicators for s in group.streams.values()}
    placed = set(ends.first_ahead).union(*(f.ranks for f in findings if f.certain))
    blocks = []
    for rank in evidence.ranks:
        if rank not in placed and _ends_in_transfer(evidence, rank):
            row = evidence.rows_of_rank(rank).stop - 1
            stream, peer = int(table.stream[row]), int(table.peer[row])
            name = names.get(stream, evidence.streams[stream].label)
            call = OPERATIONS[table.operation[row]], int(table.sequence[row])
            absent = [] if peer == UNKNOWN else [peer]
            blocks.append(Block(name, *call, [rank], absent, first_for=[rank]))
    return blocks


def _last_row(evidence: Evidence, rank: int) -> int | None:
    own = evidence.rows_of_rank(rank)
    return own.stop - 1 if own.stop > own.start else None


def _ends_in_transfer(evidence: Evidence, rank: int) -> bool:
    row = _last_row(evidence, rank)
    return row is not None and bool(is_transfer(evidence, slice(row, row + 1))[0])
