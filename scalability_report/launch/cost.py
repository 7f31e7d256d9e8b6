"""Work out the most that the rest of a study can cost, from its time limits."""

from __future__ import annotations

from collections.abc import Sequence

from scalability_profiling.shared.wording import counted
from scalability_report.launch import sbatch
from scalability_report.launch.spec import PlannedJob, Spec


def describe_cost(spec: Spec, jobs: Sequence[PlannedJob], most_jobs: int) -> str:
    """Return a sentence on the cost, if up to `most_jobs` of these jobs run to their limits."""
    gpus_per_node = spec.slurm.gpus_per_node
    sizes = sorted((job.workers for job in jobs), reverse=True)[:most_jobs]
    held = [_units_held(spec, size) for size in sizes]
    count = len(sizes)
    if spec.allocation:  # All its nodes are paid for, whichever size runs.
        per_node = gpus_per_node or spec.slurm.workers_per_node or 1
        held, limit_s = [spec.allocation.nodes * per_node] * count, spec.timeout_s
    elif spec.launcher != "slurm":
        limit_s = spec.timeout_s
    else:
        limit_s = sbatch.time_limit_s(spec)
        held = [_units_held(spec, spec.largest_size)] if spec.one_allocation else held
    unit = "GPU-hours" if gpus_per_node else "worker-hours (GPU-hours, with a GPU for each worker)"
    if limit_s is None:
        flag = "--time" if spec.launcher == "slurm" and not spec.allocation else "--timeout"
        return f"Nothing limits the cost. With {flag}, this gives the most GPU-hours."
    what = "the allocation runs" if len(held) < count else f"{counted(count, 'job')} run"
    what = "the job runs" if count == 1 else what
    hours = float(f"{sum(held) * limit_s / 3600:.3g}")
    return f"At most {hours:,.10g} {unit}, if {what} to the time limit."


def _units_held(spec: Spec, workers: int) -> int:
    """Return the GPUs, or else the workers' places, that a job of this size is charged for."""
    slurm = spec.slurm
    if spec.launcher != "slurm" or not (layout := slurm.layout(workers)):
        return workers
    whole_node = slurm.gpus_per_node or slurm.workers_per_node
    return layout[0] * (whole_node if slurm.exclusive and whole_node else layout[1])
