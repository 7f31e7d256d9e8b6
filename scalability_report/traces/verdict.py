"""Decide which ranks, if any, the others wait for.

Arriving last at a collective does not convict a rank: it may have waited in another one just
before. So ranks are compared by all the time that they were held in communication. Those who
keep the others waiting are held least.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.trace.collectives import Collective
from scalability_profiling.trace.intervals import length, union
from scalability_report.traces.matching import Waiting
from scalability_report.traces.ranks import RankTrace

#: A lead below this share of the span is within what healthy ranks differ by.
NEGLIGIBLE_LEAD = 0.05
#: How far the lead must exceed its own scatter from step to step.
STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Verdict:
    #: The latest first.
    ranks: list[int]
    #: How much longer than they the typical other rank was held, also as a share of the span.
    lead_ns: int
    share_of_span: float


def judge(traces: Mapping[int, Sequence[RankTrace]], waiting: Waiting) -> Verdict | None:
    ranks = list(traces)
    steps, span_ns = _common_steps(traces)
    transfers_ns = {
        id(one): min(c.end_ns - c.start_ns for c in match.values())
        for match in waiting.matches
        for one in match.values()
    }

    def held_ns(some: list[Collective], *, unmatched: bool) -> int:
        chosen = some if unmatched else [c for c in some if id(c) in transfers_ns]
        return length(union([(c.start_ns, c.end_ns - transfers_ns.get(id(c), 0)) for c in chosen]))

    held, in_matched = (
        np.array([[held_ns(some, unmatched=both) for some in steps[rank]] for rank in ranks])
        for both in (True, False)
    )
    order = np.argsort(held.sum(axis=1), kind="stable")
    counts = range(1, len(ranks) // 2 + 1)
    count = next((n for n in counts if _stand_apart(held[order], n, span_ns)), None)
    if count is None:
        return None
    late, rest = order[:count], order[count:]
    lead_ns = np.median(held[rest].sum(axis=1)) - held[late].sum(axis=1)
    # A rank with another role may have less to send. Then only matched operations can convict.
    roles = {
        frozenset(
            Counter(_role(c) for s in steps[r] for c in s if id(c) not in transfers_ns).items()
        )
        for r in ranks
    }
    matched = in_matched.sum(axis=1)
    if len(roles) > 1 and np.median(matched[rest]) - matched[late].max() < lead_ns.min() / 2:
        return None
    return Verdict([ranks[i] for i in late], int(lead_ns.max()), float(lead_ns.max() / span_ns))


def _stand_apart(held: NDArray[np.int64], count: int, span_ns: float) -> bool:
    """Whether the first rows of a sorted ranks × steps matrix are clearly below the others."""
    totals = held.sum(axis=1)
    lead_ns = np.median(totals[count:]) - totals[count - 1]
    if lead_ns <= NEGLIGIBLE_LEAD * span_ns or totals[count] - totals[count - 1] < lead_ns / 4:
        return False
    by_step = np.median(held[count:], axis=0) - held[:count].max(axis=0)
    if len(by_step) < 3:
        return bool((by_step > 0).all())
    return bool(by_step.mean() >= STANDARD_ERRORS * by_step.std(ddof=1) / len(by_step) ** 0.5)


def _role(collective: Collective) -> str:
    return "send_recv" if collective.operation in ("send", "recv") else collective.operation


def _common_steps(
    traces: Mapping[int, Sequence[RankTrace]],
) -> tuple[dict[int, list[list[Collective]]], float]:
    """Each rank's collectives in each step that all ranks have, and those steps' mean span."""
    own = {r: {s.number: s for t in some for s in t.steps} for r, some in traces.items()}
    common = sorted(set.intersection(*map(set, own.values())))
    if not common:
        whole = {r: [[c for t in some for c in t.collectives]] for r, some in traces.items()}
        return whole, sum(t.breakdown.span_ns for s in traces.values() for t in s) / len(traces)
    steps = {}
    for rank, some in traces.items():
        launched: dict[int | None, list[Collective]] = {number: [] for number in common}
        for trace in some:
            for number, collective in trace.collectives_by_step():
                launched.get(number, []).append(collective)
        steps[rank] = list(launched.values())
    return steps, sum(s[n].breakdown.span_ns for s in own.values() for n in common) / len(own)
