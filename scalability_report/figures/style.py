"""The look that all figures share."""

from __future__ import annotations

import contextlib
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from scalability_profiling.shared.wording import printable
from scalability_report.figures.fonts import Fonts

WIDTH_IN = 7.0
PLOT_HEIGHT_IN = 2.7
GREY = "#6b6b6b"
_DPI = 160

# Okabe and Ito's colours, with Tol's indigo and wine for the yellow and black, which are hard to
# see on white and to tell from the ideal.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "h", "*")
_HATCHES = ("", "...", "xxx", "---")
_LEGEND_CHARACTERS = 100  # What fits across a figure.

_SETTINGS: dict[str, Any] = {
    "font.size": 9,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "grid.linewidth": 0.6,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "hatch.linewidth": 0.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "scalability-report",
}


@dataclass(frozen=True)
class Look:
    """How a series is drawn, in every figure."""

    label: str
    colour: str
    marker: str
    hatch: str = ""
    #: Whether it is a second view of a series, and so is drawn hollow and dotted.
    faint: bool = False


def look_for(label: str, index: int) -> Look:
    """Return the colour, marker and hatching of the series at this index."""
    lap, colour = divmod(index, len(_COLOURS))
    return Look(
        label, _COLOURS[colour], _MARKERS[index % len(_MARKERS)], _HATCHES[lap % len(_HATCHES)]
    )


@contextlib.contextmanager
def styled(fonts: Fonts) -> Iterator[None]:
    """Apply our Matplotlib settings while a figure is built or saved, then restore the user's."""
    settings = {**_SETTINGS, "font.family": list(fonts.families)}
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        # The report warns of missing glyphs once, and not for every label.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def new_figure(title: str, rows: int = 1, *, share_y: bool = True) -> tuple[Figure, list[Axes]]:
    """Return a figure of the report's width, and `rows` axes, one above the other."""
    height_in = PLOT_HEIGHT_IN if rows == 1 else 0.5 + 1.9 * rows
    figure = Figure(figsize=(WIDTH_IN, height_in), layout="constrained")
    axes = list(figure.subplots(rows, squeeze=False, sharey=share_y)[:, 0])
    axes[0].set_title(printable(title), parse_math=False)
    return figure, axes


def add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add a legend below the plot, where it covers nothing. The figure grows to make room."""
    width = _LEGEND_CHARACTERS - 20 if len(entries) < 5 else _LEGEND_CHARACTERS // 2 - 10
    labels = [textwrap.fill(printable(label), width) for _, label in entries]
    widest = max(len(line) for label in labels for line in label.splitlines() or [""])
    columns = max(1, min(len(labels), _LEGEND_CHARACTERS // (widest + 10)))
    rows = math.ceil(len(labels) / columns)
    # Matplotlib drops a label that starts with an underscore, so the texts are set afterwards.
    legend = figure.legend(
        [handle for handle, _ in entries],
        ["-"] * len(labels),
        loc="outside lower center",
        ncols=math.ceil(len(labels) / rows),
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    lines = rows + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.18 * lines)


def is_ray(strategy: str) -> bool:
    """Return whether a strategy's name marks it as one that runs on Ray."""
    return re.match(r"ray\b|ray_", strategy, re.IGNORECASE) is not None


def add_footnote(figure: Figure, text: str) -> None:
    """Add small text below the legend. The figure grows to make room."""
    lines = [textwrap.fill(printable(line), 120) for line in text.splitlines()]
    height_in = 0.06 + 0.13 * sum(1 + line.count("\n") for line in lines)
    figure.set_figheight(figure.get_figheight() + height_in)
    share = height_in / figure.get_figheight()
    figure.set_layout_engine("constrained", rect=(0, share, 1, 1 - share))
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, share, 1, 1 - share))
    figure.text(0.5, 0.01, "\n".join(lines), ha="center", va="bottom", size=7.5, parse_math=False)


def save(figure: Figure, paths: Sequence[Path]) -> None:
    """Save the figure to each path, in the format of its suffix. Call it inside `styled`."""
    # The layout is slow, and the same in every format. Left to `savefig`, it costs a drawing more.
    if engine := figure.get_layout_engine():
        figure.set_dpi(_DPI)
        FigureCanvasAgg(figure)
        engine.execute(figure)
        figure.set_layout_engine(None)
    for path in paths:
        undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(path.suffix)
        figure.savefig(path, dpi=_DPI, metadata=undated)
