"""Read logs, dumps and recordings, recognising each format by its content."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing, printable
from scalability_report import files
from scalability_report.decoding import as_utf8
from scalability_report.diagnosis.evidence import NCCL_LOG, Evidence
from scalability_report.diagnosis.readers import (
    flight_recorder,
    megatrace,
    nccl,
    recorded,
    watchdog,
)
from scalability_report.diagnosis.readers.scanning import UnusableError, holds
from scalability_report.endings import OutputReader, Transcript
from scalability_report.files import FileError

__all__ = ["Reading", "read_evidence", "read_files"]

_BEGUN = re.compile(rb"\[save_count|\] \[Rank \d|:\d+:\d+ \[\d+\]|^\[[a-z_\d.]*$|^[\w.-]+[:\d]*$")
_ENDED = re.compile(rb"stream \S+\s+\[?opCount \d|opCount .* stream \S")
MAX_DUMP_BYTES = 2**30
#: A text file with no line of ours this far in is a data set, not a job's output.
MAX_FOREIGN_BYTES = 2**30
_MAX_FILE_WARNINGS: Final = 20
#: Such files often lie beside a job's output, and quote errors that never happened.
_NOT_OUTPUT: Final = frozenset(
    {
        ".py",
        ".sh",
        ".sbatch",
        ".ipynb",
        ".yaml",
        ".yml",
        ".toml",
        ".json",
        ".html",
        ".jsonl",
        ".csv",
    }
)
_SLURM_JOB: Final = re.compile(r"slurm-(\d+)")

_FORMATS: Final = """These are read, plain or gzipped:
  A job's ordinary output: keep its standard output and error, as in slurm-123.out
  NCCL and RCCL logs: set NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,COLL
  Megatrace logs: run under Megatrace with NCCL_MEGATRACE_ENABLE=1 and NCCL_MEGATRACE_LOG_PATH
  PyTorch's watchdog messages: keep the job's standard error until a collective times out
  Flight Recorder dumps: set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1
  A recording's spool: use Recorder(..., collectives=True, hang_timeout_s=300)"""


@dataclasses.dataclass(frozen=True)
class Reading:
    """All that was found in a job's files."""

    #: One for each format found. Warnings that belong to no one format are in the first.
    evidence: list[Evidence]
    #: What the job's ordinary output says about its end.
    output: Transcript
    #: The warnings that no Evidence holds.
    warnings: Sequence[str] = ()


def read_evidence(
    paths: Sequence[Path], progress: Callable[[int, int], None] | None = None
) -> list[Evidence]:
    """Return one Evidence for each format of collectives. Raises InputError if there is none."""
    reading = read_files(paths, progress)
    if not reading.evidence:
        raise _nothing_in(paths, reading.warnings)
    return reading.evidence


def read_files(
    paths: Sequence[Path], progress: Callable[[int, int], None] | None = None
) -> Reading:
    """Read the files under `paths`. Raises InputError if nothing in them can be diagnosed.

    `progress` is called with the number of files done and their total.
    """
    paths = [Path(path) for path in paths]
    problems: list[str] = []
    found = list(files.find_files(paths, problems))
    spools = [path for path in found if path.suffix == ".spool"]
    others = [path for path in found if path.suffix != ".spool"]
    sorter = _Sorter(problems)
    for done, path in enumerate(others, 1):
        sorter.read(path)
        if progress:
            progress(done, len(others))

    sorter.note_blanks(others)

    evidence: list[Evidence | None] = []
    unusable = []
    # Each reader has the error that is only a warning for it. Finding two jobs in the logs stays
    # an error, because it puts the other formats in doubt too.
    readers: list[tuple[Callable[[], Evidence | None], type[InputError]]] = [
        (lambda: _read_recording(paths, spools), InputError),
        (lambda: flight_recorder.read_dumps(sorter.dumps()), InputError),
        (lambda: sorter.megatrace.finish(sorter.cut_short), UnusableError),
        (lambda: sorter.nccl.finish(sorter.cut_short), UnusableError),
        (sorter.watchdog.finish, InputError),
    ]
    for read, softened in readers:
        try:
            evidence.append(read())
        except softened as error:
            unusable.append(str(error))
    if (more := len(problems) - _MAX_FILE_WARNINGS) > 0:
        problems[_MAX_FILE_WARNINGS:] = [f"{more:,} more files could not be read in full."]
    notes = [printable(note) for note in (*unusable, *problems)]
    usable = [item for item in evidence if item is not None]
    output = sorter.output.transcript
    output.world_size = sorter.watchdog.stated_size or output.world_size
    if len(jobs := {m[1] for path in output.progress if (m := _SLURM_JOB.match(path.name))}) > 1:
        notes.append(f"The output of {len(jobs):,} SLURM jobs was read as one. Give one job's.")
    if not usable:
        if output.is_empty:
            raise _nothing_in(paths, notes)
        return Reading([], output, notes)
    if sorter.nccl.restarted and len(usable) > 1:
        formats = listing(item.format for item in usable if item.format != NCCL_LOG)
        notes.append(f"The job was restarted, and the other evidence ({formats}) may be older.")
    usable[0] = dataclasses.replace(usable[0], warnings=(*usable[0].warnings, *notes))
    return Reading(usable, output)


def _nothing_in(paths: Sequence[Path], notes: Sequence[str]) -> InputError:
    nothing = f"Nothing in {printable(listing(paths, 3))} can be diagnosed."
    return InputError("\n".join([nothing, *notes, _FORMATS]))


def _read_recording(paths: Sequence[Path], spools: Sequence[Path]) -> Evidence | None:
    """Read the one spool among the paths, or return None if there is none."""
    if len(paths) == 1 and (evidence := recorded.read_spool(paths[0])):
        return evidence
    folders = {path.parent for path in spools}
    if len(folders) > 1:
        folders = {folder.parent for folder in folders}
    if len(folders) > 1:
        raise InputError(f"There are several spools: {listing(sorted(folders), 3)}. Give one.")
    return recorded.read_spool(folders.pop()) if folders else None


class _Sorter:
    """Passes each file's content to the readers that it concerns."""

    def __init__(self, problems: list[str]) -> None:
        self.megatrace = megatrace.MegatraceReader()
        self.nccl = nccl.NcclReader()
        self.watchdog = watchdog.WatchdogReader()
        self.output = OutputReader()
        self.cut_short: set[Path] = set()
        self._problems = problems
        self._used: set[Path] = set()
        self._damaged: set[Path] = set()
        # Dumps are read again when their turn comes, so that only one is in memory. A pipe cannot.
        self._dumps: dict[Path, bytes | None] = {}

    def read(self, path: Path) -> None:
        with self._noting(path):
            pieces = as_utf8(files.contents(path))
            head = next(pieces, b"")
            whole = itertools.chain([head], pieces)
            if flight_recorder.looks_like_dump(head[: files.HEAD_BYTES]):
                self._dumps[path] = None if path.is_file() else _joined(whole)
                self._used.add(path)
            elif files.is_archive(path, head):
                raise FileError("only gzip is unpacked, and no archive; unpack it first")
            else:
                self.cut_short.add(path)  # It stays there if reading fails.
                if self._read_text(path, files.blocks_of_lines(whole)):
                    self.cut_short.remove(path)

    def note_blanks(self, paths: Sequence[Path]) -> None:
        """Warn of files that are named like other ranks' files, but hold nothing usable.

        Such a file is not foreign: its rank may be the culprit.
        """
        series = {_series(path) for path in self._used if "rank" in path.name.lower()}
        series |= {_series(path) for path in self._dumps}
        known = self._used | self._damaged
        if blank := [path for path in paths if path not in known and _series(path) in series]:
            self._problems.append(f"Unlike its neighbours, nothing usable is in {listing(blank)}.")

    def dumps(self) -> Iterator[tuple[Path, bytes]]:
        """Yield the path and content of each Flight Recorder dump, one at a time."""
        for path, data in self._dumps.items():
            with self._noting(path):
                data = data or _joined(as_utf8(files.contents(path)))
            if data:
                yield path, data

    @contextlib.contextmanager
    def _noting(self, path: Path) -> Iterator[None]:
        """Turn a FileError into a warning about the file."""
        try:
            yield
        except FileError as error:
            self._damaged.add(path)
            self._problems.append(f"{path} was not read in full: {error}.")

    def _read_text(self, path: Path, blocks: Iterable[bytes]) -> bool:
        """Pass a text file's blocks to the log readers, and return whether its end is whole."""
        ours = is_output = False
        passed = 0
        block = b""
        for block in blocks:
            if any(holds(block, marker) for marker in megatrace.MARKERS):
                self.megatrace.feed(path, block)
                ours = True
            if any(holds(block, marker) for marker in nccl.MARKERS):
                self.nccl.feed(path, block)
                ours = True
            ours |= self.watchdog.feed(path, block)
            if ours:
                self._used.add(path)
            passed += len(block)
            if not ours and files.is_binary(block):
                break
            # Megatrace's own files hold nothing else, and are too large to go through twice.
            is_megatrace = block.startswith(b"[save_count") and path.name.startswith("rank_")
            if path.suffix not in _NOT_OUTPUT and not is_megatrace:
                is_output |= self.output.feed(path, block)
            if not (ours or is_output) and passed > MAX_FOREIGN_BYTES:
                raise FileError(f"its first {passed // 2**20:,} MiB hold no line of a known format")
        return not _ends_torn(block)


def _series(path: Path) -> tuple[Path, str]:
    """Return a key that is equal for a folder's files whose names differ only in numbers."""
    return path.parent, re.sub(r"\d+", "0", path.name)


def _joined(pieces: Iterable[bytes]) -> bytes:
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > MAX_DUMP_BYTES:
            raise FileError(f"it is larger than a dump's limit of {MAX_DUMP_BYTES // 2**30} GiB")
    return bytes(data)


def _ends_torn(block: bytes) -> bool:
    """Whether a block breaks off within a log line. One that only lacks its line feed is whole."""
    if not block.endswith(files.TORN + b"\n"):
        return False
    last = block[:-2].rpartition(b"\n")[2]
    return not last or (bool(_BEGUN.search(last)) and not _ENDED.search(last))
