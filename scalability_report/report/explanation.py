"""The report's account of where the time went and what to fix, as blocks and as rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict

from scalability_profiling.shared.wording import NOT_MEASURED, listing, number, percent
from scalability_report.analysis.breakdown import (
    CATEGORIES,
    SHOWN_CATEGORIES,
    Parts,
    breakdown_of,
    factors_of,
    label_of,
    loss_of,
    shown_breakdown,
    shown_loss,
    sources_of,
)
from scalability_report.analysis.cautions import by_message
from scalability_report.analysis.findings import THRESHOLDS, Finding, find
from scalability_report.analysis.findings.losses import largest_loss
from scalability_report.analysis.findings.model import each_run
from scalability_report.analysis.pipelines import bubble_of, describe_bubble, pipeline_of
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.series import group_by
from scalability_report.analysis.wall import wall_of
from scalability_report.model import UNITS
from scalability_report.render.document import (
    Block,
    Column,
    Item,
    Items,
    Paragraph,
    RowGroup,
    TextTable,
)
from scalability_report.report.plan_rows import Row, layout_fields
from scalability_report.report.tables import size_column

#: How many findings, losses or doubts the report lists.
MAX_FINDINGS = 12


def point_fields(series: Series, point: Point) -> Row:
    """Return a point's breakdown, losses and efficiency factors, as fields for report.json."""
    return {
        "breakdown_s": breakdown_of(point),
        "loss_s": loss_of(series, point),
        "breakdown_from": sources_of(point),
        **asdict(factors_of(series, point)),
        "pipeline": _pipeline_fields(point),
        "wall_s": asdict(wall) if (wall := wall_of(point)) else None,
    }


def _pipeline_fields(point: Point) -> Row | None:
    pipeline, bubble = pipeline_of(point), bubble_of(point)
    if pipeline is None and bubble is None:
        return None
    return {
        "schedule": (pipeline and pipeline.schedule) or None,
        "depth": pipeline and pipeline.depth,
        "micro_batches": pipeline and pipeline.micro_batches,
        "bubble_s": bubble and bubble.measured_s,
        "implied_bubble_s": bubble and bubble.implied_s,
    }


def breakdown_rows(results: Results) -> list[Row]:
    """Return one flat row for each point, with its breakdown, losses and efficiency factors."""
    rows = []
    for series, point in results.measured_points:
        row = {**_place(series, point), "time_s": point.time_s, "ideal_time_s": point.ideal_time_s}
        for prefix, parts in (("", breakdown_of(point)), ("loss_", loss_of(series, point))):
            row |= {f"{prefix}{name}_s": parts and parts[name] for name in CATEGORIES}
        rows.append(row | asdict(factors_of(series, point)))
    return rows


def largest_loss_rows(results: Results) -> list[Row]:
    """Return one row for each point that loses time, on the largest part of that loss."""
    findings = find(results.series)
    return [
        {**_place(series, point), **asdict(loss)}
        for series, point in results.points
        if (loss := largest_loss(series, point, findings))
    ]


def largest_losses(results: Results, most: int | None = None) -> Items | None:
    """Return, for up to `most` series, where the least efficient size loses most of its time."""
    findings, items = find(results.series), []
    for series in results.series[:most]:
        point = min(series.points, key=lambda point: point.efficiency)
        if loss := largest_loss(series, point, findings):
            items.append(Item(loss.message, _lead("Largest loss", series, point, results)))
    return Items(tuple(items)) if items else None


def finding_rows(results: Results) -> list[Row]:
    """Return one row for each finding, costliest first."""
    return [
        {
            "kind": one.cause.kind,
            **_place(one.series, one.point),
            "ranks": list(one.cause.ranks),
            "hosts": list(one.cause.hosts),
            "detail": one.cause.detail,
            "cost_s": one.cause.cost_s,
            "message": " ".join(
                [one.cause.what, *one.cause.evidence, _cost(one), one.cause.remedy]
            ),
        }
        for one in _all_findings(results)
    ]


def _all_findings(results: Results) -> list[Finding]:
    """Return the findings of the points that the report shows, and then of the other layouts."""
    shown = {id(point.runs) for _, point in results.points}
    others = [s for s in results.measured if any(id(point.runs) not in shown for point in s.points)]
    return find(results.series) + [one for one in find(others) if id(one.point.runs) not in shown]


def top_findings(results: Results, most: int) -> Items | None:
    """Return the `most` costliest findings in brief. A cause at several sizes is told once."""
    items = [
        Item(f"{one.cause.what} {_cost(one)}", _title(one, results))
        for one, _ in _merged(find(results.series))[:most]
    ]
    return Items(tuple(items)) if items else None


def explanation_blocks(results: Results, pictures: Sequence[Block], *, brief: bool) -> list[Block]:
    """Return the blocks on where the time went and what to fix. None without the ranks' times.

    `brief` leaves out the tables that only restate the breakdown.
    """
    if not has_breakdown(results):
        return list(_findings(results)) if find(results.series) else []
    losses = _parts_table(
        results,
        lambda series, point: None if point is series.baseline else shown_loss(series, point),
        "The losses: each part less its ideal, scaled from the baseline. They add up to the time "
        "less the ideal time.",
    )
    blocks: list[Block | None] = [
        *_findings(results),
        # The first page has the first series' largest loss.
        largest_losses(results, MAX_FINDINGS) if len(results.series) > 1 else None,
        _bubbles(results),
        *pictures,
        _parts_table(
            results,
            lambda _, point: shown_breakdown(point),
            f"Each size's time, as the mean over ranks. The parts add up. {_provenance(results)}",
        ),
        *([] if brief else [losses, _factors_table(results)]),
    ]
    return [block for block in blocks if block is not None]


def has_breakdown(results: Results) -> bool:
    """Return whether any run has its ranks' times."""
    return any(m.ranks for steady in results.runs for m in steady.counted)


def _place(series: Series, point: Point) -> Row:
    return {
        "strategy": series.strategy,
        "workload": series.workload,
        "world_size": point.world_size,
        "layout": layout_fields(point.layout),
        "per": series.basis,
    }


def _cost(one: Finding) -> str:
    cost_s = one.cause.cost_s
    if cost_s is None:
        return "What it costs was not measured."
    amount, unit = UNITS[one.series.basis]
    if (takes_s := one.cause.takes_s) is not None:
        share = percent(takes_s / one.point.time_s, 0)
        takes = f"{number(takes_s * amount)} s per {unit} ({share}\u00a0%)"
        if not cost_s:
            return f"It takes {takes}, although this size reaches its ideal time."
        return f"It takes {takes}, of which {number(cost_s * amount)} s is lost against the ideal."
    verb = "At its best it would save" if one.cause.kind == "noisy" else "Fixing it would recover"
    share = percent(cost_s / one.point.time_s, 0)
    return f"{verb} {number(cost_s * amount)} s per {unit} ({share}\u00a0%)."


def _title(one: Finding, results: Results) -> str:
    return _lead(one.cause.title, one.series, one.point, results)


def _lead(title: str, series: Series, point: Point, results: Results) -> str:
    name = f"{series.label}, " if len(results.series) > 1 else ""
    return f"{title} ({name}{series.size_words(point.world_size)})."


def _merged(findings: Sequence[Finding]) -> list[tuple[Finding, list[Finding]]]:
    """Return, for each cause in a series, its costliest finding and those at other sizes."""
    groups = group_by(findings, lambda one: (one.series.label, one.cause.kind, one.cause.detail))
    return [(same[0], same[1:]) for same in groups.values()]


def _findings(results: Results) -> Iterator[Block]:
    merged = _merged(find(results.series))
    unexamined = [f"{s.label} at {p.world_size:,}" for s, p in results.points if not each_run(p)]
    items = []
    for one, others in merged[:MAX_FINDINGS]:
        amount = UNITS[one.series.basis][0]
        sizes = listing(
            o.series.size_words(o.point.world_size)
            + ("" if o.cause.cost_s is None else f" ({number(o.cause.cost_s * amount)} s)")
            for o in sorted(others, key=lambda other: other.point.world_size)
        )
        text = " ".join([one.cause.what, *one.cause.evidence, _cost(one)]) + (
            f" It also shows at {sizes}." if others else ""
        )
        items.append(Item(f"{text} {one.cause.remedy}", _title(one, results)))
    if items:
        unlisted = len(merged) - len(items)
        more = f" {unlisted:,} more are in report.json." if unlisted else ""
        yield Paragraph(f"Costliest first. Each cost is that of fixing one cause alone.{more}")
        yield Items(tuple(items))
    doubts = list(by_message(results.runs, [list(s.run.doubts) for s in results.runs]))
    if doubts and not unexamined:
        yield Paragraph("Some causes of lost time were not measured.")
        yield Items(tuple(map(Item, doubts[:MAX_FINDINGS])))
    if unexamined:
        where = f" in {listing(unexamined)}" if len(unexamined) < len(results.points) else ""
        yield Paragraph(
            f"Causes of lost time were not looked for{where}, since that needs runs of Recorder "
            "with a profile or with timed collectives."
        )
    elif not items and not doubts:
        low, high = (percent(limit(THRESHOLDS.values()), 0) for limit in (min, max))
        yield Paragraph(
            f"No cause reaches its threshold, which is from {low} to {high} % of the time."
        )


def _bubbles(results: Results) -> Items | None:
    """Return each pipeline's bubble, beside the one that its schedule implies."""
    items = [
        Item(describe_bubble(point, bubble), _lead("Bubble", series, point, results))
        for series, point in results.points
        if (bubble := bubble_of(point))
    ]
    return Items(tuple(items[:MAX_FINDINGS])) if items else None


def _provenance(results: Results) -> str:
    """Return sentences on how the breakdown's categories were measured."""
    times = [m.ranks for steady in results.runs for m in steady.counted if m.ranks]
    sentences = {
        "Data loading is timed directly.": any(
            m.ranks and m.data_loading_s is not None for s in results.runs for m in s.counted
        ),
        "Compute, and the communication that it hides, come from the profiled window, scaled to "
        "all steps. “Other” is Python, copies, idle gaps and work between steps.": any(
            one.compute_s is not None for one in times
        ),
        "Communication and waiting come from the collectives' durations.": any(
            one.exposed_from == "collectives" for one in times
        ),
        "Where collectives were not timed, communication and waiting come from the profiled "
        "window: the exposed transfer is communication, and the rest is waiting.": any(
            one.exposed_from == "profile" for one in times
        ),
        "Without a profile, compute is all of a step's own time, and no communication counts as "
        "hidden.": any(one.compute_s is None and one.exposed_s is not None for one in times),
        "Where nothing shows how much communication was exposed, only data loading is told apart "
        "from the rest.": any(one.exposed_s is None for one in times),
    }
    return " ".join(sentence for sentence, holds in sentences.items() if holds)


def _parts_table(
    results: Results, parts_of: Callable[[Series, Point], Parts | None], caption: str
) -> TextTable | None:
    groups = []
    has_bubble = any("bubble" in (parts_of(*pair) or ()) for pair in results.points)
    names = SHOWN_CATEGORIES if has_bubble else CATEGORIES
    for series in results.series:
        rows = []
        for point in series.points:
            if parts := parts_of(series, point):
                # The same decimals in every cell, so that the row can be added up.
                decimals = len(number(point.time_s, 4).partition(".")[2])
                values = [parts.get(name, 0) for name in names]
                values.append(sum(value or 0 for value in values))
                cells = (
                    NOT_MEASURED if v is None else f"{round(v, decimals) + 0:,.{decimals}f}"
                    for v in values
                )
                rows.append((f"{point.world_size:,}", *(c.replace("-", "−") for c in cells)))
        groups += [RowGroup(series.label, f"per {series.basis}", tuple(rows))] if rows else []
    titles = [*(label_of(name).capitalize() for name in names), "Sum"]
    columns = (size_column(results.series), *(Column(title, "s") for title in titles))
    return TextTable(caption, columns, tuple(groups)).narrowed() if groups else None


def _factors_table(results: Results) -> TextTable | None:
    groups = []
    for series in results.series:
        factors = [(point, asdict(factors_of(series, point)).values()) for point in series.points]
        rows = tuple(
            (f"{point.world_size:,}", *(percent(value).replace("-", "−") for value in values))
            for point, values in factors
            if any(value is not None for value in values)
        )
        groups += [RowGroup(series.label, "", rows)] if rows else []
    titles = ("Load balance", "Communication efficiency", "Computation scaling", "Serial fraction")
    caption = (
        "The POP factors and the Karp–Flatt serial fraction. With useful time as all that a rank "
        "does outside communication, load balance is its mean over its maximum, communication "
        "efficiency its maximum over the whole time, and computation scaling its ideal over its "
        "mean. A serial fraction that stays level points to serial work, and one that grows to "
        "overhead."
    )
    columns = (size_column(results.series), *(Column(title, "%") for title in titles))
    return TextTable(caption, columns, tuple(groups)).narrowed() if groups else None
