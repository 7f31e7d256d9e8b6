"""Start the job's publisher, and give it a bounded time to finish."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

from scalability_profiling.shared import processes
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.schema import FINISHED, RUNNING
from scalability_profiling.shared.spool.handover import read_state, write_state

#: How long a rank waits for the publisher at its end, and how often it looks.
EXIT_WAIT_S, _POLL_INTERVAL_S = 13.0, 0.05
#: Of that wait, how much may come before a failed script's traceback. The rest comes after it.
TRACEBACK_WAIT_S = 2.0
#: How long rank 0 waits at its exit for the publisher to set one tag.
EXIT_TAG_WAIT_S = 1.0

_PUBLISHER_NEEDS = ("mlflow", "msgspec", "pyarrow")

_log = get_logger()


def publishing_is_on() -> bool:
    return why_not_publishing() is None


def why_not_publishing() -> str | None:
    """Return why no publisher is started here, as a clause, or None if one is."""
    if _setting() in ("0", "false", "no", "off", "later"):
        return "SCALABILITY_PUBLISH is off"
    if lacking := [name for name in _PUBLISHER_NEEDS if not importlib.util.find_spec(name)]:
        return f"this Python has no {lacking[0]}"
    return None


def is_published_later() -> bool:
    """Return whether the job's starter, such as a study, publishes it, so the user need not."""
    return _setting() == "later"


def _setting() -> str:
    return os.environ.get("SCALABILITY_PUBLISH", "").lower()


def start_publisher(job_folder: Path, tracking_uri: str) -> None:
    """Start the process that copies the job's spool to MLflow."""
    # It runs in the job's folder, where none of the user's modules can shadow a library.
    search = []
    for entry in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        with contextlib.suppress(OSError):  # It is relative, and the working directory is gone.
            search.append(str(Path(entry).resolve()))
    search.append(str(Path(__file__).parents[2]))
    process = subprocess.Popen(
        [sys.executable, "-m", "scalability_profiling.outside.publisher", str(job_folder)],
        cwd=job_folder,
        env={
            "MLFLOW_DISABLE_TELEMETRY": "true",
            **os.environ,
            "MLFLOW_TRACKING_URI": tracking_uri,  # Not an argument, which any user could list.
            "PYTHONPATH": os.pathsep.join(search),
            "OMP_NUM_THREADS": "1",
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # It must outlive a signal to the job, to record that the job was killed.
        start_new_session=True,
    )
    write_state(job_folder, process=processes.identify(process.pid))
    threading.Thread(target=process.wait, name="scalability-publisher", daemon=True).start()


def await_publisher(job_folder: Path, tracking_uri: str, status: str, *, announce: bool) -> None:
    """Wait up to `EXIT_WAIT_S` for the publisher. With `announce`, warn if it is not done.

    Ranks on its node wait so that a scheduler does not end it with the last of them.
    """
    deadline = time.monotonic() + EXIT_WAIT_S
    unwinding = status != FINISHED and threading.main_thread().is_alive()
    if not unwinding:
        _await(job_folder, tracking_uri, status, deadline, announce)
    elif not _await(job_folder, tracking_uri, status, time.monotonic() + TRACEBACK_WAIT_S, False):
        atexit.register(_await, job_folder, tracking_uri, status, deadline, announce)


def _await(
    job_folder: Path, tracking_uri: str, status: str, deadline: float, announce: bool
) -> bool:
    """Return whether the publisher has done what this rank waits for."""
    while True:
        alive = processes.is_alive(read_state(job_folder).get("process", {}))
        state = read_state(job_folder)
        # After a failure peers may be stuck, and only our exit lets the launcher end them.
        told = status != FINISHED and state.get("status", RUNNING) != RUNNING
        if state.get("complete") or told:
            return True
        if not alive or time.monotonic() > deadline:
            break
        time.sleep(_POLL_INTERVAL_S)
    if announce:
        if state.get("status") == RUNNING and alive and "error" not in state:
            cause = "other ranks may still be running, and the publisher goes on"
        else:
            cause = state.get("error") or (
                "the publisher is still working" if alive else "no publisher is running"
            )
        announce_sync(job_folder, tracking_uri, f"is not complete in MLflow yet ({cause})")
    return False


def await_published_exit(job_folder: Path) -> None:
    """Wait briefly for a publisher that has done all else to publish the process's end."""
    deadline = time.monotonic() + EXIT_TAG_WAIT_S
    while time.monotonic() < deadline:
        state = read_state(job_folder)
        if not (state.get("awaits_exit") and processes.is_alive(state.get("process", {}))):
            return
        time.sleep(_POLL_INTERVAL_S)


def announce_sync(job_folder: Path, tracking_uri: str, condition: str) -> None:
    """Warn that the run is not published because of `condition`, and give the command for it."""
    command = ["scalability", "sync", str(job_folder), "--tracking-uri", redact(tracking_uri)]
    _log.warning(
        "scalability: the run is safe on disk, but %s. To publish it, run:\n  %s",
        condition,
        shlex.join(command),
    )
