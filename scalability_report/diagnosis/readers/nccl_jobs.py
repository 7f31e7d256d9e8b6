"""Keep the latest of the jobs in some NCCL logs, or refuse if there is no telling."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing
from scalability_report.diagnosis.evidence import UNKNOWN
from scalability_report.diagnosis.readers.nccl_processes import Member
from scalability_report.diagnosis.readers.nccl_ranks import communicators, launcher_ranks
from scalability_report.diagnosis.readers.scanning import ColumnArrays

#: Files changed closer together than this may just have been copied in that order.
_CHANGED_APART_S: Final = 60
#: Smaller times have no date, and cannot order jobs.
_DATED_NS: Final = 10**17


@dataclass(eq=False)
class _Job:
    """Members that share communicators. Where those have no names, each is on its own."""

    members: list[Member]
    #: The size of its widest communicator.
    width: int
    named: bool
    #: The (host, device) pairs that it ran on, and the ranks it has in its widest communicator.
    seats: set[Hashable]
    claims: set[Hashable]
    #: Its first and last row in each file, and its first and last time.
    rows: dict[Path, tuple[int, int]]
    times_ns: tuple[int, int] | None

    def __str__(self) -> str:
        return f"process {self.members[0]} in {self.members[0].paths[0]}"


def latest_job(members: list[Member], table: ColumnArrays, warnings: list[str]) -> list[Member]:
    """Return the members of the latest job. Raises InputError if it is unclear which that is."""
    jobs = [_job(group, table) for group in _connected(members)]
    seats = [seat for job in jobs for seat in job.seats]
    if len(jobs) == 1 or (len(set(seats)) == len(seats) and launcher_ranks(members)):
        return members
    rivals: dict[Hashable, list[_Job]] = defaultdict(list)
    for job in jobs:
        for wanted in (*job.seats, *job.claims):
            rivals[wanted].append(job)
    earlier: set[_Job] = set()
    successors: list[_Job] = []
    undecided = []
    for some in dict.fromkeys(tuple(some) for some in rivals.values() if len(some) > 1):
        latest = some[0]
        for job in some[1:]:
            latest = job if _precedes(latest, job) else latest
        for job in some:
            if job is not latest and _precedes(job, latest):
                earlier.add(job)
                successors.append(latest)
            elif job is not latest and job.width == latest.width and job.claims & latest.claims:
                undecided.append((job, latest))
    for one, other in undecided:
        if one not in earlier and other not in earlier:
            raise InputError(
                f"Both {one} and {other} claim the same rank, and neither is known to be later. "
                "If they are of two jobs, give one job's logs. If of one, no communicator spans "
                "it: name each log after its rank, as in rank_3.log."
            )
    if successors := [job for job in dict.fromkeys(successors) if job not in earlier]:
        # A rank that the restart never reached has only the earlier run's lines.
        earlier.update(
            job
            for job in set(jobs) - earlier - set(successors)
            if all(_precedes(job, later, same_job=not job.named) for later in successors)
        )
    if not earlier:
        return members
    kept = [member for job in jobs if job not in earlier for member in job.members]
    if not kept:
        raise InputError("The NCCL logs hold several jobs in no clear order. Give one job's logs.")
    paths = sorted({path for member in kept for path in member.paths})
    warnings.append(
        f"The NCCL logs hold several jobs or restarts. Only the latest was read: {len(kept):,} of "
        f"{len(members):,} processes, in {listing(paths, 3)}."
    )
    return kept


def _connected(members: Sequence[Member]) -> Iterable[list[Member]]:
    """Yield the sets of members that are linked by communicators."""
    groups = communicators(members)
    waiting = dict.fromkeys(reversed(members))
    while waiting:
        found = [waiting.popitem()[0]]
        for member in found:
            for handle in member.handles:
                for other, _ in groups.pop(handle.key or "", ()):
                    if other in waiting:
                        del waiting[other]
                        found.append(other)
        yield found


def _job(members: list[Member], table: ColumnArrays) -> _Job:
    width = max(handle.size for member in members for handle in member.handles)
    seats: set[Hashable] = set()
    claims: set[Hashable] = set()
    rows: dict[Path, tuple[int, int]] = {}
    edges = []
    for member in members:
        for handle in member.handles:
            if bus := handle.facts.get("busId") or handle.facts.get("nvmlDev"):
                seats.add((member.host, bus))
        widest = [h.place for h in member.handles if h.size == width and h.place != UNKNOWN]
        claims.update(widest[:1])
        own = [*member.others, *member.rows[:1].tolist(), *member.rows[-1:].tolist()]
        if not member.others:
            seats.add((member.host, member.handles[0].device))
        edges += own
        own += rows.get(member.paths[0], ())
        rows[member.paths[0]] = (min(own), max(own))
    times = table["time_ns"][np.array(edges)]
    times = times[times > _DATED_NS]
    dated = (int(times.min()), int(times.max())) if len(times) * 2 > len(edges) else None
    named = any(handle.key for member in members for handle in member.handles)
    return _Job(members, width, named, seats, claims, rows, dated)


def _precedes(one: _Job, other: _Job, *, same_job: bool = False) -> bool:
    """Whether `one` ran before `other`, by logged times, order in a file, or the files' times.

    `same_job` trusts the order in a file even for a lone process on another device.
    """
    same_seat = not one.seats.isdisjoint(other.seats)
    # Buffered output of a job that was killed can trail into that of its restart.
    edge = 0 if same_seat and one.width == other.width and len(one.members) > 1 else 1
    if one.times_ns and other.times_ns:
        return one.times_ns[edge] < other.times_ns[0]
    if shared := one.rows.keys() & other.rows.keys():
        # Else they may be two ranks of one job, whose files were joined.
        trusted = same_seat or same_job or (one.named and other.named)
        return trusted and all(one.rows[path][edge] < other.rows[path][0] for path in shared)
    try:
        changed_s = [max(path.stat().st_mtime for path in job.rows) for job in (one, other)]
    except OSError:
        return False
    return (same_seat or one.named) and changed_s[0] + _CHANGED_APART_S < changed_s[1]
