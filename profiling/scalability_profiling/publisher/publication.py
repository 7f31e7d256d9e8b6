"""Bring one MLflow run up to date with one job. Doing so again changes nothing."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scalability_profiling import schema
from scalability_profiling.errors import DamagedRunError
from scalability_profiling.job.artifacts import MANIFEST, read_artifacts, write_artifacts
from scalability_profiling.job.data import Job, format_numbers
from scalability_profiling.job.summary import JobSummary, summarise_job
from scalability_profiling.publisher.client import ensure_experiment
from scalability_profiling.publisher.description import describe_job, note_tags
from scalability_profiling.publisher.entries import Point, ended_ms, job_metrics, job_params

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Publication:
    """Starts from what the store holds. After an error, make a new one: a write may have landed."""

    def __init__(self, client: MlflowClient, tracking_uri: str, job: Job) -> None:
        self._client = client
        self.changed = False
        run = self._find_or_create_run(tracking_uri, job)
        self.run_id: str = run.info.run_id
        #: The user deleted the run, so it is left alone.
        self.deleted: bool = run.info.lifecycle_stage != "active"
        self.status: str = run.info.status
        self._params = set(run.data.params)
        self._tags = dict(run.data.tags)
        self._logged = {
            (key, point.step): point.value
            for key in run.data.metrics
            for point in sorted(client.get_metric_history(self.run_id, key), key=_timestamp)
        }

    def update(self, job: Job, *, with_metrics: bool = True, with_artifacts: bool) -> None:
        """Artifacts come before the status, so that a run that has ended is whole."""
        if self.deleted:
            return
        if with_artifacts:
            job = self._upload(job)
            self._upload_traces(job)
        if with_metrics:
            self._log(job, summarise_job(job))
        if with_artifacts and job.status != self.status:
            if job.status == schema.RUNNING:
                self._client.update_run(self.run_id, status=job.status)
            else:
                self._client.set_terminated(self.run_id, job.status, ended_ms(job))
            self.status, self.changed = job.status, True

    def _find_or_create_run(self, tracking_uri: str, job: Job) -> Any:
        from mlflow.entities import ViewType

        client, info = self._client, job.info
        if not re.fullmatch(r"[\w-]+", info["job_id"]):
            raise DamagedRunError(f"its job id {info['job_id']!r} is not one that we write")
        experiment_id = ensure_experiment(client, tracking_uri, info["experiment"])
        query = f"tags.`{schema.TAG_JOB_ID}` = '{info['job_id']}'"
        runs = client.search_runs([experiment_id], query, run_view_type=ViewType.ALL)
        if runs:
            return min(runs, key=lambda run: (run.info.lifecycle_stage, run.info.run_id))
        self.changed = True
        tags = {schema.TAG_JOB_ID: info["job_id"], schema.TAG_FORMAT: str(schema.FORMAT_VERSION)}
        return client.create_run(experiment_id, info["started_ms"], tags, info["run_name"])

    def _log(self, job: Job, summary: JobSummary) -> None:
        from mlflow.entities import Metric, Param, RunTag

        params = {k: v for k, v in job_params(job, summary).items() if k not in self._params}
        points: dict[tuple[str, int], Point] = {}
        for point in job_metrics(job, summary):
            known = self._logged.get((point.key, point.step))
            # A metric cannot be taken back, so each step gets one value. Only the fractions can
            # be superseded, by a later profile.
            if known is None or (point.key.startswith("computation_") and known != point.value):
                points.setdefault((point.key, point.step), point)
        tags = {}
        if job.has_ended:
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
            self._client.log_batch(
                self.run_id,
                metrics=[Metric(*point) for point in points.values()],
                params=[Param(key, value) for key, value in params.items()],
                tags=[RunTag(key, value) for key, value in tags.items()],
            )
            self._params.update(params)
            self._tags.update(tags)
            self._logged.update({at: point.value for at, point in points.items()})
            self.changed = True

    def _upload(self, job: Job) -> Job:
        """Upload the job together with any ranks that were published from another node."""
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            stored, manifest = self._download(Path(scratch))
            job = job.merged_with(stored) if stored else job
            paths = write_artifacts(job, Path(scratch))
            if paths[-1].read_bytes() != manifest:
                for path in paths:
                    self._client.log_artifact(self.run_id, str(path), schema.ARTIFACT_FOLDER)
                self.changed = True
        return job

    def _upload_traces(self, job: Job) -> None:
        paths = sorted((job.folder / schema.TRACES_FOLDER).glob("*.json.gz")) if job.folder else []
        listed = self._client.list_artifacts(self.run_id, schema.TRACES_FOLDER) if paths else []
        sizes = {Path(entry.path).name: entry.file_size for entry in listed}
        for path in paths:
            if sizes.get(path.name) != path.stat().st_size:
                self._client.log_artifact(self.run_id, str(path), schema.TRACES_FOLDER)
                self.changed = True

    def _download(self, folder: Path) -> tuple[Job | None, bytes | None]:
        listed = self._client.list_artifacts(self.run_id, schema.ARTIFACT_FOLDER)
        paths = {Path(entry.path).name: entry.path for entry in listed}
        fetched = {}

        def fetch(name: str) -> bytes:
            if name not in paths:
                raise DamagedRunError(f"its artifact {name} is missing")
            path = self._client.download_artifacts(self.run_id, paths[name], str(folder))
            fetched[name] = Path(path).read_bytes()
            return fetched[name]

        try:
            return read_artifacts(fetch), fetched[MANIFEST]
        except DamagedRunError:
            return None, None


def _timestamp(metric: Any) -> int:
    return int(metric.timestamp)
