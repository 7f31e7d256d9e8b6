"""Turn the columns in a spool's records, which are JSON lists, into arrays."""

from __future__ import annotations

import functools
import json
import math
import operator
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import DTYPES, EMPTY, load_stored
from scalability_profiling.shared.job.tables import Table, share_tables

#: Some rows of a table, as each column's JSON text.
Texts = Mapping[str, Any]
#: By table and column, the text that was parsed last and its values.
Parsed = dict[tuple[str, str], tuple[bytes, NDArray[Any]]]

#: Waiting texts are turned into arrays after so many additions.
_MOST_WAITING = 128
_CODES = {kind: np.dtype(dtype).char for kind, dtype in DTYPES.items()}


def as_texts(columns: Mapping[str, Any]) -> Texts:
    return {name: json.dumps(values).encode() for name, values in columns.items()}


class GrowingTable:
    """A table that takes its rows as text, and parses many of them at once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._chunks: list[Table] = []
        self._waiting: list[Texts] = []

    def add(self, columns: Texts) -> None:
        self._waiting.append(columns)
        if len(self._waiting) == _MOST_WAITING:
            self.parse_waiting({})

    def parse_waiting(self, parsed: Parsed) -> None:
        """Parse what was added, but not a column whose text is that in `parsed`, which it updates.

        Most columns are the same as the neighbouring rank's.
        """
        if not self._waiting:
            return
        chunk = {}
        for column, kind in schema.TABLES[self._name].items():
            try:
                text = b",".join([columns[column] for columns in self._waiting])
            except KeyError:
                raise DamagedRunError(f"its {self._name} table lacks the column {column}") from None
            known = parsed.get((self._name, column))
            if known is None or known[0] != text:
                known = parsed[self._name, column] = text, _parse(b"[%b]" % text, kind)
            chunk[column] = known[1]
        self._chunks.append(chunk)
        self._waiting = []

    def whole(self) -> Table:
        """Return all rows so far."""
        self.parse_waiting({})
        if len(self._chunks) > 1:
            chunks, self._chunks = [*map(dict, self._chunks)], []
            # One column at a time, so that no table is in memory twice.
            joined = {c: np.concatenate([chunk.pop(c) for chunk in chunks]) for c in [*chunks[0]]}
            self._chunks = [joined]
        return self._chunks[0] if self._chunks else EMPTY[self._name]

    @staticmethod
    def share(tables: Sequence[GrowingTable]) -> None:
        """Let several ranks' tables of one name keep their rows so far together."""
        shared = share_tables([table.whole() for table in tables])
        for table, rows in zip(tables, shared, strict=True):
            table._chunks = [rows]


def _parse(text: bytes, kind: type) -> NDArray[Any]:
    """Return the values in a JSON list of lists, as one array."""
    values = functools.reduce(operator.iadd, load_stored(text))
    if kind is str:
        count = len(values) if values and values.count(values[0]) == len(values) else 1
        texts = map(sys.intern, map(str, values[: len(values) // count]))
        return np.array([*texts], dtype=object).repeat(count)
    # This is several times faster than NumPy's own conversion.
    code = _CODES[kind]
    if kind is float and b"n" in text:
        values = [math.nan if value is None else value for value in values]
    try:
        return np.frombuffer(struct.Struct(f"{len(values)}{code}").pack(*values), dtype=code)
    except struct.error:
        return np.array(values, dtype=code)
