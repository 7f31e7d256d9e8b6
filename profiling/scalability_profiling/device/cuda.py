"""Single calls into `torch.cuda`. Each that takes a device needs one that is already in use."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, TypeAlias

#: A `torch.cuda.Event`. This package never imports torch itself.
Event: TypeAlias = Any
#: The module and the name of the class of CUDA graphs.
GRAPH_CLASS = ("torch.cuda.graphs", "CUDAGraph")


def _cuda() -> Any:
    return sys.modules["torch"].cuda


def is_initialised() -> bool:
    """Return whether the script has imported torch and used CUDA."""
    return "torch" in sys.modules and bool(_cuda().is_initialized())


def is_capturing() -> bool:
    """Return whether this thread is capturing a CUDA graph, which touching an event would break."""
    return bool(_cuda().is_current_stream_capturing())


def reserved_bytes() -> dict[int, int]:
    """Return the memory that torch holds on each device where it holds any."""
    if not is_initialised():
        return {}
    held = {device: _cuda().memory_reserved(device) for device in range(_cuda().device_count())}
    return {device: size for device, size in held.items() if size}


def allocations(device: int) -> int:
    """Return how many tensors were ever allocated there, or 0 if the allocator does not count."""
    return int(_cuda().memory_stats(device).get("allocation.all.allocated", 0))


def identify(device: int) -> tuple[str, str]:
    """Return the device's UUID, as torch spells it, and its model."""
    properties = _cuda().get_device_properties(device)
    return str(properties.uuid), str(properties.name)


def current_stream(device: int) -> Any:
    """Return the stream on which this thread's next kernel for the device would run."""
    return _cuda().current_stream(device)


def is_default_stream(stream: Any, device: int) -> bool:
    return bool(stream == _cuda().default_stream(device))


def record_event(stream: Any, reuse: Event | None = None) -> Event:
    """Put an event behind the work queued on the stream. `reuse` must be of the same device."""
    event = _cuda().Event(enable_timing=True) if reuse is None else reuse
    event.record(stream)
    return event


def elapsed_ns(first: Event, second: Event) -> int:
    """Return the time between two events that the device has passed."""
    return round(float(first.elapsed_time(second)) * 1e6)


def synchronize(device: int) -> None:
    _cuda().synchronize(device)


def made_current(device: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the device is the current one.

    It is for calls into torch that would otherwise use, and so open, another device.
    """
    guard: contextlib.AbstractContextManager[Any] = _cuda().device(device)
    return guard


def graph_class() -> type:
    graph: type = _cuda().CUDAGraph
    return graph


def nccl_version() -> str:
    return ".".join(map(str, _cuda().nccl.version()))


def allows_tf32(*, convolution: bool) -> bool:
    """Return whether FP32 convolutions, or else FP32 matrix products, may run in TF32."""
    backends = sys.modules["torch"].backends
    flags = backends.cudnn if convolution else backends.cuda.matmul
    # Reading the old flag raises once a script has set the new one.
    stated = getattr(getattr(flags, "conv", None) if convolution else flags, "fp32_precision", None)
    return bool(flags.allow_tf32 if stated is None else stated == "tf32")
