"""What each communication kernel did, from its own arguments or those of its host call."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from scalability_profiling.shared.bandwidth import operation_of
from scalability_profiling.shared.trace.decoding import TraceEvent, arguments_of

# By what a type's name contains. The first that matches decides.
_ELEMENT_BYTES = (
    (r"complex.*double", 16),
    (r"complex.*half", 4),
    (r"complex|double|long|64", 8),
    (r"half|16|short", 2),
    (r"8|char|byte|bool", 1),
    (r"float|int|32", 4),
)


@dataclass(frozen=True)
class TracedCall:
    """What one event says of a collective. None means that it does not say."""

    operation: str | None = None
    bytes_in: int | None = None
    bytes_out: int | None = None
    group_size: int | None = None
    #: The group's name with its members, as the trace spells them.
    group: str | None = None


@dataclass(frozen=True)
class Collective:
    operation: str
    #: Of the full buffer, as in nccl-tests.
    size_bytes: int | None
    group_size: int | None
    group: str | None
    start_ns: int
    end_ns: int
    launched_ns: int


def describe_call(event: TraceEvent) -> TracedCall:
    arguments = arguments_of(event)
    operation = operation_of(event.name)
    if arguments is None:
        return _named(operation)
    if isinstance(arguments.collective, str):
        each = _element_bytes(arguments.dtype)
        counts = (_whole(arguments.elements_in), _whole(arguments.elements_out))
        size_in, size_out = (None if n is None or not each else n * each for n in counts)
        named = arguments.group_name is not None or arguments.group_ranks is not None
        return TracedCall(
            operation_of(arguments.collective),
            size_in,
            size_out,
            _whole(arguments.group_size) or None,
            f"{arguments.group_name} {arguments.group_ranks}" if named else None,
        )
    if len(arguments.shapes) > 2 and operation:
        try:
            shapes, types = (
                msgspec.json.decode(arguments.shapes),
                msgspec.json.decode(arguments.types),
            )
            # A backend's own event lists just its tensors. An operator's first is the payload.
            tensors = list(zip(shapes, types, strict=True))[: 1 if "::" in event.name else None]
            sizes = [math.prod(map(int, shape)) * _element_bytes(kind) for shape, kind in tensors]
            return TracedCall(operation, sum(sizes) if all(sizes) else None)
        except (TypeError, ValueError):
            pass
    return _named(operation)


@functools.cache
def _named(operation: str | None) -> TracedCall:
    return TracedCall(operation)


def combine(
    calls: Sequence[TracedCall], sole_group_size: int | None, times_ns: tuple[int, int, int]
) -> Collective:
    """`calls` describe one collective, the most trusted first."""
    operation, size_bytes, bytes_out, group_size, group = (
        "unknown",
        None,
        None,
        sole_group_size,
        None,
    )
    for call in reversed(calls):
        operation, size_bytes = call.operation or operation, call.bytes_in or size_bytes
        bytes_out, group_size = call.bytes_out or bytes_out, call.group_size or group_size
        group = call.group or group
    if operation in ("all_gather", "gather"):
        size_bytes = size_bytes * group_size if size_bytes and group_size else None
    elif operation == "recv":
        size_bytes = bytes_out or size_bytes
    return Collective(operation, size_bytes or None, group_size, group, *times_ns)


def extended(collective: Collective, start_ns: int, end_ns: int) -> Collective:
    """One call can launch several kernels."""
    start_ns, end_ns = min(collective.start_ns, start_ns), max(collective.end_ns, end_ns)
    return replace(collective, start_ns=start_ns, end_ns=end_ns)


def _element_bytes(name: object) -> int:
    text = name.lower().removeprefix("c10::") if isinstance(name, str) else ""
    return next((size for pattern, size in _ELEMENT_BYTES if re.search(pattern, text)), 0)


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**56 else None
