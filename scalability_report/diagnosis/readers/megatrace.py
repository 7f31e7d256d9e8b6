"""Read Megatrace's logs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.wording import counted, listing
from scalability_report.diagnosis.evidence import (
    MAX_RANKS,
    MEGATRACE,
    UNKNOWN,
    Evidence,
    Operations,
    RankState,
    Stream,
)
from scalability_report.diagnosis.readers.megatrace_hashes import Spelling, restore_hashes
from scalability_report.diagnosis.readers.megatrace_runs import latest_run
from scalability_report.diagnosis.readers.scanning import (
    LAST_SECOND,
    ColumnArrays,
    Columns,
    UnusableError,
    check_streams,
    operation_code,
    rows_by_value,
)
from scalability_report.shapes import Layouts, Scanner

MARKERS: Final = (b"[save_count ", b"] Fun ")

_FIELDS: Final = (
    *("save", "seconds", "fraction", "rank", "size", "address", "count", "hash"),
    *("message", "host"),
)
# Some builds put each field in brackets, and the PCI address among them.
_CALL = re.compile(
    rb"""(?:\[save_count\ (?P<save>[0-9a-f]+)\]\s+)?
    (?P<message>\[(?P<seconds>[0-9a-f]+)(?:\.(?P<fraction>[0-9a-f]{1,9})[0-9a-f]*)?\]
    \s+\[Rank\ (?P<rank>[0-9a-f]{1,7})\]\s+(?:\[PCI\ [^\]]{0,32}\]\s+)?
    \[?Func?\s+(?P<name>\w{1,64})\]?\s+\[?Data\s+(?P<size>[0-9a-f]+)\]?
    \s+\[?stream\s+(?P<address>0x[0-9a-fA-F]{1,16}|\(nil\)|0)\]?
    \s+\[?opCount\s+(?P<count>[0-9a-f]+)
    (?P<more>\]?\s+\[?g(?:roupHash\s+(?P<hash>-?(?:0x)?[0-9a-f]{0,20})|[roupHash]*))?)
    \]?(?P<end>\s*$)?""",
    re.VERBOSE,
)
_HOST = re.compile(rb"(?:\[[^\]]{1,128}\] ){3}\[([^\]]{1,128})\] (?=\[save_count)")
_TRACE = re.compile(rb"\[save_count |\] \[?Func? \w+\]? \[?Data ")

# A record's code is its operation, with these flags.
_OPERATION, _TORN_COUNT, _TORN_HASH, _PER_STREAM, _UNREADABLE = 31, 32, 64, 128, 256


def _describe(line: bytes) -> Layouts:
    """Yield the code and the fields' spans of each call on a line, readable or not."""
    if not (traces := _TRACE.findall(line)):
        return
    host = _HOST.match(line)
    calls = list(_CALL.finditer(line))
    for call in calls:
        code = operation_code(call["name"])
        if call["end"] is None:
            code |= _TORN_HASH if call["more"] else _TORN_COUNT | _TORN_HASH
        if call["name"].startswith(b"nccl"):
            code |= _PER_STREAM
        yield code, [*map(call.span, _FIELDS[:-1]), host.span(1) if host else (0, 0)]
    for _ in range(max(traces.count(b"[save_count "), 1) - len(calls)):
        yield _UNREADABLE, [(0, 0)] * len(_FIELDS)


class MegatraceReader:
    """Collects Megatrace calls from the blocks of one file after another."""

    def __init__(self) -> None:
        self._scanner = Scanner(_FIELDS, _describe)
        self._files: dict[Path, int] = {}
        self._spellings: dict[Spelling, int] = {}
        self._known: dict[int, int] = {}
        self._skipped = 0
        self._columns = Columns(
            **dict.fromkeys(("stream", "file", "save"), np.int32),
            **dict.fromkeys(("sequence", "size", "time_ns"), np.int64),
            operation=np.int8,
            torn=np.bool_,
        )

    def feed(self, path: Path, block: bytes) -> None:
        """Parse one block of whole lines from `path`."""
        records = self._scanner.scan(block)
        if not len(records):
            return
        rank, seconds, size, count = map(records.number, ("rank", "seconds", "size", "count"))
        fraction = records.nanoseconds("fraction")
        good = (rank | seconds | size | count | fraction) >= 0
        good &= (rank < MAX_RANKS) & (seconds <= LAST_SECOND)
        self._skipped += len(records) - int(np.count_nonzero(good))
        flags = records.code & (_TORN_HASH | _PER_STREAM)
        hashed = records.length("hash") > 0
        length, width = records.length("message") * hashed, records.end("message") * hashed

        def number(row: int) -> int:
            if not good[row]:
                return UNKNOWN
            spelling = Spelling(
                int(rank[row]),
                records.text("address", row).decode().lower(),
                records.text("hash", row).decode(),
                int(length[row]),
                int(width[row]),
                bool(flags[row] & _TORN_HASH),
                bool(flags[row] & _PER_STREAM),
                records.text("host", row).decode(errors="replace"),
            )
            return self._spellings.setdefault(spelling, len(self._spellings))

        texts = ("address", "hash", "host")
        stream = records.look_up(self._known, number, texts, rank, flags, length, width, good)
        check_streams(len(self._spellings))
        self._columns.add(
            good,
            stream=stream,
            file=np.full(len(records), self._files.setdefault(path, len(self._files))),
            save=records.number("save"),
            sequence=count,
            size=size,
            time_ns=seconds * 10**9 + fraction,
            operation=records.code & _OPERATION,
            torn=records.code & _TORN_COUNT != 0,
        )

    def finish(self, cut_short: Collection[Path] = ()) -> Evidence | None:
        """Return the evidence of the latest run, or None if no line was Megatrace's.

        `cut_short` holds the files whose end is lost.
        """
        if not self._spellings:
            if not self._skipped:
                return None
            raise UnusableError(
                f"No Megatrace line in {listing(self._files, 3)} can be read. One looks like "
                "“[save_count 3] [1700000012.000412871] [Rank 5] Fun AllReduce Data 4096 "
                "stream 0x7f10c0 opCount 88”."
            )
        spellings = list(self._spellings)
        hashes, identifying = restore_hashes(spellings)
        places = [(s.rank, s.address, text) for s, text in zip(spellings, hashes, strict=True)]
        numbers = {place: index for index, place in enumerate(sorted(set(places)))}
        table = self._columns.take()
        table["rank"] = np.array([s.rank for s in spellings], np.int32)[table["stream"]]
        if any(spelling.hash for spelling in spellings):
            # The limit that took a line's hash may have taken digits of its opCount too.
            table["torn"] |= np.array([not s.hash for s in spellings])[table["stream"]]
        table["spelling"] = table["stream"]
        table["stream"] = np.array([numbers[place] for place in places], np.int32)[table["stream"]]
        warnings: list[str] = []
        rows, torn = latest_run(table, list(self._files), warnings)
        files = int(np.count_nonzero(np.bincount(table["file"][rows])))
        used = [spellings[i] for i in np.flatnonzero(np.bincount(table["spelling"][rows]))]
        cut = _cut_ranks(table, rows, [path in cut_short for path in self._files])
        kept = ("stream", "sequence", "operation", "size", "time_ns")
        table = {name: table.pop(name)[rows] for name in kept}
        per_stream = any(spelling.per_stream for spelling in used)
        streams = _streams(table, list(numbers), identifying, per_stream, warnings)
        hosts = {spelling.rank: spelling.host for spelling in used}
        return Evidence(
            MEGATRACE,
            Operations.of(**table),
            streams,
            {r: RankState(host=hosts[r] or None, cut_short=r in cut) for r in sorted(hosts)},
            files=files,
            skipped_lines=self._skipped + torn,
            warnings=warnings,
        )


def _cut_ranks(table: ColumnArrays, rows: NDArray[np.intp], damaged: list[bool]) -> set[int]:
    """Return the ranks whose logs have lost their end.

    A file that holds all ranks is cut at one moment for all of them, and leaves none behind.
    """
    lasts = rows[np.flatnonzero(np.diff(table["rank"][rows], append=-1))]
    file = table["file"][lasts]
    # A line that is torn within its opCount looks whole, until it is dropped for its low number.
    after = np.minimum(lasts + 1, len(table["rank"]) - 1)
    dropped = table["torn"][after] & (table["rank"][after] == table["rank"][lasts])
    cut = np.array(damaged)[file] | (dropped & (after > lasts) & (table["file"][after] == file))
    return set(table["rank"][lasts[cut]].tolist()) if file.min() < file.max() else set()


def _streams(
    table: ColumnArrays,
    places: list[tuple[int, str, str]],
    identifying: set[str],
    per_stream: bool,
    warnings: list[str],
) -> list[Stream]:
    """Return the streams, one for each rank and key, and renumber the table's to match."""
    rows_of = {places[number]: rows for number, rows in rows_by_value(table["stream"]).items()}
    by_hash: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    by_address: dict[tuple[int, str], list[NDArray[np.intp]]] = defaultdict(list)
    for (rank, address, text), rows in rows_of.items():
        by_hash[text][rank].append(address)
        by_address[rank, address].append(rows)
    count = table["sequence"]
    # Such a build's count says nothing of a communicator that has no CUDA stream to itself.
    shared = {place for place, parts in by_address.items() if per_stream and len(parts) > 1}
    gapless = {
        place: per_stream and int(max(count[p].max() for p in parts)) == sum(map(len, parts))
        for place, parts in by_address.items()
    }
    found: list[tuple[Stream, NDArray[np.intp]]] = []
    doubtful: set[int] = set()
    for text, members in by_hash.items():
        joined = _joined(text, members, rows_of) if text in identifying else {}
        homes = [(rank, address) for rank, addresses in members.items() for address in addresses]
        spread = len(homes) > len(members)
        if joined and per_stream and (spread or not shared.isdisjoint(homes)):
            if all(gapless[home] for home in homes):
                for rows in joined.values():
                    count[rows] = np.arange(1, len(rows) + 1)
            else:
                doubtful.update(members)
                joined = {}
        elif spread and any((np.diff(count[rows]) < 0).any() for rows in joined.values()):
            joined = {}  # Several counters, so several communicators have this hash.
        for rank, rows in joined.items():
            found.append((Stream(rank, "+".join(members[rank]), key=text), rows))
        if not joined:
            found += [(Stream(rank, at), rows_of[rank, at, text]) for rank, at in homes]
    found.sort(key=lambda item: (item[0].rank, item[1][0]))
    for number, (stream, rows) in enumerate(found):
        table["stream"][rows] = number
        if (np.diff(count[rows]) < 0).any():
            doubtful.add(stream.rank)
    if doubtful:
        warnings.append(
            f"Calls of {counted(len(doubtful), 'rank')} ({listing(sorted(doubtful))}) may be "
            "matched wrongly: communicators share a CUDA stream, or lines are cut within opCount."
        )
    return [stream for stream, _ in found]


def _joined(
    text: str,
    members: Mapping[int, list[str]],
    rows_of: Mapping[tuple[int, str, str], NDArray[Any]],
) -> dict[int, NDArray[np.intp]]:
    """Return each rank's rows with the hash `text`, in order, whatever their CUDA stream."""
    parts = {rank: [rows_of[rank, at, text] for at in homes] for rank, homes in members.items()}
    return {rank: p[0] if len(p) == 1 else np.sort(np.concatenate(p)) for rank, p in parts.items()}
