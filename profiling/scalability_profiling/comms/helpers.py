"""The functions that DeepSpeed offers beside its logger."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from scalability_profiling.launcher import rank_and_size
from scalability_profiling.shared.bandwidth import bus_factor, operation_of

#: The operations whose size is given as one rank's shard.
SHARDED = frozenset({"all_gather", "reduce_scatter", "gather", "scatter"})

_TENSOR_NAMES = ("tensor", "tensors", "input_list", "input_tensor_list")
_UNITS = ("B", "KB", "MB", "GB", "TB", "PB", "EB", "ZB", "YB")


def calc_bw_log(
    comm_op: str, size: float, duration: float, world_size: int | None = None
) -> tuple[float, float]:
    """Return the algorithm and bus bandwidth in Gbit/s, from bytes and milliseconds.

    For all-gather and reduce-scatter, `size` is one rank's shard. `world_size` is the size of the
    operation's group, by default the job's. An unknown operation counts as size over time, and
    without a size or a duration both figures are 0.
    """
    if not (size > 0 and duration > 0):
        return 0.0, 0.0
    ranks, operation = world_size or rank_and_size()[1], operation_of(comm_op) or "unknown"
    rate = size * 8 / duration / 1e6
    if operation in ("gather", "scatter"):
        return rate, rate
    rate *= ranks if operation in SHARDED else 1
    return rate * (2 if operation == "all_reduce" else 1), rate * bus_factor(operation, ranks)


def convert_size(size_bytes: float) -> str:
    """Return a size as text in powers of 1024: 1536 is `1.5 KB`."""
    if size_bytes == 0:
        return "0B"
    power = min(max(int(abs(size_bytes)).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size_bytes / 1024**power, 2)} {_UNITS[power]}"


def get_caller_func(frame: int = 3) -> str:
    """Return the name of the function `frame` frames up, or of the outermost. 1 is the caller."""
    found = sys._getframe()
    for _ in range(frame):
        found = found.f_back or found
    return found.f_code.co_name


def print_rank_0(message: object) -> None:
    if rank_and_size()[0] == 0:
        print(message, flush=True)


def get_default_args(func: Callable[..., Any]) -> dict[str, Any]:
    """Return the defaults of the function's parameters, by name."""
    parameters = inspect.signature(func).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def get_tensor_position(func: Callable[..., Any]) -> int:
    """Return the index of the function's tensor argument, or -1."""
    names = list(inspect.signature(func).parameters)
    return next((names.index(name) for name in _TENSOR_NAMES if name in names), -1)


def get_tensor_kwarg(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the function's tensor argument from among keywords and defaults, or None."""
    given = {**get_default_args(func), **kwargs}
    return next((given[name] for name in _TENSOR_NAMES if given.get(name) is not None), None)


def get_msg_size_from_args(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """Return the bytes of a call's tensor argument, summed over a list, or 0 without one."""
    position = get_tensor_position(func)
    value = args[position] if 0 <= position < len(args) else get_tensor_kwarg(func, kwargs)
    tensors = value if isinstance(value, list | tuple) else [value]
    return sum(one.element_size() * one.nelement() for one in tensors if one is not None)


def get_debug_log_name(func_args: Mapping[str, Any], debug: bool) -> str:
    """Return the `log_name` argument and, with `debug`, the name of the calling function."""
    name = str(func_args["log_name"])
    return with_caller(name, get_caller_func()) if debug else name


def with_caller(name: str, caller: str) -> str:
    return f"{name} | [Caller Func: {caller}]"
