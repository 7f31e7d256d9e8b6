"""Name each row's strategy and workload, so that rows which differ are never averaged."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

from scalability_report.model import UNNAMED
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import LABEL, SETTING, SIZES, ColumnHeader
from scalability_report.sources.table.jobs import zero_stage
from scalability_report.sources.table.layout import TableLayout
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.training import precision_of

_OF_JOB = ("strategy", "workload", "batch_size", "global_batch_size", "dataset_size", "gpu_model")
_OF_MODEL = ("parameters", "precision", "sequence_length", "hidden_size", "layers")
_RESULT = re.compile(
    r"loss|acc|speed|effic|std|err|dev|ideal|mem|power|energy|cost|hours|time|hfu", re.I
)
_ON = {"true", "yes", "y", "on", "✓", "✔"}
_OFF = {"false", "no", "n", "off", "0", "✗", "default"}
#: What a report adds to the name of a workload, from facts that it also stores on their own.
_DESCRIPTION = re.compile(
    r"(global batch|batch|sequence) [\d,]+|[\d,.]+( [MBT])? (samples( per worker)?|parameters)"
)


def fill_down(rows: Iterable[Row]) -> None:
    """Fill empty settings from above, since a merged cell is saved in its first row only."""
    above: dict[str, Cell] = {}
    for row in rows:
        if row.cell("workload") not in ("", above.get("workload")):  # Another model starts here.
            above = {meaning: cell for meaning, cell in above.items() if meaning in _OF_JOB}
        for meaning in () if row.layout.is_summary else (*_OF_JOB, *_OF_MODEL, "caption"):
            if row.cell(meaning) != "":
                above[meaning] = row.cell(meaning)
            elif meaning in above:
                header = row.columns[meaning]
                row.values += [""] * (header.index + 1 - len(row.values))
                row.values[header.index] = above[meaning]
                row.note(f"An empty “{header.text}” is read as that of the row above.")


class Names:
    """Names a table's rows, adding the settings and labels in which they differ."""

    def __init__(self, layout: TableLayout, rows: Sequence[Row]) -> None:
        def varying(*meanings: str) -> list[ColumnHeader]:
            columns = layout.having(*meanings)
            return [h for h in columns if len({_words(row, h).casefold() for row in rows}) > 1]

        self._settings = varying(SETTING, "zero")
        self._labels = varying(LABEL, "precision")
        if _differ_alone(rows, "hidden_size") or _differ_alone(rows, "layers"):
            self._labels += varying("hidden_size", "layers")
        # A paper may go on with larger sizes in a further table, so a caption alone parts nothing.
        if _differ_alone(rows, "caption", *SIZES):
            self._labels += layout.having("caption")
        self._spellings: dict[str, str] = {}

    def strategy(self, row: Row) -> str:
        if "strategy" in row.columns and not row.text("strategy"):
            raise row.error(row.columns["strategy"], "is empty. Name the row's strategy")
        parts = [row.text("strategy") or UNNAMED, *(_words(row, h) for h in self._settings)]
        typed = " + ".join(filter(None, parts))
        folded = " ".join(unicodedata.normalize("NFKC", typed).casefold().rstrip(".").split())
        strategy = self._spellings.setdefault(folded, typed)
        if strategy != typed:
            row.note(f"“{typed}” is read as the strategy “{strategy}”.")
        return strategy

    def workload(self, row: Row) -> str:
        if row.layout.is_summary:
            return workload_name(*map(row.text, ("workload", "gpu_model", "precision")))
        parts = [row.text("workload"), *(_words(row, header) for header in self._labels)]
        return ", ".join(filter(None, parts))


def workload_name(described: str, gpu_model: str, precision: str) -> str:
    """Return the name at the start of a report's `workload`, which no stored field holds alone.

    The words after it depend on which other sizes and workloads were run.
    """
    parts, stated = described.split(", "), {*gpu_model.split(", "), precision}
    while parts and (parts[-1] in stated or _DESCRIPTION.fullmatch(parts[-1])):
        parts.pop()
    return ", ".join(parts)


def unknown_settings(row: Row) -> dict[str, str]:
    """Return the cells of unused columns that look like settings, and not like results."""
    return {
        header.text: str(value)
        for header, value in zip(row.layout.headers, row.values, strict=False)
        if header.meaning in (None, "other_strategy")
        and not row.layout.is_summary
        and not _RESULT.search(header.text)
        and not re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*%?", str(value))
    }


def _words(row: Row, header: ColumnHeader) -> str:
    """Return words for a cell, or "" if it is switched off or another field holds its value."""
    text, name = row.text(header), header.text.replace("_", " ")
    is_held = (header.meaning == "zero" and zero_stage(row) is not None) or (
        header.meaning == "precision" and precision_of(text)
    )
    if is_held or not row.has(header) or text.casefold() in _OFF:
        return ""
    if header.meaning == "caption":
        return text
    return name if text.casefold() in _ON else f"{name} {text}"


def _differ_alone(rows: Sequence[Row], meaning: str, *others: str) -> bool:
    """Return whether rows of one model and GPU, that also agree in `others`, differ in a column."""
    alike = ("workload", "gpu_model", "parameters", "precision", "sequence_length", *others)
    seen: dict[tuple[str, ...], str] = {}
    return any(
        seen.setdefault(tuple(map(row.text, alike)), row.text(meaning)) != row.text(meaning)
        for row in rows
        if row.has(meaning)
    )
