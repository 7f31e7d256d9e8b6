"""How far two times can differ by chance. Variances are relative: of the logarithm of a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, median

from scalability_report.comparison.matching import Pair
from scalability_report.comparison.sides import ComparedPoint

#: The chance that any size at all is called changed when none is.
FALSE_ALARMS = 0.05
#: The standard deviation between runs, where no repeats show it.
ASSUMED_SPREAD = 0.02
#: The noise is at least the first, as a share of the time: repeats are mostly run back to back, and
#: do not show the drift from day to day. The second caps its logarithm, so that exp() stays finite.
LEAST_MARGIN, _MAX_LOG_MARGIN = 0.01, 100
#: Two or three repeats say little about their own spread, so a size borrows up to 4 degrees of
#: freedom from the other sizes, unless its variance is over 6 times their typical one.
_BORROWED_DEGREES, _MAX_VARIANCE_RATIO = 4, 6


@dataclass(frozen=True)
class Noise:
    """How much a pair's two times can differ by chance."""

    #: The largest change in the logarithm of the time that chance explains.
    margin: float
    #: The spread between runs that stands in where there were no repeats.
    assumed_spread: float | None


def estimate_noise(pairs: Sequence[Pair]) -> list[Noise]:
    """Return each pair's noise, from t-tests that share one chance of a false alarm."""
    chance = FALSE_ALARMS / len(pairs)
    pooled = [_pooled(pair) for pair in pairs]
    noises = []
    for index, pair in enumerate(pairs):
        others = [(v, d) for i, (v, d) in enumerate(pooled) if d and i != index]
        # The median of a sample variance lies below the true one, by Wilson and Hilferty's factor.
        typical = median(v / (1 - 2 / (9 * d)) ** 3 for v, d in others) if others else 0.0
        (variance, degrees), assumed = pooled[index], None
        if not degrees:
            share = 1 / pair.a.runs + 1 / pair.b.runs
            assumed = math.sqrt(max(ASSUMED_SPREAD**2, typical, *map(_variance, (pair.a, pair.b))))
            margin = NormalDist().inv_cdf(1 - chance / 2) * assumed * math.sqrt(share)
        else:
            margin = _margin(pair, variance, degrees, chance / 2 if others else chance)
            if others and variance <= _MAX_VARIANCE_RATIO * typical:
                borrowed = min(sum(d for _, d in others), _BORROWED_DEGREES)
                blend = (variance * degrees + typical * borrowed) / (degrees + borrowed)
                # Two tests, at half the chance each: a noisy size must not hide a quiet one.
                second = _margin(pair, max(variance, blend), degrees + borrowed, chance / 2)
                margin = min(margin, second)
        noises.append(Noise(min(max(margin, math.log1p(LEAST_MARGIN)), _MAX_LOG_MARGIN), assumed))
    return noises


def _margin(pair: Pair, variance: float, degrees: int, chance: float) -> float:
    pooled = variance * (1 / pair.a.runs + 1 / pair.b.runs)
    # Welch's error, which is the larger if the side with fewer runs is the noisier.
    unpooled = sum(_variance(point) / point.runs for point in (pair.a, pair.b))
    return t_quantile(chance, degrees) * math.sqrt(max(pooled, unpooled))


def t_quantile(chance: float, degrees: int) -> float:
    """Return the value that Student's t exceeds, in either direction, with this chance."""
    from scipy.special import stdtrit  # Late: it takes a tenth of a second.

    return float(stdtrit(degrees, 1 - chance / 2))


def _pooled(pair: Pair) -> tuple[float, int]:
    """Return the pooled relative variance of a pair's repeats, and its degrees of freedom."""
    repeated = [point for point in (pair.a, pair.b) if point.time_std_s is not None]
    degrees = sum(point.runs - 1 for point in repeated)
    squares = sum(_variance(point) * (point.runs - 1) for point in repeated)
    return squares / max(degrees, 1), degrees


def _variance(point: ComparedPoint) -> float:
    return ((point.time_std_s or 0) / point.time_s) ** 2
