"""Sample a GPU's power through pynvml and integrate it, apart from the recorder's meters."""

from __future__ import annotations

import threading
import time

import numpy as np

from scalability_profiling.errors import ScalabilityError

#: Drivers refresh the reading every 20 to 100 ms, so closer samples would only repeat.
SAMPLE_INTERVAL_S = 0.02


class PowerLog:
    """Samples one NVIDIA GPU in a thread, from its creation until `stop`.

    Args:
        gpu: A UUID, or an index in NVML's order.

    Raises:
        ScalabilityError: If the GPU's power cannot be read. The message says why.
    """

    def __init__(self, gpu: str) -> None:
        try:
            import pynvml
        except ImportError:
            raise ScalabilityError("the package nvidia-ml-py is not installed") from None
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise ScalabilityError(f"it needs an NVIDIA GPU and its driver ({error})") from None
        self._times_s: list[float] = []
        self._power_w: list[float] = []
        try:
            if gpu.isdecimal():
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
            else:
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
            self._sample()
        except pynvml.NVMLError as error:
            raise ScalabilityError(f"NVML gives no power for GPU “{gpu}” ({error})") from None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the sampling."""
        self._stopped.set()
        self._thread.join()

    def energy_j(self, start_s: float, end_s: float) -> float:
        """Return the integral of the power between two readings of `time.perf_counter`."""
        inside_s = [time_s for time_s in self._times_s if start_s < time_s < end_s]
        times_s = np.array([start_s, *inside_s, end_s])
        power_w = np.interp(times_s, self._times_s, self._power_w)
        return float(np.sum((power_w[1:] + power_w[:-1]) / 2 * np.diff(times_s)))

    def _run(self) -> None:
        while not self._stopped.wait(SAMPLE_INTERVAL_S):
            try:
                self._sample()
            except self._nvml.NVMLError:
                continue  # The integral bridges a missing sample.

    def _sample(self) -> None:
        self._power_w.append(self._nvml.nvmlDeviceGetPowerUsage(self._handle) / 1000)
        self._times_s.append(time.perf_counter())
