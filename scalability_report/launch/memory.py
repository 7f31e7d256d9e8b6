"""Tell whether a job that failed had run out of memory."""

from __future__ import annotations

import contextlib

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared.job.memory import gather_memory
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report.endings import Failure
from scalability_report.launch.attempts import Attempt

#: How Python and a shell give the status of a launcher that got SIGKILL.
KILLED_STATUSES = ("-9", "137")


def ran_out_of_memory(attempt: Attempt, failure: Failure | None, status: str) -> bool:
    """Return whether a failed attempt's launcher, output or recording says that memory ran out.

    `failure` is what its output shows, and `status` is the launcher's exit status, if it left one.
    """
    if attempt.out_of_memory_file.exists() or (failure and failure.kind == "out_of_memory"):
        return True
    was_killed = status in KILLED_STATUSES or (failure and failure.detail == "sigkill")
    if was_killed and attempt.oom_kill_file.exists():
        return True
    with contextlib.suppress(InputError, DamagedRunError, OSError):
        return any(gather_memory(JobReader(job).read()).ran_out for job in find_jobs(attempt.spool))
    return False
