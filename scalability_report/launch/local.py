"""Launch a job with torchrun or mpirun, and wait for it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterable, Mapping

from scalability_profiling.errors import InputError
from scalability_profiling.shared.processes import usable_cores
from scalability_profiling.shared.wording import counted
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.commands import clean_environment, rank_command
from scalability_report.launch.spec import PlannedJob, Spec


def check_launcher(spec: Spec) -> None:
    """Raise an InputError if the study's launcher is not installed."""
    if spec.launcher == "mpirun" and shutil.which("mpirun") is None:
        raise InputError("mpirun is not on PATH. Load your MPI, or use --launcher torchrun.")
    if spec.launcher == "torchrun" and importlib.util.find_spec("torch") is None:
        raise InputError("torchrun is part of PyTorch, which is missing. Run `pip install torch`.")


def crowding(spec: Spec, workers: int) -> str | None:
    """Return a warning if the workers' threads would outnumber this machine's cores, else None."""
    cores, elsewhere = usable_cores(), spec.launcher == "mpirun" and spec.launcher_args
    if elsewhere or workers * spec.threads <= cores:
        return None
    return (
        f"{counted(workers, 'worker')} with {counted(spec.threads, 'thread')} each will share "
        f"{counted(cores, 'core')}, which slows that size down."
    )


def launch_command(
    spec: Spec, job: PlannedJob, attempt: Attempt, secrets: Iterable[str]
) -> list[str]:
    """Return the torchrun or mpirun command that starts a job's ranks.

    `secrets` names the variables that the ranks need from this process.
    """
    if spec.launcher == "mpirun":
        command = ["mpirun", "-n", str(job.workers), *_mpi_options(spec.launcher_args)]
        if _is_open_mpi():  # It passes no variable to other hosts unasked.
            command += [word for name in secrets for word in ("-x", name)]
        return [*command, *spec.launcher_args, *rank_command(str(attempt.folder))]
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        "--nnodes=1",
        f"--nproc-per-node={job.workers}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--rdzv-id={uuid.uuid4()}",
        *spec.launcher_args,
    ]
    # torchrun reads its arguments as templates, in which $$ stands for $.
    return [*command, *rank_command(str(attempt.folder).replace("$", "$$"))[1:]]


def run_job(
    spec: Spec, job: PlannedJob, attempt: Attempt, lock: int, secrets: Mapping[str, str]
) -> None:
    """Run a job under a supervisor and wait. When this returns or raises, none of it is left."""
    supervisor = [sys.executable, "-m", "scalability_report.launch.supervisor", str(attempt.folder)]
    with attempt.log.open("ab") as log:
        process = subprocess.Popen(
            [*supervisor, *launch_command(spec, job, attempt, secrets)],
            env={**clean_environment(), **secrets, "OMP_NUM_THREADS": str(spec.threads)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,  # Ctrl-C is for us, and closing its input passes it on.
        )
    assert process.stdin is not None
    try:
        process.wait()
    finally:
        process.stdin.close()
        process.wait()


def _mpi_options(given: tuple[str, ...]) -> list[str]:
    if not _is_open_mpi():
        return []
    # Open MPI binds up to two ranks to a core each and more to a socket, so sizes would differ.
    options = [] if any("bind-to" in word for word in given) else ["--bind-to", "none"]
    # Its slots are physical cores. With hosts named, their slots decide where ranks go.
    if not any(re.match(r"--?(H$|host|machinefile|map-by|(no)?oversub)", word) for word in given):
        options.append("--oversubscribe")
    if os.geteuid() == 0:  # Most containers run as root.
        options.append("--allow-run-as-root")
    return options


@functools.cache
def _is_open_mpi() -> bool:
    if shutil.which("mpirun") is None:
        return False
    version = subprocess.run(["mpirun", "--version"], capture_output=True, check=False).stdout
    return b"Open MPI" in version or b"OpenRTE" in version
