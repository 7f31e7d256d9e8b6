"""Checks that need a real NVIDIA GPU, those of `doctor --verify` among them, and no MLflow."""

import time
from statistics import median

import pytest
import torch
from pytest import approx

from scalability_profiling import Recorder
from scalability_report.verification.node import verify_node
from tests.support.processes import torchrun, write_script
from tests.support.recording import only_job, only_summary

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def verified():
    """The checks of `scalability doctor --verify`, by name."""
    return {check.name: check for check in verify_node().checks}


@pytest.mark.parametrize(
    "name",
    [
        *("step_time", "compute_time", "overhead", "energy"),
        # With one GPU these run on CPU ranks, which says nothing of the hardware.
        *(
            pytest.param(name, marks=needs_two_gpus)
            for name in ("compute_share", "bandwidth", "slow_rank", "slow_rank_timed")
        ),
    ],
)
def test_the_recorder_agrees_with_a_known_workload(verified, name):
    check = verified[name]
    if check.status == "skipped":
        pytest.skip(check.reason)
    assert check.status == "pass", check


@pytest.fixture
def work(monkeypatch):
    """A function that queues some tens of milliseconds of kernels, and their true duration."""
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    matrix = torch.randn(4096, 4096, device="cuda")

    def work():
        for _ in range(10):
            matrix @ matrix

    durations_s = []
    for _ in range(30):
        start_s = time.perf_counter()
        work()
        torch.cuda.synchronize()
        durations_s.append(time.perf_counter() - start_s)
    return work, median(durations_s)


def fetching(count, seconds):
    for _ in range(count):
        time.sleep(seconds)
        yield None


@pytest.mark.parametrize(("fetch", "idle"), [(0.3, 0.0), (2.0, 1.0)])
def test_times_are_the_devices_and_an_overlapped_fetch_is_free(work, fetch, idle):
    queue, step_s = work
    with Recorder("gpu", profile=False) as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(fetching(40, fetch * step_s)):
                queue()
    epoch = only_summary().periods[1]
    assert epoch.time_s == approx(40 * step_s * (1 + idle), rel=0.2)
    assert epoch.data_loading_s == approx(40 * step_s * idle, abs=8 * step_s)


def test_readings_are_of_the_gpu_at_work(work):
    queue, step_s = work
    with Recorder("gpu", profile=False) as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(range(int(3 / step_s))):
                queue()
    assert only_job().info.gpus[0].uuid == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert only_summary().periods[1].readings["utilization_pct"] > 80


def test_a_profile_leaves_steps_no_slower(work):
    queue, _ = work
    with Recorder("gpu") as recorder:
        for _ in recorder.epochs(3):
            for _ in recorder.steps(range(40)):
                queue()
    assert only_job().ranks[0].stored["profile"]["on_device"]
    assert only_summary().warnings == []


def test_a_cuda_graph_can_be_captured_and_replayed_while_recording(work):
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with Recorder("gpu") as recorder:
        for step in recorder.steps(range(30)):
            if step == 2:
                with torch.cuda.graph(graph):
                    counter += 1
            elif step > 2:
                graph.replay()
    assert counter.item() == 27
    assert not any("failed" in warning for warning in only_summary().warnings)


@needs_two_gpus
def test_nccl_ranks_read_their_own_gpus():
    script = write_script("""
        import os, torch, torch.distributed as dist
        from scalability_profiling import Recorder

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        matrix = torch.zeros(4096, 4096, device="cuda")
        with Recorder("gpu") as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(range(40)):
                    dist.all_reduce(matrix @ matrix)
        dist.destroy_process_group()
    """)
    torchrun(2, script, SCALABILITY_PUBLISH=0)
    assert only_summary().facts.gpus == 2


def test_nccl_calls_are_timed_without_making_the_host_wait():
    script = write_script("""
        import os, time, torch, torch.distributed as dist
        from scalability_profiling import CommsLogger

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        shard = torch.ones(2**26, device="cuda")
        whole = torch.zeros(2**26 * dist.get_world_size(), device="cuda")
        dist.all_gather_into_tensor(whole, shard)
        torch.cuda.synchronize()
        with CommsLogger() as comms:
            torch.cuda._sleep(10**9)
            dist.all_gather_into_tensor(whole, shard)
            dist.all_gather_into_tensor(whole, shard, async_op=True).wait()
            assert not torch.cuda.current_stream().query()
            torch.cuda.synchronize()
        count, latencies_ms, _, _ = comms.comms_dict["all_gather_into_tensor"][2**28]
        assert count == len(latencies_ms) == 2 and whole.all()
        assert all(0.05 < latency < 200 for latency in latencies_ms), latencies_ms
        dist.destroy_process_group()
    """)
    assert torchrun(min(torch.cuda.device_count(), 2), script).returncode == 0
