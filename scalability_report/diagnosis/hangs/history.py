"""What a rank's own repeating calls say that it should have done."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Final

import numpy as np

from scalability_report.diagnosis.evidence import CODES, Evidence

#: Only this many of a rank's latest calls are searched.
_MOST_ROWS: Final = 100_000
#: Operations whose size may change from call to call. The last two must be the transfers.
_UNEVEN: Final = [CODES[name] for name in ("all_to_all", "gather", "scatter", "send", "recv")]
#: Surrogate code points cannot be decoded, so the characters stay below them.
_FIRST_SURROGATE: Final = 0xD800


def as_text(evidence: Evidence, rows: slice, *, sizes: bool = True) -> str:
    """Return the rows' calls as a string, with the same character for equal calls.

    Searching a string is fast. Calls are equal if their stream, operation and, with `sizes`, size
    are.
    """
    table = evidence.operations
    operation = table.operation[rows]
    kind = table.stream[rows].astype(np.int64) * len(CODES) + operation
    if sizes:
        size = np.where(np.isin(operation, _UNEVEN), 0, table.size[rows])
        kind = kind * (len(kind) + 1) + np.unique(size, return_inverse=True)[1]
    codes = np.unique(kind, return_inverse=True)[1] % _FIRST_SURROGATE
    return codes.astype("<u4").tobytes().decode("utf-32-le")


def repeated_ending(text: str) -> int:
    """Return the length of the longest ending of `text` that also occurs earlier in it."""
    low, high = 0, len(text) - 1
    while low < high:
        middle = (low + high + 1) // 2
        if text.find(text[-middle:], 0, len(text) - 1) < 0:
            high = middle - 1
        else:
            low = middle
    return low


def left_the_pattern(evidence: Evidence, until_row: Mapping[int, int]) -> list[int]:
    """Return the ranks whose calls stopped repeating, while the other ranks' did not.

    `until_row` holds the last row to look at for each rank.
    """
    lengths, shares, excused = {}, {}, set()
    for rank, row in until_row.items():
        start = max(int(evidence.rows_of_rank(rank).start), row + 1 - _MOST_ROWS)
        text = as_text(evidence, slice(start, row + 1))
        lengths[rank] = repeated_ending(text)
        shares[rank] = lengths[rank] / max(len(text), 1)
        if _follows_a_gap(evidence, start, row - lengths[rank], row):
            excused.add(rank)
    if not shares or statistics.median_high(lengths.values()) < 2:
        return []
    usual = statistics.median_high(shares.values())
    return sorted(rank for rank in shares.keys() - excused if shares[rank] <= usual / 2)


def _follows_a_gap(evidence: Evidence, start: int, broken_at: int, end: int) -> bool:
    """Return whether the log has a gap between the rows `broken_at` and `end`.

    Calls that the writer lost or left out break the pattern too.
    """
    table = evidence.operations
    streams = table.stream[start : end + 1]
    for stream in np.unique(table.stream[max(broken_at, start) : end + 1]):
        rows = start + np.flatnonzero(streams == stream)
        rows = rows[~np.isin(table.operation[rows], _UNEVEN[-2:])]
        rows = rows[max(int(rows.searchsorted(broken_at)) - 1, 0) :]
        if (np.diff(table.sequence[rows]) > 1).any():
            return True
    return False
