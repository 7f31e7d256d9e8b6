"""A small GPT on synthetic tokens, with any mix of DDP, FSDP2, tensor and pipeline parallelism.

It knows nothing of scalability-report, and runs on CPUs or GPUs:

    torchrun --nproc-per-node 4 train_gpt.py --tp 2 --zero 3

The global batch is the same in every layout. Replicas accumulate micro-batches to reach it.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, HEAD_SIZE = 1024, 32


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.query, self.key, self.value, self.out = (
            nn.Linear(hidden, hidden, bias=False) for _ in range(4)
        )
        self.up = nn.Linear(hidden, 4 * hidden, bias=False)
        self.down = nn.Linear(4 * hidden, hidden, bias=False)

    def forward(self, x):
        normed = self.norm1(x)
        heads = (
            layer(normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Stage(nn.Module):
    """One pipeline stage's part of the model. Without a pipeline, that is all of it."""

    def __init__(self, options, stage):
        super().__init__()
        self.is_first, self.is_last = stage == 0, stage == options.pp - 1
        if self.is_first:
            self.tokens = nn.Embedding(VOCABULARY, options.hidden)
            self.positions = nn.Parameter(torch.zeros(options.sequence, options.hidden))
        layers = options.layers // options.pp
        self.blocks = nn.Sequential(*(Block(options.hidden) for _ in range(layers)))
        if self.is_last:
            self.norm = nn.LayerNorm(options.hidden)
            self.head = nn.Linear(options.hidden, VOCABULARY, bias=False)

    def forward(self, x):
        x = self.blocks(self.tokens(x) + self.positions if self.is_first else x)
        return self.head(self.norm(x)) if self.is_last else x


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def parallelise(model, mesh, options):
    if options.tp > 1:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {name: RowwiseParallel() for name in ("out", "down")}
        for block in model.blocks:
            parallelize_module(block, mesh["tp"], plan)
    if options.zero:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["dp"])
    elif mesh["dp"].size() > 1 and options.tp == options.pp == 1:
        return nn.parallel.DistributedDataParallel(model)
    return model


def average_gradients(model, replicas):
    """Do DDP's work for a model that is split, which DDP cannot wrap."""
    for parameter in model.parameters():
        gradient = parameter.grad
        gradient = gradient.to_local() if isinstance(gradient, DTensor) else gradient
        dist.all_reduce(gradient.div_(replicas.size()), group=replicas.get_group())


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"tp": 1, "pp": 1, "micro-batch": 2, "global-batch": 16, "steps": 12}
    for name, default in (sizes | {"layers": 4, "hidden": 128, "sequence": 64}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--zero", type=int, choices=(0, 3), default=0, help="3 shards with FSDP2")
    options = parser.parse_args()
    options.dp, spare = divmod(int(os.environ["WORLD_SIZE"]), options.tp * options.pp)
    if spare or options.layers % options.pp or options.hidden % (HEAD_SIZE * options.tp):
        parser.error("--tp and --pp must divide the ranks, the heads and the layers")
    if options.global_batch % (options.dp * options.micro_batch):
        parser.error("the replicas' micro-batches must divide --global-batch")
    return options


def main():
    options = parse_options()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    shape = (options.pp, options.dp, options.tp)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp", "tp"))

    torch.manual_seed(0)
    data = torch.randint(VOCABULARY, (options.steps * options.global_batch, options.sequence + 1))
    sampler = DistributedSampler(data, options.dp, mesh["dp"].get_local_rank())
    loader = DataLoader(data, options.global_batch // options.dp, sampler=sampler)
    micro_batches = loader.batch_size // options.micro_batch

    index = mesh["pp"].get_local_rank()
    part = Stage(options, index).to(device)
    model = parallelise(part, mesh, options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    if options.pp > 1:
        stage = PipelineStage(model, index, options.pp, device, group=mesh["pp"].get_group())
        schedule = ScheduleGPipe(stage, micro_batches, loss_fn=loss_of)

    for batch in loader:
        inputs, targets = batch[:, :-1].to(device), batch[:, 1:].to(device)
        if options.pp > 1:
            schedule.step(
                *[inputs] if part.is_first else [], target=targets if part.is_last else None
            )
        else:
            pairs = zip(inputs.chunk(micro_batches), targets.chunk(micro_batches), strict=True)
            for number, (x, y) in enumerate(pairs, 1):
                waits = model is not part and number < micro_batches
                with model.no_sync() if waits else contextlib.nullcontext():
                    (loss_of(model(x), y) / micro_batches).backward()
        if options.dp > 1 and not options.zero and model is part:
            average_gradients(model, mesh["dp"])
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
