"""Synthetic spools: what a DDP job on GPUs writes by default, for jobs too large to run here.

Each rank has records at the interval that its job's size calls for, with its steps, an all-reduce
per step, GPU samples and CPU times, and one profile with its operators. Every job carries the
param `synthetic`.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from common import kept

from scalability_profiling.recording import gpus
from scalability_profiling.shared import schema
from scalability_profiling.shared.forking import forkable_cores, forked_map
from scalability_profiling.shared.schema import encode_members
from scalability_profiling.shared.spool import rank_file, write_interval_s
from scalability_profiling.shared.spool.thinning import keeps_operators, whole_steps
from scalability_profiling.shared.trace.reduction import MAX_OPERATORS

GPUS_PER_NODE = 4
BATCH_SIZE = 32
GRADIENT_BYTES = 25 * 2**20
SECOND = 10**9
#: The profiler takes these steps; the first of them only pays for its start.
PROFILED = range(8, 17)
PAUSE_NS = 200 * 10**6


@dataclass(frozen=True)
class SyntheticJob:
    ranks: int
    #: In all, and a multiple of `epochs`.
    steps: int
    #: 0 for a job without epochs.
    epochs: int = 10
    step_s: float = 0.05
    strategy: str = "ddp"
    #: As with Recorder(collectives="timed").
    timed: bool = False
    seed: int = 0
    #: With a record every second whatever the job's size, as the first release wrote.
    every_second: bool = False
    #: As with Recorder(layout=...).
    layout: tuple[tuple[str, int], ...] = ()

    @property
    def name(self) -> str:
        shape = f"{self.ranks}x{self.steps}-{self.epochs}{'-timed' * self.timed}"
        shape += "-every-second" if self.every_second else ""
        shape += "".join(f"-{key}{value}" for key, value in self.layout)
        return f"synthetic-{self.strategy}-{shape}-{self.seed}"


def spool_of(*jobs: SyntheticJob) -> Path:
    """The folder's name is that of the jobs' experiment."""
    digest = zlib.crc32(repr(jobs).encode())
    name = jobs[0].name + f"-and-{len(jobs) - 1}-more-{digest:08x}" * (len(jobs) > 1)
    return kept(name, lambda folder: [_write_job(folder, name, job) for job in jobs])


def _write_job(spool: Path, experiment: str, job: SyntheticJob) -> None:
    folder = spool / job.name
    folder.mkdir(parents=True)
    # Ranks meet in every step, so they share its length but for a little jitter.
    lengths_ns = job.step_s * SECOND * np.random.default_rng(job.seed).normal(1, 0.01, job.steps)
    lengths_ns[0] += SECOND
    members = encode_members(tuple(range(job.ranks)))

    def write(rank: int) -> None:
        random = np.random.default_rng([job.seed, rank])
        tables = _tables(job, rank, lengths_ns, random)
        records = _records(tables, 1 if job.every_second else write_interval_s(0, job.ranks))
        _add_facts(records, job, rank, members, tables)
        if not (job.every_second or keeps_operators(rank, job.ranks)):
            records = [{k: v for k, v in one.items() if k != "operators"} for one in records]
        records.insert(0, {"time_ns": 10**6, "info": header(job, experiment, rank)})
        bodies = (msgspec.json.encode({"sequence": i, **r}) for i, r in enumerate(records))
        rank_file(folder, rank).write_bytes(b"".join(map(as_line, bodies)))

    shares = [range(first, job.ranks, 16) for first in range(16)]
    list(forked_map(lambda ranks: [*map(write, ranks)], shares, forkable_cores()))


def as_line(body: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(body), body)


#: When each row is written, and the columns in the schema's order.
_Rows = tuple[np.ndarray, tuple[Any, ...]]


def _tables(
    job: SyntheticJob, rank: int, lengths_ns: np.ndarray, random: np.random.Generator
) -> dict[str, _Rows]:
    def between(low: float, high: float, count: int = job.steps) -> np.ndarray:
        return random.integers(int(low), int(high), count)

    index, step_ns = np.arange(job.steps), job.step_s * SECOND
    per_epoch = job.steps // (job.epochs or 1)
    before_ns = PAUSE_NS * np.isin(index, [PROFILED.start, PROFILED.stop])
    ends = np.cumsum(lengths_ns + before_ns).astype(int) + 10**7 + between(0, 10**5)
    starts = np.append(10**7, ends[:-1]) + before_ns + 2000
    flags = schema.STEP_FIRST * (index % per_epoch == 0)
    flags |= schema.STEP_PROFILED * np.isin(index, PROFILED)
    epoch = index // per_epoch if job.epochs else schema.NO_EPOCH
    fetches, stalls = between(2e5, 4e5), between(2e4, 6e4)
    tables: dict[str, _Rows] = {
        "steps": (ends, (epoch, starts, ends - starts, fetches, stalls, flags))
    }
    firsts, lasts = starts[::per_epoch] - 500, ends[per_epoch - 1 :: per_epoch] + 500
    if job.epochs:
        numbers, work = np.arange(job.epochs), (per_epoch, per_epoch * BATCH_SIZE)
        tables["epochs"] = (lasts, (numbers, numbers, firsts, lasts, *work, 0))
    resumed = starts[before_ns > 0] - 1000
    tables["pauses"] = (resumed, ("profiler", schema.PAUSE_RECORDER, resumed - PAUSE_NS, resumed))
    held = between(0.15 * step_ns, 0.25 * step_ns)
    some = np.flatnonzero(_kept_calls(job.steps))
    durations = held[some] if job.timed else None
    calls = (0, 0, some + 1, -1, GRADIENT_BYTES, (ends - held - 10**5)[some], durations)
    tables["collectives"] = (ends[some], calls)
    names = [f"void at::native::elementwise_kernel<128, {n}>" for n in range(MAX_OPERATORS)]
    order = np.argsort(np.arange(MAX_OPERATORS) + random.normal(0, 2, MAX_OPERATORS))
    totals = np.sort(between(1e4, 3e6, MAX_OPERATORS))[::-1]
    operators = (1, np.array(names, dtype=object)[order], "compute", 8 * (order % 9 + 1), totals)
    tables["operators"] = (np.full(MAX_OPERATORS, resumed[-1]), operators)
    seconds = np.arange(0, min(ends[-1], 100 * SECOND), SECOND)
    while seconds[-1] * 1.01 + SECOND < ends[-1]:
        seconds = np.append(seconds, seconds[-1] * 101 // 100 + SECOND)
    tables["cpu_times"] = (seconds, (seconds, seconds + between(0, 1e6, len(seconds))))
    edges = np.append(lasts, resumed)
    tables["gpu_samples"] = _gpu_samples(rank, int(ends[-1]), edges, random)
    return tables


def _kept_calls(count: int) -> list[int] | np.ndarray:
    if count < 2**schema.ALL_CALLS_BITS:
        return np.ones(count)
    return [schema.weight_of_call(sequence) for sequence in range(1, count + 1)]


def _gpu_samples(rank: int, end_ns: int, edges: np.ndarray, random: np.random.Generator) -> _Rows:
    early = np.arange(0, min(end_ns, gpus.EARLY_PERIOD_NS), gpus.EARLY_INTERVAL_S * SECOND)
    late = np.arange(gpus.EARLY_PERIOD_NS, end_ns, gpus.LATE_INTERVAL_S * SECOND)
    regular = np.concatenate([early, late, [end_ns]]).astype(int)
    regular += random.integers(10**3, 10**6, len(regular))
    times = np.sort(np.append(regular, edges))
    count, at_edge = len(times), np.isin(times, edges)
    readings = (
        random.normal(300, 5, count).round(3),
        random.integers(76, 85, count),
        random.integers(60, 64, count),
        np.full(count, 1980),
        np.full(count, 40 * 2**30),
        np.zeros(count, dtype=int),
    )
    energy_j = (1e6 + rank + 300 * times / SECOND).round(3)
    return times, (gpu_uuid(rank), times, energy_j, *(np.where(at_edge, None, r) for r in readings))


def _records(tables: dict[str, _Rows], interval_s: float) -> list[dict[str, Any]]:
    interval_ns, end_ns = round(interval_s * SECOND), int(tables["gpu_samples"][0][-1])
    count = end_ns // interval_ns + 1
    records: list[dict[str, Any]] = [
        {"time_ns": min((index + 1) * interval_ns, end_ns), "info": {}} for index in range(count)
    ]
    for name, (written_ns, columns) in tables.items():
        lists = [np.broadcast_to(column, len(written_ns)).tolist() for column in columns]
        named = list(zip(schema.TABLES[name], lists, strict=True))
        bounds = written_ns.searchsorted(np.arange(count + 1) * interval_ns).tolist()
        for record, first, last in zip(records, bounds, bounds[1:], strict=False):
            if first < last:
                record[name] = {column: values[first:last] for column, values in named}
    return records


def _add_facts(
    records: list[dict[str, Any]],
    job: SyntheticJob,
    rank: int,
    members: str,
    tables: dict[str, _Rows],
) -> None:
    per_epoch = job.steps // (job.epochs or 1)
    gpu = [{"uuid": gpu_uuid(rank), "model": "Synthetic GPU"}]
    records[0]["info"].update(
        cpu_model="Synthetic CPU",
        cpu_cores=64,
        cpu_set=encode_members(tuple(range(64))),
        threads=1,
        backend="nccl",
        versions={"python": "3.11.7", "scalability_report": "0.1.0", "torch": "2.13.0"},
        gpus=gpu,
        cuda_gpus=gpu,
        unknown_gpus=[],
        driver="580.65",
        meter="NVML",
        groups=[{"name": "0", "members": members, "size": job.ranks, "description": "default_pg"}],
        work={
            "steps": per_epoch,
            "batch_size": BATCH_SIZE,
            "dataset_size": per_epoch * BATCH_SIZE * job.ranks,
            "drawn": per_epoch * BATCH_SIZE,
            "replicas": job.ranks,
            "shared_iterator": False,
        },
    )
    span_ns = (len(PROFILED) - 1) * job.step_s * SECOND
    shares = {"span": 1, "compute_only": 0.7, "overlap": 0.1, "exposed_comm": 0.1}
    shares.update(exposed_memory=0.02, idle=0.08)
    for record in records:
        if calls := record.get("collectives"):
            last = [values[-1] for values in calls.values()][:-1]
            record["info"]["collective_state"] = {"last": [last], "unfinished": []}
        if "operators" in record:
            window = {"window": 1, "first_step": PROFILED.start + 1, "steps": len(PROFILED) - 1}
            parts = {f"{name}_ns": round(share * span_ns) for name, share in shares.items()}
            record["info"]["profile"] = {**window, "on_device": True, **parts}
    timed = [job.steps, int(tables["collectives"][1][-1].mean() * job.steps)] if job.timed else []
    totals = [0, 0, GRADIENT_BYTES, job.steps, job.steps * GRADIENT_BYTES, *(timed or [0, 0])]
    records[-1]["info"].update(status=schema.FINISHED, error=None, collective_totals=[totals])


def header(job: SyntheticJob, experiment: str, rank: int) -> dict[str, Any]:
    host = f"node{rank // GPUS_PER_NODE:04d}"
    return {
        "format_version": schema.WHOLE_FORMAT,
        "whole_steps": None if job.every_second else whole_steps(job.ranks),
        "job_id": job.name,
        "experiment": experiment,
        "strategy": job.strategy,
        "run_name": job.name,
        "tracking_uri": "sqlite:///mlflow.db",
        "params": {"synthetic": "true"},
        "samples_per_epoch": None,
        "samples_per_step": None,
        "stated_layout": dict(job.layout) or None,
        "launcher": "torchrun",
        "rank": rank,
        "local_rank": rank % GPUS_PER_NODE,
        "world_size": job.ranks,
        "host": host,
        "process": {"machine": host, "pid": 1000 + rank, "started": 1},
        "started_ms": 1_760_000_000_000 + job.seed,
    }


def gpu_uuid(rank: int) -> str:
    return f"GPU-{rank:08x}-0000-0000-0000-000000000000"
