"""The cost of a unit of work at a size that was not run, from its cost at those that were.

Cost is workers × time / work, so ideal scaling keeps it constant, whether strong or weak. It is
modelled as a + b·p^k. With k = 1 that is Amdahl's law; k = 0 stands for a logarithm, k < 0 for an
overhead that levels off, and k > 1 for a time that turns upward. The cost may also jump
once, as where a job outgrows a node, which says nothing of the trend.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

#: (size, cost), by rising size.
Costs = Sequence[tuple[int, float]]

#: The values of k that are tried: from -1 to 2, in quarters.
_EXPONENTS = tuple(quarter / 4 for quarter in range(-4, 9))
#: The prior of k, as a mean and a deviation: training usually lies between a logarithm and
#: Amdahl's law.
_USUAL_EXPONENT, _EXPONENT_SPREAD = 0.8, 0.5
#: The noise levels that are tried: how far the largest size may be off the curve, as a share of
#: its cost.
_NOISES = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16)
#: Each halving of the size multiplies the noise by this, since other limits rule small jobs.
_FADING = 1.6
#: The prior odds of a jump between two given sizes, divided by the usual height of a jump.
_JUMP_DENSITY = 0.08
#: How many of the largest sizes are fitted, and how many are back-tested. Fitting smaller ones
#: adds nothing, and would make the back-test quadratic.
_MOST_SIZES, _MOST_BACKTESTS = 8, 3
#: The fitted cost at the largest size is kept within these multiples of the measured one.
_LOWEST_LEVEL, _HIGHEST_LEVEL = 0.9, 1.1
#: The relative error per doubling that no curve foresees, as from another level of the network.
_SURPRISE = 0.12
#: The interval's fast side is this share of its slow side, since most surprises are slow ones.
_FAST_SIDE = 0.85
#: The standard deviations on either side of the mean that hold 90 % of a normal distribution.
_NINE_IN_TEN = 1.645


@dataclass(frozen=True)
class Estimate:
    """A predicted cost, with an interval that is meant to hold the truth 9 times in 10."""

    cost: float
    low: float
    high: float


@dataclass(frozen=True)
class Backtest:
    """A measured size, as the smaller ones would have predicted it."""

    size: int
    #: Predicted / measured − 1.
    error: float
    #: How many doublings it lies above the largest size that the prediction used.
    doublings: float


def backtest(costs: Costs) -> list[Backtest]:
    """Predict each of the largest sizes from the smaller ones, and return the errors.

    Up to three sizes are tested, each of which needs two or more sizes below it.
    """
    return [
        Backtest(size, _predict(costs[:i], size)[0] / cost - 1, math.log2(size / costs[i - 1][0]))
        for i, (size, cost) in enumerate(costs)
        if i >= max(2, len(costs) - _MOST_BACKTESTS)
    ]


def extrapolate(costs: Costs, size: int, noise: float = 0.0) -> Estimate:
    """Estimate the cost at a size above the measured ones, of which there must be two or more.

    `noise` is the relative standard deviation between repeats.
    """
    cost, doubt = _predict(costs, size)
    doublings = math.log2(size / costs[-1][0])
    trials = backtest(costs)
    misses = [math.log1p(trial.error) / max(trial.doublings, 1) for trial in trials]
    # The newest trial counts most. Without any, the curve's shape is a guess.
    weights = [2.0**i for i in range(len(misses))]
    squares = sum(w * miss**2 for w, miss in zip(weights, misses, strict=True))
    miss = math.sqrt(squares / sum(weights)) if trials else _SURPRISE
    reach = max(doublings, math.sqrt(doublings), 0.5)
    # The trials and the curves' disagreement are two views of one misfit, so they do not add.
    width = math.hypot(_SURPRISE * reach, max(miss * reach, doubt), _NINE_IN_TEN * noise)
    return Estimate(cost, cost * math.exp(-_FAST_SIDE * width), cost * math.exp(width))


def interpolate(costs: Costs, size: int, noise: float = 0.0) -> Estimate:
    """Estimate the cost at a size between two measured ones.

    The interval spans both their costs, since the cost may jump anywhere between them, as at a
    node's edge.
    """
    index = bisect.bisect([p for p, _ in costs], size)
    (p0, c0), (p1, c1) = costs[index - 1], costs[index]
    share = math.log(size / p0) / math.log(p1 / p0)
    power_law = c0 * math.pow(c1 / c0, share)
    amdahl = c0 + (c1 - c0) * (size - p0) / (p1 - p0)
    margin = math.exp(math.hypot(_SURPRISE / 2, _NINE_IN_TEN * noise))
    cost = math.sqrt(power_law * amdahl)
    return Estimate(cost, min(c0, c1, cost / margin), max(c0, c1, cost * margin))


def _predict(costs: Costs, size: int) -> tuple[float, float]:
    """Return the predicted cost at `size`, and the standard deviation of its logarithm.

    Both are taken over all candidate curves, weighted by how well each fits.
    """
    last_size, last_cost = costs[-1]
    recent = [(p / last_size, cost / last_cost) for p, cost in costs[-_MOST_SIZES:]]
    fits = [
        fit
        for exponent in _EXPONENTS
        for jump in range(len(recent) if len(recent) > 2 else 1)
        for fit in _fits(recent, exponent, jump, size / last_size)
    ]
    best = max(score for score, _ in fits)
    weighted = [(math.exp(score - best), value) for score, value in fits]
    total = sum(weight for weight, _ in weighted)
    mean = sum(weight * value for weight, value in weighted) / total
    variance = sum(weight * (value - mean) ** 2 for weight, value in weighted) / total
    return last_cost * math.exp(mean), math.sqrt(variance)


def _fits(
    costs: Sequence[tuple[float, float]], exponent: float, jump: int, target: float
) -> Iterator[tuple[float, float]]:
    """Fit one curve, and yield (log probability, log prediction) for each level of noise.

    Sizes and costs are relative to the last. Those before index `jump` have a level of their own.
    """

    def shape(size: float) -> float:
        return (math.pow(size, exponent) - 1) / exponent if exponent else math.log(size)

    rows = [(shape(p), c, (c * math.pow(_FADING, -math.log2(p))) ** -2) for p, c in costs]
    groups = [_Moments.of(group) for group in (rows[:jump], rows[jump:]) if group]
    leverage = sum(group.xx for group in groups)
    slope = sum(group.xy for group in groups) / leverage
    residual = max(sum(group.yy - slope * group.xy for group in groups), 0)
    levels = [group.y - slope * group.x for group in groups]
    prior = -(((exponent - _USUAL_EXPONENT) / _EXPONENT_SPREAD) ** 2) / 2
    if jump:
        if levels[1] < levels[0]:
            return
        # The more exactly the sizes pin a jump's height down, the more of a coincidence it is.
        whole = _Moments.of(rows)
        precision = groups[0].weight * groups[1].weight * leverage / (whole.weight * whole.xx)
        prior += math.log(_JUMP_DENSITY * math.sqrt(math.tau / precision))
    # Where no curve fits, the largest size is the best evidence of the level.
    level = min(max(levels[-1], _LOWEST_LEVEL), _HIGHEST_LEVEL)
    # Gains beyond the ideal come from caches and memory, and run out: never count on more. And
    # sizes close together can give any slope, so the time at most doubles with the workers.
    predicted = min(level + max(slope, 0) * shape(target), target**2 * level)
    for noise in _NOISES:
        fit = -residual / (2 * noise**2) - (len(rows) - 1 - len(groups)) * math.log(noise)
        yield prior + fit, math.log(predicted)


@dataclass(frozen=True)
class _Moments:
    """The weighted means of rows (x, y, weight), and their sums of products about those."""

    weight: float
    x: float
    y: float
    xx: float
    xy: float
    yy: float

    @classmethod
    def of(cls, rows: Sequence[tuple[float, float, float]]) -> _Moments:
        weight = sum(w for _, _, w in rows)
        mean_x = sum(w * x for x, _, w in rows) / weight
        mean_y = sum(w * y for _, y, w in rows) / weight
        centred = [(x - mean_x, y - mean_y, w) for x, y, w in rows]
        xx = sum(w * x * x for x, _, w in centred)
        xy = sum(w * x * y for x, y, w in centred)
        return cls(weight, mean_x, mean_y, xx, xy, sum(w * y * y for _, y, w in centred))
