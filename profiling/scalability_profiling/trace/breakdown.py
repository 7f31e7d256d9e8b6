"""Give every instant of a trace to exactly one of five parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.trace.events import COMMUNICATION, COMPUTE, KIND_NAMES, MEMORY, Trace
from scalability_profiling.trace.intervals import (
    Intervals,
    covered_before,
    length,
    shared_length,
    subtract,
    union,
)


@dataclass(frozen=True)
class Breakdown:
    """The five parts add up to the span exactly."""

    span_ns: int
    compute_only_ns: int
    overlap_ns: int
    exposed_comm_ns: int
    exposed_memory_ns: int
    idle_ns: int


@dataclass(frozen=True)
class OperatorTotal:
    name: str
    kind: str
    calls: int
    total_ns: int


def whole_span(trace: Trace) -> Intervals:
    """From the start of the first piece of work to the end of the last."""
    if not len(trace.spans):
        return union([])
    return union([trace.spans[:, 0].min(), trace.spans[:, 1].max()])


def break_down(trace: Trace, windows: Intervals | None = None) -> Breakdown:
    """The breakdown inside `windows`, by default the whole span."""
    windows = whole_span(trace) if windows is None else windows
    communication = union(trace.spans[trace.kinds == COMMUNICATION])
    computing = trace.kinds == COMPUTE
    compute = union(
        trace.spans[computing & ~trace.encloses_communication],
        subtract(union(trace.spans[trace.encloses_communication]), communication),
    )
    either = union(compute, communication)
    busy = union(either, trace.spans[trace.kinds == MEMORY])
    compute_ns, communication_ns, either_ns, busy_ns = (
        shared_length(spans, windows) for spans in (compute, communication, either, busy)
    )
    return Breakdown(
        span_ns=length(windows),
        compute_only_ns=either_ns - communication_ns,
        overlap_ns=compute_ns + communication_ns - either_ns,
        exposed_comm_ns=either_ns - compute_ns,
        exposed_memory_ns=busy_ns - either_ns,
        idle_ns=length(windows) - busy_ns,
    )


def step_edges(trace: Trace, steps: Sequence[tuple[int, int]]) -> list[int]:
    """Cut the work's timeline into steps, given their host ranges in order: n + 1 edges.

    A device runs behind its host, so there a step begins with the first work that it launched.
    """
    starts = [start for start, _ in steps]
    if not trace.on_device:
        return [*starts, steps[-1][1]]
    in_time = trace.launched_ns < steps[-1][1]
    end = int(trace.spans[in_time, 1].max(initial=trace.spans[:, 0].min()))
    firsts = [trace.spans[trace.launched_ns >= start, 0].min(initial=end) for start in starts]
    return [*map(int, firsts), end]


def operator_totals(trace: Trace, windows: Intervals | None = None) -> list[OperatorTotal]:
    """Own time by name, longest first, of the work that starts inside `windows`."""
    chosen = np.arange(len(trace.names))
    if windows is not None:
        starts = trace.spans[:, 0]
        chosen = chosen[covered_before(windows, starts + 1) > covered_before(windows, starts)]
    totals: dict[tuple[str, int], list[int]] = {}
    kinds, self_ns = trace.kinds.tolist(), trace.self_ns.tolist()
    for index in chosen.tolist():
        total = totals.setdefault((trace.names[index], kinds[index]), [0, 0])
        total[0] += 1
        total[1] += self_ns[index]
    rows = [OperatorTotal(name, KIND_NAMES[kind], *sums) for (name, kind), sums in totals.items()]
    return sorted(rows, key=lambda row: (-row.total_ns, row.name))
