"""Each rank's part in a period: its own work, its batches, transfers and waiting."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.job.communication import Communication
from scalability_profiling.job.data import row_blocks
from scalability_profiling.job.delays import Delays, find_delays
from scalability_profiling.job.periods import Period
from scalability_profiling.job.stand_ins import UNUSABLE
from scalability_profiling.job.timeline import Timeline
from scalability_profiling.schema import STEP_FIRST

Floats = NDArray[np.float64]

#: Steps that are longer than the profiled ones by more than this hold other work.
_MOST_SLOWER = 1.5
_LONG_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Profiled:
    """Each rank's profiled step, in seconds. A rank that took no profile has the others' mean."""

    compute_s: Floats
    overlap_s: Floats
    exposed_s: Floats
    #: Copies and idle time, the wait for a batch included.
    rest_s: Floats
    #: How much longer than the window's shortest step its mean one was.
    extra_s: Floats


@dataclass(frozen=True, eq=False)
class RankTimes:
    """Seconds per rank. The greatest `own_s` is the period's time."""

    ranks: NDArray[np.int64]
    own_s: Floats
    data_loading_s: Floats
    #: With any collective under way, and of that the waiting for peers; hidden or not.
    held_s: Floats | None
    waiting_s: Floats | None
    #: What no computation hid of communication with its waiting, and of the transfers alone.
    exposed_s: Floats | None
    exposed_transfer_s: Floats | None
    #: Where those two come from. A single rank has none to measure.
    exposed_from: Literal["collectives", "profile"] | None
    #: By the profile.
    compute_s: Floats | None
    between_steps_s: Floats
    steps: float
    delays: Delays | None


def rank_times(
    timeline: Timeline, communication: Communication, profiled: Profiled | None, period: Period
) -> RankTimes | None:
    columns = np.arange(*period.columns.indices(timeline.columns))
    columns = columns[(timeline.flags[columns] & UNUSABLE) == 0]
    is_step = np.asarray((timeline.step_row[:, columns] >= 0).any(axis=0))
    net_s = timeline.net_ns[:, columns] / 1e9
    if not net_s.any():
        return None
    weight = _weights(timeline, period, columns, net_s, is_step)
    stall_s = np.minimum(timeline.stall_ns[:, columns] / 1e9, net_s)
    own_s, loading_s, steps = net_s @ weight, stall_s @ weight, float(weight @ is_step)
    profiled = profiled if steps else None

    def cells_s(matrix: NDArray[Any] | None) -> Floats | None:
        return None if matrix is None else matrix[:, columns] / 1e9

    held, waiting = cells_s(communication.held_ns), cells_s(communication.waiting_ns)
    exposed_s = transfer_s = work_s = None
    source: Literal["collectives", "profile"] | None = None
    if timeline.ranks[0].info["world_size"] == 1:
        exposed_s, transfer_s, work_s = np.zeros(1), np.zeros(1), net_s
    elif held is not None and waiting is not None:
        source = "collectives"
        held_s = held @ weight
        hidden = _hidden_share(profiled, held_s, steps)
        exposed_s = np.minimum(held_s * (1 - hidden), own_s - loading_s)
        # The rank that comes last waits for no one, so all that it hides is transfer.
        transfer_s = np.clip(
            (held - waiting) @ weight * (1 - hidden[held_s.argmin()]), 0, exposed_s
        )
        if columns[-1] < communication.whole_until:
            work_s = np.maximum(net_s - _exposed_cells(held, weight, exposed_s), stall_s)
        elif steps:
            steady_s = np.outer(exposed_s / steps, is_step)
            work_s = _work(timeline, columns, net_s, steady_s, stall_s, is_step)
    elif profiled:
        source = "profile"
        usual_s = _as_profiled(profiled, net_s, is_step)
        work_s = _work(timeline, columns, net_s, usual_s, stall_s, is_step)
        exposed_s = own_s - work_s @ weight
        transfer_s = np.full(len(own_s), exposed_s.min())
    apart = communication.apart[columns]
    first = timeline.ranks[0].number == 0
    compute_s = profiled.compute_s * steps if profiled else None
    if profiled and work_s is not None and not timeline.ranks[0].info.get("cuda_gpus"):
        # A CPU's speed varies with its load, so a few steps give its share better than its time.
        rest_s = np.maximum(profiled.rest_s - loading_s / steps, 0)
        share = profiled.compute_s / np.maximum(profiled.compute_s + rest_s, 1e-12)
        usual_s = share * ((work_s - stall_s) @ (weight * is_step))
        compute_s = np.minimum(usual_s, _MOST_SLOWER * profiled.compute_s * steps)
    between_s = (net_s if work_s is None else work_s) @ (weight * ~is_step) * bool(steps)
    del net_s  # Room for finding the delays of a large job.
    return RankTimes(
        ranks=np.array([rank.number for rank in timeline.ranks]),
        own_s=own_s,
        data_loading_s=loading_s,
        held_s=None if held is None else held @ weight,
        waiting_s=None if waiting is None else waiting @ weight,
        exposed_s=exposed_s,
        exposed_transfer_s=transfer_s,
        exposed_from=source,
        compute_s=compute_s,
        between_steps_s=between_s,
        steps=steps,
        delays=None
        if work_s is None
        else find_delays(work_s, stall_s, weight, is_step, apart, first=first),
    )


def _weights(
    timeline: Timeline,
    period: Period,
    columns: NDArray[np.int64],
    net_s: Floats,
    is_step: NDArray[np.bool_],
) -> Floats:
    """Ordinary steps stand in for those profiled or not run. The rest counts once."""
    ordinary = is_step & ((timeline.flags[columns] & STEP_FIRST) == 0)
    once_s, ordinary_s = net_s @ ~ordinary, net_s @ ordinary
    if timeline.epochs and ordinary_s.any() and once_s.max() < period.full_time_s:
        room = (period.full_time_s - once_s)[ordinary_s > 0] / ordinary_s[ordinary_s > 0]
        return np.where(ordinary, room.min(), 1.0)
    return np.full(len(columns), period.full_time_s / net_s.sum(axis=1).max())


def _hidden_share(profiled: Profiled | None, held_s: Floats, steps: float) -> Floats:
    """The profile's share, unless that is more time: a long wait outside it hides no more."""
    if profiled is None:
        return np.zeros(len(held_s))
    share = profiled.overlap_s / np.maximum(profiled.overlap_s + profiled.exposed_s, 1e-12)
    return np.asarray(np.minimum(share, profiled.overlap_s * steps / np.maximum(held_s, 1e-12)))


def _exposed_cells(held_s: Floats, weight: Floats, exposed_s: Floats) -> Floats:
    """Computation hides about as much in every step, so a long wait is exposed almost whole."""
    hidden_s = held_s @ weight - exposed_s
    each_s = hidden_s / np.maximum((held_s > 0) @ weight, 1e-9)
    return np.asarray(np.maximum(held_s - each_s[:, None], 0))


def _short(values_s: Floats, is_step: NDArray[np.bool_]) -> Floats:
    """Each rank's short step, as a column."""
    steps_s = values_s.compress(is_step, axis=1)
    return np.asarray(np.quantile(steps_s, 0.15, axis=1, keepdims=True, overwrite_input=True))


def _beyond(values_s: Floats, short_s: Floats, is_step: NDArray[np.bool_]) -> Floats:
    extra_s = short_s * is_step
    return np.asarray(np.maximum(np.subtract(values_s, extra_s, out=extra_s), 0, out=extra_s))


def _as_profiled(profiled: Profiled, net_s: Floats, is_step: NDArray[np.bool_]) -> Floats:
    """The window's exposed time, laid over all steps.

    Where some of its steps were long, as with a checkpoint or gradient accumulation, their part of
    it goes to the long steps, however many the window happened to hold.
    """
    short_s = _short(net_s, is_step)
    uneven = profiled.extra_s > _LONG_SHARE * short_s[:, 0]
    in_long_s = np.minimum(profiled.exposed_s, profiled.extra_s) * uneven
    share = in_long_s / np.maximum(profiled.extra_s, 1e-12)
    exposed_s = _beyond(net_s, short_s, is_step)
    exposed_s *= share[:, None]
    exposed_s += (profiled.exposed_s - in_long_s)[:, None]
    exposed_s *= is_step
    return exposed_s


def _work(
    timeline: Timeline,
    columns: NDArray[np.int64],
    net_s: Floats,
    exposed_s: Floats,
    stall_s: Floats,
    is_step: NDArray[np.bool_],
) -> Floats:
    """What is left without the exposed time, whose matrix it takes over.

    Nor are the waits in it that the steps' lengths show: for a peer's batch, or one that is behind.
    """
    blocks = row_blocks(net_s)
    short_s, short_stall_s, usual_s = (_short(m, is_step) for m in (net_s, stall_s, exposed_s))
    first, stop = int(columns[0]), int(columns[-1]) + 1

    def total_s(rows: slice, start: int) -> Floats:
        return np.asarray(np.cumsum(timeline.net_ns[rows, start:stop], axis=1) / 1e9)

    def extremes_s(start: int) -> Floats:
        each = np.array([(t.min(0), t.max(0)) for t in (total_s(rows, start) for rows in blocks)])
        return np.array([each[:, 0].min(axis=0), each[:, 1].max(axis=0)])

    def stalled_s(rows: slice) -> Floats:
        return _beyond(stall_s[rows], short_stall_s[rows], is_step)

    # Ranks last met at the end of one of the columns before: the one after which they meet again.
    ranges_s = {start: extremes_s(start) for start in (first, first - 1, first - 2) if start >= 0}
    met = min(ranges_s, key=lambda start: np.quantile(np.ptp(ranges_s[start], axis=0), 0.2))
    most_stalled_s = np.max([stalled_s(rows).max(axis=0) for rows in blocks], axis=0)
    for rows in blocks:
        lead_s = ranges_s[met][1] - total_s(rows, met)
        caught_up_s = -np.diff(lead_s, axis=1, prepend=0)[:, columns - stop]
        waited_s = np.minimum(
            np.maximum(caught_up_s, most_stalled_s - stalled_s(rows)),
            _beyond(net_s[rows], short_s[rows], is_step),
        )
        long = waited_s > _LONG_SHARE * short_s[rows]
        waited_s = np.maximum(
            exposed_s[rows], np.where(long, waited_s + usual_s[rows] * is_step, 0)
        )
        exposed_s[rows] = net_s[rows] - np.minimum(waited_s, net_s[rows] - stall_s[rows])
    return exposed_s
