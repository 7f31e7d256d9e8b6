"""Put the report's parts in order."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

from scalability_profiling.shared.wording import counted
from scalability_report.analysis.cautions import not_measured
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
from scalability_report.report import answer, models, plan_tables, prose, tables
from scalability_report.report.explanation import explanation_blocks, largest_losses, top_findings
from scalability_report.report.traffic import traffic_table

#: A list in the report stops after this many items. report.json has them all.
MAX_LISTED = 100
#: What the first page has room for.
MAX_ADVISED, MAX_CAVEATS, MAX_FINDINGS = 4, 3, 2


def compose(
    results: Results, plan: Plan, charts: Sequence[Chart], title: str = "", authors: str = ""
) -> Document:
    """Return the whole report as a document, ready for any renderer."""

    def pictures(*names: str) -> list[Block]:
        return [Picture(c.name, c.caption) for c in charts if c.name.startswith(names)]

    def why_not(wanted: str) -> list[Block]:
        return [Paragraph(text) for kind, text in not_measured(results.runs) if kind == wanted]

    advised = answer.recommendations(plan, MAX_ADVISED)
    few = sum(part.advice is not None for part in plan.parts) <= MAX_ADVISED
    choices = [plan_tables.choices_table(plan, basis) for basis in results.bases]
    caveats = [Item(caveat, "Beware.") for caveat in plan.caveats]
    allocation = plan_tables.allocation_table(plan)
    forecasts = [plan_tables.forecast_table(plan, basis) for basis in results.bases]
    doubts = [Item(warning) for warning in plan.forecast_warnings]
    traffic = traffic_table(results)
    notes = [Item(warning) for warning in results.warnings]
    excluded = [
        Item(f"{why}.", f"{who}:") for who, why in prose.exclusions_by_reason(results.excluded)
    ]
    blocks: list[Block | None] = [
        Heading("What to ask for"),
        Paragraph(answer.lead(plan)),
        advised,
        *(choices if few else []),
        _capped(caveats, MAX_CAVEATS, "in the notes"),
        *pictures(TRADE_OFF),
        *_first_to_fix(results),
        Heading("Summary", ends_first_page=advised is not None),
        Paragraph(prose.scope(results)),
        prose.headlines(results),
        *(tables.summary_table(results, basis) for basis in results.bases),
        *pictures(SPEEDUP),
        models.training_table(results),
        *([Heading("Layouts")] if results.choices else []),
        models.winners_table(results),
        *pictures(LAYOUTS),
        models.layouts_table(results),
        *explanation_blocks(results, pictures(LOSS, BREAKDOWN)),
        *([Heading("Allocation")] if allocation or not few else []),
        *([] if few else [answer.recommendations(plan), *choices]),
        allocation,
        *([Heading("Forecasts")] if any(forecasts) or doubts else []),
        *forecasts,
        _capped(doubts),
        *pictures(FORECAST),
        Heading("Efficiency and time"),
        *pictures(EFFICIENCY, TIME),
        tables.work_table(results),
        tables.sections_table(results),
        Heading("Energy and utilisation"),
        *why_not("energy"),
        *pictures(ENERGY, UTILIZATION),
        tables.cpu_energy_table(results),
        Heading("Computation and communication"),
        *why_not("profile"),
        *pictures(COMMUNICATION, OTHER),
        *([Heading("Collectives")] if traffic or results.ceilings else []),
        *why_not("collectives"),
        traffic,
        *pictures(BANDWIDTH, WAITING, LATENESS),
        Heading("Method"),
        Items((*prose.method(results), *models.method(results), *answer.method(plan))),
        Heading("Hardware"),
        tables.hardware_table(results) or Paragraph("The source does not describe its hardware."),
        Heading("Notes and excluded runs"),
        _capped(notes),
        Paragraph("These runs were excluded:" if excluded else "No run was excluded."),
        _capped(excluded),
    ]
    today = datetime.date.today()
    about = f"Scalability report · {today.day} {today:%B %Y} · from {results.records.origin}"
    return Document(
        title=title or results.records.title,
        subtitle=f"{authors} · {about}" if authors else about,
        blocks=tuple(block for block in blocks if block is not None),
        authors=authors,
    )


def verdict(results: Results, plan: Plan) -> str:
    """Return the text that the terminal shows below the summary: the plan and what to fix."""
    asked = results.bases if plan.request.forecast else []
    blocks: list[Block | None] = [
        models.winners_table(results),
        *(plan_tables.forecast_table(plan, basis) for basis in asked),
        plan_tables.allocation_table(plan),
        *_advice(plan, answer.recommendations(plan, MAX_ADVISED)),
        *_first_to_fix(results),
    ]
    return format_document(Document("", "", tuple(filter(None, blocks)))).strip("\n")


def _advice(plan: Plan, advised: Items | None) -> list[Block]:
    return [Heading("What to ask for"), Paragraph(answer.lead(plan)), advised] if advised else []


def overview(results: Results, plan: Plan) -> Document:
    """Return what a notebook shows of a study. It has no figures, so that it appears at once."""
    blocks: list[Block | None] = [
        *(tables.summary_table(results, basis) for basis in results.bases),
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


def _first_to_fix(results: Results) -> list[Block]:
    findings = top_findings(results, MAX_FINDINGS)
    # Without a breakdown there is nothing to fix, and the report says once what would give one.
    measured = any(m.ranks for steady in results.runs for m in steady.counted)
    losses = largest_losses(results, 1) if measured else None
    shown = [items for items in (findings, losses) if items]
    return [Heading("What to fix first"), *shown] if shown else []


def _capped(
    items: list[Item], most: int = MAX_LISTED, where: str = "listed in report.json"
) -> Items | None:
    """Return the first `most` items and a line on where the rest are, or None without items."""
    if len(items) > most:
        items = [*items[:most], Item(f"{len(items) - most:,} more are {where}.")]
    return Items(tuple(items)) if items else None
