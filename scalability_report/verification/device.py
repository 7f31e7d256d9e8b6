"""Known work on a CPU core or a GPU, and stopwatches that share no code with the recorder's."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

#: Rows of the square matrices. A product takes 0.3 to 4 ms on one core or one GPU: far longer
#: than its call from Python, so that the host runs ahead of a GPU.
CPU_MATRIX_ROWS, GPU_MATRIX_ROWS = 256, 2048
#: The first bursts load libraries and raise the clock. The median of this many is past them.
CALIBRATION_BURSTS, PRODUCTS_PER_BURST = 15, 10


class Device:
    """The CUDA device of the given index or, for None, one CPU core."""

    def __init__(self, gpu_index: int | None) -> None:
        self.is_gpu = gpu_index is not None
        if gpu_index is None:
            torch.set_num_threads(1)
            self.place, rows = torch.device("cpu"), CPU_MATRIX_ROWS
        else:
            torch.cuda.set_device(gpu_index)
            self.place, rows = torch.device("cuda", gpu_index), GPU_MATRIX_ROWS
        self._matrix = torch.randn(rows, rows, device=self.place)
        self._product = torch.empty_like(self._matrix)

    def compute(self, products: int) -> None:
        """Multiply matrices this many times. On a GPU it returns once the work is queued."""
        for _ in range(products):
            torch.mm(self._matrix, self._matrix, out=self._product)

    def products_in(self, duration_s: float) -> int:
        """Return the number of products, at least one, that take about this long here."""
        bursts_s = [
            self.time_s(lambda: self.compute(PRODUCTS_PER_BURST)) for _ in range(CALIBRATION_BURSTS)
        ]
        return max(round(duration_s / median(bursts_s) * PRODUCTS_PER_BURST), 1)

    def synchronised_now_s(self) -> float:
        """Wait until the device has finished all its work, and return the host's time."""
        if self.is_gpu:
            torch.cuda.synchronize(self.place)
        return time.perf_counter()

    def time_s(self, work: Callable[[], None]) -> float:
        """Return how long `work` takes, from an idle device to an idle device."""
        start_s = self.synchronised_now_s()
        work()
        return self.synchronised_now_s() - start_s

    def mark(self) -> Any:
        """Note the instant at which the device gets this far, without waiting for it."""
        if not self.is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between_s(self, start: Any, end: Any) -> float:
        """Return the time between two marks, waiting for the device to reach the second."""
        if not self.is_gpu:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end) / 1000)
