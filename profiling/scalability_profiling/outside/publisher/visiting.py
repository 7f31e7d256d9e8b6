"""Go through the jobs of a spool, each with the store that it belongs in."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.outside.publisher.publication import why_not_published
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_profiling.shared.store.uri import resolve_tracking_uri

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Fault:
    """Why a job could not be dealt with."""

    job: str
    cause: str
    #: The store that failed, without its credentials. None if the job itself could not be read.
    store: str | None = None


def visit_jobs(
    spool: Path, tracking_uri: str | None, visit: Callable[[JobReader, Job, str], _Result]
) -> Iterator[_Result | Fault]:
    """Call `visit` with each job's reader, the job and its store's URI, and yield the results.

    The store is the given one, else MLFLOW_TRACKING_URI, else the job's own. A server that does not
    answer is waited for only once.
    """
    chosen = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    unreachable: dict[str, str] = {}
    for reader in map(JobReader, find_jobs(spool)):
        try:
            job = reader.read()
        except (DamagedRunError, OSError) as error:
            yield Fault(reader.folder.name, describe_error(error))
            continue
        uri = resolve_tracking_uri(chosen or job.info.tracking_uri)
        if uri in unreachable:
            yield Fault(job.info.run_name, unreachable[uri], redact(uri))
            continue
        try:
            yield visit(reader, job, uri)
        except Exception as error:
            cause = why_not_published(error)
            if "API request to" in str(error):
                unreachable[uri] = cause
            yield Fault(job.info.run_name, cause, redact(uri))
