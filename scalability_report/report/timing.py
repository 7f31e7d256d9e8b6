"""What the report says of time to target, wall time and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple

from scalability_profiling.shared.wording import NOT_MEASURED, counted, duration, number, percent
from scalability_report.analysis.plan import Plan
from scalability_report.analysis.restarts import restart_remarks
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Series, samples_to_target
from scalability_report.analysis.targets import holds_validation, own_target
from scalability_report.analysis.wall import goodput_of, wall_of
from scalability_report.render.document import Column, Item, Items, RowGroup, TextTable, with_spread
from scalability_report.report.tables import size_column

#: Times to target are shown in minutes from the first of these on, and in hours from the second.
_MINUTES_FROM_S, _HOURS_FROM_S = 300, 5 * 3600
#: The titles of the parts of `WallTime`, in their order.
_PARTS = ("Start-up", "Warm-up", "Training", "Validation", "Checkpoints", "Redone", "Other")


def target_table(results: Results) -> TextTable | None:
    """Return the table of both efficiencies, and of how many runs reached their target."""
    aimed = [s for s in results.series if s.missed() or (s.to_target and s.basis != "run")]
    longest_s = max((p.time_s for s in aimed if s.to_target for p in s.to_target.points), default=0)
    unit, unit_s = "s", 1
    if longest_s >= _MINUTES_FROM_S:
        unit, unit_s = ("h", 3600) if longest_s >= _HOURS_FROM_S else ("min", 60)

    def row(series: Series, size: int) -> tuple[str, ...]:
        point, got_there = series.at(size), series.reached(size)
        reached = series.to_target.at(size) if series.to_target else None
        batch = point.runs[0].run.facts.global_batch_size if point else None
        tried = (point.repeats if point else 0) + sum(r.world_size == size for r in series.untimed)
        has_throughput = not series.no_speedup and series.basis != "run"
        samples = reached and samples_to_target(reached)
        time = number(reached.time_s / unit_s if reached else None)
        if reached and reached.time_std_s:
            time = with_spread(time, reached.time_std_s / unit_s)
        return (
            f"{size:,}",
            f"{got_there:,} of {tried:,}",
            f"{batch:,}" if batch else NOT_MEASURED,
            f"{samples:,.0f}" if samples else NOT_MEASURED,
            time,
            percent(point.efficiency if point and has_throughput else None),
            percent(reached.efficiency if reached else None),
        )

    columns = (
        size_column(aimed),
        Column("Reached it", "runs"),
        Column("Global batch"),
        Column("Samples", "to target"),
        Column("Time", f"to target, {unit}"),
        Column("Efficiency", "by throughput, %"),
        Column("Efficiency", "to target, %"),
    )
    groups = tuple(RowGroup(s.label, "", tuple(row(s, n) for n in _sizes(s))) for s in aimed)
    runs = [steady.run for series in aimed for point in series.points for steady in point.runs]
    target = (
        results.options.parsed_target or own_target(runs) or "the target that its source states"
    )
    parts = "with evaluation and without start-up"
    if not all(map(holds_validation, runs)):
        parts = "without start-up and perhaps without evaluation"
    caption = " ".join(
        [
            f"The time from a run's first step until {target}, {parts}.",
            "It is the mean of the runs that got there.",
            *(remark for series in aimed for remark in restart_remarks(series)),
        ]
    )
    return TextTable(caption, columns, groups).narrowed() if groups else None


def _sizes(series: Series) -> list[int]:
    """Return the sizes that were tried, including those whose runs all missed the target."""
    return sorted({*(p.world_size for p in series.points), *(r.world_size for r in series.untimed)})


def wall_table(results: Results) -> TextTable | None:
    """Return the table of each size's wall time and goodput, or None if no run has them."""

    def rows(series: Series) -> Iterator[tuple[str, ...]]:
        for point in series.points:
            if wall := wall_of(point):
                whole_s = wall.total_s if wall.training else None
                times = (*map(number, (*astuple(wall), whole_s)), percent(goodput_of(point)))
                yield f"{point.world_size:,}", *times

    groups = [RowGroup(series.label, "", tuple(rows(series))) for series in results.series]
    groups = [group for group in groups if group.rows]
    times = (Column(title, "s") for title in (*_PARTS, "Sum"))
    columns = (size_column(results.series), *times, Column("Goodput", "%"))
    caption = "The wall time of a measured job. Goodput is training over the sum."
    if any(steady.run.wall and steady.run.source != "recorder" for steady in results.runs):
        caption += " From a log or table, it covers only what that shows."
    table = TextTable(caption, columns, tuple(groups))
    return table.narrowed(blank=(NOT_MEASURED, number(0))) if groups else None


def checkpoint_advice(plan: Plan, most: int) -> Items | None:
    """Return how often to write a checkpoint, for up to `most` series that can say."""
    items = []
    for part in plan.parts:
        if one := part.checkpoints:
            source = "as stated"
            if one.observed:
                source = f"a rough figure from {counted(one.observed, 'restart')}"
            whose = f"{part.series.label}: " if len(plan.parts) > 1 else ""
            text = (
                f"{whose}write one every {duration(one.interval_s)}. Each takes "
                f"{duration(one.cost_s)}, and the job fails every {duration(one.mtbf_s)} "
                f"({source}). Saving and redone work then take {percent(one.lost_share)}\u00a0% "
                "of the time."
            )
            items.append(Item(text if whose else text[0].upper() + text[1:], "Checkpoints."))
    return Items(tuple(items[:most])) if items else None
