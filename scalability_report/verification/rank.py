"""The program of one rank: `python -m scalability_report.verification.rank LAUNCH`.

It reads its place from RANK and WORLD_SIZE. It meets its peers through a file in the working
directory, so no port is opened for the rendezvous.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from pathlib import Path

import msgspec

from scalability_report.verification import timings


def main(launch: str) -> None:
    """Run a launch's workloads, and write what this rank measured by itself."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()  # As in `timeit`: one pass over torch's objects would outlast several steps.
    # Late, so that the thread above already watches while torch loads.
    import torch
    import torch.distributed as dist

    from scalability_report.verification import workloads
    from scalability_report.verification.device import WorkloadDevice

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu = torch.cuda.is_available() if launch == timings.SOLO else launch == timings.GPU_GROUP
    device = WorkloadDevice(rank if on_gpu else None)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",  # On ROCm, "nccl" means RCCL.
        store=dist.FileStore("rendezvous", world_size),  # type: ignore[attr-defined]
        rank=rank,
        world_size=world_size,
        device_id=device.place if on_gpu else None,
    )
    result = workloads.run_solo(device) if launch == timings.SOLO else workloads.run_group(device)
    timings.timings_file(Path.cwd(), rank).write_bytes(msgspec.json.encode(result))
    dist.destroy_process_group()


def _exit_with_parent() -> None:
    """End this process as soon as its parent has ended.

    Standard input is a pipe from the parent, which closes however the parent ends.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
