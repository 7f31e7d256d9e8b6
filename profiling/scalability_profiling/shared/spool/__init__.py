"""The spool: a folder per job attempt, holding one append-only file per rank.

A file is a series of lines, each a CRC-32 in hexadecimal, a space and a JSON record.
"""

from __future__ import annotations

import fcntl
import gzip
import os
import shutil
import tempfile
from pathlib import Path

RANK_FILES = "rank-*.spool"
#: The small files beside the ranks' own. docs/formats.md says what each holds.
PUBLISHER_FILE, EXIT_FILE, REJECTION_FILE = "publisher.json", "exit_ns", "rejected.json"
LAST_STEP_FILE, RECEIPT_FILES, LOCK_FILE = "last-step", "published-*.json", "publisher.lock"
STATE_FILES = (PUBLISHER_FILE, EXIT_FILE, REJECTION_FILE, LAST_STEP_FILE, RECEIPT_FILES, LOCK_FILE)

#: The shortest and the longest time between two records of a rank that is at work.
SHORTEST_WRITE_INTERVAL_S, LONGEST_WRITE_INTERVAL_S = 1.0, 60.0
#: Between those, a killed job loses one part in so many of its length, and all ranks together
#: write so many times a second.
_LOST_ONE_IN, _WRITES_PER_S = 1000, 1000

_STANDARD_STREAMS = 3


def write_interval_s(age_s: float, world_size: int) -> float:
    """Return the time between two records of a rank, in a job of this age and size."""
    wanted_s = max(age_s / _LOST_ONE_IN, world_size / _WRITES_PER_S)
    return min(max(wanted_s, SHORTEST_WRITE_INTERVAL_S), LONGEST_WRITE_INTERVAL_S)


def default_spool() -> Path:
    """Return the folder that SCALABILITY_SPOOL names, else ./scalability-spool."""
    return Path(os.environ.get("SCALABILITY_SPOOL") or "scalability-spool").expanduser().resolve()


def spare_spool() -> Path:
    """Make and return this user's folder on the node, for when the spool cannot be written."""
    spare = Path(tempfile.gettempdir(), f"scalability-spool-{os.getuid()}")
    spare.mkdir(mode=0o700, exist_ok=True)
    if spare.lstat().st_uid != os.getuid():
        raise PermissionError(f"{spare} belongs to another user")
    return spare


def create_file(path: Path) -> int:
    """Create a file to append to, and return its descriptor.

    That is never the number of a standard stream that was closed, whose output would end up here.
    """
    first = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    if first >= _STANDARD_STREAMS:
        return first
    try:
        return fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, _STANDARD_STREAMS)
    finally:
        os.close(first)


def compress(source: Path, target: Path) -> None:
    """Write a gzipped copy of a file, so that no reader sees a part of it."""
    target.parent.mkdir(exist_ok=True)
    draft = target.with_suffix(".part")
    with source.open("rb") as plain, gzip.open(draft, "wb", compresslevel=1) as packed:
        shutil.copyfileobj(plain, packed)
    draft.replace(target)


def rank_file(job_folder: Path, rank: int) -> Path:
    return job_folder / f"rank-{rank:05d}.spool"


def stacks_file(spool_file: Path) -> Path:
    """Return the file for a rank's stacks, used when it can no longer write to its spool file."""
    return spool_file.with_suffix(".stacks")
