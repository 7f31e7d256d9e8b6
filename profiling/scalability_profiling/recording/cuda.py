"""Put steps on the GPU's timeline, since the host runs ahead of it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any


def devices_in_use() -> list[int]:
    """The CUDA devices on which this process holds memory, its main one first.

    The current device is no guide: a script may move its model and never call `set_device`.
    This creates no CUDA context.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    held = {i: torch.cuda.memory_reserved(i) for i in range(torch.cuda.device_count())}
    return sorted((i for i in held if held[i]), key=lambda i: -held[i])


class CudaTimeline:
    """Marks instants with events, and reads them once the device has passed them.

    Only the training thread may call it: touching an event from another thread would break a
    CUDA graph capture.
    """

    def __init__(self, devices: list[int], now_ns: Callable[[], int]) -> None:
        self.devices = devices
        self._cuda = sys.modules["torch"].cuda
        self._now_ns = now_ns
        self._spare: list[Any] = []
        self._pending: deque[tuple[list[Any], Any]] = deque()
        self._anchor: Any = None
        self._anchor_ns = 0
        self.synchronize()
        self.align()

    def mark(self) -> Any:
        """An event behind the work queued so far; None during a graph capture."""
        if self._capturing():
            return None
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self.devices[0]))
        return event

    def submit(self, marks: list[Any], payload: Any) -> None:
        self._pending.append((marks, payload))

    def completed(self) -> Iterator[tuple[list[int], Any]]:
        """The times of the submitted marks that the device has passed, in order. Never waits."""
        if self._capturing():
            return
        while self._pending and all(event.query() for event in reversed(self._pending[0][0])):
            marks, payload = self._pending.popleft()
            # Measure from a recent event: elapsed_time is a single-precision float.
            times_ns = [
                self._anchor_ns + round(self._anchor.elapsed_time(event) * 1e6) for event in marks
            ]
            self._spare += [self._anchor, *marks[:-1]]
            self._anchor, self._anchor_ns = marks[-1], times_ns[-1]
            yield times_ns, payload

    def synchronize(self) -> None:
        if not self._capturing():
            for device in self.devices:
                self._cuda.synchronize(device)

    def align(self) -> None:
        """Tie the device's clock to the host's. The device must be idle, and no step open."""
        if not self._pending and (event := self.mark()) is not None:
            event.synchronize()
            self._anchor, self._anchor_ns = event, self._now_ns()

    def _capturing(self) -> bool:
        return bool(self._cuda.is_current_stream_capturing())
