"""Keep rows apart that differ in a column which is not understood, and never average them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing
from scalability_report.model import Exclusion, Run
from scalability_report.sources.table.headers import LABEL, SETTING, ColumnHeader
from scalability_report.sources.table.names import words_for
from scalability_report.sources.table.repeats import job_of, series_of
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.stated import column_flag, folded

#: Columns that only a layout holds. In a run that has none, nothing else tells of them.
_OF_A_LAYOUT = ("tp", "pp", "cp", "ep", "accumulation")
_MODEL_SHAPE = re.compile(
    r"(?i)(?<![a-z])(heads?|width|depth|dim|experts?|hidden|ffn|param\w*|vocab\w*|resolution|model)"
    r"(?![a-z])"
)
_MODEL_SIZE = re.compile(r"[\d.]+ ?B")


def settings_of(row: Row) -> dict[str, str]:
    """Return the cells that may be settings and have no field in a run, by their headers."""
    if row.layout.is_summary:
        return {}
    columns = [*row.unknown_columns(), *row.layout.having(LABEL, SETTING, "nodes")]
    return {header.text: row.text(header) for header in columns if row.has(header)}


def separate_unknown(
    found: Mapping[Row, Run | Exclusion],
) -> tuple[dict[Row, Run | Exclusion], set[str]]:
    """Add to each workload the unknown columns that tell its rows apart, and return their headers.

    Raises InputError for a column that may as well be a measurement or an id as a setting.
    """
    runs = {row: run for row, run in found.items() if isinstance(run, Run)}
    cells: dict[str, dict[Row, ColumnHeader]] = {}
    for row, run in found.items():
        layout = run.facts.layout if isinstance(run, Run) else run.layout
        unheld = [] if layout else row.layout.having(*_OF_A_LAYOUT)
        for header in () if row.layout.is_summary else (*row.unknown_columns(), *unheld):
            cells.setdefault(folded(header.text), {})[row] = header
    jobs = _numbered({row: _point(run) for row, run in runs.items()})
    series = _numbered({row: series_of(run) for row, run in runs.items()})
    labels: dict[Row, list[str]] = {row: [] for row in found}
    parting: set[str] = set()
    for headers in cells.values():
        values = {row: row.text(header) for row, header in headers.items() if row in runs}
        if values and _is_label(headers, values, runs, jobs, series):
            for row, header in headers.items():
                labels[row].append(words_for(row, header))
                parting.add(header.text)
            jobs = _numbered({row: (job, values.get(row)) for row, job in jobs.items()})
            series = _numbered({row: (one, values.get(row)) for row, one in series.items()})
    labelled = {
        row: replace(item, workload=", ".join(filter(None, [item.workload, *labels[row]])))
        if any(labels[row])
        else item
        for row, item in found.items()
    }
    return labelled, parting


def _point(run: Run) -> Hashable:
    """Return what is the same for rows that would be averaged."""
    job = job_of(replace(run, facts=replace(run.facts, nodes=None)))
    return job, run.settled and run.settled.number


def _numbered(keys: Mapping[Row, Hashable]) -> dict[Row, int]:
    numbers: dict[Hashable, int] = {}
    return {row: numbers.setdefault(key, len(numbers)) for row, key in keys.items()}


def _varies(values: Mapping[Row, str], groups: Mapping[Row, int]) -> bool:
    """Return whether two rows of one group have different values."""
    first: dict[int, str] = {}
    return any(first.setdefault(groups[row], v) != v for row, v in values.items())


def _is_label(
    headers: Mapping[Row, ColumnHeader],
    values: Mapping[Row, str],
    runs: Mapping[Row, Run],
    jobs: Mapping[Row, int],
    series: Mapping[Row, int],
) -> bool:
    """Return whether a column separates series, and leave a note if it may matter."""
    row = next(iter(values))
    header = headers[row]
    if not _varies(values, series):
        return False
    shown = listing((f"“{value:.20}”" for value in dict.fromkeys(values.values())), 4)
    ignore, label = column_flag("ignore", header.text), column_flag("label", header.text)
    is_of_model = _MODEL_SHAPE.search(header.text) or all(
        map(_MODEL_SIZE.fullmatch, values.values())
    )
    if not (is_of_model or _varies(values, jobs)):
        if header.meaning is None and "epoch" not in row.columns:
            row.note(
                f"The column “{header.text}” is not understood, and changes from size to size "
                f"({shown}). Speedups hold only if the work stays comparable. If it does not, add "
                f"{label}; if it does, {ignore}."
            )
        return False
    sizes = {runs[one].world_size for one in values}
    pairs = {(value, runs[one].world_size) for one, value in values.items()}
    if not is_of_model and len(sizes) > 1 and len(pairs) == len(set(values.values())):
        raise InputError(
            f"{row.layout.where}, column “{header.text}” differs between rows of one size "
            f"({shown}), and no value comes at two sizes. If it is a result or an id, add "
            f"{ignore}. If such rows must be kept apart, add {label}."
        )
    row.note(
        f"Rows that differ in “{header.text}” ({shown}) are kept apart. If it has no bearing on "
        f"the speed, add {ignore}."
    )
    return True
