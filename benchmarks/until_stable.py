"""Whether a job that ends once its step time is known gives the step time of a full run.

Real DDP jobs on two gloo ranks, with synthetic data. A sleep that varies by chance stands for the
device. Each kind of job runs in full and with --until-stable.
"""

from __future__ import annotations

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from common import judge, measure, torchrun

#: The steps of an epoch, the epochs of a full run, and a step's spread as a share of its 0.1 s.
JOBS = ((500, 1, 0.02), (25, 20, 0.02), (125, 4, 0.05))


def rank_main(steps: int, epochs: int, spread: float) -> None:
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    data = torch.randn(steps * 8 * dist.get_world_size(), 256)
    for _ in range(epochs):
        for batch in DataLoader(data, 8, sampler=DistributedSampler(data)):
            time.sleep(random.gauss(0.1, 0.1 * spread))
            model(batch).sum().backward()
            optimizer.step()
    dist.destroy_process_group()


def epoch_time_and_steps(job: tuple[int, int, float], *flags: str) -> tuple[float, int]:
    from scalability_profiling.shared.spool.reader import JobReader, find_jobs
    from scalability_report import Study

    with tempfile.TemporaryDirectory() as spool:
        os.environ.update(SCALABILITY_SPOOL=spool, SCALABILITY_PUBLISH="later")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        record = ["-m", "scalability_profiling.record", *flags, "--", __file__, *map(str, job)]
        measure([*torchrun(2), *record])
        steps = JobReader(find_jobs(Path(spool))[0]).read().ranks[0].tables["steps"]["flags"]
        return Study.from_spool(spool).summary().epoch_time_s[0], len(steps)


def main() -> bool:
    errors = []
    for job in JOBS:
        full_s, all_steps = epoch_time_and_steps(job)
        short_s, steps = epoch_time_and_steps(job, "--until-stable")
        errors.append(abs(short_s / full_s - 1))
        print(f"{job}: {steps} of {all_steps} steps, off by {short_s / full_s - 1:+.2%}")
    return judge("The largest error, in %", 100 * max(errors), most=2)


if __name__ == "__main__":
    if "RANK" in os.environ:
        rank_main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    else:
        sys.exit(not main())
