"""Work out the state of each job of a study, from its folder and SLURM's queue."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared import processes
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.masking import known_secrets, mask
from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.spool.reader import JobReader, find_jobs, read_header
from scalability_profiling.shared.wording import counted
from scalability_report.endings import Failure
from scalability_report.launch import slurm
from scalability_report.launch.attempts import (
    INTERRUPTED,
    TIMED_OUT,
    Attempt,
    attempts_in,
    job_folder,
)
from scalability_report.launch.causes import cause_of, is_lasting
from scalability_report.launch.crosstalk import Crosstalk
from scalability_report.launch.memory import KILLED_STATUSES, ran_out_of_memory
from scalability_report.model import Exclusion, Run
from scalability_report.sources.attempts import JobAttempt, join_attempts
from scalability_report.sources.recorded import read_attempt

#: A launch from another machine counts as dead when it has shown no life for this long.
SILENCE_LIMIT_S = 300.0
#: A shared file system can take this long to show what a node wrote.
FILE_DELAY_S = 90.0

_LOG_LINES = 25
# torchrun follows a rank's traceback with some forty lines of its own.
_LAUNCHER_EPILOGUE = re.compile(r"[EW]\d{4} .*elastic.*(failed \(exitcode|closing signal)")


@dataclass(frozen=True)
class RecordedAttempt:
    """A run that an attempt recorded, and the experiment that the recording names."""

    experiment: str
    run: Run


@dataclass(frozen=True)
class JobOutcome:
    """The state of a job's latest attempt, and what it recorded."""

    #: A stuck job is in the queue, so it is neither waited for nor submitted again. Running
    #: out of memory is a result, which another attempt would only repeat.
    state: Literal["new", "active", "stuck", "done", "out_of_memory", "failed"]
    #: The job's latest attempt.
    attempt: Attempt | None = None
    #: Completes "The job ...".
    reason: str = "has not been run"
    duration_s: float | None = None
    recordings: tuple[RecordedAttempt, ...] = ()
    queued: slurm.QueuedJob | None = None
    #: The first cause that a failed job's output shows.
    failure: Failure | None = None
    #: It failed, and would fail in the same way unless something is changed.
    would_recur: bool = False

    def explain(self) -> str:
        """Return the reason and, if it has no cause, the end of the log with its secrets masked."""
        if self.attempt and self.failure and self.failure.explains_waits:
            return f"{self.reason}.\n    `scalability diagnose` says more about {self.attempt.log}"
        is_rejected = self.attempt and self.attempt.rejection_file.exists()
        lines = self.attempt.log_lines() if self.attempt and not is_rejected else []
        ends = (n for n, line in enumerate(lines) if n and _LAUNCHER_EPILOGUE.match(line))
        lines = lines[: next(ends, None)][-_LOG_LINES:]
        if not (lines and self.attempt):
            return f"{self.reason}."
        known = known_secrets()
        ending = "\n".join(f"    {mask(line, known)[:400]}" for line in lines)
        return f"{self.reason}. From the end of {self.attempt.log}:\n{ending}"


class Survey:
    """Finds the outcomes of a study's jobs.

    It remembers those that are done, because reading a large job's recording takes a while.
    """

    def __init__(self, study: Path) -> None:
        self._study = study
        self._crosstalk = Crosstalk(study)
        self._judged: dict[Attempt, JobOutcome] = {}
        #: By the attempt and the size of its log, which a shared file system may show late.
        self._causes: dict[tuple[Attempt, int], Failure | None] = {}

    def look(
        self, jobs: Iterable[str], queue: list[slurm.QueuedJob] | None = None
    ) -> dict[str, JobOutcome]:
        """Return each job's outcome by its name. Without `queue`, SLURM is asked if necessary.

        Receipts are read before the queue and endings after it, so that a job that starts or ends
        meanwhile is not missed.
        """
        latest = {job: attempts_in(job_folder(self._study, job))[-1:] for job in jobs}
        open_ends = [one for found in latest.values() for one in found if one.ending() is None]
        numbers = {one: one.slurm_id() for one in open_ends}
        if queue is None and any(one.facts["launcher"] == "slurm" for one in open_ends):
            queue = slurm.read_queue()
        self._crosstalk.catch_up(latest)
        return {
            job: self._outcome(found[0], numbers.get(found[0]), queue or [])
            if found
            else JobOutcome("new")
            for job, found in latest.items()
        }

    def _outcome(
        self, attempt: Attempt, number: str | None, queue: list[slurm.QueuedJob]
    ) -> JobOutcome:
        # Ids come round again, but a site or its user may rename a job.
        entries = [entry for entry in queue if entry.name == attempt.facts["name"]]
        ending = attempt.ending()
        if not entries and ending is None:
            entries = [entry for entry in queue if entry.id == number]
        entry = max(entries, key=lambda one: one.is_active, default=None)
        if entry and entry.is_active:
            if entry.is_stuck:
                reason = f"cannot start ({entry.reason}); `scancel {entry.id}` removes it"
                return JobOutcome("stuck", attempt, reason)
            return JobOutcome("active", attempt, f"is {entry.state.lower()} in SLURM", queued=entry)
        if attempt in self._judged:
            return self._judged[attempt]
        if ending and (fault := self._crosstalk.fault(attempt)):
            return JobOutcome("failed", attempt, fault, ending[1])
        outcome = _judge(attempt, *ending) if ending else _without_ending(attempt, number, entry)
        if entry and entry.state == "OUT_OF_MEMORY" and outcome.state == "failed":
            with contextlib.suppress(OSError):  # The queue forgets a job after a few minutes.
                attempt.out_of_memory_file.touch()
        status = ending[0] if ending else ""
        was_stopped = status == INTERRUPTED or (entry and entry.state == "CANCELLED")
        if outcome.state == "failed" and not was_stopped:
            outcome = _with_cause(outcome, attempt, self._cause(attempt), status)
        if outcome.state in ("done", "out_of_memory"):
            self._judged[attempt] = outcome
        elif entry and entry.state == "COMPLETED" and _may_lag(attempt, entry):
            return JobOutcome("active", attempt, "has ended, but its files have not all appeared")
        return outcome

    def _cause(self, attempt: Attempt) -> Failure | None:
        try:
            key = attempt, attempt.log.stat().st_size
        except OSError:
            return None
        if key not in self._causes:
            self._causes[key] = cause_of(attempt)
        return self._causes[key]


def _with_cause(
    outcome: JobOutcome, attempt: Attempt, failure: Failure | None, status: str
) -> JobOutcome:
    """Return a failed job's outcome with what its output says of the cause."""
    if ran_out_of_memory(attempt, failure, status):
        return replace(outcome, state="out_of_memory", reason="ran out of memory", failure=failure)
    # With a status of 0 no error was fatal, and the study's own timeout ends a job from outside.
    if failure is None or status == "0" or (status == TIMED_OUT and not failure.explains_waits):
        return outcome
    return replace(
        outcome,
        reason=f"{outcome.reason}: {failure.sentence.rstrip('.')}",
        failure=failure,
        would_recur=status != TIMED_OUT and is_lasting(failure),
    )


def _may_lag(attempt: Attempt, entry: slurm.QueuedJob) -> bool:
    """Return whether a job ended so recently that its missing files may still appear."""
    if time.time() - entry.ended_s > FILE_DELAY_S:
        return False
    if attempt.ending() is None:
        return True
    try:
        return any(not JobReader(job).read().has_ended for job in find_jobs(attempt.spool))
    except (InputError, OSError):
        return False


def _without_ending(
    attempt: Attempt, number: str | None, entry: slurm.QueuedJob | None
) -> JobOutcome:
    """Return the outcome of an attempt that wrote no exit status and is not active in SLURM."""
    if entry:
        late = entry.state == "TIMEOUT"
        reason = "reached SLURM's time limit" if late else f"ended in SLURM as {entry.state}"
        return JobOutcome("failed", attempt, reason)
    if attempt.refusal_file.exists():
        return JobOutcome("failed", attempt, f"was refused ({attempt.refusal_file.read_text()})")
    if number:
        return JobOutcome("failed", attempt, "left SLURM's queue without an exit status")
    owner = attempt.facts["owner"]
    alive = processes.is_alive(owner)
    if alive is None:
        alive = time.time() - attempt.facts_file.stat().st_mtime < SILENCE_LIMIT_S
    if alive and owner != processes.identify(os.getpid()):
        return JobOutcome("active", attempt, "is in the hands of another command")
    return JobOutcome("failed", attempt, "was cut off without an exit status")


def _judge(attempt: Attempt, status: str, duration_s: float) -> JobOutcome:
    """Return the outcome of an attempt that ended. It is done only if its recordings are usable."""

    def failed(reason: str) -> JobOutcome:
        return JobOutcome("failed", attempt, reason, duration_s)

    if status == TIMED_OUT:
        return failed(f"timed out after {attempt.facts['timeout_s']:g} s")
    if status == INTERRUPTED:
        return failed("was interrupted")
    if status != "0":
        killed = ", after SIGKILL from a user or a memory limit"
        return failed(f"exited with {status}{killed if status in KILLED_STATUSES else ''}")
    try:
        folders = find_jobs(attempt.spool)
    except InputError:
        return failed("left no recording; the script must take optimizer steps")
    found, workers = [], attempt.facts["workers"]
    ranks: dict[str, int] = {}
    for reader in map(JobReader, folders):
        try:
            job = reader.read()
        except (DamagedRunError, OSError) as error:
            return failed(f"left a damaged recording ({describe_error(error)})")
        one = read_attempt(reader.read, job.info.run_name, job.info.job_id)
        if isinstance(one, Exclusion) and job.status != FINISHED:
            return failed(f"left a recording whose status is {job.status}")
        if isinstance(one, Exclusion):
            return failed(f"left a recording that cannot be used: {one.reason}")
        found.append(one)
        ranks[job.info.job_id] = len(job.ranks)
    experiments = {one.run.run_id: one.info.experiment for one in found}
    recordings = []
    for run in join_attempts([*_recorded_before(attempt, experiments), *found]):
        if isinstance(run, Exclusion) or run.run_id not in experiments:
            continue
        if run.status != FINISHED:
            return failed(f"left a recording whose status is {run.status}")
        if run.world_size != workers or ranks[run.run_id] != workers:
            left = counted(ranks[run.run_id], "rank")
            return failed(f"left a recording of {left}, not {workers}")
        recordings.append(RecordedAttempt(experiments[run.run_id], run))
    return JobOutcome("done", attempt, "is done", duration_s, tuple(recordings))


def _recorded_before(attempt: Attempt, own: Collection[str]) -> list[JobAttempt | Exclusion]:
    """Return what the job's other attempts recorded, since this one may have resumed from there.

    `own` holds the job ids of this attempt's recordings.
    """
    found = []
    for other in attempts_in(attempt.folder.parent):
        if other.folder == attempt.folder:
            continue
        with contextlib.suppress(InputError, DamagedRunError, OSError):
            for folder in find_jobs(other.spool):
                header = read_header(folder)
                if header.job_id not in own:
                    read = JobReader(folder).read
                    found.append(read_attempt(read, header.run_name, header.job_id))
    return found
