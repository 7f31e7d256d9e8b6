"""Load a device for a bounded time, to rehearse a slow rank."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_report.interference.load import Load

#: How long the workers may take to get ready, which on a GPU includes loading torch.
START_LIMIT_S = 180.0
#: How long they may take to report at the end, and how much longer for each worker.
STOP_LIMIT_S, _STOP_PER_WORKER_S = 2.0, 0.1

_Worker = subprocess.Popen[bytes]
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Achieved:
    """What a load did: how long it ran, and how many matrix products it made."""

    duration_s: float
    products: int
    #: The CPU time of all workers together.
    cpu_s: float
    interrupted: bool


def apply_load(load: Load, on_start: Callable[[], None]) -> Achieved:
    """Run the load in worker processes, and return what they achieved.

    The duration counts from when all workers are ready, which is when `on_start` is called.
    KeyboardInterrupt ends it early.
    """
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(load.workers):
            workers.append(stack.enter_context(_start(load)))
            stack.callback(workers[-1].kill)
        limit_s = time.monotonic() + START_LIMIT_S
        for worker in workers:
            _receive(worker, limit_s)
        started_s, interrupted = time.monotonic(), False
        try:
            for worker in workers:
                _release(worker)
            on_start()
            # A worker speaks before the end only if it has failed.
            select.select([w.stdout for w in workers if w.stdout], [], [], load.duration_s)
        except KeyboardInterrupt:
            interrupted = True
        duration_s = min(time.monotonic() - started_s, load.duration_s)
        for worker in workers:
            if worker.stdin:
                worker.stdin.close()
        limit_s = time.monotonic() + STOP_LIMIT_S + _STOP_PER_WORKER_S * load.workers
        counts = [_receive(worker, limit_s) for worker in workers]
    products, cpu_s = (sum(count[key] for count in counts) for key in ("products", "cpu_s"))
    return Achieved(duration_s, products, cpu_s, interrupted)


def _start(load: Load) -> _Worker:
    arguments = (load.device, load.duration_s, load.workers, load.matrix_size)
    return subprocess.Popen(
        [sys.executable, "-m", "scalability_report.interference.worker", *map(str, arguments)],
        env={**os.environ, **dict.fromkeys(_THREAD_COUNTS, "1")},
        bufsize=0,
        # A worker ends when this pipe closes, which it does however this process ends.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _release(worker: _Worker) -> None:
    """Tell a worker to start multiplying."""
    if worker.stdin:
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(b"\n")


def _receive(worker: _Worker, limit_s: float) -> dict[str, Any]:
    """Return the worker's next message, or raise if it failed or is silent until `limit_s`.

    `limit_s` is a reading of `time.monotonic`.
    """
    pipe = worker.stdout
    if not pipe or not select.select([pipe], [], [], max(limit_s - time.monotonic(), 0))[0]:
        raise ScalabilityError(
            "A worker did not answer, so all were ended. Try fewer --workers, and check that the "
            "device works."
        )
    if not (line := pipe.readline()):
        raise ScalabilityError(
            f"A worker ended early with status {worker.wait()}, so all were ended. If memory ran "
            "out, lower --workers or --matrix-size."
        )
    message: dict[str, Any] = json.loads(line)
    if "error" in message:
        raise (InputError if message["input"] else ScalabilityError)(message["error"])
    return message
