"""Tables as columns of arrays, and a form that keeps those of many ranks small in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Ranks share columns, so none may be changed in place.
Table = Mapping[str, NDArray[Any]]
#: What several ranks have in common in a column, and the rest. Either may be nothing.
_Parts = tuple[NDArray[Any] | None, NDArray[Any] | None]


class _SharedRows(Mapping[str, NDArray[Any]]):
    """One rank's rows among those of its neighbours.

    For each column, `store` has what the ranks have in common, and the rest of all their values.
    """

    __slots__ = ("first", "last", "store")

    def __init__(self, store: dict[str, _Parts], first: int, last: int) -> None:
        self.store, self.first, self.last = store, first, last

    def __getitem__(self, column: str) -> NDArray[Any]:
        common, rest = self.store[column]
        if rest is None:
            assert common is not None
            count = self.last - self.first
            return common if len(common) == count else common[:count]
        own = rest[self.first : self.last]
        return own if common is None else own + common

    def __iter__(self) -> Iterator[str]:
        return iter(self.store)

    def __len__(self) -> int:
        return len(self.store)


class _SeveralRanks(_SharedRows):
    """The rows of neighbouring ranks, one rank after another."""

    def __getitem__(self, column: str) -> NDArray[Any]:
        common, rest = self.store[column]
        if rest is None:
            assert common is not None
            count = self.last - self.first
            return np.tile(common, -(-count // len(common)))[:count]
        own = rest[self.first : self.last]
        return own if common is None else (own.reshape(-1, len(common)) + common).ravel()


def count_rows(table: Table) -> int:
    if type(table) is _SharedRows:
        return table.last - table.first
    return len(next(iter(table.values())))


def select(table: Table, rows: Any) -> Table:
    """Return the table's rows that a NumPy index chooses."""
    return {column: values[rows] for column, values in table.items()}


def join(tables: Iterable[Table], columns: Iterable[str]) -> Table:
    """Return these columns of one table after another. There must be at least one table."""
    # Neighbours that share their rows are taken in one piece.
    pieces: list[Table] = []
    open_piece = None
    for table in tables:
        if type(table) is not _SharedRows:
            pieces.append(table)
            open_piece = None
        elif open_piece and open_piece.store is table.store and open_piece.last == table.first:
            open_piece.last = table.last
        else:
            pieces.append(open_piece := _SeveralRanks(table.store, table.first, table.last))
    if len(pieces) == 1:
        return {column: pieces[0][column] for column in columns}
    return {column: np.concatenate([piece[column] for piece in pieces]) for column in columns}


def share_rows(rows: Table, counts: Sequence[int]) -> list[Table]:
    """Cut the rows of several ranks into a table for each, with so many rows.

    Ranks run in step, so their columns are mostly equal or differ little. The tables keep only
    the differences, and take less than half the memory of their arrays.
    """
    if len(counts) < 2:
        return [rows] * len(counts)
    return _cut({column: _split(values, counts) for column, values in rows.items()}, counts)


def share_tables(tables: Sequence[Table]) -> list[Table]:
    """Return several ranks' tables of one name in the form that `share_rows` gives them."""
    counts = [*map(count_rows, tables)]
    if len(tables) < 2 or not any(counts):
        return list(tables)
    store: dict[str, _Parts] = {}
    for column, first in tables[0].items():
        own = [table[column] for table in tables]
        is_same = all(values is first for values in own)
        store[column] = (first, None) if is_same else _split(np.concatenate(own), counts)
    return _cut(store, counts)


def _cut(store: dict[str, _Parts], counts: Sequence[int]) -> list[Table]:
    bounds = pairwise(accumulate(counts, initial=0))
    return [_SharedRows(store, first, last) for first, last in bounds]


def _split(values: NDArray[Any], counts: Sequence[int]) -> _Parts:
    """Return what the ranks' values in a column have in common, and the rest."""
    is_even = min(counts) == max(counts)
    rows = values.reshape(-1, counts[0] if is_even else 1)
    first = rows[0].copy()
    bits = rows.view(np.int64) if values.dtype == float else rows  # So that NaN equals NaN.
    if (bits[-1] == bits[0]).all() and (bits == bits[0]).all():
        return first if is_even else first.repeat(max(counts)), None
    if values.dtype == np.int64:
        rest = (rows - first).ravel()
        if rest.min() >= -(2**31) and rest.max() < 2**31:
            return first, rest.astype(np.int32)
    elif values.dtype == float:
        with np.errstate(over="ignore"):
            short = values.astype(np.float32)
        if short.astype(float).tobytes() == values.tobytes():  # Many readings are whole numbers.
            return np.array([-0.0]), short
    return None, values
