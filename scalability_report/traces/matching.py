"""Match the collectives of several ranks, and split their time into transfer and waiting."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from scalability_profiling.shared.bandwidth import SYMMETRIC
from scalability_profiling.shared.trace.collectives import Collective
from scalability_profiling.shared.trace.intervals import length, shared_length, union
from scalability_report.traces.ranks import RankTrace

#: The error of a clock offset, which two short operations may seem to be apart.
SLACK_NS = 50_000
#: Where fewer than this share of the candidates ran at the same time, the ranks are not one group.
LEAST_SIMULTANEOUS = 0.7

#: One operation, as each of its ranks saw it.
Match = dict[int, Collective]
#: A collective's group, operation and size in bytes.
Kind = tuple[str | None, str, int | None]


@dataclass
class RankWaiting:
    """One rank's time in collectives. The first three fields add up to all of it."""

    transfer_ns: int = 0
    waiting_ns: int = 0
    unmatched_ns: int = 0
    #: The waiting that no computation hides.
    exposed_waiting_ns: int = 0
    #: What its peers waited, as a mean, in the operations at which it arrived last.
    caused_ns: float = 0
    times_last: int = 0
    waits: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Waiting:
    """The collectives that were matched across ranks, and each rank's transfer and waiting."""

    ranks: dict[int, RankWaiting]
    matches: list[Match]
    #: What to subtract from a rank's times to put them on a common clock.
    offsets_ns: dict[int, int]


def split_waiting(traces: Mapping[int, Sequence[RankTrace]]) -> Waiting:
    """Match collectives across ranks, and split each rank's time into transfer and waiting.

    Where a rank has several traces, they are of different steps.
    """
    kinds = _by_kind(traces)
    offsets_ns = _offsets(traces, [m for steps in kinds.values() for m in _in_order(steps)])
    matches = []
    for (group, _, _), steps in kinds.items():
        candidates = [*_in_order(steps), *_by_time(steps, offsets_ns)]
        sound = [match for match in candidates if _is_simultaneous(match, offsets_ns)]
        if group is not None or len(sound) >= LEAST_SIMULTANEOUS * len(candidates):
            matches += sound
    ranks = {
        rank: RankWaiting(unmatched_ns=sum(c.duration_ns for t in some for c in t.collectives))
        for rank, some in traces.items()
    }
    for match in matches:
        last = min(match, key=lambda rank: match[rank].duration_ns)
        transfer_ns = match[last].duration_ns
        ranks[last].times_last += 1
        for rank, collective in match.items():
            waited_ns = collective.duration_ns - transfer_ns
            ranks[rank].transfer_ns += transfer_ns
            ranks[rank].waiting_ns += waited_ns
            ranks[rank].unmatched_ns -= transfer_ns + waited_ns
            ranks[rank].waits.append((collective.start_ns, collective.start_ns + waited_ns))
            ranks[last].caused_ns += waited_ns / (len(match) - 1)
    for rank, own in ranks.items():
        waits, compute = union(own.waits), union(*(t.activity.compute for t in traces[rank]))
        own.exposed_waiting_ns = length(waits) - shared_length(compute, waits)
    return Waiting(ranks, matches, offsets_ns)


_Steps = dict[int | None, dict[int, list[Collective]]]


def _by_kind(traces: Mapping[int, Sequence[RankTrace]]) -> dict[Kind, _Steps]:
    """Group the symmetric collectives by group, operation and size, then by step, then by rank."""
    kinds: dict[Kind, _Steps] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for rank, trace in ((rank, trace) for rank, some in traces.items() for trace in some):
        for step, one in trace.collectives_by_step():
            if one.operation in SYMMETRIC and one.group_size != 1:
                # In an all-to-all, ranks may send different amounts.
                size = None if one.operation == "all_to_all" else one.size_bytes
                kinds[one.group, one.operation, size][step][rank].append(one)
    return kinds


def _in_order(steps: _Steps) -> Iterator[Match]:
    """Yield matches for the steps in which all ranks have equally many calls: the n-th of each."""
    for ranks in steps.values():
        if len(ranks) > 1 and len(set(map(len, ranks.values()))) == 1:
            for same in zip(*ranks.values(), strict=True):
                yield dict(zip(ranks, same, strict=True))


def _by_time(steps: _Steps, offsets_ns: Mapping[int, int]) -> Iterator[Match]:
    """Yield matches for the steps in which the ranks' counts differ, as at the edge of a trace.

    There, the calls that end nearest in time belong together.
    """
    for ranks in steps.values():
        if len(set(map(len, ranks.values()))) == 1:
            continue
        fewest = min(ranks, key=lambda rank: len(ranks[rank]))
        ends = {
            r: sorted((c.end_ns - offsets_ns[r], i) for i, c in enumerate(some))
            for r, some in ranks.items()
        }
        taken: set[tuple[int, int]] = set()
        for end_ns, _ in ends[fewest]:
            nearest: dict[int, int] = {}
            for rank, own in ends.items():
                at = bisect.bisect(own, (end_ns, 0))
                around = own[max(at - 1, 0) : at + 1]
                _, nearest[rank] = min((abs(e - end_ns), i) for e, i in around)
            if taken.isdisjoint(nearest.items()):
                taken.update(nearest.items())
                yield {rank: ranks[rank][index] for rank, index in nearest.items()}


def _offsets(traces: Mapping[int, Sequence[RankTrace]], matches: list[Match]) -> dict[int, int]:
    """Return what to subtract from each rank's times to put them on a common clock.

    An operation ends at about the same time on all its ranks, which reveals their clocks.
    """
    offsets_ns: dict[int, int] = {}
    joined: dict[int, list[Match]] = defaultdict(list)
    for match in matches:
        for rank in match:
            joined[rank].append(match)
    for root, some in traces.items():
        if root in offsets_ns:
            continue
        offsets_ns[root] = -some[0].origin.base_ns
        reached = [root]
        for known in reached:
            gaps: dict[int, list[int]] = defaultdict(list)
            for match in joined[known] if len(offsets_ns) < len(traces) else ():
                for rank in match.keys() - offsets_ns.keys():
                    gaps[rank].append(match[rank].end_ns - match[known].end_ns)
            for rank, seen in gaps.items():
                offsets_ns[rank] = offsets_ns[known] + median_low(seen)
                reached.append(rank)
    stated = {rank: -some[0].origin.base_ns for rank, some in traces.items()}
    # On one host the clocks agree, and the estimate would only add its error.
    return max((stated, offsets_ns), key=lambda o: sum(_is_simultaneous(m, o) for m in matches))


def _is_simultaneous(match: Match, offsets_ns: Mapping[int, int]) -> bool:
    """Whether the calls were all under way at one moment, and are no more than their group has."""
    last_start = max(one.start_ns - offsets_ns[rank] for rank, one in match.items())
    first_end = min(one.end_ns - offsets_ns[rank] for rank, one in match.items())
    sizes = [one.group_size for one in match.values() if one.group_size]
    return last_start <= first_end + SLACK_NS and len(match) <= min(sizes, default=len(match))
