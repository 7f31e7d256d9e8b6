"""Find ranks that stand out in more windows of time, closer together, than chance explains."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Mask

#: A finding counts if chance would give it with less than this probability.
SIGNIFICANCE = 0.001
#: An excess below this share of a window is never counted.
FLOOR = 0.002
#: No window is taken to stand out by chance less often than this, however calm the others are.
_LEAST_CHANCE = 0.002
#: An episode takes so many hits, or two in a job that has no more than so many windows.
_LEAST_HITS, _FEW_WINDOWS = 3, 12
#: A hit is an excess above this multiple of this quantile of the normal ranks' windows.
_HIT_FACTOR, _NORMAL_QUANTILE = 3, 0.95
#: Of a rank's hits, only those count that exceed this share of this quantile of them.
_STRONG_SHARE, _STRONG_QUANTILE = 0.25, 0.7
#: In the search for a stretch, four windows without a hit cancel one with. A window that was
#: not measured only breaks ties.
_MISS_SCORE, _UNSEEN_SCORE = -0.26, -1e-3


@dataclass(frozen=True)
class Episode:
    """A stretch of windows in which one rank stood out from its peers."""

    rank: int
    #: The windows from its first hit to its last.
    during: slice
    #: For each window, whether the rank stood out in it.
    hits: Mask
    p_value: float


def find_episodes(share: Floats, seen: Mask, most_ranks: int) -> Iterator[Episode]:
    """Yield each rank's densest stretch of standing out, if it is significant.

    Args:
        share: Each rank's excess over its peers, as a share of the window. Ranks × windows.
        seen: The cells that were measured.
        most_ranks: How many ranks may be slow. The others show what is normal.
    """
    least = _LEAST_HITS if share.shape[1] > _FEW_WINDOWS else 2
    normal = np.argsort(-np.sort(share, axis=1)[:, -least])[most_ranks:]
    rest = share[normal][seen[normal]]
    if not len(rest):
        return
    level = max(FLOOR, _HIT_FACTOR * float(np.quantile(rest, _NORMAL_QUANTILE)))
    chance, mean_square = chance_above(rest, level), float(np.mean(rest**2))
    hits = seen & (share > level)
    for rank in np.flatnonzero(hits.sum(axis=1) >= least).tolist():
        # A rank that is somewhat late all along, and very late for a while, is slow for that while.
        own = hits[rank] & (
            share[rank] > _STRONG_SHARE * np.quantile(share[rank][hits[rank]], _STRONG_QUANTILE)
        )
        during = densest(own, seen[rank])
        # With few windows to count, Chebyshev's bound on so large a value says more.
        bound = max(mean_square / float(share[rank][own].min()) ** 2, _LEAST_CHANCE)
        count, trials = int(own[during].sum()), int(seen[rank][during].sum())
        tail = binomial_tail(count, trials, min(chance, bound)) if count >= least else 1
        p_value = min(tail * share.size, 1.0)  # Any rank, from any window on, could have.
        if p_value < SIGNIFICANCE:
            yield Episode(rank, during, own, p_value)


def chance_above(normal: Floats, level: float) -> float:
    """Estimate how often a normal value exceeds the level, by Laplace's rule of succession."""
    return max((np.count_nonzero(normal > level) + 1) / (normal.size + 2), _LEAST_CHANCE)


def densest(hits: Mask, seen: Mask) -> slice:
    """Return the stretch of windows in which hits outweigh misses most."""
    scores = np.where(hits, 1, np.where(seen, _MISS_SCORE, _UNSEEN_SCORE))
    total = np.concatenate([[0], np.cumsum(scores)])
    stop = int(np.argmax(total - np.minimum.accumulate(total)))
    return slice(int(np.argmin(total[: stop + 1])), stop)


def binomial_tail(hits: int, trials: int, chance: float) -> float:
    """Return the probability of at least so many hits."""
    terms = (
        math.lgamma(trials + 1) - math.lgamma(k + 1) - math.lgamma(trials - k + 1)
        + k * math.log(chance) + (trials - k) * math.log1p(-chance)
        for k in range(hits, trials + 1)
    )  # fmt: skip
    return sum(map(math.exp, terms))
