"""Bring one MLflow run up to date with one job. Doing so again changes nothing."""

from __future__ import annotations

import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, cast

from scalability_profiling import schema
from scalability_profiling.errors import DamagedRunError, ScalabilityError
from scalability_profiling.job.data import Job, check_version, format_numbers
from scalability_profiling.job.summary import JobSummary, summarise_job
from scalability_profiling.publisher.description import describe_job, note_tags
from scalability_profiling.publisher.entries import Point, job_metrics, job_params
from scalability_profiling.publisher.uploads import Uploads
from scalability_profiling.store.opening import ensure_experiment
from scalability_profiling.store.retrying import Retrying, pause

if TYPE_CHECKING:
    from mlflow import MlflowClient

#: How often to start over because another node wrote to the run meanwhile.
MAX_ROUNDS = 10


class Publication:
    """Starts from what the store holds. After an error, make a new one: a write may have landed."""

    def __init__(self, client: MlflowClient, tracking_uri: str, job: Job) -> None:
        self._client = client = cast("MlflowClient", Retrying(client))
        info = job.info
        if not re.fullmatch(r"[\w-]+", info["job_id"]):
            raise DamagedRunError(f"its job id {info['job_id']!r} is not one that we write")
        self._job_id = info["job_id"]
        self._experiment_id = ensure_experiment(client, tracking_uri, info["experiment"])
        self._writes = 0
        self.status: str = schema.RUNNING
        #: Further runs of the job, made by a request whose reply was lost or by two nodes at once.
        self._copies: list[str] = []
        runs = self._search()
        if not runs:
            tags = {schema.TAG_JOB_ID: self._job_id, schema.TAG_FORMAT: str(schema.FORMAT_VERSION)}
            run = client.create_run(self._experiment_id, info["started_ms"], tags, info["run_name"])
            self._writes += 1
            runs = self._search() or [run]
        self._adopt(runs)

    @property
    def changed(self) -> bool:
        return self._writes > 0

    def update(self, job: Job, *, with_metrics: bool = True, with_artifacts: bool) -> None:
        """Without artifacts, only params and metrics are added."""
        if not with_artifacts:
            if with_metrics and not self.deleted:
                self._log(job, summarise_job(job, brief=True))
            return
        # Nothing locks a run, so whoever writes looks again. The last writer then sees everything.
        for round_number in range(MAX_ROUNDS):
            if self.deleted:
                return
            run_id, writes = self.run_id, self._writes
            try:
                self._write(job, with_metrics)
            except Exception:
                if all(run.info.run_id == run_id for run in self._search()[:1]):
                    raise
                self._writes += 1  # Another node deleted this run, as a copy of its own.
            if self._writes == writes:
                return
            if round_number:
                pause(0.2 * round_number)
            runs = self._search()
            active = [run.info.run_id for run in runs if run.info.lifecycle_stage == "active"]
            if not runs or (active == [run_id] and not job.absent_ranks):
                return
            self._adopt(runs)
        raise ScalabilityError("other nodes kept changing its run")

    def _write(self, job: Job, with_metrics: bool) -> None:
        """Artifacts come before the status, so that a run that has ended is whole."""
        for copy in self._copies:
            job = Uploads(self._client, copy).with_stored(job)
        uploads = Uploads(self._client, self.run_id)
        job = uploads.join(job)
        with ThreadPoolExecutor(1) as pool:  # Compressing and uploading leave Python idle.
            summary = pool.submit(summarise_job, job, brief=True) if with_metrics else None
            uploads.store(job)
        self._writes += uploads.changed
        while self._copies:
            self._delete(self._copies.pop())
        if summary:
            complete = uploads.has_parts and job.has_ended and not job.absent_ranks
            self._log(job, summary.result(), correct=complete)
        if job.status != self.status:
            if job.status == schema.RUNNING:
                self._client.update_run(self.run_id, status=job.status)
            else:
                # From the run's own start, which a node with another clock may have set.
                ended_ms = self._started_ms + job.info["last_record_ns"] // 10**6
                self._client.set_terminated(self.run_id, job.status, ended_ms)
            self.status = job.status
            self._writes += 1

    def _search(self) -> list[Any]:
        """The job's runs. Every process takes the same one for the first."""
        from mlflow.entities import ViewType

        query = f"tags.`{schema.TAG_JOB_ID}` = '{self._job_id}'"
        runs = self._client.search_runs([self._experiment_id], query, run_view_type=ViewType.ALL)
        return sorted(runs, key=lambda run: (run.info.lifecycle_stage, run.info.run_id))

    def _adopt(self, runs: list[Any]) -> None:
        run, *others = runs
        check_version(run.data.tags.get(schema.TAG_FORMAT, schema.FORMAT_VERSION))
        self.run_id: str = run.info.run_id
        #: The user deleted the run, so it is left alone.
        self.deleted: bool = run.info.lifecycle_stage != "active"
        self.status = run.info.status
        self._copies = [r.info.run_id for r in others if r.info.lifecycle_stage == "active"]
        self._started_ms: int = run.info.start_time
        self._params = set(run.data.params)
        self._tags = dict(run.data.tags)
        self._logged = {
            (key, point.step): Point(key, point.value, point.timestamp, point.step)
            for key in run.data.metrics
            for point in sorted(self._client.get_metric_history(self.run_id, key), key=_recency)
        }

    def _delete(self, run_id: str) -> None:
        try:
            self._client.delete_run(run_id)
        except Exception as error:
            # A server may let us add runs and not delete them. Readers skip a copy.
            if not re.search(r"PERMISSION_DENIED|error code 403|'active' state", str(error)):
                raise

    def _log(self, job: Job, summary: JobSummary, *, correct: bool = False) -> None:
        """`correct` supersedes the figures that were logged from only some nodes."""
        from mlflow.entities import Metric, Param, RunTag

        params = {k: v for k, v in job_params(job, summary).items() if k not in self._params}
        points: dict[tuple[str, int], Point] = {}
        # Of several values for one step, the first counts.
        for point in {(p.key, p.step): p for p in reversed(job_metrics(job, summary))}.values():
            known = self._logged.get((point.key, point.step))
            # A metric cannot be taken back, so as a rule each step gets one value. The fractions
            # can be superseded, by a later profile.
            if known is None:
                points[point.key, point.step] = point
            elif (correct or point.key.startswith("computation_")) and _differ(known, point):
                later_ms = max(point.timestamp_ms, known.timestamp_ms + 1)
                points[point.key, point.step] = point._replace(timestamp_ms=later_ms)
        tags = {}
        if job.status != schema.RUNNING:
            lost = [n for n, r in job.ranks.items() if r.status == schema.KILLED]
            missing = format_numbers(job.absent_ranks + lost, most_ranges=300)
            if missing != self._tags.get(schema.TAG_MISSING_RANKS, ""):
                tags[schema.TAG_MISSING_RANKS] = missing
        note = describe_job(job, summary)
        if note_tags(note, self._tags):
            # The user may have edited it since we last looked.
            self._tags = dict(self._client.get_run(self.run_id).data.tags)
            tags.update(note_tags(note, self._tags))
        if params or points or tags:
            try:
                self._client.log_batch(
                    self.run_id,
                    metrics=[Metric(*point) for point in points.values()],
                    params=[Param(key, value) for key, value in params.items()],
                    tags=[RunTag(key, value) for key, value in tags.items()],
                )
            except Exception as error:
                if "Changing param values" not in str(error):
                    raise
                # Another node has logged its own view of the job since we looked.
                stored = set(self._client.get_run(self.run_id).data.params)
                if stored <= self._params:
                    raise
                self._params |= stored
                self._log(job, summary, correct=correct)
                return
            self._params.update(params)
            self._tags.update(tags)
            self._logged.update(points)
            self._writes += 1


def _recency(metric: Any) -> tuple[int, float]:
    """The order by which MLflow picks the value that it shows."""
    return metric.timestamp, metric.value


def _differ(known: Point, point: Point) -> bool:
    return math.isfinite(point.value) and not math.isclose(known.value, point.value, rel_tol=1e-6)
