"""Sort an NCCL log's lines into processes, their devices and their communicators."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

import numpy as np

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing
from scalability_report.diagnosis.evidence import MAX_RANKS, UNKNOWN
from scalability_report.diagnosis.readers.nccl_lines import (
    BIRTH,
    DAMAGED,
    INIT,
    Lines,
    LoggingProcess,
    OtherLine,
    Site,
)
from scalability_report.diagnosis.readers.scanning import (
    ColumnArrays,
    Rows,
    UnusableError,
    rows_by_value,
)

_INIT = re.compile(r"comm (0x\w+) rank (\d{1,7}) n[rR]anks (\d{1,7})(?= |$)")
# A value counts only with something after it, since a splice may have cut it.
_FACT = re.compile(
    r"\b(cudaDev|nvmlDev|busId|parent|splitCount|childCount|color|commId|commHash)"
    r" (-?[0-9a-fx]{1,18})(?= |- )"
)
#: The lines of one communicator, in the order in which they are written.
_STAGES: Final = ("Init START", " nRanks ", "Init COMPLETE", "Destroy", "Abort")
_GONE: Final = _STAGES.index("Destroy")
#: A host name with this many times fewer lines than a similar one may be a damaged form of it.
_RARER_BY: Final = 10


@dataclass(eq=False)
class Handle:
    """A process's pointer to a communicator, from one initialisation to the next."""

    pointer: str
    size: int
    #: Its rank in the communicator.
    place: int
    device: int
    first_row: int
    facts: dict[str, str] = field(default_factory=dict)
    parent: Handle | None = None
    #: The position in _STAGES of its last line; None if only calls tell of it.
    stage: int | None = None
    key: str | None = None
    rows: Rows = field(default_factory=lambda: np.zeros(0, np.intp))


@dataclass(eq=False)
class Member:
    """A process on one device, which is to become a rank."""

    host: str
    pid: int
    paths: list[Path]
    handles: list[Handle]
    #: Its calls in order of issue, those of them that cannot be read, and its other lines.
    rows: Rows
    damaged: list[int]
    others: list[int]
    prefixes: Counter[str]

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}"


def find_members(
    lines: Lines, table: ColumnArrays, warnings: list[str]
) -> tuple[list[Member], int]:
    """Return the members in the logs, and how many calls were unreadable or had no known owner."""
    paths = list(lines.files)
    rows_of = rows_by_value(table["site"])
    calls = {site: rows_of[number] for site, number in lines.sites.items()}
    true = _unglued(calls, lines.events)
    sites: dict[LoggingProcess, dict[Site, Rows]] = defaultdict(dict)
    events: dict[LoggingProcess, list[OtherLine]] = defaultdict(list)
    owners: dict[tuple[int, str], set[LoggingProcess]] = defaultdict(set)
    for event in lines.events:
        if event.writer.pid != UNKNOWN:
            events[true.get(event.writer, event.writer)].append(event)
    skipped = sum(event.kind == DAMAGED for event in lines.events)
    for site in sorted(calls, key=lambda site: site.writer.pid == UNKNOWN):
        writer = true.get(site.writer, site.writer)
        candidates = owners[writer.file, site.pointer]
        if writer.pid != UNKNOWN:
            candidates.add(writer)
        elif len(candidates) == 1:
            (writer,) = candidates
        else:
            skipped += len(calls[site])
            continue
        sites[writer][site] = calls[site]

    processes: dict[tuple[str, int], list[Member]] = defaultdict(list)
    for writer in dict.fromkeys([*events, *sites]):
        for handles, own in _lives(_handles(events[writer], sites[writer]), events[writer]):
            process = Member(
                writer.host,
                writer.pid,
                [paths[writer.file]],
                handles,
                np.sort(np.concatenate([handle.rows for handle in handles]), kind="stable"),
                [event.row for event in own if event.kind == DAMAGED],
                [event.row for event in own if event.kind != DAMAGED],
                lines.prefixes[writer],
            )
            processes[writer.host, writer.pid].append(process)
    copies: set[Path] = set()
    members = [
        member
        for namesakes in processes.values()
        for process in _once_each(namesakes, table, copies)
        for member in _by_device(process)
    ]
    if copies:
        warnings.append(f"Calls in {listing(sorted(copies), 3)} repeat others, and count once.")
    return members, skipped


def _unglued(
    calls: Mapping[Site, Rows], events: Sequence[OtherLine]
) -> dict[LoggingProcess, LoggingProcess]:
    """Return the true process for each one whose host name is damaged.

    A splice glues other text to the front of a host's name, or takes some of it away.
    """
    lines: Counter[LoggingProcess] = Counter(event.writer for event in events)
    pointers: dict[LoggingProcess, set[str]] = defaultdict(set)
    places: dict[LoggingProcess, dict[str, str]] = defaultdict(dict)
    for site, rows in calls.items():
        lines[site.writer] += len(rows)
        pointers[site.writer].add(site.pointer)
    for event in events:
        if init := _INIT.search(event.text):
            pointers[event.writer].add(init[1])
            places[event.writer][init[1]] = init[2]
    # Containers give the same pid on every host, so candidates are looked up by the name's end.
    accepted: set[LoggingProcess] = set()
    endings: dict[LoggingProcess, list[LoggingProcess]] = defaultdict(list)
    true = {}
    for writer in sorted(lines, key=lambda writer: (-lines[writer], len(writer.host))):
        ends = [writer._replace(host=writer.host[cut:]) for cut in range(1, len(writer.host) + 1)]
        alike = [
            other
            for other in (*(end for end in ends if end in accepted), *endings.get(writer, ()))
            if (pointers[writer] & pointers[other] or lines[writer] * _RARER_BY <= lines[other])
            and all(places[other].get(at, place) == place for at, place in places[writer].items())
            and (not places[writer] or pointers[writer] & pointers[other])
        ]
        if len(alike) == 1:
            true[writer] = alike[0]
        else:
            accepted.add(writer)
            for end in ends:
                endings[end].append(writer)
    return true


def _handles(events: Sequence[OtherLine], sites: Mapping[Site, Rows]) -> list[Handle]:
    """Return one process's handles in order of appearance, each with the rows of its calls."""
    at: dict[str, list[Handle]] = defaultdict(list)
    for event in events:
        if event.kind != INIT or not (init := _INIT.search(event.text)):
            continue
        pointer, place, size = init[1], int(init[2]), int(init[3])
        if not place < size <= MAX_RANKS:
            continue
        stage = next((i for i, words in enumerate(_STAGES) if words in event.text), None)
        last = at[pointer][-1] if at[pointer] else None
        # A destroyed communicator's address is often the next one's.
        reborn = last and stage is not None and stage < _GONE and stage <= (last.stage or 0)
        if not last or reborn or (last.place, last.size) != (place, size):
            seen_begin = stage is None or stage < _GONE or last
            last = Handle(pointer, size, place, event.device, event.row if seen_begin else -1)
            at[pointer].append(last)
        last.stage = (last.stage or 0) if stage is None else stage
        last.facts.update(_FACT.findall(event.text))
        if last.facts.get("cudaDev", "").isdigit():
            last.device = int(last.facts["cudaDev"])
        if not last.parent and (parents := at.get(last.facts.get("parent", ""))):
            last.parent = parents[-1] if parents[-1] is not last else None

    parts: dict[Handle, list[Rows]] = {handle: [] for some in at.values() for handle in some}
    unannounced: dict[tuple[str, int], Handle] = {}
    # The busiest site goes first, so that it names the device.
    for site, rows in sorted(sites.items(), key=lambda item: -len(item[1])):
        handles = at.get(site.pointer, [])
        pieces = np.split(rows, np.searchsorted(rows, [handle.first_row for handle in handles]))
        for handle, piece in zip([None, *handles], pieces, strict=True):
            if not len(piece):
                continue
            if handle is None or handle.size != site.size:
                new = Handle(site.pointer, site.size, site.place, site.device, -1)
                handle = unannounced.setdefault((site.pointer, site.size), new)
            parts.setdefault(handle, []).append(piece)
    for handle, pieces in parts.items():
        handle.rows = np.sort(np.concatenate([handle.rows, *pieces]), kind="stable")
        if handle.first_row < 0:
            handle.first_row = int(handle.rows[0]) if len(handle.rows) else events[0].row
    return sorted(parts, key=lambda handle: handle.first_row)


def _lives(
    handles: Sequence[Handle], events: Sequence[OtherLine]
) -> Iterable[tuple[list[Handle], list[OtherLine]]]:
    """Yield the handles and events of each start of a process.

    In a container, a restarted process has the same host and pid.
    """
    # A second copy of the library announces itself too, but the older handles stay in use.
    births = [
        event.row
        for event in events
        if event.kind == BIRTH
        and not any(h.first_row < event.row < h.rows[-1] for h in handles if len(h.rows))
    ]
    for start, end in zip([-1, *births], [*births, float("inf")], strict=True):
        if own := [handle for handle in handles if start <= handle.first_row < end]:
            yield own, [event for event in events if start <= event.row < end]


def _once_each(namesakes: list[Member], table: ColumnArrays, copies: set[Path]) -> list[Member]:
    """Drop a process's copies in other files, and join the parts of a rotated log."""
    if len(namesakes) == 1:
        return namesakes
    kept: list[Member] = []
    for process in sorted(namesakes, key=lambda p: (-len(p.rows), -len(p.others))):
        if any(_repeats(process, other, table) for other in kept):
            copies.update(process.paths)
        else:
            kept.append(process)

    def beginning(process: Member) -> tuple[bool, int, int]:
        first = process.rows[:1]
        continued = process.handles[0].stage is None
        return continued, int(table["time_ns"][first].sum()), int(table["opcount"][first].sum())

    joined: list[Member] = []
    for process in sorted(kept, key=beginning):
        loose = {handle.pointer for handle in process.handles if handle.stage is None}
        earlier = [
            other
            for other in joined
            if other.paths != process.paths and any(h.pointer in loose for h in other.handles)
        ]
        if earlier:
            _continue(earlier[-1], process, table)
        else:
            joined.append(process)
    return joined


def _repeats(process: Member, other: Member, table: ColumnArrays) -> bool:
    """Whether one process's calls are the other's head or tail, as in a copy or an excerpt."""
    known = {(h.pointer, name) for h in other.handles for name in (None, h.facts.get("commId"))}
    if any((h.pointer, h.facts.get("commId")) not in known for h in process.handles):
        return False
    if process.paths == other.paths and not process.handles[0].facts.get("commId"):
        return False
    count = len(process.rows)
    columns = [table[name] for name in ("opcount", "operation", "size", "time_ns")]
    return any(
        all(np.array_equal(column[process.rows], column[part]) for column in columns)
        for part in (other.rows[:count], other.rows[len(other.rows) - count :])
    )


def _continue(process: Member, later: Member, table: ColumnArrays) -> None:
    """Append to `process` the later part of its rotated log."""
    latest = {handle.pointer: handle for handle in process.handles}
    for handle in later.handles:
        if handle.stage is not None or not (known := latest.get(handle.pointer)):
            handle.parent = handle.parent or latest.get(handle.facts.get("parent", ""))
            process.handles.append(handle)
        elif (
            len(known.rows) and table["opcount"][handle.rows[0]] < table["opcount"][known.rows[-1]]
        ):
            raise InputError(
                f"{process.paths[-1]} and {later.paths[0]} both hold calls of process {process}, "
                "and neither continues the other. Remove one."
            )
        else:
            known.rows = np.concatenate([known.rows, handle.rows])
    process.rows = np.concatenate([process.rows, later.rows])
    process.paths = [*process.paths, *later.paths]
    process.damaged += later.damaged
    process.others += later.others


def _by_device(process: Member) -> list[Member]:
    """Split a process into a member per device, since it can drive several as separate ranks."""
    stated = {handle.device for handle in process.handles if handle.stage is not None}
    groups: dict[int, list[Handle]] = defaultdict(list)
    for handle in process.handles:
        groups[min(stated) if len(stated) == 1 else handle.device].append(handle)
    for handles in groups.values():
        _assign_keys(process, handles)
    if len(groups) == 1:
        return [process]
    members = []
    for handles in groups.values():
        rows = process.rows[np.isin(process.rows, np.concatenate([h.rows for h in handles]))]
        members.append(replace(process, handles=handles, rows=rows, prefixes=Counter()))
    return members


def _assign_keys(process: Member, handles: Sequence[Handle]) -> None:
    """Give each handle the key of its communicator, where its lines identify one.

    Members create their communicators in the same order, which tells namesakes apart.
    """
    seen: Counter[str] = Counter()
    places: dict[tuple[str, int], int] = {}
    widest = max(handle.size for handle in handles)
    for handle in handles:
        facts = handle.facts
        name = facts.get("commId") or facts.get("commHash") or "0x0"
        # From 2.23 a split has no id of its own, and before that two splits could share one.
        if handle.parent and handle.parent.key and "color" in facts:
            number = facts.get("splitCount") or facts.get("childCount") or ""
            name = f"{handle.parent.key}/{number}:{facts['color']}"
        if name.strip("0x"):
            place = places.setdefault((name, handle.size), handle.place)
            if place != handle.place and "parent" not in facts and handle.size == widest:
                raise UnusableError(
                    f"Several ranks in {process.paths[0]} call themselves {process}, as containers "
                    "with one host name do. Give each host's output a file of its own."
                )
            seen[name] += 1
            handle.key = name if seen[name] == 1 else f"{name}#{seen[name]}"
