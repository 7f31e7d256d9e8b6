"""Listeners that record nothing, and only keep a script to its limits."""

from __future__ import annotations

from scalability_profiling.integrations.hooks import Listener
from scalability_profiling.recording import supervision


class Stopped(Listener):
    """Stops a script again that caught the end of its recording and trains on."""

    def backward(self) -> None:
        self.before_update()

    def before_update(self) -> None:
        if supervision.current.stops:
            supervision.current.stop()


class Counting(Stopped):
    """Counts updates for a script whose own `Recorder` may time no steps."""

    def __init__(self) -> None:
        self._lead: int | None = None

    def updated(self, optimizer: int) -> None:
        self._lead = self._lead or optimizer
        supervision.current.updates += optimizer == self._lead
