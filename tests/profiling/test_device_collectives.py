"""NCCL's calls on a simulated GPU, through torch's real process groups and dispatcher."""

import threading
import time
import weakref

import pytest
import torch.distributed as dist
from pytest import approx

from scalability_profiling import CommsLogger
from tests.support.gpu.nccl import LATENCY_S
from tests.support.recording import as_rank, only_job

MIB = 2**20
#: An all-reduce of 100 MiB between two ranks, at 50 GB/s.
BUCKET_S = LATENCY_S + 100 * MIB / 50e9

pytestmark = pytest.mark.usefixtures("fabric")


def table(name):
    return only_job().ranks[0].tables[name]


def test_synchronous_and_asynchronous_calls_are_timed_without_waiting(node, caplog):
    bucket = node.tensor(MIB)
    with CommsLogger() as comms:
        node.compute(1)
        dist.all_reduce(bucket)
        dist.all_reduce(bucket, async_op=True).wait()
        assert (node.waits, comms.comms_dict) == ([], {})
        node.item()
        count, latencies_ms, *_ = comms.comms_dict["all_reduce"][MIB]
    assert (count, latencies_ms) == (2, approx([1e3 * (LATENCY_S + MIB / 50e9)] * 2, rel=1e-3))
    assert caplog.text == ""


def test_buckets_are_timed_from_when_the_device_began_them(node):
    buckets = [node.tensor(100 * MIB) for _ in range(2)]
    with as_rank(0, 2, collectives="timed") as recorder:
        for _ in recorder.steps(range(4)):
            node.compute(0.1)
            for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
                work.wait()
    # In the first step nothing shows yet that the script keeps its buckets.
    assert table("collectives")["duration_ns"][2:] / 1e9 == approx([BUCKET_S] * 6)
    after_step_start_s = (
        table("device_starts")["start_ns"].reshape(3, 2) - table("steps")["start_ns"][1:, None]
    ) / 1e9
    assert after_step_start_s.ravel() == approx([0.1, 0.1 + BUCKET_S] * 3)
    assert table("device_starts")["in_background"].all()
    assert only_job().info.time_devices and only_job().info.groups[0].on_device


def test_a_batch_of_sends_begins_after_the_groups_earlier_call(node):
    bucket = node.tensor(50 * MIB)
    with as_rank(0, 2, collectives="timed") as recorder:
        for _ in recorder.steps(range(1)):
            node.compute(0.1)
            dist.all_reduce(bucket, async_op=True)
            dist.batch_isend_irecv([dist.P2POp(dist.isend, node.tensor(MIB), 1)])
    reduce_ns, send_ns = table("collectives")["duration_ns"]
    first_ns, second_ns = table("device_starts")["start_ns"]
    assert (send_ns / 1e9, second_ns - first_ns) == approx(
        (LATENCY_S + MIB / 50e9, reduce_ns), rel=1e-3
    )


@pytest.mark.parametrize("operation", ["all_gather_single", "reduce_scatter_single"])
def test_timing_keeps_at_most_64_mib_of_freed_outputs_allocated(node, fabric, operation):
    source = node.tensor(8 * MIB if operation == "all_gather_single" else 32 * MIB)
    outputs = []
    with CommsLogger() as comms:
        node.compute(1)  # The host runs ahead of this.
        for _ in range(20):
            output = node.tensor(16 * MIB)
            outputs.append(weakref.ref(output))
            getattr(dist, operation)(output, source, async_op=True).wait()
        del output
        fabric.forget_work()
        assert sum(output() is not None for output in outputs) <= 4
        node.item()
        ((count, latencies_ms, *_),) = (e for s in comms.comms_dict.values() for e in s.values())
        assert not any(output() is not None for output in outputs)
    assert (count, len(latencies_ms)) == (20, 4)


def test_calls_are_only_counted_during_a_graph_capture(node, caplog):
    with CommsLogger() as comms:
        dist.all_reduce(node.tensor(8))
        node.capturing = True
        dist.all_reduce(node.tensor(16))
        node.capturing = False
    timed = {size: len(entry[1]) for size, entry in comms.comms_dict["all_reduce"].items()}
    assert timed == {8: 1, 16: 0}
    assert caplog.text == ""


def hang(node):
    """Stay in Python until the watchdog has written that, and return the rank's facts."""
    deadline_s = time.monotonic() + 60
    while not (info := only_job().info).stuck:
        assert time.monotonic() < deadline_s
        node.sleep(0.1)
        time.sleep(0.01)
    return info


@pytest.mark.parametrize("where", ["loader", "section"])
def test_a_rank_that_is_stuck_in_python_has_recorded_the_ends_of_its_calls(node, where):
    facts = []

    def loader():
        yield from range(3)
        if where == "loader":
            facts.append(hang(node))

    with as_rank(0, 2, collectives="timed", hang_timeout_s=0.2) as recorder:
        for _ in recorder.steps(loader()):
            dist.all_reduce(node.tensor(MIB))
            if where == "loader":
                node.item()
        if where == "section":
            with recorder.section("checkpoint"):
                facts.append(hang(node))
    assert facts[0].collective_state.unfinished == []
    assert facts[0].collective_state.last[0][2] == 3


def test_the_watchdog_leaves_the_device_alone_and_says_that_the_call_was_on_one(node, monkeypatch):
    threads = set()
    monkeypatch.setattr(node, "touch", lambda _: threads.add(threading.current_thread()))
    with as_rank(0, 2, collectives="timed", hang_timeout_s=0.2) as recorder:
        for _ in recorder.steps(range(1)):
            dist.all_reduce(node.tensor(MIB))
            facts = hang(node)
    assert threads == {threading.current_thread()}
    assert facts.stuck.cause == "no progress"
    assert len(facts.collective_state.unfinished) == 1  # Its end could not be read.
    assert facts.groups[0].on_device
    assert only_job().info.collective_state.unfinished == []
