"""Exact arithmetic on sets of half-open intervals, as (n, 2) arrays of integer nanoseconds."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

Intervals = NDArray[np.int64]


def union(*parts: ArrayLike) -> Intervals:
    """Return the same instants as sorted, disjoint intervals. Other functions need this form."""
    spans = np.concatenate([np.asarray(part, dtype=np.int64).reshape(-1, 2) for part in parts])
    edges = spans.ravel()
    if (edges[1:] > edges[:-1]).all():
        return edges.reshape(-1, 2)
    spans = spans[spans[:, 1] > spans[:, 0]]
    if not len(spans):
        return spans
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    reach = np.maximum.accumulate(spans[:, 1])
    opens = np.concatenate([[True], spans[1:, 0] > reach[:-1]])
    return np.column_stack([spans[opens, 0], reach[np.append(opens[1:], True)]])


def length(spans: Intervals) -> int:
    """Return the total length of the intervals."""
    return int((spans[:, 1] - spans[:, 0]).sum())


def covered_before(spans: Intervals, instants: ArrayLike) -> NDArray[np.int64]:
    """Return for each instant how much of `spans` lies before it."""
    at = np.asarray(instants, dtype=np.int64)
    if not len(spans):
        return np.zeros_like(at)
    edges = spans.ravel()
    passed = edges.searchsorted(at, side="right")
    # The ends that have passed, less the starts. Inside a span, the instant is its end so far.
    signed = np.concatenate([[0], edges])
    signed[1::2] *= -1
    return np.asarray(signed.cumsum().take(passed) + at * (passed & 1), dtype=np.int64)


def shared_length(spans: Intervals, windows: Intervals) -> int:
    """Return how much of `spans` lies inside `windows`."""
    return length(covered_before(spans, windows))


def subtract(spans: Intervals, holes: Intervals) -> Intervals:
    """Return the parts of `spans` that lie outside `holes`."""
    edges = np.unique(np.concatenate([spans.ravel(), holes.ravel()]))
    pieces = np.column_stack([edges[:-1], edges[1:]])
    return union(pieces[_inside(spans, pieces[:, 0]) & ~_inside(holes, pieces[:, 0])])


def _inside(spans: Intervals, instants: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(spans.ravel(), instants, side="right") % 2 == 1)
