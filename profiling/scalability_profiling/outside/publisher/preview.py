"""Summarise a job on one small page, since MLflow cannot show its Parquet tables.

The page is HTML because MLflow 2 and 3 both render that, and escaping it leaves nothing of a user's
text to be read as markup. It has no script and loads nothing.
"""

from __future__ import annotations

import html
from collections.abc import Sequence

from scalability_profiling.outside.publisher.description import (
    LONGEST_NAME,
    describe_job,
    one_line,
)
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.periods import Period
from scalability_profiling.shared.job.steady import SteadyFigures, steady_figures
from scalability_profiling.shared.job.summary import JobSummary
from scalability_profiling.shared.wording import number

PREVIEW_NAME = "scalability-summary.html"

# With these limits the page stays under 64 KiB, whatever the job's length and names.
_MOST_EPOCHS = 50
_MOST_SECTIONS = 10
_MOST_WARNINGS = 10
_LONGEST_WARNING = 400

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; margin: 16px 24px;
  max-width: 50em; overflow-wrap: anywhere }
h1 { font-size: 20px }
h2 { font-size: 16px; margin: 24px 0 4px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 24px 3px 0; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
</style>"""

#: A table's cell: text, a figure, or None for one that was not measured.
_Cell = str | float | None


def preview(job: Job, summary: JobSummary) -> bytes:
    """Return the job's page as HTML in UTF-8. The same job always gives the same bytes."""
    name = _escaped(job.info.run_name)
    parts = [
        _HEAD,
        f"<title>{name}</title>",
        f"<h1>{name}</h1>",
        f"<p>{describe_job(job, summary, escape=_escaped)}</p>",
    ]
    if steady := steady_figures(summary):
        parts += _steady(steady, summary.has_epochs)
        parts += _epochs(summary, steady) if summary.has_epochs else []
    else:
        parts.append("<p>No epoch or step was timed.</p>")
    parts += [*_sections(summary), *_warnings(summary)]
    parts.append(
        "<p>The folder <code>scalability</code> holds every rank's measurements. "
        "<code>scalability report</code> reads them, and compares this run with the others.</p>"
    )
    return "\n".join([*parts, "</html>\n"]).encode()


def _steady(steady: SteadyFigures, has_epochs: bool) -> list[str]:
    figures = {
        "Time per epoch (s)": steady.time_s if has_epochs else None,
        "Time per step (s)": steady.step_time_s,
        "Samples per second": steady.samples_per_s,
        f"GPU energy per {'epoch' if has_epochs else 'step'} (Wh)": steady.energy_wh,
    }
    known = {"throughput": steady.samples_per_s, "GPU energy": steady.energy_wh}
    unknown = ", ".join(name for name, value in known.items() if value is None)
    return [
        "<h2>Steady figures</h2>",
        _table(list(figures), [list(figures.values())]),
        *([f"<p>Not measured: {unknown}.</p>"] if unknown else []),
    ]


def _epochs(summary: JobSummary, steady: SteadyFigures) -> list[str]:
    def use(epoch: Period) -> str:
        if any(epoch is counted for counted in steady.counted):
            return "yes"
        if epoch is not summary.periods[0]:
            return "no, mostly profiled"
        return "its settled steps" if len(summary.periods) == 1 else "no, warm-up"

    shown = summary.periods[:_MOST_EPOCHS]
    rows: list[list[_Cell]] = [
        [
            str(epoch.number),
            f"{epoch.steps:,} of {epoch.full_steps:,}" if epoch.full_steps else None,
            epoch.full_time_s,
            epoch.data_loading_s,
            epoch.full_energy_wh,
            use(epoch),
        ]
        for epoch in shown
    ]
    headers = ["Epoch", "Steps run", "Time (s)", "Data loading (s)", "GPU energy (Wh)", "Counted"]
    parts = ["<h2>Epochs</h2>", _table(headers, rows)]
    if any(epoch.full_steps > epoch.steps for epoch in shown):
        parts.append("<p>An epoch that was cut short is scaled up to all its steps.</p>")
    return parts + _truncation_note(len(summary.periods), _MOST_EPOCHS)


def _sections(summary: JobSummary) -> list[str]:
    rows: list[list[_Cell]] = [
        [section.name, f"{section.calls:,}", section.total_s]
        for section in summary.sections[:_MOST_SECTIONS]
    ]
    if not rows:
        return []
    table = _table(["Section", "Calls", "Total on the slowest rank (s)"], rows)
    return ["<h2>Sections</h2>", table, *_truncation_note(len(summary.sections), _MOST_SECTIONS)]


def _warnings(summary: JobSummary) -> list[str]:
    shown = summary.warnings[:_MOST_WARNINGS]
    if not shown:
        return []
    items = "".join(f"<li>{_escaped(warning, _LONGEST_WARNING)}</li>" for warning in shown)
    return [
        "<h2>Warnings</h2>",
        f"<ul>{items}</ul>",
        *_truncation_note(len(summary.warnings), _MOST_WARNINGS),
    ]


def _truncation_note(count: int, most: int) -> list[str]:
    return [f"<p>These are the first {most} of {count:,}.</p>"] if count > most else []


def _table(headers: Sequence[str], rows: Sequence[Sequence[_Cell]]) -> str:
    """Return a table without the columns in which nothing was measured."""
    kept = [i for i in range(len(headers)) if any(row[i] is not None for row in rows)]
    lines = ["".join(f"<th>{headers[i]}</th>" for i in kept)]
    lines += ["".join(f"<td>{_cell(row[i])}</td>" for i in kept) for row in rows]
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _cell(value: _Cell) -> str:
    return _escaped(value) if isinstance(value, str) else number(value)


def _escaped(text: str, longest: int = LONGEST_NAME) -> str:
    return html.escape(one_line(text, longest))
