"""Listeners that record nothing, and only keep a script to its limits."""

from __future__ import annotations

from scalability_profiling.integrations.hooks import Listener
from scalability_profiling.recording import supervision


class StopRepeater(Listener):
    """Stops a script again if it caught the stop at its limit and trains on."""

    def backward(self) -> None:
        self.before_update()

    def before_update(self) -> None:
        if supervision.current.stops:
            supervision.current.stop()


class UpdateCounter(StopRepeater):
    """Counts updates for a script whose own `Recorder` may time no steps."""

    def __init__(self) -> None:
        self._lead: int | None = None

    def updated(self, optimizer: int) -> None:
        self._lead = self._lead or optimizer
        if optimizer == self._lead:
            supervision.current.updates += 1
