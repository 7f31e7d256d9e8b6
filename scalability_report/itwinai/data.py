"""itwinai's readers: an experiment's measurements as DataFrames, from its runs and from ours.

Empty or no `run_names` means all runs. A reader gives None where there is no data, and raises
InputError, a ValueError, for an unknown experiment or run. Failed, running and damaged jobs are
left out and logged. Every frame also has `job_id`, which tells repeats apart.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scalability_profiling.shared.job.cards import find_cards
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.readings import gpu_samples
from scalability_profiling.shared.job.summary import summarise_job
from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.store.base import History, history_of, last_per_step
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.itwinai.utils import check_contains_columns
from scalability_report.model import Exclusion, NoRunsError, Run
from scalability_report.sources.itwinai.layout import EPOCH_TIME, POWER, UTILIZATION
from scalability_report.sources.itwinai.logged import PROFILE_COLUMNS, LoggedJob, fetch_jobs
from scalability_report.sources.itwinai.runs import to_runs
from scalability_report.sources.mlflow import load_job, open_experiment, read_recorded

if TYPE_CHECKING:
    from mlflow import MlflowClient

__all__ = [
    "read_epoch_time_from_mlflow",
    "read_gpu_metrics_from_mlflow",
    "read_profiling_data_from_mlflow",
]

_LOG = logging.getLogger("scalability_report")

Frames = Iterator[pd.DataFrame]


def read_epoch_time_from_mlflow(
    mlflow_client: MlflowClient, experiment_name: str, run_names: list[str] | None = None
) -> pd.DataFrame | None:
    """Return a row per epoch, warm-up included, with its time in seconds.

    The columns are `metric_name, sample_idx, timestamp, value` and the run's params.
    """
    return _read(mlflow_client, experiment_name, run_names, _epoch_frames)


def read_gpu_metrics_from_mlflow(
    mlflow_client: MlflowClient, experiment_name: str, run_names: list[str] | None = None
) -> pd.DataFrame | None:
    """Return a row per sample of a GPU's power (W) or utilisation (%).

    The columns are `metric_name, sample_idx, timestamp, value` and the run's params.
    """
    return _read(mlflow_client, experiment_name, run_names, _gpu_frames)


def read_profiling_data_from_mlflow(
    mlflow_client: MlflowClient,
    experiment_name: str,
    run_names: list[str] | None = None,
    expected_columns: Iterable[str] | None = None,
) -> pd.DataFrame | None:
    """Return the profiler's averages in µs. For our runs, each row is a part of the breakdown."""
    frame = _read(mlflow_client, experiment_name, run_names, _profile_frames)
    if frame is not None and expected_columns is not None:
        check_contains_columns(frame, expected_columns)
    return frame


def _read(
    client: MlflowClient,
    name: str,
    run_names: list[str] | None,
    frames_of: Callable[[Run, LoggedJob | Job], Frames],
) -> pd.DataFrame | None:
    frames: list[pd.DataFrame] = []
    try:
        with open_experiment(name, resolve_tracking_uri(client.tracking_uri), run_names) as found:
            logged = fetch_jobs(found.store, found.itwinai, lambda runs: None)
            pairs: list[tuple[Run | Exclusion, LoggedJob | None]] = [
                *zip(to_runs(logged), logged, strict=True),
                *(
                    (run, None)
                    for run in read_recorded(found.store, found.recorded, lambda runs: None)
                ),
            ]
            for run, job in pairs:
                if isinstance(run, Exclusion):
                    _LOG.warning("Excluded: %s: %s", run.run, run.reason)
                elif run.status != FINISHED:
                    _LOG.warning("Excluded: %s: its status is %s", run.name, run.status)
                else:
                    frames += frames_of(run, job or load_job(found.store, found.by_id[run.run_id]))
    except NoRunsError:
        return None
    frames = [frame for frame in frames if len(frame)]
    return pd.concat(frames, ignore_index=True) if frames else None


def _epoch_frames(run: Run, job: LoggedJob | Job) -> Frames:
    if isinstance(job, LoggedJob):
        for worker in job.workers:
            if EPOCH_TIME in worker.metrics:
                history = last_per_step(worker.metrics[EPOCH_TIME])
                yield _long(EPOCH_TIME, history, {**worker.run.params, "job_id": run.run_id})
    elif run.epochs:
        ends = zip(run.epochs, summarise_job(job).ended_ms, strict=True)
        history = history_of((epoch.number, at_ms, epoch.time_s) for epoch, at_ms in ends)
        yield _long(EPOCH_TIME, history, _params(run, 0))


def _gpu_frames(run: Run, job: LoggedJob | Job) -> Frames:
    about = {"job_id": run.run_id, "job_time_s": sum(e.time_s for e in run.epochs) or np.nan}
    if isinstance(job, LoggedJob):
        for worker in job.workers:
            for key in (key for key in (UTILIZATION, POWER) if key in worker.metrics):
                params = {"probing_interval": "1", **worker.run.params, **about}
                yield _long(key, np.unique(worker.metrics[key]), params)
        return
    ranks = list(job.ranks.values())
    cards = find_cards(ranks)
    for index, samples in gpu_samples(ranks):
        times_ms = ranks[index].info.started_ms + samples["time_ns"] // 10**6
        params = {
            **_params(run, ranks[index].number),
            **about,
            "gpu": samples["uuid"][0],
            "job_gpus": run.facts.gpus,
        }
        series = {UTILIZATION: samples["utilization_pct"]}
        if samples["uuid"][0] not in cards.second:
            # Readers multiply the mean power by the job's GPUs, so a card's is given per die.
            series[POWER] = samples["power_w"] / cards.gpus_per_reading()
        for key, values in series.items():
            history = history_of(zip(range(len(times_ms)), times_ms, values, strict=True))
            yield _long(key, history[np.isfinite(history["value"])], params)


def _profile_frames(run: Run, job: LoggedJob | Job) -> Frames:
    if isinstance(job, LoggedJob):
        rows: list[dict[str, Any]] = [row for rank in job.profiles() for row in rank]
    elif profile := summarise_job(job).profile:
        # Summing operators would count overlap twice. These names sort into the same three parts.
        parts_s = {
            "aten::(all computation)": profile.compute_s,
            "nccl:(exposed communication)": profile.exposed_comm_s,
            "exposed copies and idle time": profile.exposed_memory_s + profile.idle_s,
        }
        rows = [
            dict(
                zip(
                    PROFILE_COLUMNS,
                    (name, -1, s * 1e6, s * 1e6, f"{s:.6f}s", 1, run.strategy, run.world_size, 0),
                    strict=True,
                )
            )
            for name, s in parts_s.items()
        ]
    else:
        return
    frame = pd.DataFrame(rows)
    for column in set(frame.columns) & set(PROFILE_COLUMNS) - {
        "name",
        "strategy",
        "cuda_time_total_str",
    }:
        frame[column] = pd.to_numeric(frame[column], errors="coerce")
    yield frame.assign(job_id=run.run_id)


def _params(run: Run, rank: int) -> dict[str, Any]:
    """Return a recorded run's params under itwinai's names, all as text."""
    facts = {"batch_size": run.facts.batch_size} if run.facts.batch_size else {}
    named = {"global_world_size": run.world_size, "global_rank": rank, "probing_interval": 1}
    values = {**run.params, **facts, **named, "strategy": run.strategy, "job_id": run.run_id}
    return {key: str(value) for key, value in values.items()}


def _long(key: str, history: History, params: dict[str, Any]) -> pd.DataFrame:
    """Return a metric's history as a frame with a row per point and a column per param."""
    columns = {
        "metric_name": key,
        "sample_idx": history["step"],
        "timestamp": history["time_ms"],
        "value": history["value"],
    }
    return pd.DataFrame({**columns, **{k: v for k, v in params.items() if k not in columns}})
