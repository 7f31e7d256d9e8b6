"""Infer a job's TP, PP and DP sizes from what its ranks called, and when."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from scalability_report.diagnosis.evidence import Evidence
from scalability_report.diagnosis.series import Series, is_pairwise
from scalability_report.diagnosis.topology import DP, GLOBAL, PP, TP, Communicator, Layout

#: In elements or bytes. Norms, losses, flags and timers are smaller.
LARGE_SIZE = 1024
_MAX_TP = 64
#: How much looser the timing of neighbouring ranks is across the edge of a TP group, at least.
_EDGE_RATIO = 1.4
_WORDS = {"TENSOR_MODEL_PARALLEL": TP, "MESH_TP": TP, "PIPELINE_MODEL_PARALLEL": PP, "MESH_PP": PP}


def layout_from_members(
    evidence: Evidence, communicators: Sequence[Communicator], world_size: int
) -> Layout | None:
    """For sources that state each communicator's members."""
    named: dict[str, int] = {}
    for communicator in communicators:
        name = communicator.name.upper()
        named |= {role: len(communicator.members) for w, role in _WORDS.items() if name.startswith(w)}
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
        stream = max(whole[0].streams.values()) if whole else None
        is_tp = stream is not None and _is_tensor_parallel(evidence, stream, pp)
        tp = inner[0] if inner else stage if is_tp else 1
    if world_size % (tp * pp):
        return None
    layout = Layout(tp, pp, world_size // (tp * pp))
    roles = [role_in(layout, c.members) for c in bulk[:1]]
    return layout if named or all(roles) else None


def role_in(layout: Layout, members: Sequence[int]) -> str | None:
    """For a group that is all ranks, GLOBAL."""
    for role in (GLOBAL, TP, DP, PP):
        group = layout.group(role, min(members))
        if len(group) == len(members) and list(group) == sorted(members):
            return role
    return None


def layout_from_families(
    evidence: Evidence, families: Sequence[Sequence[Series]], world_size: int
) -> Layout | None:
    """`world_size` may be too small, if the last ranks left no file."""
    stage = _stage_size([f for f in families if f[0].pairwise], world_size)
    pp = -(-world_size // stage) if stage else 1
    stage = stage or world_size
    busiest = busiest_streams(families)
    if not busiest:
        return Layout(1, pp, stage) if pp > 1 and stage == 1 else None
    tp = _tensor_size(busiest, stage, exact=pp > 1)
    if tp is None:
        middle = sorted(busiest.values(), key=lambda one: one.rank)[len(busiest) // 4]
        tp = stage if _is_tensor_parallel(evidence, middle.stream, pp) else 1
    return Layout(tp, pp, -(-stage // tp))


def busiest_streams(families: Sequence[Sequence[Series]]) -> dict[int, Series]:
    """Each rank's stream with the most collectives of some size."""
    busiest: dict[int, Series] = {}
    for family in sorted(families, key=lambda f: np.median([one.sequence[-1] for one in f])):
        if len(family) > 1 and not family[0].pairwise and is_bulk(family):
            busiest |= {one.rank: one for one in family}
    return busiest


def is_bulk(family: Sequence[Series]) -> bool:
    return bool(np.median([one.largest_size for one in family]) >= LARGE_SIZE)


def _stage_size(families: Sequence[Sequence[Series]], world_size: int) -> int | None:
    """The ranks of a stage send and receive in one pattern, and the next stage in another."""
    patterns: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for index, family in enumerate(families):
        for one in family:
            patterns[one.rank] += (index,)
    if len(set(patterns.values())) < 2:
        return None
    fits = []
    for size in range(1, world_size // 2 + 2):
        padding = -world_size % size
        if padding > max(1, size // 8) or size >= world_size:
            continue
        blocks: dict[int, Counter[tuple[int, ...]]] = defaultdict(Counter)
        if padding and size > 2 and (world_size + padding) % 2:
            continue
        for rank, pattern in patterns.items():
            blocks[rank // size][pattern] += 1
        usual = [block.most_common(1)[0] for _, block in sorted(blocks.items())]
        odd = len(patterns) - sum(count for _, count in usual)
        allowed = max(len(patterns) // 20, 1) if size >= 3 else 0
        if odd <= allowed and len(usual) > 1 and usual[0][0] != usual[1][0]:
            fits.append((odd, padding, -size))
    if not fits:
        return None
    largest = -min(fit[2] for fit in fits)
    return -min(fit for fit in fits if -fit[2] > 0.6 * largest)[2]


def _tensor_size(busiest: dict[int, Series], stage: int, *, exact: bool) -> int | None:
    """Neighbours in a TP group keep in step. Neighbours in two replicas drift between steps."""
    pairs = [
        (second.rank, _looseness(first, second))
        for first, second in pairwise(busiest[rank] for rank in sorted(busiest))
        if second.rank == first.rank + 1 and second.rank % stage
    ]
    measured = np.array([pair for pair in pairs if np.isfinite(pair[1])]).reshape(-1, 2)
    rank, looseness = measured[:, 0].astype(int), measured[:, 1]
    for first in np.unique(rank // stage):
        looseness[rank // stage == first] -= np.median(looseness[rank // stage == first])
    best, best_score = None, 0.0
    for size in range(2, min(stage // 2 + 1, _MAX_TP) + 1):
        edge = rank % size == 0
        if -stage % size > (0 if exact else 1) or edge.all() or not edge.any():
            continue
        contrast = np.median(looseness[edge]) - np.median(looseness[~edge])
        score = float(np.corrcoef(edge, looseness)[0, 1]) if contrast > np.log(_EDGE_RATIO) else 0
        if score > max(best_score, 0.5):
            best, best_score = size, score
    return best


def _looseness(first: Series, second: Series) -> float:
    """How widely the lag between two streams varies, as a logarithm. No offset affects it."""
    _, here, there = np.intersect1d(first.sequence, second.sequence, True, return_indices=True)
    if len(here) < 20:
        return np.nan
    lag = np.sort((first.time_ns[here] - second.time_ns[there])[len(here) // 10 :])
    width = max(len(lag) // 5, 4)
    return float(np.log(1000 + (lag[width:] - lag[:-width]).min()))


def _is_tensor_parallel(evidence: Evidence, stream: int, pp: int) -> bool:
    """Whether a stream that spans its stage carries activations, and not gradients."""
    table, own = evidence.operations, evidence.rows_of_rank(evidence.streams[stream].rank)
    streams, size = table.stream[own], table.size[own]
    pairwise_rows = is_pairwise(table.operation[own])
    if pp > 1 and pairwise_rows.any():
        ends = pairwise_rows[:-1] & ~pairwise_rows[1:]
        batches = len(np.unique(table.sequence[own][pairwise_rows]))
        return bool(np.count_nonzero(ends & (streams[1:] == stream)) > 0.4 * batches)
    late = np.arange(len(streams)) > len(streams) // 2
    others = size[late & (streams != stream) & ~pairwise_rows]
    largest = size[streams == stream].max(initial=0)
    return bool(np.count_nonzero(others >= max(largest // 4, LARGE_SIZE)) >= 2)


def _bulk_calls(evidence: Evidence, stream: int) -> int:
    rows, table = evidence.rows_of_stream(stream), evidence.operations
    return int(np.count_nonzero(~is_pairwise(table.operation[rows]) & (table.size[rows] >= LARGE_SIZE)))


def _peer_distance(evidence: Evidence, used: Sequence[Communicator], world_size: int) -> int:
    """Between the ranks of a pipeline, which is the size of a stage."""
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
    if not len(counts) or counts.max() < 0.5 * counts.sum() or world_size % counts.argmax():
        return world_size
    return int(counts.argmax())
