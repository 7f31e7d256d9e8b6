"""Integrate a GPU's samples over time, allowing for samples that start late and drift."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.job.counted_time import MAX_SAMPLE_GAP_NS
from scalability_profiling.shared.store.base import History

#: A gap is long if it exceeds both this many usual intervals and `MAX_SAMPLE_GAP_NS`.
_MAX_GAP_INTERVALS = 3


def integrate(history: History, interval_s: float, windows_ms: Floats) -> tuple[Floats, Floats]:
    """Return the samples' integral (value × seconds) in each window, and the seconds they cover.

    `windows_ms` is a (windows, 2) array of starts and ends. Each result has the shape (windows,). A
    sample stands for the time up to halfway to its neighbours, but not across a long gap.
    """
    history = history[np.isfinite(history["value"]) & (history["value"] >= 0)]
    if not len(history):
        return np.zeros(len(windows_ms)), np.zeros(len(windows_ms))
    history = history[np.argsort(history["time_ms"], kind="stable")]
    origin_ms = history["time_ms"][0]
    times_s = (history["time_ms"] - origin_ms) / 1000
    gaps_s = np.diff(times_s)
    usual_s = float(np.median(gaps_s[gaps_s > 0])) if gaps_s.any() else interval_s
    long = gaps_s > max(_MAX_GAP_INTERVALS * usual_s, MAX_SAMPLE_GAP_NS / 1e9)
    reach_s = np.concatenate([[usual_s], np.where(long, usual_s, gaps_s), [usual_s]]) / 2
    edges_s = np.column_stack([times_s - reach_s[:-1], times_s + reach_s[1:]]).ravel()
    lengths_s = reach_s[:-1] + reach_s[1:]

    def inside(amounts: Floats) -> Floats:
        running = np.repeat(np.concatenate([[0], np.cumsum(amounts)]), 2)[1:-1]
        at = np.interp((windows_ms - origin_ms) / 1000, np.maximum.accumulate(edges_s), running)
        return np.asarray(at[:, 1] - at[:, 0])

    return inside(lengths_s * history["value"]), inside(lengths_s)
