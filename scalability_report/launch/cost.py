"""Work out the most that the rest of a study can cost, from its time limits."""

from __future__ import annotations

from collections.abc import Sequence

from scalability_profiling.shared.wording import counted
from scalability_report.launch import resources, sbatch
from scalability_report.launch.spec import PlannedJob, Spec


def describe_cost(spec: Spec, jobs: Sequence[PlannedJob], most_jobs: int) -> str:
    """Return a sentence on the cost, if up to `most_jobs` of these jobs run to their limits."""
    limit_s = sbatch.time_limit_s(spec) if spec.is_submitted else spec.timeout_s
    in_one = spec.one_allocation
    sizes = sorted((job.workers for job in jobs), reverse=True)[:most_jobs]
    if spec.allocation and (left_s := spec.allocation.time_left_s):
        in_one = limit_s is None or left_s < len(sizes) * limit_s
        limit_s = left_s if in_one else limit_s
    if limit_s is None:
        if spec.allocation:
            return "Only the allocation's own time limit bounds the cost."
        flag = "--time" if spec.is_submitted else "--timeout"
        return f"Nothing limits the cost. With {flag}, this gives the most GPU-hours."
    what = "the job runs" if len(sizes) == 1 else f"{counted(len(sizes), 'job')} run"
    if in_one:
        what, sizes = "the allocation runs", [sbatch.allocation_size(spec)]
    held = [_gpus_held(spec, size) or 0 for size in sizes]
    unit = "GPU-hours"
    if not all(held):
        held = [_places_held(spec, size) for size in sizes]
        unit = "worker-hours (GPU-hours, with a GPU for each worker)"
    hours = float(f"{sum(held) * limit_s / 3600:.3g}")
    sentence = f"At most {hours:,.10g} {unit}, if {what} to the time limit."
    if spec.is_submitted and spec.slurm.exclusive and not spec.slurm.layout(1):
        sentence += " Jobs hold whole nodes, though. Add --gpus-per-node to count their idle GPUs."
    return sentence


def _gpus_held(spec: Spec, workers: int) -> int | None:
    """Return the GPUs that a job of this size is charged for, or None if nothing states them."""
    if spec.is_submitted:
        return resources.gpus_held(spec.slurm, sbatch.requests(spec, workers))
    if not spec.slurm.gpus_per_node:
        return None
    # All nodes of an allocation are paid for, whichever size runs.
    return spec.allocation.nodes * spec.slurm.gpus_per_node if spec.allocation else workers


def _places_held(spec: Spec, workers: int) -> int:
    """Return the workers' places that a job of this size is charged for."""
    slurm = spec.slurm
    if spec.allocation:
        return spec.allocation.nodes * (slurm.workers_per_node or 1)
    if not (spec.is_submitted and (layout := slurm.layout(workers))):
        return workers
    nodes, per_node = layout
    return nodes * (slurm.workers_per_node or per_node) if slurm.exclusive else nodes * per_node
