"""One process that multiplies matrices.

It says on stdout that it is ready, and starts at a byte on stdin. When stdin closes or its time is
up, it says what it did and ends, even in the middle of a product.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_report.interference.load import CONTEXT_BYTES, CPU, Load, check_memory

#: The most work, and the most products, that are queued on a GPU between waits for it. More would
#: outlast the stated time.
_QUEUED_FLOP, _MAX_QUEUED = 5e11, 256


class _Worker:
    """Multiplies in the main thread, while a second thread ends the process on time."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._products = 0
        self._released = threading.Event()
        # A library that prints must not get into the messages.
        self._pipe = os.dup(1)
        os.dup2(2, 1)

    def run(self) -> NoReturn:
        load = self._load
        threading.Thread(target=self._keep_time, daemon=True).start()
        try:
            if load.device != CPU:
                _check_gpu(load)
            self._say(ready=True)
            # No worker takes memory until all have seen that there is enough.
            self._released.wait()
            multiply = _on_cpu(load) if load.device == CPU else _on_gpu(load)
            while True:
                self._products += multiply()
        except InputError as error:
            self._end(error=str(error), input=True)
        except Exception as error:
            self._end(error=f"The load failed: {describe_error(error)}", input=False)

    def _keep_time(self) -> None:
        """Wait for the start, then for the end of the time or of stdin, and report the counts."""
        if not os.read(0, 1):
            os._exit(0)
        before_s = time.process_time()
        self._released.set()
        select.select([0], [], [], self._load.duration_s)
        self._end(products=self._products, cpu_s=time.process_time() - before_s)

    def _say(self, **message: object) -> None:
        os.write(self._pipe, json.dumps(message).encode() + b"\n")

    def _end(self, **message: object) -> NoReturn:
        try:
            self._say(**message)
        finally:
            os._exit(0)


def _on_cpu(load: Load) -> Callable[[], int]:
    """Return a function that makes one product on the CPU, and returns that count."""
    left, right, product = np.ones((3, load.matrix_size, load.matrix_size), np.float32)

    def multiply() -> int:
        np.matmul(left, right, out=product)
        return 1

    return multiply


def _check_gpu(load: Load) -> None:
    """Raise InputError unless torch sees the GPU, and it has enough free memory."""
    try:
        import torch
    except ImportError:
        raise InputError("Loading a GPU needs torch. Install it, or use --device cpu.") from None
    index, count = int(load.device), torch.cuda.device_count()
    if index >= count:
        remedy = f"Name one from 0 to {count - 1}" if count else "Use --device cpu"
        raise InputError(
            f"There is no GPU {index}: torch {torch.__version__} sees {count or 'none'}. {remedy}, "
            "or check CUDA_VISIBLE_DEVICES."
        )
    free_bytes = torch.cuda.mem_get_info(index)[0]
    check_memory(load, load.matrix_bytes + CONTEXT_BYTES, free_bytes, f"GPU {index}")


def _on_gpu(load: Load) -> Callable[[], int]:
    """Return a function that makes a batch of products on the GPU, and returns their count."""
    import torch

    device, size = torch.device("cuda", int(load.device)), load.matrix_size
    queued = min(max(int(_QUEUED_FLOP / (2 * size**3)), 1), _MAX_QUEUED)
    # Random numbers draw more power than equal ones.
    left, right, product = torch.randn(3, size, size, device=device)

    def multiply() -> int:
        for _ in range(queued):
            torch.matmul(left, right, out=product)
        torch.cuda.synchronize(device)
        return queued

    return multiply


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and the parent still wants the counts.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, _device, _duration, _workers, _size = sys.argv
    _Worker(Load(_device, float(_duration), int(_workers), int(_size))).run()
