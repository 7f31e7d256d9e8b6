"""Put the proposal's parts in order."""

from __future__ import annotations

from pathlib import Path

from scalability_report.proposal import figure, sentences, tables
from scalability_report.proposal.budget import Budget
from scalability_report.proposal.notes import notes
from scalability_report.render.document import Block, Document, Heading, Paragraph, Picture
from scalability_report.render.ownership import PROPOSAL_FIGURES

_KIND = "Request for computing time"


def compose(budget: Budget) -> Document:
    """Return the proposal as a document, ready for any renderer."""
    plan, caption = budget.plan, figure.caption(budget)
    blocks: list[Block | None] = [
        Paragraph(sentences.request(budget)),
        Heading("Set-up"),
        Paragraph(plan.description) if plan.description else None,
        Paragraph(sentences.setup(budget)),
        Heading("Scaling"),
        tables.efficiency_table(budget),
        Picture(Path(PROPOSAL_FIGURES[0]).stem, caption) if caption else None,
        Heading("Why this size"),
        sentences.reasons(budget),
        Heading("Resources"),
        tables.time_table(budget),
        tables.request_table(budget),
        Heading("Assumptions and limits"),
        notes(budget),
    ]
    return Document(
        title=plan.title or budget.results.records.title,
        subtitle=" · ".join(filter(None, [_KIND, plan.authors])),
        blocks=tuple(filter(None, blocks)),
        authors=plan.authors,
        paper=plan.paper,
        footer=_KIND,
    )
