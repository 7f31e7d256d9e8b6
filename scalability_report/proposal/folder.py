"""Write a whole proposal into a folder, or leave the folder as it was."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from scalability_profiling.shared.wording import listing, printable
from scalability_report.analysis.cautions import not_measured
from scalability_report.figures.fonts import Fonts, choose_fonts
from scalability_report.figures.style import save, styled
from scalability_report.proposal import figure
from scalability_report.proposal.budget import Budget
from scalability_report.proposal.compose import compose
from scalability_report.proposal.export import write_json
from scalability_report.proposal.notes import unmeasured
from scalability_report.proposal.sentences import lacks_gpu_model
from scalability_report.proposal.source import in_plan_words
from scalability_report.proposal.words import full_size
from scalability_report.render.document import Document
from scalability_report.render.html import write_html
from scalability_report.render.latex import document_as_latex
from scalability_report.render.markdown import document_as_markdown
from scalability_report.render.ownership import (
    PROPOSAL_DOCUMENTS,
    PROPOSAL_FIGURES,
    check_replaceable,
    digest,
)
from scalability_report.render.pdf import count_pages, write_pdf
from scalability_report.render.staging import staging, swap_in
from scalability_report.sources.table.jobs import COUNTS_NODES

#: What calls allow for the technical part of a proposal.
MAX_PAGES = 2
#: The key of a plan that states each of a run's overheads.
_OVERHEAD_KEYS = {
    "start-up": "startup_s",
    "validation": "validation_s",
    "checkpoints": "checkpoint_s",
}
#: The sizes of text in points that are tried in turn, each with the pages that it must fit. A few
#: lines are not left alone on a second page, and text below 8 points is hard to read.
_FITS = ((10, 1), (9.5, 1), *((size_pt, MAX_PAGES) for size_pt in (10.5, 10, 9.5, 9, 8.5, 8)))


@dataclass(frozen=True)
class Written:
    """What `write_proposal` wrote."""

    pdf: Path
    #: For the applicant, who should read them before handing the proposal in.
    warnings: tuple[str, ...]


def write_proposal(budget: Budget, folder: Path) -> Written:
    """Write the five documents and the figure into `folder`: all of them, or none."""
    inputs = [*budget.results.records.files, *filter(None, [budget.plan.table.file])]
    figures = PROPOSAL_FIGURES if figure.caption(budget) else ()
    names = [*PROPOSAL_DOCUMENTS, *figures]
    check_replaceable(folder, names, inputs)  # Before the slow drawing.
    document = compose(budget)
    fonts = choose_fonts(map(printable, document.texts()))
    warnings = [*_warnings(budget), *filter(None, [fonts.warning])]
    with staging(folder) as stage:
        if figures:
            paths = [stage / name for name in figures]
            with styled(fonts):
                save(figure.draw(budget), [*paths, paths[0].with_suffix(".svg")])
        document, pages = _typeset(document, fonts, stage)
        if pages > MAX_PAGES:
            warnings.append(
                f"The proposal takes {pages} pages. For {MAX_PAGES}, join kinds of run, or shorten "
                "their names or the description."
            )
        write_html(document, stage, stage / "proposal.html")
        (stage / "proposal.md").write_text(document_as_markdown(document), "utf-8")
        (stage / "proposal.tex").write_text(document_as_latex(document), "utf-8")
        digests = {n: digest((stage / n).read_bytes()) for n in names if n != "proposal.json"}
        write_json(budget, warnings, digests, stage / "proposal.json")
        swap_in(stage, folder, names, list(PROPOSAL_FIGURES), inputs)
    return Written(folder / "proposal.pdf", tuple(warnings))


def _typeset(document: Document, fonts: Fonts, stage: Path) -> tuple[Document, int]:
    """Write the PDF in the largest text that fits. Return the document as set, and its pages."""
    target = stage / "proposal.pdf"
    for size_pt, most in _FITS:
        document = replace(document, compact_pt=size_pt)
        write_pdf(document, fonts, stage, target)
        if (pages := count_pages(target)) <= most:
            break
    return document, pages


def _warnings(budget: Budget) -> Iterator[str]:
    """Yield what the applicant should check or could mend. The page says what a reader needs."""
    if lacking := " ".join(unmeasured(budget)):
        keys = [
            key
            for name, key in _OVERHEAD_KEYS.items()
            if any(row.time.overheads[name] is None for row in budget.rows)
        ]
        yield (
            f"{lacking} The total leaves that out. Under [[runs]], give {listing(keys)}, with 0 "
            "for what your runs do not have."
        )
    if lacks_gpu_model(budget):
        remedy = "Name it in the plan's description."
        if budget.plan.table.get("source"):
            remedy = 'Above the first [[runs]], name it as in set = { gpu_model = "H100" }.'
        yield f"The source names no GPU model, which a committee will ask for. {remedy}"
    for row in budget.rows:
        kind, part = row.kind, row.sizing.part
        if kind.workers and part.series.in_nodes:
            yield f"{kind.name}: the source counts nodes, so workers means {full_size(row)}."
        if row.time.lacks_checkpoints:
            yield (
                f"{kind.name}: a run takes {row.time.jobs:,} jobs, and so needs checkpoints. Give "
                "checkpoint_s and checkpoint_every."
            )
        if part.advice and part.advice.doubts and not kind.workers:
            yield f"{kind.name}: the size is inconclusive. `scalability report` says what to run."
        if part.rival and not kind.workers:
            yield (
                f"{kind.name}: {part.rival.series.label} at size {part.rival.point.world_size:,} "
                "does the same work in no more time and at no more cost."
            )
        yield from (f"{kind.name}: {text}" for text in row.sizing.forecast_warnings)
    # A proposal shows no computation fraction, and says itself where energy is lacking.
    elsewhere = {gap.sentence for gap in not_measured(budget.results.runs)}
    for text in budget.results.warnings:
        if text not in elsewhere and not text.endswith(COUNTS_NODES):  # The plan has its own key.
            yield in_plan_words(text)
