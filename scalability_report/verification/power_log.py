"""Sample a power in the background, and integrate it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np

#: Drivers refresh the reading every 20 to 100 ms, so closer samples would only repeat.
SAMPLE_INTERVAL_S = 0.02
#: The integral bridges a gap between samples up to this long, which is about one epoch.
MAX_GAP_S = 0.5


class PowerLog:
    """Samples of a power in watts, which a thread takes from creation until `stop`.

    A reading of None is left out.
    """

    def __init__(self, read_w: Callable[[], float | None]) -> None:
        self._read_w = read_w
        self._times_s: list[float] = []
        self._power_w: list[float] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._sample()
        self._thread.start()

    def stop(self) -> None:
        """End the sampling."""
        self._stopped.set()
        self._thread.join()
        self._sample()

    def covers(self, start_s: float, end_s: float) -> bool:
        """Return whether the samples have no long gap between two `time.perf_counter` readings."""
        return bool(self._times_s) and np.diff(self._instants_s(start_s, end_s)).max() <= MAX_GAP_S

    def energy_j(self, start_s: float, end_s: float) -> float:
        """Return the integral of the power between two readings of `time.perf_counter`."""
        times_s = self._instants_s(start_s, end_s)
        power_w = np.interp(times_s, self._times_s, self._power_w)
        return float(np.sum((power_w[1:] + power_w[:-1]) / 2 * np.diff(times_s)))

    def _instants_s(self, start_s: float, end_s: float) -> list[float]:
        return [start_s, *(at_s for at_s in self._times_s if start_s < at_s < end_s), end_s]

    def _run(self) -> None:
        while not self._stopped.wait(SAMPLE_INTERVAL_S):
            self._sample()

    def _sample(self) -> None:
        if (power_w := self._read_w()) is not None:
            self._power_w.append(power_w)
            self._times_s.append(time.perf_counter())
