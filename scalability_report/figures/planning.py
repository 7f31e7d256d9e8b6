"""The figures of a plan: time against cost, and forecasts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from scalability_report.analysis.advice import billed_hours, work_ratio
from scalability_report.analysis.allocation import is_uneven, planned_amount
from scalability_report.analysis.plan import Plan, SeriesPlan
from scalability_report.analysis.request import Request
from scalability_report.analysis.scaling import size_label
from scalability_report.figures.charts import Chart, speed_label
from scalability_report.figures.curves import log_axis, plain_number, size_axis
from scalability_report.figures.style import GREY, Look, add_legend, look_for, new_figure
from scalability_report.model import UNITS, Basis, speed

TRADE_OFF = "time_vs_cost_plot"
FORECAST = "forecast_plot"

#: Where a point's label may go, in points from it.
_LABEL_OFFSETS = (
    (4, 3, "left", "bottom"),
    (-4, -3, "right", "top"),
    (0, 4.5, "center", "bottom"),
    (0, -4.5, "center", "top"),
)
_MARKER_RADIUS_PT = 3

Drawn = Sequence[tuple[Look, SeriesPlan]]


@dataclass(frozen=True)
class _TradeOffPoint:
    """One measured size in the plot of time, in seconds, against cost, in billed hours."""

    size: int
    time: float
    cost: float
    recommended: bool


def plan_planning_charts(plan: Plan) -> list[Chart]:
    """Return the charts of time against cost and of forecasts, for each basis that has any."""
    drawn = [(look_for(part.series.label, i), part) for i, part in enumerate(plan.parts)]
    charts = []
    bases = [series.basis for part in plan.parts for series in (part.series, part.series.judged)]
    for index, basis in enumerate(dict.fromkeys(bases)):
        suffix = f"_per_{basis}" if index else ""
        same = [(look, part) for look, part in drawn if part.series.basis == basis]
        if advised := [(k, p) for k, p in drawn if p.advice and p.advice.series.basis == basis]:
            charts.append(_trade_off(TRADE_OFF + suffix, advised, basis, plan))
        if foreseen := [(look, part) for look, part in same if part.forecasts]:
            caption = (
                "Measured sizes are solid. Forecasts are hollow, with bars for the interval that "
                "should hold the truth 9 times in 10."
            )
            draw = functools.partial(_draw_forecasts, foreseen, basis)
            charts.append(Chart(FORECAST + suffix, caption, draw))
    return charts


def _trade_off(name: str, drawn: Drawn, basis: Basis, plan: Plan) -> Chart:
    judged = [part.series.judged for _, part in drawn]
    planned = [planned_amount(s, s.baseline, plan.request) for s in judged]
    each, unit = (None, "run") if all(planned) else UNITS[basis]
    lines = []
    for (look, part), series, own in zip(drawn, judged, planned, strict=True):
        amount = each or own or 1
        chosen = part.advice and part.advice.recommended
        shares = [(p, amount / work_ratio(series, p)) for p in series.points]
        spots = [
            _TradeOffPoint(p.world_size, p.time_s * n, billed_hours(p) * n, p is chosen)
            for p, n in shares
        ]
        lines.append((look, spots))
    billed = {"GPU" if p.gpu_hours is not None else s.size_noun for s in judged for p in s.points}
    cost = " or ".join(sorted(billed))
    request = plan.request if all(planned) else Request()
    grows = any(is_uneven(series, request) for series in judged)
    caption = (
        "Each point is labelled with its measured size. Lower is cheaper, and further left is "
        "faster. Both axes are logarithmic."
        + (" Every size is shown for the work of its baseline." if grows else "")
    )
    return Chart(
        name,
        caption,
        functools.partial(_draw_trade_off, lines, unit, f"{cost[0].upper()}{cost[1:]}-hours"),
    )


def _draw_trade_off(
    lines: Sequence[tuple[Look, list[_TradeOffPoint]]], unit: str, cost_unit: str
) -> tuple[Figure, Axes]:
    figure, (axes,) = new_figure("Time against cost")
    spots = [(look, spot) for look, line in lines for spot in line]
    in_hours = max(spot.time for _, spot in spots) > 2 * 3600
    divisor = 3600 if in_hours else 1
    entries: list[tuple[Artist, str]] = []
    for look, line in lines:
        times, costs = [spot.time / divisor for spot in line], [spot.cost for spot in line]
        (drawn,) = axes.plot(times, costs, color=look.colour, marker=look.marker, ms=4.5, lw=1.2)
        entries.append((drawn, look.label))
    if chosen := [spot for _, spot in spots if spot.recommended]:
        times, costs = [spot.time / divisor for spot in chosen], [spot.cost for spot in chosen]
        (rings,) = axes.plot(
            times, costs, ls="", marker="o", ms=11, mfc="none", mec="black", mew=0.8
        )
        entries.append((rings, "recommended"))
    axes.set_xscale("log")
    axes.margins(x=0.08, y=0.18)
    low, high = axes.get_xlim()
    narrow = MaxNLocator(6, steps=[1, 2, 2.5, 5, 10])
    subs = (1, 2, 3, 5) if high / low < 100 else (1, 3) if high / low < 3000 else (1,)
    axes.xaxis.set_major_locator(narrow if high / low < 8 else LogLocator(subs=subs, numticks=15))
    axes.xaxis.set_major_formatter(FuncFormatter(plain_number))
    axes.xaxis.set_minor_locator(NullLocator())
    log_axis(axes)
    axes.set(
        xlabel=f"Time per {unit} ({'h' if in_hours else 's'})", ylabel=f"{cost_unit} per {unit}"
    )
    axes.grid(visible=True)
    add_legend(figure, entries)
    _label_sizes(figure, axes, spots, divisor)
    return figure, axes


def _label_sizes(
    figure: Figure, axes: Axes, spots: list[tuple[Look, _TradeOffPoint]], divisor: float
) -> None:
    """Label each point with its size, leaving out a label that finds no free place.

    The recommended sizes are placed first.
    """
    figure.draw_without_rendering()
    reach = _MARKER_RADIUS_PT * figure.dpi / 72
    centres = [axes.transData.transform((s.time / divisor, s.cost)) for _, s in spots]
    taken = [Bbox([centre - reach, centre + reach]) for centre in centres]
    for look, spot in sorted(spots, key=lambda pair: not pair[1].recommended):
        for right, up, across, along in _LABEL_OFFSETS:
            away = 1.4 if spot.recommended else 1
            label = axes.annotate(
                f"{spot.size:,}",
                (spot.time / divisor, spot.cost),
                (right * away, up * away),
                textcoords="offset points",
                ha=across,
                va=along,
                size=7.5,
                color=look.colour,
                in_layout=False,
            )
            box = label.get_window_extent()
            if not any(map(box.overlaps, taken)):
                taken.append(box.padded(1))
                break
            label.remove()


def _draw_forecasts(drawn: Drawn, basis: Basis) -> tuple[Figure, Axes]:
    def value(time_s: float) -> float:
        return speed(basis, time_s)

    figure, (axes,) = new_figure("Forecast")
    entries: list[tuple[Artist, str]] = []
    for look, part in drawn:
        measured = [(point.world_size, value(point.time_s)) for point in part.series.curve]
        colour, marker = look.colour, look.marker
        (line,) = axes.plot(*zip(*measured, strict=True), color=colour, marker=marker, ms=5, lw=1.4)
        entries.append((line, look.label))
        beyond = [(f.world_size, value(f.time_s)) for f in part.forecasts if not f.interpolated]
        axes.plot(*zip(measured[-1], *beyond, strict=True), color=colour, ls=":", lw=1.2)
        for forecast in part.forecasts:
            sizes, ends = [forecast.world_size] * 2, [value(forecast.low_s), value(forecast.high_s)]
            axes.plot(sizes, ends, color=colour, marker="_", ms=7, lw=0.9)
            axes.plot(sizes[0], value(forecast.time_s), color=colour, marker=marker, mfc="white")
    entries.append((Line2D([], [], color=GREY, ls=":", marker="o", mfc="white"), "forecast"))
    sizes = [p.world_size for _, part in drawn for p in part.series.curve]
    size_axis(axes, sorted({*sizes, *(f.world_size for _, part in drawn for f in part.forecasts)}))
    log_axis(axes)
    axes.set(xlabel=size_label([part.series for _, part in drawn]), ylabel=speed_label(basis))
    axes.grid(visible=True)
    add_legend(figure, entries)
    return figure, axes
