"""Write a rank's quality figures to its spool, thinned out where they come in every step."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

from scalability_profiling.device import values
from scalability_profiling.recording.device_clock import DeviceClock
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.spool.writer import SpoolWriter

#: So many values of a figure are all kept, which is every validation of nearly any job.
ALL_KEPT = 1000
#: Later values are taken in stretches of one part in so many of those so far. The lowest and the
#: highest of each are kept, so a target is found at most 0.5 % late, and a million values leave
#: under 4,000 rows.
STRETCH_ONE_IN = 200
#: The most figures of a rank. It stops a script that puts the step's number into the name.
MAX_NAMES = 100

#: A row of the scores table after its name: the step, the time and the value.
_Row = tuple[int, int, float]


@dataclass
class _Figure:
    """The number of a figure's values, and the rows that its running stretch may yet write."""

    count: int = 0
    stretch_end: int = 0
    lowest: _Row | None = None
    highest: _Row | None = None
    last: _Row | None = None


class ScoreLog:
    """Takes values from any thread. One that cannot be used gives a warning, never an error."""

    def __init__(self, spool: SpoolWriter, device: DeviceClock, origin_ns: int) -> None:
        self._spool = spool
        self._device = device
        self._origin_ns = origin_ns
        self._figures: dict[str, _Figure] = {}
        self._lock = threading.RLock()  # A signal's handler may log too.

    def log(self, name: str, value: Any, step: int, *, may_defer: bool, may_wait: bool) -> None:
        """Record a value that was reached after so many steps.

        With `may_defer`, a tensor on the timed GPU is read once the GPU has got there. A tensor on
        another device is read at once with `may_wait`, and is otherwise passed over.
        """
        try:
            value = _own_part(value)
            if values.is_unreadable(value):
                return
            if not values.is_on_host(value):
                is_deferred = may_defer and self._defer(name, value, step)
                if is_deferred or not may_wait:
                    return
        except Exception as error:
            self._refuse(name, error)
            return
        self._read(name, value, step)

    def close(self) -> None:
        """Write what the running stretches hold, so that each figure's last value is kept."""
        with self._lock:
            for name, figure in self._figures.items():
                self._end_stretch(name, figure, figure.last)

    def _defer(self, name: str, tensor: Any, step: int) -> bool:
        timeline = self._device.timeline
        copy = values.start_copy(tensor, timeline.devices[0]) if timeline else None
        if copy is None or (mark := self._device.mark()) is None:
            return False
        self._device.submit([mark], lambda times_ns: self._read(name, copy, step, times_ns[0]))
        return True

    def _read(self, name: str, value: Any, step: int, at_ns: int | None = None) -> None:
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except Exception as error:
            self._refuse(name, error)
            return
        if not math.isfinite(number):
            self._spool.note(f"Values of “{name}” that are not finite numbers are left out.")
            return
        time_ns = self._spool.now_ns() if at_ns is None else at_ns - self._origin_ns
        with self._lock:
            self._add(name, (step, time_ns, number))

    def _add(self, name: str, row: _Row) -> None:
        if name not in self._figures:
            if len(self._figures) >= MAX_NAMES:
                self._spool.note(f"Only the first {MAX_NAMES} quality figures are recorded.")
                return
            self._figures[name] = _Figure()
        figure = self._figures[name]
        figure.count += 1
        figure.last = row
        if figure.lowest is None or row[2] < figure.lowest[2]:
            figure.lowest = row
        if figure.highest is None or row[2] > figure.highest[2]:
            figure.highest = row
        if figure.count >= figure.stretch_end:
            self._end_stretch(name, figure)
            if figure.count >= ALL_KEPT:
                figure.stretch_end = figure.count + figure.count // STRETCH_ONE_IN

    def _end_stretch(self, name: str, figure: _Figure, also: _Row | None = None) -> None:
        kept = {row for row in (figure.lowest, figure.highest, also) if row}
        for row in sorted(kept):
            self._spool.add(("scores", name, *row))
        figure.lowest = figure.highest = None
        if figure.last in kept:
            figure.last = None

    def _refuse(self, name: str, error: Exception) -> None:
        self._spool.note(
            f"A value of “{name}” is left out, because it could not be read as one number "
            f"({describe_error(error)})."
        )


def _own_part(value: Any) -> Any:
    """Return a DTensor as a plain tensor, since reading one may issue a collective."""
    if not hasattr(value, "placements"):
        return value
    if not all(placement.is_replicate() for placement in value.placements):
        raise ValueError("it is spread over ranks; pass its full_tensor()")
    return value.to_local()
