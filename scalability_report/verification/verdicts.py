"""Decide whether two figures agree, given how much the machine's noise blurs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "skipped"]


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
    #: How far the machine's own variation could have moved them apart.
    noise: float | None = None
    #: Why it failed or was skipped.
    reason: str | None = None
    #: What it ran on, where that is not plain.
    note: str | None = None


def judge(
    name: str,
    measured: float | None,
    expected: float,
    *,
    unit: str,
    tolerance: float,
    noise: float = 0.0,
    why_missing: str | None = None,
    only_excess: bool = False,
) -> Check:
    """Compare the recorder's figure with the expected one.

    It fails if the recorder gave no figure, or one further off than tolerance and noise together
    explain. It passes if both the difference and the noise are within the tolerance. In between,
    either verdict would be luck, so it is skipped.

    Args:
        why_missing: The recorder's own reason, in case `measured` is None.
        only_excess: Whether a figure below the expected one is always right.
    """
    status: Status
    if measured is None:
        status, reason = "fail", f"the recorder gave no figure: {why_missing or 'no reason given'}"
    else:
        error = measured - expected if only_excess else abs(measured - expected)
        if error <= tolerance and noise <= tolerance:
            status, reason = "pass", None
        elif error <= tolerance + noise:
            status, reason = "skipped", "this machine's timing varied too much to tell"
        else:
            status, reason = "fail", "the figures differ by more than tolerance and noise allow"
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
