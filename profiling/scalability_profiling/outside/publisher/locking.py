"""Let only one process at a time publish a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from scalability_profiling.shared.spool import LOCK_FILE


@contextlib.contextmanager
def publishing_lock(job_folder: Path, wait_s: float) -> Iterator[bool]:
    """Hold the job's lock, and yield False if another process held it throughout `wait_s`."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(job_folder / LOCK_FILE, timeout=wait_s))
            acquired = True
        except filelock.Timeout:
            acquired = False
        except (OSError, NotImplementedError):
            acquired = True  # A read-only spool, or a file system without locks, can be published.
        yield acquired
