"""What each rank of a job runs."""

from __future__ import annotations

import os
import re
import shlex
import sys

from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.hiding import Hider
from scalability_report.launch.spec import PlannedJob, Spec

# Left over from another launch, these would give every rank the same place.
_STALE = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
    r"|HOROVOD_(LOCAL_)?(RANK|SIZE)|OMPI_COMM_WORLD_\w+|PMI_(RANK|SIZE)"
)


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _STALE.fullmatch(name)}


def rank_command(folder: str) -> list[str]:
    return [sys.executable, "-m", "scalability_report.launch.rank", folder]


def rank_script(spec: Spec, job: PlannedJob, attempt: Attempt, run_name: str, hider: Hider) -> str:
    """The user's arguments are in a file, because every launcher interprets some of them.

    torchrun fills in `${local_rank}`, and mpirun and srun start another program after `:`.
    """
    strategy = job.strategy
    options = [f"--experiment={spec.experiment}", f"--strategy={strategy.name}"]
    options += [f"--run-name={run_name}"]
    options += [f"--tracking-uri={redact(resolve_tracking_uri(spec.tracking_uri))}"]
    options += map(job.fill, strategy.recording)
    options += [f"--hang-timeout={spec.hang_timeout_s:g}"] if spec.hang_timeout_s else []
    options += [f"--param={key}={job.fill(value)}" for key, value in strategy.params.items()]
    variables = {
        "SCALABILITY_SPOOL": str(attempt.spool),
        # A publisher would take a core from the ranks, and nodes may have no network.
        "SCALABILITY_PUBLISH": "later",
        # torchrun's own default gives one worker all cores, and several workers one each.
        "OMP_NUM_THREADS": str(spec.threads),
        "MKL_NUM_THREADS": str(spec.threads),
        "PYTHONUNBUFFERED": "1",  # A job that is killed keeps its output.
        **{name: job.fill(value) for name, value in strategy.env.items()},
    }
    command = [
        shlex.join(["exec", sys.executable, "-m", "scalability_profiling.record"]),
        *hider.quote(options),
        " ".join(["--", *hider.quote(training_command(job))]),
    ]
    lines = ["#!/bin/sh", f"cd {shlex.quote(str(spec.directory))} || exit"]
    lines += [f"export {hider.assignment(name, value)}" for name, value in variables.items()]
    return "\n".join([*lines, " \\\n  ".join(command), ""])


def training_command(job: PlannedJob) -> list[str]:
    script, *arguments = job.strategy.command
    return [script, *map(job.fill, arguments)]
