"""What a rank's own repeating calls say that it should have done."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Final

import numpy as np

from scalability_report.diagnosis.evidence import CODES, UNKNOWN, Evidence

#: Only this many of a rank's latest calls are searched.
_MOST_ROWS: Final = 100_000
#: A place in the step is recognised by at most this many calls before it, and compared with this
#: many earlier steps.
_CONTEXT, _EARLIER_STEPS = 256, 7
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


def longest_pause_ns(evidence: Evidence, rank: int) -> int | None:
    """Return the longest that the rank lately took for its next call, from where its log ends.

    Returns None if it never stood at the same place before, or if the log has no times.
    """
    own = evidence.rows_of_rank(rank)
    own = slice(max(own.start, own.stop - _MOST_ROWS), own.stop)
    text, times_ns = as_text(evidence, own, sizes=False), evidence.operations.time_ns[own]
    length = min(_CONTEXT, len(text) // 3)
    while length and times_ns[-1] != UNKNOWN:
        pauses_ns: list[int] = []
        end = len(text) - 1
        while len(pauses_ns) < _EARLIER_STEPS and (at := text.rfind(text[-length:], 0, end)) >= 0:
            end = at + length - 1
            pauses_ns.append(int(times_ns[end + 1] - times_ns[end]))
        if pauses_ns:
            return max(pauses_ns)
        length //= 2
    return None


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
