"""Settle each column's meaning, from its cells and from the other columns."""

from __future__ import annotations

import re
from dataclasses import replace

from scalability_profiling.errors import InputError
from scalability_report.sources.table.cells import is_missing
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import (
    IGNORE,
    LABEL,
    SETTING,
    SIZES,
    SPEEDS,
    ColumnHeader,
)
from scalability_report.sources.table.stated import column_flag
from scalability_report.sources.units import SECONDS, counts_tokens, flops_in, is_per_node

_WHOLE = r"\d+([.,]0+)?"
#: For headers that can mean something else: what some cell must look like, unless the header has a
#: unit, and the column's meaning if none does.
_EXPECTED: dict[str, tuple[str, str | None]] = {
    "gpus": (r"[\W\d_].*", "gpu_model"),
    "dp_shard": (r"([2-9]|\d\d+)([.,]0+)?", "zero"),  # A column “FSDP” may hold yes and no.
    **dict.fromkeys(("dp", "tp", "pp", "cp", "ep", "accumulation"), (_WHOLE, SETTING)),
    "parameters": (r"[\d.,]+ ?([kmbt]|bn|[mb]illion)|\d[\d.,' ]{5,}|[\d.,]+e\+?\d+", LABEL),
    **dict.fromkeys(("sequence_length", "hidden_size", "layers"), (r"\d[\d.,' ]*k?", LABEL)),
    "precision": (r"(?![\d.,]+ ?%|\d*[.,]\d*[1-9]).*", None),  # Not a classifier's precision.
    "memory": (r".*\d ?[mg]i?b\b.*", None),
}
#: The memory that GPUs are sold with, in GB. A column of only these is no measurement.
_CAPACITY = r"(16|24|32|40|48|64|80|94|96|128|141|180|192)(\.0)? ?(gi?b)?"
#: Without a lone m, which after a throughput means million.
_DURATION = re.compile(rf"[\d.,]+ ?({'|'.join(unit for unit in SECONDS if unit != 'm')})")
_DECISIVE = (*SIZES, *SPEEDS, "strategy", "energy", "dp", "tp", "pp", "cp", "ep")


def check_against_cells(headers: list[ColumnHeader], rows: list[list[Cell]]) -> list[ColumnHeader]:
    """Return the headers, with another meaning for each that its column's cells contradict."""
    if any(header.meaning == "baseline" for header in headers):
        return headers
    checked = []
    for header in headers:
        if header.meaning == IGNORE or header.constant is not None:
            checked.append(header)
            continue
        column = map(header.cell_in, rows)
        texts = {str(cell).casefold() for cell in column if not is_missing(cell)}
        pattern, other = _EXPECTED.get(header.meaning or "", ("", None))
        meaning = None if header.meaning in ("basis", "speedup", "cells") else header.meaning
        meaning = _told_by_cells(header, texts) or meaning
        if pattern and texts and not (header.factor or header.is_stated):
            meaning = meaning if any(re.fullmatch(pattern, text) for text in texts) else other
        may_be_capacity = meaning == "memory" and not re.search("(?i)peak|max|us", header.says)
        if may_be_capacity and len(texts) == 1 and re.fullmatch(_CAPACITY, min(texts)):
            meaning = None
        in_percent = meaning == "mfu" and (
            re.search("(?i)%|pct|percent", header.says)
            or any(re.match(r"[2-9]|[1-9]\d", text) for text in texts)
        )
        factor = 0.01 if in_percent else header.factor
        checked.append(replace(header, meaning=meaning, factor=factor))
    return checked


def _told_by_cells(header: ColumnHeader, texts: set[str]) -> str | None:
    """Return the meaning of a vague header, such as “Speed” or “Size”, that its cells show."""
    numbers = [text for text in texts if text[:1].isdigit()]
    if not numbers or header.factor:
        return None
    if header.meaning == "throughput" and all(map(_DURATION.fullmatch, numbers)):
        return "time"
    is_vague = header.meaning is None and header.text.casefold() in ("size", "scale")
    is_count = all(re.fullmatch(r"[\d.]+ ?[mb]", text) for text in texts)
    return "parameters" if is_vague and is_count else None


def by_meaning(where: str, headers: list[ColumnHeader]) -> dict[str, ColumnHeader]:
    """Return the first column of each meaning. Raises InputError if two compete for one figure."""
    columns: dict[str, ColumnHeader] = {}
    figures: dict[object, ColumnHeader] = {}
    for header in headers:
        if header.meaning in (None, IGNORE):
            continue
        columns.setdefault(header.meaning, header)
        first = figures.setdefault(_figure(header), header)
        if first is not header and header.meaning in _DECISIVE:
            raise InputError(
                f"{where} has two columns for the same thing, “{first.text}” and "
                f"“{header.text}”. Leave one out, as with {column_flag('ignore', header.text)}."
            )
    if "other_strategy" in columns:
        columns.setdefault("strategy", columns.pop("other_strategy"))
    if "baseline" not in columns:
        columns.pop("runs", None)
    return columns


def _figure(header: ColumnHeader) -> object:
    """Return what a column measures. Throughputs differ in what they count, and for whom."""
    if header.meaning != "throughput":
        return header.meaning
    text = header.says
    return counts_tokens(text), flops_in(text), header.per_worker, is_per_node(text)
