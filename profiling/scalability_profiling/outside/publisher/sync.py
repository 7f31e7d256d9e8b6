"""Publish the jobs in a spool afterwards, for those that could not publish themselves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scalability_profiling.outside.publisher.locking import publishing_lock
from scalability_profiling.outside.publisher.publication import Publication, PurgedError
from scalability_profiling.outside.publisher.visiting import Fault, visit_jobs
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.spool.reader import JobReader
from scalability_profiling.shared.store import settings
from scalability_profiling.shared.store.writing import Writer

#: How long to wait for another publisher of a job that has ended.
LOCK_WAIT_S = 30.0


@dataclass(frozen=True)
class SyncResult:
    """What became of one job, with a message for the user."""

    job: str
    message: str
    #: What went wrong, if anything: "input" for the spool, "store" for MLflow.
    fault: Literal["input", "store"] | None = None


def sync_spool(
    spool: Path, tracking_uri: str | None = None, *, again: bool = False
) -> Iterator[SyncResult]:
    """Publish each job in a spool, and yield what became of it.

    The store is the given one, else MLFLOW_TRACKING_URI, else the job's own. `again` also publishes
    the jobs whose runs were purged from it.
    """

    def publish(reader: JobReader, job: Job, uri: str) -> SyncResult:
        message = _publish(reader, uri, has_ended=job.has_ended, again=again)
        return SyncResult(job.info.run_name, message)

    for one in visit_jobs(spool, tracking_uri, publish):
        if not isinstance(one, Fault):
            yield one
        elif one.store:
            yield SyncResult(one.job, f"not published to {one.store}: {one.cause}", "store")
        else:
            yield SyncResult(one.job, f"not published: {one.cause}", "input")


def _publish(reader: JobReader, uri: str, *, has_ended: bool, again: bool) -> str:
    """Publish one job, and return the message for the user."""
    with publishing_lock(reader.folder, LOCK_WAIT_S if has_ended else 0) as acquired:
        # Whoever holds on to a job that has ended may be stuck, or write to another store.
        if not acquired and not has_ended:
            return "another process is publishing it"
        job = reader.read()
        with settings.in_workspace(job.info.workspace):
            writer = Writer(uri)
            try:
                publication = Publication(writer, job, anywhere=True, again=again)
            except PurgedError as error:
                return str(error)
            publication.update(job, with_artifacts=True)
    if publication.run.deleted:
        return "its run was deleted in MLflow, and stays so"
    verb = "published to" if publication.changed else "already in"
    message = f"{publication.run.status}, {verb} {redact(writer.uri)}"
    if (name := publication.experiment.name) != job.info.experiment:
        message += f", where its experiment is now named {name!r}"
    return message
