"""Name a process so that another can tell whether it still runs, and count its cores."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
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
