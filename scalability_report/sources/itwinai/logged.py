"""Fetch what itwinai's jobs logged."""

from __future__ import annotations

import csv
import functools
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared.store.base import History, MissingArtifactError, Store, StoredRun
from scalability_report.decoding import decode_text
from scalability_report.sources.itwinai.layout import EPOCH_TIME, POWER, UTILIZATION, Family

PROFILE = "torch_profiling_averages/torch_profiling_averages.csv"
PROFILE_COLUMNS = (
    "name",
    "node_id",
    "self_cuda_time_total",
    "cuda_time_total",
    "cuda_time_total_str",
    "calls",
    "strategy",
    "num_gpus",
    "global_rank",
)

ProfileRow = dict[str, str]


@dataclass
class Worker:
    """The metrics and profiler averages that one rank logged."""

    run: StoredRun
    metrics: dict[str, History] = field(default_factory=dict)
    profile: list[ProfileRow] = field(default_factory=list)
    profile_fault: str | None = None


@dataclass(frozen=True)
class LoggedJob:
    """An itwinai job, with all that its ranks logged."""

    family: Family
    workers: tuple[Worker, ...]

    @functools.cached_property
    def params(self) -> dict[str, str]:
        runs = (*self.family.ancestors[::-1], self.workers[0].run)
        return {key: value for run in runs for key, value in run.params.items()}

    def profiles(self) -> list[list[ProfileRow]]:
        """Return the profile rows of each of this job's ranks, without duplicates.

        Ranks and jobs share a scratch file, so a run may have logged another's rows.
        """
        ranks: dict[str, list[ProfileRow]] = {}
        for worker in self.workers:
            found: dict[str, list[ProfileRow]] = {}
            for row in worker.profile:
                if row["num_gpus"] == self.params.get("global_world_size") and (
                    row["strategy"] == self.params.get("strategy")
                ):
                    found.setdefault(row["global_rank"], []).append(row)
            own = worker.run.params.get("global_rank")
            ranks.update({r: rows for r, rows in found.items() if r == own or r not in ranks})
        return list(ranks.values())


def fetch_jobs(
    store: Store, families: Sequence[Family], advance: Callable[[float], None]
) -> list[LoggedJob]:
    """Read each job's metrics and profiles from the store.

    `advance` is called with each fraction of a run that has been read.
    """
    workers = {run.run_id: Worker(run) for family in families for run in family.workers}
    for key in (EPOCH_TIME, POWER, UTILIZATION):
        runs = [worker.run for worker in workers.values() if key in worker.run.metric_keys]
        advance((len(workers) - len(runs)) / 4)
        for run_id, history in store.histories(runs, key):
            workers[run_id].metrics[key] = history
            advance(1 / 4)

    def read_profile(worker: Worker) -> None:
        try:
            worker.profile = _parse_profile(store.artifact(worker.run, PROFILE))
        except MissingArtifactError:
            pass
        except DamagedRunError as error:
            worker.profile_fault = str(error)
            store.forget(worker.run)

    pool = ThreadPoolExecutor(store.parallel_reads)
    try:
        for _ in pool.map(read_profile, workers.values()):
            advance(1 / 4)
    finally:
        pool.shutdown(cancel_futures=True)
    return [LoggedJob(f, tuple(workers[run.run_id] for run in f.workers)) for f in families]


def _parse_profile(data: bytes) -> list[ProfileRow]:
    try:
        rows = list(csv.DictReader(io.StringIO(decode_text(data), newline="")))
        for row in rows:
            if None in row or None in row.values():
                raise ValueError("a row is cut short or spliced")
            float(row["self_cuda_time_total"] or 0)
            row["name"], row["strategy"], row["num_gpus"], row["global_rank"]
    except (csv.Error, KeyError, ValueError) as error:
        cause = f"it lacks the column {error}" if isinstance(error, KeyError) else error
        raise DamagedRunError(f"its profiler averages are damaged ({cause})") from None
    return rows
