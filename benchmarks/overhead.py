"""How much slower a real DDP job with 50 ms steps is under a Recorder with its defaults.

This machine's speed drifts by more than the cost, so runs that follow each other cannot show it.
Two jobs of two ranks on gloo therefore run side by side, one recorded and one not. A sleep stands
for the device, and no GPU is sampled. Each job's device finishes every 50 ms, half a step after the
other's, so their hosts work by turns on the same machine. A step costs what its host needs from
that moment until the device has work again, with any wait for the recorder's threads.

The recording takes a profile, captures collectives and has its own publisher. Its first epoch holds
what happens once, and the second shows the lasting cost. That epoch is cut into blocks of a second,
so that each holds one write of the spool, and the median block counts, so that a stall of this
machine does not. Rounds with neither job recorded show the method's own error.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
from common import Cost, judge, measure, torchrun

ROUNDS, CONTROL_ROUNDS = 8, 4
STEP_S, STEPS, BLOCK_STEPS = 0.05, 140, 20
JOB_S = 1800


def rank_main(role: str, phase: float) -> None:
    """Train as the job that is `recorded`, as its `control`, or `beside` either until it ends."""
    # A gloo thread that preempts another spins for a scheduler's tick, ten times the cost sought.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})

    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    from scalability_profiling import Recorder

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    data = TensorDataset(torch.randn(STEPS * 8 * dist.get_world_size(), 256))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data))
    # For each step: when the device got its work, when it finished, and the CPU time so far.
    readings = []

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        now_s = time.monotonic()
        done_s = now_s + (phase * STEP_S - now_s) % STEP_S
        readings.append((now_s, done_s, time.process_time()))
        time.sleep(done_s - now_s)
        model(batch).sum().backward()
        optimizer.step()

    for _ in range(10):
        step(torch.ones(8, 256))
    readings.clear()
    began_s, is_over = time.monotonic(), torch.zeros(1)
    recording = Recorder("overhead", strategy="ddp") if role == "recorded" else None
    with recording or contextlib.nullcontext():
        epochs = sys.maxsize if role == "beside" else 2
        for _ in recording.epochs(epochs) if recording else range(epochs):
            for (batch,) in recording.steps(loader) if recording else loader:
                step(batch)
            if role == "beside":
                dist.all_reduce(is_over.fill_(Path("over").exists()))
                if is_over:
                    break
        trained_s = time.monotonic()
    exit_s = time.monotonic() - trained_s
    if dist.get_rank() == 0:
        start_s = readings[STEPS - 1][1] - began_s - STEPS * STEP_S
        print(json.dumps({"readings": readings, "start_s": start_s, "exit_s": exit_s}))
    time.sleep(0.2)  # Gloo aborts a process that ends while a collective's tensors are being freed.
    dist.destroy_process_group()


@dataclass(frozen=True)
class Round:
    #: What the host needs in a step of the job beside the measured one.
    plain_s: float
    #: What the measured job needs more: until the device has work again, and on all its threads.
    added_s: float
    added_cpu_s: float
    start_s: float
    exit_s: float


def run_round(role: str, phase: float) -> Round:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        script = [*torchrun(2), Path(__file__).resolve()]
        commands = [*script, role, phase], [*script, "beside", 0.5 - phase]

        def run(command: list[object]) -> Cost:
            try:
                return measure(command, Path(folder))
            finally:  # Even after a failure, or the job beside it would never end.
                Path(folder, "over").touch()

        costs = pool.map(run, commands)
        measured, beside = (json.loads(cost.output) for cost in costs)
        if role == "recorded":
            with contextlib.closing(sqlite3.connect(Path(folder, "mlflow.db"))) as database:
                assert database.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)]
    own = np.array(measured["readings"][STEPS - 1 :])
    other = np.array(beside["readings"])
    other = other[other[:, 1].searchsorted(own[0, 1]) :][: len(own)]
    assert len(other) == len(own), "the jobs did not run side by side"
    own_s, other_s = _by_block(own), _by_block(other)
    added_s, added_cpu_s = np.median(own_s - other_s, axis=1)
    plain_s = np.median(other_s[0])
    return Round(plain_s, added_s, added_cpu_s, measured["start_s"], measured["exit_s"])


def _by_block(readings: np.ndarray) -> np.ndarray:
    """The host's time and the CPU time in a mean step, as a (2, blocks) array."""
    asked_s, done_s, cpu_s = readings.T
    return np.reshape([asked_s[1:] - done_s[:-1], np.diff(cpu_s)], (2, -1, BLOCK_STEPS)).mean(2)


def _percent(times_s: list[float]) -> str:
    shares = [100 * time_s / STEP_S for time_s in times_s]
    error = stdev(shares) / len(shares) ** 0.5
    return f"{fmean(shares):.2f} ± {error:.2f} % ({' '.join(f'{s:+.2f}' for s in shares)})"


def main() -> bool:
    for name in ("MLFLOW_TRACKING_URI", "SCALABILITY_SPOOL", "SCALABILITY_PUBLISH"):
        os.environ.pop(name, None)
    rounds = [run_round("recorded", index % 2 / 2) for index in range(ROUNDS)]
    controls = [run_round("control", index % 2 / 2) for index in range(CONTROL_ROUNDS)]
    slower = 100 * fmean(one.added_s for one in rounds) / STEP_S
    met = judge("% slower after the first epoch", slower, most=0.5)
    print(f"  with its standard error: {_percent([one.added_s for one in rounds])}")
    print(f"  with neither job recorded: {_percent([one.added_s for one in controls])}")
    print(f"  added CPU time: {_percent([one.added_cpu_s for one in rounds])}")
    print(
        f"  an unrecorded host needs {1000 * median(one.plain_s for one in rounds):.2f} ms a step"
    )
    start_s, exit_s = median(r.start_s for r in rounds), median(r.exit_s for r in rounds)
    print(
        f"  once per job: {start_s:.2f} s to start and profile, {exit_s:.2f} s to publish at exit"
    )
    whole = slower + 100 * (start_s + exit_s) / JOB_S
    return (
        judge(f"% slower with those, worked out for {JOB_S // 60} minutes", whole, most=1) and met
    )


if __name__ == "__main__":
    sys.exit(rank_main(sys.argv[1], float(sys.argv[2])) if "RANK" in os.environ else not main())
