"""Find the ranks that the others wait for, from how long communication held each in each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.stragglers import steady_group
from scalability_profiling.shared.trace.collectives import Collective
from scalability_profiling.shared.trace.intervals import length, union
from scalability_report.traces.matching import Waiting
from scalability_report.traces.ranks import RankTrace


@dataclass(frozen=True)
class TraceVerdict:
    """The ranks that the others wait for, and what that costs."""

    #: The latest first.
    ranks: list[int]
    #: How much longer the median other rank was held than the latest, also as a share of the span.
    lead_ns: int
    share_of_span: float


def judge(traces: Mapping[int, Sequence[RankTrace]], waiting: Waiting) -> TraceVerdict | None:
    """Return the ranks that keep the others waiting, or None if no rank stands out."""
    ranks = list(traces)
    steps, span_ns = _common_steps(traces)
    transfers_ns = {
        id(one): min(c.duration_ns for c in match.values())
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
    length_ns = np.full(held.shape[1], span_ns / held.shape[1])
    late = steady_group(-held.astype(float), length_ns)
    if not late:
        return None
    rest = np.delete(np.arange(len(ranks)), late)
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
    return TraceVerdict(
        [ranks[i] for i in late], int(lead_ns.max()), float(lead_ns.max() / span_ns)
    )


def _role(collective: Collective) -> str:
    return "send_recv" if collective.operation in ("send", "recv") else collective.operation


def _common_steps(
    traces: Mapping[int, Sequence[RankTrace]],
) -> tuple[dict[int, list[list[Collective]]], float]:
    """Return each rank's collectives in each step that all ranks have, and the steps' length.

    The length is their total in nanoseconds, as a mean over ranks. If the ranks have no step in
    common, all of a rank's traces count as one step.
    """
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
