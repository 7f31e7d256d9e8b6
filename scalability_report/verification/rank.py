"""The program of one rank: `python -m scalability_report.verification.rank solo|group`.

It reads its place from RANK and WORLD_SIZE, and meets its peers in the working directory.
"""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path

import msgspec

from scalability_report.verification import timings


def main(launch: str) -> None:
    """Run a launch's workloads, and write what this rank measured by itself."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Late, so that the thread above already watches while torch loads.
    import torch
    import torch.distributed as dist

    from scalability_report.verification import workloads
    from scalability_report.verification.device import Device

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = Device(rank if gpus >= world_size else None)
    dist.init_process_group(
        "nccl" if device.is_gpu else "gloo",
        store=dist.FileStore("rendezvous", world_size),  # type: ignore[attr-defined]
        rank=rank,
        world_size=world_size,
        device_id=device.place if device.is_gpu else None,
    )
    result: timings.SoloTimings | timings.GroupTimings
    if launch == timings.SOLO:
        # Overhead comes second, so that it runs in the state that a profile window leaves behind.
        steady = workloads.run_steady(device)
        result = timings.SoloTimings(gpus, steady, workloads.run_overhead(device))
    else:
        result = timings.GroupTimings(workloads.run_mixes(device))
    timings.timings_file(Path.cwd(), rank).write_bytes(msgspec.json.encode(result))
    dist.destroy_process_group()


def _exit_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
