"""Find this process's rank, from the process group or the launcher's variables."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from scalability_profiling.errors import InputError

__all__ = [
    "get_local_rank_from_launcher",
    "get_world_rank_from_launcher",
    "get_world_size_from_launcher",
]


class LauncherError(InputError):
    """The launcher's variables are unusable. Its two arguments are the cause and the remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


@dataclass(frozen=True)
class Placement:
    """A process's place in its job. A size is None where the launcher does not give it."""

    launcher: str = "none"
    rank: int = 0
    local_rank: int = 0
    world_size: int | None = 1
    local_size: int | None = 1


@dataclass(frozen=True)
class _Family:
    """The names of the environment variables that one kind of launcher sets."""

    name: str
    rank: str
    local_rank: str
    world_size: str
    local_sizes: tuple[str, ...] = ()
    needs_size: bool = False


def _prefixed(name: str, prefix: str) -> _Family:
    return _Family(
        name, f"{prefix}RANK", f"{prefix}LOCAL_RANK", f"{prefix}SIZE", (f"{prefix}LOCAL_SIZE",)
    )


# Inner launchers first: torchrun's workers inside srun all inherit one SLURM_PROCID.
_FAMILIES = (
    # RANK alone is too common a name to mean that a launcher set it.
    _Family(
        "torchrun",
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
        needs_size=True,
    ),
    _prefixed("horovod", "HOROVOD_"),
    _prefixed("openmpi", "OMPI_COMM_WORLD_"),
    _prefixed("mvapich", "MV2_COMM_WORLD_"),
    _prefixed("jsrun", "JSM_NAMESPACE_"),
    _Family("flux", "FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE"),
    _Family("pals", "PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_SIZE", ("PALS_LOCAL_SIZE",)),
    _Family("mpich", "PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", ("MPI_LOCALNRANKS",)),
    # An sbatch script has SLURM_PROCID=0 but no step, and is one process.
    _Family("slurm", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", needs_size=True),
)


def get_world_rank_from_launcher() -> int:
    """Return this process's rank in the job, or 0 without a launcher."""
    return detect_placement().rank


def get_local_rank_from_launcher() -> int:
    """Return this process's rank on its node, or 0 without a launcher."""
    return detect_placement().local_rank


def get_world_size_from_launcher() -> int:
    """Return the number of ranks in the job, or 1 without a launcher."""
    return require_world_size(detect_placement())


def rank_and_size() -> tuple[int, int]:
    """Return the rank and world size, guessing if the launcher's variables are wrong or missing."""
    if dist := initialised_distributed():
        return dist.get_rank(), dist.get_world_size()
    try:
        placement = placement_from(os.environ)
    except InputError:
        return 0, 1
    return placement.rank, placement.world_size or placement.rank + 1


def require_world_size(placement: Placement) -> int:
    """Return the number of ranks. Raises InputError if the launcher did not give it."""
    if placement.world_size is None:
        raise LauncherError(
            f"The launcher ({placement.launcher}) gives this process a rank but not the number of "
            "ranks",
            "Initialise the process group first, or export RANK, LOCAL_RANK and WORLD_SIZE.",
        )
    return placement.world_size


def initialised_distributed() -> Any:
    """Return `torch.distributed` if it has a process group, else None. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def detect_placement() -> Placement:
    """Return this process's place in its job. A process group overrules the launcher."""
    dist = initialised_distributed()
    if dist is None:
        return placement_from(os.environ)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    try:
        launched = placement_from(os.environ)
    except InputError:
        launched = Placement()
    # A process group has no local rank. The launcher's holds only if it started these very ranks.
    if launched.rank == rank and launched.world_size in (world_size, None):
        return replace(launched, world_size=world_size)
    local_rank = os.environ.get("LOCAL_RANK", "")
    return Placement(
        "process group", rank, int(local_rank) if local_rank.isdecimal() else rank, world_size, None
    )


def placement_from(env: Mapping[str, str]) -> Placement:
    """Read all values from the first launcher whose variables are set."""
    for family in _FAMILIES:
        if not env.get(family.rank) or (family.needs_size and not env.get(family.world_size)):
            continue
        rank = _integer(env, family.rank) or 0
        # Cray's srun gives PALS a rank and often no size. In a step, SLURM's variables hold.
        in_step = env.get("SLURM_STEP_NUM_TASKS") and env.get("SLURM_PROCID") == str(rank)
        if family.name == "pals" and in_step:
            continue
        world_size = _integer(env, family.world_size)
        local_rank = _integer(env, family.local_rank)
        local_size = next((_integer(env, key) for key in family.local_sizes if env.get(key)), None)
        # Cray's PALS leaves the size to PMI, and srun's PMI leaves the local rank to SLURM.
        if family.name == "pals" and world_size is None and _integer(env, "PMI_RANK") == rank:
            world_size = _integer(env, "PMI_SIZE")
        by_srun = family.name == "mpich" and env.get("SLURM_PROCID") == str(rank)
        if family.name == "slurm" or (by_srun and local_rank is None):
            local_rank = _integer(env, "SLURM_LOCALID")
            local_size = _slurm_local_size(env)
        if world_size is not None and rank >= world_size:
            raise LauncherError(
                f"{family.rank}={rank} does not fit {family.world_size}={world_size}",
                "Unset these variables, or correct them.",
            )
        return Placement(_name(family, env), rank, local_rank or 0, world_size, local_size)
    return Placement()


def _name(family: _Family, env: Mapping[str, str]) -> str:
    """Return the name of the launcher that really started this process.

    Job scripts copy their launcher's values to the variables that torchrun would set.
    """
    if family.name == "torchrun" and "TORCHELASTIC_RUN_ID" not in env:
        for outer in _FAMILIES[1:]:
            size = env.get(outer.world_size)
            if (env.get(outer.rank), size) == (env[family.rank], env[family.world_size]):
                return outer.name
    return family.name


def _integer(env: Mapping[str, str], key: str) -> int | None:
    text = env.get(key, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise LauncherError(f"{key}={text!r} is not a whole number", "Unset it, or correct it.")
    return int(text)


def _slurm_local_size(env: Mapping[str, str]) -> int | None:
    """Return this node's number of tasks, from SLURM's list such as `2(x3),1`."""
    node = _integer(env, "SLURM_NODEID") or 0
    listed = env.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None
