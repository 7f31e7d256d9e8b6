"""Launch a job from this process, on this machine or on the nodes at hand, and wait for it."""

from __future__ import annotations

import contextlib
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
from scalability_report.launch.commands import (
    RANK_MODULE,
    clean_environment,
    python_command,
    rank_command,
)
from scalability_report.launch.spec import PlannedJob, Spec

_PROGRAMS = {"mpirun": "mpirun", "mpiexec": "mpiexec", "slurm": "srun"}
_FOR_ALL_HOSTS = re.compile(r"(LD_LIBRARY_|PYTHON)?PATH|(NCCL|GLOO|FI)_\w+")


def check_launcher(spec: Spec) -> None:
    """Raise an InputError if the study's launcher is not installed."""
    program = _PROGRAMS.get(spec.launcher)
    if program and shutil.which(program) is None:
        raise InputError(f"{program} is not on PATH. Load its module, or use --launcher torchrun.")
    if spec.launcher == "mpiexec" and not spec.allocation:
        raise InputError("mpiexec needs hosts. Run this in a PBS job, or name them in --hostfile.")
    if spec.python:
        if spec.launcher == "torchrun" and shutil.which(spec.python[0]) is None:
            raise InputError(
                f"--python: there is no program {spec.python[0]}. Check the name, or load its "
                "module."
            )
    elif spec.launcher == "torchrun" and importlib.util.find_spec("torch") is None:
        raise InputError("torchrun is part of PyTorch, which is missing. Run `pip install torch`.")


def crowding(spec: Spec, workers: int) -> str | None:
    """Return a warning if the workers' threads would outnumber this machine's cores, else None."""
    cores, elsewhere = usable_cores(), spec.launcher == "mpirun" and spec.launcher_args
    if elsewhere or spec.allocation or workers * spec.threads <= cores:
        return None
    return (
        f"{counted(workers, 'worker')} with {counted(spec.threads, 'thread')} each will share "
        f"{counted(cores, 'core')}, which slows that size down."
    )


def launch_command(
    spec: Spec, job: PlannedJob, attempt: Attempt, secrets: Iterable[str]
) -> list[str]:
    """Return the command that starts a job's ranks.

    `secrets` names the variables that the ranks need from this process.
    """
    if spec.launcher == "slurm":
        shell = (spec.slurm.template or "#!/bin/bash").splitlines()[0].removeprefix("#!")
        return [*shell.split(), str(attempt.step_script)]
    if spec.launcher != "torchrun":
        command = [spec.launcher, "-n", str(job.workers)]
        layout = spec.slurm.layout(job.workers) if spec.allocation else None
        command += ["--hostfile", str(attempt.host_file)] if layout else []
        if _is_open_mpi(spec.launcher):
            command += _open_mpi_options((*command, *spec.launcher_args))
            # It passes no variable to other hosts unasked.
            names = [*secrets, *filter(_FOR_ALL_HOSTS.fullmatch, os.environ if layout else ())]
            command += [word for name in names for word in ("-x", name)]
        elif layout:
            command += ["--ppn", str(layout[1])]
        return [*command, *spec.launcher_args, *rank_command(spec, attempt)]
    command = [
        *(*python_command(spec, attempt), "-m", "torch.distributed.run"),
        "--nnodes=1",
        f"--nproc-per-node={job.workers}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--rdzv-id={uuid.uuid4()}",
        *spec.launcher_args,
    ]
    # torchrun reads its arguments as templates, in which $$ stands for $.
    return [*command, "-m", RANK_MODULE, str(attempt.folder).replace("$", "$$")]


def host_file(spec: Spec, job: PlannedJob) -> str:
    """Return the text of the file that names a job's hosts to mpiexec."""
    layout = spec.slurm.layout(job.workers)
    assert spec.allocation and layout
    slots = f" slots={layout[1]}" if _is_open_mpi(spec.launcher) else ""
    return "".join(f"{host}{slots}\n" for host in spec.allocation.hosts[: layout[0]])


def run_job(
    spec: Spec,
    job: PlannedJob,
    attempt: Attempt,
    lock: int,
    secrets: Mapping[str, str],
    most_s: float | None,
) -> None:
    """Run a job under a supervisor, and wait. It is interrupted after `most_s`.

    When this returns or raises, none of it is left.
    """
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
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(most_s)
    finally:
        process.stdin.close()
        process.wait()


def _open_mpi_options(given: tuple[str, ...]) -> list[str]:
    # Open MPI binds up to two ranks to a core each and more to a socket, so sizes would differ.
    options = [] if any("bind-to" in word for word in given) else ["--bind-to", "none"]
    # Its slots are physical cores. With hosts named, their slots decide where ranks go.
    if not any(re.match(r"--?(H$|host|machinefile|map-by|(no)?oversub)", word) for word in given):
        options.append("--oversubscribe")
    if os.geteuid() == 0:  # Most containers run as root.
        options.append("--allow-run-as-root")
    return options


def _is_open_mpi(program: str) -> bool:
    path = shutil.which(program)
    return path is not None and _names_open_mpi(path)


@functools.cache
def _names_open_mpi(path: str) -> bool:
    version = subprocess.run([path, "--version"], capture_output=True, check=False).stdout
    return b"Open MPI" in version or b"OpenRTE" in version
