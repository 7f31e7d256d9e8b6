"""Predict the cost of a unit of work from its trend alone, where nothing else is known of the runs.

The cost is modelled as a + b·p^k. With k = 1 that is Amdahl's law; k = 0 stands for a logarithm,
k < 0 for an overhead that levels off, and k > 1 for a time that turns upward. The cost may also
jump once, as where a job outgrows a node, which says nothing of the trend.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

#: (size, cost), by rising size. Cost is workers × time / work, which ideal scaling keeps constant.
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
#: How many of the largest sizes are fitted. Fitting smaller ones adds nothing.
_MOST_SIZES = 8
#: The fitted cost at the largest size is kept within these multiples of the measured one.
_LOWEST_LEVEL, _HIGHEST_LEVEL = 0.9, 1.1


def predict_by_curves(costs: Costs, size: int) -> tuple[float, float]:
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
