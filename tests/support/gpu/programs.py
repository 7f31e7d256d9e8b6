"""Training steps for a simulated device. Each program gives a function that queues one step.

`kernel(seconds)` queues computation that takes so long on a healthy GPU. A step has 100 ms of it.
"""

import torch.distributed as dist

MIB = 2**20
LAYERS = 6
MICRO_BATCHES = 12


def blocking(node, kernel):
    """Data parallelism without overlap: one synchronous all-reduce after the backward pass."""
    gradients = node.tensor(128 * MIB)

    def step():
        for _ in range(3 * LAYERS):
            kernel(0.095 / 3 / LAYERS)
        dist.all_reduce(gradients)
        kernel(0.005)

    return step


def ddp(node, kernel):
    """Each bucket is reduced in the background while the backward pass goes on."""
    buckets = [node.tensor(100 * MIB) for _ in range(LAYERS)]

    def step():
        for _ in range(LAYERS):
            kernel(0.035 / LAYERS)
        works = []
        for bucket in buckets:
            kernel(0.06 / LAYERS)
            works.append(dist.all_reduce(bucket, async_op=True))
        for work in works:
            work.wait()
        kernel(0.005)

    return step


def sharded(node, kernel):
    """As FSDP2: synchronous calls on streams of their own, with the next layer prefetched."""
    main, gathers, scatters = node.current_stream(node.own), node.new_stream(), node.new_stream()
    shard = node.tensor(96 * MIB // dist.get_world_size())

    def gather():
        gathers.wait_stream(main)
        with node.on(gathers):
            dist.all_gather_single(node.tensor(96 * MIB), shard)
            return node.event()

    def step():
        gathered = gather()
        for layer in range(2 * LAYERS):
            main.wait_event(gathered)
            if layer < 2 * LAYERS - 1:
                gathered = gather()
            kernel((0.035 if layer < LAYERS else 0.06) / LAYERS)
            if layer >= LAYERS:
                scatters.wait_stream(main)
                with node.on(scatters):
                    dist.reduce_scatter_single(shard, node.tensor(96 * MIB))
        main.wait_stream(scatters)
        kernel(0.005)

    return step


def sharded_async(node, kernel):
    """As ZeRO-3 and DTensor: asynchronous calls whose outputs the script frees at once."""
    shard = node.tensor(96 * MIB // dist.get_world_size())

    def step():
        work = dist.all_gather_single(node.tensor(96 * MIB), shard, async_op=True)
        for layer in range(LAYERS):
            work.wait()
            if layer < LAYERS - 1:
                work = dist.all_gather_single(node.tensor(96 * MIB), shard, async_op=True)
            kernel(0.095 / LAYERS)
        dist.reduce_scatter_single(shard, node.tensor(96 * MIB), async_op=True).wait()
        kernel(0.005)

    return step


def pipeline(node, kernel):
    """One stage for each rank on the 1F1B schedule, with Megatron's batches of sends."""
    rank, size = dist.get_rank(), dist.get_world_size()
    before, after = rank - 1, rank + 1
    norm = node.tensor(4)

    def exchange(send_to=-1, receive_from=-1):
        wanted = ((dist.isend, send_to), (dist.irecv, receive_from))
        batch = [dist.P2POp(f, node.tensor(8 * MIB), p) for f, p in wanted if 0 <= p < size]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()

    def step():
        warm_up = size - rank - 1
        for _ in range(warm_up):
            exchange(receive_from=before)
            kernel(0.032 / MICRO_BATCHES)
            exchange(send_to=after)
        exchange(receive_from=before)
        for left in reversed(range(MICRO_BATCHES - warm_up)):
            kernel(0.032 / MICRO_BATCHES)
            exchange(after, after)
            kernel(0.064 / MICRO_BATCHES)
            exchange(before, before if left else -1)
        for _ in range(warm_up):
            exchange(receive_from=after)
            kernel(0.064 / MICRO_BATCHES)
            exchange(send_to=before)
        dist.all_reduce(norm)
        kernel(0.004)

    return step


PROGRAMS = {f.__name__: f for f in (blocking, ddp, sharded, sharded_async, pipeline)}
