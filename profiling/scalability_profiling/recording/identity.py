"""Agree on one id for a job attempt, without a collective and without waiting for a peer."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
import time
import uuid
from pathlib import Path

from scalability_profiling.launcher import Placement, initialised_distributed

#: Ranks that only the spool can bring together must start within this time of the first.
JOIN_WINDOW_S = 600.0

# Where the first of a group is set, the group names one launch on every node.
_LAUNCH_IDS = (
    ("TORCHELASTIC_RUN_ID",),
    (
        "SLURM_STEP_ID",
        "SLURM_JOB_ID",
        "SLURM_CLUSTER_NAME",
        "SLURM_RESTART_COUNT",
        "SLURM_JOB_START_TIME",
    ),
    ("OMPI_MCA_orte_precondition_transports",),
    ("FLUX_JOB_ID",),
    ("PALS_APID",),
)
_LAUNCH_HINTS = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "LSB_JOBID"),
    "SLURM_RESTART_COUNT",
)
# What torchrun's run id looks like when it is random; one that the user chose may be reused.
_RANDOM_RUN_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def agree_on_job_id(placement: Placement, experiment: str, spool: Path) -> str:
    """Return an id that every rank of this job attempt arrives at.

    It comes from the process group's store, or else from the launcher's variables and the spool.
    """
    if placement.world_size == 1:
        return _new_id()
    scope = _digest(experiment, placement.world_size, os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    dist = initialised_distributed()
    if dist and dist.get_backend() != "fake":  # Its store holds nothing.
        # The first proposal wins. Counting keeps a script's later recorders apart.
        store = dist.distributed_c10d._get_default_store()
        turn = store.add(f"scalability/{scope}/rank/{placement.rank}", 1)
        return str(store.compare_set(f"scalability/{scope}/id/{turn}", "", _new_id()).decode())
    return _id_from_launcher(placement, scope, spool)


def _id_from_launcher(placement: Placement, scope: str, spool: Path) -> str:
    launch = _launch_id()
    hints: list[object] = [os.environ.get(key) for key in _LAUNCH_HINTS]
    if placement.local_size == placement.world_size:
        # One agent started all ranks, and this file is in a folder that it made for the launch.
        hints.append(os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0])
    key = _digest(scope, launch or hints)
    # Variables repeat, between launches or between the recorders of one script. Each rank takes
    # the first turn that has no rank of its number yet.
    for turn in itertools.count():
        folder = spool / ".turns" / key / str(turn)
        job_id = _first_proposal(folder, f"job-{_digest(key, turn)}" if launch else _new_id())
        if not launch and time.time() - (folder / "id").stat().st_mtime > JOIN_WINDOW_S:
            continue
        try:
            (folder / str(placement.rank)).touch(exist_ok=False)
        except FileExistsError:
            continue
        return job_id
    raise AssertionError("unreachable")


def _launch_id() -> list[str | None]:
    """Return the values of the variables that name this launch on every node, if any are set."""
    return [
        os.environ.get(key)
        for keys in _LAUNCH_IDS
        if os.environ.get(keys[0])
        and (keys[0] != "TORCHELASTIC_RUN_ID" or _RANDOM_RUN_ID.fullmatch(os.environ[keys[0]]))
        for key in keys
    ]


def _first_proposal(folder: Path, job_id: str) -> str:
    """Propose `job_id` in the folder, and return the id that was proposed there first."""
    # A folder is renamed with its content in one step, and never over one that has content.
    if not folder.exists():
        draft = folder.with_name(uuid.uuid4().hex)
        draft.mkdir(parents=True)
        (draft / "id").write_text(job_id)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)
    return (folder / "id").read_text()


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:10]}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
