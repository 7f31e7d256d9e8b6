"""Read a study from an MLflow experiment."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from scalability_profiling import schema
from scalability_profiling.errors import InputError
from scalability_profiling.job.artifacts import read_artifacts
from scalability_profiling.job.data import Job, check_version
from scalability_profiling.tracking import redact
from scalability_report.sources.recorded import read_recorded_run
from scalability_report.sources.selection import RunNames, select_runs
from scalability_report.sources.stores import open_store
from scalability_report.sources.stores.base import Store, StoredRun
from scalability_report.study import Exclusion, Records, Run, assemble
from scalability_report.wording import suggest

#: Told the number of runs read so far, and of all runs.
Progress = Callable[[int, int], None]


def read_mlflow(
    experiment: str, tracking_uri: str, run_names: RunNames, progress: Progress | None = None
) -> Records:
    with contextlib.closing(open_store(tracking_uri)) as store:
        stored = store.runs(find_experiment(store, experiment, tracking_uri))
        if not stored:
            raise InputError(
                f"The experiment “{experiment}” has no runs. If jobs have run, publish them with "
                "`scalability sync`."
            )
        stored.sort(key=lambda run: (run.start_ms, run.run_id))
        chosen = select_runs(stored, run_names, lambda run: (run.name, run.run_id))
        found = _read_recorded(store, chosen, progress)
    return assemble(experiment, "MLflow", found)


def find_experiment(store: Store, name: str, tracking_uri: str) -> str:
    found = store.experiment(name)
    if found is None:
        names = [experiment.name for experiment in store.experiments() if not experiment.deleted]
        raise InputError(
            f"There is no experiment named “{name}” in {redact(tracking_uri)}. "
            + suggest(name, names, "experiments")
        )
    if found.deleted:
        raise InputError(
            f"The experiment “{name}” is deleted. Restore it with "
            f"`mlflow experiments restore -x {found.experiment_id}`."
        )
    return found.experiment_id


def _read_recorded(
    store: Store, runs: list[StoredRun], progress: Progress | None
) -> list[Run | Exclusion]:
    # Publishers on two nodes can each create a run for one job. It is still one job.
    originals: dict[str | None, StoredRun] = {}
    for run in sorted(runs, key=lambda run: (run.status != schema.FINISHED, run.run_id)):
        originals.setdefault(run.tags.get(schema.TAG_JOB_ID), run)

    def read(run: StoredRun) -> Run | Exclusion:
        job_id = run.tags.get(schema.TAG_JOB_ID)
        if job_id is None:
            return Exclusion(run.name, "it was not recorded by Recorder", run.run_id)
        if originals[job_id] is not run:
            return Exclusion(run.name, "it is a second copy of another run's job", run.run_id)
        result = read_recorded_run(lambda: _load(store, run), run.name, run.run_id, run.status)
        if isinstance(result, Exclusion) and run.status != schema.FINISHED:
            return Exclusion(run.name, f"its status is {run.status}; {result.reason}", run.run_id)
        return result

    found = []
    pool = ThreadPoolExecutor(store.parallel_reads)
    try:
        for result in pool.map(read, runs):
            found.append(result)
            if progress:
                progress(len(found), len(runs))
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def _load(store: Store, run: StoredRun) -> Job:
    check_version(run.tags.get(schema.TAG_FORMAT, schema.FORMAT_VERSION))
    return read_artifacts(lambda name: store.artifact(run, f"{schema.ARTIFACT_FOLDER}/{name}"))
