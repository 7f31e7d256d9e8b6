"""The four parts of itwinai's report, each some figures and a table of text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.shared.forking import forked_map
from scalability_profiling.shared.wording import NOT_MEASURED, printable
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.steady import mean_of_known
from scalability_report.figures import charts
from scalability_report.figures.fonts import choose_fonts
from scalability_report.figures.style import add_footnote, is_ray, save, styled
from scalability_report.render.staging import staging, swap_in

Value = Callable[[Series, Point], float | None]

#: Two decimals would say too little about a smaller value, so it gets two significant digits.
_SMALL_VALUE = 0.05


@dataclass(frozen=True)
class ReportPart:
    """One part of itwinai's report: the names of its figures and the columns of its table."""

    title: str
    figures: tuple[str, ...]
    size_column: str
    #: Each column's value and unit.
    columns: Mapping[str, tuple[Value, str]]


def _percent(name: str) -> Value:
    return lambda _, point: None if getattr(point, name) is None else 100 * getattr(point, name)


def _per_epoch(name: str) -> Value:
    return lambda series, point: getattr(point, name) if series.basis == "epoch" else None


EPOCH_TIME = ReportPart(
    "Epoch time",
    (charts.TIME, charts.SPEEDUP),
    "global_world_size",
    {
        "avg_epoch_time": (_per_epoch("time_s"), "s"),
        "avg_step_time": (
            lambda s, point: point.time_s * 1000 if s.basis == "step" else None,
            "ms",
        ),
    },
)
GPU_DATA = ReportPart(
    "GPU data",
    (charts.ENERGY, charts.UTILIZATION),
    "global_world_size",
    {
        "total_energy_wh": (lambda _, p: mean_of_known(r.total_energy_wh for r in p.runs), "Wh"),
        "utilization": (lambda _, point: point.utilization_pct, "%"),
        "energy_wh_per_epoch": (_per_epoch("energy_wh"), "Wh"),
    },
)
COMMUNICATION = ReportPart(
    "Computation vs communication",
    (charts.COMMUNICATION,),
    "num_gpus",
    {"computation_fraction": (_percent("computation_fraction"), "%")},
)
COMPUTATION = ReportPart(
    "Computation vs other",
    (charts.OTHER,),
    "num_gpus",
    {"computation_fraction": (_percent("computation_vs_other"), "%")},
)


def write_figures(
    results: Results,
    parts: Sequence[ReportPart],
    folder: Path,
    suffix: str,
    ray_footnote: str | None,
    processes: int = 1,
) -> list[Path]:
    """Draw the parts' figures into `folder`, replacing earlier ones, and return their paths."""
    wanted = tuple(name for part in parts for name in part.figures)
    chosen = [chart for chart in charts.plan_charts(results) if chart.name.startswith(wanted)]
    has_ray = any(is_ray(series.strategy) for series in results.series)
    fonts = choose_fonts([ray_footnote or "", *(series.label for series in results.series)])
    names = [chart.name + suffix for chart in chosen]

    def write(chart: charts.Chart) -> None:
        figure, _ = chart.draw()
        if ray_footnote and has_ray and chart.name.startswith(charts.ENERGY):
            add_footnote(figure, ray_footnote)
        save(figure, [stage / (chart.name + suffix)])

    with staging(folder) as stage, styled(fonts):
        list(forked_map(write, chosen, processes))
        # An earlier figure of something that is not measured now would pass for a new one.
        swap_in(stage, folder, names, [name + suffix for name in wanted])
    return [folder / name for name in names]


def format_part(results: Results, part: ReportPart) -> str | None:
    """Return a part's table as text, or None if nothing in it was measured."""
    points = [(series, point) for series in results.series for point in series.points]
    columns = {
        "strategy": [printable(series.label) for series, _ in points],
        part.size_column: [str(point.world_size) for _, point in points],
    }
    for name, (value_of, unit) in part.columns.items():
        values = [value_of(series, point) for series, point in points]
        if any(value is not None for value in values):
            columns[name] = [_cell(value, unit) for value in values]
    if len(columns) == 2:
        return None
    texts = [[name, *cells] for name, cells in columns.items()]
    padded = [[text.rjust(max(map(len, column))) for text in column] for column in texts]
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def _cell(value: float | None, unit: str) -> str:
    if value is None:
        return NOT_MEASURED
    return f"{value:.2g} {unit}" if 0 < value < _SMALL_VALUE else f"{value:.2f} {unit}"
