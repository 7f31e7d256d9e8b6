"""Read a wide table, which has a column for each strategy or size, as several narrow ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scalability_report.sources import units
from scalability_report.sources.table.cells import is_missing, starts_with_number
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import (
    IGNORE,
    SETTING,
    SIZES,
    SPEEDS,
    ColumnHeader,
    is_derived,
    is_no_setting,
    read_header,
    size_in,
)
from scalability_report.sources.table.stated import add_constants, folded, named_as

#: A header of more words is not searched for a speed, and nor are further columns than these.
_MAX_WORDS, _MAX_COLUMNS = 10, 200
_WORD = re.compile(r"[^\s()\[\],:_]*[^\W_][^\s()\[\],:_]*|/")
#: Words that change a figure's unit or scope, and so cannot be the name of a strategy.
_OF_THE_UNIT = {"per", "gpu", "gpus", "node", "nodes", "chip", "core", "each", "tokens", "%"}
_OF_THE_UNIT |= {*units.SECONDS, *units.MULTIPLES, *units.WORKERS, "x1000", "1000", "1k", "1e3"}
_GPU_MODEL = re.compile(r"(?i)(nvidia |amd )?([vahbp]|g[hb]|mi)\d00x?([ -]?\d+ ?gb)?")


@dataclass(frozen=True)
class Part:
    """The columns that belong to one strategy or size. A narrow table is one part with no name."""

    name: str
    headers: list[ColumnHeader]


def split_wide(
    headers: list[ColumnHeader], rows: Sequence[list[Cell]], cells: str | None
) -> list[Part]:
    """Return a table's parts. `cells` names the speed in columns whose headers do not."""
    groups = _stated_groups(headers)
    if not groups and not any(h.meaning in SPEEDS and h.meaning != "time" for h in headers):
        groups = _qualified_groups(headers)
    if not groups and cells and not any(h.meaning in SPEEDS for h in headers):
        groups = {h.text: [named_as(cells, h.index, h.text)] for h in bare_columns(headers, rows)}
    if not groups:
        return [Part("", headers)]
    for name, own in groups.items():
        own += _others_of(name, headers, own)
    grouped = {header.index for own in groups.values() for header in own}
    shared = [
        ColumnHeader(h.index, h.text, IGNORE) if h.index in grouped or h.meaning in SPEEDS else h
        for h in headers
    ]
    parts = []
    for name, own in groups.items():
        columns = list(shared)
        for header in own:
            columns[header.index] = header
        is_alone = len(groups) == 1 and size_in(name) is None
        parts.append(Part("", columns) if is_alone else Part(name, _with_name(columns, name)))
    return parts


def bare_columns(headers: Sequence[ColumnHeader], rows: Sequence[list[Cell]]) -> list[ColumnHeader]:
    """Return the columns of numbers whose header may be only a size or a strategy's name."""
    sizes = [header for header in headers if header.meaning is None and size_in(header.text)]
    if sizes or not any(header.meaning in SIZES for header in headers):
        return sizes

    def holds_numbers(header: ColumnHeader) -> bool:
        column = [row[header.index] for row in rows if header.index < len(row)]
        filled = [cell for cell in column if not is_missing(cell)]
        return 2 * sum(map(starts_with_number, filled)) > len(filled)

    # Beside “DDP”, the headers “FSDP”, “ZeRO” and “TP” name strategies and no degrees.
    is_ddp_named = any(folded(header.text) == "ddp" for header in headers)
    free = (None, "dp_shard", "zero", "tp", "pp") if is_ddp_named else (None,)
    return [
        header
        for header in headers
        if header.meaning in free
        and header.text
        and not (header.is_stated or is_no_setting(header.text))
        and holds_numbers(header)
    ]


def _stated_groups(headers: Sequence[ColumnHeader]) -> dict[str, list[ColumnHeader]]:
    """Return a group for each column if `--column` gives several of them the same speed."""
    stated = [header for header in headers if header.is_stated and header.meaning in SPEEDS]
    if len(stated) > 1 and len({header.meaning for header in stated}) == 1:
        return {header.text: [header] for header in stated}
    return {}


def _qualified_groups(headers: Sequence[ColumnHeader]) -> dict[str, list[ColumnHeader]]:
    """Return the speed columns by the name in their headers, such as DDP in “DDP samples/s”."""
    groups: dict[str, list[ColumnHeader]] = {}
    for header in headers[:_MAX_COLUMNS]:
        if header.meaning is None and (found := _split_name(header)):
            groups.setdefault(found[0], []).append(found[1])
    # A time with another word, such as “Kernel time”, is usually only a part of the whole.
    only_times = all(h.meaning == "time" for own in groups.values() for h in own)
    has_total = any(header.meaning == "time" for header in headers)
    if any(h.is_stated and h.meaning in SPEEDS for h in headers):
        return {}
    return {} if (only_times and len(groups) == 1) or (has_total and only_times) else groups


def _split_name(header: ColumnHeader) -> tuple[str, ColumnHeader] | None:
    """Return the fewest adjacent words without which a header is a speed's, and that speed."""
    words = _WORD.findall(header.text)
    if len(words) > _MAX_WORDS or is_derived(header.text):
        return None
    for length in range(1, len(words)):
        for start in range(len(words) - length + 1):
            name = " ".join(words[start : start + length])
            if not (size_in(name) or _OF_THE_UNIT.isdisjoint(units.words_of(name))):
                continue
            rest = " ".join([*words[:start], *words[start + length :]])
            speed = read_header(header.index, rest)
            if speed.meaning in SPEEDS:
                return name, replace(speed, text=header.text, reading=rest)
    return None


def _others_of(
    name: str, headers: Sequence[ColumnHeader], own: Sequence[ColumnHeader]
) -> list[ColumnHeader]:
    """Return the further columns that carry a part's name, such as “DDP memory (GiB)”."""
    taken, others = {header.index for header in own}, []
    for header in headers[:_MAX_COLUMNS]:
        words = f" {' '.join(_WORD.findall(header.text))} "
        if header.meaning is None and header.index not in taken and f" {name} " in words:
            other = read_header(header.index, words.replace(f" {name} ", " "))
            if other.meaning not in (None, *SPEEDS, *SIZES):
                others.append(replace(other, text=header.text, reading=other.text))
    return others


def _with_name(headers: list[ColumnHeader], name: str) -> list[ColumnHeader]:
    """Return the headers with a constant column for what a part's name stands for."""
    key, value = size_in(name) or ("gpu model" if _GPU_MODEL.fullmatch(name) else "strategy", name)
    has_strategy = key == "strategy" and any(h.meaning == "other_strategy" for h in headers)
    named = add_constants(headers, {key: value})
    if len(named) > len(headers) and not has_strategy:
        return named
    return [*headers, ColumnHeader(len(headers), name, SETTING, constant="yes", is_stated=True)]
