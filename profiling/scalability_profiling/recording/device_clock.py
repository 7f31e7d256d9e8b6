"""The stopwatch's view of the rank's GPU, if it has one."""

from __future__ import annotations

import time
from collections.abc import Callable

from scalability_profiling.device.choice import DeviceChoice
from scalability_profiling.device.cuda import Event
from scalability_profiling.device.timeline import DeviceTimeline, WhenPassed
from scalability_profiling.device.waiting import WaitingRule
from scalability_profiling.recording.guard import guarded
from scalability_profiling.shared.spool.writer import SpoolWriter

#: How long the device gets for each of its last steps when a script ends through `sys.exit(0)`, or
#: without closing its recorder. A handler of SIGTERM may do either over a device that is stuck.
EXIT_POLL_S = 2.0


class DeviceClock:
    """Follows the device that the rank trains on. After a fault there, the host times the steps."""

    def __init__(self, spool: SpoolWriter) -> None:
        self._spool = spool
        self._choice = DeviceChoice()
        self._failed = False
        self.rule = WaitingRule()
        #: None on a CPU.
        self.timeline: DeviceTimeline | None = None
        #: Called on the training thread whenever the device may have finished more work.
        self.after_collecting: Callable[[], None] = lambda: None

    def forget_start_up(self) -> None:
        """Leave the allocations made before training out of the choice of device."""
        self._choice.restart()

    def find_devices(self, steps: int) -> list[int]:
        """Return the devices in use after so many steps, and time the main one from now on."""
        devices: list[int] = []
        with guarded(self._spool, "Finding the rank's CUDA device"):
            self.rule.carry_on()
            devices = self._choice.look(steps)
            if self.timeline and self.timeline.devices[0] in devices[:1]:
                self.timeline.devices = devices
            elif devices and not self._failed and self.synchronize():
                self._drop_timeline()
                self.timeline = DeviceTimeline(devices, self.rule)
        return devices

    def mark(self) -> Event | None:
        """Return an event behind the work queued so far, or None if the host must do the timing."""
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

    def after_earlier_marks(self, report: Callable[[], None]) -> None:
        """Call `report` once all marks so far have been read, so that rows stay in order."""
        if self.synchronize():
            report()
        else:
            self.submit([], lambda _: report())

    def drain(self) -> None:
        """Read all marks at the end of a script, and leave the device idle unless it is stuck."""
        if self.synchronize() or self.rule.given_up:
            return
        self.when_idle(lambda _: None)
        with guarded(self._spool, "Timing steps on the GPU"):
            if self.timeline and not self.timeline.poll(EXIT_POLL_S):
                self.rule.given_up = True
                self._spool.note(
                    f"The script ended while its GPU was at work, and the GPU finished nothing in "
                    f"{EXIT_POLL_S:g} s. Steps still queued are left out, with their epoch."
                )
            self.after_collecting()

    def close(self) -> None:
        self.drain()
        self._drop_timeline()

    def _drop_timeline(self) -> None:
        timeline, self.timeline = self.timeline, None
        if timeline:
            timeline.close()

    def _abandon(self, error: Exception) -> None:
        """Stop timing on the device for good, and turn the error into a warning."""
        self._failed = True
        self._drop_timeline()
        with guarded(self._spool, "Timing steps on the GPU"):
            raise error
