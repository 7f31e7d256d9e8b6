"""The verdict from logs, which say only what each host has enqueued.

Logs end unevenly for harmless reasons too. In a hang, a few ranks are overdue, and the others went
on for a short way and then stopped at the same places as their like.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block, cycles
from scalability_report.diagnosis.hangs.history import left_the_pattern
from scalability_report.diagnosis.hangs.log_ends import (
    Ends,
    behind_in,
    compare_ends,
    ends_in_transfer,
    one_short,
    went_on,
)
from scalability_report.diagnosis.hangs.mismatch import explain, find_mismatches
from scalability_report.diagnosis.hangs.positions import is_transfer
from scalability_report.diagnosis.hangs.result import Hang
from scalability_report.diagnosis.hangs.schedule import due_times_ns, usual_pause_ns
from scalability_report.diagnosis.hangs.standstill import find_standstill
from scalability_report.diagnosis.hangs.transfers import are_settled
from scalability_report.diagnosis.hangs.verdict import (
    Suspicion,
    are_few,
    conclude,
    never_arrived,
    no_data,
)
from scalability_report.diagnosis.layout.topology import DP, PP, TP, Topology

#: How much longer than usual a silence must be, where no missing calls confirm it.
_MARGIN: Final = 1.2
#: Only this many of the suspected ranks are examined one by one.
_MOST_ROOTS: Final = 8
#: The share of a running job's copies that may look stuck. A file is short more often than it is
#: missing.
_CHANCE_IF_SHORT, _CHANCE_IF_MISSING = 0.005, 0.05


def judge_enqueued(topology: Topology) -> Hang | None:
    """Return the hang that the ends of the logs show, or None if they show none."""
    evidence = topology.evidence
    ends = compare_ends(topology)
    explained = [
        explain(evidence, mismatch)
        for mismatch in find_mismatches(topology)
        if not any(
            went_on(evidence, *call, strict=mismatch.group.inferred)
            for call in mismatch.rows.items()
        )
    ]
    if explained:
        blocks = [block for _, own in explained for block in own]
        return conclude(evidence, [finding for finding, _ in explained], blocks + ends.blocks)
    if ends.scattered or any(went_on(evidence, *ahead) for ahead in ends.first_ahead.items()):
        return None
    return _left_behind(topology, ends) or _stuck_together(topology, ends)


def _unseen(topology: Topology) -> list[int]:
    """Return the ranks whose last calls are not known: their file is missing or cut short."""
    cut = [rank for rank, state in topology.evidence.ranks.items() if state.cut_short]
    return [*topology.missing_ranks, *cut]


def _stuck_together(topology: Topology, ends: Ends) -> Hang | None:
    """Return the hang if nearly all logs end in one call of all ranks, within a step."""
    missing, unseen = topology.missing_ranks, _unseen(topology)
    if not (missing or +ends.lacking) or not are_few(len(unseen), topology.world_size):
        return None
    block = find_standstill(topology, ends, _CHANCE_IF_MISSING if missing else _CHANCE_IF_SHORT)
    if block is None:
        return None
    if missing:
        finding = no_data(topology, unseen, block, certain=len(unseen) == 1)
    else:
        ranks = [*block.absent, *unseen]
        finding = never_arrived(ranks, block, certain=len(ranks) == 1)
    return conclude(topology.evidence, [finding], [block])


def _left_behind(topology: Topology, ends: Ends) -> Hang | None:
    """Return the hang if some ranks stopped early, or in a cycle, and the rest wait for them."""
    evidence, unseen = topology.evidence, set(_unseen(topology))
    free = [rank for rank in evidence.ranks if rank not in ends.first_ahead and rank not in unseen]
    # A replica that stopped within a step may lack only one of the calls that span the replicas.
    for rank in behind_in(topology, DP) - ends.doubtful:
        if ends.lacking[rank] == 1:
            ends.lacking[rank] = 2
    in_transfer = {rank for rank in free if ends_in_transfer(evidence, rank)}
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
    if _some_were_under_way(topology, ends, set(free) - blamed - in_transfer, in_transfer, blamed):
        return None
    if unseen and topology.layout is None and any(group.inferred for group in ends.groups):
        # It is not known who shares a group with the ranks that are not seen.
        findings = [replace(f, certain=f.certain and len(ends.blocks) <= 1) for f in findings]
    elif (layout := topology.layout) and (missing := set(topology.missing_ranks) - blamed):
        # A rank without a file may be what holds up the rest of its replica.
        replicas = {layout.replica(rank) for rank in blamed}
        near = {rank for rank in missing if layout.replica(rank) in replicas}
        if (
            near
            and layout.pp > 1
            and ends.blocks
            and all(ends.lacking_in_tp[r] < 2 for r in blamed)
        ):
            findings = [replace(finding, certain=False) for finding in findings]
            findings.append(no_data(topology, near, ends.blocks[0], certain=False))
    return conclude(evidence, findings, ends.blocks + _transfers(topology, in_transfer, blamed))


def _some_were_under_way(
    topology: Topology, ends: Ends, computing: set[int], in_transfer: set[int], blamed: set[int]
) -> bool:
    """Return whether some ranks were still at work when their logs ended.

    Their logs end where nothing that the blamed ranks did or left undone could have stopped them.
    """
    evidence, layout = topology.evidence, topology.layout
    if layout is None:
        return False
    causes = [*blamed, *_unseen(topology)]
    near = {peer for rank in causes for peer in layout.group(TP, rank)}
    # A rank can hold up its own pipeline before it holds up those of its tensor-parallel peers.
    downstream = {peer for rank in causes for peer in layout.group(PP, rank)}
    if behind_in(topology, TP) - near - downstream - ends.doubtful:
        return True
    inner = {s for group in ends.groups if group.role == TP for s in group.streams.values()}
    working = [
        rank
        for rank in computing - near - one_short(topology)
        if evidence.operations.stream[evidence.rows_of_rank(rank).stop - 1] in inner
    ]
    # Where transfers hold hosts, a stage goes on until it reaches one.
    return 0 < len(working) < len(in_transfer)


def _roots(
    topology: Topology, ends: Ends, free: Sequence[int], in_transfer: set[int]
) -> list[Suspicion] | None:
    """Return the suspects among the `free` ranks, which no collective holds.

    Returns an empty list if none is a candidate, and None if the logs do not look like a hang.
    """
    evidence = topology.evidence
    piped = bool(is_transfer(evidence, slice(None)).any())
    short = one_short(topology)
    candidates = [rank for rank in free if piped or ends.lacking[rank] > 1]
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
        # Without a layout, ranks that stopped together may share a group that was not recovered.
        apart = topology.layout is not None or not any(group.inferred for group in ends.groups)
        few = are_few(len(roots), topology.world_size)
        certain = len(roots) == 1 or (few and apart and short.isdisjoint(roots))
    silent = None if astray else _silent_partner(topology, ends, roots, in_transfer)
    several = max(ends.lacking.values(), default=0) > 1
    if not (certain or several or silent):
        return None
    # The stages of a finished job end one after another, so the first to end seems overdue.
    if piped and not any(ends.lacking.values()) and are_settled(evidence):
        return None
    if not any(
        _is_overdue(topology, r, ends.lacking[r] > 1 or bool(silent)) for r in roots[:_MOST_ROOTS]
    ):
        return None
    # In a running pipeline one rank may be a call behind, and its file a line short as well.
    timed = evidence.operations.time_ns[-1] != UNKNOWN
    barely = piped and timed and not silent and all(ends.lacking[r] == 2 for r in roots)
    if barely and not any(_is_overdue(topology, r, False) for r in roots[:_MOST_ROOTS]):
        return None
    if not _other_replicas_wait(topology, ends, roots):
        return None
    if silent is None:
        return _describe(topology, ends, roots, certain=certain)
    computing = all(ends.lacking_in_tp[rank] and rank not in in_transfer for rank in roots)
    if computing or not silent.certain:
        return [*_describe(topology, ends, roots, certain=False), replace(silent, certain=False)]
    return [silent]


def _other_replicas_wait(topology: Topology, ends: Ends, roots: Sequence[int]) -> bool:
    """Return whether most data-parallel replicas are held up, as they are in a hang.

    Nothing holds another copy of the model until it reaches a call that spans the copies.
    """
    layout = topology.layout
    if layout is None or layout.dp == 1:
        return True
    held = {layout.replica(rank) for rank in (*roots, *_unseen(topology))}
    for block in ends.blocks:
        if len({layout.replica(rank) for rank in (*block.waiters, *block.absent)}) > 1:
            held |= {layout.replica(rank) for rank in block.waiters}
    # A short file or a gap can hide a wait.
    return 3 * len(held) > 2 * layout.dp


def _due_first(
    topology: Topology, ends: Ends, candidates: Sequence[int], short: set[int]
) -> tuple[list[int], bool]:
    """Return the candidates whose next call was due first, and whether that singles one out."""
    if len(candidates) == 1:
        return list(candidates), True
    common = [g for g in ends.groups if all(rank in g.streams for rank in candidates)]
    for group in sorted(common, key=lambda group: -len(group.members)):
        due = due_times_ns(topology, group, candidates)
        times_ns = np.array([due[rank][:, 1 if rank in short else 0] for rank in candidates])
        if not times_ns.size or np.isnan(times_ns).all(axis=1).any():
            continue
        lateness_ns = np.nanmedian(times_ns - np.nanmin(times_ns, axis=0), axis=1)
        first = int(lateness_ns.argmin())
        # A rival is any that has come earlier in some step: no rank that it held up could have.
        rivals = (times_ns <= times_ns[first]).any(axis=1)
        rivals |= np.isnan(times_ns - times_ns[first]).all(axis=1)  # Gaps leave no comparison.
        if ends_in_transfer(topology.evidence, candidates[first]):
            # Its file may be a line short, with no peer to show it.
            then_ns = due[candidates[first]][:, 1]
            computing = [not ends_in_transfer(topology.evidence, rank) for rank in candidates]
            rivals |= np.array(computing) & (times_ns <= then_ns).any(axis=1)
        roots = [rank for rank, rival in zip(candidates, rivals, strict=True) if rival]
        return roots, len(roots) == 1
    # Stages that a rank holds up stop with their peers, unless it has fallen behind its own.
    if len(split := behind_in(topology, TP).intersection(candidates)) == 1:
        return list(split), True
    # Of the ranks that a tensor-parallel peer waits for, a transfer may hold all but one.
    awaited = [rank for rank in candidates if ends.lacking_in_tp[rank]]
    unheld = [rank for rank in awaited if not ends_in_transfer(topology.evidence, rank)]
    layout = topology.layout
    if layout and len(unheld) == 1 and all(r in layout.group(PP, unheld[0]) for r in awaited):
        return unheld, True
    behind = [rank for rank in candidates if ends.lacking[rank] > 1]
    outside = [rank for rank in behind if not ends_in_transfer(topology.evidence, rank)]
    whole = [rank for rank in outside if rank not in short] or outside
    return (whole, True) if len(whole) == 1 else (behind or list(candidates), False)


def _is_overdue(topology: Topology, rank: int, lacks_several: bool) -> bool:
    """Return whether the rank has been silent for longer than it usually is at this place.

    If all logs were cut at one moment, no rank would have been silent for longer than usual.
    """
    evidence, times_ns = topology.evidence, topology.evidence.operations.time_ns
    lasts_ns = {}
    for other in evidence.ranks:
        own = evidence.rows_of_rank(other)
        if own.stop > own.start and times_ns[own.stop - 1] != UNKNOWN:
            lasts_ns[other] = int(times_ns[own.stop - 1]) - topology.clock_offset_ns.get(other, 0)
    usual_ns = usual_pause_ns(evidence, rank, 1 if lacks_several else 2)
    if rank not in lasts_ns or usual_ns is None:
        return lacks_several
    return max(lasts_ns.values()) - lasts_ns[rank] > usual_ns * (1 if lacks_several else _MARGIN)


def _silent_partner(
    topology: Topology, ends: Ends, roots: Sequence[int], in_transfer: set[int]
) -> Suspicion | None:
    """Suspect the ranks without a whole log that the `roots` may be waiting for, if any."""
    evidence, table, layout = topology.evidence, topology.evidence.operations, topology.layout
    missing = _unseen(topology)
    groups = {s: group for group in topology.communicators for s in group.streams.values()}
    for rank in roots[:_MOST_ROOTS] if missing else ():
        own = evidence.rows_of_rank(rank)
        if own.start == own.stop:
            continue
        stream = int(table.stream[own.stop - 1])
        group = groups.get(stream)
        name = group.name if group else evidence.streams[stream].label
        # A call that its peers got past does not hold it, if they truly are its peers.
        outrun = any(b.communicator == name and rank in b.absent for b in ends.blocks)
        members = set(group.members if group and (group.inferred or not outrun) else ())
        # NCCL states a group's size, but names only the members that left a log.
        if group and not outrun and (evidence.streams[stream].size or 0) > len(group.members):
            members.update(missing)
        partners: set[int] = set()
        if layout:
            # A transfer is held by a stage that is held by any of its tensor-parallel ranks.
            for stage in layout.group(PP, rank) if rank in in_transfer else [rank]:
                partners.update(layout.group(TP, stage))
        if silent := (partners | members).intersection(missing):
            call = OPERATIONS[table.operation[own.stop - 1]], int(table.sequence[own.stop - 1])
            certain = silent.isdisjoint(evidence.ranks) and (silent <= partners or not outrun)
            return no_data(topology, silent, Block(name, *call, [rank]), certain=certain)
    return None


def _describe(
    topology: Topology, ends: Ends, roots: Sequence[int], *, certain: bool
) -> list[Suspicion]:
    """Return suspicions of the `roots`, each with the call that it missed if one is known."""
    left, findings = set(roots), []
    for block in sorted(ends.blocks, key=lambda block: (len(block.absent), len(block.waiters))):
        if ranks := left.intersection(block.absent):
            findings.append(never_arrived(ranks, block, certain=certain))
            left -= ranks
    if left:
        predicate = "stopped before a call that was due, while the rest of the pipeline went on"
        findings.append(Suspicion(left, "never_arrived", predicate, certain))
    return findings


def _deadlock(evidence: Evidence, ends: Ends, ring: list[int]) -> Suspicion:
    """Return who is to blame for a cycle of waits, or the whole ring if no rank stands out."""
    strayed = left_the_pattern(evidence, {rank: ends.first_ahead[rank] for rank in ring})
    if strayed and are_few(len(strayed), len(evidence.ranks)):
        return Suspicion(
            strayed, "deadlock", "left the usual order of calls, closing a cycle of waits"
        )
    return Suspicion(ring, "deadlock", "wait for each other in different calls", certain=False)


def _transfers(topology: Topology, ranks: set[int], blamed: set[int]) -> list[Block]:
    """Return a block for the send or receive that each rank ends in, unless it is blamed.

    Where a log names no peer, a stage waits for its neighbour on the side of the cause.
    """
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
