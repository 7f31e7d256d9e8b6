"""How much memory a job needed, and whether it ran out."""

from __future__ import annotations

from dataclasses import dataclass

from scalability_profiling.shared.job.data import Job


@dataclass(frozen=True)
class Memory:
    """The memory of a run's fullest GPU or, on CPUs, of its largest rank. None means not known."""

    peak_bytes: float | None = None
    #: What that GPU holds. Always None on CPUs.
    capacity_bytes: float | None = None
    on_gpu: bool = True
    #: Whether the job failed for lack of memory.
    ran_out: bool = False


def gather_memory(job: Job) -> Memory:
    """Work out a job's memory from its ranks' readings."""
    return Memory()
