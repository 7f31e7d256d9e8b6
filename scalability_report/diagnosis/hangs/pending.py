"""The unfinished calls, from sources that say which calls have ended."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import (
    COMPLETED,
    FLIGHT_RECORDER,
    PENDING,
    RECORDING,
    RECV,
    SEND,
    UNKNOWN,
)
from scalability_report.diagnosis.hangs.graph import Block
from scalability_report.diagnosis.hangs.positions import (
    SYNCHRONISING,
    collectives,
    is_transfer,
    stated,
)
from scalability_report.diagnosis.layout.topology import Communicator, Topology

#: A stopped group stands at one or two calls. Looking at every one would be quadratic.
_MOST_CALLS_PER_GROUP: Final = 8
#: How far the root of broadcasts may get on NCCL's buffers, where the calls' kinds are unknown.
_BUFFERED_CALLS: Final = 8


@dataclass
class Standing:
    """Where the ranks stand: the unfinished calls, and the ranks that peers have passed."""

    blocks: list[Block] = field(default_factory=list)
    #: The oldest unfinished row of each rank that has one.
    oldest: dict[int, int] = field(default_factory=dict)
    #: Ranks whose data ends before a call that they must have joined.
    outdated: set[int] = field(default_factory=set)
    #: For each rank, the first of its unfinished calls that a peer has completed, and their count.
    overtaken: dict[int, str] = field(default_factory=dict)
    overtaken_calls: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Position:
    """How far one member has come in a group's collectives, by sequence number."""

    last: int = 0
    done: int = 0
    #: The last completed call that every member had to join.
    synchronised: int = 0
    #: The row of its first unfinished call.
    head: int | None = None


#: The rows between two ranks of a group: by rank, peer and direction.
_Channels = dict[tuple[int, int, int], list[int]]


def find_standing(topology: Topology) -> Standing:
    """Return the unfinished calls of all communicators, and whom each one waits for."""
    standing, evidence = Standing(), topology.evidence
    found = []
    for group in topology.communicators:
        positions = _positions(topology, group)
        channels = _channels(topology, group)
        heads = {rank: p.head for rank, p in positions.items() if p.head is not None}
        transfers = _unfinished_transfers(topology, channels)
        for rank, row in [*heads.items(), *((key[0], row) for key, row in transfers.items())]:
            standing.oldest[rank] = min(row, standing.oldest.get(rank, row))
        found.append((group, positions, heads, channels, transfers))
    missing = [rank for rank in range(topology.world_size) if rank not in evidence.ranks]
    for group, positions, heads, channels, transfers in found:
        _compare(topology, group, positions, standing)
        if heads:
            _add_collectives(topology, group, positions, heads, missing, standing)
        _add_transfers(topology, group, channels, transfers, standing)
    return standing


def _positions(topology: Topology, group: Communicator) -> dict[int, _Position]:
    """Return the position of each member that has a stream in the group."""
    evidence, table = topology.evidence, topology.evidence.operations
    views = {rank: collectives(evidence, stream) for rank, stream in group.streams.items()}
    lasts = {
        rank: max(
            int(table.sequence[rows].max(initial=0)),
            evidence.streams[group.streams[rank]].last_enqueued or 0,
        )
        for rank, rows in views.items()
    }
    reached = min((lasts.get(r, 0) for r in group.members if r in evidence.ranks), default=0)
    positions = {}
    for rank, rows in views.items():
        sequence, state = table.sequence[rows], table.state[rows]
        completed = sequence[state == COMPLETED]
        status = evidence.streams[group.streams[rank]].last_completed or 0
        done = max(int(completed.max(initial=0)), status)
        # Where ends are not seen, a call is unfinished if some member has yet to issue it.
        unseen = (state == UNKNOWN) & (sequence > max(reached, done))
        unfinished = rows[(state == PENDING) | unseen]
        joined = (state == COMPLETED) & np.isin(table.operation[rows], SYNCHRONISING)
        synchronised = int(sequence[joined].max(initial=0))
        if len(unfinished):
            synchronised = max(synchronised, status - _BUFFERED_CALLS)
        head = int(unfinished[0]) if len(unfinished) else None
        positions[rank] = _Position(lasts[rank], done, synchronised, head)
    return positions


def _compare(
    topology: Topology, group: Communicator, positions: dict[int, _Position], standing: Standing
) -> None:
    """Add the group's outdated and overtaken ranks to `standing`.

    What one member has completed shows what the others must have done.
    """
    evidence, table = topology.evidence, topology.evidence.operations
    synchronised = max((position.synchronised for position in positions.values()), default=0)
    furthest = max((position.done for position in positions.values()), default=0)
    least_done = sorted(position.done for position in positions.values())[:2]
    for rank, position in positions.items():
        if 0 < position.last < synchronised:
            standing.outdated.add(rank)
        if position.head is None:
            continue
        rows = collectives(evidence, group.streams[rank])
        passed = rows[(table.state[rows] == PENDING) & (table.sequence[rows] > position.done)]
        passed = passed[table.sequence[passed] <= furthest]
        telling = passed[np.isin(table.operation[passed], SYNCHRONISING)]
        # Other calls can end on some members first, so those tell only if all others are done.
        alone = len(positions) == len(group.members) and len(passed) > 0
        if (
            alone
            and least_done[-1] >= table.sequence[passed[0]]
            and standing.oldest[rank] == passed[0]
        ):
            telling = passed
        if len(telling):
            standing.overtaken_calls[rank] += len(telling)
            if rank not in standing.overtaken or standing.oldest[rank] == telling[0]:
                name, number = OPERATIONS[table.operation[telling[0]]], table.sequence[telling[0]]
                standing.overtaken[rank] = str(Block(group.name, name, int(number), ()))


def _add_collectives(
    topology: Topology,
    group: Communicator,
    positions: dict[int, _Position],
    heads: dict[int, int],
    missing: list[int],
    standing: Standing,
) -> None:
    """Add a block to `standing` for each collective at which members of the group stand.

    `heads` holds each member's first unfinished row, and `missing` the ranks without data.
    """
    evidence, table = topology.evidence, topology.evidence.operations
    calls: dict[int, list[int]] = defaultdict(list)
    for rank, row in heads.items():
        calls[int(table.sequence[row])].append(rank)
    present = [rank for rank in group.members if rank in evidence.ranks]
    silent = [rank for rank in group.members if rank not in evidence.ranks]
    open_ended = not any(evidence.streams[stream].members for stream in group.streams.values())
    for sequence in sorted(calls)[:_MOST_CALLS_PER_GROUP]:
        waiters = calls[sequence]
        first_for = [rank for rank in waiters if standing.oldest[rank] == heads[rank]]
        absent, held = [], []
        for rank in present:
            position = positions.get(rank, _Position())
            if position.head is None if sequence == UNKNOWN else position.last < sequence:
                absent.append(rank)
            elif position.head is not None and position.done < max(sequence, 1):
                queued = table.sequence[position.head] < sequence
                if queued or standing.oldest[rank] != position.head:
                    held.append(rank)
        unknown = silent
        if any(position.synchronised >= sequence > 0 for position in positions.values()):
            unknown = []  # It has ended somewhere, so all had arrived.
        elif open_ended and not absent and evidence.format == FLIGHT_RECORDER:
            # gloo's dumps name no members: one that left no dump, or has yet to call, is unseen.
            unknown = missing
            if sequence == 1 and not missing and len(standing.blocks) < _MOST_CALLS_PER_GROUP:
                unknown = [r for r in evidence.ranks if r not in standing.oldest]
        kinds = Counter(OPERATIONS[table.operation[heads[rank]]] for rank in waiters)
        name = max(kinds, key=lambda kind: (kind != "unknown", kinds[kind]))
        standing.blocks.append(
            Block(group.name, name, stated(sequence), waiters, absent, held, unknown, first_for)
        )


def _channels(topology: Topology, group: Communicator) -> _Channels:
    """Return each channel's rows from its first unfinished one on, or else its last row."""
    evidence, table = topology.evidence, topology.evidence.operations
    channels: _Channels = {}
    for rank, stream in group.streams.items():
        rows = evidence.rows_of_stream(stream)
        rows = rows[is_transfer(evidence, rows)]
        keys = table.peer[rows].astype(np.int64) * 2 + (table.operation[rows] == SEND)
        for key in np.unique(keys).tolist():
            own = rows[keys == key]
            ended = np.flatnonzero(table.state[own] == COMPLETED)
            # A channel delivers in order, so whatever precedes a completed call is over.
            start = min(int(ended[-1]) + 1, len(own) - 1) if len(ended) else 0
            channels[rank, key // 2, SEND if key % 2 else RECV] = own[start:].tolist()
    return channels


def _opposite(key: tuple[int, int, int]) -> tuple[int, int, int]:
    rank, peer, operation = key
    return peer, rank, RECV if operation == SEND else SEND


def _issued(topology: Topology, channels: _Channels, key: tuple[int, int, int]) -> int:
    """Return the sequence number of the channel's last call, or 0 if it has none."""
    return int(topology.evidence.operations.sequence[channels[key][-1]]) if key in channels else 0


def _unfinished_transfers(
    topology: Topology, channels: _Channels
) -> dict[tuple[int, int, int], int]:
    """Return the first unfinished row of each channel that has one."""
    table = topology.evidence.operations
    heads = {}
    for key, rows in channels.items():
        matched = _issued(topology, channels, _opposite(key))
        for row in rows:
            unseen = table.state[row] == UNKNOWN and key[1] >= 0 and table.sequence[row] > matched
            if table.state[row] == PENDING or unseen:
                heads[key] = row
                break
    return heads


def _add_transfers(
    topology: Topology,
    group: Communicator,
    channels: _Channels,
    transfers: dict[tuple[int, int, int], int],
    standing: Standing,
) -> None:
    """Add a block to `standing` for each of the group's unfinished sends and receives."""
    evidence, table = topology.evidence, topology.evidence.operations
    for key, row in transfers.items():
        rank, peer, operation = key
        if peer == UNKNOWN and len(group.members) == 2:
            peer = sum(group.members) - rank
        other = _opposite((rank, peer, operation))
        if evidence.format == RECORDING:
            issued = _issued(topology, channels, other) >= table.sequence[row]
        else:  # The numbers are each rank's own, so only an unfinished counterpart tells.
            issued = other in transfers or (peer, UNKNOWN, other[2]) in transfers
        known = peer in evidence.ranks
        busy = other in transfers and standing.oldest[peer] != transfers[other]
        standing.blocks.append(
            Block(
                group.name,
                OPERATIONS[operation],
                stated(table.sequence[row]),
                waiters=[rank],
                absent=[peer] if known and not issued else [],
                held=[peer] if known and issued and busy else [],
                silent=[] if known or peer == UNKNOWN else [peer],
                first_for=[rank] if standing.oldest[rank] == row else [],
            )
        )
