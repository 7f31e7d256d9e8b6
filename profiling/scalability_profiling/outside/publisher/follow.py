"""Follow a running job, and keep its MLflow run up to date until it ends."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from scalability_profiling.outside.publisher.locking import publishing_lock
from scalability_profiling.outside.publisher.publication import Publication, why_not_published
from scalability_profiling.outside.publisher.sampling import SampledReader
from scalability_profiling.shared import processes, schema
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.tables import count_rows
from scalability_profiling.shared.spool.handover import read_exit, write_state
from scalability_profiling.shared.spool.reader import JobReader, each_rank, list_rank_files
from scalability_profiling.shared.store.writing import Writer

#: The shortest and the longest pause between two readings of the spool.
POLL_S, MAX_POLL_S = 0.2, 2.0
#: The shares of a core that reading, adding metrics and uploading tables take at most.
_READING_DUTY, _LOGGING_DUTY, _UPLOADING_DUTY = 0.005, 0.01, 0.003
#: The shortest pause between two attempts to publish, and the longest after failures.
_MIN_PUBLISH_PAUSE_S, _MAX_BACKOFF_S = 1.0, 60
#: How long to wait for another process that is publishing the job.
_LOCK_WAIT_S = 60
#: How often a running job's tables are uploaded when nothing else calls for it.
ARTIFACT_INTERVAL_S = 600.0
#: How long to wait for ranks without a file: before the first metrics, and after the others end.
ABSENT_AT_START_S, ABSENT_AT_END_S = 60.0, 4.0
#: How long to keep trying once the job has ended.
FINAL_RETRY_S = 4.0
#: The pause between two looks for rank 0's exit, which rank 0 then waits out.
_EXIT_POLL_S = 0.05
#: The tables whose new rows can give a chart a new point.
_CHARTED = ("steps", "epochs", "scores", "metrics")


def follow(job_folder: Path, tracking_uri: str) -> None:
    """Publish the job until it ends, unless another process keeps its lock."""
    with publishing_lock(job_folder, wait_s=_LOCK_WAIT_S) as acquired:
        if not acquired:
            return
        follower = _Follower(job_folder, tracking_uri)
        follower.run()
    follower.publish_exit()


class _Follower:
    def __init__(self, job_folder: Path, tracking_uri: str) -> None:
        self._folder = job_folder
        self._uri = tracking_uri
        self._publication: Publication | None = None
        self._started_s = self._uploaded_s = time.monotonic()
        self._has_uploaded = self._has_all_files = False
        self._upload_cpu_s = 0.0
        self._reader = SampledReader(job_folder)
        self._published_progress: object = None
        self._due_s = 0.0
        self._failures = 0
        self._uploaded_stuck: set[int] = set()
        self._state: dict[str, object] = {}
        #: Rank 0's process, if it works on after its recording has been published.
        self._awaited: dict[str, Any] | None = None

    def run(self) -> None:
        status, ended_s = schema.RUNNING, None
        while True:
            cpu_s = time.process_time()
            job = self._reader.read()
            pause_s = min(max(POLL_S, (time.process_time() - cpu_s) / _READING_DUTY), MAX_POLL_S)
            now_s = time.monotonic()
            ended_s = (ended_s or now_s) if job.has_ended else None
            if ended_s is not None:
                # If rank 0 is absent, or others have been for long, they write to another spool.
                may_come = 0 in job.ranks and ended_s - self._started_s < ABSENT_AT_START_S
                grace_s = ABSENT_AT_END_S if job.absent_ranks and may_come else 0
                if now_s >= ended_s + grace_s and (
                    self._publish(job, final=True) or now_s > ended_s + grace_s + FINAL_RETRY_S
                ):
                    return
                pause_s = _MIN_PUBLISH_PAUSE_S if self._failures else POLL_S
            elif now_s >= self._due_s or job.status != status:
                self._publish(job, final=False)
            status = job.status
            time.sleep(pause_s)

    def publish_exit(self) -> None:
        """Wait for rank 0's process to end, and tag the run with that time.

        A tag is one small write, so a scheduler that ends this process cannot damage the run.
        """
        if self._awaited is None or self._publication is None:
            return
        while processes.is_alive(self._awaited) and self._folder.is_dir():
            if read_exit(self._folder) is not None:
                break
            time.sleep(_EXIT_POLL_S)
        with contextlib.suppress(Exception):  # `scalability sync` makes up for it.
            if (exit_ns := read_exit(self._folder)) is not None:
                self._publication.run.log([], {}, {schema.TAG_EXIT: str(exit_ns)})
        self._report_state(**{**self._state, "awaits_exit": False})

    def _publish(self, job: Job, *, final: bool) -> bool:
        """Update the run, and return whether that worked. Either way, set when to try next."""
        now_s = time.monotonic()
        # Whatever ends a job that hangs may end this process too.
        stuck = {number for number, rank in job.ranks.items() if rank.info.stuck}
        try:
            if self._publication is None:
                self._publication = Publication(Writer(self._uri), job)
            upload = (
                final
                # So that a node with another spool knows that these ranks still run.
                or (not self._has_uploaded and self._lacks_ranks(job))
                or stuck != self._uploaded_stuck
                or job.status != self._publication.run.status
                or now_s - self._uploaded_s > self._upload_interval_s(self._publication)
            )
            cpu_s = self._update(self._publication, job, final=final, upload=upload)
        except Exception as error:
            self._publication = self._published_progress = None
            self._failures += 1
            self._due_s = time.monotonic() + min(2**self._failures, _MAX_BACKOFF_S)
            self._report_state(error=why_not_published(error))
            return False
        self._failures = 0
        if upload:
            self._uploaded_s, self._uploaded_stuck, self._has_uploaded = now_s, stuck, True
        self._due_s = time.monotonic() + max(_MIN_PUBLISH_PAUSE_S, cpu_s / _LOGGING_DUTY)
        if final and job.exit_ns is None and 0 in job.ranks and job.info.launch:
            self._awaited = job.ranks[0].stored["process"]
        self._report_state(
            status=job.status,
            run_id=self._publication.run.run_id,
            complete=final,
            awaits_exit=self._awaited is not None,
        )
        return True

    def _update(self, publication: Publication, job: Job, *, final: bool, upload: bool) -> float:
        """Write what is new to the run. Returns the CPU seconds that the next update may take."""
        is_sample, progress = self._reader.is_sample, _progress(job)
        has_waited = time.monotonic() - self._started_s > ABSENT_AT_START_S
        with_metrics = is_sample or final or has_waited or not job.absent_ranks
        # An upload joins the job with other nodes' ranks first, and so gives better metrics.
        in_upload = with_metrics and upload and not is_sample
        start_cpu_s = time.process_time()
        if with_metrics and not in_upload and progress != self._published_progress:
            if is_sample:
                publication.update_from_sample(job)
            else:
                publication.update(job, with_artifacts=False)
        self._published_progress = progress if with_metrics else None
        logged_cpu_s = time.process_time()
        if upload:
            self._upload(publication, job, with_metrics=in_upload)
            self._upload_cpu_s = time.process_time() - logged_cpu_s
        return logged_cpu_s - start_cpu_s

    def _upload(self, publication: Publication, job: Job, *, with_metrics: bool) -> None:
        """Upload the tables of all ranks, also where `job` holds only a sample of them."""
        if self._reader.is_sample:
            if not self._lacks_ranks(job) and job.status == publication.run.status:
                publication.upload_ranks(each_rank(self._folder))  # One rank in memory at a time.
                return
            job = JobReader(self._folder).read()
        publication.update(job, with_metrics=with_metrics, with_artifacts=True)

    def _lacks_ranks(self, job: Job) -> bool:
        """Return whether ranks have no file here. A large job's get a while to make theirs."""
        if not self._reader.is_sample:
            return bool(job.absent_ranks)
        if self._has_all_files or time.monotonic() - self._started_s < ABSENT_AT_START_S:
            return False
        self._has_all_files = len(list_rank_files(self._folder)) >= job.world_size
        return not self._has_all_files

    def _upload_interval_s(self, publication: Publication) -> float:
        """Return the time between uploads of the tables.

        Where the store keeps every upload, or each must read the spool anew, the interval grows
        with the job. All of them together then cost only a few times as much as the last.
        """
        is_costly = publication.keeps_every_upload or self._reader.is_sample
        half_s = (self._uploaded_s - self._started_s) / 2 if is_costly else 0
        return max(ARTIFACT_INTERVAL_S, half_s, self._upload_cpu_s / _UPLOADING_DUTY)

    def _report_state(self, **state: object) -> None:
        """Write the publisher's state to the job's folder for the ranks to read, if it changed."""
        if state != self._state:
            self._state = state
            write_state(self._folder, process=processes.identify(os.getpid()), **state)


def _progress(job: Job) -> object:
    """Return a value that changes whenever a running job may have a new param or metric."""
    return [
        (rank.status, bool(rank.info.profile), [count_rows(rank.tables[name]) for name in _CHARTED])
        for rank in job.ranks.values()
    ]
