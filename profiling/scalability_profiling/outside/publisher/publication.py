"""Bring one MLflow run up to date with one job. Doing so again changes nothing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from scalability_profiling.errors import DamagedRunError, ScalabilityError
from scalability_profiling.outside.publisher import receipts
from scalability_profiling.outside.publisher.description import describe_job, note_tags
from scalability_profiling.outside.publisher.entries import is_revisable, job_metrics, job_params
from scalability_profiling.outside.publisher.preview import PREVIEW_NAME, preview
from scalability_profiling.outside.publisher.uploads import Uploads
from scalability_profiling.outside.publisher.view import experiment_tags
from scalability_profiling.shared import schema
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.job.data import Job, Rank, check_version
from scalability_profiling.shared.job.summary import JobSummary, summarise_job
from scalability_profiling.shared.store.base import StoredExperiment
from scalability_profiling.shared.store.retrying import pause
from scalability_profiling.shared.store.writing import (
    MetricValue,
    OwnRun,
    Writer,
)
from scalability_profiling.shared.wording import format_numbers

#: How often to start over because another node wrote to the run meanwhile, and how much longer
#: the pause gets each time.
MAX_ROUNDS, _PAUSE_PER_ROUND_S = 10, 0.2
#: How many experiments are searched for a job whose own is not there under its name.
MAX_SEARCHED = 200
#: How many ranges of missing ranks are listed, since the length of a tag is limited.
_MOST_RANGES = 300
#: The job ids that we write. No other is put into a query.
_JOB_ID = re.compile(r"[\w-]+")


class PurgedError(ScalabilityError):
    """The store once held the job's run, and someone has removed it for good."""


def find_runs(
    writer: Writer, job: Job, *, anywhere: bool = False
) -> tuple[StoredExperiment | None, list[OwnRun]]:
    """Return the job's experiment, which is the one it went to or else names, and its runs there.

    With `anywhere`, other experiments are searched if neither exists. Nothing is written.
    """
    job_id = job.info.job_id
    if not _JOB_ID.fullmatch(job_id):
        raise DamagedRunError(f"its job id {job_id!r} is not one that we write")
    run = receipts.remembered_run(job, writer)
    if run and (known := writer.experiment(run.experiment_id)):
        return known, writer.runs_tagged([known.experiment_id], schema.TAG_JOB_ID, job_id) or [run]
    if named := writer.experiment_named(job.info.experiment):
        return named, writer.runs_tagged([named.experiment_id], schema.TAG_JOB_ID, job_id)
    ids = writer.experiment_ids(MAX_SEARCHED) if anywhere else []
    runs = writer.runs_tagged(ids, schema.TAG_JOB_ID, job_id)
    other = writer.experiment(runs[0].experiment_id) if runs else None
    return other, [run for run in runs if run.experiment_id == runs[0].experiment_id]


class Publication:
    """Finds or makes a job's MLflow run, and keeps it up to date.

    It starts from what the store holds. After an error, make a new one: a write may have landed.

    Args:
        anywhere: The job may have been published before, so look in other experiments too.
        again: Make a new run even if the job's earlier one was purged.
    """

    def __init__(
        self, writer: Writer, job: Job, *, anywhere: bool = False, again: bool = False
    ) -> None:
        info = job.info
        self._writer, self._job_id = writer, info.job_id
        self._writes = 0
        experiment, runs = find_runs(writer, job, anywhere=anywhere)
        if not runs and not again and receipts.was_published(job, writer):
            raise PurgedError(
                "its run was removed from MLflow for good, and stays so; "
                "`scalability sync --again` would publish it anew"
            )
        if experiment is None or not runs:
            experiment = writer.ensure_experiment(info.experiment, experiment_tags)
        elif not experiment.deleted:
            writer.tag_experiment(experiment, experiment_tags(experiment.tags))
        #: The run's experiment. Its name may have changed since the job was recorded.
        self.experiment = experiment
        if not runs:
            tags = {schema.TAG_JOB_ID: self._job_id, schema.TAG_FORMAT: str(job.format_version)}
            made = writer.create_run(experiment.experiment_id, info.run_name, tags, info.started_ms)
            self._writes += 1
            runs = self._search() or [made]
        self._adopt(runs)
        receipts.write_receipt(job, writer, self.run.run_id)

    @property
    def keeps_every_upload(self) -> bool:
        """Whether the store replaces no file, so that each upload of the tables adds a copy."""
        return schema.TAG_TABLES in self.run.tags

    @property
    def changed(self) -> bool:
        return self._writes > 0

    def update(self, job: Job, *, with_metrics: bool = True, with_artifacts: bool) -> None:
        """Write to the run what it lacks of the job.

        Without artifacts, only params, metrics and tags are added, and the status stays.
        """
        if not with_artifacts:
            if with_metrics and not self.run.deleted:
                self._log(job, summarise_job(job, brief=True))
            return
        # Nothing locks a run, so whoever writes looks again. The last writer then sees everything.
        for round_number in range(MAX_ROUNDS):
            if self.run.deleted:
                return
            run_id, writes = self.run.run_id, self._writes
            try:
                self._write(job, with_metrics)
            except Exception:
                if all(run.run_id == run_id for run in self._search()[:1]):
                    raise
                self._writes += 1  # Another node deleted this run, as a copy of its own.
            if self._writes == writes:
                return
            if round_number:
                pause(_PAUSE_PER_ROUND_S * round_number)
            runs = self._search()
            active = [run.run_id for run in runs if not run.deleted]
            if not runs or (active == [run_id] and not job.absent_ranks):
                return
            self._adopt(runs)
        raise ScalabilityError("other nodes kept changing its run")

    def update_from_sample(self, sample: Job) -> None:
        """Add the metrics of a running job, going by some of its ranks.

        Those that differ from the whole job's are superseded once it has ended.
        """
        if not self.run.deleted:
            if schema.TAG_FOLLOWED not in self.run.tags:
                self.run.log([], {}, {schema.TAG_FOLLOWED: str(len(sample.ranks))})
            self._log(sample, summarise_job(sample, brief=True), is_sample=True)

    def upload_ranks(self, ranks: Iterable[Rank]) -> None:
        """Upload the tables of a running job, given all its ranks one after another."""
        if not self.run.deleted:
            Uploads(self.run).store_ranks(ranks)

    def _write(self, job: Job, with_metrics: bool) -> None:
        """Write the artifacts and metrics, then the status, so that an ended run is whole."""
        for copy in self._copies:
            job = Uploads(copy).with_stored(job)
        uploads = Uploads(self.run)
        job = uploads.join(job)
        with ThreadPoolExecutor(1) as pool:  # Compressing and uploading leave Python idle.
            summary = pool.submit(summarise_job, job, brief=True) if with_metrics else None
            uploads.store(job)
        if uploads.changed:
            self._writes += 1
        while self._copies:
            self._copies.pop().delete()  # Where that is not allowed, readers skip the copy.
        if summary:
            was_partial = uploads.has_parts or schema.TAG_FOLLOWED in self.run.tags
            complete = was_partial and job.has_ended and not job.absent_ranks
            self._log(job, summary.result(), correct=complete)
            if job.has_ended and uploads.store_preview(
                PREVIEW_NAME, preview(job, summary.result())
            ):
                self._writes += 1
        if job.status != self.run.status:
            # From the run's own start, which a node with another clock may have set.
            self.run.set_status(job.status, self.run.started_ms + job.info.last_record_ns // 10**6)
            self._writes += 1

    def _search(self) -> list[OwnRun]:
        """Return the job's runs, in an order on which all processes agree."""
        ids = [self.experiment.experiment_id]
        return self._writer.runs_tagged(ids, schema.TAG_JOB_ID, self._job_id)

    def _adopt(self, runs: list[OwnRun]) -> None:
        """Take the first of the runs as the job's own, and read what is logged there."""
        #: If its user has deleted it, it is left alone.
        self.run: OwnRun = runs[0]
        check_version(self.run.tags.get(schema.TAG_FORMAT, schema.FORMAT_VERSION))
        #: Further runs of the job, made by a request whose reply was lost or by two nodes at once.
        self._copies = [run for run in runs[1:] if not run.deleted]
        self._logged = {(point.key, point.step): point for point in self.run.points()}

    def _log(
        self, job: Job, summary: JobSummary, *, correct: bool = False, is_sample: bool = False
    ) -> None:
        """Log the params, metrics and tags that the run lacks.

        `correct` supersedes the figures that were logged from only some ranks.
        """
        params = job_params(job, summary, is_sample=is_sample)
        params = {key: value for key, value in params.items() if key not in self.run.params}
        points: dict[tuple[str, int], MetricValue] = {}
        # Of several values for one step, the first counts.
        for point in {(p.key, p.step): p for p in reversed(job_metrics(job, summary))}.values():
            known = self._logged.get((point.key, point.step))
            # A metric cannot be taken back, so as a rule each step gets one value.
            if known is None:
                points[point.key, point.step] = point
            elif (correct or is_revisable(point)) and _differ(known, point):
                later_ms = max(point.timestamp_ms, known.timestamp_ms + 1)
                points[point.key, point.step] = point._replace(timestamp_ms=later_ms)
        tags = {}
        if job.format_version > int(self.run.tags.get(schema.TAG_FORMAT, job.format_version)):
            tags[schema.TAG_FORMAT] = str(job.format_version)
        if job.status != schema.RUNNING:
            lost = [n for n, r in job.ranks.items() if r.status == schema.KILLED]
            missing = format_numbers(job.absent_ranks + lost, most_ranges=_MOST_RANGES)
            if missing != self.run.tags.get(schema.TAG_MISSING_RANKS, ""):
                tags[schema.TAG_MISSING_RANKS] = missing
        if job.exit_ns is not None and str(job.exit_ns) != self.run.tags.get(schema.TAG_EXIT):
            tags[schema.TAG_EXIT] = str(job.exit_ns)
        note = describe_job(job, summary)
        if note_tags(note, self.run.tags):
            # The user may have edited it since we last looked.
            self.run.refresh()
            tags.update(note_tags(note, self.run.tags))
        if params or points or tags:
            try:
                self.run.log(points.values(), params, tags)
            except Exception as error:
                if "Changing param values" not in str(error):
                    raise
                # Another node has logged its own view of the job since we looked.
                self.run.refresh()
                if self.run.params.isdisjoint(params):
                    raise
                self._log(job, summary, correct=correct, is_sample=is_sample)
                return
            self._logged.update(points)
            self._writes += 1


def why_not_published(error: Exception) -> str:
    """Return the error as one line. Our own errors stay whole, since they end with the remedy."""
    return str(error).rstrip(".") if isinstance(error, ScalabilityError) else describe_error(error)


def _differ(known: MetricValue, point: MetricValue) -> bool:
    return math.isfinite(point.value) and not math.isclose(known.value, point.value, rel_tol=1e-6)
