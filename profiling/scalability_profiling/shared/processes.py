"""Name a process so that another can tell whether it still runs, and count its cores."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def identify(pid: int) -> dict[str, Any]:
    """Return what `is_alive` needs to find this process: its machine, pid and start time.

    The start time tells a process from a later one that was given its pid.
    """
    return {"machine": _machine(), "pid": pid, "started": _start_ticks(pid)}


def is_alive(identity: Mapping[str, Any]) -> bool | None:
    """Whether a process still runs. None if it belongs to another machine, boot or container."""
    if identity.get("machine") != _machine():
        return None
    if identity["started"] is not None:
        return bool(_start_ticks(identity["pid"]) == identity["started"])
    try:
        os.kill(identity["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def age_ns(pid: int) -> int | None:
    """Return how long ago a process began, to a clock tick. None if the system does not say."""
    ticks = _start_ticks(pid)
    if not ticks or not hasattr(time, "CLOCK_BOOTTIME"):  # Some sandboxes give 0 for every process.
        return None
    age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return age if age >= 0 else None


@functools.cache
def _machine() -> str:
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)


def _start_ticks(pid: int) -> int | None:
    """Return a process's start in clock ticks since boot, or None if /proc has no live one."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
