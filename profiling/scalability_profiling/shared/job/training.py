"""What a job trained: its model, its tokens and its FLOPs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.info.model import Precision as Precision
from scalability_profiling.shared.job.info.model import SeenModel
from scalability_profiling.shared.layout import Layout

_CONVENTION = (
    "matrix products, convolutions and attention without recomputation, with attention in full "
    "even if causal (6N + 12·L·h·s a token, where N leaves out embeddings that are only looked up)"
)


@dataclass(frozen=True)
class Training:
    """The model and the work of one run. None means not known."""

    #: Of the whole model, however it is sharded.
    parameters: int | None = None
    #: How many of those may be counted twice, because pipeline stages hold copies of a tied layer.
    copied_parameters: int = 0
    #: That of the matrix products, which decides a GPU's peak.
    precision: Precision | None = None
    #: In tokens. None also where it varies from batch to batch.
    sequence_length: int | None = None
    #: Over all ranks, with work that several of them share counted once.
    tokens_per_step: float | None = None
    #: Model FLOPs, forward and backward, without recomputation. A source gives one of the three.
    flops_per_step: float | None = None
    flops_per_token: float | None = None
    flops_per_s: float | None = None
    #: The MFU that the source itself states, from 0 to 1.
    stated_mfu: float | None = None
    #: Completes "FLOPs are ...": where the count comes from, and by which convention.
    flops_source: str | None = None
    #: Completes "FLOPs were not counted: ...". It names the operators that a count lacks.
    flops_reason: str | None = None
    #: The script's arguments, with secrets masked.
    arguments: tuple[str, ...] = ()


def gather_training(job: Job, facts: JobFacts) -> Training:
    """Work out what a job trained, from what its ranks saw and what the user stated."""
    info = job.info
    seen = [rank.info.model for rank in job.ranks.values() if rank.info.model]
    layout = facts.layout
    if layout is None and (job.world_size == 1 or facts.independent):
        layout = Layout(dp=job.world_size)
    parameters = tokens = length = None
    copied = 0
    if layout and seen and (layout.pp == 1 or len(seen) == job.world_size):
        parameters = _parameters(seen, layout)
        copied = _copied_parameters(seen, layout) if parameters else 0
        tokens, length = _tokens(seen, layout, facts.global_batch_size)
    flops, source, reason = info.flops_per_step, None, None
    if flops:
        source = "as stated with --flops-per-step"
    elif seen and (reason := _why_no_flops(seen, layout, job.world_size)):
        reason += "; state them with --flops-per-step"
    elif seen and layout:
        flops, source = _flops(seen, layout)
    return Training(
        parameters=parameters,
        copied_parameters=copied,
        precision=next((model.precision for model in seen if model.precision), None),
        sequence_length=length,
        tokens_per_step=info.tokens_per_step or tokens,
        flops_per_step=flops,
        flops_source=source,
        flops_reason=reason,
        arguments=tuple(seen[0].arguments) if seen else (),
    )


def _has_unmarked_shards(seen: list[SeenModel], layout: Layout) -> bool:
    """Return whether the script splits its weights by hand, so that no rank knows which."""
    return layout.tp > 1 and not any(model.tensor_parallel for model in seen)


def _parameters(seen: list[SeenModel], layout: Layout) -> int | None:
    found = [model for model in seen if model.parameters is not None]
    hides_experts = layout.ep > 1 and not any(m.expert_parameters or m.dtensors for m in seen)
    lacks_stage = layout.pp > 1 and len(found) < len(seen)
    if not found or lacks_stage or hides_experts or _has_unmarked_shards(seen, layout):
        return None
    sizes = [
        (m.parameters or 0) + m.shard_parameters * layout.tp + m.expert_parameters * layout.ep
        for m in found
    ]
    if layout.ranks_per_replica == 1 and len(set(sizes)) > 1:
        return None  # The ranks hold different parts, in a way that the layout does not tell.
    return round(fmean(sizes) * layout.pp)


def _copied_parameters(seen: list[SeenModel], layout: Layout) -> int:
    """Return the sum, over later stages, of the largest layer that may copy one of the first."""
    if layout.pp == 1:
        return 0
    first = {tuple(shape) for layer in seen[0].layers for shape in layer}
    largest = [
        max(
            (sum(math.prod(s) for s in layer if tuple(s) in first) for layer in m.layers), default=0
        )
        * (layout.tp if m.shard_parameters else 1)
        for m in seen
    ]
    return max(round(fmean(largest) * layout.pp) - largest[0], 0)


def _tokens(
    seen: list[SeenModel], layout: Layout, global_batch_size: int | None
) -> tuple[float | None, int | None]:
    """Return a step's tokens and their sequence length. In a pipeline, one stage embeds them."""
    embedding = [model for model in seen if model.tokens]
    if not embedding:
        return None, None
    tokens = fmean(model.mean_tokens for model in embedding) * layout.dp * layout.cp
    lengths = {length * layout.cp for model in embedding for length in model.lengths}
    is_even = len({count for model in embedding for count in model.tokens}) == 1
    if not lengths and is_even and global_batch_size and tokens % global_batch_size == 0:
        lengths = {int(tokens) // global_batch_size}  # It was unclear which dimension is time.
    return tokens, lengths.pop() if len(lengths) == 1 else None


def _why_no_flops(seen: list[SeenModel], layout: Layout | None, world_size: int) -> str | None:
    if uncounted := next((model for model in seen if not model.counts), None):
        return uncounted.flops_reason or "a rank counted no step"
    if layout is None:
        return "it is not known which ranks share their work, which --layout settles"
    if layout.pp > 1 and len(seen) < world_size:
        return "some ranks of the pipeline left no record"
    if _has_unmarked_shards(seen, layout):
        return "ranks share a batch, and their weights do not say how they split its work"
    if layout.cp > 1:
        return "under context parallelism, each rank sees only a part of attention"
    return None


def _flops(seen: list[SeenModel], layout: Layout) -> tuple[float, str]:
    """Return the FLOPs of a step of the whole job, and where they come from."""
    means, varies = [], False
    for model in seen:
        counts = [count.own_flops + count.repeated_flops / layout.tp for count in model.counts]
        means.append(fmean(counts))
        varies |= len(set(counts)) > 1 or len(set(model.tokens)) > 1
    flops = fmean(means) * layout.world_size
    embedding = [model for model in seen if model.tokens]
    counted_tokens = sum(fmean(count.tokens for count in model.counts) for model in embedding)
    if varies and counted_tokens:
        flops *= sum(model.mean_tokens for model in embedding) / counted_tokens
    if varies:
        return (
            flops,
            f"an estimate, as steps differ: a count scaled to the mean step, of {_CONVENTION}",
        )
    return flops, f"counted in an early step: {_CONVENTION}"
