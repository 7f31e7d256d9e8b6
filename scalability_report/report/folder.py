"""Write a whole report into a folder, or leave the folder as it was."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from scalability_profiling.shared.forking import forkable_cores, forked_map
from scalability_profiling.shared.wording import printable
from scalability_report.analysis.plan import Plan
from scalability_report.analysis.results import Results
from scalability_report.figures.charts import Chart, plan_charts
from scalability_report.figures.communication import plan_communication_charts
from scalability_report.figures.fonts import choose_fonts
from scalability_report.figures.layouts import plan_layout_charts
from scalability_report.figures.losses import plan_loss_charts
from scalability_report.figures.planning import plan_planning_charts
from scalability_report.figures.style import save, styled
from scalability_report.figures.timing import plan_timing_charts
from scalability_report.render import ownership
from scalability_report.render.html import write_html
from scalability_report.render.latex import tables_as_latex
from scalability_report.render.markdown import tables_as_markdown
from scalability_report.render.staging import staging, swap_in
from scalability_report.report import export
from scalability_report.report.compose import compose, verdict


@dataclass(frozen=True)
class Report:
    """What `Study.report` wrote."""

    pdf: Path
    html: Path
    files: tuple[Path, ...]
    warnings: tuple[str, ...]
    #: The recommendation and the costliest findings, as plain text.
    verdict: str = field(default="", repr=False)
    #: The MLflow run that holds the files, if they were published.
    run_id: str | None = None
    #: Those of `warnings` that are about forecasts.
    forecast_warnings: tuple[str, ...] = field(default=(), repr=False)


def write_report(
    results: Results, plan: Plan, folder: Path, formats: list[str], title: str, authors: str
) -> Report:
    """Write the documents, and the figures in each of `formats`, into `folder`: all or none."""
    from scalability_report.render.pdf import write_pdf  # Late: it loads the typesetter.

    inputs = results.records.files
    ownership.check_replaceable(folder, ownership.DOCUMENTS, inputs)  # Before the slow drawing.
    results = replace(results, warnings=tuple(dict.fromkeys([*plan.warnings, *results.warnings])))
    whole_plan, plan = plan, replace(plan, parts=plan.parts[: -len(results.unshown) or None])
    charts = [
        *plan_planning_charts(plan),
        *plan_charts(results),
        *plan_layout_charts(results),
        *plan_loss_charts(results),
        *plan_timing_charts(results),
        *plan_communication_charts(results),
    ]
    document = compose(results, plan, charts, title, authors)
    fonts = choose_fonts(map(printable, document.texts()))
    if fonts.warning:
        results = replace(results, warnings=(*results.warnings, fonts.warning))
        document = compose(results, plan, charts, title, authors)
    figures = [f"{chart.name}.{suffix}" for chart in charts for suffix in formats]

    def draw(chart: Chart) -> None:
        suffixes = dict.fromkeys([*formats, "svg"])
        save(chart.draw()[0], [stage / f"{chart.name}.{suffix}" for suffix in suffixes])

    with staging(folder) as stage:
        with styled(fonts):
            list(forked_map(draw, charts, forkable_cores()))
        write_pdf(
            compose(results, plan, charts, title, authors, brief=True),
            fonts,
            stage,
            stage / "report.pdf",
        )
        write_html(document, stage, stage / "report.html")
        export.write_csv(export.point_rows(results), stage / "summary.csv")
        (stage / "tables.md").write_text(tables_as_markdown(document), "utf-8")
        (stage / "tables.tex").write_text(tables_as_latex(document), "utf-8")
        names = [*ownership.DOCUMENTS, *figures]
        others = (name for name in names if name != "report.json")
        digests = {name: ownership.digest((stage / name).read_bytes()) for name in others}
        export.write_json(results, whole_plan, figures, digests, stage / "report.json")
        # An earlier figure that the new report lacks would pass for one of its own.
        swap_in(stage, folder, names, ownership.earlier_figures(folder), inputs)
    return Report(
        pdf=folder / "report.pdf",
        html=folder / "report.html",
        files=tuple(folder / name for name in names),
        warnings=results.warnings,
        forecast_warnings=plan.forecast_warnings,
        verdict=verdict(results, plan),
    )
