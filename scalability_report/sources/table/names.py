"""Name each row's strategy and workload, so that rows which differ are never averaged."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Sequence

from scalability_report.model import UNNAMED
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import LABEL, SETTING, ColumnHeader
from scalability_report.sources.table.jobs import read_size, zero_stage
from scalability_report.sources.table.row import Row, RowError
from scalability_report.sources.table.training import precision_of
from scalability_report.sources.units import words_of

_OF_JOB = ("strategy", "workload", "batch_size", "global_batch_size", "dataset_size", "gpu_model")
#: Ways to scale FP8, which differ in speed at one precision.
_RECIPE = re.compile(
    r"(?i)mx|(?<![a-z])(cs|ds|sc)(?![a-z])|delayed|current|block|row|tensor|channel"
)
_OF_MODEL = ("parameters", "precision", "sequence_length", "hidden_size", "layers")
_MODEL = ("workload", "gpu_model", "parameters", "precision", "sequence_length")
_ON = {"true", "yes", "y", "on", "✓", "✔"}
_OFF = {"false", "no", "n", "off", "0", "✗", "default"}
#: What a report adds to the name of a workload, from facts that it also stores on their own.
_DESCRIPTION = re.compile(
    r"(global batch|batch|sequence) [\d,]+|[\d,.]+( [MBT])? (samples( per worker)?|parameters)"
)


def fill_down(rows: Iterable[Row]) -> None:
    """Fill empty settings from above, since a merged cell is saved in its first row only."""
    above: dict[ColumnHeader, Cell] = {}
    for row in rows:
        model = row.columns.get("workload")
        if model and row.cell(model) not in ("", above.get(model)):  # Another model starts here.
            above = {h: cell for h, cell in above.items() if h.meaning not in _OF_MODEL}
        for header in () if row.layout.is_summary else _merged_columns(row):
            if row.cell(header) != "":
                above[header] = row.cell(header)
            elif header in above and str(above[header]).casefold() not in _ON:
                row.values += [""] * (header.index + 1 - len(row.values))
                row.values[header.index] = above[header]
                row.note(f"An empty “{header.text}” is read as that of the row above.")


def _merged_columns(row: Row) -> list[ColumnHeader]:
    """Return the columns in which an empty cell repeats the one above, as a first column's does."""
    known = (row.columns.get(meaning) for meaning in (*_OF_JOB, *_OF_MODEL, "caption"))
    first = min((h.index for h in row.layout.table.headers if h.text), default=0)
    unknown = (header for header in row.unknown_columns() if header.index == first)
    return [*filter(None, known), *row.layout.having(LABEL), *unknown]


class Names:
    """Names the rows of a file's tables, adding the settings and labels in which they differ."""

    def __init__(self, rows: Sequence[Row]) -> None:
        def varying(*meanings: str) -> set[str]:
            """Return the columns that differ between rows, or that the user has named."""
            seen: dict[str, list[str]] = {}
            stated = set()
            for row in rows:
                for header in row.layout.having(*meanings):
                    seen.setdefault(_key(header), []).append(words_for(row, header).casefold())
                    if header.is_stated and header.meaning in (LABEL, SETTING):
                        stated.add(_key(header))
            return stated | {
                key for key, words in seen.items() if len(set(words)) > 1 or len(words) < len(rows)
            }

        self._settings = varying(SETTING, "zero")
        self._labels = varying(LABEL, "precision")
        if _differ_alone(rows, "hidden_size") or _differ_alone(rows, "layers"):
            self._labels |= varying("hidden_size", "layers")
        self._by_caption = _captions_part(rows)
        self._spellings: dict[tuple[str, str], str] = {}

    def strategy(self, row: Row) -> str:
        if "strategy" in row.columns and not row.text("strategy"):
            raise row.error(row.columns["strategy"], "is empty. Name the row's strategy")
        parts = [row.text("strategy") or UNNAMED, *_words_in(row, self._settings)]
        typed = " + ".join(filter(None, parts))
        return self._first_spelling(row, "strategy", typed)

    def workload(self, row: Row) -> str:
        if row.layout.is_summary:
            return workload_name(*map(row.text, ("workload", "gpu_model", "precision")))
        caption = _caption(row) if self._by_caption else ""
        parts = [row.text("workload"), *_words_in(row, self._labels), caption, row.section]
        return self._first_spelling(row, "workload", ", ".join(filter(None, parts)))

    def _first_spelling(self, row: Row, kind: str, typed: str) -> str:
        """Return a name as it was first written, if only its case, width or spacing differ."""
        folded = " ".join(unicodedata.normalize("NFKC", typed).casefold().rstrip(".").split())
        name = self._spellings.setdefault((kind, folded), typed)
        if name != typed:
            row.note(f"“{typed}” is read as the {kind} “{name}”.")
        return name


def workload_name(described: str, gpu_model: str, precision: str) -> str:
    """Return the name at the start of a report's `workload`, which no stored field holds alone.

    The words after it depend on which other sizes and workloads were run.
    """
    parts, stated = described.split(", "), {*gpu_model.split(", "), precision}
    while parts and (parts[-1] in stated or _DESCRIPTION.fullmatch(parts[-1])):
        parts.pop()
    return ", ".join(parts)


def _key(header: ColumnHeader) -> str:
    """Return a column's name in plain words, which are the same however a table spells it."""
    return header.text if header.constant == "yes" else " ".join(words_of(header.text))


def _words_in(row: Row, keys: set[str]) -> list[str]:
    named = row.layout.having(SETTING, LABEL, "zero", *_OF_MODEL) if keys else []
    return [words_for(row, header) for header in named if _key(header) in keys]


def _caption(row: Row) -> str:
    return row.text("caption") or row.layout.table.name


def _captions_part(rows: Sequence[Row]) -> bool:
    """Return whether the rows of different tables must be kept apart by their captions.

    A paper may go on with larger sizes in a further table. So tables are joined if every row names
    its model, and no two tables hold the same job.
    """
    if len(set(map(_caption, rows))) <= 1:
        return False
    if not all(row.has("workload") or row.has("parameters") for row in rows):
        return True
    stated_by_all = [name for name in _MODEL if all(row.has(name) for row in rows)]
    seen: dict[tuple[object, ...], str] = {}
    for row in rows:
        with contextlib.suppress(RowError):  # The row is excluded when it is read.
            job = (read_size(row), *(row.text(m).casefold() for m in ("strategy", *stated_by_all)))
            if seen.setdefault(job, _caption(row)) != _caption(row):
                return True
    rows[0].note(
        "Rows of several tables are joined where they name the same model and settings. To read "
        "one table alone, add --table N."
        if rows[0].layout.table is not rows[-1].layout.table
        else "Rows under different captions are joined where they name the same model and settings."
    )
    return False


def words_for(row: Row, header: ColumnHeader) -> str:
    """Return words for a cell, or "" if it is switched off or another field holds its value."""
    text, name = row.text(header), _key(header)
    is_held = (header.meaning == "zero" and zero_stage(row) is not None) or (
        header.meaning == "precision" and precision_of(text) and not _RECIPE.search(text)
    )
    if is_held or not row.has(header) or text.casefold() in _OFF:
        return ""
    return name if text.casefold() in _ON else f"{name} {text}"


def _differ_alone(rows: Sequence[Row], meaning: str) -> bool:
    """Return whether rows of one model and GPU differ in a column."""
    seen: dict[tuple[str, ...], str] = {}
    return any(
        seen.setdefault(tuple(map(row.text, _MODEL)), row.text(meaning)) != row.text(meaning)
        for row in rows
        if row.has(meaning)
    )
