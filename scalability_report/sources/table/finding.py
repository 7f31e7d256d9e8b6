"""Find the tables among a file's cells: each one's header, rows and caption."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing, suggest
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.table.cells import starts_with_number
from scalability_report.sources.table.files import Cell, CellGrid, NoTableError, too_large
from scalability_report.sources.table.headers import SIZES, SPEEDS, ColumnHeader, size_in
from scalability_report.sources.table.stated import read_headers

HEADER_WITHIN_ROWS = 50
MAX_TABLES = 500
#: Below a table's header, so many cells of rows without numbers are tried as a further header.
_MAX_WORDED_CELLS = 50_000
#: A caption is cut to this many characters where it names a table.
_NAME_LENGTH = 70


@dataclass(frozen=True)
class FoundTable:
    """A header and the rows below it, before anything is known to be a result."""

    grid: CellGrid
    #: The header's line in the file.
    line: int
    headers: list[ColumnHeader]
    #: The words above the table that name it, such as a heading.
    title: str = ""
    rows: list[tuple[int, list[Cell]]] = field(default_factory=list)
    #: Its place among the file's tables, from 1.
    number: int = 1
    #: The title, made short and different from those of the file's other tables.
    name: str = ""

    @property
    def described(self) -> str:
        """The table as messages list it."""
        title = f", “{_shortened(self.title)}”" if self.title else ""
        return f"table {self.number} (line {self.line}{title})"


def find_tables(path: Path, grids: Sequence[CellGrid], options: ReadOptions) -> list[FoundTable]:
    """Return a file's tables in their order, from the way of reading it that makes most sense."""
    if options.sheet is not None:
        names = [grid.sheet for grid in grids if grid.sheet]
        if options.sheet not in names:
            hint = suggest(options.sheet, names, "sheets")
            raise InputError(f"{path} has no sheet “{options.sheet}”. {hint}")
        grids = [grid for grid in grids if grid.sheet == options.sheet]
    if sum(grid.is_markdown for grid in grids) > MAX_TABLES:
        raise too_large(path, f"{MAX_TABLES} tables")

    def headers_of(cells: list[Cell]) -> list[ColumnHeader]:
        return read_headers([str(cell) for cell in cells], options)

    readings = [_split(path, grid, headers_of) for grid in grids]
    markdown = [table for tables in readings for table in tables if table.grid.is_markdown]
    readings = [tables for tables in readings if tables and not tables[0].grid.is_markdown]
    readings = [markdown, *readings] if markdown else readings
    if not readings:
        fault = "holds no table" if any(grid.rows for grid in grids) else "is empty"
        raise NoTableError(f"{path} {fault}. It needs a header, such as world_size,epoch_time_s.")
    whole = [tables[0].grid.sheet for tables in readings if all(_kinds(tables[0].headers))]
    if len(sheets := dict.fromkeys(whole)) > 1:
        raise InputError(
            f"{path} has tables in the sheets {listing(sheets)}. Name one with --sheet."
        )
    tables = max(readings, key=_likelihood)
    uses = Counter(_shortened(table.title) for table in tables)
    return [
        replace(table, number=number, name=_name(_shortened(table.title), number, uses))
        for number, table in enumerate(tables, start=1)
    ]


def _likelihood(tables: Sequence[FoundTable]) -> tuple[tuple[int, int], bool, int]:
    """Return a key by which the best way to read a file is the greatest."""
    whole_rows = sum(
        len(cells) == len(table.headers) for table in tables for _, cells in table.rows
    )
    is_aligned = tables[0].grid.is_aligned
    sense = max(_sense(table.headers) for table in tables)
    return sense, not is_aligned, whole_rows if is_aligned else 0


def _name(title: str, number: int, uses: Counter[str]) -> str:
    if not title:
        return f"table {number}"
    return title if uses[title] == 1 else f"{title} (table {number})"


def _shortened(title: str) -> str:
    return title if len(title) <= _NAME_LENGTH else title[:_NAME_LENGTH].rpartition(" ")[0] + "…"


def _kinds(headers: Sequence[ColumnHeader]) -> tuple[bool, bool]:
    """Return whether the headers name a size, and whether they name a speed."""
    meanings = {header.meaning for header in headers}
    has_size = not meanings.isdisjoint((*SIZES, "dp")) or sum(map(_is_a_size, headers)) > 1
    return has_size, not meanings.isdisjoint(SPEEDS)


def _is_a_size(header: ColumnHeader) -> bool:
    return size_in(header.text) is not None


def _sense(headers: Sequence[ColumnHeader]) -> tuple[int, int]:
    """Return a key by which the likeliest header is the greatest."""
    return sum(_kinds(headers)), len({header.meaning for header in headers} - {None})


def _split(
    path: Path, grid: CellGrid, headers_of: Callable[[list[Cell]], list[ColumnHeader]]
) -> list[FoundTable]:
    """Return a grid's tables. Each further header starts one, since its columns may differ."""
    rows = grid.rows
    starts = [i for i in range(min(len(rows), HEADER_WITHIN_ROWS)) if _may_be_header(grid, i)]
    if not starts:
        return []
    read = {index: headers_of(rows[index][1]) for index in starts}
    best = max(starts, key=lambda index: _sense(read[index]))
    first = next(
        index
        for index in starts
        if index == best or (all(_kinds(read[index])) and _has_numbers_below(grid, index))
    )
    if len(rows) > 1 and not (all(_kinds(read[first])) or _has_numbers_below(grid, first)):
        read[first] = [ColumnHeader(header.index, header.text) for header in read[first]]  # Prose.
    title = grid.heading if grid.is_markdown else _title_above(grid, first)
    if re.match(r"(?i)tab(le|\.) ?\d", grid.paragraph) or not title:
        title = grid.paragraph
    tables = [FoundTable(grid, rows[first][0], read[first], title)]
    header_cells, worded_cells = rows[first][1], 0
    for index in range(first + 1, len(rows)):
        line, cells = rows[index]
        is_worded = _filled(cells) > 1 and not any(map(_is_value, cells))
        worded_cells += len(cells) if is_worded and cells != header_cells else 0
        if worded_cells > _MAX_WORDED_CELLS and not all(_kinds(read[first])):
            break
        if worded_cells > _MAX_WORDED_CELLS:
            raise too_large(path, f"{_MAX_WORDED_CELLS:,} cells in rows without a number")
        title = _title_above(grid, index) if is_worded else ""
        if cells == header_cells and not title:
            continue
        is_header = is_worded and _may_be_header(grid, index) and _has_numbers_below(grid, index)
        if not (is_header and any(_kinds(headers := headers_of(cells)))):
            tables[-1].rows.append((line, cells))
            continue
        if title and tables[-1].rows:
            tables[-1].rows.pop()
        tables.append(FoundTable(grid, line, headers, title))
        header_cells = cells
        if len(tables) > MAX_TABLES:
            raise too_large(path, f"{MAX_TABLES} tables")
    return tables


def _is_value(cell: Cell) -> bool:
    """Return whether a cell holds a number, and not a header such as “8 GPUs”."""
    return starts_with_number(cell) and size_in(str(cell)) is None


def _filled(cells: list[Cell]) -> int:
    return sum(cell != "" for cell in cells)


def _may_be_header(grid: CellGrid, index: int) -> bool:
    """Return whether a row can be a header. Any sentence splits at spaces, so they need proof."""
    if not grid.is_aligned:
        return True
    width, below = len(grid.rows[index][1]), grid.rows[index + 1 : index + 3]
    return width > 1 and any(
        len(cells) == width and 2 * sum(map(starts_with_number, cells)) >= width
        for _, cells in below
    )


def _has_numbers_below(grid: CellGrid, index: int) -> bool:
    """Return whether numbers follow a row, allowing for a row of units and a section's title."""
    below = (cells for _, cells in grid.rows[index + 1 : index + 4])
    return any(map(starts_with_number, itertools.chain.from_iterable(below)))


def _title_above(grid: CellGrid, index: int) -> str:
    """Return the row above a header if it is a title, which fills one cell."""
    above = [cell for cell in grid.rows[index - 1][1] if cell != ""] if index else []
    is_title = len(above) == 1 or (grid.is_aligned and not any(map(_is_value, above[:1])))
    return " ".join(map(str, above)).strip("#: ") if is_title else ""
