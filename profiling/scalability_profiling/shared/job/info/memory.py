"""What a rank saw of its memory."""

from __future__ import annotations

import msgspec


class GpuMemory(msgspec.Struct, frozen=True):
    """One rank's memory on one GPU."""

    uuid: str
    #: The most that torch's allocator had reserved there.
    peak_bytes: int
    capacity_bytes: int


class SeenMemory(msgspec.Struct, frozen=True):
    """The rank's use of memory."""

    #: The most resident memory of its process, without what the profiler took.
    resident_peak_bytes: int | None = None
    #: The GPUs on which it held memory. The table `memory_samples` follows the first.
    gpus: list[GpuMemory] = []
    #: Whether it used CUDA. It then has no `gpus` if its allocator keeps no statistics.
    used_cuda: bool = False
    #: Whether it failed for lack of memory.
    ran_out: bool = False
