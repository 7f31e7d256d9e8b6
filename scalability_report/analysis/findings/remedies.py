"""What to try against communication, in words that fit how the job splits its model."""

from __future__ import annotations

from scalability_report.analysis.pipelines import has_pipeline
from scalability_report.analysis.scaling import Point

#: For each way of splitting: what helps against large messages, and against small ones.
_REMEDIES = {
    "tensor": (
        "Tensor parallelism communicates in every layer: keep its ranks within a node, or lower "
        "its size if the model still fits.",
        "Raise the micro-batch, or lower the tensor-parallel size if the model still fits.",
    ),
    "context": (
        "Keep the context-parallel ranks within a node, or use fewer if the sequence still fits.",
        "Use fewer context-parallel ranks if the sequence still fits.",
    ),
    "expert": (
        "Keep the expert-parallel ranks within a node, or use fewer if the experts still fit.",
        "Raise the micro-batch, or use fewer expert-parallel ranks if the experts still fit.",
    ),
    "pipeline": (
        "Cut the pipeline where the activations are smallest, and send them in 16 bits.",
        "Each hand-over between stages pays a latency: use larger micro-batches or fewer stages.",
    ),
    "sharded": (
        "Raise the micro-batch, shard within a node only (hybrid sharding), or keep the gathered "
        "parameters for the backward pass if they fit.",
        "Shard in larger units, such as whole blocks, and raise the micro-batch.",
    ),
    "replicated": (
        "Accumulate gradients under no_sync(), raise the batch per rank or send 16-bit gradients.",
        "Put small tensors together into one call, raise DDP's bucket_cap_mb, and reduce metrics "
        "less often.",
    ),
    "other replicas": (
        "Raise each replica's batch, so that gradients are averaged less often.",
        "Average the replicas' gradients in a few large calls.",
    ),
}


def fewer_transfers(point: Point) -> str:
    """Return sentences on how the point could move fewer bytes for its work."""
    return " ".join(_REMEDIES[split][0] for split in _splits(point))


def larger_messages(point: Point) -> str:
    """Return sentences on how the point could make fewer and larger calls."""
    return " ".join(_REMEDIES[split][1] for split in _splits(point))


def _splits(point: Point) -> list[str]:
    layout = point.layout
    if layout is None:
        return ["pipeline" if has_pipeline(point) else "replicated"]
    sizes = {"tensor": layout.tp, "context": layout.cp, "expert": layout.ep, "pipeline": layout.pp}
    splits = [name for name, size in sizes.items() if size > 1]
    if layout.dp > 1 and layout.zero == 3:
        return [*splits, "sharded"]
    if not (splits or layout.zero):
        return ["replicated"]
    return [*splits, "other replicas"] if layout.dp > 1 or not splits else splits
