"""NCCL beneath torch's real process groups and dispatcher, on a simulated device."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.gpu.device import STUCK_S, Kernel, has_spec_of, ns

LATENCY_S = 10e-6
#: By operator: the kernel's name, the full buffer's position, and the bus factor over (n - 1) / n.
_COLLECTIVES = {
    "allreduce_": ("AllReduce", 0, 2),
    "_allgather_base_": ("AllGather", 0, 1),
    "_reduce_scatter_base_": ("ReduceScatter", 1, 1),
}


@has_spec_of(dist.Work)
class Work(dist.Work):
    """As NCCL's does, it owns its outputs, and waiting for it only makes a stream wait."""

    def __init__(self, node, kernel, outputs, timed):
        super().__init__()
        self.node, self.kernel, self.outputs, self.timed = node, kernel, outputs, timed

    def wait(self, timeout=None):
        stream = self.node.current_stream(self.node.own)
        stream.free_ns = max(stream.free_ns, self.kernel.end_ns)
        return True

    def is_completed(self):
        return self.kernel.end_ns <= self.node.now_ns

    def _get_duration(self):
        if not self.timed:
            raise RuntimeError("getDuration only works if timing was enabled")
        return (self.kernel.end_ns - self.kernel.start_ns) / 1e6


class Fabric:
    """One rank's end of the network. `inboxes` has a queue for each rank.

    A call blocks in real time until the peers have said when their devices reach it. Without
    inboxes there are no peers to ask: they arrive with this rank, or never once `peers_lost`.
    """

    def __init__(self, node, rank=0, size=2, busbw_gb_s=50.0, inboxes=None):
        self.node, self.rank, self.size, self.inboxes = node, rank, size, inboxes
        self.busbw_gb_s = busbw_gb_s
        self.peers_lost = False
        self._stream, self._free_ns = node.new_stream(), 0
        self._timed, self._batch, self._latest = False, None, None
        self._counts, self._heard = {}, {}

    def install(self, stack):
        dist.init_process_group("fake", store=FakeStore(), rank=self.rank, world_size=self.size)
        stack.callback(dist.destroy_process_group)
        library = torch.library.Library("c10d", "IMPL")
        stack.callback(library._destroy)
        for name in _COLLECTIVES:
            library.impl(name, self._collective(name), "CPU")
        library.impl("send", lambda *given: self._transfer("send", *given), "CPU")
        library.impl("recv_", lambda *given: self._transfer("recv", *given), "CPU")
        backend = torch._C._distributed_c10d.Backend
        for owner, name, stand_in in (
            (dist.ProcessGroup, "_enable_collectives_timing", lambda _: self._enable_timing()),
            (dist.ProcessGroup, "_start_coalescing", lambda _, device: self._start_batch()),
            (dist.ProcessGroup, "_end_coalescing", lambda _, device: self._end_batch()),
            (backend, "supports_coalescing", property(lambda _: True)),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))

    def forget_work(self):
        """Python's half of a Work must outlive the dispatcher's call, so the latest is kept."""
        self._latest = None

    def _enable_timing(self):
        self._timed = True

    def _collective(self, operator):
        name, full_at, factor = _COLLECTIVES[operator]
        names = [a.name for a in getattr(torch.ops.c10d, operator).default._schema.arguments]

        def kernel(*arguments):
            given = dict(zip(names, arguments, strict=False))
            full = arguments[full_at]
            full = full[0] if isinstance(full, list) else full
            if full.is_cpu:  # The recorder's trial of its hook.
                return arguments[0], torch._C._distributed_c10d.FakeWork().boxed()
            wire_bytes = full.nbytes * factor * (self.size - 1) / self.size
            asynchronous = given.get("async_op", True)
            ran = self._run(name, [("all", range(self.size), wire_bytes)], asynchronous)
            ran.arguments = {"Collective name": name, "In msg nelems": _elements_in(arguments)}
            ran.arguments |= {"dtype": "Float", "Group size": self.size, "Process Group Name": "0"}
            self._latest = Work(self.node, ran, arguments[0], self._timed) if asynchronous else None
            return arguments[0], dist.Work.boxed(self._latest)

        return kernel

    def _transfer(self, direction, tensors, group, peer, tag):
        pair = (self.rank, peer) if direction == "send" else (peer, self.rank)
        self._batch.append((pair, pair, tensors[0].nbytes))
        return dist.Work.boxed(None)

    def _start_batch(self):
        self._batch = []

    def _end_batch(self):
        batch, self._batch = self._batch, None
        return Work(self.node, self._run("SendRecv", batch, True), None, self._timed)

    def _run(self, name, parts, asynchronous):
        """Each part is a channel, its ranks and its bytes. It starts when its last rank arrives."""
        current = self.node.current_stream(self.node.own)
        start_ns = max(self.node.launch(current), self._free_ns)
        keys = []
        for channel, ranks, _ in parts:
            self._counts[channel] = self._counts.get(channel, 0) + 1
            keys.append((channel, self._counts[channel]))
            for peer in ranks if self.inboxes else ():
                if peer != self.rank:
                    self.inboxes[peer].put((keys[-1], start_ns))
        ends = []
        for key, (_, ranks, wire_bytes) in zip(keys, parts, strict=True):
            from_ns = max([start_ns, *self._arrivals(key, len(ranks) - 1)])
            from_ns += ns(STUCK_S) if self.peers_lost else 0
            ends.append((from_ns + ns(LATENCY_S + wire_bytes / self.busbw_gb_s / 1e9), from_ns))
        self._free_ns, from_ns = max(ends)
        stream = self._stream if asynchronous else current
        kernel = Kernel(
            f"ncclDevKernel_{name}", stream, self.node.now_ns, start_ns, self._free_ns, from_ns
        )
        if self.size > 1:
            self.node.run(kernel)
        return kernel

    def _arrivals(self, key, peers):
        while self.inboxes and len(self._heard.get(key, ())) < peers:
            heard, at_ns = self.inboxes[self.rank].get()
            self._heard.setdefault(heard, []).append(at_ns)
        return self._heard.pop(key, [])


def _elements_in(arguments):
    """The elements that this rank puts into a collective."""
    first = arguments[0]
    return first[0].numel() if isinstance(first, list) else arguments[1].numel()
