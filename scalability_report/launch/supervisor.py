"""Run one local job, end all that it started, and write down how it ended.

It stops the job when standard input closes, which happens even if the study is killed outright.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from scalability_report.launch.attempts import INTERRUPTED, TIMED_OUT, Attempt, write_whole

#: The seconds after SIGTERM at which processes are killed, and at which the wait for them ends.
GRACE_S, _GIVE_UP_S = 5.0, 30.0
_HEARTBEAT_S = 30.0
_PR_SET_CHILD_SUBREAPER = 36
_VM_STATISTICS = Path("/proc/vmstat")


def supervise(attempt: Attempt, command: list[str]) -> None:
    """Run `command` until it ends, times out or is stopped, and write the attempt's ending."""
    if sys.platform == "linux":
        # torchrun gives each worker a session of its own. This way orphans stay our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: stops.append(received))
    oom_kills = _count_oom_kills()
    began = beat = time.monotonic()
    job = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=attempt.facts["directory"])
    try:
        ending = None
        while job.poll() is None and ending is None:
            now = time.monotonic()
            if stops or select.select([0], [], [], 0.1)[0]:
                ending = INTERRUPTED
            elif now - began > (attempt.facts["timeout_s"] or float("inf")):
                ending = TIMED_OUT
            elif now - beat > _HEARTBEAT_S:  # Show other machines that the job is alive.
                beat = now
                with contextlib.suppress(OSError):
                    os.utime(attempt.facts_file)
        seconds = time.monotonic() - began
    finally:
        _end_all(job)
    if _count_oom_kills() > oom_kills:
        attempt.oom_kill_file.touch()
    write_whole(attempt.ending_file, f"{ending or job.returncode} {seconds:.1f}\n")


def _count_oom_kills() -> int:
    """Return how many processes Linux has killed for memory, which their output never shows."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        return int(dict(map(str.split, _VM_STATISTICS.read_text().splitlines()))["oom_kill"])
    return 0


def _end_all(job: subprocess.Popen[bytes]) -> None:
    job.terminate()  # Only the launcher can end ranks on other machines.
    _send(signal.SIGTERM, [pid for pid in _descendants() if pid != job.pid])
    began = time.monotonic()
    while (job.poll() is None or _descendants()) and time.monotonic() < began + _GIVE_UP_S:
        if time.monotonic() > began + GRACE_S:
            job.kill()
            _send(signal.SIGKILL, _descendants())
        time.sleep(0.05)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _send(number: int, pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(folder.name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


if __name__ == "__main__":
    supervise(Attempt(Path(sys.argv[1])), sys.argv[2:])
