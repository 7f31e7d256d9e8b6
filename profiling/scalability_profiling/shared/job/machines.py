"""What the ranks ran on: their hosts' cores, and their GPUs' clocks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.job.counted_time import CountedTime, counted_times
from scalability_profiling.shared.job.readings import gpu_samples, throttle_bits
from scalability_profiling.shared.job.timeline import Timeline
from scalability_profiling.shared.schema import decode_members

#: Bits of a sample's `throttle_reasons`.
_POWER_CAP = 0x4
_REASONS = {0x20 | 0x40: "heat", 0x80: "the power brake", 0x8: "a hardware slowdown"}
#: A GPU below this utilization is not at work, so its clock says nothing of its speed.
_IDLE_BELOW_PCT = 10
#: The power cap gets the blame unless faults cover more than this share of the throttled time.
_LEAST_FAULTY_SHARE = 0.25


@dataclass(frozen=True)
class Host:
    """A node, and the use that its ranks made of its cores."""

    name: str
    ranks: tuple[int, ...]
    #: How many cores its ranks may use between them.
    cores: int | None
    threads: int
    #: How many cores its ranks kept busy on average, without loader workers.
    busy_cores: float | None


@dataclass(frozen=True)
class Throttle:
    """A GPU that lowered its clock for part of the time."""

    rank: int
    share: float
    reason: str
    #: A busy GPU commonly reaches its power limit, so that alone is no fault.
    only_power_cap: bool
    clock_mhz: float | None


@dataclass(frozen=True)
class Machines:
    """A job's hosts, and those of its GPUs that were throttled."""

    hosts: tuple[Host, ...] = ()
    throttles: tuple[Throttle, ...] = ()
    #: The clock of the job's GPUs at work when nothing held them back.
    free_clock_mhz: float | None = None


def describe_machines(timeline: Timeline, columns: slice) -> Machines:
    """Return the hosts' use of their cores, and the GPUs' throttling, during these columns."""
    throttled, free_mhz = [], []
    for index, samples in gpu_samples(timeline.ranks):
        reasons, clocks = samples["throttle_reasons"], samples["clock_mhz"]
        is_throttled = throttle_bits(reasons) != 0
        is_free = ~(is_throttled | (samples["utilization_pct"] < _IDLE_BELOW_PCT))
        if len(clocks := np.sort(clocks[is_free & np.isfinite(reasons + clocks)])):
            free_mhz.append(float(clocks[len(clocks) // 2] + clocks[(len(clocks) - 1) // 2]) / 2)
        if is_throttled.any():
            throttled.append((index, samples))
    batches = counted_times(timeline, throttled, [columns])
    throttles = [one for counted in batches for one in _throttles(timeline, counted)]
    free = float(np.median(free_mhz)) if free_mhz else None
    return Machines(tuple(_hosts(timeline, columns)), tuple(throttles), free or None)


def _throttles(timeline: Timeline, counted: CountedTime) -> Iterator[Throttle]:
    """Yield those of these GPUs that were throttled within the counted time."""
    reasons = counted.samples("throttle_reasons")
    bits = throttle_bits(reasons)
    flagged = (
        np.where(np.isnan(reasons), np.nan, some != 0) for some in (bits & ~_POWER_CAP, bits)
    )
    means, _ = counted.means_of_samples([*flagged, counted.samples("clock_mhz")])
    for (index, samples), own in zip(counted.devices, means[..., 0].T.tolist(), strict=True):
        faulty_share, any_share, clock_mhz = own
        capped = not faulty_share > _LEAST_FAULTY_SHARE * any_share
        seen = int(np.bitwise_or.reduce(throttle_bits(samples["throttle_reasons"])))
        names = (name for bits, name in _REASONS.items() if seen & bits and not capped)
        if any_share > 0:
            yield Throttle(
                timeline.ranks[index].number,
                any_share if capped else faulty_share,
                next(names, "its power limit"),
                capped,
                clock_mhz if clock_mhz > 0 else None,
            )


def _hosts(timeline: Timeline, columns: slice) -> Iterator[Host]:
    indices: dict[str, list[int]] = defaultdict(list)
    for index, rank in enumerate(timeline.ranks):
        if rank.info.host:
            indices[rank.info.host].append(index)
    for name, own in indices.items():
        infos = [timeline.ranks[index].info for index in own]
        cores = _count_cores(frozenset(info.cpu_set or "" for info in infos))
        on_gpus = any(info.cuda_gpus for info in infos)
        threads = sum(info.threads or 1 for info in infos)
        # It is only of use where it can explain something, and takes time with many ranks.
        wanted = not on_gpus or (cores is not None and len(own) > cores)
        busy = _busy_cores(timeline, own, columns) if wanted else np.nan
        numbers = tuple(info.rank for info in infos)
        yield Host(name, numbers, cores, threads, busy if np.isfinite(busy) else None)


@functools.lru_cache(maxsize=16)
def _count_cores(cpu_sets: frozenset[str]) -> int | None:
    """Return how many cores these sets hold between them, or None if one is not known."""
    cores = {core for text in cpu_sets for core in decode_members(text)}
    return len(cores) if all(cpu_sets) else None


def _busy_cores(timeline: Timeline, indices: list[int], columns: slice) -> float:
    """Return the CPU seconds per second that ranks used in these columns, or NaN if unknown."""
    processes = [(index, timeline.ranks[index].tables["cpu_times"]) for index in indices]
    return sum(
        float(counted.rate_of_counter(counted.samples("cpu_ns") / 1e9)[0].sum())
        for counted in counted_times(timeline, processes, [columns])
    )
