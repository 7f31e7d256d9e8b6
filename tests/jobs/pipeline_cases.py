"""Pipelines that sleep in place of computing, each recorded as an experiment. Run on four ranks."""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from scalability_profiling import Recorder

MICRO_BATCHES, STEPS, EPOCHS = 4, 4, 3
#: A micro-batch's forward pass through a rank's layers. Its backward pass takes as long again.
PASS_S = 0.015
#: The schedule, the stages on a rank, the pipeline's depth, and the ranks that take longer.
CASES = {
    "healthy": ("ScheduleGPipe", 1, 4, {}),
    "1f1b": ("Schedule1F1B", 1, 2, {}),
    "interleaved": ("ScheduleInterleaved1F1B", 2, 2, {}),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", 2, 2, {}),
    "unbalanced": ("Schedule1F1B", 1, 2, {1: 2, 3: 2}),
    "slow": ("ScheduleGPipe", 1, 2, {2: 2}),
}


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seconds):
        context.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds)
        return gradient, None


class Layers(torch.nn.Linear):
    def __init__(self, seconds):
        super().__init__(8, 8)
        self.seconds = seconds

    def forward(self, x):
        return Sleep.apply(super().forward(x), self.seconds)


def train(name):
    kind, chunks, depth, longer = CASES[name]
    mesh = init_device_mesh("cpu", (4 // depth, depth), mesh_dim_names=("dp", "pp"))
    place, seconds = mesh.get_local_rank("pp"), PASS_S * longer.get(dist.get_rank(), 1) / chunks
    stages = [
        pipelining.PipelineStage(
            Layers(seconds), index, depth * chunks, torch.device("cpu"), group=mesh.get_group("pp")
        )
        for index in range(place, depth * chunks, depth)
    ]
    schedule = getattr(pipelining, kind)(
        stages if chunks > 1 else stages[0], MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss
    )
    loader = torch.utils.data.DataLoader(torch.randn(8 * STEPS, 8), batch_size=8)
    with Recorder(name, profile=False) as recorder:
        for _ in recorder.epochs(range(EPOCHS)):
            for x in recorder.steps(loader):
                schedule.step(
                    *([x] if place == 0 else []), target=x if place == depth - 1 else None
                )
                dist.all_reduce(stages[0].submod.weight.grad, group=mesh.get_group("dp"))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        train(case)
    dist.destroy_process_group()
