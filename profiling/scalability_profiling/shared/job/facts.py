"""What a job ran on, and how much work it did."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median_high
from typing import Any

import numpy as np

from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.periods import Period
from scalability_profiling.shared.job.readings import GpuInventory
from scalability_profiling.shared.job.timeline import Timeline
from scalability_profiling.shared.layout import Layout


@dataclass(frozen=True)
class JobFacts:
    """A job's hardware, software and amount of work. None means not known."""

    nodes: int | None = None
    gpus: int | None = None
    gpu_model: str | None = None
    cpu_model: str | None = None
    cpu_cores: int | None = None
    threads: int | None = None
    backend: str | None = None
    launcher: str | None = None
    #: In samples per rank.
    batch_size: int | None = None
    global_batch_size: int | None = None
    #: Over all ranks, before padding and before a last short batch is dropped.
    dataset_size: int | None = None
    #: What all ranks really go through in an epoch.
    samples_per_epoch: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    layout: Layout | None = None
    #: Whether the job has several ranks that never communicate, and so is no parallel job.
    independent: bool = False


def gather_facts(
    job: Job, timeline: Timeline, periods: list[Period], inventory: GpuInventory
) -> JobFacts:
    """Work out a job's facts. Sample counts that the user stated override those that were seen."""
    info = job.info
    work = info.work
    batch_size = work.batch_size or _positive(info.params.get("batch_size"))
    shards = work.replicas or job.world_size
    global_batch_size = batch_size * shards if batch_size else None
    samples = _samples_per_epoch(timeline, shards)
    if stated := info.samples_per_step:
        steps = [period.full_steps for period in periods] if timeline.epochs else []
        if any(steps) and not work.drawn:
            samples = stated * median_high(steps)
        batch_size, global_batch_size = max(stated // shards, 1), stated
    samples = info.samples_per_epoch or samples
    models = sorted({model for model in inventory.models.values() if model})
    hosts = {rank.info.host for rank in job.ranks.values()}
    return JobFacts(
        nodes=None if job.absent_ranks or None in hosts else len(hosts),
        gpus=round(inventory.count),
        gpu_model=" + ".join(models) or None,
        cpu_model=info.cpu_model,
        cpu_cores=info.cpu_cores,
        threads=info.threads,
        backend=info.backend,
        launcher=info.launcher,
        batch_size=batch_size,
        global_batch_size=global_batch_size,
        dataset_size=info.samples_per_epoch
        or _dataset_size(job, samples, (batch_size or 1) * shards),
        samples_per_epoch=samples,
        versions={**info.versions, **({"driver": info.driver} if info.driver else {})},
    )


def _samples_per_epoch(timeline: Timeline, shards: int) -> int | None:
    """Return the median over epochs of the samples of all ranks, or None if no epoch has any."""
    totals = [epoch.rows["samples"].mean() * shards for epoch in timeline.epochs]
    known = [total for total in totals if np.isfinite(total) and total > 0]
    # The higher of two, since a last epoch of unknown length may have been cut short.
    return round(median_high(known)) if known else None


def _dataset_size(job: Job, samples: int | None, global_batch_size: int) -> int | None:
    """Return the number of samples in the whole dataset, if it is known.

    A loader's dataset is either the whole one or this rank's shard. The samples drawn tell which.
    """
    works = [rank.info.work for rank in job.ranks.values()]
    sizes = [work.dataset_size for work in works if work.dataset_size]
    if not sizes or samples is None:
        return sizes[0] if sizes and works[0].replicas else samples
    candidates = (sizes[0], round(sum(sizes) / len(sizes) * job.world_size))
    nearest = min(candidates, key=lambda size: abs(size - samples))
    return int(nearest) if abs(nearest - samples) < global_batch_size else samples


def _positive(text: Any) -> int | None:
    """Return the positive integer that a text spells, or None."""
    return int(text) or None if isinstance(text, str) and text.isdecimal() else None


def work_cautions(job: Job, facts: JobFacts) -> list[str]:
    """Return warnings about how the job's work was counted."""
    return []
