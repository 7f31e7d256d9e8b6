"""Read a file's cells, whatever its encoding, separator or format."""

from __future__ import annotations

import contextlib
import csv
import datetime
import io
import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import pandas as pd

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_report.decoding import decode_table
from scalability_report.sources.table.markdown import markdown_tables

MAX_FILE_BYTES = 20 * 2**20
MAX_UNPACKED_BYTES = 100 * 2**20
MAX_ROWS = 50_000
MAX_COLUMNS = 1000
#: Empty cells and quoted text count too. A spreadsheet pads a row to at most 16,384 cells.
MAX_SEPARATORS_PER_ROW = 100_000
#: A file may have this many lines for each allowed row, since empty lines are not rows.
_MAX_LINES_PER_ROW = 25

#: Markdown is parsed at about 1 MiB in 10 s. A larger file is no README, and is split at its bars.
_MAX_MARKDOWN_LENGTH = 2**20

_RULE = re.compile(r"[\s:=+\u2500-\u257f-]*|```\w*")
#: Text in columns has two spaces between its cells or, if no header has one inside, a single space.
_GAPS = {"  ": re.compile(r"\s{2,}|\t"), " ": re.compile(r"(?<!\s)\s+(?![\s(\[])")}

#: Only a spreadsheet has cells that are not text.
Cell = str | float | datetime.timedelta


class NoTableError(InputError):
    """A file holds nothing that looks like a table of results."""


@dataclass(frozen=True)
class CellGrid:
    """One way to read the file: a sheet, a Markdown table, or the text split at one separator."""

    #: Each row that is not empty, with its number as an editor shows it.
    rows: list[tuple[int, list[Cell]]]
    separator: str | None = None
    sheet: str | None = None
    is_markdown: bool = False
    #: The words above a Markdown table, as in `MarkdownTable`.
    heading: str = ""
    paragraph: str = ""
    outline: str = ""

    @property
    def is_aligned(self) -> bool:
        """Whether only spaces part the cells, so that an empty one moves the rest to the left."""
        return self.separator in _GAPS


def read_grids(path: Path, data: bytes) -> list[CellGrid]:
    """Return a grid for each sheet of an .xlsx file, or for each separator that a text file has."""
    if len(data) > MAX_FILE_BYTES:
        raise too_large(path, f"{MAX_FILE_BYTES // 2**20} MiB")
    if data.startswith(b"PK\x03\x04"):
        return _sheets(path, data)
    text = decode_table(data)
    # Misread UTF-16 has NULs, or U+0A00, which is a line feed with its bytes swapped.
    if data.startswith((b"\xd0\xcf\x11\xe0", b"%PDF", b"\x1f\x8b")) or re.search(
        "[\0\u0a00]", text
    ):
        raise NoTableError(
            f"{path} is neither text nor an .xlsx file, or its encoding cannot be told, as with "
            "UTF-16 that has no byte order mark. Save it as CSV in UTF-8, or as .xlsx."
        )
    if max(text.count("\n"), text.count("\r")) > _MAX_LINES_PER_ROW * MAX_ROWS:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    text = re.sub("[│┃║]", "|", text)
    grids, faults = _markdown_grids(path, text), []
    for separator in [one for one in ",;\t|" if one in text] or [","]:
        try:
            grids.append(CellGrid(_kept(path, _split(path, text, separator)), separator))
        except csv.Error as error:
            faults.append(error)
    if not grids:
        raise NoTableError(f"{path} is not a table ({faults[0]}). Check its quotation marks.")
    for separator, gap in _GAPS.items() if " " in text else ():
        with contextlib.suppress(InputError):  # A long cell is over no limit for its many words.
            grids.append(CellGrid(_kept(path, _split_at_spaces(text, gap)), separator))
    return grids


def frame_grid(path: Path, frame: pd.DataFrame) -> CellGrid:
    """Return a DataFrame's cells, with rows numbered from 0. A named index counts as columns."""
    if len(frame) > MAX_ROWS:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=named) if named else frame
    header: list[Cell] = [
        " ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns
    ]
    rows = ([*map(_frame_cell, row)] for row in frame.itertuples(index=False, name=None))
    return CellGrid(_kept(path, enumerate([header, *rows], start=-1)))


def _frame_cell(value: object) -> Cell:
    if value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, Real) and not isinstance(value, bool):
        return "" if math.isnan(value) else float(value)
    return _cell(value, None)


def _markdown_grids(path: Path, text: str) -> list[CellGrid]:
    grids = []
    for table in markdown_tables(text) if len(text) <= _MAX_MARKDOWN_LENGTH else ():
        rows = _kept(path, ((line, [*cells]) for line, cells in table.rows))
        grids.append(CellGrid(rows, "|", None, True, table.heading, table.paragraph, table.outline))
    return grids


def _split_at_spaces(text: str, gap: re.Pattern[str]) -> Iterator[tuple[int, list[Cell]]]:
    for number, line in enumerate(io.StringIO(text, newline=""), start=1):
        if not _RULE.fullmatch(line.strip()):
            yield number, [*gap.split(line.strip(), maxsplit=MAX_COLUMNS)]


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
        if any(cells) and not all(_RULE.fullmatch(cell) for cell in cells):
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
            raise too_large(path, f"{MAX_ROWS:,} rows")
        if any(cell != "" for cell in cells[MAX_COLUMNS:]):
            raise too_large(path, f"{MAX_COLUMNS:,} columns")
    return kept


def _sheets(path: Path, data: bytes) -> list[CellGrid]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise too_large(path, f"{MAX_UNPACKED_BYTES // 2**20} MiB when unpacked")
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


def too_large(path: Path, limit: str) -> InputError:
    """Return the error for a table that is over one of the limits."""
    return InputError(f"{path} is over the limit of {limit}. Keep one row for each run.")
