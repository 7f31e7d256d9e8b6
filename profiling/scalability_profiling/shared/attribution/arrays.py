"""The array types of this package, and small operations on them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

#: A block of rows holds up to so many cells, or else a single row.
_BLOCK_CELLS = 2**18


def row_blocks(matrix: NDArray[Any]) -> list[slice]:
    """Split a matrix's rows into blocks, so that what is derived from one block stays small."""
    count = max(_BLOCK_CELLS // max(matrix.shape[1], 1), 1)
    return [slice(first, first + count) for first in range(0, len(matrix), count)]


def lower_median(values: Floats) -> Floats:
    """Return the median over ranks. Of two ranks, it is the one with the lower value."""
    at = (len(values) - 1) // 2
    return np.array(np.partition(values, at, axis=0)[at])


def median(values: Floats, axis: int) -> Floats:
    """Return the median along an axis, of the values that are not NaN."""
    return quantile(values, 0.5, axis)


def quantile(values: Floats, share: float, axis: int) -> Floats:
    """Return a quantile along an axis, of the values that are not NaN.

    NumPy's own `nanquantile` takes one slice at a time, and warns.
    """
    if not values.shape[axis]:
        return np.full(np.delete(values.shape, axis), np.nan)
    ordered = np.sort(values, axis=axis)
    last = np.maximum(np.count_nonzero(~np.isnan(values), axis=axis, keepdims=True) - 1, 0)
    low, high = (
        np.take_along_axis(ordered, rounded(share * last).astype(np.intp), axis)
        for rounded in (np.floor, np.ceil)
    )
    return np.asarray((low + (high - low) * (share * last % 1)).squeeze(axis))
