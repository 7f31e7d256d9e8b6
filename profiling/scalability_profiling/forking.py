"""Decide whether work may be shared among forked processes."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading

MAX_PROCESSES = 8


def forkable_cores() -> int:
    """1 where a fork is unsafe: on macOS, beside other threads, or in a daemon process."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return 1
    if multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
