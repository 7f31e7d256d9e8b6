"""Average the GPUs' readings over the time that counts as training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.gpu_models import is_superchip
from scalability_profiling.shared.job.cards import find_cards
from scalability_profiling.shared.job.data import Job, Rank, Table, select
from scalability_profiling.shared.job.info import Gpu
from scalability_profiling.shared.job.merged_steps import is_thinned
from scalability_profiling.shared.job.timeline import STEP_SKIPPED, Timeline

#: Nothing is known of the time between two samples that are further apart than this.
MAX_SAMPLE_GAP_NS = 5 * 10**9
#: Power cap, hardware slowdown, both thermal slowdowns and power brake. Being idle is none.
THROTTLE_BITS = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
#: An AMD counter is trusted if it is within this factor of the sampled power.
COUNTER_TOLERANCE = 1.3
#: A column is left out if the rank waited for more than the first share of its length. A range
#: that would keep less than the second share of its time is counted whole.
_MOST_WAITING_SHARE, _LEAST_COUNTED_SHARE = 0.1, 0.1

_AVERAGED = ("utilization_pct", "temperature_c", "clock_mhz", "memory_bytes", "throttled_fraction")


@dataclass(frozen=True)
class GpuInventory:
    """The GPUs that a job used."""

    #: The GPUs that ranks named, each once, with their models.
    models: dict[str, str | None]
    #: Those, and as many again in proportion for the ranks that named none.
    count: float


def take_inventory(job: Job) -> GpuInventory:
    """List the GPUs that the job's ranks named, and estimate how many the whole job had."""
    models: dict[str, str | None] = {}
    ranks_with_gpus = 0
    for rank in job.ranks.values():
        # What NVML was asked about, found or not; failing that, what torch used.
        unknown = [Gpu(f"{rank.info.host}/{name}") for name in rank.info.unknown_gpus]
        gpus = rank.info.gpus + unknown if rank.info.gpus else rank.info.cuda_gpus
        models.update({gpu.uuid: gpu.model for gpu in gpus})
        if gpus:
            ranks_with_gpus += 1
    return GpuInventory(
        models, len(models) * job.world_size / ranks_with_gpus if ranks_with_gpus else 0
    )


def average_readings(
    timeline: Timeline, ranges: Sequence[slice], inventory: GpuInventory
) -> list[dict[str, float]]:
    """Return for each range of columns the readings that exist, by their names.

    `power_w` is the whole job's, scaled up from the `measured_gpus`. `counter_gpus` of those had
    an energy counter, and `coverage` is the least share of the time that one's samples cover.
    A card with one meter for two of the job's dies counts as two measured GPUs. `foreign_dies`
    are those that the power includes although they are not the job's. The other readings are
    means over GPUs.
    """
    uuids, per_gpu = [], []
    for rank_index, samples in gpu_samples(timeline.ranks):
        uuids.append(samples["uuid"][0])
        per_gpu.append(_gpu_averages(timeline, rank_index, samples, ranges))
    results = cpu_power(timeline, ranges)
    if not per_gpu:
        return results
    cards = find_cards(timeline.ranks)
    covered = np.array([cards.gpus_covered_by(uuid) for uuid in uuids])
    unpaired = np.array([uuid in cards.unpaired for uuid in uuids])
    stacked = {key: np.stack([gpu[key] for gpu in per_gpu], axis=1) for key in per_gpu[0]}
    for index, result in enumerate(results):
        for key in _AVERAGED:
            if (known := np.isfinite(stacked[key][index])).any():
                result[key] = float(stacked[key][index, known].mean())
        if (known := np.isfinite(stacked["power_w"][index])).any():
            measured = int(covered[known].sum())
            per_gpu_w = stacked["power_w"][index, known].sum() / measured
            result["power_w"] = float(per_gpu_w * max(inventory.count, measured))
            result["measured_gpus"] = measured
            result["counter_gpus"] = int(covered[known & (stacked["by_counter"][index] > 0)].sum())
            result["foreign_dies"] = int(np.count_nonzero(unpaired[known]))
            result["doubted_counters"] = int(stacked["doubted"][index, known].sum())
            result["coverage"] = float(stacked["coverage"][index, known].min())
    return results


def cpu_power(timeline: Timeline, ranges: Sequence[slice]) -> list[dict[str, float]]:
    """Return for each range `cpu_power_w`, scaled to all nodes from the `cpu_nodes` with it."""
    by_host: dict[str | None, Floats] = {}
    for index, samples in gpu_samples(timeline.ranks, "cpu_samples"):
        counted = CountedTime(timeline, index, ranges)
        power_w, _ = counted.rate_of_counter(samples["time_ns"].astype(float), samples["energy_j"])
        host = timeline.ranks[index].info.host
        by_host[host] = by_host.get(host, 0) + np.where(power_w > 0, power_w, np.nan)
    nodes = len({rank.info.host for rank in timeline.ranks})
    results: list[dict[str, float]] = [{} for _ in ranges]
    for result, watts in zip(results, np.array([*by_host.values()]).T, strict=False):
        if (known := np.isfinite(watts)).any():
            result.update(
                cpu_power_w=float(watts[known].mean() * nodes), cpu_nodes=int(known.sum())
            )
    return results


def gpu_samples(ranks: Sequence[Rank], name: str = "gpu_samples") -> Iterator[tuple[int, Table]]:
    """Yield each device's samples once, with the index of the rank that sampled it most.

    A rank that lists its `gpus` owns only those. Its table can also hold early samples of a GPU
    that it merely touched at start-up, and these are left out.
    """
    best: dict[str, tuple[int, int]] = {}
    for index, rank in enumerate(ranks):
        counts: dict[str, int] = Counter(rank.tables[name]["uuid"].tolist())
        if name == "gpu_samples" and rank.info.gpus is not None:
            own = {gpu.uuid for gpu in rank.info.gpus}
            counts = {uuid: count for uuid, count in counts.items() if uuid in own}
        for uuid, count in counts.items():
            best[uuid] = max(best.get(uuid, (0, 0)), (count, index))
    for uuid, (count, index) in best.items():
        table = ranks[index].tables[name]
        times_ns = table["time_ns"]
        if count < len(times_ns) or (times_ns[1:] < times_ns[:-1]).any():
            rows = np.flatnonzero(table["uuid"] == uuid)
            table = select(table, rows[times_ns[rows].argsort()])
        yield index, table


def _gpu_averages(
    timeline: Timeline, rank_index: int, samples: Table, ranges: Sequence[slice]
) -> dict[str, Floats]:
    """Return one GPU's mean readings by name, each with an entry for each range of columns."""
    counted = CountedTime(timeline, rank_index, ranges)
    reasons = samples["throttle_reasons"]
    throttled = (np.fmax(reasons, 0).astype(np.uint64) & np.uint64(THROTTLE_BITS)) != 0
    samples = {**samples, "throttled_fraction": np.where(np.isnan(reasons), np.nan, throttled)}
    times = samples["time_ns"].astype(float)
    means, coverages = counted.means_of_samples(
        times, [samples[key] for key in ("power_w", *_AVERAGED)]
    )
    averages = dict(zip(_AVERAGED, means[1:], strict=True))
    sampled_w, sampled_coverage = means[0], coverages[0]
    counter_w, counter_coverage = counted.rate_of_counter(times, samples["energy_j"])
    # A counter that did not move was read too briefly, or is not really there.
    by_counter = (counter_w > 0) & (counter_coverage >= 0.5 * sampled_coverage)
    if _counter_includes_cpu(timeline.ranks[rank_index], samples["uuid"][0]):
        by_counter[:] = False
    doubted = np.zeros(len(ranges), dtype=bool)
    if timeline.ranks[rank_index].info.meter == schema.METER_AMD:
        both = by_counter & (sampled_w > 0)  # On some cards the counter is in other units.
        ratio = counter_w[both].sum() / sampled_w[both].sum() if both.any() else 1
        doubted[:] = not 1 / COUNTER_TOLERANCE <= ratio <= COUNTER_TOLERANCE
    by_counter &= ~doubted
    averages["doubted"] = doubted.astype(float)
    averages["power_w"] = np.where(
        by_counter, counter_w, np.where(sampled_w > 0, sampled_w, np.nan)
    )
    averages["coverage"] = np.where(by_counter, counter_coverage, sampled_coverage)
    averages["by_counter"] = by_counter.astype(float)
    return averages


def _counter_includes_cpu(rank: Rank, uuid: str) -> bool:
    """Whether the GPU is a superchip's. A recording may hold its counter, which is the module's."""
    return any(gpu.uuid == uuid and is_superchip(gpu.model) for gpu in rank.info.gpus or [])


class CountedTime:
    """One rank's training time in each range of columns, over which readings are averaged."""

    def __init__(self, timeline: Timeline, rank_index: int, ranges: Sequence[slice]) -> None:
        bounds = np.array([(r.start, r.stop) for r in ranges], dtype=np.int64).reshape(-1, 2)
        is_merged = is_thinned(timeline.ranks[rank_index])
        #: How much further apart merged readings are, as a share of the job's age.
        self._gap_per_age = 1 / schema.READING_AGE_DIVISOR if is_merged else 0.0
        counts = _counted_columns(timeline, rank_index, bounds)
        begin, end = timeline.begin_ns[rank_index], timeline.end_ns[rank_index]
        # Columns that touch are taken as one span, so that few edges are left to look up.
        apart = np.ones(len(counts) + 1, dtype=bool)
        apart[1:-1] = ~(counts[1:] & counts[:-1] & (begin[1:] == end[:-1]))
        apart[bounds] = True
        firsts, lasts = (counts & apart[:-1]).nonzero()[0], (counts & apart[1:]).nonzero()[0]
        edges = np.concatenate([begin[firsts], end[lasts]])
        self._spans, self._bounds = len(firsts), firsts.searchsorted(bounds).T
        pauses = timeline.pauses[rank_index].ravel()
        passed = pauses.searchsorted(edges, side="right")
        self._pauses_ended = passed >> 1
        if len(pauses):  # An edge inside a pause is as good as the start of that pause.
            edges = np.where(passed & 1, pauses[passed - 1], edges)
        self._instants_ns = np.concatenate([edges, pauses]).astype(float)
        self._length_ns = np.maximum(self._per_range(self._instants_ns[None])[0], 1)

    def means_of_samples(self, times_ns: Floats, series: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Return the time-weighted means, and the share of the time that each rests on.

        Both are (series, ranges) arrays.
        """
        values = np.array(series)
        finite = np.isfinite(values)
        means, coverages = np.empty((2, len(values), len(self._length_ns)))
        alike: dict[bytes, list[int]] = {}
        for row, known in enumerate(finite):
            alike.setdefault(known.tobytes(), []).append(row)
        for rows in alike.values():  # Readings are taken together, so there is usually one set.
            known = finite[rows[0]]
            own_ns, own = times_ns[known], values[rows].compress(known, axis=1)
            gaps_ns = own_ns[1:] - own_ns[:-1]
            areas = (own[:, 1:] + own[:, :-1]) / 2 * gaps_ns
            longest_ns = MAX_SAMPLE_GAP_NS + own_ns[1:] * self._gap_per_age
            means[rows], coverages[rows] = self._means(own_ns, areas, gaps_ns <= longest_ns)
        return means, coverages

    def rate_of_counter(self, times_ns: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """Return a counter's rate per second in each range, and the share of time it rests on.

        A fall is left out, since a counter starts anew when the driver is reloaded.
        """
        known = np.isfinite(counts)
        rises = np.diff(counts[known])
        means, coverage = self._means(times_ns[known], rises[None] * 1e9, rises >= 0)
        return means[0], coverage

    def _means(self, times_ns: Floats, areas: Floats, valid: Mask) -> tuple[Floats, Floats]:
        """Return the (rows, ranges) means of `areas`, and the share of each range they cover.

        An area is spread evenly between two neighbouring times, and counts only if it is `valid`.
        """
        if len(times_ns) < 2:
            shape = len(areas), len(self._length_ns)
            return np.full(shape, np.nan), np.zeros(shape[1])
        running = np.zeros((len(areas) + 1, len(times_ns)))
        running[0, 1:], running[1:, 1:] = times_ns[1:] - times_ns[:-1], areas
        running[:, 1:] *= valid
        running.cumsum(axis=1, out=running)
        places = np.interp(self._instants_ns, times_ns, np.arange(len(times_ns)))
        before = np.minimum(places.astype(np.intp), len(times_ns) - 2)
        low, high = running.take(before, axis=1), running.take(before + 1, axis=1)
        sums = self._per_range(low + (high - low) * (places - before))
        return sums[1:] / np.where(sums[0] >= 1, sums[0], np.nan), sums[0] / self._length_ns

    def _per_range(self, at_instants: Floats) -> Floats:
        """Return how far each row rose in each range's spans, outside the pauses."""
        spans = self._spans
        at_edges, at_pauses = at_instants[:, : 2 * spans], at_instants[:, 2 * spans :]
        if at_pauses.size:
            paused = _running(at_pauses[:, 1::2] - at_pauses[:, ::2])
            at_edges = at_edges - paused.take(self._pauses_ended, axis=1)
        totals = _running(at_edges[:, spans:] - at_edges[:, :spans])
        return np.asarray(totals.take(self._bounds[1], 1) - totals.take(self._bounds[0], 1))


def _counted_columns(timeline: Timeline, rank_index: int, bounds: Integers) -> Mask:
    """Mark the columns whose readings count: not those profiled, skipped or spent waiting."""
    net_ns = timeline.net_ns[rank_index]
    # Where in a column the rank waited is not known, so such a column is left out whole.
    waiting = timeline.waited_ns[rank_index] > _MOST_WAITING_SHARE * net_ns
    counts = ~waiting & ((timeline.flags & (schema.STEP_PROFILED | STEP_SKIPPED)) == 0)
    totals_ns = np.zeros((2, len(net_ns) + 1), dtype=np.int64)
    np.array([net_ns * counts, net_ns]).cumsum(axis=1, out=totals_ns[:, 1:])
    counted_ns, whole_ns = totals_ns[:, bounds[:, 1]] - totals_ns[:, bounds[:, 0]]
    for first, last in bounds[counted_ns < _LEAST_COUNTED_SHARE * whole_ns]:
        counts[first:last] = True
    return np.asarray(counts)


def _running(values: Floats) -> Floats:
    """Return each row's running total, starting from 0."""
    totals = np.zeros((len(values), values.shape[1] + 1))
    values.cumsum(axis=1, out=totals[:, 1:])
    return totals
