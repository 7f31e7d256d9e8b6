"""Settle how one table is read: its columns' meanings, its units and its decimal mark."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing
from scalability_report.sources.table import captions
from scalability_report.sources.table.cells import decimal_mark, starts_with_number
from scalability_report.sources.table.columns import by_meaning, check_against_cells
from scalability_report.sources.table.files import Cell, NoTableError
from scalability_report.sources.table.finding import FoundTable
from scalability_report.sources.table.headers import SIZES, SPEEDS, ColumnHeader, read_header
from scalability_report.sources.table.stated import add_constants, column_flag, named_as
from scalability_report.sources.table.wide import Part, bare_columns, split_wide

_UNIT = re.compile(r"[(\[]?([^\W\d]|[-/%:# ]){0,14}[)\]]?")
_NUMERIC = (
    *SPEEDS,
    *(
        "energy",
        "step_energy",
        "run_energy",
        "utilization",
        "computation_fraction",
        "mfu",
        "memory",
    ),
    *("startup_time", "eval_time"),
)
_BANDWIDTH = re.compile(r"(?i)(?<![a-z])[gm]i?b(ps|[/_ ]s)|busbw|algbw|bandwidth")
_SIZE = "the size (world_size, GPUs, workers or nodes)"
_SPEED = "the speed (epoch_time_s, step_time_s or throughput)"


class NoSpeedError(InputError):
    """A table has sizes and no speed, as one of accuracies or of bandwidths has."""


@dataclass(frozen=True)
class TableLayout:
    """A table, or one part of a wide table: its columns, its data rows and its decimal mark."""

    #: The file and its sheet or table, as error messages name them.
    where: str
    table: FoundTable
    #: The strategy or size that this part of a wide table holds.
    part: str
    headers: list[ColumnHeader]
    #: The recognised columns, by their meaning.
    columns: dict[str, ColumnHeader]
    rows: list[tuple[int, list[Cell]]]
    decimal: str | None
    #: Remarks on how it is read.
    notes: tuple[str, ...]

    @property
    def is_summary(self) -> bool:
        """Whether it is a report's own summary.csv, in which nothing is left to infer."""
        return "baseline" in self.columns

    def having(self, *meanings: str | None) -> list[ColumnHeader]:
        """Return every column that has one of these meanings."""
        return [header for header in self.headers if header.meaning in meanings]


def lay_out(
    where: str,
    table: FoundTable,
    stated: Mapping[str, str],
    decimal: str | None,
    pick: str,
    is_alone: bool,
) -> list[TableLayout]:
    """Return a layout for each part of a table. Raises InputError if it leaves something open.

    `stated` holds the values of `--set`. `pick` is the option that selects this table, if needed,
    and `is_alone` says that no other table is read with it.
    """
    headers, rows = _with_units(where, table)
    values = [cells for _, cells in rows]
    caption, notes = captions.caption_of(table), []
    cells = next((v for key, v in stated.items() if read_header(0, key).meaning == "cells"), None)
    if cells and read_header(0, cells).meaning not in SPEEDS:
        raise InputError(
            f"--set cells needs a speed, such as samples/s or epoch_time_s, not “{cells:.40}”."
        )
    parts = split_wide(headers, values, cells)
    if _SPEED in _lacking(parts[0].headers) and len(bare_columns(headers, values)) > 1:
        cells = captions.speed_in(headers[0].text) or captions.speed_in(caption)
        parts = split_wide(headers, values, cells)
        notes.append(f"The cells of {table.described} are read as “{cells}”, as it is headed.")
    if len(parts) > 1:
        names = listing((f"“{part.name}”" for part in parts), 12)
        notes.append(f"The columns for {names} are each read as rows of their own.")
    layouts = []
    for part in parts:
        columns = _with_rate_unit(check_against_cells(part.headers, values), values, table, notes)
        facts = captions.facts_in(caption) if _lacking(columns) == [_SIZE] else {}
        # A --set that is given for several tables does not overrule the caption of one.
        columns = add_constants(columns, stated if is_alone else {})
        known, columns = len(columns), add_constants(columns, facts)
        if taken := [f"{header.text} = {header.constant}" for header in columns[known:]]:
            notes.append(
                f"The caption of table {table.number} (line {table.line}) is read as "
                f"{listing(taken)}. To correct that, add {pick}--set KEY=VALUE."
            )
        columns = add_constants(columns, stated)
        if lacking := _lacking(columns):
            raise _lack_error(where, table, lacking, values, pick)
        layouts.append(_layout(where, table, Part(part.name, columns), rows, decimal, notes))
    return layouts


def _with_rate_unit(
    headers: list[ColumnHeader], rows: list[list[Cell]], table: FoundTable, notes: list[str]
) -> list[ColumnHeader]:
    """Give a bare “Throughput” the unit that a column “Unit” or the caption names."""
    bare = [h for h in headers if h.meaning == "throughput" and not (h.factor or h.is_stated)]
    bare = [h for h in bare if re.fullmatch(r"(?i)throughput|speed", h.says.strip())]
    if not bare:
        return headers
    unit_columns = (h for h in headers if re.fullmatch(r"(?i)(throughput )?units?", h.text))
    named = {str(header.cell_in(cells)) for header in unit_columns for cells in rows} - {""}
    unit = min(named) if len(named) == 1 else None if named else captions.rate_above(table)
    if unit is None or read_header(0, unit).meaning not in ("throughput", "step_rate"):
        return headers
    notes.append(f"The column “{bare[0].text}” is read as “{unit}”.")
    return [named_as(unit, h.index, h.text) if h is bare[0] else h for h in headers]


def _with_units(
    where: str, table: FoundTable
) -> tuple[list[ColumnHeader], list[tuple[int, list[Cell]]]]:
    """Return a table's headers and data rows. A row of units joins the headers above it."""
    headers, rows = list(table.headers), table.rows
    if not (rows and all(_UNIT.fullmatch(str(cell)) for cell in rows[0][1])):
        return headers, rows
    units = [str(cell).strip("()[]").strip("-") for cell in rows[0][1]]
    if units[0] and not any(units[1:]) and headers[0].meaning not in _NUMERIC:
        return headers, rows  # It is the title of a section.
    for header, unit in zip(table.headers, units, strict=False):
        if unit and not header.factor and header.meaning in _NUMERIC:
            headers[header.index] = read_header(header.index, f"{header.says} ({unit})")
            if headers[header.index].meaning is None:
                raise InputError(f"{where}, column “{header.text}”: “{unit}” is no unit of it.")
        elif unit and header.meaning is None:
            headers[header.index] = read_header(header.index, f"{header.text} ({unit})")
    return headers, rows[1:]


def _layout(
    where: str,
    table: FoundTable,
    part: Part,
    rows: list[tuple[int, list[Cell]]],
    decimal: str | None,
    notes: list[str],
) -> TableLayout:
    columns = by_meaning(where, part.headers)

    def distinct(meaning: str) -> set[Cell]:
        return {columns[meaning].cell_in(cells) for _, cells in rows} - {""}

    has_both = "gpus" in columns and "nodes" in columns and "world_size" not in columns
    if has_both and len(distinct("gpus")) == 1 < len(distinct("nodes")):
        gpus = columns["gpus"]
        each = column_flag("gpus_per_node", gpus.text)
        each = f"--set gpus_per_node={gpus.constant}" if gpus.constant else each
        total = column_flag("world_size", gpus.text)
        raise InputError(
            f"{where}, column “{gpus.text}” stays the same while the nodes vary. If it is the "
            f"“GPUs per node”, add {each}; if it is the total, {total}."
        )
    if "strategy" in columns and not distinct("strategy"):
        del columns["strategy"]
    layout = TableLayout(where, table, part.name, part.headers, columns, rows, decimal, (*notes,))
    return layout if decimal else _with_decimal_mark(layout)


def _with_decimal_mark(layout: TableLayout) -> TableLayout:
    """Return the layout with the decimal mark that its cells prove or its separator suggests."""
    numeric, grid = layout.having(*_NUMERIC), layout.table.grid
    numbers = [  # Without the cells that hold prose.
        cell
        for cell in (header.cell_in(cells) for _, cells in layout.rows for header in numeric)
        if isinstance(cell, str) and cell and not re.search(r"[^\W\d]{12}|\w \w+ \w", cell)
    ]
    marks = decimal_mark(numbers)
    if not marks and grid.is_markdown:  # One person typed it all, so a speedup of 1.9 is evidence.
        everything = (str(cell) for _, cells in layout.rows for cell in cells)
        marks = decimal_mark(c for c in everything if re.fullmatch(r"[\d.,]+ ?[x×%]?", c)) - {","}
    # Where a comma is decimal, a spreadsheet separates with semicolons, and else with commas.
    usual, other = (",", ".") if grid.separator == ";" else (".", ",")
    if marks or any(other in text for text in numbers):
        return replace(layout, decimal=marks.pop() if len(marks) == 1 else None)
    if any("," in text for text in numbers):
        note = "Commas are read as decimal marks; --decimal . reads them as thousands."
        layout = replace(layout, notes=(*layout.notes, note))
    return replace(layout, decimal=usual)


def _lacking(headers: list[ColumnHeader]) -> list[str]:
    """Return a description of each required column, size or speed, that the headers lack."""
    meanings = {header.meaning for header in headers}
    needs = {_SIZE: (*SIZES, "dp"), _SPEED: SPEEDS}
    return [need for need, some in needs.items() if meanings.isdisjoint(some)]


def _lack_error(
    where: str, table: FoundTable, lacking: list[str], rows: list[list[Cell]], pick: str
) -> InputError:
    """Return the error for a table without a size or a speed, with the options that give one."""
    found = listing((f"“{header.text:.40}”" for header in table.headers if header.text), 12)
    message = f"{where} has no column for {' or for '.join(lacking)}. Row {table.line} has {found}."
    unknown = [h for h in table.headers if h.meaning is None and h.text]
    numeric = (h.text for h in unknown if any(starts_with_number(h.cell_in(r)) for r in rows))
    bare = bare_columns(table.headers, rows)
    example = next(numeric, "HEADER")[:60]
    if lacking == [_SPEED] and unknown and all(_BANDWIDTH.search(h.text) for h in unknown):
        return NoSpeedError(
            f"{message} Those are bandwidths, which do not say how fast training runs. To compare "
            "a study with its network, give --nccl-tests what that program printed."
        )
    if len(bare) > 1 and _SPEED in lacking:
        return InputError(
            f"{message} If each of {listing(f'“{h.text:.40}”' for h in bare)} holds a speed, say "
            f"which, as in {pick}--set cells=samples/s or --set cells=epoch_time_s. If one does, "
            f"name it, as in {column_flag('samples/s', example)}."
        )
    if lacking == [_SIZE]:
        return InputError(
            f"{message} If all rows ran on one size, give it, as in {pick}--set gpus=8. If a "
            f"column holds it, add {column_flag('gpus', example)}."
        )
    if lacking == [_SPEED]:
        return NoSpeedError(
            f"{message} If one of them is a speed, say which, as in {pick}"
            f"{column_flag('samples/s', example)} or {column_flag('epoch_time_s', example)}."
        )
    return NoTableError(
        f"{message} If it holds results, name its columns, as in {pick}--column gpus=HEADER "
        "--column samples/s=HEADER."
    )
