"""What Megatrace's logger keeps of a synthetic run, and how it prints that."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import CODES
from tests.support.simulator.clocks import Timeline
from tests.support.simulator.program import (
    DATA,
    EMBEDDING,
    GROUPS,
    MODEL,
    PIPELINE,
    TENSOR,
    Call,
    group_size,
)
from tests.support.simulator.scenario import RANKS_PER_HOST, Scenario

EPOCH_NS = 1_700_000_000 * 10**9
GROUPED_APART_NS = 2500
SAVE_EVERY_NS = 4 * 10**9


@dataclass(frozen=True)
class RankLog:
    """One file, as a column per field."""

    rank: int
    #: A position in GROUPS, and so in `addresses` and `hashes`.
    group: NDArray[np.int64]
    sequence: NDArray[np.int64]
    operation: NDArray[np.int64]
    size: NDArray[np.int64]
    time_ns: NDArray[np.int64]
    addresses: Sequence[str]
    hashes: Sequence[int]


def rank_logs(
    scenario: Scenario, programs: Sequence[Sequence[Call]], timeline: Timeline
) -> Iterator[RankLog]:
    hosts = -(-scenario.ranks // RANKS_PER_HOST)
    offsets_s = scenario.clock_offset_s * scenario.generator("clocks").uniform(-1, 1, hosts)
    others = np.delete(np.arange(scenario.ranks), scenario.rank)
    short = set(scenario.generator("short").permutation(others)[: scenario.short_files].tolist())
    for stage, calls in enumerate(programs):
        lines = _lines(scenario, calls)
        for column in range(scenario.stage_size):
            rank = stage * scenario.stage_size + column
            if scenario.fault == "killed" and rank == scenario.rank:
                continue
            draw = scenario.generator("logger", rank)
            times_s = timeline.enqueued_s[stage][lines[0], column]
            written = int(np.isfinite(times_s).sum()) - (rank in short)
            kept = _survivors(written, scenario.gaps, draw)
            call, within, group, sequence, operation, size = lines[:, kept]
            if scenario.fault == "mismatch" and rank == scenario.rank:
                wrong = call == timeline.struck.start
                if scenario.mismatch == "size":
                    size[wrong] *= 2
                else:
                    operation[wrong] = CODES["reduce_scatter"]
            local_s = times_s[kept] + offsets_s[rank // RANKS_PER_HOST]
            time_ns = EPOCH_NS + np.rint(local_s * 1e9).astype(np.int64) + within * GROUPED_APART_NS
            heap = 0x550000000000 + (int(draw.integers(2**20)) << 20) + (rank << 8)
            slots = draw.choice(2**12, len(GROUPS), replace=False).tolist()
            addresses = [hex(heap + (slot << 16)) for slot in slots]
            hashes = [_hash(scenario, name, rank) for name in GROUPS if scenario.group_hash]
            yield RankLog(rank, group, sequence, operation, size, time_ns, addresses, hashes)


def _lines(scenario: Scenario, calls: Sequence[Call]) -> NDArray[np.int64]:
    """Rows of call, place in its batch, group, opCount, operation and size."""
    counts: Counter[str] = Counter()
    advances = {group: int(group_size(scenario, group) > 1) for group in GROUPS}
    lines = []
    for index, call in enumerate(calls):
        if call.group is None:
            continue
        group = GROUPS.index(call.group)
        for within, (operation, size) in enumerate(call.lines):
            if scenario.nccl_names:
                counts[call.group] += 1
            lines.append((index, within, group, counts[call.group], CODES[operation], size))
        if not scenario.nccl_names:
            counts[call.group] += advances[call.group]
    return np.array(lines, dtype=np.int64).T


def _survivors(written: int, most_gaps: int, draw: np.random.Generator) -> NDArray[np.intp]:
    """The ring overflows only once the job is busy, and never loses its newest entries."""
    kept = np.ones(written, dtype=bool)
    first, end, longest = 40, written - 200, min(2500, written // 5)
    if longest >= 100:
        for _ in range(draw.integers(most_gaps + 1)):
            length = draw.integers(100, longest + 1)
            start = draw.integers(first, end - length)
            kept[start : start + length] = False
    return np.flatnonzero(kept)


def _hash(scenario: Scenario, group: str, rank: int) -> int:
    stage, place = divmod(rank, scenario.stage_size)
    replica, position = divmod(place, scenario.tp)
    which = {
        TENSOR: (stage, replica),
        DATA: (stage, position),
        PIPELINE: place,
        EMBEDDING: place,
        MODEL: replica,
    }.get(group)
    digest = hashlib.sha256(repr((scenario.seed, group, which)).encode()).digest()
    return int.from_bytes(digest[:8], "big", signed=True)


def text(scenario: Scenario, log: RankLog) -> str:
    prefix = "nccl" if scenario.nccl_names else ""
    names = [prefix + name.title().replace("_", "") for name in OPERATIONS]
    heads = [f"] [Rank {log.rank}] Fun {name} Data " for name in names]
    streams = [f" stream {address} opCount " for address in log.addresses]
    tails = [f" groupHash {value}" for value in log.hashes] or [""] * len(GROUPS)
    saves = 1 + (log.time_ns - log.time_ns[:1]) // SAVE_EVERY_NS
    columns = (saves, log.time_ns, log.operation, log.size, log.group, log.sequence)
    lines = [
        f"[save_count {save}] [{(ns := str(time))[:-9]}.{ns[-9:]}{heads[operation]}{size}"
        f"{streams[group]}{count}{tails[group]}"
        for save, time, operation, size, group, count in zip(
            *(column.tolist() for column in columns), strict=True
        )
    ]
    if scenario.line_limit:
        lines = [line[: scenario.line_limit] for line in lines]
    return "\n".join([*lines, ""])
