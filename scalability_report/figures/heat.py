"""A heat map of ranks against time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import NDArray


def draw_heat(
    axes: Axes, values: NDArray[np.float64], ranks: Sequence[int], length_s: float, label: str
) -> None:
    """Draw a (rows, time bins) array as a heat map over `length_s` seconds, with NaN in grey.

    `ranks` holds the first rank of each row, and `label` names the colour bar.
    """
    image = axes.imshow(
        values,
        aspect="auto",
        interpolation="none",
        cmap=colormaps["YlOrRd"].with_extremes(bad="#e4e4e4"),
        vmin=0,
        vmax=float(np.nanmax(values, initial=0)) or 1,
        extent=(0, length_s, len(ranks) - 0.5, -0.5),
    )
    ticks = range(0, len(ranks), -(-len(ranks) // 8))
    axes.set_yticks(ticks, [str(ranks[row]) for row in ticks])
    axes.set_ylabel("Rank")
    axes.figure.colorbar(image, ax=axes, label=label, pad=0.02)
