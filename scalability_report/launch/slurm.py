"""Submit and cancel SLURM jobs, and read the queue."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.masking import known_secrets, mask
from scalability_report.launch.attempts import parse_receipt
from scalability_report.launch.commands import clean_environment

_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)
# A filter would hide our jobs, and an allocation that we run in would shape the new ones.
_HARMFUL = re.compile(
    r"S(QUEUE|CANCEL)_\w+|SBATCH_(ARRAY_INX|WAIT|REQUEUE|CLUSTERS)"
    r"|SLURM_(?!CONF|JWT|CLUSTERS$|ACCOUNT$|MPI_TYPE$|HINT$)\w+"
)
#: Reasons that waiting does not end: a request outside a limit, a spent budget, and a hold.
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit|M(in|ax)Nodes)|BadConstraints|MaxMemPerLimit|QOSMin\w+"
    r"|\w*Max\w*Per(Job|Node)\w*|Invalid(QOS|Account)|(QOS|Account)NotAllowed"
    r"|\w+Grp(\w*(?<!Run)Minutes(Limit)?|WallLimit)|DependencyNeverSatisfied|ReservationDeleted"
    r"|DeadLine|JobHeld(Admin|User)|JobHoldMaxRequeue|.*requeued.held"
)
#: sbatch names the limit on a line of its own. Older releases give only the general sentence.
_LIMIT_NAME = re.compile(r"\b(QOS|Assoc|Max)[A-Z]\w+")
_GENERAL_LIMIT = "job submit limit"
_JUST_ENDED_S = 5
_EXPORT = re.compile(r"""^#SBATCH.*\s--export[= ]["']?([^\s"']+)""", re.MULTILINE)
_GPU_VARIABLES = {f"SBATCH_{name}" for name in ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK")}
_VARIABLE_OF = {"TIME": "TIMELIMIT"}
_ANSWER_WAIT_S = 300
#: The variables in which an allocation's options are repeated. Of two, the later counts.
_OPTION_VARIABLES = {
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_ON_NODE": "gpus-per-node",
}


class QueueError(ScalabilityError):
    """SLURM did not answer, so nothing is known about the jobs."""


@dataclass(frozen=True)
class QueuedJob:
    """One job as squeue lists it."""

    id: str
    name: str
    state: str
    #: In seconds since 1970.
    ended_s: int
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED  # A state that we do not know may still run.

    @property
    def has_just_ended(self) -> bool:
        return not self.is_active and time.time() - self.ended_s < _JUST_ENDED_S

    @property
    def is_stuck(self) -> bool:
        """Whether SLURM keeps the job pending until somebody changes something."""
        return self.state == "PENDING" and bool(_NEVER_STARTS.fullmatch(self.reason))


def check_slurm() -> None:
    """Raise an InputError if SLURM's commands are not on PATH."""
    for program in ("sbatch", "squeue", "scancel"):
        if shutil.which(program) is None:
            raise InputError(
                f"{program} is not on PATH. Run this on the cluster's login node; --dry-run shows "
                "the scripts anywhere."
            )


def read_queue() -> list[QueuedJob]:
    """Return the user's jobs, including those that ended in the last few minutes."""
    listed = _squeue("--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%e|%r|%j")
    rows = [line.strip().split("|", 4) for line in listed.splitlines() if line.count("|") > 3]
    return [
        QueuedJob(number, name, state, int(ended) if ended.isdecimal() else 0, reason)
        for number, state, ended, reason, name in rows
    ]


def _squeue(*options: str) -> str:
    """Return squeue's output. Raises a ScalabilityError if it is missing or does not answer."""
    check_slurm()
    try:
        done = subprocess.run(
            ["squeue", "--noheader", *options],
            env={**_environment(), "SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_WAIT_S,
            check=False,
        )
        fault = (done.stderr.strip() or "no message") if done.returncode else None
    except subprocess.TimeoutExpired:
        fault = "no answer"
    if fault:
        raise QueueError(
            f"squeue failed ({fault}), so it is not known which jobs are queued. Run this again "
            "when SLURM answers."
        )
    return done.stdout


def allocation_requests() -> dict[str, str]:
    """Return by name the options that give the size of the allocation that we run in.

    salloc puts --gres into no variable, and SLURM_GPUS_ON_NODE exists only in a batch script or a
    step. So squeue is asked for that option.
    """
    env = os.environ
    options = {name: env[held] for held, name in _OPTION_VARIABLES.items() if held in env}
    if "gpus-per-node" not in options:
        with contextlib.suppress(ScalabilityError):  # A node need not have squeue.
            gres = _squeue(f"--jobs={env['SLURM_JOB_ID']}", "--Format=tres-per-node:500")
            options["gres"] = gres.strip()
    return options


def allocation_end_s() -> float | None:
    """Return when the allocation that we run in ends, in seconds since 1970, if SLURM says."""
    with contextlib.suppress(ScalabilityError):  # A node need not have squeue.
        for entry in read_queue():
            if entry.id == os.environ.get("SLURM_JOB_ID"):
                return entry.ended_s or None
    stated = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(stated) if stated.isdecimal() else None


def may_be_submit_limit(refusal: str) -> bool:
    """Return whether sbatch may have refused a job for the number of jobs in the queue."""
    named = _LIMIT_NAME.search(refusal)
    return "Submit" in named[0] if named else _GENERAL_LIMIT in refusal


def submit(
    script: Path,
    options: Sequence[str],
    receipt: Path,
    lock: int,
    variables: Mapping[str, str] | None = None,
) -> str | None:
    """Submit a script, and return sbatch's error message if it is refused.

    `options` are those of the script's #SBATCH lines. sbatch writes the receipt and holds the lock
    by itself, so it does not matter when we die.
    """
    names = [option[2:].partition("=")[0].replace("-", "_").upper() for option in options]
    # These variables would win over the script's lines.
    rivals = {f"SBATCH_{_VARIABLE_OF.get(name, name)}" for name in names}
    if rivals & _GPU_VARIABLES:
        rivals |= _GPU_VARIABLES
    env = {name: value for name, value in _environment().items() if name not in rivals}
    with receipt.open("wb") as output:
        process = subprocess.Popen(
            ["sbatch", "--parsable", *_export_option(script, env, variables or {}), str(script)],
            env={**env, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            pass_fds=[lock],
            start_new_session=True,
        )
        complaint = process.communicate()[1].decode(errors="replace")
    if process.returncode == 0 or parse_receipt(receipt.read_text(errors="replace")):
        return None
    complaint = mask(complaint, known_secrets())
    return " ".join(complaint.split()) or f"sbatch exited with {process.returncode}"


def _export_option(script: Path, env: Mapping[str, str], names: Collection[str]) -> list[str]:
    """Return the option that lets these variables through, if the user's --export would not."""
    stated = _EXPORT.findall(script.read_text(errors="replace"))
    chosen = (env.get("SBATCH_EXPORT") or (stated[-1] if stated else "ALL")).split(",")
    if not names or chosen[0].upper() == "ALL":
        return []
    kept = [entry for entry in chosen if entry.upper() not in ("NONE", "NIL")]
    return [f"--export={','.join([*kept, *names])}"]


def cancel_if_pending(entries: Sequence[QueuedJob]) -> None:
    if ids := [entry.id for entry in entries if entry.state == "PENDING"]:
        command = ["scancel", "--state=PENDING", *ids]
        subprocess.run(command, env=_environment(), capture_output=True, check=False)


def _environment() -> dict[str, str]:
    return {k: v for k, v in clean_environment().items() if not _HARMFUL.fullmatch(k)}
