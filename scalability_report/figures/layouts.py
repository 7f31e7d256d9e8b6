"""The best layout at each size, as a line over the cloud of the others."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from scalability_report.analysis.layouts import BestLayouts
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, size_label
from scalability_report.figures.charts import Chart
from scalability_report.figures.curves import plain_number, size_axis
from scalability_report.figures.style import GREY, Look, add_legend, look_for, new_figure

LAYOUTS = "layouts_plot"

#: As many panels as fit on a page.
_MAX_WORKLOADS = 4
#: More layouts than this at a size are spread over this width, as a share of a doubling.
_CROWD, _CLOUD_WIDTH = 10, 0.3
#: The units of speed, by preference: the field of `Rates`, and how much of it one unit is.
_SPEEDS = {
    "Tokens/s": ("tokens_per_s", 1),
    "Samples/s": ("samples_per_s", 1),
    "TFLOP/s": ("flops_per_s", 1e12),
}


def speed_unit(points: Sequence[Point]) -> str:
    """Return the unit in which all the points know their speed, or samples if there is none."""
    known = (
        unit for unit, (name, _) in _SPEEDS.items() if all(getattr(p.rates, name) for p in points)
    )
    bases = {point.runs[0].run.basis for point in points}
    return next(known, f"{bases.pop().capitalize()}s/h" if len(bases) == 1 else "Samples/s")


def speed_per_worker(point: Point, unit: str) -> float | None:
    """Return the point's speed in a unit that `speed_unit` gave, divided by its workers.

    It is None where the point does not know its speed in that unit.
    """
    if unit not in _SPEEDS:
        return 3600 / point.time_s / point.world_size
    name, amount = _SPEEDS[unit]
    rate = getattr(point.rates, name)
    return float(rate / amount / point.world_size) if rate else None


def plan_layout_charts(results: Results) -> list[Chart]:
    """Return the chart of layouts, if any workload had a choice of them."""
    shown = [*results.series, *results.advised_too]
    drawn: list[tuple[Look, BestLayouts]] = []
    for best in results.choices[:_MAX_WORKLOADS]:
        place = next((i for i, s in enumerate(shown) if s is best.series), len(shown) + len(drawn))
        drawn.append((look_for(best.series.label, place), best))
    caption = (
        "Each layout that ran is a dot; where there are many, they are spread sideways. The line "
        "joins the best at each size, and would be level if scaling were ideal."
    )
    if len(results.choices) > _MAX_WORKLOADS:
        caption += f" These are the first {_MAX_WORKLOADS} workloads."
    return [Chart(LAYOUTS, caption, functools.partial(_draw, drawn))] if drawn else []


def _draw(drawn: Sequence[tuple[Look, BestLayouts]]) -> tuple[Figure, Axes]:
    """Draw a panel for each workload, since their speeds can differ many times over."""
    figure, panels = new_figure("Layouts", len(drawn), share_y=False)
    sizes = sorted({contest.world_size for _, best in drawn for contest in best.contests})
    for axes, (look, best) in zip(panels, drawn, strict=True):
        _draw_panel(axes, look, best)
        size_axis(axes, sizes)
    panels[-1].set_xlabel(size_label(best.series for _, best in drawn))
    entries: list[tuple[Artist, str]] = [
        (axes.lines[0], look.label) for axes, (look, _) in zip(panels, drawn, strict=True)
    ]
    entries.append((Line2D([], [], color=GREY, ls="", marker="o", ms=3), "other layouts"))
    add_legend(figure, entries)
    return figure, panels[0]


def _draw_panel(axes: Axes, look: Look, best: BestLayouts) -> None:
    others = [point for contest in best.contests for point in contest.points[1:]]
    winners = best.series.points
    unit = speed_unit([*winners, *others])
    speeds = [speed_per_worker(point, unit) or 0 for point in winners]
    sizes = [point.world_size for point in winners]
    axes.plot(sizes, speeds, color=look.colour, marker=look.marker, ms=5, lw=1.4)
    is_crowded = len(others) > _CROWD * len(best.contests)
    width = _CLOUD_WIDTH if is_crowded else 0
    shifts = np.random.default_rng(0).uniform(-width / 2, width / 2, len(others))
    axes.scatter(
        np.array([point.world_size for point in others]) * 2**shifts,
        [speed_per_worker(point, unit) or 0 for point in others],
        s=5 if is_crowded else 16,
        color=look.colour,
        alpha=0.4,
        lw=0,
    )
    axes.set(ylim=(0, 1.08 * max(speeds)), ylabel=f"{unit} per {best.series.size_noun}")
    axes.yaxis.set_major_formatter(FuncFormatter(plain_number))
    axes.grid(visible=True)
