"""What a period would gain if one cause of delay were gone.

Ranks meet in every step, so a step lasts as long as the longest work in it. A cause costs what
that critical path loses without it: less than its own length, where another hides behind it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.job.data import row_blocks

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

#: A rank is looked at if its work exceeds its peers' by this share of the period.
_SUSPECT_SHARE = 0.025
_APART_SHARE = 0.12
#: Work in more of the steps than this is no occasional job, such as a checkpoint.
_OCCASIONAL_SHARE = 0.34


@dataclass(frozen=True)
class Delays:
    """In seconds. Ranks are positions in the timeline."""

    #: The longest work of each step, summed. The rest of the period is communication.
    critical_s: float
    #: Occasional work that these ranks do alone.
    serial_ranks: tuple[int, ...]
    serial_s: float
    #: Work that all ranks do once in the period, as between epochs.
    once_s: float
    stragglers: tuple[int, ...]
    straggler_s: float
    #: The share of the stragglers' excess that is waiting for batches, and how far it exceeds.
    straggler_input: float
    straggler_excess: float
    #: Of the other ranks: waiting for batches, and for whichever is slowest in each step.
    loading_s: float
    uneven_s: float
    #: The middle rank's work, without its batches and what is done alone or once.
    usual_work_s: float


def find_delays(
    work_s: Floats, stall_s: Floats, weight: Floats, is_step: Mask, apart: Mask, *, first: bool
) -> Delays:
    """`work_s` is ranks × columns, with the stalls and without communication.

    A column counts `weight` times, and ranks do not meet in one that is `apart`. `first` says
    whether row 0 is rank 0.
    """
    stretches = np.flatnonzero(np.append(True, ~(apart & is_step)[:-1]))

    def path_s(matrix: Floats, among: Mask) -> float:
        sums_s = (
            np.add.reduceat(matrix[rows][among[rows]] * weight, stretches, axis=1)
            for rows in row_blocks(matrix)
        )
        return float(np.max([s.max(axis=0, initial=-np.inf) for s in sums_s], axis=0).sum())

    everyone = np.ones(len(work_s), dtype=bool)
    critical_s = path_s(work_s, everyone)
    busy_s = work_s - stall_s
    usual_s = _middle(busy_s)
    step_s = float(np.median(usual_s[is_step])) if is_step.any() else 0.0
    # A large job has room for few such matrices, so these two are reused.
    alone_s = _alone(
        np.subtract(busy_s, usual_s, out=busy_s), weight, is_step, step_s, critical_s, first=first
    )
    serial_ranks = tuple(np.flatnonzero(alone_s.any(axis=1)).tolist())
    np.subtract(work_s, stall_s, out=busy_s)
    busy_s -= alone_s
    work_s = np.subtract(work_s, alone_s, out=alone_s)
    excess_s = _above_usual(work_s @ weight, critical_s)
    slow = _stand_out(excess_s, critical_s)
    all_s, rest_s, rest_busy_s = (
        path_s(work_s, everyone),
        path_s(work_s, ~slow),
        path_s(busy_s, ~slow),
    )
    worst = int(excess_s.argmax())
    extra_stall_s = stall_s[worst] @ weight - _middle((stall_s @ weight)[~slow])
    long_steps = is_step & (usual_s > 2 * step_s)
    once = usual_s * ~is_step + (usual_s - step_s) * long_steps * (
        long_steps.sum() <= 2 < is_step.sum() / 2
    )
    once_s = float(once @ weight) if is_step.any() else 0.0
    totals_s = (busy_s @ weight)[~slow]
    return Delays(
        critical_s=critical_s,
        serial_ranks=serial_ranks,
        serial_s=critical_s - all_s,
        once_s=once_s,
        stragglers=tuple(np.flatnonzero(slow).tolist()),
        straggler_s=all_s - rest_s,
        straggler_input=float(np.clip(extra_stall_s / excess_s[worst], 0, 1)) if slow.any() else 0,
        straggler_excess=float(
            excess_s[worst] / max(float(_middle((work_s @ weight)[~slow])), 1e-9)
        ),
        loading_s=rest_s - rest_busy_s,
        uneven_s=rest_busy_s - float(totals_s.mean()),
        usual_work_s=max(float(_middle(totals_s)) - once_s, 0),
    )


def _middle(values: Floats) -> Floats:
    """The lower median over ranks, so that of two ranks the faster is the usual one."""
    at = (len(values) - 1) // 2
    return np.array(np.partition(values, at, axis=0)[at])


def _above_usual(totals_s: Floats, period_s: float) -> Floats:
    """Usual is the middle rank or, where most are slow, the fastest quarter."""
    middle_s, low_s = _middle(totals_s), np.sort(totals_s)[(len(totals_s) - 1) // 4]
    return np.asarray(
        totals_s - (low_s if middle_s - low_s > _APART_SHARE * period_s else middle_s)
    )


def _stand_out(excess_s: Floats, period_s: float) -> Mask:
    """Ranks well above the others, and near the worst."""
    deviation_s = 1.5 * float(_middle(np.abs(excess_s - _middle(excess_s)))) * (len(excess_s) > 4)
    return excess_s > max(_SUSPECT_SHARE * period_s, 4 * deviation_s, 0.3 * excess_s.max())


def _alone(
    excess_s: Floats, weight: Floats, is_step: Mask, step_s: float, period_s: float, *, first: bool
) -> Floats:
    """Long work between the steps on any rank, or now and then within them on rank 0."""
    bursts_s = np.where(excess_s > 0.5 * step_s, excess_s, 0)
    own = bursts_s[0, is_step] > 0
    in_a_row = np.count_nonzero(own[1:] & own[:-1]) > own.sum() / 2
    occasional = first and own.sum() <= max(_OCCASIONAL_SHARE * len(own), 1) and not in_a_row
    in_steps_s = bursts_s @ (weight * is_step)
    occasional = occasional and in_steps_s[0] > 2 * _middle(in_steps_s)
    bursts_s[int(occasional) :, is_step] = 0
    if not is_step.any():
        return np.zeros(bursts_s.shape)
    # A rank that is slow anyway has long steps too, and they are part of that.
    within_s = bursts_s @ (weight * is_step)
    steady_s = excess_s @ (weight * is_step) - within_s
    bursts_s[np.ix_(within_s < steady_s, is_step)] = 0
    bursts_s[bursts_s @ weight <= _SUSPECT_SHARE * period_s] = 0
    return bursts_s
