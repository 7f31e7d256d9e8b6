"""Every way of issuing a collective, on four gloo ranks. Each rank writes what was captured."""

import json
import time
import tracemalloc
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import all_reduce as imported_early
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from scalability_profiling import CommsLogger
from scalability_profiling.collectives import hook

dist.init_process_group("gloo")
rank = dist.get_rank()
pair = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
partner = (rank + 2) % 4
mesh = init_device_mesh("cpu", (4,))


def values(count):
    return torch.arange(float(count)) / 7 + rank


def direct():
    a, b, c, d, e = values(8), torch.zeros(32), torch.zeros(2), torch.zeros(8), values(8)
    imported_early(a)
    dist.all_gather_into_tensor(b, values(8))
    dist.reduce_scatter_tensor(c, values(8))
    dist.all_to_all_single(d, values(8))
    dist.broadcast(e, 1)
    dist.all_gather([torch.zeros(3) for _ in range(4)], values(3))
    dist.reduce(values(5), 0)
    dist.gather(values(2), [torch.zeros(2) for _ in range(4)] if rank == 0 else None)
    dist.scatter(torch.zeros(2), [values(2)] * 4 if rank == 0 else None)
    dist.barrier()
    dist.monitored_barrier()
    return torch.cat([a, b, c, d, e])


def subgroup():
    a, b = values(4), torch.zeros(6)
    time.sleep(0.3 * (rank == 2))
    work = dist.all_reduce(a, group=pair, async_op=True)
    time.sleep(1)
    work.wait()
    sends = [
        dist.P2POp(dist.isend, values(6), partner, pair),
        dist.P2POp(dist.irecv, b, partner, pair),
    ]
    for work in dist.batch_isend_irecv(sends):
        work.wait()
    return torch.cat([a, b])


def train(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(8, 4, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        loss = model(values(8)).square().sum()
        loss.backward()
        optimizer.step()
    return loss.detach()


def dtensor():
    summed = DTensor.from_local(values(8), mesh, [Partial()]).redistribute(mesh, [Shard(0)])
    return summed.redistribute(mesh, [Replicate()]).to_local() + 0


@torch.compile(backend="aot_eager")
def compiled(x):
    x = functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
    dist.all_reduce(x, async_op=True).wait()  # It cannot be traced, so the graph breaks.
    return x * 3


CASES = {
    "direct": direct,
    "subgroup": subgroup,
    "ddp": lambda: train(torch.nn.parallel.DistributedDataParallel),
    "fsdp": lambda: train(lambda model: fully_shard(model, mesh=mesh)),
    "dtensor": dtensor,
    "compiled": lambda: compiled(values(9)),
}
found, seen, wait = {}, [], dist.Work.wait


def listener(call):
    return seen.append


for name, case in CASES.items():
    dist.barrier()
    hook.listen(listener, time_devices=False)
    watched = case()
    hook.stop_listening(listener)
    calls = [
        [c.operation, c.size_bytes, list(c.group.members), c.sequence, c.peer, c.duration_ns]
        for c in sorted(seen, key=lambda call: call.start_ns)
    ]
    seen.clear()
    found[name] = {"calls": calls, "identical": torch.equal(watched, case()) and not seen}
found["removed"] = dist.Work.wait is wait and not torch._C._dispatch_has_kernel_for_dispatch_key(
    "c10d::allreduce_", "BackendSelect"
)

with CommsLogger({"comms_logger": {"debug": True}}) as comms:

    def synchronise():
        time.sleep(0.1 * (rank == 3))
        dist.all_reduce(values(256))

    for _ in range(5):
        synchronise()
    found["tables"] = comms.log_all(print_log=False, show_straggler=True)

with CommsLogger() as comms:
    (alone,) = (g for r in range(4) if (g := dist.new_group([r])) and r == rank)
    tensor, sizes = values(1), []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(2500):
            dist.all_reduce(tensor, group=alone)
        sizes.append(tracemalloc.get_traced_memory()[0])
    kept = weakref.ref(tensor)
    del tensor
found["memory"] = [sizes, comms.comms_dict["all_reduce"][4][0], kept() is None]
Path(f"found-{rank}.json").write_text(json.dumps(found))
dist.destroy_process_group()
