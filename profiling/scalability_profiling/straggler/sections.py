"""Add up the time in sections: for each, the larger of the host's and the device's."""

from __future__ import annotations

from collections import defaultdict, deque
from time import perf_counter_ns

from scalability_profiling.device import cuda
from scalability_profiling.device.choice import DeviceChoice
from scalability_profiling.device.cuda import Event
from scalability_profiling.device.waiting import WaitingRule
from scalability_profiling.shared.announce import get_logger

_log = get_logger("scalability_profiling.straggler")


class SectionTimer:
    """Times named sections, which may be nested, without waiting for the device until `drain`."""

    def __init__(self, spare_events: int) -> None:
        self._most_queued = spare_events
        self._open: list[tuple[str, int, int | None, Event]] = []
        self._queued: deque[tuple[str, float, Event, Event, int]] = deque()
        self._totals_ms: dict[str, float] = defaultdict(float)
        #: By device, since an event belongs to the one on which it was first recorded.
        self._spare: dict[int, list[Event]] = defaultdict(list)
        self._choice = DeviceChoice()
        self._rule = WaitingRule()
        self._devices: list[int] = []
        self._started = 0
        self._covered: set[str] = set()

    def find_devices(self) -> list[int]:
        """Return the devices that the rank trains on. Sections are timed on the first."""
        try:
            self._devices = self._choice.look(self._started)
        except RuntimeError as error:  # An allocator of the script's own keeps no statistics.
            _log.debug("Sections are timed on the host alone: %s", error)
        return self._devices

    def start(self, name: str) -> None:
        self._rule.carry_on()
        self._started += 1
        if self._started.bit_count() == 1:  # Looking is slow, so it is done ever more rarely.
            self.find_devices()
        device = self._devices[0] if self._devices else None
        self._open.append((name, perf_counter_ns(), device, self._mark(device)))

    def stop(self) -> None:
        if not self._open:
            return  # It began while collection was off.
        name, start_ns, device, start = self._open.pop()
        if any(name == outer for outer, *_ in self._open):
            self._covered.add(name)
            return  # The outer section of that name covers it.
        stop = None if start is None else self._mark(device)
        wall_ms = (perf_counter_ns() - start_ns) / 1e6
        if stop is None or device is None:
            self._totals_ms[name] += wall_ms
            return
        self._queued.append((name, wall_ms, start, stop, device))
        while len(self._queued) > self._most_queued and self._queued[0][3].query():
            self._take()

    def drain(self) -> dict[str, float]:
        """Return the totals since the last call, in milliseconds.

        It waits for the device. Where it may not, unfinished sections are left for the next call.
        """
        if stale := [entry for entry in self._open if entry[0] in self._covered]:
            _log.warning(
                "scalability: a section was started and never stopped, so it is not timed."
            )
            self._open = [entry for entry in self._open if entry not in stale]
        self._covered.clear()
        while self._queued and not cuda.is_capturing():
            stop = self._queued[0][3]
            if self._rule.may_wait:
                stop.synchronize()
            elif not stop.query():
                break
            self._take()
        totals_ms, self._totals_ms = dict(self._totals_ms), defaultdict(float)
        return totals_ms

    def _take(self) -> None:
        """Add the oldest queued section to the totals. The device must have finished it."""
        name, wall_ms, start, stop, device = self._queued.popleft()
        self._totals_ms[name] += max(wall_ms, cuda.elapsed_ns(start, stop) / 1e6)
        self._spare[device] += [start, stop]

    def _mark(self, device: int | None) -> Event | None:
        if device is None:
            return None
        spare = self._spare[device]
        try:
            if cuda.is_capturing():
                return None
            return cuda.record_event(cuda.current_stream(device), spare.pop() if spare else None)
        except RuntimeError:  # The device has failed, and the script's own error should say so.
            return None
