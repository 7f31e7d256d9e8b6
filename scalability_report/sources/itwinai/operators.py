"""Sort the rows of a profiler's averages into computation, communication and the rest.

The table lists a piece of device time under the operator that launched it and again under its
kernel, so the two views are compared and never added.
"""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# The first that matches decides.
_KINDS = {
    "marker": r"^(ProfilerStep|Optimizer\.|DistributedDataParallel|FullyShardedDataParallel|FSDP::"
    r"|enumerate\(DataLoader|Torch-Compiled Region|## )",
    "collective": r"^[nr]ccl:",
    "collective kernel": r"[nr]ccl\w*Kernel|multimem_all",
    "collective call": r"^(record_param_comms|_?c10d(_functional)?::)",
    "stream wait": r"^(cuda|hip)Stream(WaitEvent|Synchronize)",
    "copying operator": r"^aten::(copy_|_local_scalar_dense)$",
    "operator": r"^(torch::)?(aten|autograd|c10)::",
    "copy": r"^Mem(cpy|set)",
    "runtime call": r"^(cuda|cu|hip)[A-Z]",
    "aten kernel": r"\bat::",
    "kernel": r"^void |[<(].*[>)]$|gemm|[kK]ernel|cudnn|cutlass|^(triton_|sm\d+_|nvjet|Cijk"
    r"|ampere_|volta_|turing_|hopper_)",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}
#: Kernels whose time is at least this share of the operators' are taken to be the same work.
_MIN_MIRRORED_SHARE = 0.8


@dataclass(frozen=True)
class DeviceTime:
    """Time on the device, split into computation, communication and the rest."""

    compute_s: float = 0.0
    communication_s: float = 0.0
    other_s: float = 0.0

    def __add__(self, other: DeviceTime) -> DeviceTime:
        return DeviceTime(
            self.compute_s + other.compute_s,
            self.communication_s + other.communication_s,
            self.other_s + other.other_s,
        )

    @property
    def computation_fraction(self) -> float | None:
        both_s = self.compute_s + self.communication_s
        return self.compute_s / both_s if both_s > 0 else None

    @property
    def computation_vs_other(self) -> float | None:
        all_s = self.compute_s + self.communication_s + self.other_s
        return self.compute_s / all_s if all_s > 0 else None


def device_time(rows: Iterable[tuple[str, float]]) -> DeviceTime:
    """Add up one rank's profile by category. Each row is a name and its own device time in µs."""
    sums: defaultdict[str, float] = defaultdict(float)
    compiled: set[tuple[str, float]] = set()
    for name, time_us in rows:
        if not (math.isfinite(time_us) and time_us > 0):
            continue
        if name.startswith("triton_"):  # Its operator and its kernel also share their name.
            compiled ^= {(name, time_us)}
            if (name, time_us) not in compiled:
                continue
        sums[_kind(name)] += time_us / 1e6
    compute_s = max(sums["operator"] + sums["copying operator"], sums["aten kernel"])
    listed_copies_s = min(sums["copy"], sums["copying operator"])
    launched_s = compute_s - listed_copies_s
    kernels_s, unknown_s = sums["aten kernel"] + sums["kernel"], sums["unknown"]
    rest_s = sums["kernel"] + unknown_s
    if kernels_s and kernels_s + unknown_s >= _MIN_MIRRORED_SHARE * launched_s:
        # What one view lacks is in rows that we could not place, such as custom operators.
        rest_s = max(kernels_s - launched_s, 0) + max(unknown_s - abs(launched_s - kernels_s), 0)
    transfer_s = max(sums["collective"], sums["collective kernel"], sums["collective call"])
    return DeviceTime(
        compute_s=compute_s,
        communication_s=transfer_s + sums["stream wait"],
        other_s=rest_s + sums["runtime call"] + sums["copy"] - listed_copies_s,
    )


@functools.lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(name)), "unknown")
