"""Find the table in a file: its sheet or separator, its header and its decimal mark."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing, suggest
from scalability_report.sources.table.cells import decimal_mark
from scalability_report.sources.table.columns import by_meaning, check_against_cells
from scalability_report.sources.table.files import Cell, CellGrid, NoTableError, read_grids
from scalability_report.sources.table.headers import SIZES, SPEEDS, ColumnHeader, read_header

HEADER_WITHIN_ROWS = 50

_UNIT = re.compile(r"[(\[]?([^\W\d]|[-/%:# ]){0,14}[)\]]?")
_NUMERIC = (
    *SPEEDS,
    "energy",
    "step_energy",
    "utilization",
    "computation_fraction",
    "mfu",
    "memory",
)


@dataclass(frozen=True)
class TableLayout:
    """The table that was found in a file: its columns, its data rows and its decimal mark."""

    #: The file and its sheet, as error messages name them.
    where: str
    headers: list[ColumnHeader]
    #: The recognised columns, by their meaning.
    columns: dict[str, ColumnHeader]
    rows: list[tuple[int, list[Cell]]]
    decimal: str | None
    #: Nothing in the cells shows that a comma is decimal; only the separator suggests it.
    comma_assumed: bool

    @property
    def is_summary(self) -> bool:
        """Whether it is a report's own summary.csv, in which nothing is left to infer."""
        return "baseline" in self.columns

    def having(self, *meanings: str) -> list[ColumnHeader]:
        """Return every column that has one of these meanings."""
        return [header for header in self.headers if header.meaning in meanings]


def find_layout(path: Path, data: bytes, sheet: str | None, decimal: str | None) -> TableLayout:
    """Read a file and return its table. Raises InputError if there is none, or it is ambiguous."""
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    grids = read_grids(path, data)
    if sheet is not None:
        names = [grid.sheet for grid in grids if grid.sheet]
        if sheet not in names:
            raise InputError(f"{path} has no sheet “{sheet}”. {suggest(sheet, names, 'sheets')}")
        grids = [grid for grid in grids if grid.sheet == sheet]
    candidates = [
        (grid, index, [read_header(i, str(cell)) for i, cell in enumerate(cells)])
        for grid in grids
        for index, (_, cells) in enumerate(grid.rows[:HEADER_WITHIN_ROWS])
    ]
    if not candidates:
        raise NoTableError(f"{path} is empty. It needs a header, such as world_size,epoch_time_s.")
    whole = [found for found in candidates if not _lacking(found[2])]
    if len(sheets := dict.fromkeys(grid.sheet for grid, _, _ in whole)) > 1:
        raise InputError(
            f"{path} has tables in the sheets {listing(sheets)}. Name one with --sheet."
        )
    grid, index, headers = max(
        whole or candidates,
        key=lambda found: (len({h.meaning for h in found[2]} - {None}), len(found[2])),
    )
    where = f"{path}, sheet {grid.sheet}" if grid.sheet else str(path)
    if lacking := _lacking(headers):
        found = listing((f"“{header.text:.40}”" for header in headers if header.text), 12)
        may_be_wide = len(lacking) == 1 and len(headers) > 2
        raise (NoTableError if len(lacking) > 1 else InputError)(
            f"{where} has no column for {' or for '.join(lacking)}. Row {grid.rows[index][0]} "
            f"has {found}."
            + (" With a column per strategy, move them into rows." if may_be_wide else "")
        )
    rows = [row for row in grid.rows[index + 1 :] if row[1] != grid.rows[index][1]]
    if rows and all(_UNIT.fullmatch(str(cell)) for cell in rows[0][1]):
        units = {i: str(cell).strip("()[]") for i, cell in enumerate(rows.pop(0)[1])}
        for i, header in enumerate(headers):
            unit = units.get(i, "").strip("-")
            if unit and not header.factor and header.meaning in _NUMERIC:
                headers[i] = read_header(i, f"{header.text} ({unit})")
                if headers[i].meaning is None:
                    raise InputError(f"{where}, column “{header.text}”: “{unit}” is no unit of it.")
    headers = check_against_cells(headers, [cells for _, cells in rows])
    if lacking := _lacking(headers):
        raise InputError(f"{where} has no column of numbers for {lacking[0]}.")
    columns = by_meaning(where, headers)
    _refuse_stacked_tables(where, grid, index, columns)
    if "gpus" in columns and "nodes" in columns and "world_size" not in columns:
        gpus, nodes = (
            {cells[columns[name].index] for _, cells in rows if columns[name].index < len(cells)}
            - {""}
            for name in ("gpus", "nodes")
        )
        if len(gpus) == 1 < len(nodes):
            raise InputError(
                f"{where}, column “{columns['gpus'].text}” stays the same while the nodes vary. "
                "Name it “GPUs per node” if it is that, or “world_size” if it is the total."
            )
    named = columns.get("strategy")
    if named and not any(
        cells[named.index : named.index + 1] not in ([], [""]) for _, cells in rows
    ):
        del columns["strategy"]
    places = [header.index for header in headers if header.meaning in _NUMERIC]
    numeric_cells = (cells[i] for _, cells in rows for i in places if i < len(cells))
    numbers = [  # Without the cells that hold prose.
        cell
        for cell in numeric_cells
        if isinstance(cell, str) and cell and not re.search(r"[^\W\d]{12}|\w \w+ \w", cell)
    ]
    marks = decimal_mark(numbers)
    # Where a comma is decimal, a spreadsheet separates with semicolons, and else with commas.
    usual = {";": ",", ",": "."}.get(grid.separator or "", ".")
    has_other = any(("." if usual == "," else ",") in text for text in numbers)
    assumed = not decimal and not marks and not has_other
    decimal = decimal or (marks.pop() if len(marks) == 1 else usual if assumed else None)
    has_comma = any("," in text for text in numbers)
    return TableLayout(where, headers, columns, rows, decimal, assumed and has_comma)


def _lacking(headers: list[ColumnHeader]) -> list[str]:
    """Return a description of each required column, size or speed, that the headers lack."""
    meanings = {header.meaning for header in headers}
    needs = {
        "the size (world_size, GPUs, workers or nodes)": (*SIZES, "dp"),
        "the speed (epoch_time_s, step_time_s or throughput)": SPEEDS,
    }
    return [need for need, some in needs.items() if meanings.isdisjoint(some)]


def _refuse_stacked_tables(
    where: str, grid: CellGrid, index: int, columns: dict[str, ColumnHeader]
) -> None:
    for (_, above), (number, cells) in itertools.pairwise(grid.rows[index + 1 :]):
        titled = cells == grid.rows[index][1] and sum(cell != "" for cell in above) == 1
        if titled and "strategy" not in columns:
            raise InputError(
                f"{where}, row {number} starts another table with its own title. Join the tables, "
                "with a column “strategy” that tells them apart."
            )
