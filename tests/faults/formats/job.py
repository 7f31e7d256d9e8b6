"""The job behind each sample: DDP on gloo, with GPU readings from `tests/support/nvml.c`.

Start it twice, with RANK=0 and 1, WORLD_SIZE=2 and SCALABILITY_PUBLISH=0, then `sync` its spool to
a folder store. The host's name and the store's path are recorded, so choose neutral ones.
With `--thinned` it has more steps, and merges them as early as a long job does late.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from scalability_profiling import Recorder
from scalability_profiling.shared.spool import writer

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", Path("rendezvous").resolve().as_uri(), rank=rank, world_size=2)
data = torch.ones(96, 8)
if "--thinned" in sys.argv:
    data, writer.whole_steps = torch.ones(1200, 8), lambda _: 128
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
with Recorder("sample", strategy="ddp", run_name="sample", gpus=[rank], params={"lr": 0.1}) as run:
    for _ in run.epochs(3):
        for batch in run.steps(loader):
            time.sleep(0.02 + 0.01 * rank)
            model(batch).sum().backward()
        with run.section("validation"):
            time.sleep(0.1)
dist.destroy_process_group()
