"""Keep a study's state in its folder, with a folder `jobs/<job>/<attempt>/` for each launch.

An attempt's folder exists before anything is launched, and the job writes its own ending there.
So nothing is lost when the process that launched it dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.nesting import load_json

#: Endings that are not an exit status.
TIMED_OUT, INTERRUPTED = "timeout", "interrupted"

LOCK_WAIT_S = 60.0
_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class Attempt:
    """One launch of a job, and the files in its folder."""

    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def spool(self) -> Path:
        return self.folder / "spool"

    @property
    def rank_script(self) -> Path:
        return self.folder / "rank.sh"

    @property
    def batch_script(self) -> Path:
        return self.folder / "job.sbatch"

    @property
    def step_script(self) -> Path:
        """The script that runs the job in an allocation that is at hand."""
        return self.folder / "job.sh"

    @property
    def python_script(self) -> Path:
        """The script that starts the ranks' Python, if that is not ours."""
        return self.folder / "python.sh"

    @property
    def host_file(self) -> Path:
        return self.folder / "hosts"

    @property
    def scratch(self) -> Path:
        """An empty folder for what the user's script writes."""
        return self.folder / "scratch"

    @property
    def opened_file(self) -> Path:
        """The list of the files that rank 0 read before it trained."""
        return self.folder / "opened.json"

    @property
    def rejection_file(self) -> Path:
        """The file with the reason why the job does not count, although it ran."""
        return self.folder / "rejected"

    @property
    def facts_file(self) -> Path:
        return self.folder / "job.json"

    @property
    def ending_file(self) -> Path:
        return self.folder / "exit"

    @property
    def receipt_file(self) -> Path:
        """The file with sbatch's standard output, which holds the SLURM job's id."""
        return self.folder / "slurm-id"

    @property
    def refusal_file(self) -> Path:
        """The file with sbatch's error message, if it refused the job."""
        return self.folder / "refused"

    @property
    def out_of_memory_file(self) -> Path:
        """A file that exists if SLURM ended the job for lack of memory."""
        return self.folder / "out-of-memory"

    @property
    def oom_kill_file(self) -> Path:
        """A file that exists if the kernel killed any process for memory while a local job ran."""
        return self.folder / "oom-kill"

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What was stored about the job before its launch. Raises InputError if unreadable."""
        try:
            return dict(load_json(self.facts_file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{self.facts_file} cannot be read ({describe_error(error)}). Once its job has "
                "ended, remove that folder to run the job again."
            ) from None

    def ending(self) -> tuple[str, float] | None:
        """Return the exit status or other ending, and the seconds that the job ran.

        Returns None if no ending has been written.
        """
        try:
            status, seconds = self.ending_file.read_text().split()
            return status, float(seconds)
        except (FileNotFoundError, ValueError):
            return None

    def slurm_id(self) -> str | None:
        try:
            return parse_receipt(self.receipt_file.read_text(errors="replace"))
        except FileNotFoundError:
            return None

    def log_lines(self) -> list[str]:
        """Return the lines in the last 64 KiB of the job's log."""
        try:
            with self.log.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                return file.read().decode(errors="replace").splitlines()
        except OSError:
            return []


def parse_receipt(text: str) -> str | None:
    """Return the job id in the output of `sbatch --parsable`, or None if there is none."""
    # A site's wrapper may print more than the id.
    numbers = [line.strip().partition(";")[0] for line in text.splitlines()]
    return next(filter(str.isdecimal, reversed(numbers)), None)


def job_folder(study: Path, job: str) -> Path:
    return study / "jobs" / job


def study_holding(path: Path) -> Path | None:
    """Return the study's folder, if the path is that or lies in one of its jobs' folders."""
    place = path.resolve()
    for folder in (place, *place.parents):
        jobs = job_folder(folder, "")
        is_within = folder == place or place.is_relative_to(jobs)
        if is_within and any(Attempt(one).rank_script.exists() for one in jobs.glob("*/*")):
            return folder
    return None


def attempts_in(folder: Path) -> list[Attempt]:
    """Return the attempts in a job's folder, oldest first."""
    numbered = [path for path in folder.glob("[0-9]*") if path.name.isdecimal()]
    return [Attempt(path) for path in sorted(numbered, key=lambda path: int(path.name))]


def following(folder: Path, latest: Attempt | None) -> Attempt:
    """Return the attempt that comes after `latest`, without creating its folder."""
    return Attempt(folder / str(int(latest.folder.name) + 1 if latest else 1))


def claim(attempt: Attempt, files: Mapping[Path, str]) -> None:
    """Create the attempt's folder and its files in one step.

    If two processes try, only one succeeds, even where locks do not work.
    """
    draft = attempt.folder.with_name(f".{uuid.uuid4().hex}")
    (draft / attempt.scratch.name).mkdir(parents=True)
    try:
        for path, text in files.items():
            (draft / path.name).write_bytes(os.fsencode(text))
        draft.rename(attempt.folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if attempt.folder.exists():
            raise _busy(attempt.folder.parents[2]) from None
        raise


def write_whole(path: Path, text: str) -> None:
    """Write a file through a rename, so that no reader sees a part of it."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    draft.write_bytes(os.fsencode(text))
    draft.replace(path)


@contextlib.contextmanager
def locked(study: Path, tell: Callable[[str], None]) -> Iterator[int]:
    """Hold the study's lock, and yield its file descriptor.

    A child that inherits the descriptor keeps the lock if this process is killed.
    """
    try:
        study.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(study / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(
            f"The study cannot go into {study} ({describe_error(error)}). Name another --out."
        ) from None
    try:
        if not _try_lock(descriptor):
            tell(f"Waiting for another command that is working in {study}")
            deadline = time.monotonic() + LOCK_WAIT_S
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise _busy(study)
                time.sleep(0.2)
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # This file system has no locks, and `claim` decides.
    return True


def _busy(study: Path) -> ScalabilityError:
    return ScalabilityError(f"Another command is running the study in {study}. Let it end first.")
