"""How much memory a job needed, whether that grew, and whether it ran out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.job.data import Job, Rank

#: This share of the steps is warm-up. The rest is cut into so many parts, which must all grow.
_WARM_UP_SHARE, _PARTS = 0.25, 4
#: Each part needs a lowest and a highest reading.
_LEAST_READINGS = 2
#: Less growth than this, or than this share of the level, is not reported. The recorder's own
#: buffers were seen to move a rank's memory by up to 13 MiB over a million empty steps.
_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE = 16 * 2**20, 0.01
#: Growth is steady if no part's rate is under the first share of the mean, and the last part keeps
#: the second share of the first one's. A cache that fills as the logarithm of the steps keeps 0.4.
_LEAST_OF_MEAN, _LEAST_OF_FIRST = 0.4, 0.6
#: Reserved memory that grows is only a cache, unless tensors account for this share of the growth.
_LEAST_IN_TENSORS = 0.5


@dataclass(frozen=True)
class Growth:
    """The steady growth of one rank's memory, on its GPU or on its host."""

    rank: int
    host: str | None
    on_gpu: bool
    bytes_per_step: float
    bytes_per_s: float
    #: The steps over which it was seen.
    first_step: int
    last_step: int
    #: The steps after the last until the rank's peak would fill the GPU. None on a host.
    steps_until_full: float | None = None


@dataclass(frozen=True)
class Memory:
    """The memory of a run's fullest GPU or, on CPUs, of its largest rank. None means not known."""

    #: On a GPU, what torch's allocator reserved. On CPUs, resident memory.
    peak_bytes: float | None = None
    #: What that GPU holds. Always None on CPUs.
    capacity_bytes: float | None = None
    on_gpu: bool = True
    #: Whether the job failed for lack of memory.
    ran_out: bool = False
    #: The most that NVML or amdsmi showed in use on that GPU. It includes the CUDA context, NCCL's
    #: buffers and other processes, and misses what came and went between two samples.
    device_peak_bytes: float | None = None
    #: The ranks whose memory grew steadily: GPUs before hosts, and then the fastest first.
    growth: tuple[Growth, ...] = ()


def gather_memory(job: Job) -> Memory:
    """Work out a job's memory from its ranks' readings."""
    seen = [(rank, rank.info.memory) for rank in job.ranks.values() if rank.info.memory]
    if not seen:
        return Memory()
    ran_out = any(memory.ran_out for _, memory in seen)
    found = (growth for rank, _ in seen for growth in _find_growth(rank))
    growth = tuple(sorted(found, key=lambda one: (not one.on_gpu, -one.bytes_per_step)))
    peaks: Counter[tuple[str | None, str, int]] = Counter()
    for rank, memory in seen:  # Ranks that share a GPU add up.
        for gpu in memory.gpus:
            peaks[rank.info.host, gpu.uuid, gpu.capacity_bytes] += gpu.peak_bytes
    if peaks:
        fullest = max(peaks, key=lambda gpu: peaks[gpu] / gpu[2])
        host, uuid, capacity = fullest
        shown = _shown_by_meter([rank for rank, _ in seen if rank.info.host == host], uuid)
        return Memory(min(peaks[fullest], capacity), capacity, True, ran_out, shown, growth)
    if any(memory.used_cuda for _, memory in seen):
        return Memory(ran_out=ran_out, growth=growth)
    resident = max(memory.resident_peak_bytes or 0 for _, memory in seen)
    return Memory(resident or None, on_gpu=False, ran_out=ran_out, growth=growth)


def _shown_by_meter(ranks: list[Rank], uuid: str) -> float | None:
    tables = (rank.tables["gpu_samples"] for rank in ranks)
    used = np.concatenate([table["memory_bytes"][table["uuid"] == uuid] for table in tables])
    return float(np.nanmax(used)) if np.isfinite(used).any() else None


def _find_growth(rank: Rank) -> Iterator[Growth]:
    """Yield the steady growth of the rank's GPU memory and of its host memory, if any."""
    table = rank.tables["memory_samples"]
    if len(table["step"]) < _PARTS * _LEAST_READINGS:
        return
    late = table["step"] >= _WARM_UP_SHARE * table["step"][-1]
    steps, times_ns = table["step"][late], table["time_ns"][late]
    first, last = int(steps[0]), int(steps[-1])

    def growth(rate: float, *, on_gpu: bool, left: float | None = None) -> Growth:
        per_s = rate * (last - first) / max(int(times_ns[-1] - times_ns[0]), 1) * 1e9
        return Growth(rank.number, rank.info.host, on_gpu, rate, per_s, first, last, left)

    if rank.info.memory and rank.info.memory.gpus:
        gpu, allocated = rank.info.memory.gpus[0], table["allocated_bytes"][late]
        rate = steady_rate(steps, allocated)
        if rate is None and (rate := steady_rate(steps, table["reserved_bytes"][late])):
            in_tensors = allocated[-1] - allocated[0] >= _LEAST_IN_TENSORS * rate * (last - first)
            rate = rate if in_tensors else None
        if rate:
            yield growth(rate, on_gpu=True, left=max(gpu.capacity_bytes - gpu.peak_bytes, 0) / rate)
    if rate := steady_rate(steps, table["host_bytes"][late]):
        yield growth(rate, on_gpu=False)


def steady_rate(steps: NDArray[np.int64], levels: NDArray[np.float64]) -> float | None:
    """Return the bytes a step by which the levels grow, or None unless they do so to the end."""
    least = max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * levels[0])
    if not np.isfinite(levels).all() or np.ptp(levels) < least:
        return None
    cuts = np.searchsorted(steps, np.linspace(steps[0], steps[-1], _PARTS + 1)[1:-1])
    parts = np.split(np.arange(len(steps)), cuts)
    if min(map(len, parts)) < _LEAST_READINGS:
        return None
    # A sawtooth comes back down, so its last part overlaps its first.
    if levels[parts[-1]].min() <= levels[parts[0]].max():
        return None
    # Each part's last low and first high are the corners of a staircase, and lie on its slope.
    lows = [part[::-1][levels[part][::-1].argmin()] for part in parts]
    highs = [part[levels[part].argmax()] for part in parts]
    rate = float(levels[lows[-1]] - levels[lows[0]]) / float(steps[lows[-1]] - steps[lows[0]])
    # The last high counts at the last step, so that growth which has stopped shows.
    rates = np.concatenate(
        [
            np.diff(levels[lows]) / np.diff(steps[lows]),
            np.diff(levels[highs]) / np.diff([*steps[highs[:-1]], steps[-1]]),
        ]
    )
    is_steady = rates.min() >= _LEAST_OF_MEAN * rate and rates[-1] >= _LEAST_OF_FIRST * rates[0]
    return rate if is_steady and rate * (steps[-1] - steps[0]) >= least else None
