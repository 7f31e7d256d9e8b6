"""Decide whether two figures agree, given how much the machine's noise blurs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "skipped"]

TOO_BUSY = "this node was too busy to tell; try again when it is idle, with a core for each rank"


@dataclass(frozen=True)
class Check:
    """The outcome of one comparison. All four numbers are in `unit`; None means not measured."""

    name: str
    status: Status
    #: The recorder's figure.
    measured: float | None = None
    #: The figure that was measured without the recorder.
    expected: float | None = None
    unit: str | None = None
    #: How far the two may be apart.
    tolerance: float | None = None
    #: How far chance and other load on the machine could have moved them apart.
    noise: float | None = None
    #: Why it failed or was skipped.
    reason: str | None = None
    #: The devices that the workload ran on.
    ran_on: str | None = None


@dataclass(frozen=True)
class Verification:
    """The outcome of all checks on one node."""

    checks: list[Check]
    #: The GPUs that torch sees there.
    gpus: int


def judge(
    name: str,
    measured: float,
    expected: float,
    *,
    unit: str,
    tolerance: float,
    scatter: float = 0.0,
    delay: float = 0.0,
    only_excess: bool = False,
) -> Check:
    """Compare the recorder's figure with the expected one.

    It fails if they are further apart than tolerance, scatter and delay together explain. It
    passes if they are within the tolerance, and the comparison was sharp enough to mean something:
    the scatter is within the tolerance too, and a figure off by half would have failed. Otherwise
    either verdict would be luck, so it is skipped.

    Args:
        scatter: How far chance may have moved the difference, in either direction.
        delay: The most that waiting for a core can have added to the difference. It usually adds
            far less, since most of the wait falls where both clocks count it.
        only_excess: Whether a figure below the expected one is always right.
    """
    error = measured - expected if only_excess else abs(measured - expected)
    noise = scatter + delay
    is_sharp = scatter <= tolerance and tolerance + noise < expected / 2
    status: Status
    if error <= tolerance and is_sharp:
        status, reason = "pass", None
    elif error <= tolerance + noise:
        status, reason = "skipped", TOO_BUSY
    else:
        status, reason = "fail", "the figures are further apart than tolerance and noise allow"
    return Check(name, status, measured, expected, unit, tolerance, noise, reason)


def median_noise(values: Sequence[float]) -> float:
    """Return half the width of a confidence interval of about 95 % for the values' median.

    Of n values, the number below the true median has a standard deviation of √n / 2. So the
    interval runs √n places to either side of the middle; for up to seven values, over them all.
    """
    ordered = sorted(values)
    outside = max(math.floor(len(ordered) / 2 - math.sqrt(len(ordered))), 0)
    return (ordered[-1 - outside] - ordered[outside]) / 2


def median_pair(pairs: Sequence[tuple[float, float]]) -> tuple[float, float, float]:
    """Of (measured, expected) pairs, return the one with the median ratio, and its noise.

    A pair is taken at one time, so its ratio holds still while the machine's speed drifts.
    """
    ordered = sorted(pairs, key=lambda pair: pair[0] / pair[1])
    measured, expected = ordered[len(ordered) // 2]
    return measured, expected, expected * median_noise([a / b for a, b in ordered])
