"""Horizontal stacked bars, one for each point of a study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scalability_profiling.shared.wording import printable
from scalability_report.analysis.series import group_by
from scalability_report.figures.style import add_legend, new_figure

#: Beyond this many bars, each series keeps its largest sizes.
MAX_STACKS = 32


@dataclass(frozen=True)
class Stack:
    """One bar: a point's values, in the order of the colours that they are drawn in."""

    series: str
    world_size: int
    values: Sequence[float]


def thinned(stacks: Sequence[Stack]) -> dict[str, list[Stack]]:
    """Return at most `MAX_STACKS` stacks, by series, keeping each series' largest sizes."""
    series = group_by(stacks, lambda stack: stack.series)
    each = len(stacks) if len(stacks) <= MAX_STACKS else max(MAX_STACKS // len(series), 1)
    return {name: some[-each:] for name, some in list(series.items())[:MAX_STACKS]}


def draw_stacks(
    stacks: Sequence[Stack], colours: Mapping[str, str], *, title: str, x_label: str, y_label: str
) -> tuple[Figure, Axes]:
    """Draw the stacks under their series' names. `colours` maps each part's name to a colour."""
    series = thinned(stacks)
    cut = sum(map(len, series.values())) < len(stacks)
    figure, (axes,) = new_figure(f"{title}, at the largest sizes" if cut else title)
    row, ticks = 0.0, {}
    for name, some in series.items():
        axes.annotate(
            printable(name[:90]),
            (0.005, row + 0.1),
            xycoords=axes.get_yaxis_transform(),
            va="center",
            parse_math=False,
        )
        for stack in some:
            row += 1
            ticks[row], left = f"{stack.world_size:,}", 0.0
            for value, colour in zip(stack.values, colours.values(), strict=True):
                axes.barh(row, value, 0.72, left=left, color=colour, linewidth=0)
                left += value
        row += 1.1
    figure.set_figheight(1.1 + 0.2 * max(row, 4))
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(ylim=(row - 0.4, -0.5), ylabel=y_label, xlabel=x_label)
    axes.set_xlim(0, 1.04 * max(sum(stack.values) for stack in stacks) or 1)
    axes.grid(visible=True, axis="x")
    add_legend(figure, [(Patch(color=colour), name) for name, colour in colours.items()])
    return figure, axes
