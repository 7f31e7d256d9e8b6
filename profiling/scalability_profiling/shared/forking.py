"""Share work among forked processes.

The standard library's pools can hang when Ctrl-C comes while they start or stop, or when a worker
is killed while it sends. Here each worker has its own pipe, and is killed and not waited for.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from scalability_profiling.errors import ScalabilityError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PROCESSES = 8


def forkable_cores() -> int:
    """Return how many processes to fork: 1 on macOS or beside other threads, where it is unsafe."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES)


def forked_map(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    processes: int,
    meanwhile: Callable[[], object] | None = None,
) -> Iterator[Result]:
    """Yield the function's result for each item, in order, from up to so many processes.

    They are forked, so the caller's script needs no main guard, and only results are pickled. If
    they cannot start, as on a login node, or one is killed, the rest is done in this process.
    `meanwhile` is optional work for this process, such as imports, and is done only beside others.
    """
    done, workers = 0, min(processes, len(items))
    is_parallel = workers > 1 or (meanwhile is not None and workers and processes > 1)
    if is_parallel and not multiprocessing.current_process().daemon:
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
            pipes = [_start_worker(function, items, first, stack) for first in range(workers)]
            if meanwhile:
                meanwhile()
            for result, error in _gather(pipes, len(items)):
                if error:
                    raise error
                done += 1
                yield result
    yield from map(function, items[done:])


def _start_worker(
    function: Callable[[Any], Any], items: Sequence[Any], first: int, stack: contextlib.ExitStack
) -> Connection:
    """Fork a worker that begins with item `first` and is killed when `stack` closes."""
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(
        target=_work, args=(function, items, first, theirs), daemon=True
    )
    # The worker inherits this mask, so that Ctrl-C is the parent's alone to answer.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with theirs:
            worker.start()
        stack.enter_context(ours)
        stack.callback(worker.join)
        stack.callback(worker.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return ours


def _gather(pipes: list[Connection], count: int) -> Iterator[tuple[Any, ScalabilityError | None]]:
    """Keep the workers busy, and yield their answers in order. Raises EOFError if one has ended."""
    waiting = iter(range(len(pipes), count))
    answers: dict[int, tuple[Any, ScalabilityError | None]] = {}
    for wanted in range(count):
        while wanted not in answers:
            ready = wait(pipes)
            for pipe in filter(ready.__contains__, pipes):
                if (following := next(waiting, None)) is not None:
                    pipe.send(following)
                index, answer = pipe.recv()
                answers[index] = answer
        yield answers.pop(wanted)


def _work(
    function: Callable[[Any], Any], items: Sequence[Any], index: int, pipe: Connection
) -> None:
    """Answer for one item after another. The parent meets an unexpected error again by itself."""
    gc.disable()  # Parsing makes many lists and no cycles, and the worker soon ends.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(Exception):
        while True:
            try:
                pipe.send((index, (function(items[index]), None)))
            except ScalabilityError as error:
                pipe.send((index, (None, error)))
            index = pipe.recv()


def _end_with_parent() -> None:
    """End a worker whose parent was killed, since it would wait for more work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
