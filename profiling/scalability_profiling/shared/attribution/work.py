"""Find each rank's own work in each column: its length less the communication that was exposed."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import (
    Floats,
    Integers,
    Mask,
    column_range,
    columns_of,
    row_blocks,
)
from scalability_profiling.shared.attribution.window import Window

#: A step that exceeds the short ones by this share holds something that they lack. The short
#: ones are those at this quantile.
_LONG_SHARE, _SHORT_QUANTILE = 0.2, 0.15
#: Ranks are taken to meet again in at least this share of the columns.
_MEETING_SHARE = 0.2
#: A few profiled steps give the time that computation hides to within about this factor.
_MOST_MORE_HIDDEN = 1.1


def hidden_share(window: Window | None, held_s: Floats, steps: float) -> Floats:
    """Return the share of each rank's held time that its computation hid.

    It is the profile's share, unless that is clearly more time: a long wait hides no more.
    """
    if window is None:
        return np.zeros(len(held_s))
    share = window.overlap_s / np.maximum(window.overlap_s + window.exposed_s, 1e-12)
    most_s = _MOST_MORE_HIDDEN * window.overlap_s * steps
    return np.asarray(np.minimum(share, most_s / np.maximum(held_s, 1e-12)))


def exposed_by_calls(held_s: Floats, weight: Floats, exposed_s: Floats) -> Floats:
    """Share each rank's exposed time out over the columns in which it was held.

    Computation hides about as much in every step, so a long wait is exposed almost whole.
    """
    hidden_s = held_s @ weight - exposed_s
    each_s = hidden_s / np.maximum((held_s > 0) @ weight, 1e-9)
    return np.asarray(np.maximum(held_s - each_s[:, None], 0))


def exposed_as_profiled(window: Window, net_s: Floats, is_step: Mask) -> Floats:
    """Lay the window's exposed time over all steps.

    Where some of its steps were long, as with a checkpoint or gradient accumulation, their part of
    it goes to the long steps, however many the window happened to hold.
    """
    short_s = _short(net_s, is_step)
    uneven = window.extra_s > _LONG_SHARE * short_s[:, 0]
    in_long_s = np.minimum(window.exposed_s, window.extra_s) * uneven
    share = in_long_s / np.maximum(window.extra_s, 1e-12)
    exposed_s = _beyond(net_s, short_s, is_step)
    exposed_s *= share[:, None]
    exposed_s += (window.exposed_s - in_long_s)[:, None]
    exposed_s *= is_step
    return exposed_s


def work_from_lengths(
    all_net_ns: Integers,
    columns: Integers,
    net_s: Floats,
    exposed_s: Floats,
    stall_s: Floats,
    is_step: Mask,
) -> Floats:
    """Return the work in columns whose exposed time is known only on average. Overwrites exposed_s.

    Long waits that the steps' lengths show are no work either: for a peer's batch, or for a peer
    that is behind. `all_net_ns` has the whole job's columns, of which the others have `columns`.
    """
    blocks = row_blocks(net_s)
    short_s, short_stall_s, usual_s = (_short(m, is_step) for m in (net_s, stall_s, exposed_s))
    first, stop = int(columns[0]), int(columns[-1]) + 1

    def extremes_ns(start: int) -> Integers:
        return column_range(all_net_ns[rows, start:stop].cumsum(axis=1) for rows in blocks)

    def stalled_s(rows: slice) -> Floats:
        return _beyond(stall_s[rows], short_stall_s[rows], is_step)

    # Ranks last met at the end of one of the columns before: the one after which they meet again.
    ranges = {start: extremes_ns(start) for start in (first, first - 1, first - 2) if start >= 0}
    met = min(ranges, key=lambda start: np.quantile(np.ptp(ranges[start], axis=0), _MEETING_SHARE))
    most_stalled_s = np.max([stalled_s(rows).max(axis=0) for rows in blocks], axis=0)
    # By how much each column moved on the rank that is furthest behind.
    hindmost_s = np.diff(ranges[met][1], prepend=0)[columns - met] / 1e9
    for rows in blocks:
        caught_up_s = net_s[rows] - hindmost_s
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


def _short(values_s: Floats, is_step: Mask) -> Floats:
    """Return each rank's value in a short step, as a column."""
    steps_s = columns_of(values_s, is_step)
    # As np.quantile, which is several times slower than sorting.
    below, share = divmod(_SHORT_QUANTILE * (steps_s.shape[1] - 1), 1)
    at = [int(below), int(below) + (share > 0)]
    low, high = np.concatenate([np.sort(steps_s[rows])[:, at] for rows in row_blocks(steps_s)]).T
    return np.asarray(low + (high - low) * share)[:, None]


def _beyond(values_s: Floats, short_s: Floats, is_step: Mask) -> Floats:
    """Return by how much each step exceeds the rank's short one. Other columns count whole."""
    extra_s = short_s * is_step
    return np.asarray(np.maximum(np.subtract(values_s, extra_s, out=extra_s), 0, out=extra_s))
