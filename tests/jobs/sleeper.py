"""DDP training whose costs are sleeps. Each rank writes its own stopwatch's epoch times."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from scalability_profiling import Recorder


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.ones(16)


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
loader = DataLoader(Samples(), batch_size=2, sampler=DistributedSampler(Samples()))
times_s = []
with Recorder("sleeps", strategy="ddp", keep_traces=size == 2) as recorder:
    for epoch in recorder.epochs(3):
        # Wait out rank 0's checkpoint here, where the recorder sees it and our stopwatch does not.
        dist.barrier()
        start_s = time.perf_counter()
        for step, batch in enumerate(recorder.steps(loader)):
            time.sleep(0.04 if rank == size - 1 else 0.02)
            if epoch == step == 0:
                time.sleep(1)
            model(batch).sum().backward()
        times_s.append(time.perf_counter() - start_s)
        if rank == 0:
            with recorder.section("checkpoint"):
                time.sleep(0.7)
Path(sys.argv[1], f"stopwatch-{size}-{rank}.json").write_text(json.dumps(times_s))
dist.destroy_process_group()
