"""Read what PyTorch's NCCL watchdog writes to a job's output when a call times out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from scalability_report.diagnosis.evidence import (
    CODES,
    MAX_RANKS,
    PENDING,
    RECV,
    SEND,
    UNKNOWN,
    WATCHDOG,
    Evidence,
    Operations,
    RankState,
    Stream,
)
from scalability_report.diagnosis.readers.dump_file import DEFAULT_GROUP, operation_code

MARKERS: Final[tuple[bytes, ...]] = (
    b"collective operation timeout",
    b"ast enqueued NCCL work",
    b"last enqueued work",
    b"flight recorder dump signal",
)

_UNNAMED: Final = "?"
_GLOBAL_RANK: Final = re.compile(r"\[rank(\d{1,6})\]|\[\d+,(\d{1,6})\]<std(?:err|out)>")
_PREFIX: Final = re.compile(
    r"\[(?:PG (?:ID \d+ PG GUID )?(?P<group>\w+) ?(?:\((?P<description>[^)]*)\))? ?)?"
    r"Rank (?P<rank>\d{1,6})\]"
)
_MESSAGE: Final = re.compile(
    r"collective operation timeout: WorkNCCL\((?:SeqNum=(?P<sequence>\d{1,18}), )?"
    r"OpType=(?P<operation>\w+)(?:, NumelIn=(?P<size>\d{1,18}),)?"
    r"|(?:(?:at (?:NCCL )?work|sequence id): (?P<failed>\d{1,18}),? (?:PG status: )?)?"
    r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20}), "
    r"last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})(?!\d)"
    r"|flight recorder dump signal"
)


@dataclass
class _View:
    """What one rank said of one group."""

    place: int
    description: str = ""
    sequence: int | None = None
    operation: int = CODES["unknown"]
    size: int = UNKNOWN
    batched: bool = False
    status: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Message:
    rank: int | None
    group: str
    description: str
    place: int
    fields: Mapping[str, str | None]


def read_messages(lines: Iterable[tuple[Path, str]]) -> Evidence | None:
    """Return the evidence in the watchdog's lines, or None if there is none."""
    messages: list[_Message] = []
    paths, skipped = set(), 0
    for path, line in lines:
        if "update periodically" in line:  # A healthy job's progress report.
            continue
        if found := _parse(line):
            messages += found
            paths.add(path)
        else:
            skipped += 1
    if not messages:
        return None
    messages = _without_echoes(messages)
    views = _views(messages)
    ranks = sorted({rank for rank, _ in views})
    unplaced = {message.group for message in messages if message.rank is None}
    named = {group for _, group in views} - {_UNNAMED}
    # Places in several groups cannot all be global ranks.
    unusable = unplaced - {DEFAULT_GROUP} if len(named) > 1 else set()
    streams, operations = _tabulate(views, unusable, ranks[-1] + 1)
    stuck = {rank for (rank, _), view in views.items() if view.sequence is not None}
    warnings = []
    if unplaced - {DEFAULT_GROUP}:
        warnings.append(
            "Some watchdog messages have no [rankN] prefix. Their ranks are those within the "
            "group, which are global ranks only if the group spans the job."
        )
    return Evidence(
        format=WATCHDOG,
        operations=operations,
        streams=streams,
        ranks={rank: RankState(timed_out=rank in stuck) for rank in ranks},
        files=len(paths),
        skipped_lines=skipped,
        warnings=tuple(warnings),
    )


def _parse(line: str) -> list[_Message]:
    """Return the watchdog messages on a line.

    Ranks that share an output can have their messages spliced into one line.
    """
    messages, start = [], 0
    for match in _MESSAGE.finditer(line):
        before, start = line[start : match.start()], match.end()
        tags = list(_GLOBAL_RANK.finditer(before))
        prefixes = list(_PREFIX.finditer(before, tags[-1].end() if tags else 0))
        if not prefixes:
            continue
        prefix = next((p for p in reversed(prefixes) if p["group"]), prefixes[-1])
        rank = int(tags[-1][1] or tags[-1][2]) if tags else None
        description = (prefix["description"] or "").removeprefix("undefined")
        group, place = prefix["group"] or _UNNAMED, int(prefix["rank"])
        messages.append(_Message(rank, group, description, place, match.groupdict()))
    return messages


def _without_echoes(messages: Sequence[_Message]) -> list[_Message]:
    """Return the messages without their repeats.

    The exception that ends a process repeats its message without the global rank.
    """
    tagged = {(m.group, m.place) for m in messages if m.rank is not None}
    return [
        m
        for m in messages
        if m.rank is not None or tagged.isdisjoint([(m.group, m.place), (_UNNAMED, m.place)])
    ]


def _views(messages: Sequence[_Message]) -> dict[tuple[int, str], _View]:
    """Merge the messages into one view for each rank and group."""
    views: dict[tuple[int, str], _View] = {}
    for message in messages:
        rank = message.place if message.rank is None else message.rank
        view = views.setdefault((rank, message.group), _View(message.place))
        view.description = view.description or message.description
        _update(view, message.fields)
    groups: dict[int, list[_View]] = {}
    for (rank, group), view in views.items():
        if group != _UNNAMED:
            groups.setdefault(rank, []).append(view)
    # The timeout's own line names no group; the status line that follows it does.
    for rank, named in groups.items():
        timeout = views.get((rank, _UNNAMED))
        for view in named:
            if timeout and view.place == timeout.place and _is_about(view, timeout):
                view.sequence, view.operation = timeout.sequence, timeout.operation
                view.size, view.batched = timeout.size, timeout.batched
                del views[rank, _UNNAMED]
                break
    _adopt_unnamed(views)
    return dict(sorted(views.items()))


def _update(view: _View, fields: Mapping[str, str | None]) -> None:
    """Add a message's fields to a view. Only the first timeout counts: others queued behind it."""
    number = fields["sequence"] or fields["failed"]
    if fields["operation"] or number:
        sequence = int(number) if number else UNKNOWN
        if view.sequence is None:
            view.sequence = sequence
        if fields["operation"] and view.sequence == sequence:
            view.operation = operation_code(fields["operation"])
            view.size = int(fields["size"] or UNKNOWN)
            view.batched = fields["operation"] == "COALESCED"
    if fields["enqueued"] and fields["completed"] and view.status is None:
        # "None yet" is -1, which some versions print unsigned.
        enqueued, completed = (int(fields[name] or 0) for name in ("enqueued", "completed"))
        view.status = (
            enqueued if 0 < enqueued < 2**62 else 0,
            completed if 0 < completed < 2**62 else 0,
        )


def _is_about(view: _View, timeout: _View) -> bool:
    """Whether a timeout that names no group can be on this view's group."""
    if view.sequence is not None or timeout.sequence is None:
        return view.sequence == timeout.sequence
    return view.status is not None and view.status[1] < timeout.sequence <= view.status[0]


def _adopt_unnamed(views: dict[tuple[int, str], _View]) -> None:
    """Move each timeout that names no group to the one group that fits it.

    A rank that was killed before its status line is in the call that its peers name.
    """
    groups: dict[tuple[int | None, int, int], set[str]] = {}
    for (rank, group), view in views.items():
        if group != _UNNAMED and view.sequence is not None:
            groups.setdefault((view.sequence, view.operation, rank - view.place), set()).add(group)
    for (rank, group), view in list(views.items()):
        fitting = groups.get((view.sequence, view.operation, rank - view.place), set())
        if group == _UNNAMED and len(fitting) == 1 and (rank, min(fitting)) not in views:
            views[rank, min(fitting)] = views.pop((rank, group))


def _members(places: Mapping[int, int], group: str, world_size: int) -> Sequence[int] | None:
    """Return a group's ranks up to the highest place seen, or None if they are unevenly spaced."""
    if group == DEFAULT_GROUP:
        return range(world_size)
    low, high = min(places), max(places)
    stride = (places[high] - places[low]) // (high - low) if high > low else 1
    first = places[low] - low * stride
    if stride < 1 or first < 0 or (high == low and first) or places[high] >= MAX_RANKS:
        return None
    fits = all(first + place * stride == rank for place, rank in places.items())
    return range(first, places[high] + 1, stride) if fits else None


def _tabulate(
    views: Mapping[tuple[int, str], _View], unusable: set[str], world_size: int
) -> tuple[list[Stream], Operations]:
    places: dict[str, dict[int, int]] = {}
    mixed = set()
    for (rank, group), view in views.items():
        # Old versions print an id that is local to the rank, so several groups can share it.
        if places.setdefault(group, {}).setdefault(view.place, rank) != rank:
            unusable = unusable | {group}
        # Each rank counts transfers by itself, so the statuses cannot be compared.
        if view.operation in (SEND, RECV) or view.batched:
            mixed.add(group)
    members = {group: _members(seen, group, world_size) for group, seen in places.items()}
    streams: list[Stream] = []
    rows = []
    for (rank, group), view in views.items():
        name = view.description or ("an unnamed group" if group == _UNNAMED else f"group {group}")
        status = None if group in mixed else view.status
        if view.sequence is not None:
            rows.append((len(streams), view.sequence, view.operation, view.size))
        elif status and status[0] > status[1]:
            rows.append((len(streams), status[1] + 1, CODES["unknown"], UNKNOWN))
        streams.append(
            Stream(
                rank=rank,
                label=name,
                key=f"{group} on rank {rank}" if group in unusable else group,
                members=None if group in unusable else members[group],
                description=name,
                last_enqueued=status[0] if status else None,
                last_completed=status[1] if status else None,
            )
        )
    names = ("stream", "sequence", "operation", "size")
    columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    return streams, Operations.of(**columns, state=[PENDING] * len(rows))
