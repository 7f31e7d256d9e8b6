"""What a job ran on, and how much work it did."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from statistics import median_high
from typing import Any

import numpy as np

from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.periods import Period
from scalability_profiling.shared.job.readings import GpuInventory
from scalability_profiling.shared.job.replicas import find_replicas, loader_of, seen_layout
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
    #: The samples of one replica in a step, and of all replicas.
    batch_size: int | None = None
    global_batch_size: int | None = None
    #: Over all replicas, before padding and before a last short batch is dropped.
    dataset_size: int | None = None
    #: What all replicas really go through in an epoch.
    samples_per_epoch: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    layout: Layout | None = None
    #: Whether the job has several ranks that never communicate, and so is no parallel job.
    independent: bool = False
    #: Whether it is not known which ranks share a batch, so that no count of work can be given.
    replicas_unknown: bool = False


def gather_facts(
    job: Job, timeline: Timeline, periods: list[Period], inventory: GpuInventory
) -> JobFacts:
    """Work out a job's facts. Sample counts that the user stated override those that were seen."""
    info, work, replicas = job.info, loader_of(job), find_replicas(job)
    shards = replicas.count
    batch_size = _batch_size(job, shards)
    global_batch_size = info.samples_per_step or (batch_size and shards and batch_size * shards)
    samples = _samples_per_epoch(timeline, shards) if shards else None
    if info.samples_per_step:
        steps = [period.full_steps for period in periods] if timeline.epochs else []
        if any(steps) and not (work.drawn and shards):
            samples = info.samples_per_step * median_high(steps)
    samples = info.samples_per_epoch or samples
    layout = replicas.layout
    if layout:
        micro_batch, accumulation, _ = _cut_batch(job, batch_size)
        layout = replace(layout, micro_batch=micro_batch, accumulation=accumulation)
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
        or (_dataset_size(job, samples, shards, batch_size or 1) if shards else samples),
        samples_per_epoch=samples,
        versions={**info.versions, **({"driver": info.driver} if info.driver else {})},
        layout=layout,
        independent=replicas.independent,
        replicas_unknown=shards is None,
    )


def work_cautions(job: Job, facts: JobFacts) -> list[str]:
    """Return warnings about how the job's work was counted."""
    cautions = list(find_replicas(job).cautions)
    if facts.layout is None:
        return cautions
    if _cut_batch(job, facts.batch_size)[2]:
        cautions.append(
            f"The micro-batch of {facts.layout.micro_batch:,} is inferred from the number of "
            "backward passes in a step. Pass --layout micro_batch=N to state it."
        )
    given, found = job.info.stated_layout or {}, vars(facts.layout)
    if overruled := [key for key, value in given.items() if found.get(key, value) != value]:
        asked, used = (",".join(f"{k}={side[k]}" for k in overruled) for side in (given, found))
        cautions.append(f"--layout gives {asked}, but the job has {used}, which is what counts.")
    return cautions


def _batch_size(job: Job, shards: int | None) -> int | None:
    """Return the samples of one replica in a step."""
    info, seen = job.info, seen_layout(job)
    if info.samples_per_step:
        return max(info.samples_per_step // shards, 1) if shards else None
    # Only a recording that found the steps itself knows that each of them is one update.
    framework = seen.stated if seen and info.no_loader else {}
    stated = {**(info.stated_layout or {}), **framework}
    return (
        loader_of(job).batch_size
        or stated.get("micro_batch", 0) * stated.get("accumulation", 0)
        or _positive(info.params.get("batch_size"))
    )


def _cut_batch(job: Job, batch_size: int | None) -> tuple[int | None, int | None, bool]:
    """Return the micro-batch, the accumulation, and whether they are inferred."""
    seen, work, given = seen_layout(job), loader_of(job), job.info.stated_layout or {}
    if seen and "micro_batch" in seen.stated:
        return seen.stated["micro_batch"], seen.stated.get("accumulation"), False
    micro_batch, passes, inferred = given.get("micro_batch"), given.get("accumulation"), False
    if seen and seen.micro_batches:
        # The schedule runs once for each of the loader's batches, unless they are micro-batches.
        batches = work.batches or 1
        passes = seen.micro_batches * batches
        if work.backward_passes == batches == seen.micro_batches:
            passes = batches
        micro_batch = None if batch_size else micro_batch
    elif not (micro_batch or passes) and batch_size:
        if batch_size != work.batch_size:  # The user has corrected what the loader showed.
            return None, None, False
        if work.batches is None:  # A Recorder's step is a batch, whether or not it updates.
            return batch_size, None, False
        passes = max(work.batches, work.backward_passes or 0)
        inferred = passes > work.batches
    if batch_size and passes and not micro_batch and batch_size % passes == 0:
        micro_batch = batch_size // passes
    if batch_size and micro_batch and not passes and work.batches:
        passes = -(-batch_size // micro_batch)
    if inferred and not micro_batch:
        return None, None, False
    return micro_batch, passes, inferred


def _samples_per_epoch(timeline: Timeline, shards: int) -> int | None:
    """Return the median over epochs of the samples of all replicas, or None if no epoch has any."""
    # A rank without a data set may walk a list of placeholders, whose sizes mean nothing.
    reads = np.array([bool(rank.info.work.dataset_size) for rank in timeline.ranks])
    counts = (epoch.rows["samples"][reads if reads.any() else ~reads] for epoch in timeline.epochs)
    known = [own[own > 0].mean() * shards for own in counts if (own > 0).any()]
    # The higher of two, since a last epoch of unknown length may have been cut short.
    return round(median_high(known)) if known else None


def _dataset_size(job: Job, samples: int | None, shards: int, batch_size: int) -> int | None:
    """Return the number of samples in the whole dataset, if it is known.

    A loader's dataset is either the whole one or a replica's shard. The samples drawn tell which.
    """
    sizes = [size for rank in job.ranks.values() if (size := rank.info.work.dataset_size)]
    if not sizes or samples is None:
        return sizes[0] if sizes and loader_of(job).replicas else samples
    candidates = (sizes[0], round(sum(sizes) / len(sizes) * shards))
    nearest = min(candidates, key=lambda size: abs(size - samples))
    return int(nearest) if abs(nearest - samples) < batch_size * shards else samples


def _positive(text: Any) -> int | None:
    """Return the positive integer that a text spells, or None."""
    return int(text) or None if isinstance(text, str) and text.isdecimal() else None
