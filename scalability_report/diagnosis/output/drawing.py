"""The page of a diagnosis, and its figures."""

from __future__ import annotations

from collections import defaultdict, deque
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from scalability_profiling.shared.wording import format_numbers, printable
from scalability_report.diagnosis.examination import Examination
from scalability_report.diagnosis.hangs import Hang
from scalability_report.diagnosis.output.compose import CAPTIONS, compose
from scalability_report.diagnosis.slow.patterns import Patterns
from scalability_report.diagnosis.slow.timing import Timing
from scalability_report.figures.fonts import Fonts
from scalability_report.figures.heat import draw_heat
from scalability_report.figures.style import GREY, add_legend, new_figure, save, styled
from scalability_report.render.html import write_html
from scalability_report.render.staging import staging, swap_in

PAGE = "diagnosis.html"
#: With more ranks than this, several share a row of the heat map.
_MAX_HEAT_ROWS = 64
#: Without a slow rank, the heat map's scale reaches at least this far, so that noise stays pale.
_LEAST_SCALE_PERCENT = 20
#: The depth of the wait graph, and the boxes side by side in it.
_MAX_LEVELS, _MAX_PER_LEVEL = 7, 4
_BLUE, _RED = "#0072B2", "#D55E00"


def write_page(found: Examination, folder: Path, *, verbose: bool) -> list[Path]:
    """Write the page and its figures into `folder`, and return their paths, the page's first."""
    with staging(folder) as stage, styled(Fonts()):
        figures = {}
        if found.hang and any(wait.waiting_for for wait in found.hang.waits):
            figures["wait_graph"] = _wait_graph(found.hang)
        if found.timing:
            figures["lateness"] = _lateness(found.timing)
        if found.timing and found.timing.patterns:
            figures["step_times"] = _step_times(found.timing, found.timing.patterns)
        for name, figure in figures.items():
            save(figure, [stage / f"{name}.png", stage / f"{name}.svg"])
        document = compose(found, figures, verbose=verbose, warnings=True)
        write_html(document, stage, stage / PAGE)
        names = [PAGE, *(f"{name}.png" for name in figures)]
        outdated = [f"{name}.png" for name in CAPTIONS] if (folder / PAGE).is_file() else []
        swap_in(stage, folder, names, outdated)
    return [folder / name for name in names]


def _lateness(timing: Timing) -> Figure:
    """Return a heat map of each rank's own lateness over time, as a share of each window."""
    windows = timing.windows
    share = 100 * timing.own_s / (windows.length_s if timing.judged_s is None else timing.judged_s)
    firsts = np.arange(0, len(share), -(-len(share) // _MAX_HEAT_ROWS))
    # Windows differ in length, so each takes its part of an even axis.
    start_s, end_s = windows.bounds_s[[0, -1]]
    times_s = np.linspace(start_s, end_s, 802)[1:-1]
    columns = np.searchsorted(windows.bounds_s, times_s) - 1
    figure, (axes,) = new_figure("Lateness through each rank's own work")
    label = "Share of the time (%)"
    if len(firsts) < len(share):
        label += ", worst rank in the row"
    values = np.fmax.reduceat(share, firsts)[:, columns]
    # Steps that were left out, such as profiled ones, are grey unless a sample stands for them.
    if timing.judged_s is not None and (steps := timing.patterns) and steps.weights is None:
        step_s = steps.step_s.take(np.searchsorted(steps.bounds_s, times_s) - 1, mode="clip")
        values[:, np.isnan(step_s)] = np.nan
    draw_heat(axes, values, firsts.tolist(), end_s, label)
    image = axes.images[0]
    image.set_extent((start_s, end_s, len(firsts) - 0.5, -0.5))
    # Noise would look alarming if it filled the scale.
    named = [np.nanquantile(share[slow.rank], 0.95) for slow in timing.slow_ranks]
    image.set_clim(0, max(named) if named else max(float(np.nanmax(values)), _LEAST_SCALE_PERCENT))
    axes.set(xlabel=f"Time since {timing.origin} (s)", xlim=(start_s, end_s))
    for slow in timing.slow_ranks[:4]:
        row = int(np.searchsorted(firsts, slow.rank, side="right")) - 1
        frame = {"boxstyle": "round,pad=0.15", "fc": "white", "lw": 0}
        at = ((slow.from_s + slow.until_s) / 2, row)
        axes.text(*at, f"rank {slow.rank}", ha="center", va="center", size=8, bbox=frame)
    return figure


def _step_times(timing: Timing, patterns: Patterns) -> Figure:
    """Return a plot of step time over the run, shaded where a rank was slow."""
    figure, (axes,) = new_figure("Step time over the run")
    middle_s = (patterns.bounds_s[1:] + patterns.bounds_s[:-1]) / 2
    few = len(middle_s) <= 200
    (line,) = axes.plot(middle_s, patterns.step_s, "o-" if few else "-", color=_BLUE, ms=3, lw=1)
    usual = axes.axhline(patterns.usual_s, color=GREY, ls="--", lw=0.8)
    entries = [(line, "Step"), (usual, "Median")]
    for slow in timing.slow_ranks[:4]:
        span = axes.axvspan(slow.from_s, slow.until_s, color=_RED, alpha=0.12, lw=0)
        entries.append((span, f"Rank {slow.rank} slow"))  # type: ignore[arg-type]
    axes.set(
        xlabel=f"Time since {timing.origin} (s)",
        ylabel="Time (s)",
        ylim=(0, float(np.nanmax(patterns.step_s)) * 1.1),
    )
    axes.grid(visible=True, axis="y")
    add_legend(figure, entries)
    return figure


def _wait_graph(hang: Hang) -> Figure:
    """Return a graph of who waits for whom, with the cause at the top.

    Ranks that are equally far from the cause, and wait in the same kind of call, share a box.
    """
    roots = (
        hang.culprits or hang.suspects or next(w.waiting_for for w in hang.waits if w.waiting_for)
    )
    waits_on = defaultdict(list)
    for index, wait in enumerate(hang.waits):
        for rank in wait.waiting_for:
            waits_on[rank].append(index)
    Box = tuple[int, str]
    box_of: dict[int, Box] = dict.fromkeys(
        roots, (0, "the cause" if hang.culprits else "suspected")
    )
    levels: dict[int, list[Box]] = defaultdict(list, {0: [box_of[roots[0]]]})
    arrows: set[tuple[Box, Box]] = set()
    pending, followed = deque(roots), set()
    while pending:
        rank = pending.popleft()
        for wait in (hang.waits[i] for i in waits_on[rank] if i not in followed):
            level = min(box_of[rank][0] + 1, _MAX_LEVELS)
            box = (level, f"in {wait.operation}\n{wait.communicator.partition(' [')[0][:30]}")
            if level == _MAX_LEVELS or (
                box not in levels[level] and len(levels[level]) >= _MAX_PER_LEVEL - 1
            ):
                box = (level, "in other calls")
            if fresh := [waiter for waiter in wait.ranks if waiter not in box_of]:
                box_of |= dict.fromkeys(fresh, box)
                if box not in levels[level]:
                    levels[level].append(box)
                if box != box_of[rank]:
                    arrows.add((box, box_of[rank]))
                pending += fresh
        followed.update(waits_on[rank])
    members: dict[Box, list[int]] = defaultdict(list)
    for rank, box in box_of.items():
        members[box].append(rank)
    figure, (axes,) = new_figure("Who waits for whom")
    depth = max(box[0] for box in members)
    figure.set_figheight(0.5 + 0.95 * (depth + 1))
    axes.set(xlim=(0, 1), ylim=(depth + 0.5, -0.5))
    axes.set_axis_off()
    texts = {}
    for box, ranks in members.items():
        across = (levels[box[0]].index(box) + 0.5) / len(levels[box[0]])
        colour = _BLUE if box[0] else _RED
        name = f"{'Rank' if len(ranks) == 1 else 'Ranks'} {format_numbers(ranks, 4)}"
        lines = "\n".join(map(printable, [name, *box[1].split("\n")]))
        frame = {"boxstyle": "round,pad=0.4", "fc": "white", "ec": colour, "lw": 1 if box[0] else 2}
        texts[box] = axes.text(across, box[0], lines, ha="center", va="center", size=7, bbox=frame)
    for waiter, awaited in sorted(arrows):
        axes.annotate(
            "",
            (0.5, 0),
            (0.5, 1),
            xycoords=texts[awaited],
            textcoords=texts[waiter],
            arrowprops={"arrowstyle": "-|>", "color": GREY, "shrinkA": 6, "shrinkB": 6},
        )
    return figure
