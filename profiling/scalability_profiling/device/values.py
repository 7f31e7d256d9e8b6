"""Bring a tensor's value to the host without waiting for its device."""

from __future__ import annotations

from typing import Any

from scalability_profiling.device import cuda


def is_on_host(value: Any) -> bool:
    """Return whether the value can be read without waiting for a device."""
    return getattr(getattr(value, "device", None), "type", "cpu") == "cpu"


def is_unreadable(value: Any) -> bool:
    """Return whether the value belongs to a CUDA graph that is being captured."""
    return getattr(value, "is_cuda", False) and cuda.is_capturing()


def start_copy(tensor: Any, device: int) -> Any:
    """Queue a copy to the host, and return it. Returns None for a tensor on another device.

    The copy holds the value once the device has passed an event that is recorded after this call.
    """
    if tensor.device.type != "cuda" or tensor.device.index != device:
        return None
    return tensor.detach().to("cpu", non_blocking=True)
