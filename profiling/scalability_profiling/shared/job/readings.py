"""Average the GPUs' readings over the time that counts as training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers
from scalability_profiling.shared.gpu_models import is_superchip
from scalability_profiling.shared.job.cards import find_cards
from scalability_profiling.shared.job.counted_time import CountedTime, Sampled, counted_times
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.job.info import Gpu
from scalability_profiling.shared.job.tables import select
from scalability_profiling.shared.job.timeline import Timeline

#: Power cap, hardware slowdown, both thermal slowdowns and power brake. Being idle is none.
THROTTLE_BITS = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
#: An AMD counter is trusted if it is within this factor of the sampled power.
COUNTER_TOLERANCE = 1.3

_SAMPLED = ("utilization_pct", "temperature_c", "clock_mhz", "memory_bytes")
_AVERAGED = (*_SAMPLED, "throttled_fraction")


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
    gpus, results = list(gpu_samples(timeline.ranks)), cpu_power(timeline, ranges)
    if not gpus:
        return results
    uuids = [samples["uuid"][0] for _, samples in gpus]
    parts = [_gpu_averages(timeline, one) for one in counted_times(timeline, gpus, ranges)]
    cards = find_cards(timeline.ranks)
    covered = np.array([cards.gpus_covered_by(uuid) for uuid in uuids])
    unpaired = np.array([uuid in cards.unpaired for uuid in uuids])
    stacked = {key: np.concatenate([part[key] for part in parts]).T for key in parts[0]}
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
    for counted in counted_times(timeline, [*gpu_samples(timeline.ranks, "cpu_samples")], ranges):
        power_w, _ = counted.rate_of_counter(counted.samples("energy_j"))
        for (index, _), own_w in zip(counted.devices, power_w, strict=True):
            host = timeline.ranks[index].info.host
            by_host[host] = by_host.get(host, 0) + np.where(own_w > 0, own_w, np.nan)
    nodes = len({rank.info.host for rank in timeline.ranks})
    results: list[dict[str, float]] = [{} for _ in ranges]
    for result, watts in zip(results, np.array([*by_host.values()]).T, strict=False):
        if (known := np.isfinite(watts)).any():
            result.update(
                cpu_power_w=float(watts[known].mean() * nodes), cpu_nodes=int(known.sum())
            )
    return results


def gpu_samples(ranks: Sequence[Rank], name: str = "gpu_samples") -> Iterator[Sampled]:
    """Yield each device's samples once, with the index of the rank that sampled it most.

    A rank that lists its `gpus` owns only those. Its table can also hold early samples of a GPU
    that it merely touched at start-up, and these are left out.
    """
    best: dict[str, tuple[int, int]] = {}
    for index, rank in enumerate(ranks):
        uuids = rank.tables[name]["uuid"].tolist()
        if not uuids:
            continue
        is_one = uuids.count(uuids[0]) == len(uuids)
        counts: dict[str, int] = {uuids[0]: len(uuids)} if is_one else Counter(uuids)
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


def _gpu_averages(timeline: Timeline, counted: CountedTime) -> dict[str, Floats]:
    """Return some GPUs' mean readings by name, each as a (GPUs, ranges) array."""
    reasons = counted.samples("throttle_reasons")
    throttled = np.where(np.isnan(reasons), np.nan, throttle_bits(reasons) != 0)
    means, coverages = counted.means_of_samples(
        [*map(counted.samples, ("power_w", *_SAMPLED)), throttled]
    )
    averages = dict(zip(_AVERAGED, means[1:], strict=True))
    sampled_w, sampled_coverage = means[0], coverages[0]
    counter_w, counter_coverage = counted.rate_of_counter(counted.samples("energy_j"))
    # A counter that did not move was read too briefly, or is not really there.
    by_counter = (counter_w > 0) & (counter_coverage >= 0.5 * sampled_coverage)
    doubted = np.zeros(by_counter.shape, dtype=bool)
    for gpu, (index, samples) in enumerate(counted.devices):
        if _counter_includes_cpu(timeline.ranks[index], samples["uuid"][0]):
            by_counter[gpu] = False
        if timeline.ranks[index].info.meter == schema.METER_AMD:
            # On some cards the counter is in other units.
            both = by_counter[gpu] & (sampled_w[gpu] > 0)
            ratio = counter_w[gpu, both].sum() / sampled_w[gpu, both].sum() if both.any() else 1
            doubted[gpu] = not 1 / COUNTER_TOLERANCE <= ratio <= COUNTER_TOLERANCE
    by_counter &= ~doubted
    averages["doubted"] = doubted.astype(float)
    averages["power_w"] = np.where(
        by_counter, counter_w, np.where(sampled_w > 0, sampled_w, np.nan)
    )
    averages["coverage"] = np.where(by_counter, counter_coverage, sampled_coverage)
    averages["by_counter"] = by_counter.astype(float)
    return averages


def throttle_bits(reasons: Floats) -> Integers:
    """Return those bits of each sample's `throttle_reasons` that mean throttling. NaN has none."""
    return (np.fmax(reasons, 0).astype(np.uint64) & np.uint64(THROTTLE_BITS)).astype(np.int64)


def _counter_includes_cpu(rank: Rank, uuid: str) -> bool:
    """Whether the GPU is a superchip's. A recording may hold its counter, which is the module's."""
    return any(gpu.uuid == uuid and is_superchip(gpu.model) for gpu in rank.info.gpus or [])
