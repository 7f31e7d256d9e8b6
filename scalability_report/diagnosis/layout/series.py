"""Find the streams that made the same calls at the same pace.

Each communicator lies within one such family. A family can hold several, since pipeline stages and
replicas run the same program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_report.diagnosis.evidence import CODES, RECV, SEND, Evidence

#: A stream is compared on at most this many calls, and with at most this many families.
_COMPARED_CALLS, _COMPARED_FAMILIES = 400, 48
#: After a mismatch or a skipped call, the end of a stream may differ from its peers'. One
#: differing call is excused among more calls than this, since the others then outweigh it.
_AGREEING_SHARE, _FEW_CALLS = 0.5, 3
#: In comparing two streams' lengths, this many calls are allowed for start-up. Length has this
#: weight beside calls and pace, since a log may be cut short.
_START_UP_CALLS, _LENGTH_WEIGHT = 4, 0.5
#: Paces that differ by over this share rule out a match. Pace is compared from the first number of
#: agreeing calls on, and can rule out from the second.
_PACE_TOLERANCE, _CALLS_FOR_PACE, _CALLS_TO_RULE_OUT = 0.25, 6, 12
#: A stream is shared if its count goes back more than twice, and more than once in this many calls.
_CALLS_PER_FALL = 200
#: Positions from 0 to 1, stepped by the golden ratio so that they follow no period in the calls.
_SPREAD = np.sort(np.arange(_COMPARED_CALLS) * (5**0.5 - 1) / 2 % 1)


@dataclass(frozen=True)
class CallSeries:
    """A stream's calls, with one entry for those that share a sequence number."""

    stream: int
    rank: int
    sequence: NDArray[np.int64]
    #: A digest of each entry's operations and sizes.
    token: NDArray[np.int64]
    time_ns: NDArray[np.int64]
    #: Mostly sends and receives.
    pairwise: bool
    #: Its count stands still, as on a communicator of one rank.
    solitary: bool
    #: Its count goes back and forth, as when communicators share the stream.
    shared: bool
    largest_size: int
    calls: int


def is_pairwise(operation: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the operation codes that are sends or receives."""
    return np.asarray((operation == SEND) | (operation == RECV))


def series_of(evidence: Evidence, stream: int) -> CallSeries | None:
    """Return the series of a stream's calls, or None if it has none."""
    rows, table = evidence.rows_of_stream(stream), evidence.operations
    if not len(rows):
        return None
    sequence, operation, size = table.sequence[rows], table.operation[rows], table.size[rows]
    backwards = int(np.count_nonzero(np.diff(sequence) < 0))
    if backwards:
        order = np.argsort(sequence, kind="stable")
        rows, sequence, operation, size = (
            rows[order],
            sequence[order],
            operation[order],
            size[order],
        )
    pairwise = is_pairwise(operation)
    uneven = pairwise | (operation == CODES["all_to_all"])
    token = (np.where(uneven, 0, size) * 16 + operation + 1) ** 2
    firsts = np.flatnonzero(np.diff(sequence, prepend=sequence[0] - 1))
    return CallSeries(
        stream,
        evidence.streams[stream].rank,
        sequence[firsts],
        np.add.reduceat(token, firsts),
        table.time_ns[rows[firsts]],
        pairwise=bool(pairwise.mean() > 0.5),
        solitary=len(rows) > 1 and len(firsts) == 1 and not pairwise.any(),
        shared=backwards > max(2, len(rows) // _CALLS_PER_FALL),
        largest_size=int(size[len(size) // 2 :].max()),
        calls=len(rows),
    )


def families(series: Sequence[CallSeries]) -> list[list[CallSeries]]:
    """Group the series into families that made the same calls at the same pace.

    Each family has at most one stream of a rank, and is in the order of ranks.
    """
    alike: list[list[CallSeries]] = []
    holding: dict[int, list[int]] = defaultdict(list)
    for one in sorted(series, key=lambda s: -len(s.sequence)):
        sample = _sample(one)
        usual = int(np.sort(one.token[sample])[len(sample) // 2])
        candidates = holding[usual][:_COMPARED_FAMILIES]
        distance, best = min(
            ((_distance(one, sample, alike[index][0]), index) for index in candidates),
            default=(np.inf, 0),
        )
        if np.isfinite(distance):
            alike[best].append(one)
            continue
        for token in np.unique(one.token).tolist():
            holding[token].append(len(alike))
        alike.append([one])
    return [family for group in alike for family in _one_per_rank(group)]


def _sample(one: CallSeries) -> NDArray[np.intp]:
    """Return the positions of at most _COMPARED_CALLS calls, spread over the series."""
    count = len(one.sequence)
    if count <= _COMPARED_CALLS:
        return np.arange(count)
    return np.unique((_SPREAD * count).astype(np.intp))


def _distance(one: CallSeries, sample: NDArray[np.intp], model: CallSeries) -> float:
    """Return how unlike two series are; infinity if they cannot belong to one communicator."""
    if one.pairwise != model.pairwise:
        return np.inf
    there = np.searchsorted(model.sequence, one.sequence[sample]).clip(max=len(model.sequence) - 1)
    common = model.sequence[there] == one.sequence[sample]
    here, there = sample[common], there[common]
    if not len(here):
        return np.inf
    differing = np.flatnonzero(one.token[here] != model.token[there])
    if one.pairwise:  # A gap or the file's end can cut a batch in two.
        whole = _is_whole(one.sequence, here[differing])
        differing = differing[whole & _is_whole(model.sequence, there[differing])]
    excused = len(differing) == 1 and len(here) > _FEW_CALLS and not one.pairwise
    if len(differing) and not excused and differing[0] < _AGREEING_SHARE * len(here):
        return np.inf
    if (
        len(differing)
        and 2 * (one.sequence[-1] + _START_UP_CALLS) < model.sequence[-1]
        and not excused
    ):
        return np.inf  # Only their start-up is alike.
    distance = len(differing) / len(here)
    agreeing = len(here) if excused or not len(differing) else int(differing[0])
    if agreeing >= _CALLS_FOR_PACE:
        ends = [agreeing * 2 // 3, agreeing - 1]
        own, other = np.diff(one.time_ns[here[ends]])[0], np.diff(model.time_ns[there[ends]])[0]
        pace = abs(own - other) / max(own, other, 1)
        if pace > _PACE_TOLERANCE and agreeing >= _CALLS_TO_RULE_OUT:
            return np.inf
        distance += pace
    return float(
        distance + _LENGTH_WEIGHT * abs(np.log((one.sequence[-1] + 2) / (model.sequence[-1] + 2)))
    )


def _is_whole(sequence: NDArray[np.int64], at: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return a mask of the positions in `at` that have no missing call on either side."""
    before, after = np.maximum(at - 1, 0), np.minimum(at + 1, len(sequence) - 1)
    return np.asarray(
        (sequence[at] - sequence[before] == 1) & (sequence[after] - sequence[at] == 1)
    )


def _one_per_rank(group: Sequence[CallSeries]) -> list[list[CallSeries]]:
    """Split look-alike series into families that have at most one stream of each rank.

    Every rank issues the calls of look-alike communicators in the same order.
    """
    by_rank: dict[int, list[CallSeries]] = defaultdict(list)
    for one in group:
        by_rank[one.rank].append(one)
    split: dict[int, list[CallSeries]] = defaultdict(list)
    for _, own in sorted(by_rank.items()):
        if len(own) > 1:
            common = own[0].sequence
            for one in own[1:]:
                common = np.intersect1d(common, one.sequence, assume_unique=True)
            own.sort(key=lambda s: -int(s.sequence[-1]))  # The busier reaches each number first.
            if len(common):
                own.sort(key=lambda s: int(s.time_ns[np.searchsorted(s.sequence, common[-1])]))
        for place, one in enumerate(own):
            split[place].append(one)
    return list(split.values())
