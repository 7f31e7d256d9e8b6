"""The figures of where a study's time went."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalability_profiling.shared.wording import number, printable
from scalability_report.analysis.breakdown import Parts, label_of, shown_breakdown, shown_loss
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series, size_label
from scalability_report.figures.charts import Chart
from scalability_report.figures.stacks import Stack, draw_stacks
from scalability_report.figures.style import GREY, WIDTH_IN

BREAKDOWN = "time_breakdown_plot"
LOSS = "ideal_to_measured_plot"

#: The most series that the plot of losses shows.
MAX_PANELS = 4
#: A loss below this share of the point's time is labelled 0.
_NEGLIGIBLE_SHARE = 1e-3

_COLOURS = {
    "compute": "#0072B2",
    "communication": "#D55E00",
    "bubble": "#CC79A7",
    "waiting": "#F0C674",
    "data_loading": "#009E73",
    "other": "#B5B5B5",
}
_ENDS = "#16324f"


def plan_loss_charts(results: Results) -> list[Chart]:
    """Return the charts of losses and of the time's breakdown that the study has data for."""
    return [chart for chart in (_loss(results), _breakdown(results)) if chart]


def _breakdown(results: Results) -> Chart | None:
    known = [(s, point, parts) for s, point in results.points if (parts := shown_breakdown(point))]
    names = [name for name in _COLOURS if any(name in parts for _, _, parts in known)]
    stacks = [
        Stack(
            series.label,
            point.world_size,
            [100 * (parts.get(name) or 0) / point.time_s for name in names],
        )
        for series, point, parts in known
    ]
    draw = functools.partial(
        draw_stacks,
        stacks,
        {label_of(name): _COLOURS[name] for name in names},
        title="Where the time went",
        x_label="Share of the time (%)",
        y_label=size_label(results.series),
    )
    caption = "Each size's time, as the mean over ranks. What was not measured is within “other”."
    return Chart(BREAKDOWN, caption, draw) if stacks else None


def _loss(results: Results) -> Chart | None:
    panels = []
    for series in results.series:
        explained = [(p, loss) for p in series.curve[1:] if (loss := shown_loss(series, p))]
        panels += [(series, *explained[-1])] if explained else []
    caption = (
        "From the ideal time to the measured one, at each series' largest size. A bar is a "
        "category's time less its ideal, scaled from the baseline; one that runs down is a gain."
    ) + (f" These are the first {MAX_PANELS} series." if len(panels) > MAX_PANELS else "")
    return Chart(LOSS, caption, functools.partial(_draw, panels[:MAX_PANELS])) if panels else None


def _draw(panels: Sequence[tuple[Series, Point, Parts]]) -> tuple[Figure, Axes]:
    height_in = 2.9 if len(panels) == 1 else 2.0 * len(panels)
    figure = Figure(figsize=(WIDTH_IN, height_in), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (series, point, loss) in zip(all_axes, panels, strict=True):
        level = point.ideal_time_s
        bars = [("ideal", 0.0, level, _ENDS, number(level))]
        for name, loss_s in loss.items():
            if loss_s is not None:
                shown = loss_s if abs(loss_s) >= _NEGLIGIBLE_SHARE * point.time_s else 0
                text = f"{'+' if shown > 0 else '−' if shown else ''}{number(abs(shown), 2)}"
                bars.append((label_of(name), level, level + loss_s, _COLOURS[name], text))
                level += loss_s
        bars.append(("measured", 0.0, point.time_s, _ENDS, number(point.time_s)))
        for place, (_, start, end, colour, text) in enumerate(bars):
            axes.bar(place, end - start, 0.7, bottom=start, color=colour)
            axes.annotate(
                text, (place, max(start, end)), (0, 2), textcoords="offset points", ha="center"
            )
            if place < len(bars) - 1:
                axes.plot([place - 0.35, place + 1.35], [end, end], color=GREY, lw=0.6)
        axes.set_xticks(range(len(bars)), [bar[0] for bar in bars])
        if "bubble" in loss:  # Its bar leaves less room for each label.
            axes.tick_params("x", labelsize="small")
        ends = [bar[2] for bar in bars]
        axes.set(ylabel=f"Time per {series.basis} (s)", ylim=(min(0, *ends), 1.15 * max(ends)))
        size = series.size_words(point.world_size)
        title = f"From ideal to measured: {series.label[:60]}, {size}"
        axes.set_title(printable(title), parse_math=False)
    return figure, all_axes[0]
