"""Lay a pipeline's stages over its ranks' work, so that each rank is compared with its like."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from scalability_profiling.shared.attribution.stages import Stages, stage_weights, usual_by_stage
from scalability_profiling.shared.job.shares import Measured, Split


def weigh_stages(
    measured: Measured, splits: Mapping[tuple[int, int], Split | None]
) -> Stages | None:
    """Return how the job's stages share its work, or None if that is not known."""
    pipeline, of_rank = measured.pipeline, measured.places
    if pipeline is None or of_rank is None:
        return None
    steps_s, idle_shares = [], []
    for split in splits.values():
        if split is None or split.work is None:
            continue
        busy_s = usual_by_stage(split.work.shared_s - measured.stall_s(split.columns), of_rank)
        is_step = measured.timeline.steps[split.columns] > 0
        steps_s.append(busy_s[:, is_step] if is_step.any() else busy_s.sum(axis=1, keepdims=True))
        totals_s, times = busy_s @ split.work.weight, split.times
        idle_s = times.own_s.max() - (split.work.shared_s @ split.work.weight).max()
        idle_s -= 0 if times.exposed_transfer_s is None else times.exposed_transfer_s.mean()
        idle_shares.append(idle_s / max(totals_s.sum() - totals_s.max(), 1e-9))
    if not steps_s:
        return None
    fill_share = float(np.clip(np.median(idle_shares), 0, 1))
    if pipeline.is_plain and pipeline.micro_batches:
        fill_share = 1 / (pipeline.stages_per_rank * pipeline.micro_batches)
    return Stages(of_rank, stage_weights(np.hstack(steps_s))[of_rank], fill_share)


def with_stages(measured: Measured, split: Split | None, stages: Stages | None) -> Split | None:
    """Return the split with the part of its work that is the stages' own."""
    if split is None or split.work is None or stages is None:
        return split
    stall_s = measured.stall_s(split.columns)
    beyond_s = stages.beyond_mean_s(split.work.shared_s - stall_s, stall_s)
    return replace(split, work=replace(split.work, stages=stages, stage_extra_s=beyond_s))
