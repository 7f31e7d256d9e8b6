"""Choose which of a file's tables to read, and say why the others are left out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing, suggest
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.table import files
from scalability_report.sources.table.files import NoTableError
from scalability_report.sources.table.finding import FoundTable
from scalability_report.sources.table.layout import NoSpeedError, TableLayout, lay_out
from scalability_report.sources.table.stated import folded

_MAX_LISTED = 12


def choose_layouts(
    path: Path,
    tables: Sequence[FoundTable],
    options: ReadOptions,
    stated: Mapping[str, str],
    notes: dict[str, None],
) -> list[TableLayout]:
    """Return the layouts of the tables that hold results. Adds its remarks to `notes`."""
    listed = listing((table.described for table in tables), _MAX_LISTED)
    if options.table is not None and options.table > len(tables):
        raise InputError(f"{path} has no table {options.table}. It has {listed}.")
    chosen = [tables[options.table - 1]] if options.table else tables
    layouts: list[TableLayout] = []
    faults: list[tuple[FoundTable, InputError]] = []
    for table in chosen:
        where = f"{path}, sheet {table.grid.sheet}" if table.grid.sheet else str(path)
        pick = f"--table {table.number} " if len(tables) > 1 else ""
        where += f", {table.described}" if pick else ""
        try:
            parts = lay_out(where, table, stated, options.decimal, pick, len(chosen) == 1)
            if len(chosen) > 1 and _is_inference(table):
                raise InputError(f"{where} is about inference. To read it, add {pick.strip()}.")
            layouts += parts
        except InputError as error:
            faults.append((table, error))
        if sum(len(layout.rows) for layout in layouts) > files.MAX_ROWS:
            raise files.too_large(path, f"{files.MAX_ROWS:,} rows")
    if not layouts:
        error_of_likeliest = min((error for _, error in faults), key=_unlikeliness)
        if len(chosen) == 1:
            raise error_of_likeliest
        raise type(error_of_likeliest)(f"{error_of_likeliest} The file has {listed}.")
    remarks = [*_unmatched_columns(path, chosen, options)]
    remarks += [f"Not read: {error}" for _, error in faults if not _unlikeliness(error)]
    if others := [table.described for table, error in faults if _unlikeliness(error)]:
        remarks.append(f"No speed was found in {listing(others)}; --table N says more about one.")
    notes.update(dict.fromkeys(remarks))
    return layouts


def _unlikeliness(error: InputError) -> int:
    """Return 0 for a table that holds speeds, 1 for one that has only sizes, and 2 for others."""
    return 2 if isinstance(error, NoTableError) else int(isinstance(error, NoSpeedError))


def _is_inference(table: FoundTable) -> bool:
    """Return whether the nearest heading that names training or inference names only the latter."""
    for title in (table.title, *reversed(table.grid.outline.split(", "))):
        if named := set(re.findall("train|inference", title.casefold())):
            return named == {"inference"}
    return False


def _unmatched_columns(path: Path, tables: Sequence[FoundTable], options: ReadOptions) -> list[str]:
    """Return a remark for each `--column` that names no header here. It may suit another file."""
    texts = [header.text for table in tables for header in table.headers if header.text]
    known = set(map(folded, texts))
    return [
        f"{path.name} has no column “{text:.60}” for --column. {suggest(text, texts, 'columns')}"
        for _, text in options.columns
        if folded(text) not in known
    ]
