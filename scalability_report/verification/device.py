"""Known work on a CPU core or a GPU, and stopwatches that share no code with the recorder's."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from scalability_report.verification.timings import StepPart

#: Rows of the square matrices. A product should take 0.3 ms or more, which is far longer than its
#: call from Python, so that the host runs ahead of a GPU. 2,048 rows do at up to 57 TFLOP/s.
CPU_MATRIX_ROWS, GPU_MATRIX_ROWS = 320, 2048
#: The first bursts load libraries and raise the clock. The median of this many is past them.
CALIBRATION_BURSTS, PRODUCTS_PER_BURST = 15, 10

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class Mark:
    """A point in a rank's work."""

    host_s: float
    #: On a GPU, this tells when the device got as far.
    event: torch.cuda.Event | None
    #: How long the thread has waited for a core so far.
    queued_s: float


class WorkloadDevice:
    """The CUDA or ROCm device of the given index or, for None, one CPU core."""

    def __init__(self, gpu_index: int | None) -> None:
        self.is_gpu = gpu_index is not None
        if gpu_index is None:
            torch.set_num_threads(1)
            self.place, rows = torch.device("cpu"), CPU_MATRIX_ROWS
            self.name = "1 CPU core"
        else:
            torch.cuda.set_device(gpu_index)
            self.place, rows = torch.device("cuda", gpu_index), GPU_MATRIX_ROWS
            self.name = torch.cuda.get_device_properties(gpu_index).name
        self._matrix = torch.randn(rows, rows, device=self.place)
        self._product = torch.empty_like(self._matrix)

    def compute(self, products: int) -> None:
        """Multiply matrices this many times. On a GPU it returns once the work is queued."""
        for _ in range(products):
            torch.mm(self._matrix, self._matrix, out=self._product)

    def zeros(self, size_bytes: int) -> torch.Tensor:
        """Return a buffer of this size on the device."""
        return torch.zeros(size_bytes // torch.float32.itemsize, device=self.place)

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

    def mark(self) -> Mark:
        """Note the instant at which the device gets this far, without waiting for it."""
        event = None
        if self.is_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        return Mark(time.perf_counter(), event, _queued_so_far_s())

    def between(self, starts: Sequence[Mark], ends: Sequence[Mark]) -> StepPart:
        """Return the times from each start to its end, once the device has passed them all."""
        self.synchronised_now_s()
        pairs = list(zip(starts, ends, strict=True))
        return StepPart(
            time_s=[_elapsed_s(start, end) for start, end in pairs],
            queued_s=[end.queued_s - start.queued_s for start, end in pairs],
        )


def _elapsed_s(start: Mark, end: Mark) -> float:
    if start.event is None or end.event is None:
        return end.host_s - start.host_s
    return float(start.event.elapsed_time(end.event)) / 1000


def _queued_so_far_s() -> float:
    """Return how long Linux has kept this thread waiting for a core, or 0 if it does not say."""
    try:
        return int(_SCHEDULER_STATISTICS.read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0
