"""Share CUPTI, the library through which torch's profiler sees a GPU.

Left attached, CUPTI can slow training by 10 to 20 %, so it is torn down after a profile. Kineto
does that in a thread of its own, some time after the profiler has stopped.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from scalability_profiling.device import cuda

TEARDOWN = "TEARDOWN_CUPTI"
#: A teardown ends within the next CUDA call after its flush. A profile that starts before then
#: loses its GPU events, so none starts for this long.
TEARDOWN_NS = 5 * 10**9
#: From this release on, tearing down is safe in a process that uses CUDA graphs.
SAFE_WITH_GRAPHS = (12, 6)

_TOOL_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")

_torn_down_ns: int | None = None


def why_unavailable() -> str | None:
    """Return the reason why no profile of a GPU may be taken from now on, if there is one."""
    for variable in _TOOL_VARIABLES:
        if os.environ.get(variable):
            return (
                f"the job ran under Nsight or a tool like it ({variable} is set), and only one "
                "tool can trace a GPU"
            )
    if _torn_down_ns is not None and _uses_graphs():
        return "a process with CUDA graphs can crash when its GPU is profiled a second time"
    return None


def is_tearing_down() -> bool:
    """Return whether a teardown may still be under way, so that no profile should start."""
    return _torn_down_ns is not None and time.perf_counter_ns() - _torn_down_ns < TEARDOWN_NS


def ran_out_of_buffers() -> bool:
    """Return whether Kineto says that it stopped recording the GPU. Older releases cannot say."""
    stopped = getattr(sys.modules["torch"].autograd, "_is_kineto_stopped", None)
    return bool(stopped and stopped())


@contextlib.contextmanager
def stopping(*, tear_down: bool) -> Iterator[None]:
    """Stop a profiler within this block. A user's own TEARDOWN_CUPTI=0 is respected.

    After a teardown the variable stays set. Kineto's thread reads it when it has finished, and
    without it would attach CUPTI again at once.
    """
    global _torn_down_ns
    setting = os.environ.get(TEARDOWN)
    asked_by_user = setting == "1" and _torn_down_ns is None
    if tear_down and (asked_by_user or (setting in (None, "1") and _teardown_is_safe())):
        os.environ[TEARDOWN] = "1"
        yield
        _torn_down_ns = time.perf_counter_ns()
    else:
        with variable_set(TEARDOWN, "0"):
            yield


@contextlib.contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Set a variable for a moment, so that it does not reach the user's own profiler."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous


def instances(kind: type) -> list[Any]:
    """Return the live objects of a class. torch keeps no list of its graphs or profilers."""
    # Not isinstance, which would run the `__class__` property of lazy proxies.
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


def _uses_graphs() -> bool:
    return bool(instances(cuda.graph_class()))


def _teardown_is_safe() -> bool:
    version = sys.modules["torch"].version.cuda
    if not version:
        return False  # ROCm has no CUPTI.
    release = tuple(int(part) for part in version.split(".")[:2])
    return release >= SAFE_WITH_GRAPHS or not _uses_graphs()
