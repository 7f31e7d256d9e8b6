"""The simulated GPU itself, against times worked out by hand."""

import queue

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from tests.support.gpu import device, nccl
from tests.support.gpu.device import LAUNCH_S, Node, has_spec_of
from tests.support.gpu.jobs import simulated


def since_s(start_ns, *times_ns):
    return approx([(at_ns - start_ns) / 1e9 for at_ns in times_ns], abs=10 * LAUNCH_S)


def test_the_host_runs_ahead_until_the_queue_is_full():
    node = Node(queue_depth=3)
    start_ns, launched_ns = node.now_ns, []
    for _ in range(5):
        node.compute(1)
        launched_ns.append(node.now_ns)
    node.item()
    assert since_s(start_ns, *launched_ns, node.now_ns) == [0, 0, 0, 1, 2, 5]


def test_a_stream_keeps_its_order_and_waits_for_another_only_when_told():
    node = Node()
    start_ns, side = node.now_ns, node.new_stream()
    node.compute(2)
    passed = node.event()
    node.compute(2)
    with node.on(side):
        node.compute(1)
        side.wait_event(passed)
        node.compute(1)
    assert since_s(start_ns, *(kernel.start_ns for kernel in node.kernels)) == [0, 2, 0, 2]


def test_an_event_cannot_be_read_before_the_device_has_passed_it(node):
    first, second = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record(torch.cuda.current_stream(1))
    node.compute(1)
    second.record(torch.cuda.current_stream(1))
    assert not second.query()
    with pytest.raises(RuntimeError):
        first.elapsed_time(second)
    second.synchronize()
    assert first.elapsed_time(second) == approx(1000, abs=0.1)


def test_using_the_current_device_opens_a_context_there(node):
    torch.cuda.synchronize()
    assert node.contexts == {0, 1}


def test_a_collective_transfers_once_its_last_rank_has_arrived():
    node, inboxes = Node(), [queue.SimpleQueue(), queue.SimpleQueue()]
    start_ns = node.now_ns
    inboxes[0].put((("all", 1), start_ns + 3 * 10**9))  # The peer's device gets there after 3 s.
    with simulated(node, nccl.Fabric(node, busbw_gb_s=0.001, inboxes=inboxes)):
        node.compute(1)
        dist.all_reduce(node.tensor(10**6))
    call = node.kernels[-1]
    times_ns = (node.now_ns, call.start_ns, call.transfer_from_ns, call.end_ns)
    assert since_s(start_ns, *times_ns) == [0, 1, 3, 4]
    assert inboxes[1].get_nowait() == (("all", 1), call.start_ns)


@pytest.mark.parametrize(
    ("stand_in", "real"),
    [(device.Event, torch.cuda.Event), (device.Stream, torch.cuda.Stream), (nccl.Work, dist.Work)],
)
def test_stand_ins_have_only_methods_that_the_real_classes_have(stand_in, real):
    assert {name for name in dir(stand_in) if not name.startswith("__")} <= set(dir(real))


def test_an_invented_method_is_refused():
    with pytest.raises(AssertionError, match="_enable_collectives_timing"):

        @has_spec_of(torch._C._distributed_c10d.Backend)
        class Backend:
            def _enable_collectives_timing(self): ...
