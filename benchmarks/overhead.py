"""How much slower a real DDP job with 50 ms steps is under a Recorder with its defaults.

Two ranks on gloo train with and without it by turns. Each recording takes a profile, captures
collectives and has its own publisher. A sleep stands for the device, and no GPU is sampled. The
first epoch holds what happens once; the second shows the lasting cost.

That epoch is timed in blocks of a second, so that each holds one write of the spool, and the median
block counts, so that a stall of this machine does not. The CPU time that it adds, on all
threads, is a second measure, which such stalls do not touch.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, stdev

from common import judge, measure, torchrun

PAIRS = 8
STEPS, BLOCK_STEPS = 140, 20
JOB_S = 1800


def rank_main() -> None:
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    from scalability_profiling import Recorder

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    data = TensorDataset(torch.randn(STEPS * 8 * dist.get_world_size(), 256))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data))

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        time.sleep(0.048)
        model(batch).sum().backward()
        optimizer.step()

    def train(recorded: bool) -> list[float]:
        """Return the first epoch with the start, the second, the exit, a block and its CPU time."""
        dist.barrier()
        marks = [time.perf_counter()]
        with Recorder("overhead", strategy="ddp") if recorded else contextlib.nullcontext() as on:
            for _ in on.epochs(2) if on else range(2):
                blocks = [(time.perf_counter(), time.process_time())]
                for done, (batch,) in enumerate(on.steps(loader) if on else loader, 1):
                    step(batch)
                    if done % BLOCK_STEPS == 0:
                        blocks.append((time.perf_counter(), time.process_time()))
                marks.append(time.perf_counter())
        marks.append(time.perf_counter())
        block = (median(b - a for a, b in pairwise(clock)) for clock in zip(*blocks, strict=True))
        return [*(after - before for before, after in pairwise(marks)), *block]

    for _ in range(10):
        step(torch.ones(8, 256))
    pairs = []
    for pair in range(PAIRS):
        times = {on: train(on) for on in (pair % 2 == 0, pair % 2 == 1)}
        pairs.append([times[False], times[True]])
    if dist.get_rank() == 0:
        print(json.dumps(pairs))
    dist.destroy_process_group()


def main() -> bool:
    for name in ("MLFLOW_TRACKING_URI", "SCALABILITY_SPOOL", "SCALABILITY_PUBLISH"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        pairs = json.loads(measure([*torchrun(2), Path(__file__).resolve()], Path(folder)).output)
        with contextlib.closing(sqlite3.connect(Path(folder, "mlflow.db"))) as database:
            statuses = [status for (status,) in database.execute("SELECT status FROM runs")]
    assert statuses == ["FINISHED"] * PAIRS, statuses
    plain_s = [off[1] for off, _ in pairs]
    slower = [100 * (on[3] / off[3] - 1) for off, on in pairs]
    met = judge("% slower after the first epoch", fmean(slower), most=0.5)
    print(f"  standard error {stdev(slower) / PAIRS**0.5:.2f}:", *(f"{p:+.2f}" for p in slower))
    busier = [100 * (on[4] - off[4]) / off[3] for off, on in pairs]
    print(f"  added CPU time: {fmean(busier):.2f} % of a step, ± {stdev(busier) / PAIRS**0.5:.2f}")
    noise = 100 * (max(plain_s) - min(plain_s)) / median(plain_s)
    print(
        f"  unrecorded steps take {median(plain_s) / STEPS * 1000:.2f} ms; runs span {noise:.2f} %"
    )
    # The worst start, since only the first in a process pays for loading the profiler.
    start_s = max(on[0] - off[0] for off, on in pairs)
    exit_s = median(on[2] for _, on in pairs)
    print(
        f"  once per job: {start_s:.2f} s to start and profile, {exit_s:.2f} s to publish at exit"
    )
    whole = fmean(slower) + 100 * (start_s + exit_s) / JOB_S
    return (
        judge(f"% slower with those, worked out for {JOB_S // 60} minutes", whole, most=1) and met
    )


if __name__ == "__main__":
    sys.exit(rank_main() if "RANK" in os.environ else not main())
