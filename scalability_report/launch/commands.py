"""Build the command and the script that each rank of a job runs."""

from __future__ import annotations

import os
import re
import shlex
import sys

from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.hiding import Hider
from scalability_report.launch.spec import LATE_MARK, PlannedJob, Spec

RANK_MODULE = "scalability_report.launch.rank"
_LATE_VALUE = re.compile(f"{LATE_MARK}([A-Z_]+){LATE_MARK}")
# Left over from another launch, these would give every process the same rank.
_STALE = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
    r"|HOROVOD_(LOCAL_)?(RANK|SIZE)|OMPI_COMM_WORLD_\w+|PMI_(RANK|SIZE)"
)


def clean_environment() -> dict[str, str]:
    """Return this process's environment without another launcher's rank variables."""
    return {name: value for name, value in os.environ.items() if not _STALE.fullmatch(name)}


def python_command(spec: Spec, attempt: Attempt) -> list[str]:
    """Return the words that start the ranks' Python, with the training side on its path."""
    return ["/bin/sh", str(attempt.python_script)] if spec.python else [sys.executable]


def rank_command(spec: Spec, attempt: Attempt) -> list[str]:
    """Return the command that a launcher starts on each rank."""
    return [*python_command(spec, attempt), "-m", RANK_MODULE, str(attempt.folder)]


def rank_script(spec: Spec, job: PlannedJob, attempt: Attempt, run_name: str, hider: Hider) -> str:
    """Return the shell script that runs the user's training under the recorder on one rank.

    The user's arguments go into a file because every launcher interprets some of them. torchrun
    fills in `${local_rank}`, and mpirun and srun start another program after `:`.
    """
    strategy = job.strategy
    layout = ",".join(f"{key}={value}" for key, value in job.combination.layout.items())
    options = [
        f"--experiment={spec.experiment}",
        f"--strategy={job.series}",
        f"--run-name={run_name}",
        f"--tracking-uri={redact(resolve_tracking_uri(spec.tracking_uri))}",
        *map(job.fill, strategy.recording),
        *([f"--layout={layout}"] if layout else []),
        *([f"--hang-timeout={spec.hang_timeout_s:g}"] if spec.hang_timeout_s else []),
        *(f"--param={key}={job.fill(value)}" for key, value in strategy.params.items()),
    ]
    variables = {
        "SCALABILITY_SPOOL": str(attempt.spool),
        "SCALABILITY_SCRATCH": str(attempt.scratch),
        # A publisher would take a core from the ranks, and nodes may have no network.
        "SCALABILITY_PUBLISH": "later",
        # torchrun's own default gives one worker all cores, and several workers one each.
        "OMP_NUM_THREADS": str(spec.threads),
        "MKL_NUM_THREADS": str(spec.threads),
        "PYTHONUNBUFFERED": "1",  # A job that is killed keeps its output.
        **{name: job.fill(value) for name, value in strategy.env.items()},
    }
    python = '"$SCALABILITY_PYTHON"' if spec.python else shlex.quote(sys.executable)
    command = [
        f"exec {python} -m scalability_profiling.record",
        *hider.quote(options),
        " ".join(["--", *hider.quote(training_command(job))]),
    ]
    lines = [
        "#!/bin/sh",
        f"cd {shlex.quote(str(spec.directory))} || exit",
        *(f"export {hider.assignment(name, value)}" for name, value in variables.items()),
        " \\\n  ".join(command),
    ]
    # The mark has made its word need single quotes, which the variable steps out of.
    return _LATE_VALUE.sub(lambda late: f"'\"${late[1]}\"'", "\n".join([*lines, ""]))


def training_command(job: PlannedJob) -> list[str]:
    """Return the user's script and its arguments, with this job's placeholders filled in."""
    script, *arguments = job.strategy.command
    return [script, *map(job.fill, arguments)]
