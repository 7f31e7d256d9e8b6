"""A small gloo job in which one rank fails on request: `breaking.py FAULT RANK STORE_FILE`.

It prints only what a training script ordinarily does, and nothing about the fault.
"""

import os
import resource
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, FAULTY_STEP = 8, 4
#: Long enough that a busy machine does not set it off.
TIMEOUT = timedelta(seconds=5)


def from_launcher(*names):
    return next(int(os.environ[name]) for name in names if name in os.environ)


def load_batch(fault):
    if fault == "exception":
        return {"image": 1}["label"]
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "memory":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
        return torch.ones(2**28)
    if fault == "caught":
        try:
            int("n/a")
        except ValueError:
            traceback.print_exc()
    while fault == "loop":
        time.sleep(0.1)
    return torch.ones(2048 if fault in ("mismatch", "fingerprint") else 1024)


def main(fault, culprit, store):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rank = from_launcher("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    size = from_launcher("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
    if fault == "early" and rank == culprit:
        Path("no-such-shard.bin").read_bytes()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    dist.barrier()
    group = dist.new_group(timeout=TIMEOUT)
    Path(f"{store}.started").touch()
    for step in range(10**6 if fault == "time_limit" else STEPS):
        own_fault = fault if (rank, step) == (culprit, FAULTY_STEP) else None
        gradient = load_batch(own_fault)
        if own_fault != "skipped":
            dist.all_reduce(gradient, group=group)
        if rank == 0:
            print(f"step {step} | loss {2 / (step + 1):.4f}", flush=True)
        time.sleep(0.5 if fault == "time_limit" else 0.02)
    dist.barrier()
    if rank == 0:
        print("Training finished", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
