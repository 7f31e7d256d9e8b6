"""The report's tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import stdev

from scalability_profiling.shared.wording import NOT_MEASURED, counted, listing, number, percent
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series, size_label, size_noun
from scalability_report.analysis.series import group_by
from scalability_report.analysis.steady import SteadyRun
from scalability_report.model import RATES, UNITS, speed, speed_unit_of
from scalability_report.render.document import Column, RowGroup, TextTable, with_spread

Cell = Callable[[Point], str]

#: The marks of a time that was scaled up and of an energy that was estimated.
_SCALED, _ESTIMATED = "*", "~"
#: How many named sections the table lists for one size.
_MAX_SECTIONS = 20


def summary_tables(results: Results) -> list[TextTable]:
    """Return the main tables. Series share one if their times and their sizes have one unit."""
    alike = group_by(results.series, lambda one: (one.basis, one.in_nodes))
    models = {_model_name(one) for one in results.series}

    def remark(series: Series) -> str:
        """Say how a series scales, after its model if there are several and its label lacks it."""
        name = _model_name(series)
        if len(models) > 1 and name not in series.label:
            return f"{name}; {describe_law(series)}"
        return describe_law(series)

    return [_summary_table(series, remark) for series in alike.values()]


def _model_name(series: Series) -> str:
    return series.points[0].runs[0].workload.name


def _summary_table(series: Sequence[Series], remark: Callable[[Series], str]) -> TextTable:
    """Return the table of time, speedup, cost and energy for series that have the same units."""
    basis = series[0].basis
    points = [point for one in series for point in one.points]
    on_gpus = any(point.gpu_hours is not None for point in points)
    amount, unit = UNITS[basis]
    apart = {id(point) for one in series if one.no_speedup for point in one.points}
    speeds: dict[Column, Cell] = {Column("Throughput", speed_unit_of(basis)): _throughput}
    if basis not in RATES:
        speeds = {
            Column(f"{basis.capitalize()} time", "s"): _time,
            Column("Throughput", "samples/s"): lambda p: number(p.samples_per_s),
        }
    columns: dict[Column, Cell] = {
        size_column(series): lambda p: f"{p.world_size:,}",
        Column("Runs"): lambda p: str(p.repeats),
        **speeds,
        Column("Speedup", "×"): lambda p: NOT_MEASURED if id(p) in apart else f"{p.speedup:,.2f}",
        Column("Efficiency", "%"): lambda p: percent(None if id(p) in apart else p.efficiency),
        Column("Cost", "GPU-h" if on_gpus else f"{series[0].size_noun}-h"): lambda p: number(
            (p.gpu_hours and p.gpu_hours * amount) if on_gpus else p.worker_hours * amount
        ),
        Column("Energy", "Wh"): lambda p: (
            (_ESTIMATED if p.energy_estimated else "")
            + number(p.energy_wh and p.energy_wh * amount)
        ),
        Column("GPU util.", "%"): lambda p: _whole(p.utilization_pct),
        Column("Compute", "%"): lambda p: percent(p.computation_fraction),
    }
    figures = [*([] if basis in RATES else ["time"]), "cost"]
    figures += ["energy"] if any(point.energy_wh for point in points) else []
    what = listing(figures).capitalize()
    caption = f"{what} per steady {basis}."
    if basis == "run":
        caption = f"{what} of a run, until it reaches its target."
    if basis in RATES:
        caption = f"{what} per {unit}."
    if any(point.computation_fraction is not None for point in points):
        caption += " Compute is the computation fraction."
    if sizes := [f"{p.world_size:,}" for p in points if any(s.profile_overruled for s in p.runs)]:
        caption += (
            f" At size {listing(dict.fromkeys(sizes))} it comes from the timed collectives, since "
            "the profiled steps were unlike the others."
        )
    if any(point.energy_estimated for point in points):
        caption += f" {_ESTIMATED} marks an estimate of energy, not a measurement."
    if sizes := _sizes_with_foreign_dies(points):
        caption += (
            f" At size {listing(sizes)}, energy includes a card's other die, which is not the "
            "job's."
        )
    if any(point.time_std_s is not None for point in points):
        caption += " ± is the standard deviation between runs."
    if any(point.scaled_up for point in points):
        caption += f" {_SCALED} marks a time scaled up from epochs that were cut short."
    table = _by_point(caption, columns, series, remark).narrowed()
    if any(NOT_MEASURED in row for group in table.groups for row in group.rows):
        return replace(table, caption=f"{caption} A dash means not measured.")
    return table


def size_column(series: Sequence[Series]) -> Column:
    """Return the column of the series' sizes."""
    return Column(size_label(series))


def work_table(results: Results) -> TextTable | None:
    """Return the table of each size's nodes, batches and step time, or None if none is known."""

    def fact(name: str) -> Cell:
        def cell(point: Point) -> str:
            values = {getattr(steady.run.facts, name) for steady in point.runs} - {None}
            return ", ".join(f"{value:,}" for value in sorted(values)) or NOT_MEASURED

        return cell

    is_split = any(p.layout and p.layout.ranks_per_replica > 1 for _, p in results.points)
    noun = size_noun(point for _, point in results.points)
    holder = "replica" if is_split else "GPU" if noun == "GPU" else "worker"
    columns: dict[Column, Cell] = {
        Column("Nodes"): fact("nodes"),
        Column("GPUs"): fact("gpus"),
        Column("Batch", f"per {holder}"): fact("batch_size"),
        Column("Global batch"): fact("global_batch_size"),
        Column("Samples", "per epoch"): fact("samples_per_epoch"),
        Column("Step time", "ms"): lambda p: number(p.step_time_s and p.step_time_s * 1000),
        Column("Data loading", "% of time"): lambda p: percent(
            p.data_loading_s and p.data_loading_s / p.time_s
        ),
    }
    points = [point for _, point in results.points]

    def tells(cell: Cell) -> bool:
        """Return whether a column says more than the size does, or than that there is one node."""
        cells = [cell(point) for point in points]
        sizes = [f"{point.world_size:,}" for point in points]
        return cells != sizes and not set(cells) <= {NOT_MEASURED, "0", "1"}

    known = {column: cell for column, cell in columns.items() if tells(cell)}
    if "step" in results.bases:  # The summary has the step time.
        known.pop(Column("Step time", "ms"), None)
    if all(series.judged is not series for series in results.series):
        known.pop(Column("Global batch"), None)  # The table of the target has it.
    if not known or [*known] == [Column("Nodes")]:  # The advice and the CSV file give the nodes.
        return None
    loading = any(point.data_loading_s is not None for _, point in results.points)
    return _by_point(
        "The work at each size."
        + (" Data loading is the time that a device sat idle for a batch." if loading else ""),
        {size_column(results.series): lambda p: f"{p.world_size:,}", **known},
        results.series,
        _workload_beyond_label,
    )


def _workload_beyond_label(series: Series) -> str:
    """Return the words for a series' workload that its label does not have already."""
    in_label = series.label.removeprefix(series.strategy).strip(" ()").split(", ")
    return ", ".join(word for word in series.workload.split(", ") if word not in in_label)


def sections_table(results: Results) -> TextTable | None:
    """Return the table of time in named sections, or None if no run has any."""
    groups = []
    for series in results.series:
        rows = []
        for point in series.points:
            sections = [section for steady in point.runs for section in steady.run.sections]
            for name, same in list(group_by(sections, lambda section: section.name).items())[
                :_MAX_SECTIONS
            ]:
                calls, total_s = sum(s.calls for s in same), sum(s.total_s for s in same)
                figures = (f"{calls / len(same):,.0f}", number(total_s / calls))
                rows.append((f"{point.world_size:,}", name, *figures, number(total_s / len(same))))
        if rows:
            groups.append(RowGroup(series.label, "", tuple(rows)))
    columns = (
        size_column(results.series),
        Column("Section", numeric=False),
        Column("Calls", "per run"),
        Column("Time per call", "s"),
        Column("Time per run", "s"),
    )
    caption = (
        f"Named sections, on the rank that spent longest in each (at most {_MAX_SECTIONS} for a "
        "size). They are not part of the times, cost or energy above."
    )
    return TextTable(caption, columns, tuple(groups)) if groups else None


def _sizes_with_foreign_dies(points: list[Point]) -> list[str]:
    """Return the sizes at which a job used only one die of a two-die card."""
    sizes = {
        point.world_size
        for point in points
        if any(measurement.foreign_dies for run in point.runs for measurement in run.counted)
    }
    return [f"{size:,}" for size in sorted(sizes)]


def cpu_energy_table(results: Results) -> TextTable | None:
    """Return the table of CPU energy and power, or None if it was measured nowhere."""
    series = [s for s in results.series if any(p.cpu_energy_wh is not None for p in s.points)]
    columns: dict[Column, Cell] = {
        size_column(series): lambda p: f"{p.world_size:,}",
        Column("CPU energy", "Wh"): lambda p: number(p.cpu_energy_wh),
        Column("CPU power", "W"): lambda p: number(
            p.cpu_energy_wh and p.cpu_energy_wh * 3600 / p.time_s
        ),
    }
    caption = (
        "The energy of the nodes' CPU packages (RAPL), each counted once. It includes any other "
        "job on those nodes, and is not part of the GPU energy."
    )
    return _by_point(caption, columns, series, lambda s: f"per {s.basis}") if series else None


def hardware_table(results: Results) -> TextTable | None:
    """Return the table of the runs' hardware and software, or None if none was recorded."""
    rows: dict[str, dict[str, list[SteadyRun]]] = {}
    for steady in results.runs:
        facts = steady.run.facts
        cores = f", {counted(facts.cpu_cores, 'core')} usable by a rank" if facts.cpu_cores else ""
        described = {
            "GPU": facts.gpu_model or ("none" if facts.gpus == 0 else None),
            "CPU": facts.cpu_model and facts.cpu_model + cores,
            "Back end": facts.backend,
            "Launcher": facts.launcher,
            **{_SOFTWARE.get(name, name): version for name, version in facts.versions.items()},
        }
        for name, value in described.items():
            if value:
                rows.setdefault(name, {}).setdefault(value, []).append(steady)

    def cell(values: dict[str, list[SteadyRun]]) -> str:
        if len(values) == 1:
            return next(iter(values))
        return listing(f"{value} ({counted(len(runs), 'run')})" for value, runs in values.items())

    group = RowGroup("", "", tuple((name, cell(values)) for name, values in rows.items()))
    columns = (Column("Part", numeric=False), Column("As recorded by the jobs", numeric=False))
    return TextTable("Hardware and software.", columns, (group,)) if rows else None


def describe_law(series: Series) -> str:
    """Return how a series is scaled, such as `strong scaling, baseline 1 worker`."""
    if series.no_speedup:
        return "no speedup"
    if len(series.curve) == 1:
        return "one size only"
    law, base = series.law, series.baseline
    source = {"assumed": " (assumed)", "given": " (as given)"}.get(law.source, "")
    how = f"{law.scaling} scaling{source}"
    if series.basis in RATES or not law.regular:
        how = "by throughput"
    whose = " (non-distributed)" if series.borrows_baseline else ""
    return f"{how}, baseline {series.size_words(base.world_size)}{whose}"


_SOFTWARE = {
    "python": "Python",
    "torch": "PyTorch",
    "cuda": "CUDA",
    "rocm": "ROCm",
    "nccl": "NCCL",
    "driver": "GPU driver",
    "scalability_report": "scalability-report",
}


def _by_point(
    caption: str,
    columns: dict[Column, Cell],
    series: Sequence[Series],
    remark: Callable[[Series], str],
) -> TextTable:
    groups = tuple(
        RowGroup(
            one.label,
            remark(one),
            tuple(tuple(cell(point) for cell in columns.values()) for point in one.points),
        )
        for one in series
    )
    return TextTable(caption, tuple(columns), groups)


def _time(point: Point) -> str:
    text = number(point.time_s, 4 if point.time_s >= 10 else 3)
    if point.time_std_s is not None:
        text = with_spread(text, point.time_std_s)
    return text + _SCALED if point.scaled_up else text


def _throughput(point: Point) -> str:
    basis = point.runs[0].run.basis
    text = number(speed(basis, point.time_s))
    if len(point.runs) > 1:
        text = with_spread(text, stdev(speed(basis, steady.time_s) for steady in point.runs))
    return text


def _whole(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.0f}"
