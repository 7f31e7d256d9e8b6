"""Names of collective operations, and their bandwidth as nccl-tests defines it."""

from __future__ import annotations

import functools
import re

#: Every rank needs every other's data, so none can finish before the last has arrived.
SYMMETRIC = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})

#: Operations by the letters that a name contains. The first that is contained decides.
_SPELLINGS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "crossdevicereduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "sendrecv": "send_recv",
    "send": "send",
    "recv": "recv",
    "gather": "gather",
    "scatter": "scatter",
    "reduce": "reduce",
}


@functools.lru_cache(maxsize=1024)
def operation_of(name: str) -> str | None:
    """Return the operation that a kernel's or call's name stands for, or None.

    `nccl:_all_gather_base` and `ncclDevKernel_AllGather_RING` are both `all_gather`.
    """
    letters = re.sub("[^a-z]", "", name.lower())
    return next((operation for part, operation in _SPELLINGS.items() if part in letters), None)


def bus_factor(operation: str, group_size: int) -> float:
    """Return the ratio of an operation's bus bandwidth to its algorithm bandwidth."""
    others = (group_size - 1) / group_size
    if operation == "all_reduce":
        return 2 * others
    spread = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
    return others if operation in spread else 1.0


def bandwidths_gb_s(
    operation: str, size_bytes: float | None, time_s: float, group_size: int | None
) -> tuple[float | None, float | None]:
    """Return the algorithm and bus bandwidth in GB/s. The size is that of the full buffer."""
    if not size_bytes or time_s <= 0:
        return None, None
    algorithm = size_bytes / time_s / 1e9
    return algorithm, algorithm * bus_factor(operation, group_size) if group_size else None
