"""Remove the jobs of a spool that MLflow holds whole, after comparing the two copies."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scalability_profiling.outside.publisher.locking import publishing_lock
from scalability_profiling.outside.publisher.publication import find_runs
from scalability_profiling.outside.publisher.uploads import Uploads
from scalability_profiling.outside.publisher.visiting import Fault, visit_jobs
from scalability_profiling.shared import processes, schema
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.spool import RANK_FILES, STATE_FILES, handover, unreduced
from scalability_profiling.shared.spool.reader import JobReader, list_rank_files
from scalability_profiling.shared.store import settings
from scalability_profiling.shared.store.uri import local_path, sqlite_path
from scalability_profiling.shared.store.writing import Writer

#: A job on other hosts that left no ending may only be suspended, until it is silent for this long.
SUSPENSION_LIMIT_S = 86_400

_SYNC = "; `scalability sync` publishes it"
#: What ranks and publishers write into a job's folder. Anything else is the user's, and stays.
_OWN_FILES = (
    *("rank-*[0-9].stacks", f"{schema.TRACES_FOLDER}/rank-*[0-9].json.gz"),
    *(f"{unreduced.FOLDER}/rank-*[0-9].{suffix}" for suffix in ("gz", "window", "reduced")),
    # In this order, so that a removal that is cut short can be checked again.
    *(RANK_FILES, *STATE_FILES),
)


@dataclass(frozen=True)
class CleanResult:
    """What became of one job, or would."""

    job: str
    #: Why it stays, as a clause. None if it is wholly published, and so may go.
    kept_because: str | None = None
    size_bytes: int = 0
    #: Whether it stays because its spool or its store could not be read.
    is_fault: bool = False


def clean_spool(
    spool: Path, tracking_uri: str | None = None, *, dry_run: bool = False
) -> Iterator[CleanResult]:
    """Remove each job that has ended and is wholly in MLflow, and yield what became of it.

    The store is chosen as for `sync_spool`. Nothing is written to it.
    """

    def clean(reader: JobReader, job: Job, uri: str) -> CleanResult:
        name, folder = job.info.run_name, reader.folder
        reason = _why_in_use(job, folder) or _why_not_whole(job, folder, uri)
        return CleanResult(name, reason) if reason else _remove(name, folder, dry_run)

    for one in visit_jobs(spool, tracking_uri, clean):
        if isinstance(one, Fault):
            reason = f"{one.store} could not be read: {one.cause}" if one.store else one.cause
            yield CleanResult(one.job, reason, is_fault=True)
        else:
            yield one


def _why_in_use(job: Job, folder: Path) -> str | None:
    """Return why something may still write to the job's folder, or None."""
    if not job.has_ended:
        return "it is still running"
    alive = [processes.is_alive(rank.stored.get("process", {})) for rank in job.ranks.values()]
    if 0 in job.ranks and alive[0] and job.exit_ns is None:
        return "its script is still running"
    if processes.is_alive(handover.read_state(folder).get("process", {})):
        return "another process is publishing it"
    statuses = (rank.status for rank in job.ranks.values())
    if (None, schema.KILLED) in zip(alive, statuses, strict=True):
        written_s = max(path.stat().st_mtime for path in list_rank_files(folder))
        if time.time() - written_s < SUSPENSION_LIMIT_S:
            return "it stopped on another host, and may only be suspended; try again after a day"
    return None


def _why_not_whole(job: Job, folder: Path, uri: str) -> str | None:
    """Return what the store lacks of the job, or None if it has all that the folder does."""
    if (place := sqlite_path(uri) or local_path(uri)) and not place.exists():
        return f"there is no store at {redact(uri)}"  # Opening it would make one.
    with settings.in_workspace(job.info.workspace):
        _, runs = find_runs(Writer(uri), job)
        if not runs:
            return f"it is not in {redact(uri)}{_SYNC}"
        run = runs[0]
        if run.deleted:
            return "its run was deleted in MLflow, so this is the only copy"
        stored = Uploads(run).stored()
        traces = sorted((folder / schema.TRACES_FOLDER).glob("*.json.gz"))
        sizes = run.files_in(schema.TRACES_FOLDER) if traces else {}
    if stored is None:
        return f"its run's tables are missing or damaged{_SYNC}"
    is_whole = (
        run.status == stored.status != schema.RUNNING
        and all(_is_same(rank, stored.ranks.get(number)) for number, rank in job.ranks.items())
        and all(sizes.get(path.name) == path.stat().st_size for path in traces)
        and (job.exit_ns is None or run.tags.get(schema.TAG_EXIT) == str(job.exit_ns))
    )
    if not is_whole:
        return "MLflow's copy differs from it; `scalability sync` adds what that lacks"
    if len(list_rank_files(folder)) > len(job.ranks):
        return "some of its files cannot be read, and so were not published"
    return None


def _is_same(rank: Rank, stored: Rank | None) -> bool:
    """Return whether the stored rank has this one's facts and every value of its tables."""
    if stored is None or stored.info != rank.info:
        return False
    return all(
        np.array_equal(values, stored.tables[name][column], equal_nan=values.dtype.kind == "f")
        for name, table in rank.tables.items()
        for column, values in table.items()
    )


def _remove(name: str, folder: Path, dry_run: bool) -> CleanResult:
    def own_files() -> list[Path]:
        return [path for pattern in _OWN_FILES for path in sorted(folder.glob(pattern))]

    size_bytes = sum(path.lstat().st_size for path in own_files())
    if dry_run:
        return CleanResult(name, size_bytes=size_bytes)
    try:
        with publishing_lock(folder, wait_s=0) as acquired:
            if not acquired:
                return CleanResult(name, "another process is publishing it")
            for path in own_files():
                path.unlink()
        for own in (folder / schema.TRACES_FOLDER, folder / unreduced.FOLDER, folder):
            if own.is_dir() and not own.is_symlink() and not any(own.iterdir()):
                own.resolve().rmdir()
    except OSError as error:
        return CleanResult(name, describe_error(error), is_fault=True)
    return CleanResult(name, size_bytes=size_bytes)
