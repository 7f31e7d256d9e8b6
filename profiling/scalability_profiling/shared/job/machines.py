"""What the ranks ran on: their hosts' cores, and their GPUs' clocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.job.readings import THROTTLE_BITS, CountedTime, gpu_samples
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
    throttles, free_mhz = [], []
    for index, samples in gpu_samples(timeline.ranks):
        known = np.isfinite(samples["throttle_reasons"])
        reasons = np.fmax(samples["throttle_reasons"], 0).astype(np.uint64) & np.uint64(
            THROTTLE_BITS
        )
        faulty = (reasons & ~np.uint64(_POWER_CAP)) != 0
        free_running = known & (reasons == 0) & ~(samples["utilization_pct"] < _IDLE_BELOW_PCT)
        clocks = samples["clock_mhz"][free_running]
        if len(clocks := np.sort(clocks[np.isfinite(clocks)])):
            free_mhz.append(float(clocks[len(clocks) // 2] + clocks[(len(clocks) - 1) // 2]) / 2)
        if not reasons.any():
            continue
        counted, times = CountedTime(timeline, index, [columns]), samples["time_ns"].astype(float)
        flagged = (np.where(known, flag, np.nan) for flag in (faulty, reasons != 0))
        means, _ = counted.means_of_samples(times, [*flagged, samples["clock_mhz"]])
        faulty_share, any_share, clock_mhz = means[:, 0].tolist()
        capped = not faulty_share > _LEAST_FAULTY_SHARE * any_share
        seen = int(np.bitwise_or.reduce(reasons))
        names = (name for bits, name in _REASONS.items() if seen & bits and not capped)
        if any_share > 0:
            throttles.append(
                Throttle(
                    timeline.ranks[index].number,
                    any_share if capped else faulty_share,
                    next(names, "its power limit"),
                    capped,
                    clock_mhz if clock_mhz > 0 else None,
                )
            )
    free = float(np.median(free_mhz)) if free_mhz else None
    return Machines(tuple(_hosts(timeline, columns)), tuple(throttles), free or None)


def _hosts(timeline: Timeline, columns: slice) -> Iterator[Host]:
    indices: dict[str, list[int]] = defaultdict(list)
    for index, rank in enumerate(timeline.ranks):
        if rank.info.host:
            indices[rank.info.host].append(index)
    for name, own in indices.items():
        infos = [timeline.ranks[index].info for index in own]
        sets = {info.cpu_set or "" for info in infos}
        cores = len({core for text in sets for core in decode_members(text)}) if all(sets) else None
        on_gpus = any(info.cuda_gpus for info in infos)
        threads = sum(info.threads or 1 for info in infos)
        # It is only of use where it can explain something, and takes time with many ranks.
        wanted = not on_gpus or (cores is not None and len(own) > cores)
        busy = sum(_busy_cores(timeline, index, columns) for index in own) if wanted else np.nan
        numbers = tuple(timeline.ranks[index].number for index in own)
        yield Host(name, numbers, cores, threads, busy if np.isfinite(busy) else None)


def _busy_cores(timeline: Timeline, index: int, columns: slice) -> float:
    """Return the CPU seconds per second that a rank used in these columns, or NaN if unknown."""
    table = timeline.ranks[index].tables["cpu_times"]
    if len(table["time_ns"]) < 2:
        return np.nan
    counted = CountedTime(timeline, index, [columns])
    return float(
        counted.rate_of_counter(table["time_ns"].astype(float), table["cpu_ns"] / 1e9)[0][0]
    )
