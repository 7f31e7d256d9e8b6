"""Tell when a device reached a point in its queue, since the host runs ahead of it."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable

from scalability_profiling.device import cuda, waiting
from scalability_profiling.device.cuda import Event

#: CUDA gives the time between two events as a single-precision float. Within this distance that
#: is exact to a tenth of a microsecond.
MAX_ANCHOR_DISTANCE_NS = 10**9

#: Takes the times at which the device passed some marks, as `perf_counter_ns` readings.
WhenPassed = Callable[[list[int]], None]

#: The timeline of each device that a recorder times, which puts collectives on the same clock.
running: dict[int, DeviceTimeline] = {}


class DeviceTimeline:
    """Marks instants with events, and reads them once the device has passed them.

    Only threads that train may call it: touching an event from another thread would break a CUDA
    graph capture.
    """

    def __init__(self, devices: list[int], rule: waiting.WaitingRule) -> None:
        #: Marks go to the first. The others are only waited for.
        self.devices = devices
        self._spare: list[Event] = []
        self._pending: deque[tuple[list[Event], WhenPassed]] = deque()
        #: An event whose `perf_counter_ns` time is known. Other events are measured from it.
        self._anchor: tuple[Event, int] | None = None
        self._rule = rule
        self.synchronize()
        running[devices[0]] = self

    def close(self) -> None:
        if running.get(self.devices[0]) is self:
            del running[self.devices[0]]

    @property
    def may_wait(self) -> bool:
        return self._rule.may_wait

    def mark(self) -> Event | None:
        """Return an event behind the work queued so far, or None during a graph capture."""
        if self._anchor is None or cuda.is_capturing():
            return None
        stream = cuda.current_stream(self.devices[0])
        return cuda.record_event(stream, self._spare.pop() if self._spare else None)

    def submit(self, marks: list[Event], when_passed: WhenPassed) -> None:
        """Have `collect` report these marks, after all that were submitted before."""
        self._pending.append((marks, when_passed))

    def collect(self) -> None:
        """Report the submitted marks that the device has passed. Never waits."""
        if cuda.is_capturing():
            return
        while self._pending and all(event.query() for event in reversed(self._pending[0][0])):
            marks, when_passed = self._pending.popleft()
            times_ns = [self.time_ns(event) or 0 for event in marks]
            self._spare += [
                event for event in marks if not self._anchor or event is not self._anchor[0]
            ]
            when_passed(times_ns)

    def time_ns(self, event: Event) -> int | None:
        """Return when the device passed an event, as a `perf_counter_ns` reading."""
        if self._anchor is None:
            return None
        anchor, anchor_ns = self._anchor
        distance_ns = cuda.elapsed_ns(anchor, event)
        if distance_ns > MAX_ANCHOR_DISTANCE_NS:
            self._anchor = (event, anchor_ns + distance_ns)
        return anchor_ns + distance_ns

    def synchronize(self) -> bool:
        """Wait until the devices are idle, if that is allowed. Returns whether it was."""
        if not self.may_wait:
            self.collect()
            return False
        for device in self.devices:
            cuda.synchronize(device)
        self.collect()
        # The clocks drift apart, and an idle device is the chance to tie them again.
        event = cuda.record_event(cuda.current_stream(self.devices[0]))
        event.synchronize()
        self._anchor = (event, time.perf_counter_ns())
        return True

    def poll(self, limit_s: float) -> bool:
        """Collect every mark. Returns False once the device has passed none for so long."""

        def has_moved(pending: int) -> bool:
            self.collect()
            return len(self._pending) < pending

        while self._pending:
            if not waiting.poll(functools.partial(has_moved, len(self._pending)), limit_s):
                return False
        return True
