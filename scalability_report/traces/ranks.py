"""Reduce one trace file to what is reported of its rank."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scalability_profiling.shared.trace import LEAD_MARK, STEP_MARK
from scalability_profiling.shared.trace.breakdown import (
    Activity,
    Breakdown,
    OperatorTotal,
    activity_of,
    operator_totals,
    step_edges,
    whole_span,
)
from scalability_profiling.shared.trace.collectives import Collective
from scalability_profiling.shared.trace.decoding import TraceError
from scalability_profiling.shared.trace.events import Trace, read_trace
from scalability_profiling.shared.trace.origin import Origin

#: Only so many of the longest kernels are kept of a trace.
MAX_KERNELS = 200


@dataclass(frozen=True)
class Step:
    """One profiler step, with the breakdown of the work that it launched."""

    number: int
    #: When the host was in it, and when its work began.
    host_ns: tuple[int, int]
    start_ns: int
    breakdown: Breakdown


@dataclass(frozen=True)
class RankTrace:
    """What is kept of one trace file."""

    path: Path
    #: As the trace or its file's name states it.
    rank: int | None
    origin: Origin
    on_device: bool
    start_ns: int
    breakdown: Breakdown
    activity: Activity
    steps: list[Step]
    kernels: list[OperatorTotal]
    collectives: list[Collective]
    #: Neither states a rank, so it was given a free one.
    rank_assumed: bool = False
    #: It begins with a step that paid for the profiler's start, and is not among `steps`.
    has_lead: bool = False

    def collectives_by_step(self) -> Iterator[tuple[int | None, Collective]]:
        """Yield each collective after the number of the step that launched it, or None."""
        starts = [step.host_ns[0] for step in self.steps]
        for one in self.collectives:
            index = bisect.bisect_right(starts, one.launched_ns)
            yield self.steps[index - 1].number if index else None, one


def reduce_file(path: Path) -> RankTrace | str:
    """Read one rank's trace. Returns the reason instead if the file is unusable."""
    try:
        trace = read_trace(path)
    except TraceError as error:
        return str(error)
    span = whole_span(trace)
    if not len(span):
        return "it holds no kernel and no operator of the PyTorch profiler"
    activity = activity_of(trace)
    named = re.search(r"(?<![a-z])rank[-_]?(\d{1,6})(?!\d)", path.name, re.IGNORECASE)
    rank = trace.origin.rank
    return RankTrace(
        path=path,
        rank=int(named[1]) if rank is None and named else rank,
        origin=trace.origin,
        on_device=trace.on_device,
        start_ns=int(span[0, 0]),
        breakdown=activity.within(span),
        activity=activity,
        steps=_steps(trace, activity),
        kernels=operator_totals(trace)[:MAX_KERNELS],
        collectives=trace.collectives,
        has_lead=any(name == LEAD_MARK for name, _, _ in trace.annotations),
    )


def _steps(trace: Trace, activity: Activity) -> list[Step]:
    """Return the marked steps that did work. A profiler that is stopped leaves an empty one."""
    marks: dict[int, tuple[int, int]] = {}
    for name, start, end in trace.annotations:
        if numbered := re.fullmatch(rf"(?:ProfilerStep|{STEP_MARK})#(\d{{1,18}})", name):
            marks.setdefault(int(numbered[1]), (start, end))
    if not marks:
        return []
    edges = step_edges(trace, list(marks.values()))
    parts = activity.within_each(np.column_stack([edges[:-1], edges[1:]]))
    return [
        Step(number, host_ns, start_ns, part)
        for (number, host_ns), start_ns, part in zip(marks.items(), edges, parts, strict=False)
        if part.span_ns > part.idle_ns
    ]
