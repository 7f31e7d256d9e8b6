"""What each communication kernel did, from its own arguments or those of its host call."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from scalability_profiling.shared.bandwidth import operation_of
from scalability_profiling.shared.trace.decoding import TraceEvent, arguments_of, whole_number

#: A count of elements or ranks from here on is taken as not stated.
_COUNT_LIMIT = 2**56
#: The bytes of an element, by what its type's name contains. The first that matches decides.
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
    """One collective in a rank's trace. A size or group is None if the trace does not give it."""

    operation: str
    #: Of the full buffer, as in nccl-tests.
    size_bytes: int | None
    group_size: int | None
    group: str | None
    start_ns: int
    end_ns: int
    launched_ns: int

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


def describe_call(event: TraceEvent) -> TracedCall:
    """Read a collective's operation, sizes and group from an event's name and arguments."""
    arguments = arguments_of(event)
    operation = operation_of(event.name)
    if arguments is None:
        return _named(operation)
    if isinstance(arguments.collective, str):
        each = _element_bytes(arguments.dtype)
        counts = (
            whole_number(arguments.elements_in, _COUNT_LIMIT),
            whole_number(arguments.elements_out, _COUNT_LIMIT),
        )
        size_in, size_out = (None if n is None or not each else n * each for n in counts)
        named = arguments.group_name is not None or arguments.group_ranks is not None
        return TracedCall(
            operation_of(arguments.collective),
            size_in,
            size_out,
            whole_number(arguments.group_size, _COUNT_LIMIT) or None,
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
    """Return a call of which only the operation is known. Equal ones are one object."""
    return TracedCall(operation)


def combine(
    calls: Sequence[TracedCall], sole_group_size: int | None, times_ns: tuple[int, int, int]
) -> Collective:
    """Merge several descriptions of one collective, of which the first is the most trusted.

    `times_ns` are its start, its end and its launch.
    """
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
    """Return the collective widened to cover another kernel, since one call can launch several."""
    start_ns, end_ns = min(collective.start_ns, start_ns), max(collective.end_ns, end_ns)
    return replace(collective, start_ns=start_ns, end_ns=end_ns)


def _element_bytes(name: object) -> int:
    """Return the size of one element of the type with this name, or 0 if it is unknown."""
    text = name.lower().removeprefix("c10::") if isinstance(name, str) else ""
    return next((size for pattern, size in _ELEMENT_BYTES if re.search(pattern, text)), 0)
