"""PyTorch's Flight Recorder: one dump per rank, as a pickle or as JSON."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

from scalability_profiling.shared.wording import listing, named
from scalability_report.diagnosis.evidence import (
    COMPLETED,
    DEFAULT_GROUP,
    FLIGHT_RECORDER,
    MAX_RANKS,
    PENDING,
    UNKNOWN,
    Evidence,
    Operations,
    RankState,
    Stream,
)
from scalability_report.diagnosis.readers.dump_file import (
    Dump,
    DumpedCall,
    parse_dump,
)
from scalability_report.diagnosis.readers.gloo_dumps import reopen_failed_calls

_COLUMNS: Final = ("stream", "sequence", "operation", "size", "time_ns", "peer", "state")
_NAMED_RANK: Final = re.compile(r"(?<![a-z])rank[-_=]?(\d+)", re.IGNORECASE)
_LAST_NUMBER: Final = re.compile(r"(\d+)\D*$")
_LIBRARY: Final = re.compile(r"(site|dist)-packages|/lib/python\d|/torch/|^<|\.(so|cpp|h)\b|^\?*$")
# File times are coarser than the clock that stamps the calls.
_FILE_TIME_SLACK_NS: Final = 20_000_000
#: A dump written within this many timeouts of a call's start is taken for the watchdog's.
_MAX_TIMEOUTS: Final = 1.2


def looks_like_dump(head: bytes) -> bool:
    """Whether a file is a Flight Recorder dump, judged by its first 64 KiB."""
    if head[:1] == b"\x80":
        return any(key in head for key in (b"pg_config", b"pg_status", b"profiling_name")) or (
            len(head) < 256 and b"entries" in head and b"version" in head
        )
    if head.lstrip()[:1] not in (b"{", b"["):
        return False
    if b'"profiling_name"' in head:
        return b'seq_id"' in head
    # A profiler trace has a pg_config too, but as a list.
    return re.search(rb'"pg_(config|status)"\s*:\s*\{', head) is not None


def read_dumps(files: Iterable[tuple[Path, bytes]]) -> Evidence | None:
    """Return the evidence in a job's dumps, given their unpacked contents. None without files."""
    lists: dict[str, Sequence[int]] = {}
    read: list[tuple[Path, Dump]] = []
    unreadable: dict[Path, str] = {}
    for path, content in files:
        try:
            if not content.strip():
                raise ValueError("it is empty")
            dump = parse_dump(content, lists)
        except ValueError as error:
            unreadable[path] = str(error)[:80]
            continue
        dump.written_ns = dump.written_ns or _file_time_ns(path, dump)
        _drop_unused_frames(dump)
        read.append((path, dump))
    if not read and not unreadable:
        return None
    warnings = []
    if unreadable:
        reasons = listing(f"{path.name} ({reason})" for path, reason in unreadable.items())
        warnings.append(f"These Flight Recorder dumps could not be read: {reasons}.")
    by_name = _ranks_from_names([*(path for path, _ in read), *unreadable])
    dumps = _by_rank(read, by_name, warnings)
    members = {name: ranks for dump in dumps.values() for name, ranks in dump.members.items()}
    least = max(
        [
            *(rank + 1 for rank in (*dumps, *(by_name.get(path, -1) for path in unreadable))),
            *(max(ranks) + 1 for ranks in members.values()),
            *(dump.least_world_size for dump in dumps.values()),
        ],
        default=0,
    )
    failed = reopen_failed_calls(dumps, some_are_missing=len(dumps) < least)
    stated = DEFAULT_GROUP in members or any(d.least_world_size == least for d in dumps.values())
    if not stated and len(dumps) == least and _waits_for_an_unseen_rank(dumps, members):
        least, stated = least + 1, True
    members.setdefault(DEFAULT_GROUP, range(least))
    streams, operations = _tabulate(dumps, members)
    return Evidence(
        format=FLIGHT_RECORDER,
        operations=operations,
        streams=streams,
        ranks={
            rank: _state(dump, timed_out=rank in failed or _has_timed_out(dump))
            for rank, dump in dumps.items()
        },
        world_size=least if stated or least > max(dumps, default=least) + 1 else None,
        files=len(read) + len(unreadable),
        skipped_lines=sum(dump.skipped for dump in dumps.values()),
        warnings=(*warnings, *_gaps(dumps, least)),
    )


def _file_time_ns(path: Path, dump: Dump) -> int | None:
    """Return the latest time at which a dump can have been written, or None if that is unknown.

    A dump has no time of its own. Copying can only make its file's time later.
    """
    try:
        written_ns = path.stat().st_mtime_ns + _FILE_TIME_SLACK_NS
    except OSError:
        return None
    return written_ns if dump.calls and written_ns >= dump.calls[-1].time_ns else None


def _drop_unused_frames(dump: Dump) -> None:
    """Drop all stacks but the last call's and the first unfinished call's, to save memory."""
    first_pending = next((call for call in dump.calls if not call.completed), None)
    for call in dump.calls[:-1]:
        if call is not first_pending:
            call.frames = None


def _ranks_from_names(paths: Sequence[Path]) -> dict[Path, int]:
    """Return each file's rank, by whichever reading of the names tells the most files apart."""
    readings = []
    for part, pattern in ((-1, _NAMED_RANK), (-2, _NAMED_RANK), (-1, _LAST_NUMBER), (-2, None)):
        found = {}
        for path in paths:
            text = path.name if part == -1 else path.parent.name
            match = pattern.search(text) if pattern else re.fullmatch(r"(\d+)", text)
            if match and int(match[1]) < MAX_RANKS:
                found[path] = int(match[1])
        readings.append(found)
    return max(readings, key=lambda found: len(set(found.values())))


def _possible_ranks(dump: Dump) -> set[int] | None:
    """Return the ranks that can have written a dump, or None if its content does not say.

    A dump lists only the groups of its own rank, and its transfers name its place in them.
    """
    for call in dump.calls:
        if call.ends and call.ends[0] < len(dump.members.get(call.group, ())):
            return {dump.members[call.group][call.ends[0]]}
    if not dump.members:
        return None
    smallest, *others = sorted(dump.members.values(), key=len)
    return set(smallest).intersection(*others) or None


def _by_rank(
    read: Sequence[tuple[Path, Dump]], by_name: Mapping[Path, int], warnings: list[str]
) -> dict[int, Dump]:
    """Return the latest dump of each rank. A dump's groups overrule the rank in its name."""
    dumps: dict[int, Dump] = {}
    nameless, renamed, repeated = [], [], set()
    for path, dump in read:
        rank, possible = by_name.get(path), _possible_ranks(dump)
        if possible is not None and rank not in possible:
            if rank is not None and len(possible) == 1:
                renamed.append(path.name)
            rank = min(possible) if len(possible) == 1 else None
        if rank is None:
            nameless.append(path.name)
            continue
        if rank in dumps:
            repeated.add(rank)
        if rank not in dumps or _recency(dump) > _recency(dumps[rank]):
            dumps[rank] = dump
    if nameless:
        warnings.append(
            f"Left out {listing(nameless)}: a dump's name must end in its global rank, "
            "as in trace_3.json."
        )
    if renamed:
        warnings.append(
            f"The groups in {listing(renamed)} contradict the rank in the name; "
            "the rank was taken from the groups."
        )
    if repeated:
        warnings.append(
            f"There are several dumps of {named(repeated)}; each rank's latest was used."
        )
    return dict(sorted(dumps.items()))


def _recency(dump: Dump) -> tuple[int, int]:
    """Return a sort key by which a later dump is the greater."""
    return dump.calls[-1].time_ns if dump.calls else 0, dump.written_ns or 0


def _waits_for_an_unseen_rank(
    dumps: Mapping[int, Dump], members: Mapping[str, Sequence[int]]
) -> bool:
    """Whether a gloo rank is waiting in a group that no other dump has used.

    Nobody waits in a group of one, and a member that had used it before would be known.
    """
    users = Counter(name for dump in dumps.values() for name in {c.group for c in dump.calls})
    return any(
        not call.completed and call.sequence > 1 and users[call.group] == 1
        for dump in dumps.values()
        for call in dump.calls[-1:]
        if dump.gloo and call.group not in members and call.group != DEFAULT_GROUP
    )


def _tabulate(
    dumps: Mapping[int, Dump], members: Mapping[str, Sequence[int]]
) -> tuple[list[Stream], Operations]:
    mixed = {name for dump in dumps.values() for name in dump.mixed}
    streams: list[Stream] = []
    columns: list[list[int]] = [[] for _ in _COLUMNS]
    for rank, dump in dumps.items():
        positions: dict[str, int] = {}
        for name in dict.fromkeys([*(c.group for c in dump.calls), *dump.status, *dump.members]):
            positions[name] = len(streams)
            description = dump.descriptions.get(name, "").removeprefix("undefined")
            # The status mixes the numbers of transfers with those of collectives.
            status = None if name in mixed or "PIPELINE" in description else dump.status.get(name)
            streams.append(
                Stream(
                    rank=rank,
                    label=f"{description} ({name})" if description else f"group {name}",
                    key=name,
                    members=members.get(name),
                    size=len(members[name]) if name in members else None,
                    description=description or f"group {name}",
                    last_enqueued=status[0] if status else None,
                    last_completed=status[1] if status else None,
                )
            )
        rows = [_row(call, positions[call.group], members) for call in dump.calls]
        for column, values in zip(columns, zip(*rows, strict=True), strict=False):
            column.extend(values)
    return streams, Operations.of(**dict(zip(_COLUMNS, columns, strict=True)))


def _row(call: DumpedCall, stream: int, members: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
    group = members.get(call.group, ())
    peer = group[call.ends[1]] if call.ends and call.ends[1] < len(group) else UNKNOWN
    state = COMPLETED if call.completed else PENDING
    return stream, call.sequence, call.operation, call.size_bytes, call.time_ns, peer, state


def _has_timed_out(dump: Dump) -> bool:
    """Whether a dump was written because its oldest unfinished call timed out.

    NCCL's watchdog dumps as the timeout passes. A much later file time may be a copy's.
    """
    oldest = next((call for call in dump.calls if not call.completed), None)
    if dump.gloo or oldest is None or dump.written_ns is None:
        return False
    return oldest.timeout_ns <= dump.written_ns - oldest.time_ns < _MAX_TIMEOUTS * oldest.timeout_ns


def _state(dump: Dump, *, timed_out: bool) -> RankState:
    """Return a rank's state, with the stack of its oldest unfinished call, or else of its last."""
    call = next((c for c in dump.calls if not c.completed), dump.calls[-1] if dump.calls else None)
    frames = call.frames if call and isinstance(call.frames, list) else []
    stack, line = [], None
    for frame in reversed(frames[:200]):
        if isinstance(frame, dict) and isinstance(frame.get("filename"), str):
            stack.append(f"{frame['filename']}:{frame.get('line')} in {frame.get('name')}")
            if not _LIBRARY.search(frame["filename"]):
                line = stack[-1]
    return RankState(
        timed_out=timed_out, seen_until_ns=dump.written_ns, stack=tuple(stack), line=line
    )


def _gaps(dumps: Mapping[int, Dump], world_size: int) -> Iterator[str]:
    """Yield warnings about missing dumps, empty dumps and calls that were not recorded."""
    if missing := [rank for rank in range(world_size) if rank not in dumps]:
        yield f"There is no usable dump of {named(missing)}."
    if empty := [rank for rank, dump in dumps.items() if not dump.calls]:
        yield (
            f"There are no entries from {named(empty)}: nothing was unfinished "
            "there, or the recorder was off (TORCH_FR_BUFFER_SIZE)."
        )
    if any(dump.hidden_calls for dump in dumps.values()):
        yield (
            "gloo does not record sends and receives, which this job uses: a rank that waits in "
            "one looks as if it were in its own code."
        )
