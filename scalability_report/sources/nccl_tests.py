"""Read what nccl-tests or rccl-tests printed, in any of their column layouts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from scalability_profiling.errors import InputError
from scalability_profiling.shared.bandwidth import bus_factor, operation_of
from scalability_report.decoding import decode_text, read_limited
from scalability_report.model import Ceiling

MAX_BYTES = 64 * 2**20

#: Only so much of each line is searched.
_MAX_LINE_LENGTH = 1000
_MAX_HOST_LENGTH = 64
#: The share by which the measured bus factor may differ from that of the operation in the file's
#: name: where the group's size is known, and where the size in `_ASSUMED_SIZE` has to stand in.
_HINT_TOLERANCE, _LOOSE_HINT_TOLERANCE, _ASSUMED_SIZE = 0.05, 0.5, 8
#: The share by which a bus factor may be off because the printed bandwidths are rounded.
_ROUNDING_TOLERANCE = 0.02

_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?"
# Size, count, type, perhaps a reduction and a root, then time, algbw, busbw and a check.
_ROW = re.compile(
    rf"(?<![\w.])(\d{{1,15}})\s+\d+\s+([a-z]\w*)\s+(?:([a-z]+)\s+)?(-?\d+\s+)?"
    rf"({_NUMBER})\s+(\d+\.\d+)\s+(\d+\.\d+)\s+(?:N/A|{_NUMBER})(?:\s|$)"
)
_RANK = re.compile(r"#\s*Rank\s+(\d+)\b(?:\s+Group\s+(\d+))?")
_IN_FILE_NAME = re.compile(
    r"(?:all[\W_]?(?:reduce|gather|to[\W_]?all)|reduce[\W_]?scatter|broadcast|send[\W_]?recv"
    r"|reduce|gather|scatter)(?![a-z])",
    re.IGNORECASE,
)
_NAMED = re.compile(r"Collective test starting: (\w+)|\b(\w+)_perf\b")
_RULER = re.compile(r"#\s+size\s+count\s")
_HOST = re.compile(r"#\s*Rank\s+\d+\b.*?\bon\s+([\w-]+)")
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] NCCL (?:INFO|WARN|TRACE)")
#: Where the hosts are not listed, a host's name is taken to start at a letter.
_ANY_HOST = re.compile(r"(?<!N/)[A-Za-z][\w.-]{0,63}$")
#: What mpirun's --tag-output and srun's --label put before each line.
_LINE_LABEL = re.compile(r"^(?:\[\d+,\d+\]<std\w+>:| *\d+:(?= ))")


@dataclass
class _Table:
    name: str | None = None
    #: Each rank's group, since NCCL_TESTS_SPLIT runs several side by side.
    ranks: dict[int, str | None] = field(default_factory=dict)
    rows: list[re.Match[str]] = field(default_factory=list)


def read_nccl_tests(path: Path) -> list[Ceiling]:
    """Return a ceiling for each test in the file: the best out-of-place result at each size."""
    tables = [_Table()]
    for line in _without_debug_output(_text(path).splitlines()):
        rank, named = _RANK.search(line), _NAMED.search(line)
        if (rank or named or _RULER.search(line)) and tables[-1].rows and "concluded" not in line:
            tables.append(_Table())
        if rank:
            tables[-1].ranks[int(rank[1])] = rank[2]
        elif named and not tables[-1].rows:
            tables[-1].name = named[1] or named[2]
        elif row := _ROW.search(line):
            tables[-1].rows.append(row)
    tables = [table for table in tables if table.rows]
    hints = _IN_FILE_NAME.findall(path.name)
    hint = operation_of(hints[0]) if len(hints) == len(tables) == 1 else None
    labels = [
        f"{path.name:.40}, test {n + 1}" if len(tables) > 1 else path.name[:40]
        for n in range(len(tables))
    ]
    found = (_ceiling(table, hint, label) for table, label in zip(tables, labels, strict=True))
    ceilings = [ceiling for ceiling in found if ceiling.points]
    if not ceilings:
        raise InputError(
            f"{path} holds no result of nccl-tests. Save what one of its programs prints, as in "
            "`all_reduce_perf -b 8 -e 1G -f 2 -g 8 > FILE`."
        )
    return ceilings


def _without_debug_output(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines without NCCL's own messages, joining each row that they have cut apart.

    nccl-tests prints a row in three pieces, so with NCCL_DEBUG=INFO a message can follow each.
    """
    hosts: set[str] = set()
    pending = ""
    for line in lines:
        line = _LINE_LABEL.sub("", line[:_MAX_LINE_LENGTH])
        if debug := _DEBUG.search(line):
            before = line[: debug.start()]
            word = before.rpartition(" ")[2][-_MAX_HOST_LENGTH:]
            host = next((word[i:] for i in range(len(word)) if word[i:] in hosts), None)
            piece = before.removesuffix(host) if host else _ANY_HOST.sub("", before)
            pending = (pending + piece)[-_MAX_LINE_LENGTH:]
            continue
        if named := _HOST.search(line):
            hosts.add(named[1])
        yield pending + line
        pending = ""
    yield pending


def _text(path: Path) -> str:
    data = read_limited(path, MAX_BYTES, "Give --nccl-tests only what that program printed.")
    # A job's output starts with NULs if the file was emptied while the job wrote to it.
    return re.sub(r"\x1b\[[\d;]*m", "", decode_text(data.lstrip(b"\0")))


def _ceiling(table: _Table, hint: str | None, label: str) -> Ceiling:
    """Return one test's bus bandwidth at each message size.

    `hint` is the operation that the file's name suggests. `label` stands for an unknown one.
    """
    rated = [row for row in table.rows if float(row[6]) >= 1] or table.rows
    # The file's own ratio of the two bandwidths holds whatever the operation and the group.
    factors = [float(row[7]) / float(row[6]) for row in rated if float(row[6])]
    factor, size = median(factors or [0]), max(table.ranks, default=-1) + 1 or None
    if len(groups := set(table.ranks.values())) > 1:
        size = len(table.ranks) // len(groups)
    tolerance = _HINT_TOLERANCE if size else _LOOSE_HINT_TOLERANCE
    if (
        hint
        and factors
        and abs(bus_factor(hint, size or _ASSUMED_SIZE) - factor) > tolerance * factor
    ):
        hint = None
    operation = operation_of(table.name or "") or hint
    if (
        size
        and operation
        and factors
        and abs(bus_factor(operation, size) / (factor or 1) - 1) < _ROUNDING_TOLERANCE
    ):
        factor = bus_factor(operation, size)  # The printed figures are rounded.
    best: dict[int, float] = {}
    for row in table.rows:
        size_bytes, time_us = int(row[1]), float(row[5])
        if size_bytes and time_us and factor:
            best[size_bytes] = max(size_bytes / time_us / 1e3 * factor, best.get(size_bytes, 0))
    guess = "all_reduce" if factor > 1 + _ROUNDING_TOLERANCE else label
    return Ceiling(operation or guess, size, tuple(sorted(best.items())))
