"""Time NCCL's operations with CUDA events that are read later, never waiting for the device.

On NCCL a future completes when its operation is queued, so it says nothing. A synchronous call
runs on the current stream and has no Work, so we put events around it. An asynchronous one runs on
the group's own stream, where torch records the events once the group's timing is enabled.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from scalability_profiling.collectives.calls import Call, Group

MAX_QUEUED = 4096


class DeviceTiming:
    def __init__(self, cuda: Any, end: Callable[[Call, int | None], None]) -> None:
        self._cuda = cuda
        self._end = end
        self._enabled: set[Group] = set()
        self._lock = threading.Lock()
        #: By group, since only within one do operations end in order.
        self._queues: dict[Group, deque[tuple[Call, Any, Any, Any]]] = {}

    @property
    def busy(self) -> bool:
        return any(self._queues.values())

    def begin(self, call: Call, process_group: Any, device: Any) -> tuple[Any, Any] | None:
        """What `follow` needs; None while a CUDA graph is captured, when nothing can be timed."""
        if self._cuda.is_current_stream_capturing():
            return None
        self.collect()
        if call.group not in self._enabled:
            self._enabled.add(call.group)
            process_group._get_backend(device)._enable_collectives_timing()
        stream = self._cuda.current_stream(device)
        return stream, self._event(stream)

    def follow(self, call: Call, begun: tuple[Any, Any], work: Any, synchronous: bool) -> None:
        if work is None and not synchronous:
            self._end(call, None)  # Batched with others, which run as one later.
            return
        stream, start = begun
        queue = self._queues.setdefault(call.group, deque())
        queue.append((call, work, start, self._event(stream) if work is None else None))
        if len(queue) > MAX_QUEUED:
            with self._lock:
                self._end(queue.popleft()[0], None)

    def collect(self) -> None:
        if not self.busy or self._cuda.is_current_stream_capturing():
            return
        with self._lock:
            for queue in list(self._queues.values()):
                while queue:
                    call, work, start, stop = queue[0]
                    try:
                        if not (stop.query() if work is None else work.is_completed()):
                            break
                        time_ms = start.elapsed_time(stop) if work is None else work._get_duration()
                    except RuntimeError:
                        time_ms = None
                    queue.popleft()
                    self._end(call, None if time_ms is None else round(time_ms * 1e6))

    def _event(self, stream: Any) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event
