"""The tables of a plan: the sizes to choose from, the allocation and the forecasts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from scalability_profiling.shared.wording import NOT_MEASURED, listing, number, percent
from scalability_report.analysis.advice import Advice, billed_hours, work_ratio
from scalability_report.analysis.allocation import Allocation, is_uneven
from scalability_report.analysis.forecast import Forecast
from scalability_report.analysis.plan import Plan, SeriesPlan
from scalability_report.analysis.request import Request
from scalability_report.analysis.scaling import Point
from scalability_report.model import RATES, UNITS, Basis, speed, speed_unit_of
from scalability_report.render.document import Column, RowGroup, TextTable
from scalability_report.report.answer import limit, planned_work
from scalability_report.report.tables import size_column

T = TypeVar("T")
Columns = dict[Column, Callable[[T], str]]

_FORECAST = "≈"


def choices_table(plan: Plan, basis: Basis) -> TextTable | None:
    """Return the table of sizes that are best at something, with totals if work is planned."""
    request = plan.request
    parts = [part for part in plan.parts if part.advice and part.advice.series.basis == basis]
    planned = all(part.allocations for part in parts) and basis != "run"
    uneven = [is_uneven(p.series.judged, request if planned else Request()) for p in parts]
    on_gpus = any(p.gpu_hours is not None for part in parts for p in part.series.points)
    totals, each = _total_columns(request, parts), _point_columns(basis, on_gpus, parts)
    groups, estimated = [], False
    for part, per_sample in zip(parts, uneven, strict=True):
        assert part.advice
        allocations = {row.world_size: row for row in part.allocations}
        rows = []
        for point in part.advice.series.points:
            if merits := _merits(part.advice, point, request, per_sample):
                if planned:
                    cells = [cell(allocations[point.world_size]) for cell in totals.values()]
                    estimated |= _shows_estimate(allocations[point.world_size])
                else:
                    cells = [cell(point) for cell in each.values()]
                    estimated |= point.energy_estimated
                work = (
                    f"{work_ratio(part.advice.series, point):,.4g}" if per_sample else NOT_MEASURED
                )
                rows.append(
                    (merits, f"{point.world_size:,}", percent(point.efficiency), work, *cells)
                )
        groups.append(RowGroup(part.series.label, "", tuple(rows)))
    columns = (
        Column("Choice", numeric=False),
        size_column([part.series for part in parts]),
        Column("Efficiency", "%"),
        Column("Work", "× baseline"),
    )
    caption = f"Measured sizes, per {UNITS[basis][1]}."
    if planned:
        caption = f"Measured sizes, for {planned_work(request)}.{_terms(request, parts)}"
    if any(uneven):
        caption += " The rows do different amounts of work, so the choices are made per sample."
    return _table(caption, (*columns, *(totals if planned else each)), groups, estimated)


def allocation_table(plan: Plan) -> TextTable | None:
    """Return the table of what the planned work takes at each size, or None without any."""
    parts = [part for part in plan.parts if part.allocations]
    columns: Columns[Allocation] = {
        size_column([part.series for part in parts]): lambda row: f"{row.world_size:,}",
        Column("Basis", numeric=False): lambda row: "forecast" if row.forecast else "measured",
        Column("Efficiency", "%"): lambda row: (
            (_FORECAST if row.forecast else "") + percent(row.efficiency)
        ),
        **_total_columns(plan.request, parts),
        Column("Interval", "%"): lambda row: (
            f"{row.low_factor - 1:+.0%} to {row.high_factor - 1:+.0%}".replace("%", "")
            if row.low_factor and row.high_factor
            else NOT_MEASURED
        ),
    }
    groups = [_group(part, part.allocations, columns) for part in parts]
    caption = f"The allocation for {planned_work(plan.request)}.{_terms(plan.request, parts)}"
    if any(row.forecast for part in parts for row in part.allocations):
        caption += f" {_FORECAST} marks a forecast; its interval applies to hours and price."
    if any(row.node_hours is None and row.gpus for part in parts for row in part.allocations):
        caption += " Where nodes are not known, --gpus-per-node gives node-hours."
    return _table(
        caption,
        tuple(columns),
        groups,
        estimated=any(_shows_estimate(row) for part in parts for row in part.allocations),
    )


def forecast_table(plan: Plan, basis: Basis) -> TextTable | None:
    """Return the table of forecasts for the series that are timed by `basis`, if any."""

    def value(time_s: float) -> float:
        return speed(basis, time_s)

    def interval(forecast: Forecast) -> str:
        return " to ".join(map(number, sorted(map(value, (forecast.low_s, forecast.high_s)))))

    unit = speed_unit_of(basis)
    what = "throughput" if basis in RATES else f"{basis} time"
    parts = [part for part in plan.parts if part.series.basis == basis and part.forecasts]
    columns: Columns[Forecast] = {
        size_column([part.series for part in parts]): lambda f: f"{f.world_size:,}",
        Column(f"Forecast {what}", unit): lambda f: _FORECAST + number(value(f.time_s)),
        Column("Interval", unit): interval,
        Column("Efficiency", "%"): lambda f: _FORECAST + percent(f.efficiency, 0),
        Column("Back-test error", "%"): lambda f: (
            "interpolated" if f.interpolated else percent(f.backtest_error)
        ),
    }
    groups = [_group(part, part.forecasts, columns, _backtested(part)) for part in parts]
    caption = (
        "Forecasts, not measurements. An interval aims to hold the truth 9 times in 10. The "
        "back-test predicts measured sizes from smaller ones only, and gives its mean error."
    )
    return _table(caption, tuple(columns), groups)


def _backtested(part: SeriesPlan) -> str:
    last = part.forecasts[-1]
    if last.interpolated:
        return ""
    sizes = listing(f"{size:,}" for size in last.backtested_sizes)
    return f"back-tested at {sizes}" if sizes else "too few sizes for a back-test"


def _merits(advice: Advice, point: Point, request: Request, per_sample: bool) -> str:
    """Return what the point is best at, such as `advised, fastest`, or an empty string."""
    each = " per sample" if per_sample else ""
    same = advice.largest_efficient is advice.recommended
    merits = {
        "advised": advice.recommended,
        f"largest at {limit(request)}": None if same else advice.largest_efficient,
        f"fastest{each}": advice.fastest,
        f"cheapest{each}": advice.cheapest,
        f"least energy{each}": advice.least_energy,
    }
    return ", ".join(name for name, chosen in merits.items() if chosen is point)


def _point_columns(basis: Basis, on_gpus: bool, parts: Sequence[SeriesPlan]) -> Columns[Point]:
    amount, noun = UNITS[basis][0], parts[0].series.size_noun if parts else "worker"
    return {
        Column("Time", "s"): lambda p: number(p.time_s * amount),
        Column("Cost", "GPU-h" if on_gpus else f"{noun}-h"): lambda p: (
            NOT_MEASURED if on_gpus and p.gpu_hours is None else number(billed_hours(p) * amount)
        ),
        Column("Energy", "Wh"): lambda p: (
            ("~" if p.energy_estimated else "") + number(p.energy_wh and p.energy_wh * amount)
        ),
    }


def _total_columns(request: Request, parts: Sequence[SeriesPlan]) -> Columns[Allocation]:
    def figure(name: str, estimated: bool = False) -> Callable[[Allocation], str]:
        def cell(row: Allocation) -> str:
            value = getattr(row, name)
            mark = _FORECAST if row.forecast else "~" if estimated and row.energy_estimated else ""
            return NOT_MEASURED if value is None else mark + number(value)

        return cell

    rows = [row for part in parts for row in part.allocations]
    columns: Columns[Allocation] = {
        Column("Time", "h per run"): figure("hours_per_run"),
        Column("Sections", "h more per run"): figure("section_hours_per_run"),
        Column("GPU-hours"): figure("gpu_hours"),
        Column("Worker-hours"): figure("worker_hours"),
        Column("Node-hours"): figure("node_hours"),
        Column("Price", request.currency): figure("price"),
        Column("Energy", "kWh"): figure("energy_kwh", estimated=True),
        Column("CO₂", "kg"): figure("co2_kg", estimated=True),
    }
    if all(row.gpu_hours or row.node_hours == row.worker_hours for row in rows):
        del columns[Column("Worker-hours")]
    return columns


def _shows_estimate(row: Allocation) -> bool:
    """Whether the row's energy is marked as an estimate. A forecast has its own mark instead."""
    return row.energy_estimated and row.energy_kwh is not None and not row.forecast


def _terms(request: Request, parts: Sequence[SeriesPlan]) -> str:
    """Return the sentences of a caption that state what the totals assume."""
    rows = [row for part in parts for row in part.allocations]
    text = " Steady training only, with no margin."
    price = request.price_per_gpu_hour
    if price is not None and any(row.price is not None for row in rows):
        text += f" A GPU-hour costs {f'{price:,g} {request.currency}'.strip()}."
    if request.grid_intensity is not None and any(row.co2_kg is not None for row in rows):
        text += (
            f" CO₂ is at {request.grid_intensity:,g} g/kWh, for the GPUs alone: CPUs, network and "
            "cooling are left out."
        )
    return text


def _group(part: SeriesPlan, items: Sequence[T], columns: Columns[T], remark: str = "") -> RowGroup:
    return RowGroup(
        part.series.label,
        remark,
        tuple(tuple(cell(item) for cell in columns.values()) for item in items),
    )


def _table(
    caption: str, columns: Sequence[Column], groups: Sequence[RowGroup], estimated: bool = False
) -> TextTable | None:
    """Return a table without the columns in which nothing is known, or None without rows."""
    if estimated:
        caption += " ~ marks an estimate of energy."
    has_rows = any(group.rows for group in groups)
    return TextTable(caption, tuple(columns), tuple(groups)).narrowed() if has_rows else None
