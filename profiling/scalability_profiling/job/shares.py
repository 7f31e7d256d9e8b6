"""Each rank's part in a period."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.job.communication import Communication
from scalability_profiling.job.periods import Period
from scalability_profiling.job.stand_ins import UNUSABLE
from scalability_profiling.job.timeline import Timeline

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class RankTimes:
    """Seconds per rank. The greatest `own_s` is the period's time."""

    own_s: Floats
    data_loading_s: Floats
    #: With any collective under way, and of that the waiting for peers; hidden or not.
    held_s: Floats | None
    waiting_s: Floats | None


def rank_times(
    timeline: Timeline, communication: Communication, period: Period
) -> RankTimes | None:
    columns = np.arange(timeline.columns)[period.columns]
    columns = columns[(timeline.flags[columns] & UNUSABLE) == 0]
    longest_ns = timeline.net_ns[:, columns].sum(axis=1).max(initial=0)
    if not longest_ns:
        return None

    def scaled_s(matrix: NDArray[Any]) -> Floats:
        return np.asarray(matrix[:, columns].sum(axis=1) * (period.full_time_s / longest_ns))

    held, waiting = communication.held_ns, communication.waiting_ns
    return RankTimes(
        own_s=scaled_s(timeline.net_ns),
        data_loading_s=scaled_s(timeline.stall_ns),
        held_s=None if held is None else scaled_s(held),
        waiting_s=None if waiting is None else scaled_s(waiting),
    )
