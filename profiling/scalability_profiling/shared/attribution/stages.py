"""Tell a pipeline stage that has more to do from a rank that is slow.

A rank is compared with the others that run its stage. What they all have more than the other
stages is the stage's imbalance, and no rank's fault.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Integers, lower_median

#: A stage's weight is its work in a step at this quantile, so that a slow spell is no part of it.
_USUAL_QUANTILE = 0.15


@dataclass(frozen=True, eq=False)
class Stages:
    """How a pipeline's work is shared out."""

    #: For each rank: its stage, from 0, and that stage's work as a multiple of the mean stage's.
    of_rank: Integers
    weight: Floats
    #: A step takes the busiest stage's work, and this share of the other stages' work to fill and
    #: drain the pipeline. With m micro-batches it is 1/m.
    fill_share: float

    def beyond_mean_s(self, busy_s: Floats, stall_s: Floats) -> Floats:
        """Return what each stage has more than the mean one, with its batches: stages × columns."""
        mean_s = lower_median(busy_s / self.weight[:, None])
        extra = usual_by_stage(self.weight, self.of_rank) - 1
        return np.asarray(np.outer(extra, mean_s) + usual_by_stage(stall_s, self.of_rank))


def usual_by_stage(values: Floats, of_rank: Integers) -> Floats:
    """Return the lower median over each stage's ranks, with a row for each stage."""
    return np.array([lower_median(values[of_rank == stage]) for stage in range(of_rank.max() + 1)])


def beyond_stage(values: Floats, of_rank: Integers | None) -> Floats:
    """Return each rank's value less the usual one of its stage, or unchanged without stages."""
    return values if of_rank is None else values - usual_by_stage(values, of_rank)[of_rank]


def stage_weights(stage_busy_s: Floats) -> Floats:
    """Return each stage's work as a multiple of the mean one's, from stages × steps."""
    usual_s = np.maximum(np.quantile(stage_busy_s, _USUAL_QUANTILE, axis=1), 1e-9)
    return np.asarray(usual_s / usual_s.mean())
