"""Add up the time in sections: for each, the larger of the host's and the device's."""

from __future__ import annotations

import logging
import sys
from collections import defaultdict, deque
from time import perf_counter_ns
from typing import Any

_log = logging.getLogger("scalability_profiling.straggler")


class SectionTimer:
    def __init__(self, spare_events: int) -> None:
        self._most_queued = spare_events
        self._open: list[tuple[str, int, Any]] = []
        self._queued: deque[tuple[str, float, Any, Any]] = deque()
        self._totals_ms: dict[str, float] = defaultdict(float)
        self._spare: list[Any] = []
        self._covered: set[str] = set()

    def start(self, name: str) -> None:
        self._open.append((name, perf_counter_ns(), self._mark()))

    def stop(self) -> None:
        if not self._open:
            return  # It began while collection was off.
        name, start_ns, start = self._open.pop()
        if any(name == outer for outer, _, _ in self._open):
            self._covered.add(name)
            return  # The outer section of that name covers it.
        stop = None if start is None else self._mark()
        wall_ms = (perf_counter_ns() - start_ns) / 1e6
        if stop is None:
            self._totals_ms[name] += wall_ms
            return
        self._queued.append((name, wall_ms, start, stop))
        while len(self._queued) > self._most_queued and self._queued[0][3].query():
            self._take()

    def drain(self) -> dict[str, float]:
        """The totals since the last call, in milliseconds. It waits for the device."""
        if stale := [entry for entry in self._open if entry[0] in self._covered]:
            _log.warning(
                "scalability: a section was started and never stopped, so it is not timed."
            )
            self._open = [entry for entry in self._open if entry not in stale]
        self._covered.clear()
        while self._queued:
            self._queued[0][3].synchronize()
            self._take()
        totals_ms, self._totals_ms = dict(self._totals_ms), defaultdict(float)
        return totals_ms

    def _take(self) -> None:
        name, wall_ms, start, stop = self._queued.popleft()
        self._totals_ms[name] += max(wall_ms, start.elapsed_time(stop))
        self._spare += [start, stop]

    def _mark(self) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized()) or torch.cuda.is_current_stream_capturing():
            return None
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream())
        return event
