"""A job of four gloo ranks with one fault: `faults.py CASE [STEPS]`.

The ranks are forked, so that torch is imported once. No launcher ends the survivors of a fault.
"""

import ctypes
import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

from scalability_profiling import Recorder

SIZE, FAULT_STEP = 4, 5
CASE, STEPS = sys.argv[1], int([*sys.argv, 200][2])


def train_ddp(recorder, rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    for step in recorder.steps(range(STEPS)):
        slow = CASE == "sleep" and rank == 2 and STEPS // 3 <= step < 2 * STEPS // 3
        time.sleep(0.035 if slow else 0.02)
        model(torch.ones(2, 16)).sum().backward()
        if CASE == "checkpoints" and rank == 0 and step % 3 == 0:
            with recorder.section("checkpoint"):
                time.sleep(0.05)


def load_batch():
    time.sleep(600)  # stuck


def hold_the_interpreter():
    ctypes.PyDLL(None).sleep(600)  # gil


def train_with_fault(recorder, rank):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    groups = [pairs[rank // 2], pairs[2 + rank % 2]] if CASE == "subgroups" else [None]
    requests = []
    for step in recorder.steps(range(STEPS)):
        fault = CASE if (rank, step) == (2, FAULT_STEP) else None
        time.sleep(0.01)
        if fault == "killed":
            time.sleep(1.5)  # Its spool is written once a second.
            os.kill(os.getpid(), signal.SIGKILL)
        if fault in ("stuck", "subgroups", "timeout"):
            load_batch()
        if fault == "gil":
            hold_the_interpreter()
        if fault == "unanswered":
            requests.append(dist.irecv(torch.ones(8), src=0))
        if fault == "mismatch":
            dist.broadcast(torch.ones(8), src=0)
        for group in groups if fault != "skipped" else []:
            dist.all_reduce(torch.ones(8), group=group)
        if CASE == "skipped":
            dist.barrier()


def run_rank(rank):
    hangs = CASE not in ("healthy", "sleep", "checkpoints")
    dist.init_process_group(
        "gloo",
        init_method=Path("rendezvous").resolve().as_uri(),
        rank=rank,
        world_size=SIZE,
        timeout=datetime.timedelta(seconds=8 if CASE == "timeout" else 600),
    )
    watch = {"hang_timeout_s": 2} if hangs and CASE != "timeout" else {}
    with Recorder("faults", run_name=CASE, profile=not hangs, **watch) as recorder:
        (train_with_fault if hangs else train_ddp)(recorder, rank)
    dist.destroy_process_group()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for rank in range(SIZE):
    if os.fork() == 0:
        run_rank(rank)
        os._exit(0)  # Unloading torch takes seconds.
statuses = [os.wait()[1] for _ in range(SIZE)]
os._exit(any(statuses))
