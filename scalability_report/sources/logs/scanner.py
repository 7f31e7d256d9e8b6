"""Go through a log once, and sort what its lines say into jobs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_report.files import FileError
from scalability_report.sources.logs.description import Field, Format, Line, Logged
from scalability_report.sources.logs.steps import Columns

Ending = Literal["out_of_memory", "time_limit", "cancelled", "failed", "traceback"]

#: The most jobs in one file, and the most lines of one kind that are kept for a job.
MAX_JOBS, _MAX_LISTED = 10_000, 200_000
#: A text to look for, and the ending that it shows if no step follows it.
_ENDINGS: dict[bytes, Ending] = {
    b"out of memory": "out_of_memory",
    b"oom-kill event": "out_of_memory",
    b"oom_kill event": "out_of_memory",
    b"DUE TO TIME LIMIT": "time_limit",
    b" CANCELLED AT ": "cancelled",
    b"ChildFailedError": "failed",
    b"Exited with exit code": "failed",
    b"Traceback (most recent call last)": "traceback",
}


@dataclass
class ScannedJob:
    """One job of a log, as each of the formats in it describes it."""

    by_format: dict[Format, Logged] = field(default_factory=dict)
    #: What the output after its last step shows, in the order of first appearance.
    endings: list[Ending] = field(default_factory=list)

    @property
    def trained(self) -> bool:
        return any(logged.trained for logged in self.by_format.values())

    @property
    def is_over(self) -> bool:
        """Whether a line that opens a job belongs to another. A traceback alone may be harmless."""
        return self.trained or bool(self.by_format and set(self.endings) - {"traceback"})


class Scanner:
    """Is fed a file's blocks of lines. `jobs` holds what has been found so far."""

    def __init__(self, formats: Sequence[Format]) -> None:
        self._unseen = list(formats)
        self._formats: list[Format] = []
        self.jobs = [ScannedJob()]

    def feed(self, block: bytes) -> None:
        for one in list(self._unseen):
            if any(sign.encode() in block for sign in one.signs):
                self._unseen.remove(one)
                self._formats.append(one)
        lines = [
            (one, line)
            for one in self._formats
            for line in one.lines
            if line.needle.encode() in block
        ]
        cuts = {
            block.rfind(b"\n", 0, match.start()) + 1
            for _, line in lines
            if line.opens
            for match in line.expression.finditer(block)
        }
        for start, end in itertools.pairwise(sorted({0, len(block), *cuts})):
            if start in cuts and self.jobs[-1].is_over:
                if len(self.jobs) >= MAX_JOBS:
                    raise FileError(f"it holds more than the limit of {MAX_JOBS:,} jobs")
                self.jobs.append(ScannedJob())
            if self._formats:
                self._read(block[start:end], lines)

    def _read(self, text: bytes, lines: Iterable[tuple[Format, Line]]) -> None:
        """Read text that belongs to one job."""
        job, last_step = self.jobs[-1], -1
        for one, line in lines:
            first = line.expression.search(text) if line.needle.encode() in text else None
            if first:
                logged = job.by_format.setdefault(one, Logged())
                _note(logged, line, first, is_late=job.trained)
                if line.trains:
                    logged.trained, last_step = (
                        True,
                        max(last_step, text.rfind(line.needle.encode())),
                    )
        for one in self._formats:
            if one.fields and (found := _step_columns(text, one.fields)):
                logged = job.by_format.setdefault(one, Logged())
                logged.table.add(found[0])
                logged.trained, last_step = True, max(last_step, found[1])
        if last_step >= 0:
            job.endings.clear()
        places = {text.find(needle, last_step + 1): kind for needle, kind in _ENDINGS.items()}
        seen = [places[place] for place in sorted(places) if place >= 0]
        job.endings = list(dict.fromkeys([*job.endings, *seen]))


def _note(logged: Logged, line: Line, first: re.Match[bytes], *, is_late: bool) -> None:
    """Keep what a kind of line says. Once a job trains, its facts no longer change."""
    matches = line.expression.finditer(first.string, first.start())
    if line.listed:
        kept = logged.lists[line.listed]
        room = itertools.islice(matches, _MAX_LISTED - len(kept))
        kept += (tuple(_text(group) for group in match.groups(b"")) for match in room)
        return
    if "key" in line.expression.groupindex:
        facts = {_text(match["key"]): _text(match["value"]) for match in matches}
    else:
        facts = {name: _text(value) for name, value in first.groupdict().items() if value}
    logged.facts = {**facts, **logged.facts} if is_late else {**logged.facts, **facts}


def _text(value: bytes) -> str:
    return value.decode(errors="replace").strip()


def _step_columns(text: bytes, fields: Sequence[Field]) -> tuple[Columns, int] | None:
    """Return the figures of the step lines, and where the last one is. None if there is none."""
    finder, *others = fields
    leads = finder.expression.findall(text)
    if not leads:
        return None
    columns = {finder.column: _numbers(leads) * finder.factor}
    for one in others:
        if one.column not in columns and (values := one.expression.findall(text)):
            is_aligned = len(values) == len(leads)
            numbers = _numbers(values) if is_aligned else _by_line(text, finder, one)
            columns[one.column] = numbers * one.factor
    return columns, _last_match(text, finder)


def _numbers(texts: list[bytes]) -> Floats:
    return np.array(b" ".join(texts).replace(b",", b"").split(), dtype=float)


def _by_line(text: bytes, finder: Field, other: Field) -> Floats:
    """Return a figure of each step line, where some lack it or other lines have it too."""
    values = []
    for lead in finder.expression.finditer(text):
        start, end = text.rfind(b"\n", 0, lead.start()) + 1, text.find(b"\n", lead.end())
        # Where two ranks' lines ran together, the figure after the step's number is its own.
        search = other.expression.search
        match = search(text, lead.start(), end + 1) or search(text, start, lead.end())
        values.append(match[1] if match else b"nan")
    return _numbers(values)


def _last_match(text: bytes, finder: Field) -> int:
    """Return where the last step line is, looking back from the end ever further."""
    reach = 1024
    while not (found := list(finder.expression.finditer(text, max(len(text) - reach, 0)))):
        reach *= 4
    return found[-1].start()
