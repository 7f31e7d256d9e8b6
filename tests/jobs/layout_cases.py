"""Small jobs in many layouts, one after another in one launch. Each is recorded as its name."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

SAMPLES, BATCH, EPOCHS = 64, 8, 2


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))


def data(seed=0):
    return torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(seed))


def loader(seed=0, shard=None):
    sampler = shard and DistributedSampler(data(), *shard)
    return DataLoader(data(seed), BATCH, sampler=sampler)


def train(model, batches, step=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.001, foreach=False)
    for _ in range(EPOCHS):
        for x in batches:
            step(x) if step else model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def pipeline(batches, group=None, wrap=lambda model: model):
    model, index = wrap(nn.Linear(8, 8)), dist.get_rank(group)
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    train(model, batches, lambda x: schedule.step(target=x) if index else schedule.step(x))


def by_hand(seed, *, averages):
    model = mlp()

    def step(x):
        output = model(x)
        output.sum().backward()
        for tensor in [p.grad for p in model.parameters()] if averages else [output.detach()]:
            dist.all_reduce(tensor)

    train(model, loader(seed), step)


def tp():
    train(split(mlp(), init_device_mesh("cpu", (2,))), loader())


def pp():
    pipeline(loader(seed=dist.get_rank()))


def pp_first_reads():
    pipeline(list(data().split(BATCH)) if dist.get_rank() else loader())


def pp_last_reads():
    pipeline(loader() if dist.get_rank() else list(data().split(BATCH)))


def ddp_same_data():
    train(DistributedDataParallel(mlp()), loader())


def ddp_chunks():
    model = DistributedDataParallel(mlp())
    batches = loader(shard=(2, dist.get_rank()))
    train(model, batches, lambda x: [model(part).sum().backward() for part in x.chunk(4)])


def zero1():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.001)
    train(model, loader(shard=(2, dist.get_rank())), optimizer=optimizer)


def fsdp2():
    train(fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,))), loader(seed=dist.get_rank()))


def hand_dp():
    by_hand(dist.get_rank(), averages=True)


def hand_dp_same_data():
    by_hand(0, averages=True)


def hand_tp():
    by_hand(0, averages=False)


def silent():
    import torch.distributed.checkpoint as checkpoints

    model = mlp()

    def step(x):
        model(x).sum().backward()
        checkpoints.save(model.state_dict(), checkpoint_id="saved")

    train(model, loader(), step)
    dist.barrier()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
    for _ in range(EPOCHS):
        for x in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).sum())
                optimizer.step()
                optimizer.zero_grad()


def dp_tp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    model = fully_shard(split(mlp(), mesh["columns"]), mesh=mesh["rows"])
    train(model, loader(seed=mesh["rows"].get_local_rank()))


def dp_pp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    batches = loader(shard=(2, mesh["dp"].get_local_rank()))
    pipeline(batches, mesh["pp"].get_group(), lambda model: fully_shard(model, mesh=mesh["dp"]))


def hsdp():
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))
    train(model, loader(shard=(4, dist.get_rank())))


def deepspeed_engine(stage):
    import deepspeed

    model = mlp()
    groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine, _, batches, _ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), training_data=list(data()), config=config
    )
    batches.num_local_io_workers = 0
    return engine, batches


def deepspeed_zero2():
    engine, batches = deepspeed_engine(2)
    for _ in range(EPOCHS):
        for x in batches:
            engine.backward(engine(x).sum())
            engine.step()
    engine.destroy()


def deepspeed_zero3_no_loader():
    engine, _ = deepspeed_engine(3)
    for _ in range(12):
        engine.backward(engine(torch.randn(4, 8)).sum())
        engine.step()


if __name__ == "__main__":
    from scalability_profiling.integrations.script import supervised
    from scalability_profiling.recording.supervision import RecordOptions

    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        name, _, layout = case.partition(":")
        with supervised(RecordOptions(run_name=case, layout=layout or None, profile=False)):
            globals()[name]()
    dist.destroy_process_group()
