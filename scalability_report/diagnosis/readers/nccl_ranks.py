"""Work out global ranks, which NCCL itself does not know."""

from __future__ import annotations

import graphlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

from scalability_profiling.shared.wording import listing
from scalability_report.diagnosis.evidence import MAX_RANKS, UNKNOWN
from scalability_report.diagnosis.readers.nccl_processes import Handle, Member
from scalability_report.diagnosis.readers.scanning import UnusableError

Ranks = dict[Member, int]
Group = list[tuple[Member, Handle]]

_STATED: Final = re.compile(r"\[rank[ _:=]?(\d{1,7})\]", re.IGNORECASE)
#: The task number that srun, MPICH or Open MPI puts before a line. A task is a rank only if it
#: holds one process, so the numbers must differ.
_TASK: Final = re.compile(r"(?:^|(?<= ))(?:(\d{1,7}):\s|\[(\d{1,7})\]\s)|\[[^\]]+,(\d{1,7})\]<std")
#: torchrun's prefix, which counts the ranks on each host.
_LOCAL: Final = re.compile(r"\[(?:default|trainer|worker)(\d{1,4})\]")
_FILE: Final = re.compile(r"(?<![a-z])(?<!local.)(?<!node.)rank[-_.]?(\d{1,7})(?!\d)", re.I)


def communicators(members: Sequence[Member]) -> dict[str, Group]:
    """Return the members and handles of each communicator, by key.

    A key that several communicators have, as under NCCL_COMM_ID, is left out.
    """
    groups: dict[str, Group] = defaultdict(list)
    for member in members:
        for handle in member.handles:
            if handle.key:
                groups[handle.key].append((member, handle))
    return {key: group for key, group in groups.items() if _fits(group)}


def _fits(group: Group) -> bool:
    """Whether handles can be of one communicator: they agree on its size and differ in place."""
    places = [handle.place for _, handle in group if handle.place != UNKNOWN]
    return len(set(places)) == len(places) and len({handle.size for _, handle in group}) == 1


def launcher_ranks(members: Sequence[Member]) -> Ranks:
    """Return the ranks in line prefixes or file names; empty unless each member has its own."""
    whole_host = len({member.host for member in members}) == 1 and _width(members) <= len(members)
    for pattern in (_STATED, _TASK, *([_LOCAL] if whole_host else [])):
        if len(ranks := _labels(members, pattern)) == len(members):
            return ranks
    named = {m: int(name[1]) for m in members if (name := _FILE.search(m.paths[0].name))}
    return _distinct(named) if len(named) == len(members) else {}


def find_ranks(members: Sequence[Member], warnings: list[str]) -> tuple[Ranks, int | None]:
    """Return the global ranks that can be told, and the job's size if the logs show it."""
    width = _width(members)
    ranks = _labels(members, _STATED)
    widest = _distinct(_places(members, width)) if len(members) <= width else {}
    # A process that is no part of the job must not cost the others their ranks.
    if not widest and len(full := _distinct(_places(members, width))) == width:
        linked = {h.key for member in full for h in member.handles if h.key}
        outside = [member for member in members if member not in full]
        if linked and not any(h.key in linked for member in outside for h in member.handles):
            widest = full
    if (
        widest
        and len(ranks) < len(members)
        and all(ranks.get(m, r) == r for m, r in widest.items())
    ):
        ranks = _distinct({**ranks, **widest})
        _fill_in(members, ranks, width)
    elif len(ranks) < len(members):
        ranks = launcher_ranks(members) or ranks
        if not ranks and (ranks := _by_device(members, width)):
            warnings.append(
                "No line states the ranks in the whole job, so they were guessed from the order "
                "of hosts and devices. Check a named rank against its host."
            )
    if not ranks:
        raise UnusableError(
            "The NCCL logs do not say which process is which rank. Keep their beginning, with "
            "NCCL_DEBUG_SUBSYS=INIT,COLL, or name each log after its rank, as in rank_3.log."
        )
    if unranked := [member for member in members if member not in ranks]:
        warnings.append(
            f"The rank of process {listing(unranked, 3)} cannot be told, so its lines were left "
            "out. A rank that seems to have no data may be that one."
        )
    return ranks, width if max(ranks.values()) < width else None


def _width(members: Sequence[Member]) -> int:
    """Return the size of the widest communicator."""
    return max(handle.size for member in members for handle in member.handles)


def _distinct(ranks: Ranks) -> Ranks:
    """Return the ranks if they all differ and are below MAX_RANKS, and otherwise none."""
    fit = len(set(ranks.values())) == len(ranks) and max(ranks.values(), default=0) < MAX_RANKS
    return ranks if fit else {}


def _labels(members: Sequence[Member], pattern: re.Pattern[str]) -> Ranks:
    """Return the rank that `pattern` finds in most of each member's line prefixes."""
    ranks = {}
    for member in members:
        votes: Counter[int] = Counter()
        for prefix, count in member.prefixes.items():
            if label := pattern.search(prefix):
                votes[int(label[label.lastindex or 0])] += count
        # Another rank's message can be spliced before a line, but not before most.
        for rank, count in votes.most_common(1):
            if count * 2 > member.prefixes.total():
                ranks[member] = rank
    return _distinct(ranks)


def _places(members: Sequence[Member], width: int) -> Ranks:
    """Return each member's rank within a communicator of `width` ranks."""
    places = {}
    for member in members:
        widest = [h for h in member.handles if h.size == width and h.place != UNKNOWN]
        if widest:  # A split may put the ranks in another order.
            places[member] = min(widest, key=lambda handle: "parent" in handle.facts).place
    return places


def _fill_in(members: Sequence[Member], ranks: Ranks, width: int) -> None:
    """Add to `ranks` the members whose rank follows by elimination, or from their device.

    The rank that never reached the widest communicator is often the one that is sought.
    """
    unranked = [member for member in members if member not in ranks]
    free = set(range(width)) - set(ranks.values())
    if len(unranked) == 1 == len(free):
        ranks[unranked[0]] = free.pop()
        return
    offsets: dict[str, list[int]] = defaultdict(list)
    for member, rank in ranks.items():
        offsets[member.host].append(rank - member.handles[0].device)
    for member in unranked:
        offset = offsets[member.host]
        if len(offset) > 1 and len(set(offset)) == 1:
            rank = offset[0] + member.handles[0].device
            if rank in free:
                ranks[member] = rank
                free.remove(rank)


def _by_device(members: Sequence[Member], width: int) -> Ranks:
    """Guess the ranks from the order of hosts and devices.

    The result is empty unless the communicators leave one order of hosts, and all agree with it.
    """
    groups = [sorted(g, key=lambda item: item[1].place) for g in communicators(members).values()]
    if width > len(members) or any(len(group) < group[0][1].size for group in groups):
        return {}
    before: dict[str, set[str]] = {member.host: set() for member in members}
    pairs = [(a, b) for group in groups for (a, _), (b, _) in itertools.pairwise(group)]
    for one, other in pairs:
        if one.host != other.host:
            before[other.host].add(one.host)
    try:
        hosts = list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError:
        return {}
    if any(one not in before[other] for one, other in itertools.pairwise(hosts)):
        return {}
    position = {host: index for index, host in enumerate(hosts)}
    seats = {(position[member.host], _device(member)): member for member in members}
    ranks = {seats[seat]: rank for rank, seat in enumerate(sorted(seats))}
    if len(ranks) < len(members) or any(ranks[one] > ranks[other] for one, other in pairs):
        return {}
    # Without communicators to vouch for it, a gap among the devices may be a missing rank.
    return ranks if groups or all(_device(m) == rank for m, rank in ranks.items()) else {}


def _device(member: Member) -> int:
    """Return a member's device, preferring NVML's number, which ignores CUDA_VISIBLE_DEVICES."""
    number = member.handles[0].facts.get("nvmlDev", "")
    return int(number) if number.isdigit() else member.handles[0].device
