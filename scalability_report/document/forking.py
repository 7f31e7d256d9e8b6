"""Share work that only writes files among several processes."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable, Sequence


def run_all(tasks: Sequence[Callable[[], None]], processes: int) -> None:
    """A share whose process failed is done again here, so that its error is raised as usual."""
    count = max(min(processes, len(tasks)), 1)
    own, *shares = (tasks[first::count] for first in range(count))
    children = [
        multiprocessing.get_context("fork").Process(target=_run_quietly, args=(share,))
        for share in shares
    ]
    try:
        for child in children:
            child.start()
    except OSError:
        pass  # A login node may limit the number of processes.
    try:
        _run(own)
    finally:
        for child in children:
            if child.pid:
                child.join()
    for child, share in zip(children, shares, strict=True):
        if child.exitcode != 0:
            _run(share)


def _run(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def _run_quietly(tasks: Sequence[Callable[[], None]]) -> None:
    try:
        _run(tasks)
    except BaseException:
        sys.exit(1)
