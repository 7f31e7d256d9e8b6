"""Average the GPUs' readings over the time that counts as training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling import schema
from scalability_profiling.job.data import Job, Rank, Table, select
from scalability_profiling.job.timeline import STEP_SKIPPED, Timeline

Floats = NDArray[np.float64]

#: Nothing is known of the time between two samples that are further apart than this.
MAX_SAMPLE_GAP_NS = 5 * 10**9
#: Power cap, hardware slowdown, both thermal slowdowns and power brake. Being idle is none.
THROTTLE_BITS = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
#: An AMD counter is trusted if it is within this factor of the sampled power.
COUNTER_TOLERANCE = 1.3

_AVERAGED = ("utilization_pct", "temperature_c", "clock_mhz", "memory_bytes", "throttled_fraction")


@dataclass(frozen=True)
class GpuInventory:
    #: The GPUs that ranks named, each once, with their models.
    models: dict[str, str | None]
    #: Those, and as many again in proportion for the ranks that named none.
    count: float


def take_inventory(job: Job) -> GpuInventory:
    models: dict[str, str | None] = {}
    naming = 0
    for rank in job.ranks.values():
        # What NVML was asked about, found or not; failing that, what torch used.
        asked = rank.info.get("gpus", []) + [
            {"uuid": f"{rank.info['host']}/{name}", "model": None}
            for name in rank.info.get("unknown_gpus", [])
        ]
        gpus = asked if rank.info.get("gpus") else rank.info.get("cuda_gpus", [])
        models.update({gpu["uuid"]: gpu["model"] for gpu in gpus})
        naming += bool(gpus)
    return GpuInventory(models, len(models) * job.world_size / naming if naming else 0)


def average_readings(
    timeline: Timeline, ranges: Sequence[slice], inventory: GpuInventory
) -> list[dict[str, float]]:
    """For each range of columns, the readings that exist.

    `power_w` is the whole job's, scaled up from the `measured_gpus`. `counter_gpus` of those had
    an energy counter, and `coverage` is the least share of the time that one's samples cover.
    The other readings are means over GPUs.
    """
    per_gpu = [
        _gpu_averages(timeline, r, samples, ranges) for r, samples in gpu_samples(timeline.ranks)
    ]
    results = cpu_power(timeline, ranges)
    if not per_gpu:
        return results
    stacked = {key: np.stack([gpu[key] for gpu in per_gpu], axis=1) for key in per_gpu[0]}
    for index, result in enumerate(results):
        for key in _AVERAGED:
            if (known := np.isfinite(stacked[key][index])).any():
                result[key] = float(stacked[key][index, known].mean())
        if (known := np.isfinite(stacked["power_w"][index])).any():
            gpus = max(inventory.count, int(known.sum()))
            result["power_w"] = float(stacked["power_w"][index, known].mean() * gpus)
            result["measured_gpus"] = int(known.sum())
            result["counter_gpus"] = int(stacked["by_counter"][index, known].sum())
            result["doubted_counters"] = int(stacked["doubted"][index, known].sum())
            result["coverage"] = float(stacked["coverage"][index, known].min())
    return results


def cpu_power(timeline: Timeline, ranges: Sequence[slice]) -> list[dict[str, float]]:
    """For each range, `cpu_power_w` of all nodes, scaled up from the `cpu_nodes` that have it."""
    by_host: dict[str, Floats] = {}
    for index, samples in gpu_samples(timeline.ranks, "cpu_samples"):
        counted = CountedTime(timeline, index, ranges)
        power_w, _ = counted.rate_of_counter(samples["time_ns"].astype(float), samples["energy_j"])
        host = timeline.ranks[index].info["host"]
        by_host[host] = by_host.get(host, 0) + np.where(power_w > 0, power_w, np.nan)
    nodes = len({rank.info["host"] for rank in timeline.ranks})
    results: list[dict[str, float]] = [{} for _ in ranges]
    for result, watts in zip(results, np.array([*by_host.values()]).T, strict=False):
        if (known := np.isfinite(watts)).any():
            result.update(
                cpu_power_w=float(watts[known].mean() * nodes), cpu_nodes=int(known.sum())
            )
    return results


def gpu_samples(ranks: Sequence[Rank], name: str = "gpu_samples") -> list[tuple[int, Table]]:
    """Each device once, with the index of the rank that sampled it most."""
    best: dict[str, tuple[int, int]] = {}
    for index, rank in enumerate(ranks):
        for uuid, count in Counter(rank.tables[name]["uuid"].tolist()).items():
            best[uuid] = max(best.get(uuid, (0, 0)), (count, index))
    chosen = []
    for uuid, (_, index) in best.items():
        table = ranks[index].tables[name]
        rows = np.flatnonzero(table["uuid"] == uuid)
        chosen.append((index, select(table, rows[np.argsort(table["time_ns"][rows])])))
    return chosen


def _gpu_averages(
    timeline: Timeline, rank_index: int, samples: Table, ranges: Sequence[slice]
) -> dict[str, Floats]:
    counted = CountedTime(timeline, rank_index, ranges)
    reasons = samples["throttle_reasons"]
    throttled = (np.nan_to_num(reasons).astype(np.uint64) & np.uint64(THROTTLE_BITS)) != 0
    samples = {**samples, "throttled_fraction": np.where(np.isnan(reasons), np.nan, throttled)}
    times = samples["time_ns"].astype(float)
    averages = {key: counted.mean_of_samples(times, samples[key])[0] for key in _AVERAGED}
    sampled_w, sampled_coverage = counted.mean_of_samples(times, samples["power_w"])
    counter_w, counter_coverage = counted.rate_of_counter(times, samples["energy_j"])
    # A counter that did not move was read too briefly, or is not really there.
    by_counter = (counter_w > 0) & (counter_coverage >= 0.5 * sampled_coverage)
    doubted = np.zeros(len(ranges), dtype=bool)
    if timeline.ranks[rank_index].info.get("meter") == schema.METER_AMD:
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


class CountedTime:
    """Integrates over one rank's training time in each range of columns."""

    def __init__(self, timeline: Timeline, rank_index: int, ranges: Sequence[slice]) -> None:
        self._edges = np.stack([timeline.begin_ns[rank_index], timeline.end_ns[rank_index]])
        self._pauses = timeline.pauses[rank_index]
        self._pauses_begun = self._pauses[:, 0].searchsorted(self._edges, side="right")
        self._bounds = np.array([(r.start, r.stop) for r in ranges], dtype=np.int64).reshape(-1, 2)
        # Where in a column the rank waited is not known, so such a column is left out whole.
        waiting = timeline.waited_ns[rank_index] > 0.1 * timeline.net_ns[rank_index]
        self._counts = ~waiting & ((timeline.flags & (schema.STEP_PROFILED | STEP_SKIPPED)) == 0)
        for columns in ranges:
            lengths_ns = timeline.net_ns[rank_index, columns]
            if lengths_ns[self._counts[columns]].sum() < 0.1 * lengths_ns.sum():
                self._counts[columns] = True
        whole = np.array([0.0, self._edges.max(initial=0)])
        self._length_ns = self._integrate(whole, whole[1:])

    def mean_of_samples(self, times_ns: Floats, values: Floats) -> tuple[Floats, Floats]:
        """The time-weighted mean, and the share of the time that it rests on."""
        times_ns, values = times_ns[np.isfinite(values)], values[np.isfinite(values)]
        gaps_ns = np.diff(times_ns)
        areas = (values[1:] + values[:-1]) / 2 * gaps_ns
        return self._mean(times_ns, areas, gaps_ns <= MAX_SAMPLE_GAP_NS)

    def rate_of_counter(self, times_ns: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """The same for a counter's rate per second. It starts anew when the driver is reloaded."""
        times_ns, counts = times_ns[np.isfinite(counts)], counts[np.isfinite(counts)]
        return self._mean(times_ns, np.diff(counts) * 1e9, np.diff(counts) >= 0)

    def _mean(
        self, times_ns: Floats, areas: Floats, valid: NDArray[np.bool_]
    ) -> tuple[Floats, Floats]:
        if len(times_ns) < 2:
            return np.full(len(self._bounds), np.nan), np.zeros(len(self._bounds))
        covered_ns = self._integrate(times_ns, np.diff(times_ns) * valid)
        known = np.where(covered_ns >= 1, covered_ns, np.nan)
        mean = self._integrate(times_ns, areas * valid) / known
        return mean, covered_ns / np.maximum(self._length_ns, 1)

    def _integrate(self, times_ns: Floats, areas: Floats) -> Floats:
        """Sum, per range, of what is spread evenly between each two neighbouring times."""
        running = np.concatenate([[0], np.cumsum(areas)])
        at_edges = np.interp(self._edges, times_ns, running)
        if len(self._pauses):
            at_pauses = np.interp(self._pauses, times_ns, running)
            paused = np.concatenate([[0], np.cumsum(at_pauses[:, 1] - at_pauses[:, 0])])
            begun = self._pauses_begun
            to_come = np.where(begun > 0, np.maximum(at_pauses[begun - 1, 1] - at_edges, 0), 0)
            at_edges -= paused[begun] - to_come
        totals = np.concatenate([[0], np.cumsum((at_edges[1] - at_edges[0]) * self._counts)])
        return np.asarray(totals[self._bounds[:, 1]] - totals[self._bounds[:, 0]])
