"""Keep the tables of many ranks small in memory, and quick to build."""

from __future__ import annotations

import contextlib
import math
import struct
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Rank, Table, concatenate, make_table

#: Each table without rows, by its name.
EMPTY = {name: concatenate(name, []) for name in schema.TABLES}

#: Waiting lists are turned into arrays after so many additions.
_PACKED_ADDITIONS = 128


class GrowingTable:
    """A table that takes its rows as lists, and turns many of them into arrays at once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._chunks: list[Table] = []
        self._waiting: dict[str, list[Any]] = {}
        self._additions = 0

    def add(self, columns: dict[str, list[Any]]) -> None:
        """Append rows, given as a list for each column. The lists may be kept and extended."""
        # Extending, because lists that were kept would keep the garbage collector busy.
        if waiting := self._waiting:
            for column, values in columns.items():
                if column in waiting:
                    waiting[column] += values
        else:
            self._waiting = columns
        self._additions += 1
        if self._additions % _PACKED_ADDITIONS == 0:
            self._pack_waiting()

    def whole(self, neighbours: Table) -> Table:
        """Return all rows so far, sharing the columns that equal those of the neighbouring rank."""
        if self._waiting or len(self._chunks) > 1:
            self._pack_waiting()
            chunks, self._chunks = [*map(dict, self._chunks)], [{}]
            for column in list(chunks[0]):  # One at a time, so that no table is in memory twice.
                parts = [chunk.pop(column) for chunk in chunks]
                values = np.concatenate(parts) if len(parts) > 1 else parts[0]
                self._chunks[0][column] = shared(values, neighbours.get(column))
        return self._chunks[0] if self._chunks else EMPTY[self._name]

    def _pack_waiting(self) -> None:
        if self._waiting:
            kinds = schema.TABLES[self._name]
            packed = {c: _pack(v, kinds[c]) for c, v in self._waiting.items() if c in kinds}
            self._chunks.append(make_table(self._name, packed))
            self._waiting = {}


def _pack(values: list[Any], kind: type) -> Any:
    """Convert a list to an array, several times faster than NumPy does, or else return the list."""
    constant = values and values[0] == values[-1] and values.count(values[0]) == len(values)
    if kind is str:
        some = values[:1] if constant else values
        texts = np.array([*map(sys.intern, map(str, some))], dtype=object)
        return texts.repeat(len(values) if constant else 1)
    if constant:
        return np.array(values[:1], dtype=kind).repeat(len(values))
    code = np.dtype(np.int64).char if kind is int else "d"
    pack = struct.Struct(f"{len(values)}{code}").pack
    with contextlib.suppress(struct.error):
        return np.frombuffer(pack(*values), dtype=code)
    with contextlib.suppress(struct.error):
        return np.frombuffer(pack(*[math.nan if v is None else v for v in values]), dtype=code)
    return values


def shared(values: NDArray[Any], neighbours: NDArray[Any] | None) -> NDArray[Any]:
    """Return the neighbouring rank's column if it has the same values, and otherwise `values`.

    About half of all columns are the same. So a rank's columns must never be changed in place.
    """
    if neighbours is None or neighbours is values or len(values) > len(neighbours):
        return values
    start = neighbours if len(values) == len(neighbours) else neighbours[: len(values)]
    # As bytes, so that NaN equals NaN. Strings are then equal only if they are one object.
    return start if values.tobytes() == start.tobytes() else values


def shared_facts(facts: dict[str, Any], neighbour: Rank | None) -> dict[str, Any]:
    """Return a rank's facts, with the neighbouring rank's objects for those that are equal."""
    known = neighbour.stored if neighbour else {}
    return {
        sys.intern(key): known[key] if key in known and known[key] == value else value
        for key, value in facts.items()
    }
