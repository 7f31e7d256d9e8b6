"""Read a job's spool files, also while they grow."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import msgspec
from isal.isal_zlib import crc32

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared import processes
from scalability_profiling.shared.forking import forkable_cores, forked_map
from scalability_profiling.shared.job.data import (
    EMPTY,
    Job,
    Rank,
    check_version,
    concatenate,
    make_table,
    shared_facts,
)
from scalability_profiling.shared.job.info import RankInfo, decode_info
from scalability_profiling.shared.masking import mask_facts
from scalability_profiling.shared.nesting import load_json
from scalability_profiling.shared.schema import (
    FAILED,
    KILLED,
    LATEST_STEPS,
    RUNNING,
    TABLES,
    TRACES_FOLDER,
)
from scalability_profiling.shared.spool import RANK_FILES, rank_file, stacks_file, unreduced
from scalability_profiling.shared.spool.columns import GrowingTable, Parsed, Texts, as_texts
from scalability_profiling.shared.spool.handover import read_exit, read_rejection
from scalability_profiling.shared.spool.stacks import read_frozen
from scalability_profiling.shared.spool.writer import as_columns

#: A rank on another machine counts as dead once its file has not grown for this long.
SILENCE_LIMIT_S = 600.0

#: A process reads so many files at a time, or as many as hold so many bytes.
_FILES_PER_TASK, _BYTES_PER_TASK = 128, 2**26
_READ_AHEAD_BYTES = 2**20
_NEVER_JOBS = ("lost+found", TRACES_FOLDER, unreduced.FOLDER)
_FIELDS: dict[str, Any] = dict.fromkeys(("sequence", "time_ns", "info", LATEST_STEPS), Any)
_FIELDS |= dict.fromkeys(TABLES, dict[str, msgspec.Raw])
_RECORDS = msgspec.json.Decoder(TypedDict("Record", _FIELDS, total=False))  # type: ignore[operator]


def find_jobs(spool: Path) -> list[Path]:
    """Return the job folders in a spool, which may itself be one job's folder.

    A folder that may not be listed is among them, so that reading it tells the user.
    """
    try:
        inside = sorted(spool.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"There is no spool folder at {spool}. Name the folder that the job wrote: "
            "scalability-spool in its working directory, unless SCALABILITY_SPOOL was set."
        ) from None
    except PermissionError:
        raise InputError(
            f"The spool {spool} may not be listed. Ask its owner for access."
        ) from None
    jobs = [folder for folder in (spool, *inside) if _may_be_job(folder)]
    if not jobs:
        raise InputError(
            f"{spool} holds no recorded job (no {RANK_FILES} in it or one level down). "
            "Name the spool folder that the job wrote."
        )
    return jobs


def _may_be_job(folder: Path) -> bool:
    """Return whether a folder holds ranks' files, or cannot be listed and so may hold some."""
    try:
        return bool(list_rank_files(folder))
    except DamagedRunError:
        return not folder.name.startswith(".") and folder.name not in _NEVER_JOBS


def list_rank_files(folder: Path, pattern: str = RANK_FILES) -> list[Path]:
    """Return the ranks' files, sorted. Unlike `Path.glob`, this raises if listing is refused."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise _unreadable(folder, error) from None
    return [folder / name for name in sorted(fnmatch.filter(names, pattern))]


def read_header(job_folder: Path) -> RankInfo:
    """Return the first readable header in a job's folder, without reading any measurements."""
    for path in list_rank_files(job_folder):
        with _open(path) as file:
            header: dict[str, Any] = (_decode(file.readline()) or {}).get("info", {})
        if "format_version" in header:
            check_version(header["format_version"])
            return decode_info(mask_facts(header))
    raise _no_header(job_folder)


def _decode(line: bytes) -> dict[str, Any] | None:
    """Return the record on a line, with its tables as `Texts`, or None if the line is damaged."""
    checksum, _, body = line.rstrip(b"\r\n").partition(b" ")
    if not body or checksum != b"%08x" % crc32(body):
        return None
    try:
        return dict(_RECORDS.decode(body))
    except RecursionError:
        return None
    except ValueError:  # It is much faster, but refuses NaN and lone surrogates.
        with contextlib.suppress(ValueError):
            return {k: as_texts(v) if k in TABLES else v for k, v in load_json(body).items()}
    return None


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb", buffering=2**16)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> DamagedRunError:
    remedy = "; ask its owner for access" if isinstance(error, PermissionError) else ""
    return DamagedRunError(f"{path} cannot be read ({error.strerror or error}){remedy}")


def _no_header(job_folder: Path) -> DamagedRunError:
    return DamagedRunError(f"no file in {job_folder} has a readable header")


@functools.lru_cache(maxsize=16)
def _clock_lead_s(folder: Path) -> float:
    """Return how far this machine's clock is ahead of the one that stamps the folder's files."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            return time.time() - os.fstat(probe.fileno()).st_mtime
    except OSError:
        return 0.0


class JobReader:
    """Reads a job's folder. Each call to `read` parses only what was appended since the last.

    The tables in `skip` are left empty.
    """

    def __init__(self, folder: Path, skip: Collection[str] = ()) -> None:
        self.folder = folder
        self._names = TABLES.keys() - skip
        #: A rank that has ended for good takes the place of its file.
        self._files: dict[Path, _RankFile | Rank] = {}

    def read(self, only: range | None = None) -> Job:
        """Return the job so far. Raises DamagedRunError if no file has a readable header.

        With `only`, it has just the ranks of these numbers, and the others are forgotten.
        """
        ranks, rank = {}, None
        if only is None:
            paths = list_rank_files(self.folder)
        else:
            paths = [path for n in only if (path := rank_file(self.folder, n)).exists()]
            self._files = {path: self._files[path] for path in paths if path in self._files}
        self._files |= _read_in_parallel([p for p in paths if p not in self._files], self._names)
        rejection = read_rejection(self.folder)
        for path in paths:
            rank, self._files[path] = _read_on(self._files[path], rank)
            if rank is not None and rejection:
                ending = mask_facts({"status": FAILED, "error": rejection})
                rank = Rank({**rank.stored, **ending}, rank.tables)
            if rank is not None:
                ranks[rank.number] = rank
        if not ranks:
            raise _no_header(self.folder)
        return Job(dict(sorted(ranks.items())), self.folder, read_exit(self.folder))


def each_rank(job_folder: Path) -> Iterator[Rank]:
    """Yield a running job's ranks one at a time, for a caller that has no room for all of them."""
    for path in list_rank_files(job_folder):
        yield from filter(None, [_RankFile(path, set(TABLES)).read(None)])


def _read_in_parallel(paths: list[Path], names: set[str]) -> dict[Path, _RankFile | Rank]:
    """Read these files for the first time, and a large job's in several processes."""
    if not paths:
        return {}
    try:
        files = min(_BYTES_PER_TASK // (paths[0].stat().st_size + 1) + 1, _FILES_PER_TASK)
    except OSError as error:
        raise _unreadable(paths[0], error) from None
    cores = forkable_cores() if len(paths) >= 2 * files else 1
    tasks = [paths[at : at + files] for at in range(0, len(paths), files)]
    parts = forked_map(functools.partial(_read_files, names=names), tasks, cores)
    return {path: file for part in parts for path, file in part.items()}


def _read_files(paths: list[Path], names: set[str]) -> dict[Path, _RankFile | Rank]:
    opened = [_RankFile(path, names) for path in paths]
    _RankFile.read_together(opened)
    files, rank = {}, None
    for path, file in zip(paths, opened, strict=True):
        rank, files[path] = _read_on(file, rank)
    return files


def _read_on(
    file: _RankFile | Rank, neighbour: Rank | None
) -> tuple[Rank | None, _RankFile | Rank]:
    """Return the rank so far, and what to read on from next time."""
    if isinstance(file, Rank):
        return file, file
    rank = file.read(neighbour)
    return rank, rank if rank and file.has_ended else file


class _RankFile:
    """One rank's spool file, and what has been read of its facts and of the tables in `names`."""

    def __init__(self, path: Path, names: set[str]) -> None:
        self._path = path
        self._names = names
        self._offset = 0
        self._sequence = -1
        self._info: dict[str, Any] = {}
        self._tables: dict[str, GrowingTable] = {}
        self._latest_steps: dict[str, list[int]] | None = None

    @property
    def has_ended(self) -> bool:
        """Whether the rank's last record has been read."""
        return "status" in self._info

    @staticmethod
    def read_together(files: Sequence[_RankFile]) -> None:
        """Read what the files hold so far, into tables that share their memory."""
        by_name: dict[str, list[GrowingTable]] = defaultdict(list)
        parsed: Parsed = {}
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(_open(file._path)) for file in files]
            if hasattr(os, "posix_fadvise"):  # So that their waits for the storage overlap.
                for stream in streams:
                    os.posix_fadvise(stream.fileno(), 0, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
            for file, stream in zip(files, streams, strict=True):
                file._read_lines(stream)
                for name, table in file._tables.items():
                    table.parse_waiting(parsed)
                    by_name[name].append(table)
        for tables in by_name.values():
            GrowingTable.share(tables)

    def read(self, neighbour: Rank | None) -> Rank | None:
        """Return the rank so far, or None if its file has no header."""
        self._catch_up()
        if "format_version" not in self._info:
            return None
        status = self._info.get("status")
        if status is None:
            alive = self._is_alive()
            self._catch_up()  # It may have ended properly since we last looked.
            status = self._info.get("status", RUNNING if alive else KILLED)
        if status != RUNNING and self._info.get("has_unreduced_trace"):
            self._add_profile()
        tables = EMPTY | {name: table.whole() for name, table in self._tables.items()}
        if self._latest_steps:
            latest = make_table("steps", self._latest_steps)
            tables["steps"] = concatenate("steps", [tables["steps"], latest])
        info = mask_facts({**self._info, "status": status})  # Earlier releases masked less.
        if "watchdog" in info and not self.has_ended:
            info["stuck"] = read_frozen(stacks_file(self._path), info) or info.get("stuck")
        return Rank(shared_facts(info, neighbour), tables)

    def _add_profile(self) -> None:
        """Add what the rank would have written, had it been able to reduce its trace."""
        reduced = unreduced.reduce_now(self._path)
        notes = sorted({*self._info.get("notes", ()), *reduced.notes})
        self._info.update(reduced.facts, notes=notes, has_unreduced_trace=False)
        for name, columns in as_columns(reduced.rows).items():
            self._add_rows(name, as_texts(columns))

    def _add_rows(self, name: str, columns: Texts) -> None:
        if name not in self._tables:
            self._tables[name] = GrowingTable(name)
        self._tables[name].add(columns)

    def _is_alive(self) -> bool:
        alive = processes.is_alive(self._info["process"])
        if alive is None:
            silence_s = time.time() - self._path.stat().st_mtime
            return (
                silence_s < SILENCE_LIMIT_S
                or silence_s - _clock_lead_s(self._path.parent) < SILENCE_LIMIT_S
            )
        return alive

    def _catch_up(self) -> None:
        if not self.has_ended:
            with _open(self._path) as stream:
                self._read_lines(stream)

    def _read_lines(self, stream: BinaryIO) -> None:
        stream.seek(self._offset)
        for line in stream:
            if not line.endswith(b"\n"):
                break  # Torn, or still being written.
            self._offset += len(line)
            if record := _decode(line):
                self._take(record)

    def _take(self, record: dict[str, Any]) -> None:
        """Add a record. One that repeats is skipped, and a hole before it is noted as a gap."""
        info = record.get("info", {})
        if "format_version" in info:
            check_version(info["format_version"])
        if record["sequence"] <= self._sequence:
            return
        if record["sequence"] != self._sequence + 1:
            # The lost record may have held the final rows of the steps that were the latest.
            latest_ns = self._latest_steps["start_ns"][:1] if self._latest_steps else []
            gap = [min([self._info.get("last_record_ns", 0), *latest_ns]), record["time_ns"]]
            self._info["gaps"] = [*self._info.get("gaps", []), gap]
        self._sequence = record["sequence"]
        self._info.update(info, last_record_ns=record["time_ns"])
        for name in self._names & record.keys():
            self._add_rows(name, record[name])
        self._latest_steps = record.get(LATEST_STEPS, self._latest_steps)
