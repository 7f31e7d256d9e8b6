"""Undo the wrapping of lines by terminals, loggers and bug reports.

A wrap may fall within a word or swallow a space. So all white space is removed, and messages are
matched without it.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from scalability_report.diagnosis.readers.scanning import holds

#: What launchers and loggers put before every line, and so also before the rest of a wrapped one.
_LINE_PREFIX: Final = re.compile(
    r"""(?:[ \t>│|]+                                     # indentation, quotation and boxes
    | \[(?:rank|default)\d+\]:(?!\ ?\[(?:[EWIF][\d ]|PG|Rank)|.{0,60}\[(?:PG|Rank)\ )
    | \[\d+,\d+\]<std(?:err|out)>:(?!.{0,80}\[(?:PG|Rank)\ )
    | \[?\d{4}[-/]\d\d[-/]\d\d[T\ ]\d\d:\d\d[\d:.,]*(?:Z|\+\d\d:?\d\d)?\]?
    | \(\w[^()\n]{0,80}\ pid=\d+[^()\n]{0,40}\)          # Ray and vLLM
    | \[\d+\]\ (?=\[|[A-Z])                              # line numbers
    | (?:\d+|[a-z][\w.-]*\d):\                           # srun's label and pdsh's host
    )*""",
    re.VERBOSE,
)
#: Colour codes that lost their escape character, the escapes of JSON and Markdown, and the source
#: line that Rich writes in the right margin.
_LITTER: Final = re.compile(
    r"(?:\^\[|\ufffd|\\u001b|\\x1b|#033)?\[[\d;]{1,12}m|\\[nt]|#01[12]|[\\`│\x1a]| \w+\.py:\d+ *$",
    re.MULTILINE,
)
#: The only message that ends in a number, and the rest of a number that was wrapped.
_OPEN_NUMBER: Final = re.compile(r"completed(?:NCCL)?work:-?\d+$")
_REST_OF_NUMBER: Final = re.compile(r"\d+(?:\.(?!\d)|$)")
_OPEN_NUMBER_LENGTH: Final = 48


@dataclass(frozen=True)
class Unwrapped:
    """Some lines, joined and without white space."""

    text: str
    #: Where each of the lines begins in `text`.
    line_starts: Sequence[int]

    def line_at(self, position: int) -> int:
        return bisect.bisect_right(self.line_starts, position)


def passages(block: bytes, markers: Iterable[bytes], reach_bytes: int) -> Iterator[bytes]:
    """Yield the runs of whole lines that are within `reach_bytes` of a line with a marker."""
    spans = []
    for marker in markers:
        at = block.find(marker) if holds(block, marker) else -1
        while at >= 0:
            start, end = block.rfind(b"\n", 0, at), block.index(b"\n", at)
            first = block.rfind(b"\n", 0, max(start - reach_bytes, 0)) + 1
            spans.append((first, block.find(b"\n", end + reach_bytes) + 1 or len(block)))
            at = block.find(marker, end)
    start = end = 0
    for first, last in sorted(spans):
        if first > end:
            if end:
                yield block[start:end]
            start = first
        end = max(end, last)
    if end:
        yield block[start:end]


def unwrap(passage: bytes) -> Unwrapped:
    """Return the lines of a passage joined, without their prefixes and white space."""
    parts, starts, length, tail = [], [], 0, ""
    for line in _LITTER.sub("", passage.decode(errors="replace")).split("\n"):
        prefix = _LINE_PREFIX.match(line)
        part = "".join(line[prefix.end() if prefix else 0 :].split())
        if part[:1].isdigit() and _OPEN_NUMBER.search(tail) and not _REST_OF_NUMBER.match(part):
            part = f".{part}"
        starts.append(length)
        parts.append(part)
        length += len(part)
        tail = (tail + part[-_OPEN_NUMBER_LENGTH:])[-_OPEN_NUMBER_LENGTH:]
    return Unwrapped("".join(parts), starts)
