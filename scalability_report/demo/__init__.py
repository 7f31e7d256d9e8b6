"""A real, small scaling study on this machine."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.publisher.sync import sync_spool
from scalability_profiling.recording.environment import usable_cores
from scalability_report.api import Study
from scalability_report.wording import counted, listing

EXPERIMENT = "demo"
JOB_TIMEOUT_S = 900


def run_demo(
    out: Path, sizes: list[int] | None, repeats: int | None, tell: Callable[[str], None]
) -> Study:
    if importlib.util.find_spec("torch") is None:
        raise InputError("The demo trains with PyTorch, which is missing. Run `pip install torch`.")
    gpus = _count_gpus()
    sizes = sizes or [size for size in (1, 2, 4, 8) if size <= (gpus or usable_cores())]
    if gpus and sizes[-1] > gpus:
        raise InputError(
            f"There are {counted(gpus, 'GPU')} for {sizes[-1]} workers. Ask for fewer, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    repeats = repeats or (2 if len(sizes) <= 2 else 1)
    out = out.resolve()
    batch = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    spool, store = out / "spool" / batch, f"sqlite:///{out / 'mlflow.db'}"
    (out / "logs").mkdir(parents=True, exist_ok=True)
    tell(f"Training with DDP on {listing(sizes)} {'GPUs' if gpus else 'CPU ranks (gloo)'}.")
    jobs = [(size, repeat) for repeat in range(1, repeats + 1) for size in sizes]
    names = [f"ddp-{size}-run{repeat}-{batch}" for size, repeat in jobs]
    for index, ((size, repeat), name) in enumerate(zip(jobs, names, strict=True), start=1):
        tell(f"[{index}/{len(jobs)}] {counted(size, 'worker')}, run {repeat} of {repeats}")
        _train(size, name, "cuda" if gpus else "cpu", spool, store, out / "logs" / f"{name}.log")
    tell(f"Publishing to {store}")
    for outcome in sync_spool(spool, store):
        if outcome.fault:
            raise ScalabilityError(f"{outcome.job} was {outcome.message}.")
    tell("Writing the report")
    return Study.from_mlflow(EXPERIMENT, tracking_uri=store, run_names=names)


def _count_gpus() -> int:
    # In a child, so that this process never holds torch or a CUDA context.
    probe = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"],
        capture_output=True,
        text=True,
        check=False,
    )
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise ScalabilityError(f"PyTorch cannot be imported ({cause}). Install it again.")
    return int(probe.stdout.split()[-1])


def _train(size: int, name: str, device: str, spool: Path, store: str, log: Path) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-id={uuid.uuid4()}", str(Path(__file__).with_name("train.py"))]
    command += [EXPERIMENT, name, device]
    environment = {
        **os.environ,
        "MLFLOW_TRACKING_URI": store,
        "SCALABILITY_SPOOL": str(spool),
        # Ranks may fill every core, and these jobs are short: a publisher would slow them.
        "SCALABILITY_PUBLISH": "0",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as job,
    ):
        try:
            failure = f"exited with {job.returncode}" if job.wait(JOB_TIMEOUT_S) else None
        except subprocess.TimeoutExpired:
            failure = f"took more than {JOB_TIMEOUT_S} s"
        finally:
            job.terminate()  # torchrun then ends its workers.
    if failure:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        raise ScalabilityError(f"The job of size {size} {failure}. {log} ends with:\n{ending}")
