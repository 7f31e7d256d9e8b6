"""Go through a log once, and sort what its lines say into jobs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from scalability_report.endings import spellings
from scalability_report.endings.clues import StopReason
from scalability_report.files import FileError
from scalability_report.shapes import Layouts, Scanner
from scalability_report.sources.logs.description import Format, Line, Logged
from scalability_report.sources.logs.steps import Columns

Ending = Literal["out_of_memory", "time_limit", "cancelled", "failed", "traceback"]

#: The most jobs in one file, and the most lines of one kind that are kept for a job.
MAX_JOBS, MAX_LISTED = 10_000, 200_000
_MAX_STEPS_IN_LINE = 64
_OF_STOPS: dict[StopReason, Ending] = {
    "oom_kill": "out_of_memory",
    "time_limit": "time_limit",
    "node_failure": "failed",
    "preempted": "cancelled",
    "cancelled": "cancelled",
}
#: A text to look for, and the ending that it shows if no step follows it.
_ENDINGS: dict[bytes, Ending] = {
    **{text.encode(): "out_of_memory" for text in spellings.NO_MEMORY},
    **{text.encode(): _OF_STOPS[why] for text, why in spellings.STOPS.items() if why in _OF_STOPS},
    spellings.CHILD_FAILED.encode(): "failed",
    spellings.TASK_FAILED.encode(): "failed",
    spellings.TRACEBACK.encode(): "traceback",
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


class LogScanner:
    """Is fed a file's blocks of lines. `jobs` holds what has been found so far."""

    def __init__(self, formats: Sequence[Format]) -> None:
        self._unseen = list(formats)
        self._formats: list[Format] = []
        self._columns = list(dict.fromkeys(f.column for one in formats for f in one.fields))
        self._shapes = Scanner(self._columns, self._describe)
        self.jobs = [ScannedJob()]

    def feed(self, block: bytes) -> None:
        scanned, examples = self._shapes.scan(block), self._shapes.examples()
        if new := [one for one in self._unseen if any(s.encode() in examples for s in one.signs)]:
            self._unseen = [one for one in self._unseen if one not in new]
            self._formats += new
            self._shapes = Scanner(self._columns, self._describe)  # Known lines may now be steps.
            scanned = self._shapes.scan(block)
        if not self._formats:
            return
        lines = [
            (one, x) for one in self._formats for x in one.lines if x.needle.encode() in examples
        ]
        endings = [needle for needle in _ENDINGS if needle in examples]
        columns = {
            name: scanned.decimal(name) for name in self._columns if scanned.length(name).any()
        }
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
            text, rows = block[start:end], slice(*scanned.line_starts.searchsorted([start, end]))
            last_step = self._note_lines(text, lines)
            if rows.stop > rows.start:
                self._add_steps(scanned.code[rows], {n: v[rows] for n, v in columns.items()})
                last_step = max(last_step, int(scanned.line_starts[rows][-1]) - start)
            self._note_endings(text, last_step, endings)

    def _describe(self, line: bytes) -> Layouts:
        """Yield the format and the places of the figures, for each step that a line tells of."""
        line += b"\n"
        for code, one in enumerate(self._formats):
            leads = list(one.fields[0].expression.finditer(line)) if one.fields else []
            # Several ranks' lines may have run together.
            for lead in leads[:_MAX_STEPS_IN_LINE]:
                spans = {one.fields[0].column: lead.span(1)}
                for other in one.fields[1:]:
                    search = other.expression.search
                    match = search(line, lead.start()) or search(line, 0, lead.end())
                    if match and other.column not in spans:
                        spans[other.column] = match.span(1)
                yield code, [spans.get(name, (0, 0)) for name in self._columns]

    def _add_steps(self, codes: NDArray[np.int32], columns: Columns) -> None:
        for code in np.unique(codes).tolist():
            one, own = self._formats[code], codes == code
            logged = self.jobs[-1].by_format.setdefault(one, Logged())
            figures = {f.column: columns[f.column][own] for f in one.fields if f.column in columns}
            logged.table.add({n: v for n, v in figures.items() if np.isfinite(v).any()}, own.sum())
            logged.trained = True

    def _note_lines(self, text: bytes, lines: Iterable[tuple[Format, Line]]) -> int:
        """Keep the facts in text of one job. Returns where it last shows training, or -1."""
        job, last_step = self.jobs[-1], -1
        for one, line in lines:
            if first := line.needle.encode() in text and line.expression.search(text):
                logged = job.by_format.setdefault(one, Logged())
                _note(logged, line, first, is_late=job.trained)
                if line.trains:
                    logged.trained = True
                    last_step = max(last_step, text.rfind(line.needle.encode()))
        return last_step

    def _note_endings(self, text: bytes, last_step: int, needles: Iterable[bytes]) -> None:
        job = self.jobs[-1]
        places = {text.find(needle, last_step + 1): _ENDINGS[needle] for needle in needles}
        seen = [places[place] for place in sorted(places) if place >= 0]
        job.endings = list(dict.fromkeys([*(job.endings if last_step < 0 else ()), *seen]))


def _note(logged: Logged, line: Line, first: re.Match[bytes], *, is_late: bool) -> None:
    """Keep what a kind of line says. Once a job trains, its facts no longer change."""
    matches = line.expression.finditer(first.string, first.start())
    if line.listed:
        kept = logged.lists[line.listed]
        room = itertools.islice(matches, MAX_LISTED - len(kept))
        kept += (tuple(_text(group) for group in match.groups(b"")) for match in room)
        return
    if "key" in line.expression.groupindex:
        facts = {_text(match["key"]): _text(match["value"]) for match in matches}
    else:
        facts = {name: _text(value) for name, value in first.groupdict().items() if value}
    logged.facts = {**facts, **logged.facts} if is_late else {**logged.facts, **facts}


def _text(value: bytes) -> str:
    return value.decode(errors="replace").strip()
