"""Which of a job's ranks read the same batch, so that their work is counted once.

The sources are, in order: what the job's objects state, what the user stated, and evidence from the
ranks' batches and collectives.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from scalability_profiling.errors import InputError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.job.info.work import LoaderSizes, SeenLayout
from scalability_profiling.shared.job.merged_steps import count_steps
from scalability_profiling.shared.job.tables import count_rows
from scalability_profiling.shared.layout import DEGREES, Layout, complete_layout

_SPLITS = ("pp", "tp", "cp")
_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
_HANDOVERS = ("send", "recv", "broadcast", "scatter")
#: A call of at most this size carries one number, such as a loss for the log.
_SCALAR_BYTES = 8
#: Capture may miss the first step, and the last may be cut short.
_UNSEEN_STEPS = 2
#: Reduced bytes match the gradients' within this share, which allows for padding and logged losses.
_BYTES_TOLERANCE = 0.05


@dataclass(frozen=True)
class Replicas:
    """How a job's ranks share its work."""

    #: How many different batches the ranks go through at once. None if that is not known.
    count: int | None
    #: Without the micro-batch and accumulation. None if not known, and for independent ranks.
    layout: Layout | None = None
    independent: bool = False
    cautions: tuple[str, ...] = ()


def loader_of(job: Job) -> LoaderSizes:
    """Return what the best-informed rank saw of its loader. In a split model some have none."""
    works = (rank.info.work for rank in job.ranks.values())
    return max(works, key=lambda w: (bool(w.replicas), bool(w.dataset_size), bool(w.batch_size)))


def seen_layout(job: Job) -> SeenLayout | None:
    """Return what the ranks' objects state together, or None if no rank looked at them."""
    seen = [rank.info.layout for rank in job.ranks.values() if rank.info.layout]
    if not seen:
        return None
    stated: dict[str, int] = {}
    for one in seen:  # Stages differ, and some may hold no layer that is split.
        stated.update({key: max(value, stated.get(key, 0)) for key, value in one.stated.items()})
    return SeenLayout(
        stated=stated,
        gradient_ranks=max(one.gradient_ranks or 0 for one in seen) or None,
        micro_batches=max(one.micro_batches or 0 for one in seen) or None,
        has_process_group=any(one.has_process_group for one in seen),
        has_other_channel=any(one.has_other_channel for one in seen),
    )


def is_settled(job: Job) -> bool:
    """Return whether the rest of the recording can no longer change how its work is counted."""
    if job.has_ended or job.world_size == 1:
        return True
    seen = seen_layout(job)
    if seen is None:
        return False
    is_given = any(name in (job.info.stated_layout or {}) for name in DEGREES)
    return (
        is_given or bool(seen.gradient_ranks or "dp" in seen.stated) or not seen.has_process_group
    )


def find_replicas(job: Job) -> Replicas:
    """Work out how many replicas a job has, and how each of them is split."""
    size, seen, given = job.world_size, seen_layout(job), job.info.stated_layout or {}
    shards, cautions = loader_of(job).replicas, []
    try:
        complete_layout(given, size)
    except InputError as error:
        cautions.append(f"--layout is not used. {error}")
        given = {}
    if seen is None and not given and size > 1:  # An older recording, or traces.
        return Replicas(shards or size, cautions=tuple(cautions))
    seen = seen or SeenLayout()
    is_given = any(name in given for name in DEGREES)
    if size > 1 and not is_given and _never_communicate(job, seen):
        caution = (
            f"The {size:,} ranks never communicated in training, so they count as separate copies "
            "of one job. If they communicate outside torch.distributed, pass --layout."
        )
        return Replicas(shards or 1, independent=True, cautions=(*cautions, caution))
    degrees = _settle_degrees(size, seen, given, shards)
    left = size // math.prod(degrees.values())
    if "dp" not in degrees and (left == 1 or is_given):
        degrees["dp"], left = left, 1
    found = _complete(job, seen, degrees, left)
    if found.layout:
        others = {key: seen.stated.get(key, given.get(key)) for key in ("ep", "zero")}
        layout = replace(found.layout, ep=others["ep"] or 1, zero=others["zero"])
        found = replace(found, layout=layout)
    if shards and found.count and shards > found.count:
        cautions.append(
            f"The sampler cuts the data into {shards:,} shards, but the job's layout has dp="
            f"{found.count:,}, which is what counts. Give the ranks of a replica the same shard."
        )
    return replace(found, cautions=(*cautions, *found.cautions))


def _settle_degrees(
    size: int, seen: SeenLayout, given: dict[str, int], shards: int | None
) -> dict[str, int]:
    """Return the stated degrees. One that does not fit beside those before it is passed over."""
    degrees: dict[str, int] = {}

    def take(name: str, value: int | None) -> None:
        if not value or name in degrees:
            return
        trial = {**degrees, name: value}
        # Ranks that average their gradients hold the same part of the model.
        parts = trial.get("tp", 1) * trial.get("pp", 1) * (seen.gradient_ranks or 1)
        if size % math.prod(trial.values()) == 0 and size % parts == 0:
            degrees[name] = value

    for name in _SPLITS:
        if seen.stated.get(name, 1) > 1:
            take(name, seen.stated[name])
    take("dp", shards)
    take("dp", seen.stated.get("dp"))
    if seen.gradient_ranks:  # They include the context-parallel ranks.
        take("cp", given.get("cp"))
        take("dp", seen.gradient_ranks // degrees.get("cp", 1))
    for name in (*_SPLITS, "dp"):
        take(name, given.get(name))
    return degrees


def _complete(job: Job, seen: SeenLayout, degrees: dict[str, int], left: int) -> Replicas:
    """Place the factor `left` of the job's size, which no statement accounts for, by evidence."""
    rank, batches, source = _first(job), _different_batches(job), "By its own statement"
    if "dp" not in degrees:
        dp: int | str = left
        # Otherwise nothing suggests a torch model that is split.
        if seen.has_process_group and _gradient_bytes(rank):
            dp = _infer_replicas(rank, seen, degrees, batches, left)
        if isinstance(dp, str):
            caution = (
                f"The job does not state its layout, and {dp}. So its work is not known: pass "
                "--layout, such as tp=2 or dp=2."
            )
            return Replicas(None, cautions=(caution,))
        degrees, left, source = {**degrees, "dp": dp}, left // dp, "Judging by its first batches"
    count = degrees["dp"]
    if left == 1:
        # Equal batches from a sampler that shards are only synthetic data.
        is_sharded = (loader_of(job).replicas or 1) >= count
        repeats = _repeats(batches, count) if seen.has_process_group and not is_sharded else ()
        return Replicas(count, Layout(**degrees), cautions=repeats)
    shared = f"{source}, the job's {job.world_size:,} ranks share {_batches(count)} in a step."
    if (seen.gradient_ranks or 1) > count * degrees.get("cp", 1):
        return Replicas(
            count, cautions=(f"{shared} How they split it is not known: pass --layout.",)
        )
    name = "pp" if "pp" not in degrees and _in_every_step(rank, ("send", "recv")) else "tp"
    layout = Layout(**{**degrees, name: degrees.get(name, 1) * left})
    caution = f"{shared} The layout {layout} is inferred from that: pass --layout to state it."
    return Replicas(count, layout, cautions=(caution,))


def _infer_replicas(
    rank: Rank, seen: SeenLayout, splits: dict[str, int], batches: int | None, most: int
) -> int | str:
    """Return the number of replicas, or why the evidence cannot tell them from a model's parts."""
    averages, talks = _reduces_gradients(rank), _in_every_step(rank, schema.OPERATIONS)
    if batches and batches < most and not splits:
        # A small model's activations can be just as large as its gradients, so those prove nothing.
        if talks and not averages and most % batches == 0:
            return batches
        return "its ranks read the same batches, either as replicas or as parts of one model"
    if averages:
        return most
    if "pp" not in splits and _in_every_step(rank, _HANDOVERS):
        return "its ranks hand tensors to one another in every step, as the parts of a model do"
    if talks and not (batches or splits or seen.has_other_channel):
        return "its ranks were seen neither to read different batches nor to average gradients"
    return most


def _repeats(batches: int | None, dp: int) -> tuple[str, ...]:
    if not batches or batches >= dp:
        return ()
    return (
        f"The {dp:,} replicas read the same batches: they began with {_batches(batches)} between "
        "them. Each replica's samples are counted, as in a benchmark. For real training, shard "
        "the data, as with a DistributedSampler.",
    )


def _batches(count: int) -> str:
    return "one batch" if count == 1 else f"{count:,} different batches"


def _different_batches(job: Job) -> int | None:
    """Return how many different first batches the ranks read, or None unless all were seen."""
    prints = Counter(rank.info.work.fingerprint for rank in job.ranks.values())
    if None in prints:
        return None
    if len(prints) == len(job.ranks) or len(set(prints.values())) > 1:
        return job.world_size  # Groups of unequal size are chance.
    return None if job.absent_ranks else len(prints)


def _never_communicate(job: Job, seen: SeenLayout) -> bool:
    states_peers = max(seen.gradient_ranks or 1, *(seen.stated.get(n, 1) for n in _SPLITS)) > 1
    if states_peers or seen.has_other_channel:
        return False
    if not seen.has_process_group:
        return True
    # The totals of collectives are complete only once a rank has finished.
    return all(
        rank.status == schema.FINISHED
        and rank.info.time_devices is not None
        and count_steps(rank) > _UNSEEN_STEPS
        and _trains_in_silence(rank)
        for rank in job.ranks.values()
    )


def _trains_in_silence(rank: Rank) -> bool:
    """Return whether a rank's calls are only set-up, sections, and a few single numbers."""
    calls, pauses = rank.tables["collectives"], rank.tables["pauses"]
    kept = count_rows(calls)
    if kept < sum(count for _, count, _ in _calls(rank, schema.OPERATIONS, scalars=True)):
        return False  # Only a job that calls all the time has its calls thinned out.
    begun, ended = (
        np.sort(pauses[edge]).searchsorted(calls["start_ns"]) for edge in ("start_ns", "end_ns")
    )
    in_training = (begun == ended) & (calls["start_ns"] >= rank.tables["steps"]["start_ns"][0])
    sizes = calls["size_bytes"][in_training]
    return bool((sizes <= _SCALAR_BYTES).all()) and len(sizes) < count_steps(rank) - _UNSEEN_STEPS


def _calls(rank: Rank, operations: tuple[str, ...], *, scalars: bool = False) -> list[list[int]]:
    """Return the size of a call, the calls and their bytes, for each kind of these operations."""
    return [
        row[2:5]
        for row in rank.info.collective_totals
        if schema.OPERATIONS[row[1]] in operations and (scalars or row[2] > _SCALAR_BYTES)
    ]


def _in_every_step(rank: Rank, operations: tuple[str, ...]) -> bool:
    calls = sum(count for _, count, _ in _calls(rank, operations))
    return calls >= max(count_steps(rank) - _UNSEEN_STEPS, 1)


def _reduces_gradients(rank: Rank) -> bool:
    """Return whether the rank reduces as many bytes as its gradients hold, step after step."""
    steps, total = count_steps(rank), sum(size for _, _, size in _calls(rank, _REDUCTIONS))
    rounds = total / _gradient_bytes(rank)
    least, most = max(steps - _UNSEEN_STEPS, 1), steps * (1 + _BYTES_TOLERANCE)
    # Once a step, once a batch, or once a step at half the precision.
    return any(least <= rounds / each <= most for each in (1, rank.info.work.batches or 1, 0.5))


def _gradient_bytes(rank: Rank) -> int:
    return rank.info.layout.gradient_bytes if rank.info.layout else 0


def _first(job: Job) -> Rank:
    return next(iter(job.ranks.values()))
