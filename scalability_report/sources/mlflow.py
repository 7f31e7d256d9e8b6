"""Read a study from an MLflow experiment, whoever wrote its runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from scalability_profiling.errors import InputError
from scalability_profiling.shared import schema
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.job.data import Job, check_version
from scalability_profiling.shared.job.summary import DETAIL_TABLES, UNUSED_TABLES
from scalability_profiling.shared.store.base import PARENT_TAG, Store, StoredRun
from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.settings import workspace
from scalability_profiling.shared.wording import listing, suggest
from scalability_report.model import Exclusion, NoRunsError, Records, Run, assemble
from scalability_report.sources.attempts import JobAttempt, join_attempts
from scalability_report.sources.imported import IMPORT_TAG, read_imported
from scalability_report.sources.itwinai.layout import Family, find_families, is_worker
from scalability_report.sources.itwinai.logged import fetch_jobs
from scalability_report.sources.itwinai.runs import to_runs
from scalability_report.sources.metrics import MetricKeys, check_keys, read_metric_runs
from scalability_report.sources.recorded import read_attempt
from scalability_report.sources.selection import RunNames, select_runs

#: A callback that takes the number of runs read so far, and the number of all runs.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class ChosenRuns:
    """The runs that the user chose, grouped by what wrote them, and their open store."""

    store: Store
    by_id: dict[str, StoredRun]
    recorded: list[StoredRun]
    itwinai: list[Family]
    imported: list[StoredRun]
    others: list[StoredRun]


def read_mlflow(
    name: str,
    tracking_uri: str,
    run_names: RunNames,
    progress: Progress | None = None,
    keys: MetricKeys | None = None,
    *,
    brief: bool = False,
) -> Records:
    """Read the runs of the experiment `name`, and return them validated.

    `brief` is quicker, for a caller that does not ask where the time went.
    """
    keys = keys or MetricKeys()
    with open_experiment(name, tracking_uri, run_names, keys.metric) as experiment:
        store, others = experiment.store, experiment.others
        if keys != MetricKeys():
            check_keys(keys, list(experiment.by_id.values()))
        elif not (experiment.recorded or experiment.itwinai or experiment.imported):
            try:
                check_keys(keys, list(experiment.by_id.values()))
            except InputError as error:
                raise NoRunsError(f"Neither Recorder nor itwinai wrote “{name}”. {error}") from None
        usable = [run for run in others if keys.metric in run.metric_keys]
        workers = sum(len(family.workers) for family in experiment.itwinai)
        advance = _counter(len(experiment.recorded) + workers + len(usable), progress)
        found = join_attempts(_read_attempts(store, experiment.recorded, advance, brief=brief))
        found += to_runs(fetch_jobs(store, experiment.itwinai, advance))
        found += [read_imported(store, run) for run in experiment.imported]
        histories = {}
        for run_id, history in store.histories(usable, keys.metric or "") if usable else ():
            histories[run_id] = history
            advance(1)
        scored = [run for run in usable if keys.quality_metric in run.metric_keys]
        qualities = dict(store.histories(scored, keys.quality_metric or "")) if scored else {}
        found += read_metric_runs(usable, histories, experiment.by_id, keys, qualities)
    reason = (
        f"it lacks the metric {keys.metric}"
        if keys.metric
        else "it was not recorded by Recorder or itwinai; --time-metric reads other runs"
    )
    found += [
        Exclusion(r.name, reason, r.run_id) for r in others if keys.metric not in r.metric_keys
    ]
    return assemble(name, "MLflow", found)


@contextlib.contextmanager
def open_experiment(
    name: str, tracking_uri: str, run_names: RunNames, metric: str | None = None
) -> Iterator[ChosenRuns]:
    """Open the store, and yield the chosen runs of the experiment `name`.

    A run that has `metric` is read by that metric, even if itwinai wrote it.
    """
    with contextlib.closing(open_store(tracking_uri)) as store:
        stored = store.runs(find_experiment(store, name, tracking_uri))
        if not stored:
            raise NoRunsError(
                f"The experiment “{name}” has no runs. If jobs have run, publish them with "
                "`scalability sync`."
            )
        stored.sort(key=lambda run: (run.start_ms, run.run_id))
        by_id = {run.run_id: run for run in stored}
        named = {run.run_id for run in stored if metric in run.metric_keys}
        taken = {by_id[run_id].tags.get(PARENT_TAG, run_id) for run_id in named}
        parents = {run.tags.get(PARENT_TAG) for run in stored}
        workers, singles = [], []
        for run in stored:
            if schema.TAG_JOB_ID in run.tags or run.run_id in named:
                singles.append(run)
            elif is_worker(run):
                workers += [] if run.tags.get(PARENT_TAG) in taken else [run]
            elif run.run_id not in parents:
                singles.append(run)
        jobs: list[StoredRun | Family] = [*singles, *find_families(workers, by_id)]
        chosen = select_runs(
            jobs, run_names, lambda j: j.names if isinstance(j, Family) else (j.name, j.run_id)
        )
        singles = [job for job in chosen if isinstance(job, StoredRun)]
        yield ChosenRuns(
            store,
            by_id,
            recorded=[run for run in singles if schema.TAG_JOB_ID in run.tags],
            itwinai=[job for job in chosen if isinstance(job, Family)],
            imported=[run for run in singles if IMPORT_TAG in run.tags],
            others=[run for run in singles if not {schema.TAG_JOB_ID, IMPORT_TAG} & {*run.tags}],
        )


def find_experiment(store: Store, name: str, tracking_uri: str) -> str:
    """Return the id of the experiment `name`. Raises InputError if it is missing or deleted."""
    found = store.experiment(name)
    if found is None and (elsewhere := store.workspaces_with(name)):
        raise InputError(
            f"The experiment “{name}” is not in the workspace “{workspace()}”, but in "
            f"{listing(f'“{other}”' for other in elsewhere)}. Set MLFLOW_WORKSPACE to choose."
        )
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


def read_recorded(
    store: Store, runs: list[StoredRun], advance: Callable[[float], None]
) -> list[Run | Exclusion]:
    """Return a run or an exclusion for each run that `Recorder` wrote, without joining any."""
    found = _read_attempts(store, runs, advance, brief=False)
    return [one.run if isinstance(one, JobAttempt) else one for one in found]


def _read_attempts(
    store: Store, runs: list[StoredRun], advance: Callable[[float], None], *, brief: bool
) -> list[JobAttempt | Exclusion]:
    """Read runs that `Recorder` wrote, in parallel."""
    # Publishers on two nodes can each create a run for one job. It is still one job.
    originals: dict[str, StoredRun] = {}
    for run in sorted(runs, key=lambda run: (run.status != schema.FINISHED, run.run_id)):
        originals.setdefault(run.tags[schema.TAG_JOB_ID], run)
    skip = DETAIL_TABLES if brief else UNUSED_TABLES

    def read(run: StoredRun) -> JobAttempt | Exclusion:
        if originals[run.tags[schema.TAG_JOB_ID]] is not run:
            return Exclusion(run.name, "it is a second copy of another run's job", run.run_id)
        result = read_attempt(
            lambda: load_job(store, run, skip), run.name, run.run_id, run.status, brief=brief
        )
        if isinstance(result, JobAttempt):
            return result
        store.forget(run)
        if run.status != schema.FINISHED:
            reason = f"its status is {run.status}; {result.reason}"
            result = Exclusion(run.name, reason, run.run_id, kind="unfinished")
        return result.at(run.params.get("strategy"), run.params.get("world_size"))

    found = []
    pool = ThreadPoolExecutor(store.parallel_reads)
    try:
        for result in pool.map(read, runs):
            found.append(result)
            advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def load_job(store: Store, run: StoredRun, skip: Collection[str] = ()) -> Job:
    """Read a recorded job from its run's artifacts, without the tables in `skip`."""
    from scalability_profiling.shared.job.artifacts import (  # It imports pyarrow.
        read_artifacts,
        tables_folder,
    )

    check_version(run.tags.get(schema.TAG_FORMAT, schema.FORMAT_VERSION))
    folder = tables_folder(run.tags)
    job = read_artifacts(lambda name: store.artifact(run, f"{folder}/{name}"), skip)
    exit_ns = run.tags.get(schema.TAG_EXIT, "")
    return replace(job, exit_ns=int(exit_ns)) if exit_ns.isdecimal() else job


def _counter(total: int, progress: Progress | None) -> Callable[[float], None]:
    """Return a function that adds up fractions of runs, and tells `progress` of each whole one."""
    done = 0.0

    def advance(runs: float) -> None:
        nonlocal done
        done += runs
        if progress and int(done) > int(done - runs):
            progress(int(done), total)

    return advance
