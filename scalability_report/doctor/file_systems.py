"""Check that locks work where the store lies, and that all nodes see the spool."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.shared.wording import counted
from scalability_report.doctor.capability import Capability

MOUNTS = Path("/proc/self/mounts")
_NETWORK_KINDS = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|(fuse\.)?(ceph|glusterfs|daos)|wekafs|panfs|cifs|smb3|dvs|virtiofs"
)
#: With these options a lock is granted, but other nodes do not learn of it.
_NODE_LOCKS = ("localflock", "nolock", "local_lock=all", "local_lock=posix")
_SRUN_WAIT_S = 60


@dataclass(frozen=True)
class Mount:
    """The file system that holds a folder."""

    kind: str
    options: tuple[str, ...]


def check_locks(folder: Path) -> Capability:
    """Check the locks that SQLite needs, in the folder of a store."""
    folder, mount = nearest_existing(folder), _mount_of(folder)
    remedy = "Use an MLflow server, or keep the store on a disk with locks, such as your home's."
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return Capability("Locks", False, f"{folder} gives none ({error.strerror})", remedy)
    if mount and (option := next((one for one in mount.options if one in _NODE_LOCKS), None)):
        found = f"{folder} is mounted with {option}, so a lock holds on one node only"
        remedy += " Or let one node alone publish, as `study` and `sync` do."
        return Capability("Locks", False, found, remedy)
    return Capability("Locks", True, f"they work in {folder}")


def check_sharing(spool: Path) -> Capability:
    """Check that other nodes see the spool: by trying in an allocation, else by its file system."""
    folder, mount = nearest_existing(spool), _mount_of(spool)
    remedy = "Put SCALABILITY_SPOOL and a study's --out on a file system that all nodes share."
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    in_step = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"  # Then every rank would try.
    if nodes.isdecimal() and int(nodes) > 1 and not in_step:
        seeing = _count_nodes_that_see(folder, int(nodes))
        if seeing is not None:
            found = f"{seeing} of this allocation's {counted(int(nodes), 'node')} see {folder}"
            ok = seeing == int(nodes)
            return Capability("Sharing", ok, found, None if ok else remedy)
    if mount and _NETWORK_KINDS.fullmatch(mount.kind):
        return Capability("Sharing", True, f"{folder} is on {mount.kind}, a network file system")
    found = f"{folder} is on {mount.kind if mount else 'a disk'}, which other nodes may not see"
    if any(map(shutil.which, ("sbatch", "qsub"))) or os.environ.get("PBS_NODEFILE"):
        return Capability("Sharing", False, found, remedy)
    return Capability("Sharing", True, f"{found}; jobs on this machine do not mind")


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _count_nodes_that_see(folder: Path, nodes: int) -> int | None:
    """Return how many nodes find a new file in the folder, or None if srun cannot tell."""
    step = ["srun", "--overlap", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    look = ["/bin/sh", "-c", 'if test -e "$0"; then echo seen; else echo missing; fi']
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".scalability-") as probe:
            command = [*step, *look, probe.name]
            answers = subprocess.check_output(command, text=True, timeout=_SRUN_WAIT_S).split()
    except (OSError, subprocess.SubprocessError):
        return None
    return answers.count("seen")


def _mount_of(folder: Path) -> Mount | None:
    """Return the innermost and latest mount above a folder, where the system lists them."""
    try:
        rows = [line.split() for line in MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return None
    # The list writes a space as \040.
    mounts = {Path(row[1].replace(r"\040", " ")): row for row in rows}
    path = folder.resolve()
    row = next((mounts[above] for above in (path, *path.parents) if above in mounts), None)
    return Mount(row[2], tuple(row[3].split(","))) if row else None
