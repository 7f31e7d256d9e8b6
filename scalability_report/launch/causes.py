"""Say why a study's job failed, whether it would fail again, and note that on its run."""

from __future__ import annotations

import contextlib
import re
from typing import Final

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.outside.publisher.receipts import remembered_run
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_profiling.shared.store import settings
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.store.writing import Writer
from scalability_report.endings import Failure, first_cause, read_output
from scalability_report.launch.attempts import Attempt

TAG_FAILURE_KIND: Final = "scalability.failure.kind"
TAG_FAILURE: Final = "scalability.failure"
#: These come from files, packages, ports or servers, which change without the study's knowing.
_OF_THE_SURROUNDINGS: Final = re.compile(
    r"\[Errno |\b(OS|IO|EOF|Import|ModuleNotFound|\w*NotFound|Permission|\w*Timeout"
    r"|\w*Connection\w*|\w*HTTP|URL|Dist\w+)Error"
    r"|(?i:already in use|no space left|timed out|cuda|nccl)"
)


def cause_of(attempt: Attempt) -> Failure | None:
    """Return the first cause in an attempt's output, if it shows one."""
    return first_cause(read_output(attempt.log))


def is_lasting(failure: Failure) -> bool:
    """Return whether a failure lies in the script or its arguments, so that it would recur."""
    if failure.kind == "exception":
        return failure.explains_waits and not _OF_THE_SURROUNDINGS.search(failure.message)
    return failure.kind == "mismatch"


def tag_runs(attempt: Attempt, failure: Failure, tracking_uri: str | None) -> None:
    """Put a failure on the published runs of an attempt. The store's errors are not caught."""
    tags = {TAG_FAILURE_KIND: failure.kind, TAG_FAILURE: failure.sentence}
    jobs = []
    with contextlib.suppress(InputError, DamagedRunError, OSError):
        jobs = [JobReader(folder).read() for folder in find_jobs(attempt.spool)]
    for job in jobs:
        with settings.in_workspace(job.info.workspace):
            run = remembered_run(job, Writer(resolve_tracking_uri(tracking_uri)))
            if run and not run.deleted and not tags.items() <= run.tags.items():
                run.log((), {}, tags)
