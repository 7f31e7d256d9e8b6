"""Give every instant of a trace to exactly one of five parts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.trace.events import (
    COMMUNICATION,
    COMPUTE,
    KIND_NAMES,
    MEMORY,
    Trace,
)
from scalability_profiling.shared.trace.intervals import (
    Intervals,
    covered_before,
    subtract,
    union,
)


@dataclass(frozen=True)
class Breakdown:
    """A stretch of time split into five parts, which add up to `span_ns` exactly."""

    span_ns: int
    compute_only_ns: int
    overlap_ns: int
    exposed_comm_ns: int
    exposed_memory_ns: int
    idle_ns: int


@dataclass(frozen=True)
class OperatorTotal:
    """The calls of one kernel or operator, and their time without that of nested operators."""

    name: str
    kind: str
    calls: int
    total_ns: int


def whole_span(trace: Trace) -> Intervals:
    """Return the interval from the first work's start to the last's end; empty without work."""
    if not len(trace.spans):
        return union([])
    return union([trace.spans[:, 0].min(), trace.spans[:, 1].max()])


@dataclass(frozen=True)
class Activity:
    """When each kind of work ran."""

    compute: Intervals
    communication: Intervals
    memory: Intervals

    def within(self, windows: Intervals) -> Breakdown:
        """Return the breakdown of all these windows together."""
        return Breakdown(*self._parts(windows).sum(axis=0).tolist())

    def within_each(self, windows: Intervals) -> list[Breakdown]:
        """Return a breakdown for each window."""
        return [Breakdown(*row) for row in self._parts(windows).tolist()]

    def _parts(self, windows: Intervals) -> NDArray[np.int64]:
        """Return a (windows, 6) array whose columns are the fields of `Breakdown`."""
        either = union(self.compute, self.communication)
        compute_ns, communication_ns, either_ns, busy_ns = (
            np.diff(covered_before(spans, windows))[:, 0]
            for spans in (self.compute, self.communication, either, union(either, self.memory))
        )
        span_ns = windows[:, 1] - windows[:, 0]
        return np.column_stack(
            [
                span_ns,
                either_ns - communication_ns,
                compute_ns + communication_ns - either_ns,
                either_ns - compute_ns,
                busy_ns - either_ns,
                span_ns - busy_ns,
            ]
        )


def activity_of(trace: Trace) -> Activity:
    """Return when each kind of work ran in a trace.

    A host operator with a communication call inside computes only while no communication runs.
    """
    communication = union(trace.spans[trace.kinds == COMMUNICATION])
    compute = union(trace.spans[(trace.kinds == COMPUTE) & ~trace.encloses_communication])
    if trace.encloses_communication.any():
        waiting = union(trace.spans[trace.encloses_communication])
        compute = union(compute, subtract(waiting, communication))
    return Activity(compute, communication, union(trace.spans[trace.kinds == MEMORY]))


def step_edges(trace: Trace, steps: Sequence[tuple[int, int]]) -> list[int]:
    """Cut the work's timeline into steps, given their host ranges in order: n + 1 edges.

    A device runs behind its host, so there a step begins with the first work that it launched.
    """
    starts = [start for start, _ in steps]
    if not trace.on_device:
        return [*starts, steps[-1][1]]
    in_time = trace.launched_ns < steps[-1][1]
    end = int(trace.spans[in_time, 1].max(initial=trace.spans[:, 0].min()))
    order = np.argsort(trace.launched_ns)
    first_from = np.minimum.accumulate(np.append(trace.spans[order, 0], end)[::-1])[::-1]
    return [*first_from[trace.launched_ns[order].searchsorted(starts)].tolist(), end]


def operator_totals(trace: Trace, windows: Intervals | None = None) -> list[OperatorTotal]:
    """Sum by name the own time of the work that starts inside `windows`, the longest first."""
    chosen = np.arange(len(trace.names))
    if windows is not None:
        starts = trace.spans[:, 0]
        chosen = chosen[covered_before(windows, starts + 1) > covered_before(windows, starts)]
    names = {name: index for index, name in enumerate(dict.fromkeys(trace.names))}
    keys = np.array([names[name] for name in trace.names], np.int64) * len(KIND_NAMES) + trace.kinds
    calls = np.bincount(keys[chosen])
    totals_ns = np.zeros(len(calls), dtype=np.int64)
    np.add.at(totals_ns, keys[chosen], trace.self_ns[chosen])
    labels = list(itertools.product(names, KIND_NAMES))
    rows = [
        OperatorTotal(*labels[k], int(calls[k]), int(totals_ns[k])) for k in np.flatnonzero(calls)
    ]
    return sorted(rows, key=lambda row: (-row.total_ns, row.name))
