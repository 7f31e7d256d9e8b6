"""Reduce the trace of a profiler window to what the spool keeps of it."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import median_low

import numpy as np

from scalability_profiling.shared.trace import CALL_MARK, SECTION_MARK, STEP_MARK
from scalability_profiling.shared.trace.breakdown import activity_of, operator_totals, step_edges
from scalability_profiling.shared.trace.events import Trace
from scalability_profiling.shared.trace.intervals import subtract, union
from scalability_profiling.shared.trace.window import ReducedWindow, TracedWindow

#: The most operators that are kept of a profile, and the most characters of each name.
MAX_OPERATORS, _MAX_OPERATOR_NAME = 200, 300
#: A last step with less than this share of any other's kernels was not recorded to its end.
LEAST_KERNEL_SHARE = 0.9

#: When the host was in a step, on the trace's clock.
Span = tuple[int, int]


def reduce_window(trace: Trace, window: TracedWindow) -> ReducedWindow:
    """Return what a window's trace shows, or else the reason why it shows nothing."""
    reduced = ReducedWindow()
    if window.on_device and not trace.on_device:
        reduced.facts["profile_reason"] = "the profiler saw no GPU work; is CUPTI in other use?"
    elif not len(trace.spans):
        reduced.facts["profile_reason"] = "the profiled steps ran no torch operator"
    elif steps := _usable_steps(trace, window, reduced):
        _add_profile(trace, steps, window, reduced)
        reduced.rows += _time_calls(trace, steps, window.calls)
    return reduced


def _usable_steps(trace: Trace, window: TracedWindow, reduced: ReducedWindow) -> list[Span]:
    """Return the steps that are whole, and in whole cycles of accumulation."""
    steps, cut_short = _marks(trace, STEP_MARK)[: window.steps], window.cut_short
    if trace.on_device and (whole := _count_whole_steps(trace, steps, cut_short)) < len(steps):
        cause = "the GPU's records end early, as when the profiler's buffers fill or a loop is left"
        if not whole:
            reduced.facts["profile_reason"] = f"no profiled step was recorded whole: {cause}"
            return []
        reduced.notes[f"Only {whole} of {len(steps)} profiled steps count: {cause}."] = False
        steps = steps[:whole]
    updates = _marks(trace, "Optimizer.step#")
    updating = [i for i, (a, b) in enumerate(steps) if any(a <= at < b for at, _ in updates)]
    if len(updating) > 1:
        return steps[: len(steps) - len(steps) % (updating[1] - updating[0])]
    if len(steps) > 1 and updates:
        note = (
            f"The {len(steps)} profiled steps held {len(updating)} optimizer step(s), so they "
            "may not be a whole cycle of gradient accumulation, and the computation fraction "
            "may be off. Pass --profile-steps N or profile=N, with twice the cycle's length."
        )
        reduced.notes[note] = True
    return steps


def _add_profile(
    trace: Trace, steps: list[Span], window: TracedWindow, reduced: ReducedWindow
) -> None:
    """Add the steps' time breakdown and operator totals, leaving out sections."""
    edges, sections = step_edges(trace, steps), union(_marks(trace, SECTION_MARK))
    counted, activity = subtract(union([edges[0], edges[-1]]), sections), activity_of(trace)
    for row in operator_totals(trace, counted)[:MAX_OPERATORS]:
        name = row.name[:_MAX_OPERATOR_NAME]
        reduced.rows.append(("operators", window.number, name, row.kind, row.calls, row.total_ns))
    each = (subtract(union(edges[i : i + 2]), sections) for i in range(len(steps)))
    reduced.facts.update(
        profile={
            "window": window.number,
            "first_step": window.first_step,
            "steps": len(steps),
            "on_device": trace.on_device,
            **asdict(activity.within(counted)),
            "step_exposed_ns": [activity.within(step).exposed_comm_ns for step in each],
        }
    )


def _time_calls(
    trace: Trace, steps: list[Span], calls: Sequence[Sequence[int]]
) -> Iterator[tuple[object, ...]]:
    """Yield a row for each call of the steps, with its kernel's start and duration.

    A call's kernel is the first that was launched after its mark. Batched calls launch one kernel,
    after the last of them.
    """
    marks_ns = {
        int(name.partition("#")[2]): start_ns
        for name, start_ns, _ in trace.annotations
        if name.startswith(CALL_MARK)
    }
    if not (marks_ns and calls):
        return
    offset_ns = median_low(calls[index][-1] - at_ns for index, at_ns in marks_ns.items())
    kernels = sorted(trace.collectives, key=lambda kernel: kernel.launched_ns)
    launches_ns = [kernel.launched_ns for kernel in kernels]
    for index, at_ns in marks_ns.items():
        call, position = calls[index][:-1], bisect.bisect_left(launches_ns, at_ns)
        if position == len(kernels) or not steps[0][0] <= at_ns < steps[-1][1]:
            continue
        kernel, following = kernels[position], index + 1
        while following in marks_ns and calls[following][0] == call[0]:
            if marks_ns[following] > kernel.launched_ns:
                break
            following += 1
        if marks_ns.get(following, kernel.launched_ns) >= kernel.launched_ns:
            yield ("profiled_calls", *call, kernel.start_ns + offset_ns, kernel.duration_ns)


def _marks(trace: Trace, prefix: str) -> list[Span]:
    return [(start, end) for name, start, end in trace.annotations if name.startswith(prefix)]


def _count_whole_steps(trace: Trace, steps: list[Span], cut_short: bool) -> int:
    """Return how many of the steps, from the first, have all their kernels in the trace.

    When the GPU's records end early, the host's marks go on, and the last steps look idle.
    """
    launches_ns = np.sort(trace.launched_ns)
    kernels = np.diff(launches_ns.searchsorted(np.array(steps).reshape(-1, 2)))[:, 0]
    begun = len(np.trim_zeros(kernels, "b"))
    thin = begun > 1 and kernels[begun - 1] < LEAST_KERNEL_SHARE * kernels[: begun - 1].min()
    if cut_short or thin or begun < len(steps):
        return max(begun - 1, 0)
    return begun
