"""Time NCCL's operations with CUDA events that are read later, never waiting for the device.

On NCCL a future completes when its operation is queued, so it says nothing. A synchronous call
runs on the current stream and has no Work, so we put events around it. An asynchronous one runs on
the group's own stream, where torch times it once the group's timing is enabled. It begins when the
current stream has reached the call and the group's previous operation has ended.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scalability_profiling.collectives.calls import Call, Group
from scalability_profiling.collectives.operators import measure
from scalability_profiling.device import cuda, timeline
from scalability_profiling.device.cuda import Event

#: Beyond so many unfinished operations in a lane, the oldest is left untimed.
MAX_QUEUED = 4096
#: Only its Work knows how long an asynchronous call took, and a Work keeps the call's outputs
#: allocated. So calls are left untimed where that would hold more than this for the script.
MAX_HELD_BYTES = 64 * 2**20
#: The slices of one storage that are remembered. Megatron cuts one buffer into hundreds.
_MAX_SLICES = 4096

#: Operations that run one after the other: a group's, with -1, or its transfers with one peer.
Lane = tuple[Group, int]


@dataclass(slots=True)
class Launch:
    """One operation on a device: a single call, or a batch of calls that run as one."""

    calls: list[Call]
    lane: Lane
    device: int
    stream: Any
    #: An event that passes when the current stream has reached the operation.
    reached: Event
    #: What it ends with: an event if it is synchronous, else its Work.
    ended: Event | None = None
    work: Any = None
    #: The memory that keeping its Work may keep from being freed.
    held_bytes: int = 0


class DeviceTiming:
    """Queues the calls that run on a GPU, and passes each to `end` with its duration in ns."""

    def __init__(self, end: Callable[[Call, int | None], None]) -> None:
        self._end = end
        self._enabled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._queues: dict[Lane, deque[Launch]] = {}
        #: When each lane finished its last asynchronous operation.
        self._free_ns: dict[Lane, int] = {}
        #: The batches being put together, by the name of their process group.
        self._batches: dict[str, Launch | None] = {}
        self._held_bytes = 0
        self._buffers: weakref.WeakKeyDictionary[Any, set[tuple[str, int]]] = (
            weakref.WeakKeyDictionary()
        )

    def begin(self, call: Call, process_group: Any, tensor: Any, outputs: Any) -> Launch | None:
        """Return what `follow` needs, or None during a graph capture, when nothing can be timed.

        `tensor` is any of the call's, and `outputs` the tensor or lists of them that it writes.
        """
        if cuda.is_capturing():
            return None
        self.collect()
        if process_group not in self._enabled:
            self._enabled.add(process_group)
            process_group._enable_collectives_timing()
        device = tensor.device.index
        stream = cuda.current_stream(device)
        launch = Launch([call], (call.group, call.peer), device, stream, cuda.record_event(stream))
        launch.held_bytes = self._fresh_bytes(call, outputs)
        return launch

    def follow(self, launch: Launch, work: Any, *, synchronous: bool) -> None:
        """Queue a call that torch has accepted, or add it to its group's open batch."""
        name = launch.calls[0].group.name
        if name in self._batches:
            batch = self._batches[name]
            launch.calls[:0] = batch.calls if batch else []
            launch.held_bytes = 0  # A batch's Work has no outputs.
            launch.lane = (launch.lane[0], -1)  # It runs where the group's collectives do.
            self._batches[name] = launch
        elif work is None and not synchronous:
            self._finish(launch, None)  # It is in a batch that C++ code began.
        else:
            self._enqueue(launch, work)

    def wrap_batch_start(self, start: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `ProcessGroup._start_coalescing`, with which `batch_isend_irecv` begins a batch."""

        @functools.wraps(start)
        def started(process_group: Any, *arguments: Any, **keywords: Any) -> Any:
            result = start(process_group, *arguments, **keywords)
            self._batches[process_group.group_name] = None
            return result

        return started

    def wrap_batch_end(
        self, end: Callable[..., Any], complain: Callable[[Exception], None]
    ) -> Callable[..., Any]:
        """Wrap `ProcessGroup._end_coalescing`, which launches the batch and returns its Work."""

        @functools.wraps(end)
        def ended(process_group: Any, *arguments: Any, **keywords: Any) -> Any:
            batch = self._batches.pop(process_group.group_name, None)
            work = end(process_group, *arguments, **keywords)
            try:
                if batch is not None:
                    self._enqueue(batch, work)
            except Exception as error:
                complain(error)
            return work

        return ended

    def collect(self) -> bool:
        """End the calls that the device has finished. Returns whether that was all of them."""
        with self._lock:
            for lane, queue in list(self._queues.items()):
                while queue:
                    try:
                        if cuda.is_capturing() or not _has_ended(queue[0]):
                            break
                        duration_ns = self._measure(queue[0])
                    except RuntimeError:  # The operation or the device failed.
                        duration_ns = None
                    self._dequeue(queue, duration_ns)
                if not queue:
                    self._queues.pop(lane, None)
            return not self._queues

    def _fresh_bytes(self, call: Call, outputs: Any) -> int:
        """Return the memory that the script may free once the call has ended.

        Memory that had the same call before is there to stay, as DDP's buckets are.
        """
        size_bytes, tensor = measure(outputs)
        if tensor is None or tensor.is_sparse:
            return size_bytes
        storage = tensor.untyped_storage()
        seen, use = (
            self._buffers.setdefault(storage, set()),
            (call.operation, tensor.storage_offset()),
        )
        if use in seen:
            return 0
        if len(seen) < _MAX_SLICES:
            seen.add(use)
        return max(size_bytes, int(storage.nbytes()))  # A view keeps all of its storage.

    def _enqueue(self, launch: Launch, work: Any) -> None:
        if work is None:
            launch.ended, launch.held_bytes = cuda.record_event(launch.stream), 0
        with self._lock:
            if self._held_bytes + launch.held_bytes > MAX_HELD_BYTES:
                self._finish(launch, None)
                return
            launch.work = work
            self._held_bytes += launch.held_bytes
            queue = self._queues.setdefault(launch.lane, deque())
            queue.append(launch)
            if len(queue) > MAX_QUEUED:
                self._dequeue(queue, None)

    def _measure(self, launch: Launch) -> int:
        """Return the duration of a finished operation, and note its start in its calls."""
        clock = timeline.running.get(launch.device)
        start_ns = clock.time_ns(launch.reached) if clock else None
        if launch.work is None:
            duration_ns = cuda.elapsed_ns(launch.reached, launch.ended)
        else:
            duration_ns = round(float(launch.work._get_duration()) * 1e6)
            if start_ns is not None:
                start_ns = max(start_ns, self._free_ns.get(launch.lane, 0))
                self._free_ns[launch.lane] = start_ns + duration_ns
        blocks = launch.work is None and cuda.is_default_stream(launch.stream, launch.device)
        for call in launch.calls:
            call.device_start_ns, call.in_background = start_ns, not blocks
        return duration_ns

    def _dequeue(self, queue: deque[Launch], duration_ns: int | None) -> None:
        launch = queue.popleft()
        self._held_bytes -= launch.held_bytes
        self._finish(launch, duration_ns)

    def _finish(self, launch: Launch, duration_ns: int | None) -> None:
        for call in launch.calls:
            self._end(call, duration_ns)


def _has_ended(launch: Launch) -> bool:
    if launch.work is None:
        assert launch.ended is not None
        return bool(launch.ended.query())
    return bool(launch.work.is_completed())
