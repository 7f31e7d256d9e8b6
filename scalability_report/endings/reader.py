"""Go through a job's output once, and keep the few lines that say how it ended."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Final

import numpy as np

from scalability_report import files
from scalability_report.endings import launchers, spellings, tracebacks
from scalability_report.endings.clues import Clue, Speaker, Transcript
from scalability_report.endings.prefixes import split_spliced, strip_prefixes
from scalability_report.shapes import Layouts, Scanner

#: Standard output is buffered, so some steps can appear after the error that ended a job. A
#: buffer of 8 KiB holds fewer lines than this, so a clue before so many steps was survived.
MAX_BUFFERED_STEPS: Final = 500
#: After this many errors' lines in a row, the first cause has been seen. Of each later block only
#: the last few are read, so that a flood of echoes costs neither time nor memory.
_FLOOD_LINES, _LINES_IN_FLOOD = 100_000, 40
#: A launcher writes a few lines for each rank. Beyond this many, they count as a flood too.
_MAX_LAUNCHER_LINES: Final = 300_000
#: A fingerprint mismatch is the longest message, with 900 characters or 12 wrapped lines.
_MAX_LINE_BYTES, _MAX_WRAPPED_LINES = 4000, 14

_PROGRESS, _ERROR, _LAUNCHER, _IDENTITY = range(4)
_FINISH_SIGNS: Final = (
    *("finished", "complete", "done", "ended", "ully"),
    *("train_runtime", "reached", "run_stop"),
)
_IDENTITY_SIGN: Final = re.compile(rb"nranks \w+ cudaDev|Bootstrap ?: Using|OOB ")
_COMMUNICATOR: Final = re.compile(r" rank (\d{1,6}) nranks (\d{1,6}) cudaDev")
_ADDRESS: Final = re.compile(r"\w:(\d{1,3}(?:\.\d{1,3}){3})<")
_COUNTED: Final = re.compile(r"(?i)(step|iter|iteration|epoch)[ :\[]+(\d+) ?/ *(\d+)")
_CHILD: Final = re.compile(r"[Pp]rocess (\d+) (spawned with command|exits successfully)")
_RESULT: Final = re.compile(r"(?i)loss|acc|done|finished|complete|100%")


def _any_of(signs: tuple[str, ...]) -> re.Pattern[bytes]:
    return re.compile("|".join(map(re.escape, signs)).encode())


_LAUNCHER_SIGN, _ERROR_SIGN = _any_of(launchers.SIGNS), _any_of(tracebacks.SIGNS)
_FINISH_SIGN: Final = _any_of(_FINISH_SIGNS)


def read_output(path: Path) -> Transcript:
    """Return the transcript of one file, as far as it can be read."""
    reader = OutputReader()
    with contextlib.suppress(files.FileError):
        for block in files.blocks_of_lines(files.contents(path)):
            reader.feed(path, block)
    return reader.transcript


def _describe(line: bytes) -> Layouts:
    """Return what a line of this shape may be, in the form that the scanner asks for."""
    if b" NCCL INFO " in line and b"WARN" not in line and b"Error" not in line:
        return [(_IDENTITY, ())] if _IDENTITY_SIGN.search(line) else []
    if _LAUNCHER_SIGN.search(line) or b" spawned with command" in line:
        return [(_LAUNCHER, ())]
    if _ERROR_SIGN.search(line):
        return [(_ERROR, ())]
    lowered = line.lower()
    if _FINISH_SIGN.search(lowered) and spellings.says_finished(_decode(line, Path())[1]):
        return [(_LAUNCHER, ())]
    return [(_PROGRESS, ())] if spellings.PROGRESS.search(lowered) else []


def _decode(line: bytes, path: Path) -> tuple[Speaker, str]:
    return strip_prefixes(_text(line), path)


def _text(line: bytes) -> str:
    # What is long is a tensor or a command. The start says enough.
    return line[:_MAX_LINE_BYTES].removesuffix(files.TORN).decode(errors="replace")


class OutputReader:
    """Is fed the blocks of lines of a job's output files, one file after the other."""

    def __init__(self) -> None:
        self.transcript = Transcript()
        self._shapes = Scanner((), _describe)
        self._launchers = launchers.LauncherReader(self.transcript, self._clue)
        self._tracebacks = tracebacks.TracebackReader(self.transcript, self._clue)
        self._order = itertools.count()
        self._progress = 0
        self._error_lines = self._launcher_lines = 0
        self._running: set[tuple[Path, str]] = set()
        self._communicator_size: dict[tuple[str, int], int] = {}

    def feed(self, path: Path, block: bytes) -> bool:
        """Read a block, and return whether any of its lines was of interest."""
        scanned = self._shapes.scan(block)
        if not len(scanned):
            return False
        code, starts = scanned.code, scanned.line_starts
        progress = self.transcript.progress.get(path, 0) + np.cumsum(code == _PROGRESS)
        for start in starts[code == _IDENTITY].tolist():
            self._read_identity(*_decode(_line_at(block, start), path))
        self.transcript.progress[path] = total = int(progress[-1])
        steps = starts[code == _PROGRESS]
        if len(steps) >= MAX_BUFFERED_STEPS:
            self._error_lines = self._launcher_lines = 0
        if len(steps):
            self._forget_survived()
        is_recent = total - progress < MAX_BUFFERED_STEPS
        errors = np.flatnonzero(is_recent & (code == _ERROR))
        of_launchers = np.flatnonzero(is_recent & (code == _LAUNCHER))
        if self._error_lines > _FLOOD_LINES:
            errors = errors[-_LINES_IN_FLOOD:]
        if self._launcher_lines > _MAX_LAUNCHER_LINES:
            of_launchers = of_launchers[-_LINES_IN_FLOOD:]
        self._error_lines += len(errors)
        self._launcher_lines += len(of_launchers)
        for row in np.union1d(errors, of_launchers).tolist():
            self._progress = int(progress[row])
            self._read_line(path, block, int(starts[row]), is_error=code[row] == _ERROR)
        if len(steps):
            self._progress = total
            self._read_last_step(*_decode(_line_at(block, int(steps[-1])), path))
        return True

    def _clue(self, speaker: Speaker, text: str) -> Clue:
        return Clue(speaker, text, next(self._order), self._progress)

    def _forget_survived(self) -> None:
        found = self.transcript

        def is_recent(clue: Clue) -> bool:
            return found.progress_after(clue) < MAX_BUFFERED_STEPS

        found.errors[:] = filter(is_recent, found.errors)
        found.exits[:] = filter(is_recent, found.exits)
        found.stops[:] = filter(is_recent, found.stops)

    def _read_line(self, path: Path, block: bytes, start: int, *, is_error: bool) -> None:
        line = _line_at(block, start)
        for part in split_spliced(_text(line)):
            speaker, text = strip_prefixes(part, path)
            if None not in (speaker.rank, speaker.task) and speaker.rank != speaker.task:
                self.transcript.has_agents = True
            after = (block, start + len(line) + 1, speaker)
            if not is_error:
                if self._launchers.read(speaker, text, next(_following(*after), "")):
                    continue
                if self._has_running_children(path, text):
                    continue
                if spellings.says_finished(text) and not spellings.EXCEPTION.match(text):
                    self.transcript.finish = self._clue(speaker, text)
                    self.transcript.is_finish_vouched |= bool(spellings.VOUCHED_FINISH.search(text))
                    continue
            self._tracebacks.read(self._launchers.quoted_by(speaker), text, _following(*after))

    def _has_running_children(self, path: Path, text: str) -> bool:
        """Whether DeepSpeed's launcher tells of a rank's start or end, while others still run."""
        if not (match := _CHILD.search(text)):
            return False
        if match[2].startswith("spawned"):
            self._running.add((path, match[1]))
        else:
            self._running.discard((path, match[1]))
        return bool(self._running)

    def _read_last_step(self, speaker: Speaker, text: str) -> None:
        """Keep the latest step. It shows the end if it is the last of a known number."""
        found = self.transcript
        found.last_progress = found.last_progress_of[speaker.file] = text
        counts = _COUNTED.findall(text)
        names = {name.lower() for name, _, _ in counts}
        is_within_epoch = "epoch" in text.lower() and "epoch" not in names
        # An epoch's number without a result is the heading under which it begins.
        is_heading = names == {"epoch"} and not _RESULT.search(text)
        if is_within_epoch or is_heading or spellings.OTHER_PHASE.search(text):
            return
        if counts and all(done == of for _, done, of in counts):
            # Errors in this block were read before it, so its own place would mislead.
            last = replace(self._clue(speaker, text), order=-1)
            is_known = found.finish is not None and not found.progress_after(found.finish)
            found.finish = found.finish if is_known else last

    def _read_identity(self, speaker: Speaker, text: str) -> None:
        if speaker.host is None or speaker.pid is None:
            return
        found, process = self.transcript, (speaker.host, speaker.pid)
        if match := _COMMUNICATOR.search(text):
            # A process's place in its largest communicator is taken for its global rank.
            if (size := int(match[2])) > self._communicator_size.get(process, 0):
                if size > (found.world_size or 0):
                    found.world_size = size
                    found.rank_of_process.clear()
                self._communicator_size[process] = size
                if size == found.world_size:
                    found.rank_of_process[process] = int(match[1])
        else:
            found.host_of_address |= dict.fromkeys(_ADDRESS.findall(text), speaker.host)


def _line_at(block: bytes, start: int) -> bytes:
    return block[start : block.index(b"\n", start)]


def _following(block: bytes, start: int, speaker: Speaker) -> Iterator[str]:
    """Yield the next lines that can be the speaker's. A wrapped line has no prefix of its own."""
    for _ in range(_MAX_WRAPPED_LINES):
        if start >= len(block):
            return
        line = _line_at(block, start)
        start += len(line) + 1
        who, text = _decode(line, speaker.file)
        if who in (speaker, replace(speaker, rank=None), Speaker(speaker.file)):
            yield text
        elif speaker.rank is None and speaker.task is None:
            return
