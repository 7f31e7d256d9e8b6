"""Read whatever results lie under some paths, telling each file's kind by its content."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.spool import RANK_FILES, STATE_FILES
from scalability_profiling.shared.wording import counted, listing
from scalability_report import files
from scalability_report.decoding import as_utf8, read_limited
from scalability_report.files import FileError
from scalability_report.model import Exclusion, FileResult, NoRunsError, Records, Run, assemble
from scalability_report.sources.logs.description import Logged
from scalability_report.sources.logs.runs import FORMATS, read_job
from scalability_report.sources.logs.scanner import LogScanner, ScannedJob
from scalability_report.sources.logs.trainer import TRAINER
from scalability_report.sources.metrics import MetricKeys
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.spool import experiments_in, read_spool
from scalability_report.sources.table.files import MAX_FILE_BYTES, NoTableError
from scalability_report.sources.table.runs import read_table
from scalability_report.sources.tensorboard import is_event_file, read_event_files

#: A file with one of these names may quote a log, so it is tried as a table first.
_TABLE_SUFFIXES = {".csv", ".tsv", ".md", ".markdown", ".xlsx"}
_OF_A_REPORT = re.compile(r"(report|tables)\.\w+|summary\.csv|\w+\.(png|svg|pdf)")
#: No program prints so much without a line break.
_MAX_UNBROKEN_BYTES = 16 * 2**20
#: How many files an error message lists.
_MAX_NAMED = 10
_KINDS = (
    "Tables, spools, TensorBoard's files and the logs of Megatron, torchtitan, DeepSpeed, NeMo, "
    "Transformers and MLPerf are read."
)


class _SkippedError(InputError):
    """A file holds no results. The message completes a sentence about it."""


def read_paths(
    paths: Sequence[Path], experiment: str | None, options: ReadOptions, keys: MetricKeys
) -> Records:
    """Return the runs in these files and folders, and what was made of each file."""
    if not paths:
        raise InputError("Name at least one file or folder of results.")
    reader = _Reader(paths, options)
    for path in reader.found:
        reader.read(path)
    reader.add_saved()
    reader.read_spools(experiment)
    reader.read_events(keys)
    if not reader.runs:
        raise reader.nothing_found()
    first = paths[0].absolute()
    title = experiment or (first.name.partition(".")[0] if len(paths) == 1 else "")
    origin = listing((path.absolute().name for path in paths), 3)
    records = assemble(title or reader.root.name or "Results", origin, reader.runs)
    return replace(
        records,
        notes=tuple(reader.notes),
        files=tuple(path.resolve() for path in reader.used),
        results=tuple(reader.results),
        root=reader.root / next(iter(reader.found)).name if len(reader.found) == 1 else reader.root,
    )


def read_one_file(path: Path, experiment: str | None, options: ReadOptions) -> Records:
    """Read a file that should be a table. If it holds none, it may still be a log."""
    try:
        data = read_limited(path, MAX_FILE_BYTES, "Name a table with a row for each run.")
        records = read_table(path, data, options)
    except InputError as error:
        try:
            if not path.is_file():
                raise
            records = read_paths([path], experiment, options, MetricKeys())
        except InputError:
            raise error from None
    return replace(records, title=experiment or records.title, root=None)


class _Reader:
    """Collects the runs of one file after another."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions) -> None:
        self._options, self._named = options, set(paths)
        self.notes: list[str] = []
        self.found = files.find_files(paths, self.notes)
        folders = (path if path.is_dir() else path.parent for path in paths)
        self.root = Path(os.path.commonpath([os.path.normpath(one.absolute()) for one in folders]))
        self.runs: list[Run | Exclusion] = []
        self.results: list[FileResult] = []
        self.used: list[Path] = []
        self._spools: dict[Path, None] = {}
        self._events: defaultdict[Path, list[Path]] = defaultdict(list)
        #: The runs of JSON files, in which the Trainer repeats what its output says.
        self._saved: dict[Path, tuple[Run | Exclusion, str]] = {}
        self._trainer_results: set[str] = set()
        if options.name_pattern and self.found and not any(map(options.named_in, self.found)):
            raise InputError(
                f"--name-pattern “{options.name_pattern}” matches no path. They are "
                f"{listing(map(self._name, self.found), 3)}."
            )

    def read(self, path: Path) -> None:
        """Read a file, or note why it is skipped. Raises InputError if a named one is at fault."""
        try:
            if path.match(RANK_FILES):
                is_one_job = not self._named.isdisjoint((path, path.parent))
                self._spools[path.parent if is_one_job else path.parent.parent] = None
            elif not _is_part_of_spool(path):
                self._refuse_copies(path)
                self._read_content(path)
        except (_SkippedError, FileError) as error:
            self.results.append(FileResult(self._name(path), str(error), skipped=True))
        except InputError as error:
            if path in self._named or len(self.found) == 1:
                raise
            reason = str(error).removeprefix(f"{path} ").removeprefix(f"{path}, ").rstrip(".")
            self.results.append(FileResult(self._name(path), reason, skipped=True))
            self.notes.append(f"A file that may hold results was not read: {error}")

    def add_saved(self) -> None:
        """Add the Trainer's saved results, each once, unless a log has given them."""
        for path in sorted(self._saved, key=lambda path: path.name != "trainer_state.json"):
            found, result = self._saved[path]
            if result in self._trainer_results:
                reason = "it repeats the result of another file"
                self.results.append(FileResult(self._name(path), reason, skipped=True))
            else:
                self._add(path, "the Trainer's results", [found])
            self._trainer_results.add(result)

    def read_spools(self, experiment: str | None) -> None:
        for spool in self._spools:
            has_several = len(experiments_in(spool)) > 1
            records = read_spool(spool, experiment if has_several else None, None)
            self._add(spool, "a spool", [*records.runs, *records.excluded])

    def read_events(self, keys: MetricKeys) -> None:
        if not self._events:
            if keys != MetricKeys():
                raise InputError(
                    "The metric options are for TensorBoard's files, and none is here."
                )
            return
        names = {self._name(folder): folder for folder in self._events}
        if self.runs and not keys.metric:
            reason = "it holds TensorBoard's files, for which --step-time-metric must name a metric"
            self.results += [FileResult(name, reason, skipped=True) for name in names]
            return
        stated = {name: self._options.stated_for(folder) for name, folder in names.items()}
        for one in read_event_files({n: self._events[f] for n, f in names.items()}, stated, keys):
            self._add(names[one.run_id], "TensorBoard's files", [one])

    def nothing_found(self) -> InputError:
        skipped = [f"  {one.name}: {one.what}" for one in self.results[:_MAX_NAMED]]
        if len(self.results) > _MAX_NAMED:
            skipped.append(f"  and {len(self.results) - _MAX_NAMED:,} more")
        lead = "No file holds results:" if skipped else f"There is no file in {self.root}."
        return NoRunsError("\n".join([lead, *skipped, *self.notes[:1], _KINDS]))

    def _name(self, path: Path) -> str:
        name = os.path.relpath(path, self.root)
        return self.root.name if name == "." else name

    def _add(self, path: Path, kind: str, found: Sequence[Run | Exclusion]) -> None:
        runs = [one for one in found if isinstance(one, Run)]
        what = f"{kind}, with {counted(len(runs), 'run')}"
        if sizes := sorted({run.world_size for run in runs}):
            span = f"{sizes[0]:,} to " if len(sizes) > 1 else ""
            what += f" on {span}{counted(sizes[-1], 'node' if runs[0].in_nodes else 'worker')}"
        if len(found) > len(runs):
            what += f" and {len(found) - len(runs):,} excluded"
        self.runs += found
        self.used.append(path)
        self.results.append(FileResult(self._name(path), what))

    def _refuse_copies(self, path: Path) -> None:
        """Skip a file in a folder that only repeats others."""
        if path in self._named:
            return
        if path.suffix == ".gz" and path.with_suffix("") in self.found:
            raise _SkippedError("it is a packed copy of the file beside it")
        is_beside_report = path.with_name("report.json") in self.found
        if is_beside_report and _OF_A_REPORT.fullmatch(path.name):
            raise _SkippedError("it is part of a report")
        if path.name == "output.log" and path.with_name("spool").is_dir():
            raise _SkippedError("its job's spool is read instead")

    def _read_content(self, path: Path) -> None:
        with contextlib.closing(files.contents(path)) as pieces:
            head = next(pieces, b"")
            if is_event_file(head):
                return self._events[path.parent].append(path)
            is_workbook = head.startswith(b"PK\3\4") and b"xl/" in head
            if not is_workbook:
                _refuse_other_content(path, head)
            kept = _Kept(itertools.chain([head], pieces))
            if is_workbook:
                return self._read_table(path, kept.whole())
            if path.suffix.lower() in _TABLE_SUFFIXES:
                with contextlib.suppress(_SkippedError, NoTableError):
                    return self._read_table(path, kept.whole())
            scanner, damage = LogScanner(FORMATS), None
            try:
                for block in files.blocks_of_lines(as_utf8(_with_line_breaks(kept))):
                    scanner.feed(block)
            except FileError as error:
                damage = error
        if not self._read_log(path, scanner):
            if damage:
                raise damage
            if begun := [one.name for job in scanner.jobs for one in job.by_format]:
                raise _SkippedError(f"it has some lines of {begun[0]}, and no step")
            return self._read_table(path, kept.whole())
        if damage:
            self.notes.append(f"{self._name(path)} was read only in part: {damage}.")
        return None

    def _read_table(self, path: Path, data: bytes | None) -> None:
        unknown = "it is no table of results, and no log that we know"
        if data is None:
            limit = f"{MAX_FILE_BYTES // 2**20} MiB"
            raise _SkippedError(f"it is no log that we know, and over a table's limit of {limit}")
        if data.lstrip().startswith(b"{"):
            raise _SkippedError(unknown)
        try:
            records = read_table(path, data, self._options)
        except NoTableError:
            if len(self.found) == 1 and path.suffix.lower() in _TABLE_SUFFIXES:
                raise  # It says what a table lacks.
            raise _SkippedError(unknown) from None
        prefix = f"{self._name(path)}, " if len(self.found) > 1 else ""
        found: list[Run | Exclusion] = [replace(r, name=prefix + r.name) for r in records.runs]
        found += [replace(one, run=prefix + one.run) for one in records.excluded]
        self._add(path, "a table", found)
        self.notes += [f"{prefix[:-2]}: {note}" if prefix else note for note in records.notes]

    def _read_log(self, path: Path, scanner: LogScanner) -> bool:
        """Add a log's jobs. Returns False if it has none that trained or that failed."""
        jobs = [job for job in scanner.jobs if job.trained or (job.by_format and job.endings)]
        name, stated = self._name(path), self._options.stated_for(path)
        read = [
            read_job(job, f"{name}, job {number}" if len(jobs) > 1 else name, stated)
            for number, job in enumerate(jobs, 1)
        ]
        if path.suffix == ".json" and [one for one, _ in read] == [TRAINER]:
            if not jobs[0].by_format[TRAINER].completed:
                raise _SkippedError("the Trainer saved it before its end, and so without a time")
            self._saved[path] = read[0][1], _trainer_result(jobs[0])
        elif read:
            self._trainer_results.update(map(_trainer_result, jobs))
            kinds = listing(dict.fromkeys(one.name for one, _ in read))
            self._add(path, f"a log of {kinds}", [found for _, found in read])
        return bool(read)


class _Kept:
    """A file's pieces, of which the first are kept in case it turns out to be a table."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._kept: list[bytes] = []
        self._size_bytes = 0

    def __iter__(self) -> Iterator[bytes]:
        yield from list(self._kept)
        for piece in self._pieces:
            if self._size_bytes <= MAX_FILE_BYTES:
                self._kept.append(piece)
            self._size_bytes += len(piece)
            yield piece

    def whole(self) -> bytes | None:
        """Return the file's content, or None if it is too large for a table."""
        for _ in self:
            if self._size_bytes > MAX_FILE_BYTES:
                return None
        return b"".join(self._kept) if self._size_bytes <= MAX_FILE_BYTES else None


def _trainer_result(job: ScannedJob) -> str:
    """Return the Trainer's time and rate, in the four digits that it prints."""
    logged = job.by_format.get(TRAINER, Logged())
    figures = (logged.number(name) or 0 for name in ("train_runtime", "train_samples_per_second"))
    return " ".join(f"{figure:.4g}" for figure in figures)


def _refuse_other_content(path: Path, head: bytes) -> None:
    if not head:
        raise _SkippedError("it is empty")
    if head.startswith(b"SQLite format"):
        raise _SkippedError("it is a database. For an MLflow store, use --tracking-uri")
    if files.is_archive(path, head):
        raise _SkippedError("it is an archive. Unpack it first")
    if files.is_binary(next(as_utf8([head]))):
        raise _SkippedError("it is not text")


def _with_line_breaks(pieces: _Kept) -> Iterator[bytes]:
    """Yield the pieces, and raise FileError once a line has gone on for too long."""
    unbroken_bytes = 0
    for piece in pieces:
        unbroken_bytes = 0 if b"\n" in piece or b"\r" in piece else unbroken_bytes + len(piece)
        if unbroken_bytes > _MAX_UNBROKEN_BYTES:
            raise FileError(f"it has a line of over {_MAX_UNBROKEN_BYTES // 2**20} MiB")
        yield piece


def _is_part_of_spool(path: Path) -> bool:
    """Return whether this is one of the small files beside the ranks' own in a job's folder."""
    return any(map(path.match, STATE_FILES)) and any(path.parent.glob(RANK_FILES))
