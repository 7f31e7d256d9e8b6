"""Read a PyTorch profiler trace into classified intervals."""

from __future__ import annotations

import bisect
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.trace.collectives import (
    Collective,
    TracedCall,
    combine,
    describe_call,
    extended,
)
from scalability_profiling.shared.trace.decoding import (
    TraceError,
    TraceEvent,
    correlations,
    decode_trace,
    integers,
    nanoseconds,
)
from scalability_profiling.shared.trace.intervals import Intervals
from scalability_profiling.shared.trace.origin import Origin, read_origin

Thread = int | str | None

MAX_EVENTS = 30_000_000

COMPUTE, COMMUNICATION, MEMORY = 0, 1, 2
KIND_NAMES = ("compute", "communication", "memory")

_KERNELS = ("kernel", "Kernel")
_COPIES = ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset")
_OPERATORS = ("cpu_op", "Operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "Runtime")
# Not "gather" or "scatter" alone: ATen's indexing kernels carry those words.
_COMMUNICATION_KERNEL = re.compile(
    r"nccl|rccl|nvshmem|multimem|cross_device_reduce|deep_ep::"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"
)
# Inductor names a kernel after all the operators that its inputs came from, so one that only copies
# or scales a collective's buffer carries the collective's name. The patterns follow the generators
# in torch/_inductor/codegen closely, since hand-written kernels say "triton" and "fused" too. They
# are not anchored: AOTInductor puts the model's name in front.
_INDUCTOR_KERNEL = re.compile(
    # Pointwise, reduction, persistent reduction, template, foreach, split scan, or unknown.
    r"triton_(poi|red|per|tem|for|spl|unk)_fused_"
    r"|(cutlass|cutedsl|nv_universal_gemm|pallas)_fused_\w+_[0-9a-f]{8}"
    r"|(rocm|cpp)_fused_\w+_\d+\b"
)
# Host operators that enqueue a collective or wait for one.
_COMMUNICATION_CALLS = ("c10d::", "_c10d_functional", "c10d_functional::", "record_param_comms")
_HOST_COLLECTIVES = ("gloo:", "mpi:", "ucc:")
_CALLS_OF_KERNELS = ("record_param_comms", "nccl:", "rccl:", "symm_mem::")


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
    collectives: list[Collective]
    origin: Origin


def read_trace(path: Path) -> Trace:
    """Read a trace's GPU work or, if it has none, its CPU operators. Raises TraceError."""
    device = _DeviceWork()
    header = decode_trace(path, device.take)
    annotations = sorted(device.annotations, key=lambda mark: mark[1])
    origin = read_origin(header, device.devices)
    if device.names:
        return device.to_trace(annotations, origin)
    # A second pass, so that a GPU's trace never pays for its many host operators.
    host = _HostWork()
    decode_trace(path, host.take)
    return host.to_trace(annotations, origin)


def _kind_of_kernel(name: str) -> int:
    """Tell from a GPU kernel's name whether it is COMMUNICATION or COMPUTE."""
    if _COMMUNICATION_KERNEL.search(name.lower()) and not _INDUCTOR_KERNEL.search(name):
        return COMMUNICATION
    return COMPUTE


class _DeviceWork:
    """Collects a trace's kernels and copies, their launches, and the host's annotations."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.annotations: list[tuple[str, int, int]] = []
        self.devices: set[Thread] = set()
        self._spans: list[Intervals] = []
        self._kinds: list[int] = []
        self._correlations: list[int | str | None] = []
        #: By correlation, a launch's index into the two lists that follow.
        self._launches: dict[int | str | None, int] = {}
        self._launch_times: list[NDArray[np.int64]] = []
        self._threads: list[Thread] = []
        self._kernel_kinds: dict[str, int] = {}
        #: What each communication kernel says of itself, by its index.
        self._own_calls: dict[int, TracedCall] = {}
        self._host_calls: dict[tuple[str, Thread], list[tuple[int, int, TracedCall]]] = {}

    def take(self, events: list[TraceEvent]) -> None:
        by_category: defaultdict[str, list[TraceEvent]] = defaultdict(list)
        for event in events:
            by_category[event.cat].append(event)

        def complete(categories: Iterable[str]) -> list[TraceEvent]:
            return [e for category in categories for e in by_category[category] if e.ph == "X"]

        self._take_work(complete(_KERNELS), complete(_COPIES))
        launches = complete(_LAUNCHES)
        self._launch_times.append(nanoseconds([event.ts for event in launches]))
        self._launches.update(zip(correlations(launches), itertools.count(len(self._threads))))
        self._threads += [event.tid for event in launches]
        prefixes = (*_CALLS_OF_KERNELS, "ProfilerStep#")
        named = [e for c in _OPERATORS for e in by_category[c] if e.name.startswith(prefixes)]
        named = [event for event in named if event.ph == "X"] + complete(["user_annotation"])
        calls = [event for event in named if event.name.startswith(_CALLS_OF_KERNELS)]
        marks = [event for event in named if not event.name.startswith(_CALLS_OF_KERNELS)]
        for event, (start, end) in zip(marks, _spans(marks).tolist(), strict=True):
            self.annotations.append((event.name, start, end))
        for event, (start, end) in zip(calls, _spans(calls).tolist(), strict=True):
            key = (event.name.partition(":")[0], event.tid)
            self._host_calls.setdefault(key, []).append((start, end, describe_call(event)))

    def to_trace(self, annotations: list[tuple[str, int, int]], origin: Origin) -> Trace:
        spans = np.concatenate(self._spans)
        self._launches.pop(None, None)
        launches = integers([*map(self._launches.get, self._correlations, itertools.repeat(-1))])
        times_ns = np.concatenate([*self._launch_times, [0]])
        launched_ns = np.where(launches < 0, spans[:, 0], times_ns[launches])
        return Trace(
            on_device=True,
            names=self.names,
            spans=spans,
            kinds=np.array(self._kinds, dtype=np.int64),
            launched_ns=launched_ns,
            encloses_communication=np.zeros(len(spans), dtype=bool),
            self_ns=spans[:, 1] - spans[:, 0],
            annotations=annotations,
            collectives=self._collectives(spans, launches, launched_ns, origin),
            origin=origin,
        )

    def _take_work(self, kernels: list[TraceEvent], copies: list[TraceEvent]) -> None:
        work = kernels + copies
        names = [sys.intern(event.name) for event in work]
        for name in set(names).difference(self._kernel_kinds):
            self._kernel_kinds[name] = _kind_of_kernel(name)
        kinds = [self._kernel_kinds[name] for name in names[: len(kernels)]]
        kinds += [MEMORY] * len(copies)
        for index, kind in enumerate(kinds):
            if kind == COMMUNICATION:
                self._own_calls[len(self.names) + index] = describe_call(work[index])
        self.names += names
        self.devices.update([event.pid for event in kernels])
        self._kinds += kinds
        self._correlations += correlations(work)
        self._spans.append(_spans(work))
        if len(self.names) + len(self._launches) > MAX_EVENTS:
            raise _too_many_events()

    def _collectives(
        self,
        spans: Intervals,
        launches: NDArray[np.int64],
        launched_ns: NDArray[np.int64],
        origin: Origin,
    ) -> list[Collective]:
        """Return the collectives by start, each from its kernels and the calls around them."""
        for listed in self._host_calls.values():
            listed.sort(key=lambda call: call[0])
        starts = {key: [call[0] for call in listed] for key, listed in self._host_calls.items()}
        sources = [prefix.rstrip(":") for prefix in _CALLS_OF_KERNELS]
        sources = [source for source in sources if any(source == key[0] for key in starts)]
        found: dict[object, Collective] = {}
        rows = np.column_stack([spans, launched_ns, launches])[list(self._own_calls)].tolist()
        for (index, own), (start, end, at, launch) in zip(
            self._own_calls.items(), rows, strict=True
        ):
            thread = self._threads[launch] if launch >= 0 else None
            around = []
            for source in sources:
                listed = self._host_calls.get((source, thread), [])
                position = bisect.bisect_right(starts.get((source, thread), []), at)
                if position and at <= listed[position - 1][1]:
                    around.append(listed[position - 1])
            calls = [call for _, _, call in around]
            # A kernel's name alone says least: an all-to-all runs as SendRecv.
            calls.insert(0 if own.group_size else len(calls), own)
            key = (thread, around[-1][0], own.operation, own.group) if around else index
            if key in found:
                found[key] = extended(found[key], start, end)
            else:
                found[key] = combine(calls, origin.sole_group_size, (start, end, at))
        return sorted(found.values(), key=lambda collective: collective.start_ns)


class _HostWork:
    """Collects the CPU operators and collectives of a trace that has no GPU work."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._threads: list[Thread] = []
        self._spans: list[Intervals] = []
        self._transfers: list[tuple[str, TracedCall, list[int]]] = []

    def take(self, events: list[TraceEvent]) -> None:
        events = [event for event in events if event.ph == "X"]
        skipped = (*_HOST_COLLECTIVES, "ProfilerStep#")
        operators = [e for e in events if e.cat in _OPERATORS and not e.name.startswith(skipped)]
        self._names += [sys.intern(event.name) for event in operators]
        self._threads += [event.tid for event in operators]
        self._spans.append(_spans(operators))
        transfers = [event for event in events if event.name.startswith(_HOST_COLLECTIVES)]
        for event, span in zip(transfers, _spans(transfers).tolist(), strict=True):
            self._transfers.append((event.name, describe_call(event), span))
        if len(self._names) > MAX_EVENTS:
            raise _too_many_events()

    def to_trace(self, annotations: list[tuple[str, int, int]], origin: Origin) -> Trace:
        is_call = np.array([name.startswith(_COMMUNICATION_CALLS) for name in self._names], bool)
        spans = np.concatenate(self._spans)
        self_ns, encloses = _nest(self._threads, spans, is_call)
        self._transfers.sort(key=lambda transfer: transfer[2])
        transfers = np.array([span for _, _, span in self._transfers], np.int64).reshape(-1, 2)
        keep = ~is_call
        spans = np.concatenate([spans[keep], transfers])
        return Trace(
            on_device=False,
            names=[name for name, kept in zip(self._names, keep, strict=True) if kept]
            + [name for name, _, _ in self._transfers],
            spans=spans,
            kinds=np.repeat([COMPUTE, COMMUNICATION], [int(keep.sum()), len(transfers)]),
            launched_ns=spans[:, 0],
            encloses_communication=np.append(encloses[keep], np.zeros(len(transfers), dtype=bool)),
            self_ns=np.append(self_ns[keep], transfers[:, 1] - transfers[:, 0]),
            annotations=annotations,
            collectives=[
                combine([call], origin.sole_group_size, (start, end, start))
                for _, call, (start, end) in self._transfers
            ],
            origin=origin,
        )


def _nest(
    threads: list[Thread], spans: Intervals, is_call: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each operator's own time, and whether a communication call lies inside it."""
    self_ns = spans[:, 1] - spans[:, 0]
    encloses = np.zeros(len(threads), dtype=bool)
    starts, ends = spans[:, 0].tolist(), spans[:, 1].tolist()
    stacks: dict[Thread, list[int]] = {}
    for index in np.lexsort((-spans[:, 1], spans[:, 0])).tolist():
        stack = stacks.setdefault(threads[index], [])
        while stack and ends[stack[-1]] <= starts[index]:
            stack.pop()
        if stack:
            self_ns[stack[-1]] -= min(ends[index], ends[stack[-1]]) - starts[index]
        if is_call[index]:
            encloses[stack] = True
        stack.append(index)
    return self_ns, encloses


def _spans(events: Sequence[TraceEvent]) -> Intervals:
    starts = nanoseconds([event.ts for event in events])
    return np.column_stack([starts, starts + np.maximum(nanoseconds([e.dur for e in events]), 0)])


def _too_many_events() -> TraceError:
    return TraceError(f"it has over the limit of {MAX_EVENTS:,} events; profile fewer steps")
