"""The first program on each rank: it sets the variables for `env://`, then executes `rank.sh`."""

from __future__ import annotations

import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.launcher import placement_from
from scalability_profiling.shared.opened import LIST_VARIABLE
from scalability_report.launch.attempts import Attempt, attempts_in, write_whole
from scalability_report.launch.inputs import changed_files

LOOPBACK = "127.0.0.1"
MEETING_WAIT_S = 600.0


def prepare(attempt: Attempt) -> dict[str, str]:
    """Check that the launcher started the planned job, and return this rank's environment."""
    facts, env = attempt.facts, dict(os.environ)
    by_torchrun = facts["launcher"] == "torchrun"
    place = placement_from(env if by_torchrun else {**env, "RANK": ""})
    if place.world_size is None:  # Some releases of PALS give none.
        place = replace(place, world_size=facts["workers"])
    if place.world_size != facts["workers"]:
        raise InputError(
            f"The launcher started a job of size {place.world_size}, not {facts['workers']}."
        )
    if facts["per_node"] and (place.local_size or 0) > facts["per_node"]:
        raise InputError(f"This node got {place.local_size} workers, not {facts['per_node']}.")
    if not Path(facts["directory"]).is_dir():
        raise InputError(_unseen(facts["directory"], "which is the working directory"))
    if place.rank == 0:
        _check_still_wanted(attempt)
        env[LIST_VARIABLE] = str(attempt.opened_file)
    one_node = place.local_size == place.world_size
    if one_node:  # gloo would otherwise need the machine's name to resolve.
        env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if by_torchrun:
        return env
    host, port = _meeting_point(attempt, place.rank)
    env.setdefault("MASTER_ADDR", LOOPBACK if one_node else host)
    env.setdefault("MASTER_PORT", port)
    env.update(
        RANK=str(place.rank), LOCAL_RANK=str(place.local_rank), WORLD_SIZE=str(place.world_size)
    )
    if place.local_size:
        env["LOCAL_WORLD_SIZE"] = str(place.local_size)
    if "SLURM_NODEID" in env and facts["launcher"] == "slurm":
        env["GROUP_RANK"] = env["NODE_RANK"] = env["SLURM_NODEID"]
    return env


def _check_still_wanted(attempt: Attempt) -> None:
    """Raise an InputError if the attempt was replaced or its files changed while it was queued."""
    if attempts_in(attempt.folder.parent)[-1] != attempt:
        raise InputError("A later attempt has replaced this job.")
    if not attempt.facts["accept_changes"] and (
        changed := changed_files(attempt.facts["files"], Path(attempt.facts["directory"]))
    ):
        raise InputError(
            f"{changed[0]} changed after the study began, so this job would not match the others. "
            "Undo the edit, or add --accept-changes, and run the study again."
        )


def _meeting_point(attempt: Attempt, rank: int) -> list[str]:
    """Return the rendezvous host and port, which rank 0 writes to a file for the others.

    Only rank 0 can know which port is free on its node.
    """
    path = attempt.folder / f"rendezvous-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    if rank == 0:
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            write_whole(path, f"{socket.gethostname()} {probe.getsockname()[1]}")
    deadline = time.monotonic() + MEETING_WAIT_S
    # A listing, because NFS remembers for a minute that a name was not there.
    while path not in attempt.folder.iterdir():
        if time.monotonic() > deadline:
            raise ScalabilityError(f"Rank 0 did not write {path}. All nodes must share it.")
        time.sleep(0.1)
    return path.read_text().split()


def _unseen(folder: str, role: str) -> str:
    return (
        f"This node does not see {folder}, {role}. Put it on a shared file system and, in a "
        "container, bind it at the same path."
    )


def main(folder: str) -> None:
    attempt = Attempt(Path(folder))
    try:
        if not attempt.folder.is_dir():
            raise InputError(_unseen(folder, "which is in --out"))
        if not os.access(attempt.folder, os.W_OK):
            raise InputError(f"The ranks may not write {folder}. In a container, bind it writable.")
        env = prepare(attempt)
    except ScalabilityError as error:
        sys.exit(f"scalability: {error}")
    os.execve("/bin/sh", ["sh", str(attempt.rank_script)], env)


if __name__ == "__main__":
    main(sys.argv[1])
