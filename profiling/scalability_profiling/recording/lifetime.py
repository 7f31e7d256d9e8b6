"""Note when the process began and when it ends, so that a job's wall time covers all of it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.recording import publishing
from scalability_profiling.shared import processes
from scalability_profiling.shared.spool.handover import write_exit

#: The commands and modules that run torchrun's agent.
_AGENTS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}
#: They are among a command's first words, after the interpreter and its options.
_LEADING_WORDS = 5


@dataclass
class _Recording:
    """A recording of rank 0 whose end is still to be written. Times are `perf_counter_ns`."""

    folder: Path
    origin_ns: int
    pid: int
    closed_ns: int | None = None


class Lifetime:
    """Gives the process's start to its first recording, and its end to its last."""

    def __init__(self) -> None:
        self._recorded_in: int | None = None
        self._latest: _Recording | None = None

    def watch(self) -> None:
        """Write the end at exit. Exit handlers that are registered later run before this one."""
        if self._recorded_in is None:
            atexit.unregister(self.end)
            atexit.register(self.end)

    def describe_launch(self, origin_ns: int) -> dict[str, object]:
        """Return the fields of `Launch`, for a recording that counts from `origin_ns`."""
        env, agent = os.environ, _find_agent()
        restarts = _count("TORCHELASTIC_RESTART_COUNT")
        start_ns = None
        if self._recorded_in != os.getpid() and not _is_interactive():
            # torchrun takes seconds to start its first ranks, and those are paid for too.
            age_ns = processes.age_ns(agent[1] if agent and not restarts else os.getpid())
            if age_ns is not None:
                start_ns = min(time.perf_counter_ns() - age_ns - origin_ns, 0)
        slurm_id = env.get("SLURM_JOB_ID")
        return {
            "start_ns": start_ns,
            "agent": agent,
            "slurm_job": f"{env.get('SLURM_CLUSTER_NAME', '')}/{slurm_id}" if slurm_id else None,
            "requeues": _count("SLURM_RESTART_COUNT"),
            "torchrun_id": env.get("TORCHELASTIC_RUN_ID"),
            "restarts": restarts,
        }

    def opened(self, folder: Path, rank: int, origin_ns: int) -> None:
        """Note a new recording. The one before it ends where it was closed, or else here."""
        if self._latest:
            self._write(self._latest.closed_ns or origin_ns)
        self._recorded_in = os.getpid()
        if rank == 0:
            self._latest = _Recording(folder, origin_ns, os.getpid())

    def closed(self, folder: Path) -> None:
        """Note that the recording in this folder is over, though the process may work on."""
        if self._latest and self._latest.folder == folder:
            self._latest.closed_ns = time.perf_counter_ns()
            # A prompt may stay open for days, and multiprocessing runs no exit handlers.
            spawner = sys.modules.get("multiprocessing")
            if _is_interactive() or (spawner and spawner.parent_process()):
                self.end()

    def withdraw(self) -> None:
        """Let the next recording have the process's start, since the one so far was discarded."""
        self._recorded_in = None

    def end(self) -> None:
        """Write that the job ends now, and give its publisher a moment to pass that on."""
        if folder := self._write(time.perf_counter_ns()):
            with contextlib.suppress(Exception):
                publishing.await_published_exit(folder)

    def _write(self, end_ns: int) -> Path | None:
        latest, self._latest = self._latest, None
        if latest is None or latest.pid != os.getpid():
            return None
        write_exit(latest.folder, end_ns - latest.origin_ns)
        return latest.folder


current = Lifetime()


def _find_agent() -> tuple[str, int, int] | None:
    """Return the machine, process id and start of the parent process, if it is torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    parent = processes.identify(os.getppid())
    try:
        words = Path(f"/proc/{parent['pid']}/cmdline").read_text(errors="replace").split("\0")
    except OSError:
        return None
    names = {word.rpartition("/")[2] for word in words[:_LEADING_WORDS]}
    if parent["started"] is None or not names & _AGENTS:
        return None
    return parent["machine"], parent["pid"], parent["started"]


def _is_interactive() -> bool:
    """Return whether this is a prompt or a notebook, whose age says nothing of a job."""
    return hasattr(sys, "ps1") or "ipykernel.kernelapp" in sys.modules


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
