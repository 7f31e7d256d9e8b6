"""Run a small but real scaling study on this machine."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.processes import usable_cores
from scalability_profiling.shared.wording import counted, listing
from scalability_report.launch.attempts import locked
from scalability_report.launch.results import publish
from scalability_report.launch.runner import Runner
from scalability_report.launch.spec import Spec, Strategy
from scalability_report.render.ownership import DOCUMENTS, check_replaceable
from scalability_report.study import Study

EXPERIMENT = "demo"
JOB_TIMEOUT_S = 900


def run_demo(
    out: Path, sizes: list[int] | None, repeats: int | None, tell: Callable[[str], None]
) -> Study:
    """Train the demo's model at each size, publish the runs to a store in `out`, and read them."""
    if importlib.util.find_spec("torch") is None:
        raise InputError("The demo trains with PyTorch, which is missing. Run `pip install torch`.")
    check_replaceable(out, DOCUMENTS)  # Before any job is spent.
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
    store = f"sqlite:///{out / 'mlflow.db'}"
    command = (str(Path(__file__).with_name("train.py")), "cuda" if gpus else "cpu")
    spec = Spec(
        EXPERIMENT,
        (Strategy("ddp", command, tuple(sizes)),),
        folder=out / "logs" / batch,  # A new one, so that each demo measures afresh.
        directory=Path.cwd(),
        repeats=repeats,
        timeout_s=JOB_TIMEOUT_S,
        tracking_uri=store,
    )
    tell(f"Training with DDP on {listing(sizes)} {'GPUs' if gpus else 'CPU ranks (gloo)'}.")
    names, outcomes = [], {}
    with locked(spec.folder, tell) as lock:
        for job, outcome in Runner(spec, tell).run_here(lock):
            if outcome.state != "done":
                raise ScalabilityError(f"The job of size {job.workers} {outcome.explain()}")
            outcomes[job.name] = outcome
            names += [recording.run.name for recording in outcome.recordings]
    tell(f"Publishing to {store}")
    if fault := publish(spec.folder, outcomes, store):
        raise ScalabilityError(f"{fault}.")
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
