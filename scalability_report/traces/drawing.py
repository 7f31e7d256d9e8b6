"""Two figures of a job's traces: all ranks, and the timeline of one step."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scalability_profiling.errors import InputError
from scalability_profiling.shared.trace.intervals import Intervals, covered_before, union
from scalability_profiling.shared.wording import format_numbers
from scalability_report.figures.fonts import Fonts
from scalability_report.figures.style import add_legend, new_figure, save, styled
from scalability_report.render.staging import staging, swap_in
from scalability_report.traces.analysis import Findings
from scalability_report.traces.ranks import RankTrace

#: The most ranks in the timeline; and the most traces that get separate bars, and labels.
MAX_LANES, _MAX_BARS, _MAX_TICKS = 16, 64, 16
#: The timeline tells so many moments apart.
_PIXELS = 1000
_PARTS = {
    "compute_only_ns": ("compute only", "#0072B2"),
    "overlap_ns": ("overlap", "#56B4E9"),
    "exposed_comm_ns": ("exposed communication", "#D55E00"),
    "exposed_memory_ns": ("exposed memory", "#009E73"),
    "idle_ns": ("idle", "#dddddd"),
}
_COMPUTE, _TRANSFER, _WAITING, _MEMORY = "#0072B2", "#D55E00", "#F0C674", "#009E73"


def write_figures(
    findings: Findings, folder: Path, formats: list[str], step: int | None
) -> list[Path]:
    """Write both figures into the folder in each format, and return their paths."""
    with staging(folder) as stage, styled(Fonts()):
        figures = {"trace_ranks": _ranks(findings), "trace_timeline": _timeline(findings, step)}
        for name, figure in figures.items():
            save(figure, [stage / f"{name}.{suffix}" for suffix in formats])
        names = [f"{name}.{suffix}" for name in figures for suffix in formats]
        swap_in(stage, folder, names, [])
    return [folder / name for name in names]


def _ranks(findings: Findings) -> Figure:
    """Draw the five parts of each trace's time as a stacked bar."""
    traces = findings.traces
    figure, (axes,) = new_figure("Where each rank's time went")
    edges, low = np.arange(len(traces) + 1) - 0.5, np.zeros(len(traces))
    for part, (_, colour) in _PARTS.items():
        high = low + [getattr(trace.breakdown, part) / 1e6 for trace in traces]
        if len(traces) <= _MAX_BARS:
            axes.bar(range(len(traces)), high - low, 0.8, bottom=low, color=colour)
        else:
            axes.stairs(high, edges, baseline=low, fill=True, color=colour, linewidth=0)
        low = high
    ticks = range(0, len(traces), -(-len(traces) // _MAX_TICKS))
    several = len({trace.origin.world_size for trace in traces}) > 1
    labels = [
        f"{t.rank}\nof {t.origin.world_size or '?'}" if several else f"{t.rank}" for t in traces
    ]
    if len(set(labels)) < len(labels):
        labels = [f"{rank}\nfile {index + 1}" for index, rank in enumerate(labels)]
    axes.set_xticks(ticks, [labels[index] for index in ticks])
    spare = max(4 - len(traces), 0) / 2
    axes.set(xlabel="Rank", ylabel="Time (ms)", xlim=(edges[0] - spare, edges[-1] + spare))
    axes.set_ylim(0, low.max() * 1.05)
    axes.grid(visible=True, axis="y")
    add_legend(figure, [(Patch(color=colour), label) for label, colour in _PARTS.values()])
    return figure


def _timeline(findings: Findings, wanted: int | None) -> Figure:
    """Draw when each rank computed, copied, communicated and waited during one step."""
    number = _choose_step(findings.traces, wanted)
    lanes = [(trace, window) for trace in findings.traces if (window := _window(trace, number))]
    every = len(lanes)
    if every > MAX_LANES:
        late = findings.verdict and findings.verdict.ranks[0]
        chosen = set(np.linspace(0, every - 1, MAX_LANES - 1).astype(int).tolist())
        lanes = [lane for i, lane in enumerate(lanes) if i in chosen or lane[0].rank == late]
    title = "The whole trace" if number is None else f"Step {number}"
    figure, (axes,) = new_figure(
        f"{title}, on {len(lanes)} of {every} ranks" if every > len(lanes) else title
    )
    figure.set_figheight(1.3 + 0.38 * max(len(lanes), 2))
    waiting = findings.waiting
    # With matched collectives the ranks share a clock. Otherwise each starts at zero.
    shifts = [waiting.offsets_ns[t.rank or 0] if waiting else start for t, (start, _) in lanes]
    shared = [(a - shift, b - shift) for (_, (a, b)), shift in zip(lanes, shifts, strict=True)]
    first, last = min(a for a, _ in shared), max(b for _, b in shared)
    for row, ((trace, window), shift) in enumerate(zip(lanes, shifts, strict=True)):
        layers = [
            (trace.activity.memory, _MEMORY, -0.38),
            (trace.activity.compute, _COMPUTE, -0.38),
            (trace.activity.communication, _TRANSFER, 0.0),
        ]
        if waiting:
            layers.append((union(waiting.ranks[trace.rank or 0].waits), _WAITING, 0.0))
        for spans, colour, top in layers:
            bars = _visible(np.clip(spans, *window) - shift - first, last - first)
            # Snapped to pixels, a bar that is narrower than one would vanish.
            axes.broken_barh(bars, (row + top, 0.36), facecolors=colour, linewidth=0, snap=False)
    axes.set_yticks(range(len(lanes)), [str(trace.rank) for trace, _ in lanes])
    axes.set(ylim=(len(lanes) - 0.5, -0.5), xlim=(0, (last - first) / 1e6), ylabel="Rank")
    axes.set_xlabel(
        "Time (ms)" if waiting or len(lanes) == 1 else "Time from the rank's start (ms)"
    )
    axes.grid(visible=True, axis="x")
    names = {"compute": _COMPUTE, "memory": _MEMORY, "communication": _TRANSFER}
    names.update({"of that, waiting for a peer": _WAITING} if waiting else {})
    add_legend(figure, [(Patch(color=colour), name) for name, colour in names.items()])
    return figure


def _choose_step(traces: list[RankTrace], wanted: int | None) -> int | None:
    """Return the wanted step, or else the middle one of those that most ranks have.

    Returns None if the traces mark no steps.
    """
    counts = Counter(step.number for trace in traces for step in trace.steps)
    if wanted is not None and wanted not in counts:
        offer = f"Choose from {format_numbers(counts)}." if counts else "They mark no steps."
        raise InputError(f"The traces have no step {wanted}. {offer}")
    common = sorted(number for number, count in counts.items() if count == max(counts.values()))
    return wanted if wanted is not None or not common else common[len(common) // 2]


def _window(trace: RankTrace, number: int | None) -> tuple[int, int] | None:
    """Return a step's start and end in nanoseconds, or the whole trace's if `number` is None."""
    if number is None:
        return trace.start_ns, trace.start_ns + trace.breakdown.span_ns
    step = next((step for step in trace.steps if step.number == number), None)
    return (step.start_ns, step.start_ns + step.breakdown.span_ns) if step else None


def _visible(spans: Intervals, length_ns: int) -> list[tuple[float, float]]:
    """Return the bars to draw, as (start, width) in ms.

    If there are too many to tell apart, they are merged per pixel, keeping their total.
    """
    spans = union(spans)
    if len(spans) <= _PIXELS:
        return [(start / 1e6, (end - start) / 1e6) for start, end in spans.tolist()]
    edges = np.linspace(0, length_ns, _PIXELS + 1).astype(np.int64)
    widths = np.diff(covered_before(spans, edges))
    return [
        (start / 1e6, width / 1e6) for start, width in zip(edges, widths, strict=False) if width
    ]
