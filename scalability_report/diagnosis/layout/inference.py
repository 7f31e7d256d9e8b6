"""Infer a job's TP, PP and DP sizes from what its ranks called, and when."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from scalability_profiling.shared.attribution.arrays import median, quantile
from scalability_report.diagnosis.evidence import Evidence
from scalability_report.diagnosis.layout.grid import CallGrid
from scalability_report.diagnosis.layout.series import CallSeries, is_pairwise
from scalability_report.diagnosis.layout.tensor_groups import tensor_size
from scalability_report.diagnosis.layout.topology import DP, GLOBAL, PP, TP, Communicator, RankGrid

#: The least size of a large message, in elements or bytes. Norms, losses, flags and timers are
#: smaller.
LARGE_SIZE = 1024
#: How clearly TP groups must show, in standard errors: with other signs of TP, and without.
_LIKELY, _CERTAIN = 2.8, 6.0
#: A middle stage has two neighbours, and so about twice the first stage's transfers. The ratio is
#: trusted only if the first stage made more than _FEW_TRANSFERS.
_TWICE_LOW, _TWICE_HIGH, _FEW_TRANSFERS = 1.7, 2.3, 30
#: A family recurs if it has more calls than this.
_FEW_CALLS = 4
#: A message within this factor of another's size is as large. Transfers span the job if they reach
#: this share of its ranks, and are a pipeline's if this share of them goes one distance.
_ALIKE_FACTOR, _MOST_RANKS, _NEIGHBOUR_SHARE = 4, 0.75, 0.5
#: A stage needs 2 × 2 ranks to hold both TP groups and replicas, and 3 for two to outvote one.
_LEAST_SPLIT_STAGE, _LEAST_FOR_ODD = 4, 3
#: `leave_by_replica` looks at no more and no fewer of the last calls than these.
_MOST_CALLS, _LEAST_CALLS = 200, 6
#: A replica is apart in a call if it is off by this many times the spread within replicas, taken at
#: this quantile so that a slow rank does not widen it, plus the margin.
_APART_SPREADS, _SPREAD_QUANTILE, _APART_MARGIN_NS = 8, 0.75, 50_000
#: That is often if it holds for this many calls, and for this share of them.
_OFTEN_CALLS, _OFTEN_SHARE = 3, 0.05
#: One rank in this many may have a pattern unlike its stage's, and one in this many of the last
#: stage may have left no file. Stage sizes up to this share of the largest that fits are rejected.
_RANKS_PER_ODD, _RANKS_PER_MISSING, _SMALL_STAGE_SHARE = 20, 8, 0.6
#: A stream carries activations if its calls directly follow over this share of transfer batches.
_FOLLOWING_SHARE = 0.4
#: The role of a communicator, by how Megatron's or DeviceMesh's name for it begins.
_ROLE_BY_PREFIX = {
    "TENSOR_MODEL_PARALLEL": TP,
    "MESH_TP": TP,
    "PIPELINE_MODEL_PARALLEL": PP,
    "MESH_PP": PP,
}


def layout_from_members(
    evidence: Evidence, communicators: Sequence[Communicator], world_size: int
) -> RankGrid | None:
    """Infer the layout from communicators whose members are known. Return None if none fits."""
    named: dict[str, int] = {}
    for communicator in communicators:
        name = communicator.name.upper()
        named |= {
            role: len(communicator.members)
            for prefix, role in _ROLE_BY_PREFIX.items()
            if name.startswith(prefix)
        }
    used = [c for c in communicators if len(c.members) > 1 and c.streams]
    if not used and not named:
        return None
    pp = named.get(PP) or world_size // _peer_distance(evidence, used, world_size)
    calls = {id(c): _bulk_calls(evidence, max(c.streams.values())) for c in used}
    bulk = sorted((c for c in used if calls[id(c)]), key=lambda c: -calls[id(c)])
    tp = named.get(TP)
    if tp is None:
        stage = world_size // pp
        blocks = [c for c in bulk if max(c.members) - min(c.members) == len(c.members) - 1]
        inner = [len(c.members) for c in blocks if len(c.members) < stage]
        whole = [c for c in blocks if len(c.members) == stage]
        is_tp = bool(whole) and _is_tensor_parallel(evidence, max(whole[0].streams.values()), pp)
        tp = inner[0] if inner else stage if is_tp else 1
    if world_size % (tp * pp):
        return None
    layout = RankGrid(tp, pp, world_size // (tp * pp))
    return layout if named or not bulk or role_in(layout, bulk[0].members) else None


def role_in(layout: RankGrid, members: Sequence[int]) -> str | None:
    """Return the role of the layout's group with these members, or None. All ranks are GLOBAL."""
    for role in (GLOBAL, TP, DP, PP):
        group = layout.group(role, min(members))
        if len(group) == len(members) and list(group) == sorted(members):
            return role
    return None


def layout_from_families(
    evidence: Evidence,
    families: Sequence[Sequence[CallSeries]],
    solitary: Sequence[CallSeries],
    world_size: int,
) -> RankGrid | None:
    """Infer the layout from the patterns of calls alone. Return None if they do not show it.

    `world_size` may be too small, if the last ranks left no file.
    """
    transfers = [family for family in families if family[0].pairwise]
    stage = _stage_size(transfers, world_size)
    if (
        stage is None
        and len(transfers) > 1
        and all(len(f) < _MOST_RANKS * world_size for f in transfers)
    ):
        return None  # There is a pipeline, but its stages do not show.
    pp = -(-world_size // stage) if stage else 1
    if stage == 1 and _leads_further([one for family in transfers for one in family]):
        pp += 1
    stage = stage or world_size
    busiest = busiest_streams(families)
    if not busiest:
        return RankGrid(1, pp, stage) if pp > 1 and stage == 1 else None
    some = sorted(busiest.values(), key=lambda one: one.rank)[len(busiest) // 4]
    if any(
        one.rank == some.rank and _ALIKE_FACTOR * one.largest_size >= some.largest_size
        for one in solitary
    ):
        return RankGrid(stage, pp, 1)  # The gradients are reduced among one rank.
    tp, score = tensor_size(busiest, stage, exact=pp > 1)
    carries_activations = _is_tensor_parallel(evidence, some.stream, pp)
    if score < (_LIKELY if carries_activations else _CERTAIN):
        has_replicas = any(
            is_bulk(family) and not family[0].pairwise and _is_gradients(family, busiest, stage, pp)
            for family in families
        )
        counts_from_zero = evidence.operations.sequence.min() == 0
        if (
            carries_activations
            and has_replicas
            and counts_from_zero
            and stage >= _LEAST_SPLIT_STAGE
        ):
            return None
        tp = stage if carries_activations else 1
    return RankGrid(tp, pp, -(-stage // tp))


def _leads_further(transfers: Sequence[CallSeries]) -> bool:
    """Whether a pipeline of one rank per stage goes on beyond the last rank that left a log.

    A pipeline's ends have one neighbour each, so a rank with two is not the last.
    """
    calls: dict[int, float] = defaultdict(float)
    for one in transfers:
        calls[one.rank] += one.calls * (int(one.sequence[-1]) + 1) / len(one.sequence)
    # Unless the first rank's log is merely the shorter, all others have about twice its calls.
    first = calls.pop(0, 0)
    return first > _FEW_TRANSFERS and all(
        _TWICE_LOW < count / first < _TWICE_HIGH for count in calls.values()
    )


def _is_gradients(
    family: Sequence[CallSeries], busiest: dict[int, CallSeries], stage: int, pp: int
) -> bool:
    """Whether a family's calls look like the reduction of gradients among replicas.

    They recur beside the busiest stream, and are not calls that must be the embedding's.
    """
    stages = {one.rank // stage for one in family}
    recurring = len(family) > 1 and len(family[0].sequence) > _FEW_CALLS
    return (
        recurring
        and busiest.get(family[0].rank) is not family[0]
        and (pp <= 2 or stages != {0, pp - 1})
    )


def busiest_streams(families: Sequence[Sequence[CallSeries]]) -> dict[int, CallSeries]:
    """Return each rank's stream with the most collectives, among those with large messages."""
    busiest: dict[int, CallSeries] = {}
    for family in sorted(families, key=lambda f: np.median([one.sequence[-1] for one in f])):
        if len(family) > 1 and not family[0].pairwise and is_bulk(family):
            busiest |= {one.rank: one for one in family}
    return busiest


def is_bulk(family: Sequence[CallSeries]) -> bool:
    """Whether a family's streams typically carry messages of LARGE_SIZE or more."""
    return bool(np.median([one.largest_size for one in family]) >= LARGE_SIZE)


def leave_by_replica(evidence: Evidence, grid: CallGrid, layout: RankGrid) -> bool:
    """Whether the ranks of one replica often go on together, well before or after the others."""
    table, rows = evidence.operations, grid.rows[:, -_MOST_CALLS:]
    after = np.minimum(rows + 1, len(table) - 1)
    usable = (rows >= 0) & (evidence.rank_of_row[after] == grid.ranks[:, None])
    if rows.shape[1] < _LEAST_CALLS:
        return False
    times = np.full((layout.world_size, rows.shape[1]), np.nan)
    times[grid.ranks] = np.where(usable, table.time_ns[after] - table.time_ns[rows.max()], np.nan)
    stages = times.reshape(layout.pp, layout.dp * layout.tp, -1)
    fullest = np.isfinite(stages).sum(axis=2).argmax(axis=1)
    stages = stages - stages[np.arange(layout.pp), fullest][:, None]
    stages -= median(stages, 2)[..., None]  # This also removes the clock offsets.
    stages -= median(stages, 1)[:, None]
    by_replica = stages.reshape(layout.pp, layout.dp, layout.tp, -1).swapaxes(0, 1)
    by_replica = by_replica.reshape(layout.dp, layout.pp * layout.tp, -1)
    low, high = (quantile(by_replica, share, 1) for share in (0.0, 1.0))
    shift = np.where(np.isfinite(by_replica).sum(axis=1) > 1, np.fmax(low, -high), np.nan)
    within = np.abs(by_replica - median(by_replica, 1)[:, None]).reshape(-1, rows.shape[1])
    apart = (
        np.fmax.reduce(shift, axis=0)
        > _APART_SPREADS * quantile(within, _SPREAD_QUANTILE, 0) + _APART_MARGIN_NS
    )
    return bool(apart.sum() >= max(_OFTEN_CALLS, _OFTEN_SHARE * len(apart)))


def _stage_size(families: Sequence[Sequence[CallSeries]], world_size: int) -> int | None:
    """Return the number of ranks in a pipeline stage, or None if no stages show.

    The ranks of a stage send and receive in one pattern, and the next stage in another.
    """
    patterns: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for index, family in enumerate(families):
        for one in family:
            patterns[one.rank] += (index,)
    if len(set(patterns.values())) < 2:
        return None
    fits = []
    for size in range(1, world_size // 2 + 2):
        padding = -world_size % size
        if padding > max(1, size // _RANKS_PER_MISSING) or size >= world_size:
            continue
        blocks: dict[int, Counter[tuple[int, ...]]] = defaultdict(Counter)
        if padding and size > 2 and (world_size + padding) % 2:
            continue
        for rank, pattern in patterns.items():
            blocks[rank // size][pattern] += 1
        usual = [block.most_common(1)[0] for _, block in sorted(blocks.items())]
        odd = len(patterns) - sum(count for _, count in usual)
        allowed = max(len(patterns) // _RANKS_PER_ODD, 1) if size >= _LEAST_FOR_ODD else 0
        if odd <= allowed and len(usual) > 1 and usual[0][0] != usual[1][0]:
            fits.append((odd, padding, -size))
    if not fits:
        return None
    largest = -min(fit[2] for fit in fits)
    return -min(fit for fit in fits if -fit[2] > _SMALL_STAGE_SHARE * largest)[2]


def _is_tensor_parallel(evidence: Evidence, stream: int, pp: int) -> bool:
    """Whether a stream that spans its stage carries activations, and not gradients."""
    table, own = evidence.operations, evidence.rows_of_rank(evidence.streams[stream].rank)
    streams, size = table.stream[own], table.size[own]
    pairwise_rows = is_pairwise(table.operation[own])
    if pp > 1 and pairwise_rows.any():
        ends = pairwise_rows[:-1] & ~pairwise_rows[1:]
        batches = len(np.unique(table.sequence[own][pairwise_rows]))
        return bool(np.count_nonzero(ends & (streams[1:] == stream)) > _FOLLOWING_SHARE * batches)
    late = np.arange(len(streams)) > len(streams) // 2
    others = size[late & (streams != stream) & ~pairwise_rows]
    largest = size[streams == stream].max(initial=0)
    return bool(np.count_nonzero(others >= max(largest // _ALIKE_FACTOR, LARGE_SIZE)) >= 2)


def _bulk_calls(evidence: Evidence, stream: int) -> int:
    """Count a stream's collectives of LARGE_SIZE or more."""
    rows, table = evidence.rows_of_stream(stream), evidence.operations
    return int(
        np.count_nonzero(~is_pairwise(table.operation[rows]) & (table.size[rows] >= LARGE_SIZE))
    )


def _peer_distance(evidence: Evidence, used: Sequence[Communicator], world_size: int) -> int:
    """Return the distance between pipeline neighbours' ranks, which is the size of a stage.

    Without a pipeline, that is `world_size`.
    """
    table = evidence.operations
    rows = np.flatnonzero(is_pairwise(table.operation))
    known = rows[table.peer[rows] >= 0]
    distances = np.abs(table.peer[known] - evidence.rank_of_row[known])
    if len(rows) and not len(known):
        busy = set(np.unique(table.stream[rows]).tolist())
        members = [sorted(c.members) for c in used if not busy.isdisjoint(c.streams.values())]
        distances = np.array([ranks[1] - ranks[0] for ranks in members], dtype=np.int64)
    counts = np.bincount(distances[distances > 0])
    # An all-to-all made of sends reaches every distance; a pipeline only its neighbours.
    if (
        not len(counts)
        or counts.max() < _NEIGHBOUR_SHARE * counts.sum()
        or world_size % counts.argmax()
    ):
        return world_size
    return int(counts.argmax())
