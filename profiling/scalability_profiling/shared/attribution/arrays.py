"""The array types of this package, and small operations on them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
#: Integers that may have only 32 bits. Sum them or combine them with `Integers`, not each other.
Lengths = NDArray[np.signedinteger[Any]]

_Scalar = TypeVar("_Scalar", bound=np.generic)

#: A block of rows holds up to so many cells, which fit a core's cache, or else a single row.
_BLOCK_CELLS = 2**15


def rows_per_block(columns: int) -> int:
    return max(_BLOCK_CELLS // max(columns, 1), 1)


def row_blocks(matrix: NDArray[Any]) -> list[slice]:
    """Split a matrix's rows into blocks, so that what is derived from one block stays small."""
    count = rows_per_block(matrix.shape[1])
    return [slice(first, first + count) for first in range(0, len(matrix), count)]


def columns_of(matrix: NDArray[_Scalar], chosen: Integers | Mask | slice) -> NDArray[_Scalar]:
    """Return `matrix[:, chosen]`, which may be a view.

    NumPy's own indexing copies column by column, which is several times slower for many ranks.
    """
    if isinstance(chosen, slice):
        return matrix[:, chosen]
    at = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
    if len(at) and (np.diff(at) == 1).all():
        return matrix[:, at[0] : at[-1] + 1]
    return matrix.take(at, axis=1)


def column_range(blocks: Iterable[NDArray[_Scalar]]) -> NDArray[_Scalar]:
    """Return each column's least and greatest value over these blocks of rows, as two rows."""
    ranges = (np.array([block.min(axis=0), block.max(axis=0)]) for block in blocks)
    whole = next(ranges)
    for least, greatest in ranges:
        np.minimum(whole[0], least, out=whole[0])
        np.maximum(whole[1], greatest, out=whole[1])
    return whole


def lower_median(values: Floats) -> Floats:
    """Return the median over ranks. Of two ranks, it is the one with the lower value."""
    at = (len(values) - 1) // 2
    by_rank = np.array(values.T, order="C")  # It is much quicker along rows.
    by_rank.partition(at, axis=-1)
    return np.array(by_rank[..., at].T)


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
