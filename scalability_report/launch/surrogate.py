"""Judge which untried layout is most worth a job, from the layouts that were tried.

Two small Gaussian processes say how fast a layout will be, and whether it will run at all. They
know nothing of what a key means, only that similar layouts at similar sizes behave alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

#: Layouts this many steps apart, such as three doublings of one key, are half correlated.
_REACH_STEPS = 4.0
#: Speeds are shares of their size's best. An untried layout is expected at about half of that, but
#: may be anywhere from 0 to 1. Two runs of one layout differ by a few per cent. Half this spread
#: explores too little: it came within 3 % of the best at 85 % of the sizes, against 90 %, on
#: subsets of the Ultra-Scale Playbook's runs, though it did slightly better on made-up clusters.
_TYPICAL_SPEED, _SPEED_SPREAD, _SPEED_NOISE = 0.5, 0.5, 0.02
#: Running counts 1 and failing -1. The noise allows for jobs that crash by chance.
_FAILURE_NOISE = 0.4
#: Memory rises or falls steadily with each key, so beyond a failure lie more failures. This is the
#: expected change for one step, on the same scale.
_FAILURE_SLOPE = 0.3
#: The tries that the models learn from, and the layouts that they judge. These limits keep the
#: cost of a choice the same however large the search is.
_MAX_TRIES, _MAX_JUDGED = 96, 256

_erf = np.vectorize(math.erf, otypes=[float])


@dataclass(frozen=True)
class Space:
    """Where each candidate lies. One step leads from a key's value to its next larger one."""

    #: (candidates, numeric keys): each value's place among its key's values. The size comes first.
    places: Floats
    #: (candidates, other keys): a number for each value. Different values are one step apart.
    labels: Floats

    def distances(self, these: Indices, those: Indices) -> Floats:
        """Return the steps in a straight line between candidates, as a (these, those) array."""
        a, b = self.places[these], self.places[those]
        squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
        for column in self.labels.T:
            squares += column[these, None] != column[those]
        return np.asarray(np.sqrt(squares))

    def likeness(self, these: Indices, those: Indices) -> Floats:
        """Return the correlation of candidates' results, by the Matérn 3/2 kernel."""
        scaled = math.sqrt(3) * self.distances(these, those) / _REACH_STEPS
        return (1 + scaled) * np.exp(-scaled)


def most_promising(space: Space, untried: Indices, tried: Indices, speeds: Floats) -> int:
    """Return the one of a size's `untried` candidates that is expected to gain most on its best.

    `speeds` holds the throughput of each of `tried` as a share of its size's best, or 0 if it
    failed. Without any tries, the most central layout is returned.
    """
    centre = space.places[untried].mean(axis=0)
    if not len(tried):
        return int(untried[np.argmin(((space.places[untried] - centre) ** 2).sum(axis=1))])
    sizes_away = np.abs(space.places[tried, 0] - centre[0])
    best = float(speeds[sizes_away == 0].max(initial=0))
    if len(tried) > _MAX_TRIES or len(untried) > _MAX_JUDGED:
        leaders = tried[np.lexsort((sizes_away, -speeds))[:1]]
        if speeds.any() and len(untried) > _MAX_JUDGED:
            untried = untried[_least(space.distances(untried, leaders)[:, 0], _MAX_JUDGED)]
        elif len(untried) > _MAX_JUDGED:
            untried = untried[:: -(-len(untried) // _MAX_JUDGED)]
        near = _least(space.distances(tried, leaders)[:, 0] + sizes_away, _MAX_TRIES)
        tried, speeds = tried[near], speeds[near]
    ran = speeds > 0
    worth = _chance_to_run(space, untried, tried, ran)
    if ran.any():
        worth *= _expected_gain(space, untried, tried[ran], speeds[ran], best)
    # Rounded, so that equals are told apart by their order and not by a machine's last digit.
    return int(untried[np.argmax(np.round(worth / (worth.max() or 1), 9))])


def _chance_to_run(
    space: Space, untried: Indices, tried: Indices, ran: NDArray[np.bool_]
) -> Floats:
    both = np.concatenate([tried, untried])
    slopes = _FAILURE_SLOPE * (space.places[both] - space.places[tried].mean(axis=0))
    covariance = space.likeness(both, tried) + slopes @ slopes[: len(tried)].T
    variance = 1 + (slopes[len(tried) :] ** 2).sum(axis=1)
    mean, spread = _predict(covariance, variance, np.where(ran, 1.0, -1.0), _FAILURE_NOISE)
    return _normal_below(mean / spread)


def _expected_gain(
    space: Space, untried: Indices, ran: Indices, speeds: Floats, best: float
) -> Floats:
    both = np.concatenate([ran, untried])
    # A size's best so far may be far from its true best, so each size has a level of its own.
    same_size = space.places[both, 0, None] == space.places[ran, 0]
    covariance = _SPEED_SPREAD**2 * (space.likeness(both, ran) + same_size)
    variance = np.full(len(untried), 2 * _SPEED_SPREAD**2)
    mean, spread = _predict(covariance, variance, speeds - _TYPICAL_SPEED, _SPEED_NOISE)
    lead = (mean + _TYPICAL_SPEED - best) / spread
    density = np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)
    return np.asarray(spread * (lead * _normal_below(lead) + density))


def _predict(
    covariance: Floats, variance: Floats, seen: Floats, noise: float
) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of each untried candidate, given the `seen` results.

    `covariance` is a (seen + untried, seen) array, and `variance` that of the untried beforehand.
    """
    among, towards = covariance[: len(seen)], covariance[len(seen) :]
    weights = towards @ np.linalg.inv(among + noise**2 * np.eye(len(seen)))
    left = variance - (weights * towards).sum(axis=1)
    return weights @ seen, np.sqrt(np.maximum(left, 0) + noise**2)


def _normal_below(values: Floats) -> Floats:
    return np.asarray((1 + _erf(values / math.sqrt(2))) / 2)


def _least(values: Floats, count: int) -> Indices:
    return np.argsort(values, kind="stable")[:count]
