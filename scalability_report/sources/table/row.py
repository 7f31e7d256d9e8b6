"""Read a row's cells by their meaning. An error names the row and the column."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from typing import TypeVar

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import unguard_formula
from scalability_report.sources.table import cells
from scalability_report.sources.table.cells import CellError, DoubtError
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import ColumnHeader, is_no_setting
from scalability_report.sources.table.layout import TableLayout
from scalability_report.sources.table.stated import column_flag

T = TypeVar("T")
#: A column, by its meaning or, where several have one meaning, by its header.
Column = str | ColumnHeader


class RowError(InputError):
    """A fault in one row, which is left out for it while the others are read."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        #: The fault as the reason of an exclusion.
        self.reason = reason


class Row:
    """One data row, whose cells are looked up by their column's meaning, such as "epoch_time"."""

    def __init__(
        self, layout: TableLayout, number: int, values: list[Cell], notes: dict[str, None]
    ) -> None:
        self.layout = layout
        self.columns = layout.columns
        self.mark = layout.decimal
        self.values = values
        self._notes = notes
        self.name = f"row {number}, {layout.part}" if layout.part else f"row {number}"
        #: The title of the rows that this one stands among, in a table with sections.
        self.section = ""
        self.first_text = next(str(value) for value in values if value != "")

    def fraction(self, cell: Cell) -> float:
        value = cells.measure(cell, self.mark, {"%": 0.01}, 1)
        if not 0 <= value <= 1:
            raise CellError("must be from 0 to 1, or have a % sign")
        return value

    def plain(self, cell: Cell) -> float:
        """Return the absolute value of a cell's number, ignoring any unit."""
        return abs(cells.quantity(cell, self.mark)[0])

    def count(self, meaning: str) -> int | None:
        return self.read(meaning, lambda cell: cells.count(cell, self.mark))

    def flag(self, meaning: str) -> bool:
        return self.text(meaning).casefold() not in ("", "false", "no", "0", "falsch", "faux")

    def text(self, meaning: Column) -> str:
        cell = self.cell(meaning)
        text = f"{cell:.12g}" if isinstance(cell, float) else str(cell)
        return unguard_formula(unicodedata.normalize("NFC", text))

    def has(self, meaning: Column) -> bool:
        return not cells.is_missing(self.cell(meaning))

    def is_bare(self, meaning: Column) -> bool:
        """Return whether the cell holds a number without a unit."""
        return bool(re.fullmatch(r"[-+\d.,eE ]+", str(self.cell(meaning))))

    def cell(self, meaning: Column) -> Cell:
        header = self.columns.get(meaning) if isinstance(meaning, str) else meaning
        return header.cell_in(self.values) if header else ""

    def unknown_columns(self) -> list[ColumnHeader]:
        """Return the columns that are not understood, and may be settings."""
        unknown = self.layout.having(None, "other_strategy")
        strategy = self.columns.get("strategy")
        return [
            header
            for header in unknown
            if header is not strategy and not is_no_setting(header.text, self._is_word(header))
        ]

    def _is_word(self, header: ColumnHeader) -> bool:
        return self.has(header) and self.text(header)[:1].isalpha()

    def read(self, meaning: Column, parse: Callable[[Cell], T]) -> T | None:
        """Return the parsed cell, or None if its value is missing."""
        try:
            return parse(self.cell(meaning)) if self.has(meaning) else None
        except CellError as error:
            header = self.columns[meaning] if isinstance(meaning, str) else meaning
            fault = self.error(header, str(error))
            if isinstance(error, DoubtError) or header.constant is not None:
                raise InputError(str(fault)) from None
            raise fault from None

    def error(self, header: ColumnHeader, fault: str) -> RowError:
        """Return an error that names the cell. `fault` completes a sentence about that cell."""
        cell = self.cell(header)
        text = f"{cell:g}" if isinstance(cell, float) else f"{cell!s:.40}"
        shown = f"“{text}”" if text else "the cell"
        reason = f"column “{header.text}”: {shown} {fault}"
        return RowError(f"{self.layout.where}, {self.name}, {reason}.", f"in {reason}")

    def note_seconds(self, header: ColumnHeader) -> None:
        """Say that a column of times has no unit, and how to give it one."""
        self.note(
            f"The column “{header.text}” names no unit, and is read as seconds. For minutes, add "
            f"{column_flag(f'{header.meaning}_min', header.text)}."
        )

    def note(self, text: str) -> None:
        """Add a remark on how the table was read, unless another row has made it already."""
        self._notes[text] = None
