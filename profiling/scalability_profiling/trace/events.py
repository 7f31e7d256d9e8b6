"""Read a Chrome-format profiler trace into classified intervals."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import msgspec
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from scalability_profiling.trace.intervals import Intervals

COMPUTE, COMMUNICATION, MEMORY = 0, 1, 2
KIND_NAMES = ("compute", "communication", "memory")

_KERNELS = frozenset({"kernel", "Kernel"})
_COPIES = frozenset({"gpu_memcpy", "gpu_memset", "Memcpy", "Memset"})
_OPERATORS = frozenset({"cpu_op", "Operator"})
_LAUNCHES = frozenset({"cuda_runtime", "cuda_driver", "Runtime"})
# Not "gather" or "scatter" alone: ATen's indexing kernels carry those words.
_COMMUNICATION_KERNEL = re.compile(
    r"nccl|rccl|nvshmem|multimem|cross_device_reduce|deep_ep::"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all",
    re.IGNORECASE,
)
# Host operators that enqueue a collective or wait for one.
_COMMUNICATION_CALLS = ("c10d::", "_c10d_functional", "c10d_functional::", "record_param_comms")
_HOST_COLLECTIVES = ("gloo:", "mpi:", "ucc:")


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | str | None = None


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    # Raw, because microseconds since 1970 with three decimals do not fit a double.
    ts: msgspec.Raw = msgspec.Raw(b"0")
    dur: float = 0.0
    args: _Arguments | None = None


class _File(msgspec.Struct):
    traceEvents: list[_Event]


@dataclass(frozen=True)
class Trace:
    """The work in one rank's trace. The arrays have one entry for each piece of work."""

    on_device: bool
    names: list[str]
    spans: Intervals
    kinds: NDArray[np.int64]
    #: When the host asked for it; its own start where the trace does not say.
    launched_ns: NDArray[np.int64]
    #: Host operators with a communication call inside, which may be waiting and not computing.
    encloses_communication: NDArray[np.bool_]
    #: Its time less that of the operators nested in it.
    self_ns: NDArray[np.int64]
    #: Named host ranges, such as profiler steps: (name, start_ns, end_ns), by start.
    annotations: list[tuple[str, int, int]]


def read_trace(path: Path) -> Trace:
    data = path.read_bytes()
    if data[:2] == b"\x1f\x8b":
        data = igzip.decompress(data)
    events = [e for e in msgspec.json.decode(data, type=_File).traceEvents if e.ph == "X"]
    marks = [e for e in events if e.cat == "user_annotation" or e.name.startswith("ProfilerStep#")]
    marks = [e for e in marks if e.cat != "gpu_user_annotation"]
    annotations = sorted(
        (
            (e.name, start, end)
            for e, (start, end) in zip(marks, _spans(marks).tolist(), strict=True)
        ),
        key=lambda mark: mark[1],
    )
    device = [e for e in events if e.cat in _KERNELS or e.cat in _COPIES]
    if device:
        return _device_trace(device, events, annotations)
    return _host_trace(events, annotations)


def _device_trace(
    work: list[_Event], events: list[_Event], annotations: list[tuple[str, int, int]]
) -> Trace:
    names = [e.name for e in work]
    talks = {name: bool(_COMMUNICATION_KERNEL.search(name)) for name in set(names)}
    kinds = [
        MEMORY if e.cat in _COPIES else COMMUNICATION if talks[e.name] else COMPUTE for e in work
    ]
    launches = {e.args.correlation: e for e in events if e.cat in _LAUNCHES and e.args}
    launches.pop(None, None)
    spans = _spans(work)
    launched = _spans([launches.get(e.args.correlation, e) if e.args else e for e in work])
    return Trace(
        on_device=True,
        names=names,
        spans=spans,
        kinds=np.array(kinds, dtype=np.int64),
        launched_ns=launched[:, 0],
        encloses_communication=np.zeros(len(work), dtype=bool),
        self_ns=spans[:, 1] - spans[:, 0],
        annotations=annotations,
    )


def _host_trace(events: list[_Event], annotations: list[tuple[str, int, int]]) -> Trace:
    operators = [
        e
        for e in events
        if e.cat in _OPERATORS and not e.name.startswith((*_HOST_COLLECTIVES, "ProfilerStep#"))
    ]
    is_call = np.array([e.name.startswith(_COMMUNICATION_CALLS) for e in operators], dtype=bool)
    spans = _spans(operators)
    self_ns, encloses = _nest(operators, spans, is_call)
    collectives = [e for e in events if e.name.startswith(_HOST_COLLECTIVES)]
    transfers = _spans(collectives)
    keep = ~is_call
    spans = np.concatenate([spans[keep], transfers])
    return Trace(
        on_device=False,
        names=[e.name for e, kept in zip(operators, keep, strict=True) if kept]
        + [e.name for e in collectives],
        spans=spans,
        kinds=np.repeat([COMPUTE, COMMUNICATION], [int(keep.sum()), len(collectives)]),
        launched_ns=spans[:, 0],
        encloses_communication=np.append(encloses[keep], np.zeros(len(collectives), dtype=bool)),
        self_ns=np.append(self_ns[keep], transfers[:, 1] - transfers[:, 0]),
        annotations=annotations,
    )


def _nest(
    operators: list[_Event], spans: Intervals, is_call: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each operator's own time, and whether a communication call lies somewhere inside it."""
    self_ns = spans[:, 1] - spans[:, 0]
    encloses = np.zeros(len(operators), dtype=bool)
    starts, ends = spans[:, 0].tolist(), spans[:, 1].tolist()
    stacks: dict[int | str, list[int]] = {}
    for index in np.lexsort((-spans[:, 1], spans[:, 0])).tolist():
        stack = stacks.setdefault(operators[index].tid, [])
        while stack and ends[stack[-1]] <= starts[index]:
            stack.pop()
        if stack:
            self_ns[stack[-1]] -= min(ends[index], ends[stack[-1]]) - starts[index]
        if is_call[index]:
            encloses[stack] = True
        stack.append(index)
    return self_ns, encloses


def _spans(events: Sequence[_Event]) -> Intervals:
    starts = np.array(
        [round(Decimal(bytes(e.ts).decode().strip('"')) * 1000) for e in events], dtype=np.int64
    )
    durations = np.rint(np.array([e.dur for e in events]) * 1000).astype(np.int64)
    return np.column_stack([starts, starts + np.maximum(durations, 0)])
