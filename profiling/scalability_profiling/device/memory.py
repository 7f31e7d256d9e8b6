"""Read torch's CUDA allocator. Its statistics are on the host, so no read touches a device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

#: The functions of `torch._C` in which every public way to reset the peak statistics ends.
_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")

#: Each is called just before the script resets the peak statistics, and must not raise.
before_reset: list[Callable[[], object]] = []


class Usage(NamedTuple):
    """The allocator's memory on one device."""

    allocated_bytes: int
    reserved_bytes: int
    #: The most that was reserved since the script last reset the statistics.
    peak_bytes: int


def usage(device: int) -> Usage:
    stats = sys.modules["torch"].cuda.memory_stats(device)
    keys = ("allocated_bytes.all.current", "reserved_bytes.all.current", "reserved_bytes.all.peak")
    return Usage(*(int(stats.get(key, 0)) for key in keys))


def capacity_bytes(device: int) -> int:
    """Return the device's memory. Unlike `mem_get_info`, this opens no context on it."""
    return int(sys.modules["torch"].cuda.get_device_properties(device).total_memory)


def watch_resets() -> None:
    """Patch torch to call `before_reset`, unless it is patched already."""
    core = sys.modules["torch"]._C
    for name in _RESETS:
        reset = getattr(core, name, None)
        if reset is not None and not hasattr(reset, "_scalability"):
            setattr(core, name, _announced(reset))


def _announced(reset: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reset)
    def announced(*arguments: Any, **keywords: Any) -> Any:
        for listener in list(before_reset):
            listener()
        return reset(*arguments, **keywords)

    announced._scalability = True  # type: ignore[attr-defined]
    return announced
