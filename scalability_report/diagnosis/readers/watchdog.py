"""Read what PyTorch's NCCL watchdog writes to a job's output when a call times out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Final

from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import (
    CODES,
    DEFAULT_GROUP,
    MAX_WORLD_SIZE,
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
from scalability_report.diagnosis.readers import watchdog_views
from scalability_report.diagnosis.readers.dump_file import operation_code
from scalability_report.diagnosis.readers.job_size import JobSize
from scalability_report.diagnosis.readers.unwrapping import passages, unwrap
from scalability_report.diagnosis.readers.watchdog_lines import (
    MARKERS,
    UNNAMED,
    Message,
    Timeout,
    find_messages,
)
from scalability_report.diagnosis.readers.watchdog_views import View, Views, rank_of
from scalability_report.files import FileError

#: A dozen different messages from each rank of the largest job that is examined.
MAX_MESSAGES = 12 * MAX_WORLD_SIZE
#: A wrapped message lies within this distance of its marker, even with prefixes on every line.
_REACH_BYTES: Final = 768
#: A job states its size as it starts. So only this much of a file is searched for it, and of all
#: files together, besides the blocks that hold or follow messages.
_SIZE_IN_FILE_BYTES, _SIZE_IN_ALL_BYTES = 8 * 2**20, 32 * 2**20
#: Members of one group are stuck at most this many calls apart, as far as NCCL's buffers reach.
_MOST_CALLS_APART: Final = 8
#: The group of a call that timed out, but whose own line is lost.
_LOST: Final = "?lost"
_RAY_REPEATS: Final = b"x across cluster]"


class WatchdogReader:
    """Is fed each file's blocks of lines in order, and then returns the evidence in them."""

    def __init__(self) -> None:
        #: Each message, under a key that a copy shares if it was cut within its last number.
        self._messages: dict[tuple[Message, int | None], Message] = {}
        self._paths: set[Path] = set()
        self._size = JobSize()
        self._skipped = 0
        self._folded = self._just_found = False
        self._path: Path | None = None
        self._tail = b""
        self._in_file_bytes = self._searched_bytes = 0

    @property
    def stated_size(self) -> int | None:
        """The job's size, if the output states it."""
        return self._size.stated(0)

    def feed(self, path: Path, block: bytes) -> bool:
        """Read a block, and return whether it had a message."""
        if path != self._path:
            self._path, self._tail, self._in_file_bytes = path, b"", 0
        found = False
        # A message that is wrapped across two blocks is read whole with the second.
        for passage in passages(self._tail, MARKERS, _REACH_BYTES):
            self._skipped -= list(find_messages(unwrap(passage))).count(None)
        for passage in passages(self._tail + block, MARKERS, _REACH_BYTES):
            messages = list(find_messages(unwrap(passage)))
            self._skipped += messages.count(None)
            self._folded |= bool(messages) and _RAY_REPEATS in passage
            for message in filter(None, messages):
                enqueued = message.status[0] if message.status else None
                self._messages[replace(message, status=None), enqueued] = message
                found = True
        self._tail = block[block.rfind(b"\n", 0, -2 * _REACH_BYTES) + 1 :]
        early = self._in_file_bytes < _SIZE_IN_FILE_BYTES
        if found or self._just_found or (early and self._searched_bytes < _SIZE_IN_ALL_BYTES):
            self._size.feed(block)
            self._searched_bytes += len(block)
        self._in_file_bytes += len(block)
        self._just_found = found
        if found:
            self._paths.add(path)
            if len(self._messages) > MAX_MESSAGES:
                raise FileError(f"watchdog messages pass the limit of {MAX_MESSAGES:,}")
        return found

    def finish(self) -> Evidence | None:
        """Return the evidence in the watchdog's messages, or None if there is none."""
        messages = watchdog_views.without_echoes(list(self._messages.values()))
        views = watchdog_views.merge(messages)
        least = max(self._size.least, *(rank + 1 for rank, _ in views), 0)
        warnings = self._add_reports(views, messages, self._size.stated(least) or least)
        if not views:
            return None
        stuck = {rank for (rank, _), view in views.items() if view.call}
        waiting = stuck | {rank for (rank, _), view in views.items() if _oldest(view)}
        for rank in {rank_of(message) for message in messages if message.gave_up}:
            stuck.add(rank)
            if rank not in waiting:
                views[rank, _LOST] = View(rank, call=Timeout())
        # A rank's calls time out in the order of their issue, and before its other messages.
        views = dict(sorted(views.items(), key=lambda item: (item[0][0], item[1].call is None)))
        unplaced = {m.group for m in messages if m.rank is None and not (m.report or m.gave_up)}
        unplaced -= {DEFAULT_GROUP}
        several = len({group for _, group in views} - {UNNAMED, _LOST}) > 1
        # Places in several groups cannot all be global ranks.
        streams, operations = _tabulate(views, unplaced if several else ())
        if unplaced:
            warnings.append(
                "Some watchdog messages have no [rankN] prefix. Their ranks are those within the "
                "group, which are global ranks only if the group spans the job."
            )
        if self._folded:
            warnings.append(
                "Ray folded the messages of several ranks into one, so a rank that seems silent "
                "may have spoken. Set RAY_DEDUP_LOGS=0."
            )
        least = max(least, *(max(s.members or [s.rank]) + 1 for s in streams))
        is_whole = any(s.key == DEFAULT_GROUP and s.size == least for s in streams)
        return Evidence(
            format=WATCHDOG,
            operations=operations,
            streams=streams,
            ranks={s.rank: RankState(timed_out=s.rank in stuck) for s in streams},
            world_size=least if is_whole else self._size.stated(least),
            least_world_size=least,
            files=len(self._paths),
            skipped_lines=max(self._skipped, 0),
            thinned=self._folded,
            warnings=tuple(warnings),
        )

    @staticmethod
    def _add_reports(views: Views, messages: Collection[Message], job_size: int) -> list[str]:
        """Add the desync reports to the views, and return a warning for each that cannot be."""
        # Every member writes the same report, and one of them is enough.
        reports = {m.report.states: m.report for m in messages if m.report}
        warnings = []
        for report in reports.values():
            placed = watchdog_views.add_report(views, report, job_size)
            lagging = [
                place
                for place, state in report.states
                if state.finished and state.sequence < report.sequence
            ]
            if lagging and not placed:
                warnings.append(
                    f"By a desync report, {named(lagging)} of its group never joined call "
                    f"#{report.sequence}. The output does not tell their global ranks."
                )
        return warnings


def _oldest(view: View) -> Timeout | None:
    """Return the oldest call that a rank has not completed in a group, if there is one."""
    if view.call is None and view.status and view.status[0] > view.status[1]:
        return Timeout(view.status[1] + 1)
    return view.call


def _size_by_call(call: Timeout | None) -> int:
    """Return the size of a group by the sizes in its all-gather or reduce-scatter, or else 0."""
    if call is None or not (call.operation and call.numel_in and call.numel_out):
        return 0
    # A batch of either is called COALESCED, whereas a batch of transfers has no sizes.
    scaling = CODES["all_gather"], CODES["reduce_scatter"]
    if call.operation != "COALESCED" and operation_code(call.operation) not in scaling:
        return 0
    part, whole = sorted((call.numel_in, call.numel_out))
    return whole // part if whole % part == 0 and whole // part < MAX_WORLD_SIZE else 0


def _has_transfers(views: Collection[View]) -> bool:
    """Return whether a member is stuck in sends or receives, which each rank counts by itself."""
    names = {view.call.operation for view in views if view.call and view.call.operation}
    return any(name == "COALESCED" or operation_code(name) in (SEND, RECV) for name in names)


def _is_one_group(group: str, views: Mapping[int, View]) -> bool:
    """Return whether the views that share a group's name can all be of one group."""
    # Old versions print no id, or one that is local to the rank, so several groups can share it.
    if group == _LOST or len({view.place for view in views.values()}) < len(views):
        return False
    numbers = [view.call.sequence or 0 for view in views.values() if view.call]
    return group != UNNAMED or not numbers or max(numbers) - min(numbers) <= _MOST_CALLS_APART


def _members(views: Mapping[int, View]) -> tuple[range | None, int | None]:
    """Return a group's ranks as far as they are known, and its size if that is known."""
    places = {view.place: rank for rank, view in views.items()}
    sizes = {view.size or _size_by_call(view.call) for view in views.values()}
    sizes = {size for size in sizes if size > max(*places, 1)}
    size = sizes.pop() if len(sizes) == 1 else None
    if (found := watchdog_views.spacing(places)) is None:
        return None, size
    first, stride = found
    members = range(first, first + stride * (size or max(places) + 1), stride)
    return (members if members[-1] < MAX_WORLD_SIZE else None), size


def _tabulate(views: Views, unusable: Collection[str]) -> tuple[list[Stream], Operations]:
    """Return a stream for each view, and a row for each call that a rank is stuck in."""
    groups: dict[str, dict[int, View]] = defaultdict(dict)
    for (rank, group), view in views.items():
        groups[group][rank] = view
    members = {
        group: _members(own)
        for group, own in groups.items()
        if group not in unusable and _is_one_group(group, own)
    }
    mixed = {group for group, own in groups.items() if _has_transfers(own.values())}
    streams: list[Stream] = []
    rows = []
    for (rank, group), view in views.items():
        unnamed = group in (UNNAMED, _LOST)
        name = view.description or ("an unnamed group" if unnamed else f"group {group}")
        status = None if group in mixed else view.status
        if call := view.call if group in mixed else _oldest(view):
            sequence = UNKNOWN if call.sequence is None else call.sequence
            size = UNKNOWN if call.numel_in is None else call.numel_in
            rows.append((len(streams), sequence, operation_code(call.operation or ""), size))
        ranks, group_size = members.get(group, (None, None))
        streams.append(
            Stream(
                rank=rank,
                label=name,
                key=group if group in members else f"{group} on rank {rank}",
                members=ranks,
                size=group_size,
                description=name,
                last_enqueued=status[0] if status else None,
                last_completed=status[1] if status else None,
            )
        )
    names = ("stream", "sequence", "operation", "size")
    columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    return streams, Operations.of(**columns, state=[PENDING] * len(rows))
