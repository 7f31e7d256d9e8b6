"""The figures of a report: which there are, and what each shows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series, size_label
from scalability_report.figures.bars import Bars, draw_bars
from scalability_report.figures.curves import Curve, draw_curves
from scalability_report.figures.style import Look, look_for
from scalability_report.model import RATES, UNITS, Basis, speed

TIME = "absolute_epoch_time"
SPEEDUP = "relative_epoch_time_speedup"
EFFICIENCY = "efficiency_plot"
ENERGY = "gpu_energy_plot"
UTILIZATION = "utilization_plot"
COMMUNICATION = "computation_vs_communication_plot"
OTHER = "computation_vs_other_plot"

_REST = "is exposed communication, memory copies and idle time."
_WHISKERS = " Whiskers run from the lowest run to the highest."

Drawn = Sequence[tuple[Look, Series]]


@dataclass(frozen=True)
class Chart:
    """A figure's name and caption, with a function that draws it when it is needed."""

    #: The file's name, without its suffix.
    name: str
    caption: str
    draw: Callable[[], tuple[Figure, Axes]]


def plan_charts(results: Results) -> list[Chart]:
    """Return the charts of scaling, energy and computation, without those that have no data."""
    drawn = [(look_for(series.label, i), series) for i, series in enumerate(results.series)]
    by_basis = [
        (f"_per_{basis}" if index else "", [pair for pair in drawn if pair[1].basis == basis])
        for index, basis in enumerate(results.bases)
    ]
    spread = _WHISKERS if any(len(p.runs) > 1 for _, p in results.points) else ""
    summed = any(steady.run.source == "itwinai" for steady in results.runs)
    communication = "communication" if summed else "the communication that it does not hide"
    compared = _without_lone_points(_with_targets(drawn))
    lone = " With one size only, it is 100 % by definition." if _are_lone(compared) else ""
    charts = [
        _speedup(compared, spread),
        _curve_chart(
            EFFICIENCY,
            f"The share of the ideal speedup that each size reaches.{lone}{spread}",
            compared,
            lambda point, time_s: 100 * point.ideal_time_s / time_s,
            title="Parallel efficiency",
            y_label="Efficiency (%)",
            log=False,
        ),
        *(_time(some, suffix, spread) for suffix, some in by_basis),
        *(_energy(some, suffix, spread) for suffix, some in by_basis),
        _bar_chart(
            UTILIZATION,
            "The share of the time in which a kernel ran, as the driver reports it, averaged over "
            f"the GPUs. A GPU that waits in a collective counts as busy.{spread}",
            drawn,
            lambda point: point.utilization_pct,
            lambda point: point.utilization_range_pct,
            title="GPU utilisation",
            y_label="Utilisation (%)",
        ),
        _bar_chart(
            COMMUNICATION,
            f"Computation, in the series' colour, against {communication}, which includes "
            "waiting for slower ranks.",
            drawn,
            lambda point: _percent(point.computation_fraction),
            title="Computation vs communication",
            y_label="Computation (% of both)",
            rest="communication" if summed else "exposed communication",
        ),
        _bar_chart(
            OTHER,
            "Computation, in the series' colour, as a share of the whole time. The rest "
            + ("is communication and other work." if summed else _REST),
            drawn,
            lambda point: _percent(point.computation_vs_other),
            title="Computation vs other",
            y_label="Computation (% of all time)",
            rest="everything else",
        ),
    ]
    return [chart for chart in charts if chart is not None]


def speed_label(basis: Basis) -> str:
    """Return the title of an axis that shows `speed`."""
    if basis not in RATES:
        return f"Time per {basis} (s)"
    return "TFLOP per second" if basis == "flop" else f"{basis.capitalize()}s per second"


def _are_lone(drawn: Drawn) -> bool:
    """Whether each series has a single size."""
    return all(len(series.curve) == 1 for _, series in drawn)


def _speedup(drawn: Drawn, spread: str) -> Chart | None:
    weak = any(series.law.scaling == "weak" for _, series in drawn)
    ideal = "The dashed ideal doubles with the size."
    if _are_lone(drawn):
        ideal = "With one size only, it is 1 by definition."
    return _curve_chart(
        SPEEDUP,
        f"Speedup over each series' baseline, on logarithmic axes. {ideal}"
        f"{' In weak scaling, speedup is that of the throughput.' if weak else ''}{spread}",
        drawn,
        lambda point, time_s: point.speedup * point.time_s / time_s,
        title="Speedup",
        y_label="Speedup (× baseline)",
    )


def _time(drawn: Drawn, suffix: str, spread: str) -> Chart | None:
    basis = drawn[0][1].basis
    if basis in RATES:
        return _curve_chart(
            TIME + suffix,
            f"Throughput on logarithmic axes, with each series' ideal dashed.{spread}",
            drawn,
            lambda point, time_s: speed(basis, time_s),
            title="Throughput",
            y_label=speed_label(basis),
        )
    return _curve_chart(
        TIME + suffix,
        f"Time per steady {basis} on logarithmic axes, with each series' ideal dashed.{spread}",
        drawn,
        lambda point, time_s: time_s,
        title=f"{basis.capitalize()} time",
        y_label=speed_label(basis),
    )


def _energy(drawn: Drawn, suffix: str, spread: str) -> Chart | None:
    amount, unit = UNITS[drawn[0][1].basis]
    estimated = {p.energy_estimated for _, s in drawn for p in s.points if p.energy_wh is not None}
    any_estimated, any_measured = True in estimated, False in estimated
    remark = " Pale bars, marked ~, are estimates from an assumed power." if any_estimated else ""
    kind = " (~ estimated)" if any_measured else " (estimated)"
    return _bar_chart(
        ENERGY + suffix,
        f"The energy that all of the job's GPUs use per {unit}.{remark}"
        + (spread if any_measured else ""),
        drawn,
        lambda point: point.energy_wh and point.energy_wh * amount,
        lambda point: point.energy_range_wh if amount == 1 else None,
        title=f"GPU energy{kind}" if any_estimated else "GPU energy",
        y_label=f"Energy per {unit} (Wh)",
        percent=False,
        is_estimate=lambda point: point.energy_estimated,
    )


def _curve_chart(
    name: str,
    caption: str,
    drawn: Drawn,
    value_at: Callable[[Point, float], float],
    *,
    title: str,
    y_label: str,
    log: bool = True,
) -> Chart | None:
    """Return a chart with one curve for each series, or None without any.

    `value_at` gives what a point's value would be if it took a given time in seconds.
    """
    curves = []
    # Lone points go on top, since a baseline lies under the curves that start from it.
    for look, series in sorted(drawn, key=lambda pair: len(pair[1].curve) == 1):
        points = series.points if series.no_speedup else series.curve
        ends = [sorted(value_at(p, time_s) for time_s in p.time_range_s) for p in points]
        curves.append(
            Curve(
                look,
                sizes=[point.world_size for point in points],
                values=[value_at(point, point.time_s) for point in points],
                ideals=[value_at(point, point.ideal_time_s) for point in series.curve],
                ranges=[(low, high) for low, high in ends],
            )
        )
    draw = functools.partial(
        draw_curves, curves, title=title, x_label=_x_label(drawn), y_label=y_label, log=log
    )
    return Chart(name, caption, draw) if curves else None


def _bar_chart(
    name: str,
    caption: str,
    drawn: Drawn,
    value_of: Callable[[Point], float | None],
    range_of: Callable[[Point], tuple[float, float] | None] = lambda point: None,
    *,
    title: str,
    y_label: str,
    percent: bool = True,
    rest: str | None = None,
    is_estimate: Callable[[Point], bool] = lambda point: False,
) -> Chart | None:
    """Return a chart with one bar for each point, or None if no point has a value."""
    bars = [
        Bars(
            look,
            {point.world_size: value_of(point) for point in series.points},
            {point.world_size: range_of(point) for point in series.points},
            {point.world_size for point in series.points if is_estimate(point)},
        )
        for look, series in drawn
    ]
    if all(value is None for series in bars for value in series.values.values()):
        return None
    draw = functools.partial(
        draw_bars,
        bars,
        title=title,
        x_label=_x_label(drawn),
        y_label=y_label,
        percent=percent,
        rest=rest,
    )
    return Chart(name, caption, draw)


def _x_label(drawn: Drawn) -> str:
    return size_label([series for _, series in drawn])


def _with_targets(drawn: Drawn) -> Drawn:
    """Return the series, each followed by its curve to target if it also has a throughput."""
    both = []
    for look, series in drawn:
        if series.judged is series or series.basis == "run":
            both.append((look, series))
        else:
            both.append((replace(look, label=f"{look.label}, by throughput", faint=True), series))
            both.append((replace(look, label=f"{look.label}, by time to target"), series.judged))
    return [(look, series) for look, series in both if not series.no_speedup]


def _without_lone_points(drawn: Drawn) -> Drawn:
    """Leave out series of one size beside real curves: they would seem to scale perfectly.

    A single worker stays, since it can be the baseline of the others.
    """
    if all(len(series.curve) == 1 for _, series in drawn):
        return drawn
    return [
        (look, series)
        for look, series in drawn
        if series.curve[-1].world_size == 1 or series.curve[1:]
    ]


def _percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction
