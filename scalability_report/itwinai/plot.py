"""itwinai's figures, from the frames that `scalability_report.itwinai.utils` gives.

Each function gives (Figure, Axes), and leaves its input and matplotlib's settings as they were.
"""

from __future__ import annotations

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalability_profiling.errors import InputError
from scalability_report.analysis.results import AnalysisOptions, analyse
from scalability_report.analysis.series import series_order
from scalability_report.figures.bars import Bars, draw_bars
from scalability_report.figures.charts import SPEEDUP, TIME, plan_charts
from scalability_report.figures.fonts import choose_fonts
from scalability_report.figures.style import add_footnote, is_ray, look_for, styled
from scalability_report.itwinai.utils import check_contains_columns
from scalability_report.model import Measurement, Run, assemble

__all__ = [
    "absolute_avg_epoch_time_plot",
    "calculate_plot_dimensions",
    "computation_fraction_bar_plot",
    "computation_vs_other_bar_plot",
    "gpu_bar_plot",
    "relative_epoch_time_speedup_plot",
]


def calculate_plot_dimensions(num_datapoints: int) -> tuple[int, int]:
    """Return (height, width) in inches, for a figure with this many sizes."""
    return 6, max(8, 2 * num_datapoints)


def absolute_avg_epoch_time_plot(avg_epoch_time_df: pd.DataFrame) -> tuple[Figure, Axes]:
    """Draw epoch time against workers, on logarithmic axes."""
    return _curves(avg_epoch_time_df, TIME)


def relative_epoch_time_speedup_plot(avg_epoch_time_df: pd.DataFrame) -> tuple[Figure, Axes]:
    """Draw the speedup over each strategy's baseline, and its ideal, on logarithmic axes."""
    return _curves(avg_epoch_time_df, SPEEDUP)


def gpu_bar_plot(
    data_df: pd.DataFrame,
    plot_title: str,
    y_label: str,
    main_column: str,
    ray_footnote: str | None = None,
) -> tuple[Figure, Axes]:
    """Draw bars of `main_column` by size and strategy, with the footnote if any uses Ray."""
    rows = _rows(data_df, "global_world_size", main_column)
    with styled(choose_fonts([plot_title, y_label, ray_footnote or "", *(s for s, _, _ in rows)])):
        figure, axes = draw_bars(
            _bars(rows, 1), title=plot_title, x_label="Workers", y_label=y_label, wrap=False
        )
        if ray_footnote and any(is_ray(strategy) for strategy, _, _ in rows):
            add_footnote(figure, ray_footnote)
    return figure, axes


def computation_fraction_bar_plot(communication_data_df: pd.DataFrame) -> tuple[Figure, Axes]:
    """Draw bars of the share of computation, with communication stacked on it."""
    return _stacks(communication_data_df, "communication")


def computation_vs_other_bar_plot(computation_data_df: pd.DataFrame) -> tuple[Figure, Axes]:
    """Draw bars of the share of computation, with all other time stacked on it."""
    return _stacks(computation_data_df, "other")


def _rows(frame: pd.DataFrame, size: str, value: str) -> list[tuple[str, int, float]]:
    check_contains_columns(frame, ["strategy", size, value])
    if not len(frame) or (value == "avg_epoch_time" and frame[value].isna().all()):
        raise InputError("The frame has no values, so there is nothing to draw.")
    columns = (frame["strategy"], pd.to_numeric(frame[size]), pd.to_numeric(frame[value]))
    return [(str(s), int(n), float(v)) for s, n, v in zip(*columns, strict=True)]


def _curves(frame: pd.DataFrame, name: str) -> tuple[Figure, Axes]:
    rows = _rows(frame, "global_world_size", "avg_epoch_time")
    runs = [
        Run(f"{strategy} at {size}", "", strategy, size, settled=Measurement(time_s))
        for strategy, size, time_s in rows
        if not math.isnan(time_s)
    ]
    records = assemble("the frame", "a frame", runs)
    for fault in records.excluded:
        raise InputError(f"The row of {fault.run} cannot be drawn: {fault.reason}.")
    (chart,) = (
        chart for chart in plan_charts(analyse(records, AnalysisOptions())) if chart.name == name
    )
    with styled(choose_fonts(strategy for strategy, _, _ in rows)):
        return chart.draw()


def _stacks(frame: pd.DataFrame, rest: str) -> tuple[Figure, Axes]:
    rows = _rows(frame, "num_gpus", "computation_fraction")
    with styled(choose_fonts(strategy for strategy, _, _ in rows)):
        return draw_bars(
            _bars(rows, 100),
            title=f"Computation vs {rest}",
            x_label="Workers",
            y_label="Computation (%)",
            percent=True,
            rest=rest,
            wrap=False,
        )


def _bars(rows: list[tuple[str, int, float]], scale: float) -> list[Bars]:
    values: dict[str, dict[int, float | None]] = {}
    for strategy, size, value in sorted(rows, key=lambda row: series_order(row[0])):
        if size in values.setdefault(strategy, {}):
            raise InputError(f"The frame has several rows for {strategy} at {size}. Average them.")
        values[strategy][size] = None if math.isnan(value) else value * scale
    return [Bars(look_for(name, i), some) for i, (name, some) in enumerate(values.items())]
