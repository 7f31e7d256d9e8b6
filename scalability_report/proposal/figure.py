"""The proposal's scaling figure."""

from __future__ import annotations

from dataclasses import replace

from matplotlib.figure import Figure

from scalability_report.analysis.scaling import Series, size_label
from scalability_report.figures.curves import Curve, Marks, draw_curves
from scalability_report.figures.style import Look, look_for
from scalability_report.proposal.budget import Budget

#: Lower than a report's figures, so that six kinds of run fit on two pages.
_HEIGHT_IN = 2.5


def caption(budget: Budget) -> str | None:
    """Return the figure's caption, or None if there are no two sizes to draw."""
    drawn = _drawn(budget)
    if not drawn:
        return None
    axes = "linear" if budget.plan.axes == "linear" else "logarithmic"
    text = f"Speedup over the smallest size, on {axes} axes."
    if len({series.baseline.world_size for series, _ in drawn}) > 1:
        text += " Each curve's ideal starts at its own smallest size."
    if any(len(set(p.time_range_s)) > 1 for series, _ in drawn for p in series.curve):
        text += " Bars span the fastest and the slowest run."
    return text


def draw(budget: Budget) -> Figure:
    """Draw each series' speedup, by throughput and to its target, and ring the planned sizes."""
    drawn = _drawn(budget)
    curves = [_curve(series, look) for series, look in drawn]
    sizings = [row.sizing for row in budget.rows if len(row.sizing.timed.curve) > 1]
    planned = [(sizing.world_size, sizing.size.speedup) for sizing in sizings]
    forecast = [place for place, sizing in zip(planned, sizings, strict=True) if sizing.forecast]
    figure, _ = draw_curves(
        curves,
        title="",
        x_label=size_label(series for series, _ in drawn),
        y_label="Speedup",
        log=True,
        linear=budget.plan.axes == "linear",
        marks=[Marks("planned size", "o", 11, planned), Marks("forecast", "x", 5, forecast)],
        height_in=_HEIGHT_IN,
        long_ideals=True,
    )
    return figure


def _drawn(budget: Budget) -> list[tuple[Series, Look]]:
    """Return each curve's series and look. Beside its time to target, a throughput is faint."""
    drawn = []
    for index, series in enumerate(budget.series):
        name = budget.name_of(series)
        to_target = None if series.basis == "run" else series.to_target
        for one in filter(None, (series, to_target)):
            measure = "by time to target" if one.basis == "run" else "by throughput"
            if len(budget.series) == 1:
                label = measure
            else:
                label = f"{name}, {measure}" if series.to_target else name
            if len(one.curve) > 1:
                is_faint = one is series and series.judged is not series and series.basis != "run"
                drawn.append((one, replace(look_for(label, index), faint=is_faint)))
    return drawn


def _curve(series: Series, look: Look) -> Curve:
    points = series.curve
    return Curve(
        look,
        sizes=[point.world_size for point in points],
        values=[point.speedup for point in points],
        ideals=[point.world_size / series.baseline.world_size for point in points],
        ranges=[
            (p.speedup * p.time_s / p.time_range_s[1], p.speedup * p.time_s / p.time_range_s[0])
            for p in points
        ],
    )
