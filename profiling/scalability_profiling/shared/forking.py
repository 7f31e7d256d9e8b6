"""Share work among forked processes."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PROCESSES = 8

#: In a worker, the function and the items that it inherited.
_inherited: list[Any] = []


def forkable_cores() -> int:
    """Return how many processes to fork: 1 on macOS or beside other threads, where it is unsafe."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES)


def forked_map(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[Result]:
    """Yield the function's result for each item, in order, from up to so many processes.

    They are forked, so the caller's script needs no main guard, and only results are pickled. If
    they cannot start, as on a login node, or one is killed, the rest is done in this process.
    """
    done, workers = 0, min(processes, len(items))
    if workers > 1 and not multiprocessing.current_process().daemon:
        with contextlib.suppress(OSError, BrokenProcessPool), contextlib.ExitStack() as stack:
            fork = multiprocessing.get_context("fork")
            pool = ProcessPoolExecutor(workers, fork, _inherit, (function, items))
            stack.callback(pool.shutdown, cancel_futures=True)
            for result in pool.map(_work_on, range(len(items))):
                done += 1
                yield result
    yield from map(function, items[done:])


def _inherit(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    gc.disable()  # Parsing makes many lists and no cycles, and the worker soon ends.
    _inherited[:] = function, items


def _work_on(index: int) -> Any:
    function, items = _inherited
    return function(items[index])
