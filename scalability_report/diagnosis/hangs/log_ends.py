"""Where the logs end, compared within each communicator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.schema import OPERATIONS
from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import MEGATRACE, UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block
from scalability_report.diagnosis.hangs.mismatch import has_transfers
from scalability_report.diagnosis.hangs.positions import (
    ALWAYS_POSSIBLE,
    MOST_AHEAD,
    WELL_MATCHED,
    collectives,
    is_transfer,
)
from scalability_report.diagnosis.hangs.transfers import unanswered
from scalability_report.diagnosis.layout.inference import LARGE_SIZE
from scalability_report.diagnosis.layout.topology import DP, GLOBAL, PP, TP, Communicator, Topology

#: A host is seldom ahead of its device for this long.
_LONGEST_AHEAD_NS: Final = 10_000_000_000
#: A hang may leave the members of a larger group at three places, and of others at only two.
_SMALL_GROUP: Final = 8
#: The transfers of one exchange: a send and a receive with each neighbouring stage.
_ONE_EXCHANGE: Final = 4
#: A group meets rarely if it has under one in this many of a rank's calls.
_RARE_ONE_IN: Final = 4
#: Short files explain that one in this many members of a group lacks its last call.
_SHORT_ONE_IN: Final = 4
#: A communicator has come round several times once it has had this many calls.
_SEVERAL_CALLS: Final = 3


@dataclass
class Ends:
    """What the last calls in the logs show about who is ahead and who is behind."""

    blocks: list[Block] = field(default_factory=list)
    #: The groups whose calls could be compared.
    groups: list[Communicator] = field(default_factory=list)
    #: The calls that a rank lacks and some peer has, in all and in its tensor-parallel group.
    lacking: Counter[int] = field(default_factory=Counter)
    lacking_in_tp: Counter[int] = field(default_factory=Counter)
    #: A rank's first row that some peer lacks.
    first_ahead: dict[int, int] = field(default_factory=dict)
    #: Members of one group stopped at more places than a hang leaves.
    scattered: bool = False
    #: Ranks whose last calls on some communicator may be lost, so that they seem to be behind.
    doubtful: set[int] = field(default_factory=set)


def compare_ends(topology: Topology) -> Ends:
    """Compare the members' last calls in each communicator, and return who lacks which."""
    evidence, table = topology.evidence, topology.evidence.operations
    ends, heads = Ends(), []
    gaps = _last_gaps(evidence)
    at_flags, flags_lacked = set[int](), Counter[int]()
    for group in topology.communicators:
        mixed = evidence.format == MEGATRACE and has_transfers(evidence, group)
        views = {rank: collectives(evidence, stream) for rank, stream in group.streams.items()}
        views = {rank: rows for rank, rows in views.items() if len(rows)}
        if mixed or not views or len(group.members) < 2:
            continue
        ends.groups.append(group)
        lasts = {rank: int(table.sequence[rows[-1]]) for rank, rows in views.items()}
        high = max(lasts.values())
        unused = min(int(table.sequence[rows[0]]) for rows in views.values()) - 1
        for rank in group.members:
            behind = rank in evidence.ranks and lasts.setdefault(rank, unused) < high
            # Its last calls on a seldom used communicator may have fallen into a gap.
            lost = rank in gaps and (rank not in views or views[rank][-1] <= gaps[rank])
            if behind and (lost or evidence.ranks[rank].cut_short):
                ends.doubtful.add(rank)
                del lasts[rank]
        for rank in _strangers(topology, views, lasts) if group.inferred else ():
            del lasts[rank]
        low = min(lasts.values())
        ahead = {
            rank: int(views[rank][(table.sequence[views[rank]] > low).argmax()])
            for rank, last in lasts.items()
            if last > low
        }
        absent = [rank for rank in lasts if rank not in ahead]
        if not ahead or _is_unrelated(evidence, group, ahead, [views.get(r) for r in absent]):
            continue
        ends.scattered |= _is_scattered(lasts.values())
        ends.scattered |= group.role == GLOBAL and any(
            _passed_a_meeting(evidence, rank, row, len(views[rank])) for rank, row in ahead.items()
        )
        if group.role == GLOBAL and 0 <= table.size[min(ahead.values())] < LARGE_SIZE:
            at_flags.update(ahead)
            flags_lacked.update({rank: high - last for rank, last in lasts.items()})
            ends.scattered |= _skips_stages(topology, ahead, absent)
        ends.scattered |= group.role == TP and _is_frayed(list(lasts.values()))
        for rank, last in lasts.items():
            ends.lacking[rank] += high - last
            if group.role == TP:
                ends.lacking_in_tp[rank] += high - last
        for rank, row in ahead.items():
            ends.first_ahead[rank] = min(row, ends.first_ahead.get(rank, row))
        silent = [rank for rank in group.members if rank not in evidence.ranks]
        name = OPERATIONS[table.operation[next(iter(ahead.values()))]]
        ends.blocks.append(Block(group.name, name, low + 1, list(ahead), absent, silent=silent))
        heads.append(ahead)
    # A flag is a small collective of all ranks, whose result the host reads at once. One that
    # holds some hosts holds all, so none gets several flags further.
    ends.scattered |= _are_unrelated(topology, [r for r in at_flags if flags_lacked[r] > 1])
    # A lost line shifts the count of transfers for good, so they only add to other evidence.
    for block, row in unanswered(topology) if ends.blocks else ():
        (rank,) = block.waiters
        ends.lacking.update(block.absent)
        ends.first_ahead[rank] = min(row, ends.first_ahead.get(rank, row))
        ends.blocks.append(block)
        heads.append({rank: row})
    if topology.layout and evidence.format == MEGATRACE:
        totals = {r: total for r, total in _totals(evidence).items() if r not in ends.doubtful}
        for twins in (*topology.layout.groups(TP), *topology.layout.groups(DP)):
            ends.scattered |= _is_scattered([totals[rank] for rank in twins if rank in totals])
    ends.blocks = [
        replace(block, first_for=[r for r, row in ahead.items() if ends.first_ahead[r] == row])
        for block, ahead in zip(ends.blocks, heads, strict=True)
    ]
    return ends


def _last_gaps(evidence: Evidence) -> dict[int, int]:
    """Return, for each rank whose log has lost calls, the row before the last loss."""
    gaps: dict[int, int] = {}
    for index, stream in enumerate(evidence.streams):
        rows = evidence.rows_of_stream(index)
        before = rows[:-1][np.diff(evidence.operations.sequence[rows]) > 1]
        if len(before) and (evidence.format == MEGATRACE or not is_transfer(evidence, rows).any()):
            gaps[stream.rank] = max(int(before[-1]), gaps.get(stream.rank, 0))
    return gaps


def _strangers(
    topology: Topology, views: Mapping[int, NDArray[np.intp]], lasts: Mapping[int, int]
) -> Iterator[int]:
    """Yield the members of an inferred group whose stream must be another group's.

    They worked on long after calls that they lack.
    """
    evidence, table = topology.evidence, topology.evidence.operations
    leader = max(lasts, key=lasts.__getitem__)
    rows, end = views[leader], evidence.rows_of_rank(leader).stop - 1
    sequence = table.sequence[rows]

    def time_ns(rank: int, row: int) -> int:
        return int(table.time_ns[row]) - topology.clock_offset_ns.get(rank, 0)

    for rank, last in list(lasts.items()):
        if last < lasts[leader]:
            lacked = int(rows[min(int(sequence.searchsorted(last, "right")), len(rows) - 1)])
            halfway_ns = (time_ns(leader, lacked) + time_ns(leader, end)) // 2
            own_end = evidence.rows_of_rank(rank).stop - 1
            if end - lacked > ALWAYS_POSSIBLE and time_ns(rank, own_end) > halfway_ns:
                yield rank


def _is_unrelated(
    evidence: Evidence,
    group: Communicator,
    ahead: Mapping[int, int],
    behind: Sequence[NDArray[np.intp] | None],
) -> bool:
    """Return whether the ranks ahead and those behind were never waiting for each other here."""
    views = [rows for rows in behind if rows is not None]
    size = evidence.operations.size
    # Streams that shared only the start-up's few scalars may belong to different groups.
    unproven = group.inferred and views and all(len(rows) < WELL_MATCHED for rows in views)
    if unproven and (
        not np.isin(size[list(ahead.values())], size[np.concatenate(views)]).any()
        or any(evidence.rows_of_rank(r).stop - row > ALWAYS_POSSIBLE for r, row in ahead.items())
    ):
        return True
    return any(went_on(evidence, *first, strict=True) for first in ahead.items()) and all(
        went_on(evidence, int(evidence.rank_of_row[rows[-1]]), int(rows[-1]), strict=True)
        for rows in views
    )


def _passed_a_meeting(evidence: Evidence, rank: int, row: int, calls: int) -> bool:
    """Return whether the rank went on after a rare call of all ranks, at `row`.

    Where all ranks meet only now and then, the host waits for the result.
    """
    own = evidence.rows_of_rank(rank)
    # A flag is read at once, so not even the next step's first micro-batches can follow it.
    flag = 0 <= evidence.operations.size[row] < LARGE_SIZE
    piped_on = flag and is_transfer(evidence, slice(row, own.stop)).sum() > _ONE_EXCHANGE
    return bool(
        _RARE_ONE_IN * calls < own.stop - own.start
        and (own.stop - row > ALWAYS_POSSIBLE or piped_on)
    )


def _are_unrelated(topology: Topology, ranks: Collection[int]) -> bool:
    """Return whether the ranks span several replicas or, without replicas, are several.

    One replica's own flags can be mistaken for those of all ranks.
    """
    layout = topology.layout
    if layout and layout.dp > 1:
        return len({layout.replica(rank) for rank in ranks}) > 1
    return len(ranks) > 1


def _skips_stages(topology: Topology, arrived: Collection[int], absent: Collection[int]) -> bool:
    """Return whether several stages are absent between two of their pipeline that arrived.

    Stages finish a step in turn, so between two that have, only a short file seems not to.
    """
    layout, late = topology.layout, set(absent)
    for stages in layout.groups(PP) if layout else ():
        done = [rank for rank in stages if rank in arrived]
        if done and sum(done[0] < rank < done[-1] for rank in stages if rank in late) > 2:
            return True
    return False


def _is_frayed(numbers: Sequence[int]) -> bool:
    """Return whether, beside those far behind, too many members lack just one call.

    Short files explain only a few. `numbers` holds each member's last sequence number.
    """
    high = max(numbers)
    return min(numbers) < high - 1 and numbers.count(high - 1) > max(
        1, len(numbers) // _SHORT_ONE_IN
    )


def _is_scattered(numbers: Collection[int]) -> bool:
    """Return whether the members' last sequence numbers differ more than a hang explains.

    A hang splits a group in two. A file that is one line short is not counted apart.
    """
    places, covered = 0, None
    for number in sorted(set(numbers), reverse=True):
        if covered is None or number < covered:
            places, covered = places + 1, number - 1
    return places > (3 if len(numbers) > _SMALL_GROUP else 2)


def _totals(evidence: Evidence) -> Counter[int]:
    """Return how many calls each rank has made, including those in gaps of its log.

    Only the totals of ranks in the same stage can be compared.
    """
    totals = Counter({rank: 0 for rank, state in evidence.ranks.items() if not state.cut_short})
    for index, stream in enumerate(evidence.streams):
        if stream.rank in totals and len(rows := evidence.rows_of_stream(index)):
            last = int(evidence.operations.sequence[rows[-1]])
            # NCCL's transfers are numbered for each peer.
            by_peer = evidence.format != MEGATRACE and is_transfer(evidence, rows).any()
            totals[stream.rank] += len(rows) if by_peer else last
    return totals


def went_on(evidence: Evidence, rank: int, row: int, *, strict: bool = False) -> bool:
    """Return whether the rank made too many calls after `row` to have been held there.

    A host runs ahead of a blocked device, but only so far. With `strict`, it is enough that the
    rank got further than a host usually does.
    """
    own, table = evidence.rows_of_rank(rank), evidence.operations
    beyond = table.stream[row + 1 : own.stop]
    if not ALWAYS_POSSIBLE < len(beyond) <= MOST_AHEAD:
        return len(beyond) > MOST_AHEAD
    began_ns, ended_ns = table.time_ns[[row, own.stop - 1]].tolist()
    if strict and began_ns != UNKNOWN and ended_ns - began_ns > _LONGEST_AHEAD_NS:
        return True
    # Whole steps have gone by once most communicators in use have come round several times.
    in_use = len(np.unique(table.stream[(own.start + own.stop) // 2 : own.stop]))
    recurring = int((np.unique(beyond, return_counts=True)[1] >= _SEVERAL_CALLS).sum())
    return in_use > 2 and 3 * recurring > 2 * in_use


def ends_in_transfer(evidence: Evidence, rank: int) -> bool:
    """Return whether the rank's last call is a send or a receive."""
    own = evidence.rows_of_rank(rank)
    return own.stop > own.start and bool(is_transfer(evidence, slice(own.stop - 1, own.stop))[0])


def behind_in(topology: Topology, role: str) -> set[int]:
    """Return the ranks that have made several calls fewer than a peer in their `role` group.

    The peers are of the same stage, and transfers count too.
    """
    totals, behind = _totals(topology.evidence), set[int]()
    for group in topology.layout.groups(role) if topology.layout else ():
        most = max(totals[rank] for rank in group)
        behind.update(rank for rank in group if rank in totals and totals[rank] < most - 1)
    return behind


def one_short(topology: Topology) -> set[int]:
    """Return the ranks that have made exactly one call fewer than some rank of their stage."""
    totals = _totals(topology.evidence)
    stage = topology.layout.stage if topology.layout else lambda _: 0
    seen = {(stage(rank), total) for rank, total in totals.items()}
    return {rank for rank, total in totals.items() if (stage(rank), total + 1) in seen}


def uneven_ends_caution(topology: Topology) -> str | None:
    """Return a warning that names the ranks whose logs end early, or None if none does."""
    lacking = +compare_ends(topology).lacking
    if not lacking:
        return None
    one = len(lacking) == 1
    logs = f"The {'log' if one else 'logs'} of {named(lacking)} {'ends' if one else 'end'}"
    peers = f"{'its' if one else 'their'} peers'"
    if max(lacking.values()) == 1:
        return (
            f"{logs} one call before {peers}. "
            "Healthy logs do that too; but if the job did hang, look there first."
        )
    return (
        f"{logs} before {peers}, as happens in a copy of a running job's logs. Copy them again: "
        "if they have not grown, the job is stuck, and that is where to look first."
    )
