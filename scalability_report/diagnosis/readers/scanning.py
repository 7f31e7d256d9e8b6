"""What the readers of collectives' logs share: their limits, and a table that grows by blocks."""

from __future__ import annotations

import re
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.errors import InputError
from scalability_report.diagnosis.evidence import CODES

MAX_CALLS = 100_000_000
MAX_STREAMS = 2_000_000
#: The last second since 1970 whose nanoseconds all fit in 63 bits.
LAST_SECOND: Final = 2**63 // 10**9 - 1

Integers = NDArray[np.int64]
Rows = NDArray[np.intp]
ColumnArrays = dict[str, NDArray[Any]]

_OPERATIONS: Final = {name.replace("_", ""): code for name, code in CODES.items()} | {
    "bcast": CODES["broadcast"],
    "alltoallv": CODES["all_to_all"],
    "alltoallpivot": CODES["all_to_all"],
    "allreducewithbias": CODES["all_reduce"],
}


class UnusableError(InputError):
    """The files of one format yield no evidence. It is only a warning if another format does."""


def holds(block: bytes, marker: bytes) -> bool:
    """Return `marker in block`, faster when the marker is absent."""
    # Looking for one byte is thirty times faster, and a busy log lacks most letters.
    return all(byte in block for byte in marker) and marker in block


def operation_code(name: bytes) -> int:
    """Return the code of an operation by NCCL's name for it, such as `ncclAllReduce`."""
    plain = re.sub(r"^(?:p?nccl|msccl)(?:func)?|_", "", name.decode().lower())
    return _OPERATIONS.get(plain, CODES["unknown"])


class Columns:
    """A table that grows by blocks."""

    def __init__(self, **types: Any) -> None:
        self.rows = 0
        self._types = types
        self._parts = {name: [np.zeros(0, kind)] for name, kind in types.items()}

    def add(self, keep: NDArray[np.bool_], **columns: NDArray[Any]) -> None:
        """Append the rows where `keep` is true. Raises InputError beyond MAX_CALLS rows."""
        kept = int(np.count_nonzero(keep))
        self.rows += kept
        if self.rows > MAX_CALLS:
            raise InputError(
                f"The logs hold more than the limit of {MAX_CALLS:,} calls. "
                "Give one job's logs, or the last part of each."
            )
        for name, values in columns.items():
            part = values if kept == len(keep) else values[keep]
            self._parts[name].append(part.astype(self._types[name]))

    def take(self) -> dict[str, NDArray[Any]]:
        """Return the whole columns. Call it only once.

        The blocks are freed one column at a time, to halve the peak of memory.
        """
        return {name: np.concatenate(self._parts.pop(name)) for name in self._types}


def check_streams(count: int) -> None:
    """Raise InputError if `count` is over the limit on streams."""
    if count > MAX_STREAMS:
        raise InputError(
            f"The logs name more than the limit of {MAX_STREAMS:,} streams. Give one job's logs."
        )


def rows_by_value(values: NDArray[Any]) -> dict[int, NDArray[np.intp]]:
    """Return the rows that hold each value, in order, with the values ascending."""
    if not len(values):
        return {}
    # Only 16-bit values get the radix sort, which pays unless they come in long runs.
    mixed = np.count_nonzero(values[1:] != values[:-1]) * 100 > len(values)
    small = mixed and values.min() >= -(2**15) and values.max() < 2**15
    order = np.argsort(values.astype(np.int16) if small else values, kind="stable")
    ordered = values[order]
    starts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    names = ordered[np.concatenate([[0], starts])].tolist()
    return dict(zip(names, np.split(order, starts), strict=True))
