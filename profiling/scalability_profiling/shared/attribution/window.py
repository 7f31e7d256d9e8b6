"""What the profiled steps say about the others, where collectives were not timed.

The profiler slows the host, and not equally on every rank, so its steps can hold waiting that no
other step has. That waiting is at most the time by which they are longer than the other steps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Mask
from scalability_profiling.shared.attribution.stragglers import Straggler, describe, steady_group

#: Steps are compared by this quantile, since checkpoints and accumulation make some of them long.
_USUAL = 0.25
#: Eight steps give the profiler's cost to within about this factor.
_ROUGHLY = 1.1
#: A step this much shorter than the usual one had a head start: hosts run on while a GPU waits.
_HEAD_START_SHARE = 0.1
#: For a normal distribution: from the 10th to the 30th percentile, and between two draws.
_DEVIATIONS_FROM_10_TO_30, _DEVIATIONS_OF_MEDIAN_CHANGE = 0.757, 0.954
#: Three standard deviations of one rank's lead over another, in those of a step. A step is the
#: longest of the ranks' work, which scatters 1.7 times less than the difference of two.
_CHANCE_LEAD = 3 * 1.7


@dataclass(frozen=True, eq=False)
class Window:
    """Each rank's mean profiled step, in seconds. A rank without a profile has the others' mean."""

    compute_s: Floats
    overlap_s: Floats
    exposed_s: Floats
    #: Copies and idle time, the wait for a batch included.
    rest_s: Floats
    #: Of that, the wait for a batch.
    stall_s: Floats
    #: How much longer than a usual step of the window its mean one was.
    extra_s: Floats
    #: The exposed time of each step, as ranks × steps. Older recordings have one column: the mean.
    step_exposed_s: Floats
    #: Each step's length, less the wait for a batch that all ranks had. Empty if it is not known.
    lengths_s: Floats
    #: With any collective under way, and of that the waiting. None if the calls were not matched.
    held_s: Floats | None = None
    waiting_s: Floats | None = None

    @property
    def step_s(self) -> float:
        return float((self.compute_s + self.exposed_s + self.rest_s).mean())

    @property
    def transfer_s(self) -> Floats:
        """The exposed transfer in a step: what even the last rank to arrive was exposed to."""
        least_s = np.full(len(self.exposed_s), self.step_exposed_s.min(axis=0).mean())
        if self.held_s is None or self.waiting_s is None:
            return least_s
        # In a pipeline every rank waits in every step.
        return np.asarray(np.minimum(least_s, self.held_s - self.waiting_s))


def usual_s(lengths_s: Floats) -> float:
    """Return the length of a usual step, which is the lower quartile of these lengths."""
    return float(np.quantile(lengths_s, _USUAL, method="lower"))


def without_head_start(lengths_s: Floats) -> Mask:
    """Return the profiled steps that did not gain from the pause in which the profiler started."""
    return lengths_s >= (1 - _HEAD_START_SHARE) * usual_s(lengths_s)


def inflation_s(window: Window, lengths_s: Floats) -> float:
    """Return how much longer a usual profiled step was than a usual one of these."""
    if not (len(window.lengths_s) and len(lengths_s)):
        return 0.0
    return max(usual_s(window.lengths_s) - usual_s(lengths_s), 0)


def scatter_s(lengths_s: Floats) -> float:
    """Estimate the standard deviation of steps, without checkpoints or changes of pace.

    The spread of the short steps ignores the former, and the change from step to step the latter.
    """
    if len(lengths_s) < 2:
        return 0.0
    by_spread_s = np.ptp(np.quantile(lengths_s, (0.1, 0.3))) / _DEVIATIONS_FROM_10_TO_30
    by_change_s = np.median(np.abs(np.diff(lengths_s))) / _DEVIATIONS_OF_MEDIAN_CHANGE
    return float(min(by_spread_s, by_change_s))


def felt_beside_transfers(window: Window, slow: list[int]) -> float:
    """Return the share of slow ranks' extra work by which a step is longer.

    A rank delays the others only by making them wait in a call. Where transfers run beside the
    computation and take longer than it, most of its extra work is done while they are busy anyway.
    """
    if window.waiting_s is None:
        return 1.0
    extra_s = np.median(np.delete(window.exposed_s, slow)) - window.exposed_s[slow].min()
    waiting_s = np.median(np.delete(window.waiting_s, slow))
    return float(waiting_s / extra_s) if waiting_s < extra_s else 1.0


def stragglers_in(window: Window, inflation_s: float, scatter_s: float = 0) -> list[Straggler]:
    """Return the ranks that the others waited for by more than the profiler or chance explains.

    `scatter_s` is that of the job's other steps, since so few steps cannot show their own.
    """
    work_s = -window.step_exposed_s
    steps = work_s.shape[1]
    length_s = np.full(steps, max(window.step_s - inflation_s, 1e-9))
    allowance_s = inflation_s * steps + _CHANCE_LEAD * scatter_s * steps**0.5
    return describe(steady_group(work_s, length_s, allowance_s), work_s, length_s)


def deflated(window: Window, busy_s: Floats, *, has_stragglers: bool) -> Window:
    """Return the window without the waiting that only its longer steps had.

    `busy_s` has other steps, as ranks × steps, each less the rank's wait for its batch.
    """
    longer_s = inflation_s(window, busy_s.max(axis=0))
    if not longer_s:
        return window
    idle_s = np.maximum(window.rest_s - window.stall_s, 0)
    # Beside a straggler, a rank's own idle time is the likelier home of the profiler's cost.
    less_s = longer_s - idle_s if has_stragglers else np.full(len(idle_s), _ROUGHLY * longer_s)
    # The profiler never shortens work, so what work does not fill of a usual step is exposed.
    unfilled_s = np.median(busy_s, axis=1) - window.compute_s - idle_s
    most_s = window.exposed_s - np.maximum(window.transfer_s, unfilled_s)
    less_s = np.maximum(np.minimum(less_s, most_s), 0)
    window = replace(window, exposed_s=window.exposed_s - less_s)
    if window.held_s is None or window.waiting_s is None:
        return window
    less_s = np.minimum(less_s, window.waiting_s)
    return replace(window, held_s=window.held_s - less_s, waiting_s=window.waiting_s - less_s)
