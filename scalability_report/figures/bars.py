"""Bars grouped by the number of workers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from scalability_profiling.shared.wording import number
from scalability_report.figures.curves import plain_number
from scalability_report.figures.style import GREY, Look, add_legend, new_figure

#: More bars than this wrap into another row or, where they cannot, lose their value labels.
_BARS_PER_ROW = 40
_REST: dict[str, Any] = {
    "facecolor": "#f2f2f2",
    "edgecolor": "#8c8c8c",
    "hatch": "/////",
    "linewidth": 0.4,
}


@dataclass(frozen=True)
class Bars:
    """One series' bars, by size. A size that was run but has no value maps to None."""

    look: Look
    values: Mapping[int, float | None]
    ranges: Mapping[int, tuple[float, float] | None] = field(default_factory=dict)
    #: The sizes whose value was not measured, and is an estimate.
    estimates: Collection[int] = ()


def draw_bars(
    series: Sequence[Bars],
    *,
    title: str,
    x_label: str,
    y_label: str,
    percent: bool = False,
    rest: str | None = None,
    wrap: bool = True,
) -> tuple[Figure, Axes]:
    """Draw a group of bars for each size, and return the figure and its first row's axes.

    With `rest`, each bar is stacked up to 100 with a part of that name. With `wrap`, many bars are
    laid out in several rows.
    """
    sizes = sorted({size for bars in series for size in bars.values})
    slots = max(sum(size in bars.values for bars in series) for size in sizes)
    rows = math.ceil(len(sizes) / max(_BARS_PER_ROW // slots, 1)) if wrap else 1
    per_row = math.ceil(len(sizes) / rows)
    figure, all_axes = new_figure(title, math.ceil(len(sizes) / per_row))
    for row, axes in enumerate(all_axes):
        shown = sizes[row * per_row : (row + 1) * per_row]
        _draw_row(axes, series, shown, slots, per_row, stacked=rest is not None, percent=percent)
    axes = all_axes[0]
    if percent:
        axes.set(ylim=(0, 102), yticks=range(0, 101, 20))
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
        axes.yaxis.set_major_formatter(FuncFormatter(plain_number))
    all_axes[-1].set_xlabel(x_label)
    if len(all_axes) == 1:
        axes.set_ylabel(y_label, parse_math=False)
    else:
        figure.supylabel(y_label, fontsize="medium", parse_math=False)
    entries: list[tuple[Artist, str]] = [(Patch(**_fill(b.look)), b.look.label) for b in series]
    add_legend(figure, entries + ([(Patch(**_REST), rest)] if rest else []))
    return figure, axes


def _draw_row(
    axes: Axes,
    series: Sequence[Bars],
    sizes: list[int],
    slots: int,
    per_row: int,
    *,
    stacked: bool,
    percent: bool,
) -> None:
    width = 0.84 / slots
    groups = max(per_row, 3 if slots < 4 else 1)  # A lone bar should not fill the figure.
    crowded = slots * groups > (20 if percent else 11)
    for bars in series:
        for group, size in enumerate(sizes):
            if size not in bars.values:
                continue
            beside = [other for other in series if size in other.values]
            slot = next(index for index, other in enumerate(beside) if other is bars)
            x, value = group + (slot - (len(beside) - 1) / 2) * width, bars.values[size]
            if value is None:
                _label(axes, x, 0, "not measured", upright=True, colour=GREY)
                continue
            estimated = size in bars.estimates
            axes.bar(x, value, width * 0.92, alpha=0.55 if estimated else 1, **_fill(bars.look))
            low, top = bars.ranges.get(size) or (value, value)
            if low < top:
                axes.vlines(x, low, top, color="black", lw=0.8)
            if stacked:
                axes.bar(x, 100 - value, width * 0.92, bottom=value, **_REST)
            if slots * groups > _BARS_PER_ROW:
                continue
            text = f"{value:.0f}" if percent else ("~" if estimated else "") + number(value)
            if percent and value >= 25:
                _label(axes, x, 1, text, upright=crowded, boxed=True)
            else:
                _label(axes, x, top, text, upright=crowded, boxed=stacked)
    spare = (groups - per_row) / 2
    axes.set_xlim(-0.5 - spare, per_row - 0.5 + spare)
    axes.set_xticks(range(len(sizes)), map(str, sizes))
    axes.grid(visible=True, axis="y")


def _fill(look: Look) -> dict[str, Any]:
    return {"facecolor": look.colour, "hatch": look.hatch, "edgecolor": "white", "linewidth": 0}


def _label(
    axes: Axes,
    x: float,
    y: float,
    text: str,
    *,
    upright: bool,
    boxed: bool = False,
    colour: str = "black",
) -> None:
    axes.annotate(
        text,
        (x, y),
        xytext=(0, 3),
        textcoords="offset points",
        ha="center",
        va="bottom",
        rotation=90 if upright else 0,
        fontsize=6.5 if upright else 7.5,
        color=colour,
        bbox={"facecolor": "white", "linewidth": 0, "pad": 0.8} if boxed else None,
    ).set_in_layout(False)
