"""Start the ranks of one launch, wait for them, and leave none running."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from scalability_profiling.errors import ScalabilityError
from scalability_report.verification.timings import timings_file

T = TypeVar("T")

#: A launch takes some 20 s. The rest is for loading torch from a cold network file system.
LAUNCH_LIMIT_S = 180.0
#: A process that is stuck in a driver outlives SIGKILL, and must not keep the command from ending.
KILL_LIMIT_S = 10.0
POLL_INTERVAL_S = 0.1

#: What describes the user's own job. Other launchers' variables can stay, since the recorder
#: prefers RANK and WORLD_SIZE, which every rank is given.
_DROPPED_PREFIXES = ("SCALABILITY_", "MLFLOW_", "TORCHELASTIC_", "MASTER_", "NCCL_COMM_ID")

_Rank = subprocess.Popen[bytes]


def run_ranks(launch: str, world_size: int, folder: Path, result_type: type[T]) -> list[T]:
    """Run a launch in `folder`, which is created, and return each rank's timings.

    Raises:
        ScalabilityError: If a rank fails or does not finish in time. All ranks are ended first.
    """
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        ranks = []
        for number in range(world_size):
            ranks.append(_start(launch, number, world_size, folder))
            stack.callback(_end, ranks[-1])
        _wait(ranks, folder)
    files = [timings_file(folder, number) for number in range(world_size)]
    return [msgspec.json.decode(file.read_bytes(), type=result_type) for file in files]


def _start(launch: str, number: int, world_size: int, folder: Path) -> _Rank:
    with _errors_file(folder, number).open("wb") as errors:
        return subprocess.Popen(
            [sys.executable, "-m", "scalability_report.verification.rank", launch],
            cwd=folder,
            env=_environment(number, world_size, folder),
            stdin=subprocess.PIPE,  # A rank exits when this closes.
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends the ranks.
        )


def _environment(number: int, world_size: int, folder: Path) -> dict[str, str]:
    """Return the user's environment, made to describe one rank of a job on loopback."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(_DROPPED_PREFIXES)
    }
    # The rank runs in another directory, and must still import these very packages.
    search = [*filter(None, kept.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    return {
        **kept,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in search),
        "RANK": str(number),
        "LOCAL_RANK": str(number),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "SCALABILITY_PUBLISH": "later",  # As "0", but without advice on how to publish.
        "TMPDIR": str(folder),
    }


def _wait(ranks: list[_Rank], folder: Path) -> None:
    """Return when all ranks have succeeded, and raise as soon as one has not."""
    deadline_s = time.monotonic() + LAUNCH_LIMIT_S
    while time.monotonic() < deadline_s:
        statuses = [rank.poll() for rank in ranks]
        for number, status in enumerate(statuses):
            if status:
                ending = f"with status {status}" if status > 0 else f"on signal {-status}"
                cause = _last_error(_errors_file(folder, number))
                raise ScalabilityError(f"rank {number} ended {ending} ({cause})")
        if None not in statuses:
            return
        time.sleep(POLL_INTERVAL_S)
    raise ScalabilityError(f"the ranks had not finished after {LAUNCH_LIMIT_S:g} s")


def _end(rank: _Rank) -> None:
    rank.kill()
    if rank.stdin:
        rank.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        rank.wait(KILL_LIMIT_S)


def _errors_file(folder: Path, number: int) -> Path:
    return folder / f"errors-{number}.txt"


def _last_error(file: Path) -> str:
    """Return the last line that names an error, since warnings at exit may follow a traceback."""
    lines = file.read_text(errors="replace").strip().splitlines() or ["no message"]
    return next((line for line in reversed(lines) if "Error:" in line), lines[-1]).strip()
