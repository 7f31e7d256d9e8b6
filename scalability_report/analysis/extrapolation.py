"""The cost of a unit of work at a size that was not run, and how far to trust it.

Cost is workers × time / work, so ideal scaling keeps it constant, whether strong or weak. The
prediction comes from `step_model` where the layout is known, and from `cost_curves` otherwise.
This module chooses the sizes that it rests on, back-tests it, and gives it an interval.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from scalability_report.analysis.cost_curves import Costs, predict_by_curves
from scalability_report.analysis.step_model import StepModel

#: Takes the costs and a larger size. Returns its cost, and the standard deviation of the logarithm.
Predictor = Callable[[Costs, int], tuple[float, float]]
#: A forecast rests on a model of the layout's step, on curves through the measured costs, or on
#: the two measured sizes around it.
Method = Literal["step_model", "curves", "interpolation"]

#: A run is far too slow if it costs this many times what the other sizes suggest. The 1B model
#: of the Ultra-Scale Playbook has such runs, from 1.6 to 40 times too slow.
_FAR_TOO_SLOW = 1.5
#: The same for the smallest size, whose cost may well be twice the next if it is short of memory.
_FAR_TOO_SLOW_AT_FIRST = 3
#: How many of the largest sizes are back-tested.
_MOST_BACKTESTS = 3
#: The standard deviations on either side of the mean that hold 90 % of a normal distribution.
_NINE_IN_TEN = 1.645

#: The relative error per doubling that no curve foresees, as from another level of the network.
_SURPRISE = 0.12
#: For curves, the interval's fast side is this share of its slow side, since most surprises are
#: slow ones.
_FAST_SIDE = 0.85

# The next settings were chosen so that at least 9 in 10 intervals hold on the Playbook's 1B model.

#: The relative error per doubling that the step model does not foresee: usually, and where the
#: network may hold a job up. A pipeline waits for its slowest link, and its runs vary more. Jobs
#: that never left one node get the larger value too, though the Playbook has none to show it.
_STEP_SURPRISE, _NETWORK_SURPRISE = 0.09, 0.18
#: The step model's error on the fast side, per doubling and as a share of the predicted growth. A
#: steep rise may be the bad luck of the last run, which the next does not share.
_STEP_RELIEF, _DOUBTED_GROWTH = 0.03, 0.9
#: Jobs with more GPUs than this span more of a network that others use too.
MANY_GPUS = 128
#: There, what is not foreseen is so many times larger.
_WIDENING = 1.75


@dataclass(frozen=True)
class Backtest:
    """A measured size, as the smaller ones would have predicted it."""

    size: int
    #: Predicted / measured − 1.
    error: float
    #: How many doublings it lies above the largest size that the prediction used.
    doublings: float


@dataclass(frozen=True)
class Estimate:
    """A predicted cost, with an interval that is meant to hold the truth 9 times in 10."""

    cost: float
    low: float
    high: float
    method: Method
    trials: tuple[Backtest, ...] = ()
    #: The measured sizes that were left out as far too slow.
    discounted: tuple[int, ...] = ()
    #: Whether the largest size is far too slow. Only a further run can tell a limit from bad luck,
    #: so the cost assumes a limit, and the interval reaches down to what bad luck would mean.
    ends_abruptly: bool = False


def extrapolate(
    costs: Costs,
    size: int,
    noise: float = 0.0,
    *,
    model: StepModel | None = None,
    gpus_per_worker: float = 1.0,
) -> Estimate:
    """Estimate the cost at a size above the measured ones, of which there must be two or more.

    `noise` is the relative standard deviation between repeats. Without a `model`, curves are used.
    """
    discounted = _lone_slow_sizes(costs)
    costs = [pair for pair in costs if pair[0] not in discounted]
    predict = model.predict if model else predict_by_curves
    trials = _backtest(costs, predict)
    ends_abruptly = _ends_abruptly(costs, trials)
    if model and ends_abruptly:
        # The model would take the rise for an exchange that goes on growing. On the Playbook's 1B
        # model that gave twice the true time. Curves allow for a jump, and had little bias.
        model, predict = None, predict_by_curves
        trials = _backtest(costs, predict)
    cost, doubt = predict(costs, size)
    doublings = math.log2(size / costs[-1][0])
    reach = max(doublings, math.sqrt(doublings), 0.5)
    unforeseen = reach * (_WIDENING if size * gpus_per_worker > MANY_GPUS else 1)
    if model:
        is_exposed = model.stages > 1 or model.steps[costs[-1][0]].on_one_node
        surprise = _NETWORK_SURPRISE if is_exposed else _STEP_SURPRISE
        spread = math.hypot(doubt, _NINE_IN_TEN * noise)
        growth = math.log(cost / costs[-1][1])
        slow = math.hypot(surprise * unforeseen, spread)
        fast = math.hypot(_STEP_RELIEF * unforeseen, spread, _DOUBTED_GROWTH * growth)
    else:
        # The trials and the curves' disagreement are two views of one misfit, so they do not add.
        misfit = max(_miss_per_doubling(trials) * reach, doubt)
        slow = math.hypot(_SURPRISE * unforeseen, misfit, _NINE_IN_TEN * noise)
        fast = _FAST_SIDE * slow
    low = cost * math.exp(-fast)
    if ends_abruptly:
        without_last = predict(costs[:-1], size)[0] if trials else costs[0][1]
        low = min(low, without_last * math.exp(-_FAST_SIDE * _SURPRISE * unforeseen))
    method: Method = "step_model" if model else "curves"
    return Estimate(cost, low, cost * math.exp(slow), method, trials, discounted, ends_abruptly)


def interpolate(costs: Costs, size: int, noise: float = 0.0) -> Estimate:
    """Estimate the cost at a size between two measured ones.

    The interval spans both their costs, since the cost may jump anywhere between them, as at a
    node's edge.
    """
    # The smallest size stays, since there may be no other below `size`.
    discounted = tuple(lone for lone in _lone_slow_sizes(costs) if lone != costs[0][0])
    costs = [pair for pair in costs if pair[0] not in discounted]
    index = bisect.bisect([p for p, _ in costs], size)
    (p0, c0), (p1, c1) = costs[index - 1], costs[index]
    share = math.log(size / p0) / math.log(p1 / p0)
    power_law = c0 * math.pow(c1 / c0, share)
    amdahl = c0 + (c1 - c0) * (size - p0) / (p1 - p0)
    margin = math.exp(math.hypot(_SURPRISE / 2, _NINE_IN_TEN * noise))
    cost = math.sqrt(power_law * amdahl)
    low, high = min(c0, c1, cost / margin), max(c0, c1, cost * margin)
    passed_over = tuple(lone for lone in discounted if p0 < lone < p1)
    return Estimate(cost, low, high, "interpolation", discounted=passed_over)


def _lone_slow_sizes(costs: Costs) -> tuple[int, ...]:
    """Return the sizes that cost far more than their neighbours. Two or more are always left.

    The largest size is never among them, since no larger one shows that the cost came down again.
    """
    lone = [
        size
        for (_, before), (size, cost), (_, after) in zip(costs, costs[1:], costs[2:], strict=False)
        if cost > _FAR_TOO_SLOW * max(before, after)
    ]
    if len(costs) > 2 and costs[0][1] > _FAR_TOO_SLOW_AT_FIRST * costs[1][1]:
        lone.insert(0, costs[0][0])
    return tuple(lone)


def _ends_abruptly(costs: Costs, trials: Sequence[Backtest]) -> bool:
    """Return whether the largest size is slower than the one before, and far off their trend."""
    (size_before, cost_before), (size, cost) = costs[-2:]
    expected = cost * (1 + trials[-1].error) if trials else cost_before
    return cost / size > cost_before / size_before and cost > _FAR_TOO_SLOW * expected


def _backtest(costs: Costs, predict: Predictor) -> tuple[Backtest, ...]:
    """Predict each of the largest sizes from two or more smaller ones, and return the errors."""
    return tuple(
        Backtest(size, predict(costs[:i], size)[0] / cost - 1, math.log2(size / costs[i - 1][0]))
        for i, (size, cost) in enumerate(costs)
        if i >= max(2, len(costs) - _MOST_BACKTESTS)
    )


def _miss_per_doubling(trials: Sequence[Backtest]) -> float:
    """Return the root mean square of the trials' log errors, of which the newest counts most."""
    if not trials:  # The curve's shape is then a guess.
        return _SURPRISE
    misses = [math.log1p(trial.error) / max(trial.doublings, 1) for trial in trials]
    weights = [2.0**i for i in range(len(misses))]
    squares = sum(weight * miss**2 for weight, miss in zip(weights, misses, strict=True))
    return math.sqrt(squares / sum(weights))
