"""Find a job that `Recorder` measured, in a spool or in MLflow."""

from __future__ import annotations

import contextlib
import gzip
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase
from pathlib import Path

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared import schema
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.spool import RANK_FILES, rank_file, stacks_file
from scalability_profiling.shared.spool.reader import JobReader, list_rank_files, read_header
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.wording import counted, listing, suggest
from scalability_report.diagnosis.evidence import Evidence
from scalability_report.diagnosis.readers.recorded_job import evidence_of

_PACKED_FILES = f"{RANK_FILES}.gz"
_HEADER = re.compile(rb'[0-9a-f]{8} \{"sequence":0,"time_ns":\d+,"info":\{"format_version":')
_BROKEN_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)


def read_spool(path: Path) -> Evidence | None:
    """Read a spool's latest job. Return None if `path` is no spool, job folder or spool file.

    One rank's file stands for its whole job.
    """
    try:
        return _read_spool(path)
    except PermissionError as error:
        raise InputError(
            f"{error.filename} cannot be read ({error.strerror}). Ask its owner for access."
        ) from None


def _read_spool(path: Path) -> Evidence | None:
    if path.is_file():
        if not _is_spool_file(path):
            return None
        has_our_name = path.match(RANK_FILES) or path.match(_PACKED_FILES)
        return _read_job(path, _files_in(path.parent) if has_our_name else [path], [])
    if not path.is_dir():
        return None
    # A folder that cannot be listed need not be a job's, and `find_files` has warned of it.
    folders = [path] if _holds_ranks(path) else sorted(filter(_holds_ranks, path.iterdir()))
    if not folders:
        return None
    latest, *others = sorted(folders, key=_started_ms, reverse=True)
    warnings = []
    if others:
        warnings.append(
            f"{path} holds {len(folders)} jobs, and the latest was read: {latest.name}. For "
            f"another, name its folder: {listing(others, 5)}."
        )
    return _read_job(latest, _files_in(latest), warnings)


def read_run(run: str, tracking_uri: str | None, experiment: str | None) -> Evidence:
    """Read the MLflow run whose id or name is `run`. Without `experiment`, all are searched."""
    # Imported here, so that reading a spool does not load the code for MLflow.
    from scalability_profiling.shared.store.reading import open_store
    from scalability_report.sources.mlflow import find_experiment, load_job

    uri = resolve_tracking_uri(tracking_uri)
    with contextlib.closing(open_store(uri)) as store:
        if experiment is None:
            ids = [each.experiment_id for each in store.experiments() if not each.deleted]
        else:
            ids = [find_experiment(store, experiment, uri)]
        runs = [each for experiment_id in ids for each in store.runs(experiment_id)]
        ours = [each for each in runs if schema.TAG_JOB_ID in each.tags]
        named = [each for each in ours if run in (each.run_id, each.name)]
        if not named and any(run in (each.run_id, each.name) for each in runs):
            raise InputError(
                f"The run “{run}” was not recorded by Recorder, so it holds no collectives. "
                "Diagnose the job's logs or dumps instead."
            )
        if not named:
            place = redact(uri) if experiment is None else f"the experiment “{experiment}”"
            offer = suggest(run, [each.name for each in ours], "recorded runs")
            raise InputError(f"There is no run with the name or id “{run}” in {place}. {offer}")
        latest, *others = sorted(named, key=lambda each: each.start_ms, reverse=True)
        warnings = []
        if others:
            warnings.append(
                f"{counted(len(named), 'run')} are named “{run}”, and the latest was read: "
                f"{latest.run_id}. For another, give its id: "
                f"{listing((each.run_id for each in others), 5)}."
            )
        if latest.status == schema.RUNNING:
            warnings.append(
                "The run has not ended in MLflow, whose copy can be minutes old. The job's spool "
                "is up to date."
            )
        try:
            return _convert(f"The run “{run}”", lambda: load_job(store, latest), warnings)
        except DamagedRunError:
            store.forget(latest)
            raise


def _convert(subject: str, load: Callable[[], Job], warnings: list[str]) -> Evidence:
    """Return the evidence of the job that `load` reads. A DamagedRunError names `subject`."""
    try:
        return evidence_of(load(), warnings)
    except DamagedRunError as error:
        cause = str(error)
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
        cause = f"its recorded data is inconsistent ({type(error).__name__}: {error})"[:300]
    raise DamagedRunError(f"{subject} cannot be diagnosed: {cause}.")


def _read_job(named: Path, files: list[Path], warnings: list[str]) -> Evidence:
    with _as_job_folder(files) as folder:
        return _convert(str(named), JobReader(folder).read, warnings)


def _holds_ranks(folder: Path) -> bool:
    try:
        return bool(_files_in(folder))
    except DamagedRunError:
        return False


def _files_in(folder: Path) -> list[Path]:
    plain = set(list_rank_files(folder))
    packed = (p for p in list_rank_files(folder, _PACKED_FILES) if p.with_suffix("") not in plain)
    return sorted([*plain, *packed])


def _is_spool_file(path: Path) -> bool:
    try:
        with _open(path) as file:
            return bool(_HEADER.match(file.read(200)))
    except _BROKEN_GZIP:
        return False


def _started_ms(folder: Path) -> float:
    try:
        return float(read_header(folder).started_ms)
    except (DamagedRunError, KeyError):
        return min(path.stat().st_mtime for path in _files_in(folder)) * 1000


def _open(path: Path) -> BufferedIOBase:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


@contextlib.contextmanager
def _as_job_folder(files: list[Path]) -> Iterator[Path]:
    """Yield a folder with the files as the recorder left them, unpacked and renamed if needed."""
    if all(path.match(RANK_FILES) for path in files):
        yield files[0].parent
        return
    with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
        for index, path in enumerate(files):
            copy = rank_file(Path(scratch), index)
            _unpack(path, copy)
            stacks = stacks_file(path.with_name(path.name.removesuffix(".gz")))
            for source in filter(Path.is_file, (stacks, stacks.with_name(f"{stacks.name}.gz"))):
                _unpack(source, stacks_file(copy))
        yield Path(scratch)


def _unpack(source: Path, target: Path) -> None:
    # What comes before the damage is still of use.
    with _open(source) as packed, target.open("wb") as plain, contextlib.suppress(*_BROKEN_GZIP):
        shutil.copyfileobj(packed, plain, 4096)
    # A file's age tells whether a rank on another host is alive.
    os.utime(target, (source.stat().st_mtime,) * 2)
