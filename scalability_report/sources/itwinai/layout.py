"""Find itwinai's jobs among an experiment's runs.

A job is a parent run with a child for each rank that logs. With Ray the parent is a trial, which
is itself the child of a tuning run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scalability_profiling.shared import schema
from scalability_profiling.shared.store.base import PARENT_TAG, StoredRun, ancestors_of

EPOCH_TIME = "epoch_time_s"
POWER = "gpu_power_W"
UTILIZATION = "gpu_utilization_percent"


@dataclass(frozen=True)
class Family:
    """The MLflow runs that make up one itwinai job."""

    run_id: str
    #: The parent first.
    ancestors: tuple[StoredRun, ...]
    workers: tuple[StoredRun, ...]

    @property
    def name(self) -> str:
        return "/".join(run.name for run in reversed(self.ancestors)) or self.workers[0].name

    @property
    def names(self) -> list[str]:
        """Every name and id by which a user may ask for the job, its usual name first."""
        runs = self.ancestors[::-1] or self.workers
        return [*(run.name for run in runs), self.name, self.run_id, *(run.run_id for run in runs)]

    @property
    def is_orphan(self) -> bool:
        """Whether a run above the workers was deleted, which leaves its children active."""
        return PARENT_TAG in (self.ancestors or self.workers)[-1].tags

    @property
    def status(self) -> str:
        """The worst status among the job's runs."""
        statuses = {run.status for run in self.workers}
        # A parent is closed when the job starts or never, so only its failure says anything.
        statuses |= {run.status for run in self.ancestors[:1]} & {schema.FAILED, schema.KILLED}
        worst: list[str] = [
            status for status in (schema.FAILED, schema.KILLED) if status in statuses
        ]
        return (worst or sorted(statuses - {schema.FINISHED}) or [schema.FINISHED])[0]


def is_worker(run: StoredRun) -> bool:
    """Return whether one rank of an itwinai job logged this run."""
    if "global_world_size" in run.params:
        return "global_rank" in run.params or EPOCH_TIME in run.metric_keys
    return PARENT_TAG in run.tags and run.name.startswith("worker_")


def find_families(workers: Sequence[StoredRun], by_id: Mapping[str, StoredRun]) -> list[Family]:
    """Group the ranks' runs into jobs. `workers` must be sorted by their start time."""
    jobs: dict[tuple[object, ...], list[StoredRun]] = {}
    attempts: Counter[tuple[object, ...]] = Counter()
    for run in workers:
        # A parent can be used again, by another size or by another attempt.
        setting = (run.params.get(key) for key in ("strategy", "global_world_size"))
        job = (run.tags.get(PARENT_TAG, run.run_id), *setting)
        attempts[job, run.params.get("global_rank")] += 1
        jobs.setdefault((*job, attempts[job, run.params.get("global_rank")]), []).append(run)
    uses = Counter(job[0] for job in jobs)
    return [
        Family(
            str(job[0]) if uses[job[0]] == 1 else runs[0].run_id,
            tuple(ancestors_of(runs[0], by_id)),
            tuple(runs),
        )
        for job, runs in jobs.items()
    ]
