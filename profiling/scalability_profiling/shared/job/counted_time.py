"""Average devices' samples over the time that counts as training, many devices at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask, rows_per_block
from scalability_profiling.shared.job.merged_steps import is_thinned
from scalability_profiling.shared.job.tables import Table, count_rows, join
from scalability_profiling.shared.job.timeline import STEP_SKIPPED, Timeline

#: A device's samples in the order of their times, after its rank's position in the timeline.
Sampled = tuple[int, Table]

#: Nothing is known of the time between two samples that are further apart than this.
MAX_SAMPLE_GAP_NS = 5 * 10**9
#: A column is left out if the rank waited for more than the first share of its length. A range
#: that would keep less than the second share of its time is counted whole.
_MOST_WAITING_SHARE, _LEAST_COUNTED_SHARE = 0.1, 0.1
#: Devices are laid end to end only up to this time, to which floats hold parts of a nanosecond.
_EXACT_UNTIL_NS = 2**48


def counted_times(
    timeline: Timeline, devices: Sequence[Sampled], ranges: Sequence[slice]
) -> Iterator[CountedTime]:
    """Yield the counted time of one batch of these devices after another."""
    if not devices:
        return
    samples = max(count_rows(table) for _, table in devices)
    end_ns = int(timeline.end_ns[:, -1:].max(initial=1))
    count = min(rows_per_block(max(timeline.columns, samples)), _EXACT_UNTIL_NS // end_ns + 1)
    for first in range(0, len(devices), count):
        yield CountedTime(timeline, devices[first : first + count], ranges)


class CountedTime:
    """The training time of some devices' ranks in each range of columns.

    The devices' clocks are laid end to end on one axis, so that each operation serves them all.
    """

    def __init__(
        self, timeline: Timeline, devices: Sequence[Sampled], ranges: Sequence[slice]
    ) -> None:
        self.devices, self._shape = devices, (len(devices), len(ranges))
        ranks, numbers = np.array([index for index, _ in devices]), np.arange(len(devices))
        self._tables = [table for _, table in devices]
        times_ns = join(self._tables, ["time_ns"])["time_ns"]
        #: For each sample, the position of its device.
        self._owner = numbers.repeat([*map(count_rows, self._tables)])
        # Merged readings are further apart, by a share of the job's age.
        is_merged = np.array([is_thinned(timeline.ranks[index]) for index, _ in devices])
        merged_ns = times_ns * is_merged[self._owner] / schema.READING_AGE_DIVISOR
        self._longest_gap_ns = MAX_SAMPLE_GAP_NS + merged_ns
        begin, end = timeline.begin_ns(ranks), timeline.end_ns[ranks]
        own_pauses = [timeline.pauses[index].ravel() for index, _ in devices]
        pauses = np.concatenate(own_pauses)
        instants = (times_ns, begin, end, pauses)
        earliest_ns = min(int(ns.min(initial=0)) for ns in instants)
        offsets = numbers * (max(int(ns.max(initial=0)) for ns in instants) - earliest_ns + 1)
        self._times_ns = (times_ns + offsets[self._owner]).astype(float)
        pauses += offsets.repeat([*map(len, own_pauses)])
        begin, end = (begin + offsets[:, None]).ravel(), (end + offsets[:, None]).ravel()

        bounds = np.array([(r.start, r.stop) for r in ranges], dtype=np.int64).reshape(-1, 2)
        counts = _counted_columns(timeline, ranks, bounds).ravel()
        bounds = (bounds + (numbers * timeline.columns)[:, None, None]).reshape(-1, 2)
        # Columns that touch are taken as one span, so that few edges are left to look up.
        apart = np.ones(len(counts) + 1, dtype=bool)
        apart[1:-1] = ~(counts[1:] & counts[:-1] & (begin[1:] == end[:-1]))
        apart[bounds] = True
        firsts, lasts = (counts & apart[:-1]).nonzero()[0], (counts & apart[1:]).nonzero()[0]
        edges = np.concatenate([begin[firsts], end[lasts]])
        self._spans, self._bounds = len(firsts), firsts.searchsorted(bounds).T
        passed = pauses.searchsorted(edges, side="right")
        self._pauses_ended = passed >> 1
        if len(pauses):  # An edge inside a pause is as good as the start of that pause.
            edges = np.where(passed & 1, pauses[passed - 1], edges)
        self._instants_ns = np.concatenate([edges, pauses]).astype(float)
        self._length_ns = np.maximum(self._per_range(self._instants_ns[None])[0], 1)

    def samples(self, column: str) -> Floats:
        """Return a column of the devices' samples, one device after another."""
        return join(self._tables, [column])[column]

    def means_of_samples(self, series: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Return the time-weighted means, and the share of the time that each rests on.

        Both are (series, devices, ranges) arrays. A series is laid out as `samples` returns it.
        """
        finite = [np.isfinite(values) for values in series]
        means, coverages = np.empty((2, len(series), *self._shape))
        alike: dict[bytes, list[int]] = {}
        for row, known in enumerate(finite):
            alike.setdefault(known.tobytes(), []).append(row)
        for rows in alike.values():  # Readings are taken together, so there is usually one set.
            at = np.flatnonzero(finite[rows[0]])
            own, gaps_ns = np.array([series[row][at] for row in rows]), np.diff(self._times_ns[at])
            areas = own[:, 1:] + own[:, :-1]
            areas *= gaps_ns / 2
            valid = gaps_ns <= self._longest_gap_ns[at[1:]]
            means[rows], coverages[rows] = self._means(at, areas, valid)
        return means, coverages

    def rate_of_counter(self, counts: Floats) -> tuple[Floats, Floats]:
        """Return a counter's rate per second, and the share of the time that it rests on.

        Both are (devices, ranges) arrays. A fall is left out, since a counter starts anew when the
        driver is reloaded.
        """
        at = np.flatnonzero(np.isfinite(counts))
        rises = np.diff(counts[at])
        means, coverage = self._means(at, rises[None] * 1e9, rises >= 0)
        return means[0], coverage

    def _means(self, at: Integers, areas: Floats, valid: Mask) -> tuple[Floats, Floats]:
        """Return the means of each row of `areas`, and the share of each range that they cover.

        An area is spread evenly between two neighbours among the samples `at`. It counts only if
        it is `valid`, and they are of one device.
        """
        if len(at) < 2:
            return np.full((len(areas), *self._shape), np.nan), np.zeros(self._shape)
        times_ns = self._times_ns[at]
        running = np.zeros((len(areas) + 1, len(at)))
        running[0, 1:], running[1:, 1:] = times_ns[1:] - times_ns[:-1], areas
        running[:, 1:][:, ~valid | (np.diff(self._owner[at]) != 0)] = 0
        running.cumsum(axis=1, out=running)
        before = (times_ns.searchsorted(self._instants_ns, side="right") - 1).clip(0, len(at) - 2)
        since_ns = self._instants_ns - times_ns[before]
        gaps_ns = times_ns[before + 1] - times_ns[before]
        share = np.where(since_ns >= gaps_ns, 1, since_ns.clip(min=0) / np.maximum(gaps_ns, 1))
        low, high = running.take(before, axis=1), running.take(before + 1, axis=1)
        sums = self._per_range(low + (high - low) * share)
        return sums[1:] / np.where(sums[0] >= 1, sums[0], np.nan), sums[0] / self._length_ns

    def _per_range(self, at_instants: Floats) -> Floats:
        """Return how far each row rose outside the pauses, as (rows, devices, ranges)."""
        spans = self._spans
        at_edges, at_pauses = at_instants[:, : 2 * spans], at_instants[:, 2 * spans :]
        if at_pauses.size:
            paused = _running(at_pauses[:, 1::2] - at_pauses[:, ::2])
            at_edges = at_edges - paused.take(self._pauses_ended, axis=1)
        totals = _running(at_edges[:, spans:] - at_edges[:, :spans])
        rises = totals.take(self._bounds[1], 1) - totals.take(self._bounds[0], 1)
        return np.asarray(rises).reshape(len(rises), *self._shape)


def _counted_columns(timeline: Timeline, ranks: Integers, bounds: Integers) -> Mask:
    """Mark for each of these ranks the columns that count: not profiled, skipped or waited out."""
    net_ns = timeline.net_ns[ranks]
    # Where in a column the rank waited is not known, so such a column is left out whole.
    waiting = timeline.waited_ns[ranks] > _MOST_WAITING_SHARE * net_ns
    counts = ~waiting & ((timeline.flags & (schema.STEP_PROFILED | STEP_SKIPPED)) == 0)
    totals_ns = np.zeros((2, len(ranks), timeline.columns + 1), dtype=np.int64)
    np.array([net_ns * counts, net_ns]).cumsum(axis=2, out=totals_ns[..., 1:])
    counted_ns, whole_ns = totals_ns[..., bounds[:, 1]] - totals_ns[..., bounds[:, 0]]
    for row, index in np.argwhere(counted_ns < _LEAST_COUNTED_SHARE * whole_ns):
        counts[row, slice(*bounds[index])] = True
    return np.asarray(counts)


def _running(values: Floats) -> Floats:
    """Return each row's running total, starting from 0."""
    totals = np.zeros((len(values), values.shape[1] + 1))
    values.cumsum(axis=1, out=totals[:, 1:])
    return totals
