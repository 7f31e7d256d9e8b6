"""The figure of start-up against size."""

from __future__ import annotations

import functools

from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import size_label
from scalability_report.analysis.wall import wall_of
from scalability_report.figures.charts import Chart
from scalability_report.figures.curves import Curve, draw_curves
from scalability_report.figures.style import look_for

STARTUP = "startup_plot"


def plan_timing_charts(results: Results) -> list[Chart]:
    """Return the chart of start-up against size, if any series has it at two sizes."""
    curves = []
    for index, series in enumerate(results.series):
        times_s = {
            p.world_size: w.startup for p in series.points if (w := wall_of(p)) and w.startup
        }
        if len(times_s) > 1:
            values = list(times_s.values())
            spreads = [(value, value) for value in values]
            curves.append(Curve(look_for(series.label, index), [*times_s], values, [1], spreads))
    x_label = size_label(results.series)
    draw = functools.partial(
        draw_curves, curves, title="Start-up", x_label=x_label, y_label="Time (s)", log=True
    )
    caption = "The time until the first training step, on logarithmic axes."
    return [Chart(STARTUP, caption, draw)] if curves else []
