"""Note how much CPU time the rank has used, which shows whether ranks lack cores."""

from __future__ import annotations

import time

from scalability_profiling.shared.spool.writer import SpoolWriter

#: The time between readings is the job's age over this divisor.
_AGE_DIVISOR = 100


def follow_cpu_time(spool: SpoolWriter) -> None:
    """Record the process's CPU time now, and at growing intervals when the spool flushes."""
    due_ns = 0

    def read() -> None:
        nonlocal due_ns
        if (now_ns := spool.now_ns()) >= due_ns:
            due_ns = now_ns + now_ns // _AGE_DIVISOR
            spool.add(("cpu_times", now_ns, time.process_time_ns()))

    read()
    spool.before_flush.append(read)
