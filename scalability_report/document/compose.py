"""Put the report's parts in order."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

from scalability_report.analysis.results import Results
from scalability_report.document import prose, tables
from scalability_report.document.model import (
    Block,
    Document,
    Heading,
    Item,
    Items,
    Paragraph,
    Picture,
)
from scalability_report.document.traffic import traffic_table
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
from scalability_report.wording import counted

#: Longer lists go on in report.json.
MAX_LISTED = 100


def compose(results: Results, charts: Sequence[Chart]) -> Document:
    def pictures(*names: str) -> list[Block]:
        return [Picture(c.name, c.caption) for c in charts if c.name.startswith(names)]

    def why_not(subject: str) -> list[Block]:
        return [
            Paragraph(w) for w in results.warnings if w.startswith(f"{subject} was not measured")
        ]

    traffic = traffic_table(results)
    notes = [Item(warning) for warning in results.warnings]
    excluded = [Item(f"{one.reason}.", f"{one.run}:") for one in results.excluded]
    blocks: list[Block | None] = [
        Heading("Summary"),
        Paragraph(prose.scope(results)),
        prose.headlines(results),
        *(tables.summary_table(results, basis) for basis in results.bases),
        *pictures(SPEEDUP),
        Heading("Efficiency and time"),
        *pictures(EFFICIENCY, TIME),
        tables.work_table(results),
        tables.sections_table(results),
        Heading("Energy and utilisation"),
        *why_not("Energy"),
        *pictures(ENERGY, UTILIZATION),
        tables.cpu_energy_table(results),
        Heading("Computation and communication"),
        *why_not("The computation fraction"),
        *pictures(COMMUNICATION, OTHER),
        *([Heading("Collectives")] if traffic or results.ceilings else []),
        *why_not("The time of collectives"),
        traffic,
        *pictures(BANDWIDTH, WAITING, LATENESS),
        Heading("Method"),
        prose.method(results),
        Heading("Hardware"),
        tables.hardware_table(results) or Paragraph("The source does not describe its hardware."),
        Heading("Notes and excluded runs"),
        _capped(notes) if notes else None,
        Paragraph("These runs were excluded:" if excluded else "No run was excluded."),
        _capped(excluded) if excluded else None,
    ]
    today = datetime.date.today()
    return Document(
        title=results.records.title,
        subtitle=f"Scalability report · {today.day} {today:%B %Y} · from {results.records.origin}",
        blocks=tuple(block for block in blocks if block is not None),
    )


def overview(results: Results) -> Document:
    """What a notebook shows of a study: no figures, so that it appears at once."""
    blocks: list[Block] = [
        prose.headlines(results),
        *(tables.summary_table(results, basis) for basis in results.bases),
    ]
    counts = [
        f"{counted(len(results.warnings), 'note')} in .warnings" * bool(results.warnings),
        f"{counted(len(results.excluded), 'run')} in .excluded" * bool(results.excluded),
    ]
    subtitle = " · ".join(filter(None, [f"From {results.records.origin}", *counts]))
    return Document(results.records.title, subtitle, tuple(blocks))


def _capped(items: list[Item]) -> Items:
    more = [Item(f"{len(items) - MAX_LISTED:,} more are listed in report.json.")]
    return Items(tuple(items if len(items) <= MAX_LISTED else items[:MAX_LISTED] + more))
