"""Curves over the number of workers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from scalability_report.figures.style import GREY, Look, add_legend, new_figure

_AXIS_CHARACTERS = 72  # Digits that fit along the axis.


@dataclass(frozen=True)
class Curve:
    """One series' measured and ideal values at each of its sizes."""

    look: Look
    sizes: Sequence[int]
    values: Sequence[float]
    #: One for each size, or only one if the curve has no ideal to draw.
    ideals: Sequence[float]
    #: The lowest and highest run at each size.
    ranges: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Marks:
    """Places on a plot that are pointed out with an open marker, under one entry of the legend."""

    label: str
    marker: str
    size_pt: float
    #: Each is a size and a value.
    places: Sequence[tuple[int, float]]


def draw_curves(
    curves: Sequence[Curve],
    *,
    title: str,
    x_label: str,
    y_label: str,
    log: bool,
    linear: bool = False,
    marks: Sequence[Marks] = (),
    height_in: float | None = None,
    long_ideals: bool = False,
) -> tuple[Figure, Axes]:
    """Draw each curve with its spread and its ideal.

    `log` makes the y axis logarithmic. `linear` makes both axes linear from 0. With neither, the
    sizes are logarithmic and the values are percentages. `long_ideals` draws each ideal across all
    larger sizes, and over the curves, so that a curve that is nearly ideal does not hide it.
    """
    figure, (axes,) = new_figure(title)
    if height_in:
        figure.set_figheight(height_in)
    entries: list[tuple[Artist, str]] = []
    for curve in curves:
        look = curve.look
        (line,) = axes.plot(
            curve.sizes, curve.values, color=look.colour, marker=look.marker, ms=5, lw=1.4, zorder=3
        )
        line.set_label(look.label)
        if look.faint:
            line.set(linestyle=":", markerfacecolor="white")
        entries.append((line, look.label))
        spread = [(x, *r) for x, r in zip(curve.sizes, curve.ranges, strict=True) if r[0] < r[1]]
        if spread:
            xs, lows, highs = zip(*spread, strict=True)
            axes.vlines(xs, lows, highs, color=look.colour, lw=1)
            axes.scatter(xs * 2, lows + highs, color=look.colour, marker="_", s=40, lw=1)
    until = max(curve.sizes[-1] for curve in curves) if long_ideals else None
    if _draw_ideals(axes, [curve for curve in curves if len(curve.ideals) > 1], until):
        entries.append((Line2D([], [], color=GREY, ls="--", lw=1), "ideal"))
    sizes = {size for curve in curves for size in curve.sizes}
    for one in (one for one in marks if one.places):
        xs, ys = zip(*one.places, strict=True)
        (line,) = axes.plot(xs, ys, ls="", marker=one.marker, ms=one.size_pt, mfc="none", mec="k")
        entries.append((line, one.label))
        sizes.update(xs)
    size_axis(axes, sorted(sizes), linear=linear)
    if linear:
        axes.set_ylim(bottom=0)
    elif log:
        log_axis(axes)
    else:
        axes.set_ylim(0, max(105, axes.get_ylim()[1]))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(visible=True)
    add_legend(figure, entries)
    return figure, axes


def plain_number(value: float, _position: object = None) -> str:
    """Format a tick's value without an exponent or trailing zeros."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.10f}".rstrip("0").rstrip(".")


def _draw_ideals(axes: Axes, curves: list[Curve], until: int | None) -> bool:
    """Draw each curve's ideal as a dashed line, and return whether there was any.

    A line has its series' colour, but is grey if series share it or it is the only one. With
    `until`, all are grey and reach that size.
    """
    shared: dict[tuple[float, float], list[Curve]] = {}
    for curve in curves:
        slope = math.log(curve.ideals[-1] / curve.ideals[0], curve.sizes[-1] / curve.sizes[0])
        at_one = math.log(curve.ideals[0]) - slope * math.log(curve.sizes[0])
        shared.setdefault((round(slope, 6), round(at_one, 6)), []).append(curve)
    for (slope, at_one), alike in shared.items():
        line = {x: y for curve in alike for x, y in zip(curve.sizes, curve.ideals, strict=True)}
        colour = GREY if len(alike) > 1 or len(shared) == 1 else alike[0].look.colour
        if until:
            line[until], colour = math.exp(at_one) * until**slope, GREY
        xs, zorder = sorted(line), 4 if until else 2
        axes.plot(
            xs, [line[x] for x in xs], color=colour, ls="--", lw=0.9, alpha=0.7, zorder=zorder
        )
    return bool(shared)


def size_axis(axes: Axes, sizes: list[int], *, linear: bool = False) -> None:
    """Make the x axis logarithmic or linear, with a tick at each of the sorted `sizes`.

    Labels that would touch move to a second line.
    """
    if linear:
        low, high = axes.set_xlim(0, sizes[-1] * 1.04)
    else:
        axes.set_xscale("log", base=2)
        margin = max(math.log2(sizes[-1] / sizes[0]) * 0.05, 0.08 if len(sizes) > 1 else 1)
        low, high = math.log2(sizes[0]) - margin, math.log2(sizes[-1]) + margin
        axes.set_xlim(2**low, 2**high)
    labels, free_from = [], [-math.inf, -math.inf]
    for size in sizes:
        text = str(size)
        centre = ((size if linear else math.log2(size)) - low) / (high - low) * _AXIS_CHARACTERS
        line = next((i for i in (0, 1) if centre - len(text) / 2 >= free_from[i]), None)
        labels.append("" if line is None else "\n" * line + text)
        if line is not None:
            free_from[line] = centre + len(text) / 2 + 0.4
    axes.set_xticks(sizes, labels)
    axes.xaxis.set_minor_locator(NullLocator())


def log_axis(axes: Axes) -> None:
    """Make the y axis logarithmic, with plain numbers at ticks that suit its range."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high / low < 1.5:  # Or a flat curve would show its noise as a trend.
        middle = math.sqrt(low * high)
        low, high = axes.set_ylim(middle / 1.25, middle * 1.25)
    if high / low < 8:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    else:
        subs = (1, 2, 5) if high / low < 3000 else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=15))
    axes.yaxis.set_major_formatter(FuncFormatter(plain_number))
    axes.yaxis.set_minor_locator(NullLocator())
