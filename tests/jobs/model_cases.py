"""Train small models one after another, each as a job of its own: `model_cases.py CASE...`.

The sizes that tests work their expected values out from are the constants below.
"""

import copy
import functools
import gc
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from scalability_profiling import Recorder

BATCH, LENGTH, HIDDEN, LAYERS, VOCABULARY, STEPS = 4, 16, 64, 2, 1024, 6
ROOT = Path(__file__).parents[2]
EXAMPLE = SimpleNamespace(**runpy.run_path(f"{ROOT}/examples/train_gpt.py"))


def gpt(pp=1, stage=0):
    options = SimpleNamespace(pp=pp, hidden=HIDDEN, sequence=LENGTH, layers=LAYERS)
    return EXAMPLE.Stage(options, stage)


def ids(length=LENGTH):
    return torch.randint(VOCABULARY, (BATCH, length))


def train(name, model, loss_of=None, *, optimizer=torch.optim.SGD, step=None, **options):
    """Record a job, and print its losses."""
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad], lr=0.01)
    loss_of, losses = loss_of or (lambda _: model(ids()).square().mean()), []
    with Recorder(name, **options) as recorder:
        for number in recorder.steps(iter(range(STEPS))):
            if step:
                step()
            else:
                loss = loss_of(number)
                loss.backward()
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    assert not torch._C._len_torch_dispatch_stack()
    assert not nn.modules.module._global_forward_hooks
    print(json.dumps({name: losses}))


def checkpointed(model, reentrant):
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=reentrant)
    return model


def plain():
    model = gpt()
    stray = [copy.deepcopy(model), nn.Linear(9, 9)]
    model.ema = stray[0].requires_grad_(False)
    train("plain", model)


def frozen():
    model = gpt()
    gc.freeze()
    train("frozen", model)
    assert gc.get_freeze_count()
    gc.unfreeze()


def uncounted():
    model = gpt()
    copy.deepcopy(model), nn.Linear(9, 9)
    train("uncounted", model, profile=False)


def stated():
    model = gpt()
    autocast = torch.autocast("cpu", torch.bfloat16)
    train("stated", model, autocast(lambda _: model(ids()).float().mean()), flops_per_step=5e9)


def recomputed():
    train("recomputed", checkpointed(gpt(), False))


def reentrant():
    train("reentrant", checkpointed(gpt(), True))


def varying():
    model = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY))
    train("varying", model, lambda number: model(ids(8 + 4 * number)).mean())


def recommender():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Flatten(), nn.Linear(8 * LENGTH, 1))
    train("recommender", model)


def convolutions():
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1, bias=False),
        nn.Flatten(1, 2),
        nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
        nn.ConvTranspose2d(16, 2, 2, stride=2, bias=False),
    )
    train("convolutions", model, lambda _: model(torch.randn(1, 2, 4, 8, 8)).mean())


def lstm():
    model = nn.LSTM(8, 8)
    train("lstm", model, lambda _: model(torch.randn(5, 2, 8))[0].mean())


def extension():
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda _, x: torch.from_numpy(x.detach().numpy() @ square))
        backward = staticmethod(lambda _, x: torch.from_numpy(x.numpy() @ square.T))

    model, square = nn.Linear(8, 8), torch.randn(8, 8).numpy()
    train("extension", model, lambda _: Kernel.apply(model(torch.randn(2, 8))).mean())


def muon():
    model = nn.Linear(8, 8, bias=False)
    train("muon", model, lambda _: model(torch.randn(2, 8)).mean(), optimizer=torch.optim.Muon)


def gpt2():
    import transformers

    sizes = {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": 2, "n_positions": 2 * VOCABULARY}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes))
    train("gpt2", model, lambda _: model(input_ids=(x := ids()), labels=x).loss)


def compiled(name="compiled", backend="aot_eager", **options):
    model = torch.compile(checkpointed(gpt(), False), fullgraph=True, backend=backend)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    train(name, model, **options)
    with torch.profiler.profile() as profile:
        model(ids())
    assert any(event.name == "CompiledFunction" for event in profile.events())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1
    torch.compiler.reset()


def compiled_uncounted():
    compiled("compiled_uncounted", profile=False)


def inductor():
    compiled("inductor", "inductor")


def ddp():
    train("ddp", nn.parallel.DistributedDataParallel(gpt()), layout="dp=2")


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy([EXAMPLE.Block])
    for name, original in (("fsdp1", False), ("fsdp1_original", True)):
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        model = FullyShardedDataParallel(gpt(), auto_wrap_policy=policy, **options)
        train(name, model, layout="dp=2")


def split(name, tp, zero, wrap=lambda model: model):
    mesh = EXAMPLE.init_device_mesh("cpu", (2 // tp, tp), mesh_dim_names=("dp", "tp"))
    model = EXAMPLE.parallelise(gpt(), mesh, SimpleNamespace(tp=tp, pp=1, zero=zero))
    train(name, wrap(model), layout=f"tp={tp}")


def fsdp2():
    split("fsdp2", tp=1, zero=3)


def tp():
    split("tp", tp=2, zero=0)


def tp_compiled():
    split("tp_compiled", tp=2, zero=0, wrap=functools.partial(torch.compile, backend="aot_eager"))


def megatron():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 16, False), nn.Linear(16, 8, False))
    for layer in model[1:]:
        layer.weight.tensor_model_parallel = True
    train("megatron", model, lambda _: model(torch.randn(2, 8)).mean(), layout="tp=2")


def by_hand():
    model = nn.Linear(8, 8)
    train("by_hand", model, lambda _: model(torch.randn(2, 8)).mean(), layout="tp=2")


def pp():
    rank = dist.get_rank()
    model = gpt(2, rank)
    stage = EXAMPLE.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = EXAMPLE.ScheduleGPipe(stage, 2, loss_fn=EXAMPLE.loss_of)
    step = (lambda: schedule.step(target=ids())) if rank else (lambda: schedule.step(ids()))
    train("pp", model, step=step, layout="pp=2")


def zero3():
    import deepspeed

    model = gpt()
    config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    with Recorder("zero3", layout="dp=2") as recorder:
        for _ in recorder.steps(iter(range(STEPS))):
            engine.backward(engine(ids()).square().mean())
            engine.step()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        torch.manual_seed(0)
        if not case.startswith("--"):
            globals()[case]()
    if dist.is_initialized():
        dist.destroy_process_group()
