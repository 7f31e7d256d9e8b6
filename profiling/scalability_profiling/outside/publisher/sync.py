"""Publish the jobs in a spool afterwards, for those that could not publish themselves."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.outside.publisher.locking import publishing_lock
from scalability_profiling.outside.publisher.publication import (
    Publication,
    PurgedError,
    why_not_published,
)
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_profiling.shared.store import settings
from scalability_profiling.shared.store.uri import resolve_tracking_uri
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
    chosen = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    unreachable: dict[str, str] = {}
    for folder in find_jobs(spool):
        reader = JobReader(folder)
        try:
            job = reader.read()
        except (DamagedRunError, OSError) as error:
            yield SyncResult(folder.name, f"not published: {describe_error(error)}", "input")
            continue
        uri = resolve_tracking_uri(chosen or job.info.tracking_uri)
        name = job.info.run_name
        if uri in unreachable:
            yield SyncResult(name, unreachable[uri], "store")
            continue
        try:
            yield SyncResult(name, _publish(reader, uri, has_ended=job.has_ended, again=again))
        except Exception as error:
            message = f"not published to {redact(uri)}: {why_not_published(error)}"
            if "API request to" in str(error):  # Do not wait for a dead server once per job.
                unreachable[uri] = message
            yield SyncResult(name, message, "store")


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
