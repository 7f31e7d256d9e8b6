"""The proposal's tables: efficiency, the time of one run, and the request."""

from __future__ import annotations

from collections.abc import Sequence

from scalability_profiling.shared.wording import NOT_MEASURED, number, percent
from scalability_report.analysis.forecast import Forecast
from scalability_report.analysis.layouts import BEST
from scalability_report.analysis.restarts import restart_remarks
from scalability_report.analysis.scaling import Point, Series, samples_to_target, size_label
from scalability_report.model import RATES, speed, speed_unit_of
from scalability_report.proposal.budget import Budget, Row
from scalability_report.proposal.hours import Overhead
from scalability_report.proposal.words import (
    ASSUMED,
    DIGITS,
    FORECAST,
    as_given,
    forecast_mark,
    given_percent,
    precise,
    unit_words,
)
from scalability_report.render.document import Column, RowGroup, TextTable, with_spread

#: With more sizes than this in all, the efficiency table keeps only those that decide.
_MAX_SIZES = 18
#: The columns of figures that leave room for a column of names.
_MAX_BESIDE_NAME = 6

_LESS = ", less "
_Cells = dict[Column, str]
_NAME = Column("Kind of run", numeric=False)
_SERIES = Column("Series", numeric=False)
_HOURS = Column("Hours", "a run")
_RUNS, _BATCH = Column("Runs"), Column("Global batch", "samples")
_REACHED = Column("Reached", "the target")
_LAYOUT, _SPEEDUP = Column("Layout", numeric=False), Column("Speedup")
_EFFICIENCY = Column("Efficiency", "by throughput, %")
_TO_TARGET, _SAMPLES = Column("Time to target", "s"), Column("Samples", "to target")
_BY_TARGET = Column("Efficiency", "by time to target, %")


def efficiency_table(budget: Budget) -> TextTable:
    """Return each series' times and efficiencies by size."""
    is_cut = sum(len(series.curve) for series in budget.series) > _MAX_SIZES
    is_cut = is_cut and len(budget.series) > 1
    groups = [_sizes(series, budget.rows_of(series), is_cut) for series in budget.series]
    everything = [cells for group in groups for cells in group]
    columns = _efficiency_columns(budget, {column for cells in everything for column in cells})
    caption = "The measurements at each size, as the mean of its runs."
    if any(_EFFICIENCY in cells or _BY_TARGET in cells for cells in everything):
        caption += (
            " Efficiency is the speedup over the smallest size that has a figure, divided by the "
            "growth in size."
        )
    if any("±" in cell for cells in everything for cell in cells.values()):
        caption += " ± is the standard deviation between runs."
    if is_cut:
        caption += " Only the smallest, the planned, the advised and the next size are listed."
    if forecast_mark(budget.rows):
        caption += f" {FORECAST} marks a forecast."
    for series in budget.series:
        whose = f" For {budget.name_of(series)}:" if len(budget.series) > 1 else ""
        caption += "".join(f"{whose} {one}" for one in restart_remarks(series))
    named = list(zip(budget.series, groups, strict=True))
    if len(named) > 1 and (_LAYOUT in columns or len(columns) > _MAX_BESIDE_NAME):
        parts = [
            RowGroup(budget.name_of(series), "", _aligned(columns, group))
            for series, group in named
        ]
    else:
        if len(named) > 1:  # A column for the names takes less of the page than a line for each.
            columns.insert(0, _SERIES)
            for series, group in named:
                for cells in group:
                    cells[_SERIES] = budget.name_of(series) if cells is group[0] else ""
        parts = [RowGroup("", "", _aligned(columns, everything))]
    return TextTable(caption, tuple(columns), tuple(parts)).narrowed()


def _efficiency_columns(budget: Budget, known: set[Column]) -> list[Column]:
    """Return the `known` columns in order, without those for which a page is too narrow."""
    if _BY_TARGET in known:  # The figure shows the speedup.
        known = known - {_SPEEDUP} - ({_BATCH, _SAMPLES} if _LAYOUT in known else set())
    columns = [
        *map(_size_column, budget.series),
        *(_LAYOUT, _RUNS, _REACHED, _BATCH),
        *map(_speed_column, budget.series),
        *(_SPEEDUP, _EFFICIENCY, _TO_TARGET, _SAMPLES, _BY_TARGET),
    ]
    return [column for column in dict.fromkeys(columns) if column in known]


def _aligned(
    columns: Sequence[Column], rows: Sequence[_Cells], missing: str = NOT_MEASURED
) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(cells.get(column, missing) for column in columns) for cells in rows)


def _size_column(series: Series) -> Column:
    return Column(size_label([series]))


def _speed_column(series: Series) -> Column:
    if series.basis in RATES:
        return Column("Throughput", speed_unit_of(series.basis))
    return Column(f"{series.basis.capitalize()} time", "s")


def _sizes(series: Series, rows: Sequence[Row], is_cut: bool) -> list[_Cells]:
    """Return the cells of each measured or planned size of a series, smallest first."""
    points = {point.world_size: point for point in (*series.curve, *series.points)}
    if is_cut:
        advice = rows[0].sizing.part.advice
        kept = {min(points), *(row.sizing.world_size for row in rows)}
        if advice and (best := advice.recommended):
            kept |= {best.world_size, *[size for size in points if size > best.world_size][:1]}
        points = {size: point for size, point in points.items() if size in kept}
    cells = {size: _measured(series, point) for size, point in points.items()}
    for row in rows:
        if forecast := row.sizing.forecast:
            own = cells.setdefault(forecast.world_size, {})
            own |= _timed(row.sizing.timed, forecast)
    return [{**own, _size_column(series): f"{size:,}"} for size, own in sorted(cells.items())]


def _measured(series: Series, point: Point) -> _Cells:
    untimed = sum(run.world_size == point.world_size for run in series.untimed)
    cells = {_RUNS: f"{point.repeats + untimed:,}", **_timed(series, point)}
    if missed := series.missed(point.world_size):
        reached = series.reached(point.world_size)
        cells[_REACHED] = f"{reached:,} of {reached + len(missed):,}"
    elif series.missed():
        cells[_REACHED] = f"{series.reached(point.world_size):,} of {point.repeats:,}"
    if batch := point.runs[0].run.facts.global_batch_size:
        cells[_BATCH] = f"{batch:,}"
    if series.strategy == BEST and point.layout:
        cells[_LAYOUT] = str(point.layout)
    target = series.to_target or series
    if target.basis == "run" and (timed := target.measured_at(point.world_size)):
        cells |= _timed(target, timed)
        if samples := samples_to_target(timed):
            cells[_SAMPLES] = f"{samples:,.0f}"
    return cells


def _timed(series: Series, size: Point | Forecast) -> _Cells:
    """Return the time and efficiency of a size, in the columns for the series' basis."""
    mark = FORECAST if isinstance(size, Forecast) else ""
    time = precise(speed(series.basis, size.time_s)) + mark
    if isinstance(size, Point) and size.time_std_s and series.basis not in RATES:
        time = with_spread(time, size.time_std_s)
    is_compared = len(series.curve) > 1
    efficiency = percent(size.efficiency) + mark if is_compared else NOT_MEASURED
    if series.basis == "run":
        return {_TO_TARGET: time, _BY_TARGET: efficiency}
    cells = {_speed_column(series): time}
    if is_compared:
        cells |= {_SPEEDUP: f"{size.speedup:,.2f}{mark}", _EFFICIENCY: efficiency}
    return cells


def time_table(budget: Budget) -> TextTable:
    """Return the parts of one run's time, from which a reader can work out its hours."""
    rows = [
        {
            _NAME: row.kind.name,
            Column("Training"): _training(row),
            **{Column(n.capitalize()): _overhead(o, row) for n, o in row.time.overheads.items()},
            _HOURS: _hours(row),
        }
        for row in budget.rows
    ]
    columns = list(rows[0])
    table = TextTable("", tuple(columns), (RowGroup("", "", _aligned(columns, rows)),)).narrowed()
    cells = [cell for row in table.groups[0].rows for cell in row[1:]]
    meanings = {
        FORECAST: f"{FORECAST} marks a forecast.",
        ASSUMED: f"{ASSUMED} marks an assumed time.",
        NOT_MEASURED: "A dash means not measured, and so not included.",
        _LESS: "What is subtracted is the measured time of the parts that we state ourselves.",
        "included": "“Included” means that the time to target holds it already.",
    }
    legend = [text for mark, text in meanings.items() if any(mark in cell for cell in cells)]
    caption = " ".join(["The time of one run. Its hours are the sum of its parts.", *legend])
    return TextTable(caption, table.columns, table.groups)


def _hours(row: Row) -> str:
    return precise(row.time.hours) + forecast_mark([row])


def _training(row: Row) -> str:
    kind, seconds, mark = row.kind, row.time.training_s, forecast_mark([row])
    if kind.to_target:
        less = f"{_LESS}{precise(row.time.replaced_s)}\u00a0s" if row.time.replaced_s else ""
        return f"{precise(row.sizing.size.time_s)}\u00a0s{mark} to target{less}"
    work = f"{as_given(kind.amount)} {kind.unit}{'' if kind.amount == 1 else 's'}"
    if kind.unit in RATES:
        return f"{work} at {precise(kind.amount / seconds)}/s{mark}"
    return f"{work} × {precise(seconds / kind.amount)}\u00a0s{mark}"


def _overhead(overhead: Overhead | None, row: Row) -> str:
    if overhead is None:
        return NOT_MEASURED
    if overhead.origin == "included":
        return "included"
    mark = "" if overhead.origin == "measured" and not overhead.assumes_interval else ASSUMED
    if overhead.times is None:
        return f"{precise(100 * overhead.total_s / row.time.training_s)}\u00a0%{mark} of training"
    each = as_given(overhead.each_s) if overhead.origin == "stated" else precise(overhead.each_s)
    times = "" if overhead.times == 1 or not overhead.each_s else f"{overhead.times:,} × "
    return f"{times}{each}\u00a0s{mark}"


def total_text(budget: Budget, amount: float) -> str:
    """Format an amount of the centre's unit with the sum's decimals, and at least three digits."""
    shown = (number(budget.subtotal, DIGITS), number(amount))
    if any("e" in text for text in shown):
        return precise(amount)
    return f"{amount:,.{max(len(text.partition('.')[2]) for text in shown)}f}"


def request_table(budget: Budget) -> TextTable:
    """Return the runs, with their sum, the margin and the total."""
    plan, mark = budget.plan, forecast_mark(budget.rows)
    noun = plan.base_unit_name.removesuffix("-hours")
    charged, total = (
        Column(f"{noun[0].upper()}{noun[1:]}s", "a run"),
        Column("Total", unit_words(budget)),
    )
    factor, nodes = Column("Factor"), Column("Nodes", "a run")
    energy, co2 = Column("Energy", "kWh"), Column("CO₂", "kg")

    def emitted(kwh: float | None, kg: float | None, rows: Sequence[Row]) -> _Cells:
        estimate = ASSUMED if any(row.energy_estimated for row in rows) else ""
        amounts = {energy: kwh, co2: kg}
        return {key: number(one) + estimate for key, one in amounts.items() if one is not None}

    rows = [
        {
            _NAME: row.kind.name,
            **({nodes: f"{row.sizing.nodes:,}"} if noun == "core" else {}),
            Column("Count"): f"{row.kind.count:,}",
            _HOURS: _hours(row),
            charged: as_given(row.charged),
            **({factor: as_given(plan.unit_factor)} if plan.unit_factor != 1 else {}),
            total: total_text(budget, row.total) + forecast_mark([row]),
            **emitted(row.energy_kwh, row.co2_kg, [row]),
        }
        for row in budget.rows
    ]
    columns = list(dict.fromkeys(column for cells in rows for column in cells))
    summed = {
        _NAME: "Sum" if plan.margin else "Requested",
        total: total_text(budget, budget.subtotal) + mark,
        **emitted(budget.energy_kwh, budget.co2_kg, budget.rows),
    }
    margin = total_text(budget, budget.total - budget.subtotal) + mark
    with_margin = [
        {_NAME: f"Margin of {given_percent(plan.margin)}", total: margin},
        {_NAME: "Requested", total: total_text(budget, budget.total) + mark},
    ]
    sums = [summed, *(with_margin if plan.margin else [])]
    terms = ["count", "hours", f"{noun}s", *(["factor"] if plan.unit_factor != 1 else [])]
    caption = f"The request. A row's total is {' × '.join(terms)}, worked out before rounding."
    if plan.unit_name != plan.unit:
        one = plan.base_unit_name.removesuffix("s")
        caption += f" One {one} counts as {as_given(plan.unit_factor)} in {plan.unit_name}."
    if mark:
        caption += f" {FORECAST} rests on a forecast."
    if any(row.energy_estimated for row in budget.rows):
        caption += f" {ASSUMED} marks an estimate."
    groups = (
        RowGroup("", "", _aligned(columns, rows)),
        RowGroup("", "", _aligned(columns, sums, ""), is_total=True),
    )
    return TextTable(caption, tuple(columns), groups)
