"""Notice a job that read what another wrote in training, or other settings than earlier jobs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.opened import OpenedFiles
from scalability_profiling.shared.spool.handover import reject
from scalability_profiling.shared.spool.reader import find_jobs
from scalability_profiling.shared.spool.writer import HEARTBEAT_INTERVAL_S
from scalability_report.launch.attempts import Attempt, attempts_in, job_folder, write_whole


@dataclass(frozen=True)
class _Training:
    """When an attempt trained, by the times of its files, in nanoseconds since 1970."""

    attempt: Attempt
    start_ns: int
    end_ns: int


class Crosstalk:
    """Judges attempts by the files that their rank 0 read before training.

    What a job writes before it trains, such as a download or an index, is there to be shared.
    """

    def __init__(self, study: Path) -> None:
        self._study = study
        self._trainings: dict[Attempt, _Training] = {}
        self._ended: set[Attempt] = set()
        #: For each file of settings: when a job that ended well first read it, and its digest.
        self._first_read: dict[str, tuple[int, str]] = {}

    def catch_up(self, jobs: Iterable[str]) -> None:
        """Look at these jobs' attempts and, until one is known, at all others in the study."""
        folders = [job_folder(self._study, job) for job in jobs]
        for folder in folders if self._trainings else self._study.glob("jobs/*"):
            for attempt in attempts_in(folder):
                if attempt not in self._ended:
                    with contextlib.suppress(OSError):  # It has not begun to train.
                        self._add(attempt)

    def fault(self, attempt: Attempt) -> str | None:
        """Return why an attempt that has ended is not like the others, to complete "The job ...".

        Its recordings are then marked as failed, so that no other command counts them either.
        """
        if attempt.rejection_file.exists():
            return attempt.rejection_file.read_text()
        fault = None if attempt.facts.get("accept_changes") else self._find_fault(attempt)
        if fault:
            with contextlib.suppress(OSError, InputError):
                write_whole(attempt.rejection_file, fault)
                for folder in find_jobs(attempt.spool):
                    reject(folder, f"The job {fault}.")
        return fault

    def _add(self, attempt: Attempt) -> None:
        start_ns = attempt.opened_file.stat().st_mtime_ns
        opened, ending = OpenedFiles.load(attempt.opened_file), attempt.ending()
        if ending:
            self._ended.add(attempt)
            end_ns = attempt.ending_file.stat().st_mtime_ns
        else:  # It runs on, or was killed.
            signs = [attempt.opened_file, *attempt.spool.glob("*/rank-00000.spool")]
            end_ns = max(path.stat().st_mtime_ns for path in signs)
            end_ns += int(HEARTBEAT_INTERVAL_S * 1e9)
        if opened.is_training:
            self._trainings[attempt] = _Training(attempt, start_ns, end_ns)
        if ending and ending[0] == "0" and not attempt.rejection_file.exists():
            for name, digest in opened.settings.items():
                read = (start_ns, digest)
                self._first_read[name] = min(self._first_read.get(name, read), read)

    def _find_fault(self, attempt: Attempt) -> str | None:
        opened = OpenedFiles.load(attempt.opened_file)
        for name, digest in opened.settings.items():
            if self._first_read.get(name, (0, digest))[1] != digest:
                return (
                    f"read {name}, which has changed since an earlier job read it. Undo the edit "
                    "or, if it cannot affect the times, add --accept-changes"
                )
        for name, modified_ns in opened.modified_ns.items():
            if writer := self._writer(modified_ns, attempt):
                return (
                    f"read {name}, which was written while {writer.folder.parent.name} trained, so "
                    "it may have resumed from there. Have the script write to {scratch}, and start "
                    "a new study. If that file cannot affect the times, add --accept-changes"
                )
        return None

    def _writer(self, modified_ns: int, reader: Attempt) -> Attempt | None:
        """Return the attempt that trained at this time, unless the reader only continues it."""
        for training in self._trainings.values():
            writer = training.attempt
            if writer != reader and training.start_ns <= modified_ns <= training.end_ns:
                is_own = writer.folder.parent == reader.folder.parent
                if not is_own or writer.rejection_file.exists():
                    return writer
        return None
