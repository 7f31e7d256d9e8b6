"""Real DDP jobs on gloo, each with one injected cause of lost time. Sleeps stand in for work.

The argument is a JSON list of [experiment, cause, strength] with an optional time of a step in
seconds. They are run one after the other.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from scalability_profiling import Recorder

STEPS, EPOCHS = 12, 4


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def pin(cores):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores)


def train(experiment, cause, strength, step_s=0.03):
    """`strength` is about what the cause adds to a step, in steps; at 0 the job is healthy."""
    rank, size, extra_s = dist.get_rank(), dist.get_world_size(), strength * step_s
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    large, small = torch.zeros(round(extra_s * 2e8)), torch.zeros(4)
    cores = sorted(os.sched_getaffinity(0))
    if cause == "oversubscribed" and strength:
        pin(cores[:1])

    def batches():
        for _ in range(STEPS):
            if cause == "data_loading" or (cause == "slow_input" and rank == size - 1):
                time.sleep(extra_s)
            yield torch.ones(2, 16)

    with Recorder(experiment, strategy="ddp") as recorder:
        for _ in recorder.epochs(EPOCHS):
            for step, batch in enumerate(recorder.steps(batches())):
                (spin if cause == "oversubscribed" else time.sleep)(step_s)
                if cause == "slow_compute" and rank == 1:
                    time.sleep(extra_s)
                model(batch).sum().backward()
                if cause == "bandwidth" and strength:
                    dist.all_reduce(large)
                for _ in range(round(extra_s * 2000) if cause == "small_messages" else 0):
                    dist.all_reduce(small)
                if cause == "periodic_checkpoint" and rank == 0 and step % 6 == 2:
                    time.sleep(6 * extra_s)
            if cause == "all_validate" or (cause == "checkpoint" and rank == 0):
                time.sleep(STEPS * extra_s)
    pin(cores)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in json.loads(sys.argv[1]):
        dist.barrier()
        train(*case)
    dist.destroy_process_group()
