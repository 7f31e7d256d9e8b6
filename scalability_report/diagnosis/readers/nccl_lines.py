"""Parse the lines of NCCL's and RCCL's debug logs, without yet asking whose they are."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from scalability_report.diagnosis.evidence import MAX_RANKS, UNKNOWN
from scalability_report.diagnosis.readers.scanning import (
    LAST_SECOND,
    Columns,
    Integers,
    check_streams,
    operation_code,
)
from scalability_report.shapes import Layouts, ScannedLines, Scanner

MARKERS: Final = (b" NCCL INFO ",)

#: What a line is: a call, a call that cannot be read, news of a communicator, a process's start.
CALL, DAMAGED, INIT, BIRTH = 0, 32, 64, 96
_OPERATION, _KIND, _UNEVEN, _THINNED = 31, 96, 128, 256

_CALL_FIELDS: Final = ("opcount", "count", "datatype", "root", "comm", "place")
_TIME_FIELDS: Final = ("minute", "seconds", "fraction", "zone")
_FIELDS: Final = ("prefix", "writer", "body", *_CALL_FIELDS, *_TIME_FIELDS)
_NONE: Final = (0, 0)


def _pattern(text: bytes) -> re.Pattern[bytes]:
    """Compile a pattern in which % stands for a hexadecimal digit."""
    return re.compile(text.replace(b"%", b"[0-9a-f]"))


_HEADER = _pattern(rb":%{1,10}:%{1,10} \[-?%{1,4}\] NCCL INFO ")
_HOST = re.compile(rb"[\w.-]{0,128}")
_WRITER = re.compile(r"(.*):(\d+):\d+ \[(-?\d+)")
_NAME = _pattern(rb"(?P<name>(?<![A-Za-z])[A-Za-z]{1,32}): opCount\b")
_CALL = _pattern(
    rb" (?P<opcount>%+) sendbuff \S+ recvbuff \S+(?: acc \S+)? count (?P<count>%+)"
    rb" datatype (?P<datatype>%+) op %+ root (?P<root>-?%+) comm (?P<comm>0x%+ \[nranks=%+)\]"
    rb"(?: stream \S+ task %+ globalrank (?P<place>%+)(?=\s|$))?"
)
_INIT = _pattern(rb"(?:\w+:? )?comm 0x%+ rank %+ n[rR]anks %+")
_BIRTH = _pattern(rb"Bootstrap ?: Using")
_TIME = _pattern(
    rb"(?:(?P<minute>(?:%{4}[-/]%%[-/]%%[T _-]|(?<![0-9:]))%%:%%):|(?<![\w.=])(?=%{10}\b))"
    rb"(?P<seconds>%{10}|%%)(?:[.,](?P<fraction>%{1,9})%*)?(?P<zone>[+-]%%:?%%)?(?![0-9:]%)"
)
#: The size of an element, indexed by ncclDataType_t.
_ELEMENT_BYTES: Final = np.array([1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1, 1])


class LoggingProcess(NamedTuple):
    """The process that wrote a line. If the line lost its head, host is "" and pid UNKNOWN."""

    file: int
    host: str
    pid: int


class Site(NamedTuple):
    """What a call's line says of its communicator."""

    writer: LoggingProcess
    #: The calling thread's, which need not be the communicator's.
    device: int
    pointer: str
    size: int
    #: RCCL's `globalrank`, which in spite of its name is the rank in this communicator.
    place: int


class OtherLine(NamedTuple):
    """A line that is no whole call. It has a row too, which places it among the calls."""

    row: int
    kind: int
    writer: LoggingProcess
    device: int
    text: str


def _describe(line: bytes) -> Layouts:
    """Yield the code and the fields' spans of each call or other event on a line."""
    headers = list(_HEADER.finditer(line))
    flags = _THINNED if b"x across cluster]" in line else 0
    # Ranks that share a file splice their lines, so each header opens a part.
    for index, header in enumerate([None, *headers]):
        start = header.end() if header else 0
        end = headers[index].start() if index < len(headers) else len(line)
        head, time = [_NONE, _NONE], [_NONE] * len(_TIME_FIELDS)
        if header:
            before = headers[index - 2].end() if index > 1 else 0
            host = _HOST.match(line[max(before, header.start() - 128) : header.start()][::-1])
            at = header.start() - (host.end() if host else 0)
            before = max(before, at - 256)
            writer = (at, header.end() - len(b"] NCCL INFO "))
            head = [(before, at) if index == 1 else _NONE, writer]
            if stamps := list(_TIME.finditer(line, before, at)):
                # NCCL's own is the last, and the truest unless it is the coarser.
                stamp = max(reversed(stamps), key=lambda stamp: bool(stamp["fraction"]))
                time = list(map(stamp.span, _TIME_FIELDS))
            for kind, pattern in ((INIT, _INIT), (BIRTH, _BIRTH)):
                if pattern.match(line, start, end):
                    body = (start, min(end, start + 400))
                    yield kind | flags, [*head, body, *[_NONE] * len(_CALL_FIELDS), *time]
        for name in _NAME.finditer(line, start, end):
            own = head if name.start() == start else [_NONE, _NONE]
            code = operation_code(name["name"]) | flags
            if name["name"].lower().endswith(b"allv"):
                code |= _UNEVEN
            if call := _CALL.match(line, name.end(), end):
                yield code, [*own, _NONE, *map(call.span, _CALL_FIELDS), *time]
            else:
                yield code | DAMAGED, [*own, _NONE, *[_NONE] * len(_CALL_FIELDS), *time]


class Lines:
    """Collects calls and other events from the blocks of one file after another."""

    def __init__(self) -> None:
        self.files: dict[Path, int] = {}
        self.sites: dict[Site, int] = {}
        self.events: list[OtherLine] = []
        #: What stands before a process's lines, for a sample of them.
        self.prefixes: dict[LoggingProcess, Counter[str]] = defaultdict(Counter)
        self.thinned = False
        self.columns = Columns(
            **dict.fromkeys(("site", "root"), np.int32),
            **dict.fromkeys(("opcount", "size", "time_ns"), np.int64),
            operation=np.int8,
        )
        self._known: dict[int, int] = {}
        self._scanner = Scanner(_FIELDS, _describe)

    def feed(self, path: Path, block: bytes) -> None:
        """Parse one block of whole lines from `path`."""
        file = self.files.setdefault(path, len(self.files))
        records = self._scanner.scan(block)
        if not len(records):
            return
        self.thinned |= bool((records.code & _THINNED).any())
        opcount = records.number("opcount", 16)
        count, datatype = records.number("count"), records.number("datatype")
        kind = records.code & _KIND
        kind[(kind == CALL) & ((opcount | count | datatype) < 0)] = DAMAGED
        site = records.look_up(
            self._known,
            lambda row: self._site(records, file, row) if kind[row] == CALL else UNKNOWN,
            ("writer", "comm", "place"),
            *(kind, np.full(len(records), file)),
        )
        for row in np.flatnonzero(site < 0).tolist():
            writer, device = self._writer(records, file, row)
            text = records.text("body", row).decode(errors="replace")
            what = int(kind[row]) or DAMAGED
            self.events.append(OtherLine(self.columns.rows + row, what, writer, device, text))
        check_streams(len(self.sites) + len(self.events) // 4)
        # Up to 2.21 some counts are bytes, with a type of one byte; this is bytes in every version.
        size = count * _ELEMENT_BYTES.take(datatype, mode="clip")
        self.columns.add(
            np.ones(len(records), bool),
            site=site,
            root=np.minimum(records.number("root"), MAX_RANKS),
            opcount=opcount,
            size=np.where(records.code & _UNEVEN, UNKNOWN, size),
            time_ns=_times(records),
            operation=records.code & _OPERATION,
        )

    def _writer(self, records: ScannedLines, file: int, row: int) -> tuple[LoggingProcess, int]:
        header = _WRITER.fullmatch(records.text("writer", row).decode())
        if not header:
            return LoggingProcess(file, "", UNKNOWN), UNKNOWN
        writer = LoggingProcess(file, header[1], int(header[2]))
        if len(self.prefixes[writer]) < 32:
            self.prefixes[writer][records.text("prefix", row).decode(errors="replace")] += 1
        return writer, int(header[3])

    def _site(self, records: ScannedLines, file: int, row: int) -> int:
        pointer, size = records.text("comm", row).decode().split(" [nranks=")
        place = records.text("place", row)
        if not (size.isdigit() and len(size) < 8 and 0 < int(size) <= MAX_RANKS):
            return UNKNOWN
        known = place.isdigit() and len(place) < 8 and int(place) < int(size)
        writer, device = self._writer(records, file, row)
        site = Site(writer, device, pointer, int(size), int(place) if known else UNKNOWN)
        return self.sites.setdefault(site, len(self.sites))


def _times(records: ScannedLines) -> Integers:
    """Return each record's time in nanoseconds, or UNKNOWN. Undated times count from midnight."""
    seconds, fraction = records.number("seconds"), records.nanoseconds("fraction")
    known = (seconds | fraction) >= 0
    if known.any():
        texts = ("minute", "zone")
        minute = records.look_up(
            {}, lambda i: _minute_s(*(records.text(t, i) for t in texts)), texts
        )
        seconds += minute
        known &= (minute >= 0) & (seconds <= LAST_SECOND)
    return np.where(known, seconds * 10**9 + fraction, UNKNOWN)


def _minute_s(text: bytes, zone: bytes) -> int:
    """Return a logged minute in seconds since 1970, or since midnight if it has no date."""
    if not text:
        return 0
    try:
        *date, hour, minute = map(int, re.split(rb"[-/T _:]", text))
        year, month, day = date or (1970, 1, 1)
        moment = datetime(year, month, day, hour, minute, tzinfo=timezone.utc)
        east_s = (int(zone[1:3]) * 60 + int(zone[-2:])) * 60 if zone and date else 0
    except ValueError:
        return UNKNOWN
    return int(moment.timestamp()) - (-east_s if zone.startswith(b"-") else east_s)
