"""Tell whether a job that failed had run out of memory."""

from __future__ import annotations

import contextlib
import re

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared.job.memory import gather_memory
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report.launch.attempts import Attempt

# An exception's own line, after a launcher's prefix if any, so that a warning does not count.
_EXCEPTION = re.compile(r"(?:\S*\d\S*\s*){0,2}?([A-Za-z_][\w.]*(?:Error|Exception))(:.*)?")
_NO_MEMORY = re.compile(
    r"MemoryError\b|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|_STATUS_ALLOC_FAILED|(CUDA|HIP)( error:| driver error:| failure( \d+)?)? '?out of memory"
    r"|\[Errno 12\]"
)
# What slurmstepd, srun and the C++ runtime print when a process ends for lack of memory.
_ENDED_FOR_MEMORY = re.compile(
    r"Detected \d+ oom.kill event|srun: error: .*: Out Of Memory|Exceeded (job|step) memory limit"
    r"|terminate called after throwing an instance of '(std::bad_alloc|c10::OutOfMemoryError)'"
)
# How torchrun, mpirun and srun say that a rank got SIGKILL.
_KILLED = re.compile(r"exitcode ?: -9\b|signal:? 9\b|Signal 9\b|task \d+: Killed")
# A rank that has lost a peer raises one of these. They say nothing about the cause.
_ECHO = re.compile(
    r"ChildFailedError|Dist(Backend|Network|Store)Error|Connection (reset|closed)|Broken ?[Pp]ipe"
    r"|SignalException|gloo|NCCL|[Tt]imed out"
)
_MAX_LINE_LENGTH = 400


def ran_out_of_memory(attempt: Attempt, status: str = "") -> bool:
    """Return whether a failed attempt's launcher, output or recording says that memory ran out.

    `status` is the launcher's exit status, if it left one.
    """
    if attempt.out_of_memory_file.exists():
        return True
    if attempt.oom_kill_file.exists() and was_killed(attempt, status):
        return True
    lines = [line.strip()[:_MAX_LINE_LENGTH] for line in attempt.log_lines()]
    if any(map(_ENDED_FOR_MEMORY.search, lines)):
        return True
    # The last error decides: a script may have caught an earlier one, and gone on.
    for line in filter(_EXCEPTION.fullmatch, reversed(lines)):
        if _NO_MEMORY.search(line):
            return True
        if not _ECHO.search(line):
            break
    with contextlib.suppress(InputError, DamagedRunError, OSError):
        return any(gather_memory(JobReader(job).read()).ran_out for job in find_jobs(attempt.spool))
    return False


def was_killed(attempt: Attempt, status: str) -> bool:
    """Return whether SIGKILL ended a rank, or the launcher whose exit status is given."""
    return status in ("-9", "137") or any(map(_KILLED.search, attempt.log_lines()))
