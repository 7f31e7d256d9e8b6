"""Find where TP groups end, among ranks whose busiest streams make the same calls.

Neighbours in a TP group keep in step. Neighbours in two replicas drift apart within a step.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_report.diagnosis.layout.series import CallSeries

_MAX_TP = 64
#: A floor under the noise, so that a tiny contrast between very even pairs does not score highly.
_LEAST_NOISE = 0.07
#: Two streams are compared only if they share this many calls. Outliers are clipped only among
#: more pairs than this.
_LEAST_CALLS, _FEW_PAIRS = 20, 6
#: A pair's shortfall from the usual slack counts up to this share, and with this weight.
_MAX_SHORTFALL, _SHORTFALL_WEIGHT = 0.3, 4
#: At least half of the pairs lie within a TP group, so this quantile from the tight end is such a
#: pair. Looseness is clipped at this margin above this quantile, so that no slow rank decides.
_INNER_QUANTILE, _CLIP_MARGIN, _CLIP_QUANTILE = 0.4, 0.5, 0.7
#: The first call in this many is warm-up. The least lead is taken at this quantile, to pass over
#: odd calls. Logs give microseconds, so that much is added to a spread before its logarithm.
_CALLS_PER_WARM_UP, _LEAD_QUANTILE, _LEAST_SPREAD_NS = 10, 0.02, 1000


def tensor_size(busiest: dict[int, CallSeries], stage: int, *, exact: bool) -> tuple[int, float]:
    """Return the likeliest TP size below the stage's, and by how many standard errors it shows."""
    pairs = [
        (second.rank, *_compare(first, second))
        for first, second in pairwise(busiest[rank] for rank in sorted(busiest))
        if second.rank == first.rank + 1 and second.rank % stage
    ]
    measured = np.array([pair for pair in pairs if np.isfinite(pair[1])]).reshape(-1, 3)
    rank, looseness, slack = measured[:, 0].astype(np.int64), measured[:, 1], measured[:, 2]
    overtaking = np.zeros(len(rank))
    for own in (rank // stage == first for first in np.unique(rank // stage)):
        looseness[own] -= np.quantile(looseness[own], _INNER_QUANTILE)
        if (usual := np.quantile(slack[own], 1 - _INNER_QUANTILE)) > 0:
            overtaking[own] = _SHORTFALL_WEIGHT * np.clip(1 - slack[own] / usual, 0, _MAX_SHORTFALL)
    if len(rank) > _FEW_PAIRS:  # A slow rank's pairs are far looser than any other.
        looseness = looseness.clip(
            max=max(np.quantile(looseness, _CLIP_QUANTILE) + _CLIP_MARGIN, _CLIP_MARGIN)
        )
    sizes = range(2, min(stage // 2 + 1, _MAX_TP) + 1)
    scores = [
        (size, _score(rank % size == 0, sign))
        for size in sizes
        if -stage % size <= (0 if exact else 1)
        for sign in (looseness, overtaking)
    ]
    return max([(1, 0.0), *scores], key=lambda scored: scored[1])


def _score(edge: NDArray[np.bool_], sign: Floats) -> float:
    """Return by how many standard errors `sign` is higher for the pairs at a group's edge."""
    if edge.all() or not edge.any():
        return 0
    contrast = sign[edge].mean() - sign[~edge].mean()
    left = np.where(edge, sign - contrast, sign)
    noise = max(left.std() * (len(left) / max(len(left) - 2, 1)) ** 0.5, _LEAST_NOISE)
    return float(contrast / noise / (1 / edge.sum() + 1 / (~edge).sum()) ** 0.5)


def _compare(first: CallSeries, second: CallSeries) -> tuple[float, float]:
    """Return two signs of how closely two streams keep in step. No clock offset affects them.

    One is how widely the lag between the streams varies, as a logarithm. The other is the least
    time in nanoseconds from either's call to the other's next, summed both ways. Where calls block,
    that holds a whole piece of work for each of two peers, however slow one is. Both are NaN if the
    streams share too few calls.
    """
    common, here, there = np.intersect1d(first.sequence, second.sequence, True, return_indices=True)
    if len(here) < _LEAST_CALLS:
        return np.nan, np.nan
    steady = slice(len(here) // _CALLS_PER_WARM_UP, None)
    one, other = first.time_ns[here][steady], second.time_ns[there][steady]
    lag, follows = one - other, np.diff(common[steady]) == 1
    ordered, half = np.sort(lag), len(lag) // 2
    spreads = [(ordered[half:] - ordered[:-half]).min()] + [
        np.median(np.abs(lag[apart:] - lag[:-apart]))
        for apart in (len(lag) // 7, len(lag) // 11 + 1)
    ]
    leads = [(a[1:] - b[:-1])[follows] for a, b in ((one, other), (other, one))]
    slack = sum(float(np.quantile(lead, _LEAD_QUANTILE)) for lead in leads) if follows.any() else 0
    return float(np.log(_LEAST_SPREAD_NS + np.array(spreads)).mean()), slack
