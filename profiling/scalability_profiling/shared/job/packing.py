"""Keep the tables of many ranks small in memory."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Rank, Table, concatenate, count_rows

#: Each table without rows, by its name.
EMPTY = {name: concatenate(name, []) for name in schema.TABLES}

#: What several ranks have in common in a column, and the rest. Either may be nothing.
_Parts = tuple[NDArray[Any] | None, NDArray[Any] | None]


class _SharedRows(Mapping[str, NDArray[Any]]):
    """One rank's rows among those of its neighbours. A column must never be changed in place.

    For each column, `store` has what the ranks have in common, and the rest of all their values.
    """

    __slots__ = ("_first", "_last", "_store")

    def __init__(self, store: dict[str, _Parts], first: int, last: int) -> None:
        self._store, self._first, self._last = store, first, last

    def __getitem__(self, column: str) -> NDArray[Any]:
        common, rest = self._store[column]
        if rest is None:
            assert common is not None
            count = self._last - self._first
            return common if len(common) == count else common[:count]
        own = rest[self._first : self._last]
        return own if common is None else own + common

    def __iter__(self) -> Iterator[str]:
        return iter(self._store)

    def __len__(self) -> int:
        return len(self._store)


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
    return None, values


def shared_facts(facts: dict[str, Any], neighbour: Rank | None) -> dict[str, Any]:
    """Return a rank's facts, with the neighbouring rank's objects for those that are equal."""
    known = neighbour.stored if neighbour else {}
    return {
        sys.intern(key): known[key] if key in known and known[key] == value else value
        for key, value in facts.items()
    }
