"""A node's GPUs beneath `torch.cuda`: streams, events, contexts, memory and a bounded queue."""

import contextlib
import sys
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from unittest import mock

import torch

from scalability_profiling.device import cupti, timeline, waiting
from scalability_profiling.recording import memory

LAUNCH_S = 10e-6
#: What a stuck device's work takes: the timeout of a collective.
STUCK_S = 600.0
CAPACITY_BYTES = 80 * 2**30

_REAL_EVENT, _REAL_STREAM = torch.cuda.Event, torch.cuda.Stream


def ns(seconds):
    return round(seconds * 1e9)


def has_spec_of(real):
    """A stand-in may have no public method that the real class lacks."""

    def check(stand_in):
        invented = [n for n in vars(stand_in) if not n.startswith("__") and not hasattr(real, n)]
        assert not invented, f"{real.__name__} has no {invented}"
        return stand_in

    return check


@dataclass
class Kernel:
    name: str
    stream: "Stream"
    launched_ns: int
    start_ns: int
    end_ns: int
    #: For a collective: from when on its last rank was there, and what its trace event says.
    transfer_from_ns: int | None = None
    arguments: dict = field(default_factory=dict)


@has_spec_of(_REAL_STREAM)
class Stream:
    def __init__(self, node, index):
        self.node, self.device_index, self.free_ns = node, index, 0

    def wait_event(self, event):
        self.free_ns = max(self.free_ns, event.at_ns)

    def wait_stream(self, other):
        self.free_ns = max(self.free_ns, other.free_ns)

    def synchronize(self):
        self.node.wait_until(self.free_ns)


@has_spec_of(_REAL_EVENT)
class Event:
    def __init__(self, node, enable_timing=False):
        self.node, self.timed, self.index, self.at_ns = node, enable_timing, None, None

    def record(self, stream=None):
        stream = stream or self.node.current_stream()
        if self.index not in (None, stream.device_index):
            raise RuntimeError("Event device does not match recording stream's device")
        self.node.touch(stream.device_index)
        self.index, self.at_ns = stream.device_index, max(stream.free_ns, self.node.now_ns)

    def query(self):
        self.node.touch(self.index)
        return self.at_ns <= self.node.now_ns

    def synchronize(self):
        self.node.wait_until(self.at_ns)

    def elapsed_time(self, end_event):
        if not (self.timed and end_event.timed and self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        if self.index != end_event.index:
            raise RuntimeError("CUDA error: invalid resource handle")
        return torch.tensor((end_event.at_ns - self.at_ns) / 1e6, dtype=torch.float32).item()


class DeviceTensor(torch.Tensor):
    """Untouched host memory that passes for a GPU's."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False
    device = property(lambda self: torch.device("cuda", self.gpu))


class Node:
    """One process's view of its node. It trains on GPU `own`, and `set_device` was not called."""

    def __init__(self, own=1, gpus=4, queue_depth=1024, name="node0"):
        self.own, self.gpus, self.queue_depth, self.name = own, gpus, queue_depth, name
        self.now_ns = 10**12
        self.current = 0
        self.contexts = set()
        self.reserved, self.allocations = Counter(), Counter()
        #: The bytes in tensors that the script keeps, and the allocator's high-water mark.
        self.kept, self.peaks = Counter(), Counter()
        self.capturing = False
        #: The host's further time for each launch, as under a profiler.
        self.launch_overhead_s = 0.0
        #: When each of the host's waits for a device began and ended.
        self.waits = []
        self.kernels = []
        self.defaults = [Stream(self, index) for index in range(gpus)]
        self._streams, self._selected = list(self.defaults), list(self.defaults)
        self._queued = deque()

    # What a script does.

    def sleep(self, seconds):
        self.now_ns += ns(seconds)

    def allocate(self, size_bytes, gpu=None, tensors=1):
        gpu = self.own if gpu is None else gpu
        self.contexts.add(gpu)
        self.reserved[gpu] = max(self.reserved[gpu], size_bytes)
        self.peaks[gpu] = max(self.peaks[gpu], self.reserved[gpu])
        self.allocations[gpu] += tensors

    def keep(self, size_bytes):
        """Allocate a tensor that outlives its step."""
        self.kept[self.own] += size_bytes
        self.allocate(self.reserved[self.own] + size_bytes)

    def tensor(self, size_bytes):
        self.allocate(size_bytes)
        tensor = torch.empty(size_bytes // 4).as_subclass(DeviceTensor)
        tensor.gpu = self.own
        return tensor

    def new_stream(self):
        self._streams.append(Stream(self, self.own))
        return self._streams[-1]

    @contextlib.contextmanager
    def on(self, stream):
        before, self._selected[self.own] = self._selected[self.own], stream
        yield
        self._selected[self.own] = before

    def event(self):
        event = Event(self)
        event.record(self.current_stream(self.own))
        return event

    def compute(self, seconds, name="gemm"):
        self.allocate(2**20)
        stream = self.current_stream(self.own)
        start_ns = self.launch(stream)
        self.run(Kernel(name, stream, self.now_ns, start_ns, start_ns + ns(seconds)))

    def item(self):
        """What `loss.item()` does."""
        self.current_stream(self.own).synchronize()

    # How work is queued.

    def launch(self, stream):
        """Spend the host's time on a launch, and return when the stream reaches it."""
        self.sleep(LAUNCH_S + self.launch_overhead_s)
        if len(self._queued) >= self.queue_depth:
            self.now_ns = max(self.now_ns, self._queued.popleft())
        return max(stream.free_ns, self.now_ns)

    def run(self, kernel):
        kernel.stream.free_ns = kernel.end_ns
        self._queued.append(kernel.end_ns)
        self.kernels.append(kernel)

    def touch(self, index):
        assert not self.capturing, "an event was touched during a graph capture"
        self.contexts.add(index)

    def wait_until(self, at_ns):
        self.waits.append((self.now_ns, max(self.now_ns, at_ns)))
        self.now_ns = max(self.now_ns, at_ns)

    # torch.cuda

    def current_stream(self, device=None):
        return self._selected[self._index(device)]

    def synchronize(self, device=None):
        index = self._index(device)
        self.touch(index)
        self.wait_until(max(s.free_ns for s in self._streams if s.device_index == index))

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, self._index(device)
        try:
            yield
        finally:
            self.current = before

    def memory_stats(self, device=None):
        index = self._index(device)
        return {
            "allocation.all.allocated": self.allocations[index],
            "allocated_bytes.all.current": self.kept[index],
            "reserved_bytes.all.current": self.reserved[index],
            "reserved_bytes.all.peak": self.peaks[index],
        }

    def empty_cache(self):
        self.reserved = self.kept.copy()

    def reset_peak(self, index):
        self.peaks[index] = self.reserved[index]

    def properties(self, device=None):
        @dataclass
        class Properties:
            uuid: str
            name: str
            total_memory: int = CAPACITY_BYTES

        return Properties(f"{self.name}-{self._index(device)}", "Simulated GPU")

    def _index(self, device):
        index = getattr(device, "index", device)
        return self.current if index is None else index

    def install(self, stack):
        """Stand in for `torch.cuda` and the host's clock until the exit stack closes."""
        stand_ins = {
            "is_available": lambda: True,
            "is_initialized": lambda: bool(self.contexts),
            "device_count": lambda: self.gpus,
            "memory_reserved": lambda device=None: self.reserved[self._index(device)],
            "memory_stats": self.memory_stats,
            "empty_cache": self.empty_cache,
            "get_device_properties": self.properties,
            "is_current_stream_capturing": lambda: self.capturing,
            "current_stream": self.current_stream,
            "default_stream": lambda device=None: self.defaults[self._index(device)],
            "synchronize": self.synchronize,
            "device": self.device,
            "Event": lambda enable_timing=False: Event(self, enable_timing),
        }
        for name, stand_in in stand_ins.items():  # patch.object refuses a name that torch lacks.
            stack.enter_context(mock.patch.object(torch.cuda, name, stand_in))
        # What `torch.cuda.reset_peak_memory_stats` calls. A build for CPUs lacks it.
        reset = "_cuda_resetPeakMemoryStats"
        stack.enter_context(mock.patch.object(torch._C, reset, self.reset_peak, create=True))
        stack.enter_context(mock.patch.dict(memory._stale_marks, clear=True))
        stack.enter_context(mock.patch.object(torch.version, "cuda", "12.8"))
        stack.enter_context(mock.patch.object(cupti, "_torn_down_ns", None))
        stack.enter_context(mock.patch.dict(timeline.running, clear=True))
        stack.enter_context(mock.patch.object(waiting, "sleep", self.sleep))
        stack.enter_context(mock.patch.object(waiting, "monotonic", lambda: self.now_ns / 1e9))
        ours = [m for name, m in sys.modules.items() if name.startswith("scalability_profiling")]
        for module in (time, *(m for m in ours if hasattr(m, "perf_counter_ns"))):
            stack.enter_context(mock.patch.object(module, "perf_counter_ns", lambda: self.now_ns))
