"""Read a file's cells, whatever its encoding, separator or format."""

from __future__ import annotations

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_report.decoding import decode_table

MAX_FILE_BYTES = 20 * 2**20
MAX_UNPACKED_BYTES = 100 * 2**20
MAX_ROWS = 50_000
MAX_COLUMNS = 1000
#: Empty cells and quoted text count too. A spreadsheet pads a row to at most 16,384 cells.
MAX_SEPARATORS_PER_ROW = 100_000
#: A file may have this many lines for each allowed row, since empty lines are not rows.
_MAX_LINES_PER_ROW = 25

_MARKDOWN_RULE = re.compile(r"[\s:=-]*|```\w*")

#: Only a spreadsheet has cells that are not text.
Cell = str | float | datetime.timedelta


class NoTableError(InputError):
    """A file holds nothing that looks like a table of results."""


@dataclass(frozen=True)
class CellGrid:
    """One way to read the file: a sheet, or the text split at one separator."""

    #: Each row that is not empty, with its number as an editor shows it.
    rows: list[tuple[int, list[Cell]]]
    separator: str | None = None
    sheet: str | None = None


def read_grids(path: Path, data: bytes) -> list[CellGrid]:
    """Return a grid for each sheet of an .xlsx file, or for each separator that a text file has."""
    if len(data) > MAX_FILE_BYTES:
        raise _too_large(path, f"{MAX_FILE_BYTES // 2**20} MiB")
    if data.startswith(b"PK\x03\x04"):
        return _sheets(path, data)
    text = decode_table(data)
    # Misread UTF-16 has NULs, or U+0A00, which is a line feed with its bytes swapped.
    if data.startswith((b"\xd0\xcf\x11\xe0", b"%PDF", b"\x1f\x8b")) or re.search(
        "[\0\u0a00]", text
    ):
        raise InputError(
            f"{path} is neither text nor an .xlsx file, or its encoding cannot be told, as with "
            "UTF-16 that has no byte order mark. Save it as CSV in UTF-8, or as .xlsx."
        )
    if max(text.count("\n"), text.count("\r")) > _MAX_LINES_PER_ROW * MAX_ROWS:
        raise _too_large(path, f"{MAX_ROWS:,} rows")
    grids, faults = [], []
    for separator in [one for one in ",;\t|" if one in text] or [","]:
        try:
            grids.append(CellGrid(_kept(path, _split(path, text, separator)), separator))
        except csv.Error as error:
            faults.append(error)
    if not grids:
        raise InputError(f"{path} is not a table ({faults[0]}). Check its quotation marks.")
    return grids


def _split(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[Cell]]]:
    number, separators = 1, 0

    def lines() -> Iterator[str]:
        """Refuse a row before the CSV reader makes an object of each of its cells."""
        nonlocal separators
        for line in io.StringIO(text, newline=""):
            separators += line.count(separator)
            if separators > MAX_SEPARATORS_PER_ROW:
                raise InputError(
                    f"{path}: row {number} is over the limit of {MAX_SEPARATORS_PER_ROW:,} "
                    f"separators. Keep one row for each run, with at most {MAX_COLUMNS:,} columns."
                )
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if not any(cells[MAX_COLUMNS:]):
            del cells[MAX_COLUMNS:]
        if any(cells) and not all(_MARKDOWN_RULE.fullmatch(cell) for cell in cells):
            yield number, [*cells]
        number, separators = reader.line_num + 1, 0


def _kept(path: Path, rows: Iterator[tuple[int, list[Cell]]]) -> list[tuple[int, list[Cell]]]:
    """Return the rows that are not empty, with their cells stripped. Refuses too large a table."""
    kept = []
    for number, cells in rows:
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        if any(cell != "" for cell in cells):
            kept.append((number, cells))
        if len(kept) > MAX_ROWS:
            raise _too_large(path, f"{MAX_ROWS:,} rows")
        if any(cell != "" for cell in cells[MAX_COLUMNS:]):
            raise _too_large(path, f"{MAX_COLUMNS:,} columns")
    return kept


def _sheets(path: Path, data: bytes) -> list[CellGrid]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _too_large(path, f"{MAX_UNPACKED_BYTES // 2**20} MiB when unpacked")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it does not know.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            grids = []
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some writers state the wrong ones.
                rows = ([_cell(c.value, c.number_format) for c in row] for row in sheet.iter_rows())
                grids.append(CellGrid(_kept(path, enumerate(rows, start=1)), sheet=sheet.title))
            return grids
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise InputError(
            f"{path} is not a readable .xlsx file ({describe_error(error)}). Save it again as "
            ".xlsx or CSV."
        ) from None


def _cell(value: object, shown_as: str | None) -> Cell:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        if "s" not in (shown_as or "s").lower():
            # Typing 1:30 gives an hour and a half, whatever was meant. Let the header decide.
            minutes = round(value.total_seconds() / 60)
            return f"{minutes // 60}:{minutes % 60:02}"
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        if unit := re.search(r'" ?([A-Za-z]+)"$', shown_as or ""):
            return f"{value:.15e} {unit[1]}"
        return f"{value * 100:.6f}%" if "%" in (shown_as or "") else float(value)
    return "" if value is None else str(value)


def _too_large(path: Path, limit: str) -> InputError:
    return InputError(f"{path} is over the limit of {limit}. Keep one row for each run.")
