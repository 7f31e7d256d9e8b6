"""Read NCCL's and RCCL's debug logs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Final

import numpy as np

from scalability_profiling.shared.wording import counted, listing
from scalability_report.diagnosis.evidence import (
    NCCL_LOG,
    UNKNOWN,
    Evidence,
    Operations,
    RankState,
    Stream,
)
from scalability_report.diagnosis.readers.nccl_jobs import latest_job
from scalability_report.diagnosis.readers.nccl_lines import MARKERS, Lines
from scalability_report.diagnosis.readers.nccl_numbering import View, allow_for_damage, number_calls
from scalability_report.diagnosis.readers.nccl_processes import Handle, Member, find_members
from scalability_report.diagnosis.readers.nccl_ranks import Group, Ranks, communicators, find_ranks
from scalability_report.diagnosis.readers.scanning import ColumnArrays, Integers, UnusableError

__all__ = ["MARKERS", "NcclReader"]

_DAY_NS: Final = 86_400 * 10**9
#: The most unreadable lines of a rank that are placed. Each costs a pass over the rank's calls,
#: and with more of them little can be trusted.
_MAX_DAMAGED: Final = 100


class NcclReader(Lines):
    """Turns the lines of NCCL's debug logs into evidence."""

    #: After `finish`: an earlier job was left out.
    restarted = False

    def finish(self, cut_short: Collection[Path] = ()) -> Evidence | None:
        """Return the evidence of the latest job, or None if no file was NCCL's.

        `cut_short` holds the files whose end is lost.
        """
        if not self.files:
            return None
        table = self.columns.take()
        warnings: list[str] = []
        members, skipped = find_members(self, table, warnings)
        everyone = len(members)
        members = latest_job(members, table, warnings) if members else []
        self.restarted = len(members) < everyone
        if not any(len(member.rows) for member in members):
            raise UnusableError(" ".join([*warnings, self._without_calls(skipped)]))
        ranks, world_size = find_ranks(members, warnings)
        members = sorted(ranks, key=ranks.__getitem__)
        streams = _streams(members, ranks, world_size, table, warnings)
        if self.thinned:
            warnings.append(
                "Ray has folded similar lines of different ranks into one, so calls are missing. "
                "Set RAY_DEDUP_LOGS=0."
            )
        rows = np.concatenate([member.rows for member in members])
        kept = ("stream", "sequence", "operation", "size", "peer")
        columns = {name: table.pop(name)[rows] for name in kept}
        times = _times(table["time_ns"][rows], [len(member.rows) for member in members], warnings)
        # A file that holds all ranks is cut at one moment for all of them, and leaves none behind.
        apart = len({member.paths[-1] for member in members}) > 1
        states = {
            ranks[m]: RankState(host=m.host or None, cut_short=apart and m.paths[-1] in cut_short)
            for m in members
        }
        return Evidence(
            NCCL_LOG,
            Operations.of(**columns, **({} if times is None else {"time_ns": times})),
            streams,
            states,
            world_size,
            files=len({path for member in members for path in member.paths}),
            skipped_lines=skipped,
            warnings=warnings,
        )

    def _without_calls(self, skipped: int) -> str:
        where = f"The NCCL log in {listing(self.files, 3)}"
        if skipped:
            return f"{where} has {counted(skipped, 'line')} with a call, but none is whole."
        return f"{where} shows no calls. Set NCCL_DEBUG_SUBSYS=INIT,COLL beside NCCL_DEBUG=INFO."


def _groups(members: Sequence[Member], ranks: Ranks, world_size: int | None) -> list[Group]:
    """Sort every handle into its communicator. If that is unknown, it is alone and has no key."""
    named = communicators(members)
    loose: dict[int, Group] = defaultdict(list)
    for member in members:
        for handle in member.handles:
            if handle.key not in named:
                handle.key = None
                loose[handle.size].append((member, handle))
    lacking: dict[int, list[Group]] = defaultdict(list)
    for group in named.values():
        if len(group) < group[0][1].size:
            lacking[group[0][1].size].append(group)
    for size, (group, *others) in lacking.items():
        # A member whose INIT lines are lost, if there is only one place for it.
        if not others and len(loose[size]) == 1 and len(group) == size - 1:
            member, handle = loose[size][0]
            (place,) = set(range(size)) - {known.place for _, known in group}
            if handle.place in (place, UNKNOWN) and all(other is not member for other, _ in group):
                handle.key, handle.place = group[0][1].key, place
                group.append(loose[size].pop())
    if world_size and world_size not in lacking and _can_count_off(loose[world_size]):
        seen: Counter[Member] = Counter()
        for member, handle in loose.pop(world_size):
            seen[member] += 1
            handle.key = f"world {seen[member]}"
            handle.place = ranks[member] if handle.place == UNKNOWN else handle.place
            named.setdefault(handle.key, []).append((member, handle))
    return [*named.values(), *([pair] for some in loose.values() for pair in some)]


def _can_count_off(handles: Group) -> bool:
    """Whether job-wide handles with no key can be matched by their order of creation.

    Before NCCL 2.18 nothing names a communicator, but all ranks create the widest in one order.
    """
    if all(handle.stage is not None for _, handle in handles):
        return True
    return set(Counter(member for member, _ in handles).values()) == {1}


def _streams(
    members: Sequence[Member],
    ranks: Ranks,
    world_size: int | None,
    table: ColumnArrays,
    warnings: list[str],
) -> list[Stream]:
    """Return a stream for each handle, and add the columns "stream", "sequence" and "peer"."""
    count = len(table["site"])
    table["stream"] = table.pop("site")
    table["sequence"] = np.zeros(count, np.int64)
    table["peer"] = np.full(count, UNKNOWN, np.int32)
    views: dict[Handle, View] = {}
    fullest: dict[View, View] = {}
    listed: dict[Handle, Sequence[int] | None] = {}
    for group in _groups(members, ranks, world_size):
        own = [View(handle, table) for _, handle in group]
        number_calls(own, table)
        size = group[0][1].size
        rank_at = {handle.place: ranks[member] for member, handle in group}
        everyone: Sequence[int] | None = None
        if size == world_size and all(place in (rank, UNKNOWN) for place, rank in rank_at.items()):
            everyone = range(size)
        elif len(group) == size and (size == 1 or UNKNOWN not in rank_at):
            everyone = tuple(rank for _, rank in sorted(rank_at.items()))
        rank_at.pop(UNKNOWN, None)
        fullest.update(dict.fromkeys(own, max(own, key=lambda view: view.last)))
        for view in own:
            views[view.handle], listed[view.handle] = view, everyone
            for lane, rows in view.lanes.items():
                place = lane // 2
                known = everyone is not None and 0 <= place < size
                table["peer"][rows] = (
                    everyone[place] if everyone and known else rank_at.get(place, UNKNOWN)
                )
    streams: list[Stream] = []
    doubtful = []
    for member in members:
        own = [views[handle] for handle in member.handles]
        sure = allow_for_damage(member.damaged[:_MAX_DAMAGED], own, fullest, table)
        if not sure or len(member.damaged) > max(_MAX_DAMAGED, sum(v.repaired for v in own)):
            doubtful.append(ranks[member])
        for view in own:
            handle = view.handle
            table["stream"][handle.rows] = len(streams)
            shown = table["sequence"][view.collectives[-1:]].sum()
            streams.append(
                Stream(
                    *(ranks[member], handle.pointer, handle.key, listed[handle], handle.size),
                    last_enqueued=view.last if view.last > shown else None,
                )
            )
    if doubtful:
        warnings.append(
            f"The NCCL logs of {counted(len(doubtful), 'rank')} ({listing(doubtful)}) lack lines "
            "that opCount cannot place. Such a rank may seem behind, or at odds with its peers."
        )
    return streams


def _times(times: Integers, counts: Sequence[int], warnings: list[str]) -> Integers | None:
    """Return the calls' times in nanoseconds on one scale, or None if most calls have none.

    `counts` is each rank's number of calls. Overwrites `times`.
    """
    known = times != UNKNOWN
    # A few lines with a time are splices with another program's messages.
    if np.count_nonzero(known) * 2 <= len(times):
        return None
    if not (times[known][:100_000] % 10**9).any():
        warnings.append(
            "The NCCL logs' times are whole seconds, too coarse for short delays. "
            'Set NCCL_DEBUG_TIMESTAMP_FORMAT="[%F %T.%6f] ".'
        )
    undated = known & (times < _DAY_NS)
    if np.count_nonzero(undated) * 2 <= np.count_nonzero(known):
        times[undated] = UNKNOWN
        return times
    times[~undated] = UNKNOWN
    reference = times[undated][0]
    for own in np.split(times, np.cumsum(counts)[:-1]):
        # A time of day goes back to 0 at midnight. The extra day keeps earlier ranks positive.
        clock = own[own != UNKNOWN]
        days = -np.cumsum(np.round(np.diff(clock, prepend=reference) / _DAY_NS).astype(np.int64))
        own[own != UNKNOWN] = clock + (days + 1) * _DAY_NS
    return times
