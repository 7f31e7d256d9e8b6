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
        with contextlib.suppress(OSError, BrokenProcessPool), contextlib.ExitStack() as stack:
            fork = multiprocessing.get_context("fork")
            pool = ProcessPoolExecutor(workers, fork, _inherit, (function, items))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(_work_on, range(len(items)))
            if meanwhile:
                meanwhile()
            for result in results:
                done += 1
                yield result
    yield from map(function, items[done:])


def _inherit(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    gc.disable()  # Parsing makes many lists and no cycles, and the worker soon ends.
    _inherited[:] = function, items
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """End a worker whose parent was killed, since it would wait for more work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work_on(index: int) -> Any:
    function, items = _inherited
    return function(items[index])
