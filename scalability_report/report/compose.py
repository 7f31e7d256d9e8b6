"""Put the report's parts in order."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

from scalability_profiling.shared.wording import counted
from scalability_report.analysis.findings import find
from scalability_report.analysis.plan import Plan
from scalability_report.analysis.results import Results
from scalability_report.figures.charts import (
    COMMUNICATION,
    EFFICIENCY,
    ENERGY,
    OTHER,
    SPEEDUP,
    TIME,
    UTILIZATION,
    Chart,
)
from scalability_report.figures.communication import BANDWIDTH, LATENESS, WAITING
from scalability_report.figures.layouts import LAYOUTS
from scalability_report.figures.losses import BREAKDOWN, LOSS
from scalability_report.figures.planning import FORECAST, TRADE_OFF
from scalability_report.figures.timing import STARTUP
from scalability_report.render.document import (
    Block,
    Document,
    Heading,
    Item,
    Items,
    Paragraph,
    Picture,
)
from scalability_report.render.terminal import format_document
from scalability_report.report import answer, models, plan_tables, prose, tables, timing
from scalability_report.report.explanation import (
    explanation_blocks,
    has_breakdown,
    largest_losses,
    top_findings,
)
from scalability_report.report.gaps import gaps
from scalability_report.report.traffic import MAX_ROWS, traffic_table

#: A list in the report stops after this many items. report.json has them all.
MAX_LISTED = 100
#: What the first page has room for.
MAX_ADVISED, MAX_CAVEATS, MAX_FIRST_FIXES = 4, 3, 2
#: From so many sizes on, a figure shows more than its table.
_SIZES_OF_A_TREND = 3
#: How many kinds of collective the PDF lists for one size.
_COLLECTIVES_ON_PAPER = 3


def compose(
    results: Results,
    plan: Plan,
    charts: Sequence[Chart],
    title: str = "",
    authors: str = "",
    *,
    brief: bool = False,
) -> Document:
    """Return the report as a document, ready for any renderer. It shows only what is known.

    `brief` is for paper: it leaves out the figures and tables that restate others.
    """
    shown = _worth_paper(results, plan) if brief else ("",)

    def pictures(*names: str) -> list[Block]:
        chosen = (c for c in charts if c.name.startswith(names) and c.name.startswith(shown))
        return [Picture(chart.name, chart.caption) for chart in chosen]

    advised = answer.recommendations(plan, MAX_ADVISED)
    few = sum(part.advice is not None for part in plan.parts) <= MAX_ADVISED
    judged = dict.fromkeys(series.judged.basis for series in results.series)
    choices = [plan_tables.choices_table(plan, basis) for basis in judged]
    has_curve = any(len(series.judged.curve) > 1 for series in results.series)
    caveats = [Item(caveat, "Beware.") for caveat in plan.caveats]
    missing, in_one_line = gaps(results)
    told = {*in_one_line, *plan.forecast_warnings, *plan.caveats[:MAX_CAVEATS]}
    notes = [Item(warning) for warning in results.warnings if warning not in told]
    excluded = [
        Item(f"{why}.", f"Excluded: {who}:")
        for who, why in prose.exclusions_by_reason(results.excluded)
    ]
    blocks = [
        *_section(
            "What to ask for",
            Paragraph(answer.lead(plan)),
            advised,
            timing.checkpoint_advice(plan, MAX_ADVISED),
            _capped(caveats, MAX_CAVEATS, "in the notes"),
            *(pictures(SPEEDUP) if has_curve else []),
        ),
        *_first_to_fix(results, also_unexplained=True),
        *_section(
            "Measurements",
            Paragraph(prose.scope(results, len(notes))),
            prose.headlines(results),
            *tables.summary_tables(results),
            timing.target_table(results),
            Items((missing,)) if missing else None,
            *(pictures(EFFICIENCY, TIME) if has_curve else []),
            models.training_table(results),
            tables.work_table(results),
        ),
        *_section(
            "Layouts",
            models.winners_table(results),
            *pictures(LAYOUTS),
            models.layouts_table(results),
        ),
        *_section(
            "Sizes and their cost",
            None if few else answer.recommendations(plan),
            *choices,
            *pictures(TRADE_OFF),
            plan_tables.allocation_table(plan),
        ),
        *_section(
            "Forecasts",
            *(plan_tables.forecast_table(plan, basis) for basis in results.bases),
            _capped([Item(warning) for warning in plan.forecast_warnings]),
            *pictures(FORECAST),
        ),
        *_section(
            "Where the time went",
            *explanation_blocks(results, pictures(LOSS, BREAKDOWN), brief=brief),
            *pictures(COMMUNICATION, OTHER),
        ),
        *_section(
            "Wall time",
            timing.wall_table(results),
            *pictures(STARTUP),
            tables.sections_table(results),
        ),
        *_section(
            "Energy and utilisation",
            *pictures(ENERGY, UTILIZATION),
            tables.cpu_energy_table(results),
        ),
        *_section(
            "Collectives",
            traffic_table(results, _COLLECTIVES_ON_PAPER if brief else MAX_ROWS),
            *pictures(BANDWIDTH, WAITING, LATENESS),
        ),
        *_section(
            "Method",
            Items((*prose.method(results), *models.method(results), *answer.method(plan))),
            tables.hardware_table(results),
            Paragraph("report.html has further figures and tables.") if brief else None,
        ),
        *_section(
            "Notes",
            _capped(notes),
            _capped(excluded),
        ),
    ]
    today = datetime.date.today()
    about = f"Scalability report · {today.day} {today:%B %Y} · from {results.records.origin}"
    return Document(
        title=title or results.records.title,
        subtitle=f"{authors} · {about}" if authors else about,
        blocks=tuple(blocks),
        authors=authors,
    )


def _section(title: str, *blocks: Block | None) -> list[Block]:
    """Return a heading and its blocks, or nothing if there are none."""
    content = [block for block in blocks if block is not None]
    return [Heading(title), *content] if content else []


def _worth_paper(results: Results, plan: Plan) -> tuple[str, ...]:
    """Return the names of the figures that show what this study's tables do not."""
    has_trend = any(len(series.curve) >= _SIZES_OF_A_TREND for series in results.series)
    has_straggler = any(one.cause.kind == "straggler" for one in find(results.series))
    is_worth = {
        **dict.fromkeys((SPEEDUP, LAYOUTS, LOSS), True),
        ENERGY: len(results.points) > 1,
        **dict.fromkeys((EFFICIENCY, STARTUP, COMMUNICATION, BREAKDOWN), has_trend),
        TRADE_OFF: has_trend and sum(part.advice is not None for part in plan.parts) > 1,
        FORECAST: bool(plan.request.forecast),
        BANDWIDTH: bool(results.ceilings),
        LATENESS: has_straggler,
    }
    return tuple(name for name, worth in is_worth.items() if worth)


def verdict(results: Results, plan: Plan) -> str:
    """Return the text that the terminal shows below the summary: the plan and what to fix."""
    asked = results.bases if plan.request.forecast else []
    blocks: list[Block | None] = [
        timing.target_table(results),
        models.winners_table(results),
        *(plan_tables.forecast_table(plan, basis) for basis in asked),
        plan_tables.allocation_table(plan),
        *_advice(plan, answer.recommendations(plan, MAX_ADVISED)),
        timing.checkpoint_advice(plan, MAX_ADVISED),
        *_first_to_fix(results),
    ]
    return format_document(Document("", "", tuple(filter(None, blocks)))).strip("\n")


def _advice(plan: Plan, advised: Items | None) -> list[Block]:
    return [Heading("What to ask for"), Paragraph(answer.lead(plan)), advised] if advised else []


def overview(results: Results, plan: Plan) -> Document:
    """Return what a notebook shows of a study. It has no figures, so that it appears at once."""
    blocks: list[Block | None] = [
        *tables.summary_tables(results),
        timing.target_table(results),
        models.winners_table(results),
        *_advice(plan, answer.recommendations(plan)),
        Items(tuple(Item(caveat, "Beware.") for caveat in plan.caveats)) if plan.caveats else None,
        *_first_to_fix(results),
    ]
    counts = [
        f"{counted(len(results.warnings), 'note')} in .warnings" if results.warnings else "",
        f"{counted(len(results.excluded), 'run')} in .excluded" if results.excluded else "",
    ]
    subtitle = " · ".join(filter(None, [f"From {results.records.origin}", *counts]))
    return Document(results.records.title, subtitle, tuple(filter(None, blocks)))


def _first_to_fix(results: Results, *, also_unexplained: bool = False) -> list[Block]:
    """Return the costliest findings and the largest loss, if its parts are known or as asked."""
    findings = top_findings(results, MAX_FIRST_FIXES)
    losses = largest_losses(results, 1) if also_unexplained or has_breakdown(results) else None
    if findings or has_breakdown(results):
        return _section("What to fix first", findings, losses)
    return [losses] if losses else []


def _capped(
    items: list[Item], most: int = MAX_LISTED, where: str = "listed in report.json"
) -> Items | None:
    """Return the first `most` items and a line on where the rest are, or None without items."""
    if len(items) > most:
        items = [*items[:most], Item(f"{len(items) - most:,} more are {where}.")]
    return Items(tuple(items)) if items else None
