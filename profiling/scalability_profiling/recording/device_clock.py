"""The stopwatch's view of the rank's GPU, if it has one."""

from __future__ import annotations

import time
from collections.abc import Callable

from scalability_profiling.device.choice import DeviceChoice
from scalability_profiling.device.cuda import Event
from scalability_profiling.device.timeline import DeviceTimeline, WhenPassed
from scalability_profiling.recording.guard import guarded
from scalability_profiling.spool.writer import SpoolWriter

#: How long the device gets for its last steps when a script ends through `sys.exit(0)`. That is
#: an exception too, and a handler of SIGTERM may raise it over a device that is stuck.
EXIT_POLL_S = 2.0


class DeviceClock:
    """Follows the device that the rank trains on. After a fault there, the host times the steps."""

    def __init__(self, spool: SpoolWriter) -> None:
        self._spool = spool
        self._choice = DeviceChoice()
        self._failed = False
        #: None on a CPU.
        self.timeline: DeviceTimeline | None = None
        #: Called on the training thread whenever the device may have finished more work.
        self.after_collecting: Callable[[], None] = lambda: None

    def forget_start_up(self) -> None:
        self._choice.restart()

    def find_devices(self) -> list[int]:
        """Return the devices in use, and time the main one from now on."""
        devices: list[int] = []
        with guarded(self._spool, "Finding the rank's CUDA device"):
            devices = self._choice.look()
            if self.timeline:
                self.timeline.carry_on()
            if self.timeline and self.timeline.devices[0] in devices[:1]:
                self.timeline.devices = devices
            elif devices and not self._failed and self.synchronize():
                self.close()
                self.timeline = DeviceTimeline(devices)
        return devices

    def mark(self) -> Event | None:
        try:
            return self.timeline.mark() if self.timeline else None
        except Exception as error:
            self._abandon(error)
            return None

    def submit(self, marks: list[Event], when_passed: WhenPassed) -> None:
        """Report the marks' times once the device has passed them."""
        try:
            if self.timeline:
                self.timeline.submit(marks, when_passed)
                self.timeline.collect()
                self.after_collecting()
        except Exception as error:
            self._abandon(error)

    def synchronize(self) -> bool:
        """Wait for the device where that is safe. Returns False if work may still be queued."""
        if self.timeline is None:
            return True
        try:
            idle = self.timeline.synchronize()
            self.after_collecting()
        except Exception as error:
            self._abandon(error)
            return True
        return idle

    def when_idle(self, report: Callable[[int], None]) -> None:
        """Report when the work queued so far was done: at once, or later if we may not wait."""
        mark = None if self.synchronize() else self.mark()
        if mark is None:
            report(time.perf_counter_ns())
        else:
            self.submit([mark], lambda times_ns: report(times_ns[0]))

    def drain(self) -> None:
        """Read all marks, at the end of a script that did not fail."""
        if not self.synchronize() and self.timeline:
            with guarded(self._spool, "Timing steps on the GPU"):
                self.timeline.poll(EXIT_POLL_S)
                self.after_collecting()

    def give_up(self) -> None:
        if self.timeline:
            self.timeline.give_up()

    def close(self) -> None:
        self.synchronize()
        timeline, self.timeline = self.timeline, None
        if timeline:
            timeline.close()

    def _abandon(self, error: Exception) -> None:
        timeline, self.timeline, self._failed = self.timeline, None, True
        if timeline:
            timeline.close()
        with guarded(self._spool, "Timing steps on the GPU"):
            raise error
