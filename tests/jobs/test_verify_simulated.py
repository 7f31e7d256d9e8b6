"""The GPU branch of `doctor --verify`: real workloads, recorder and checks on simulated GPUs.

The simulation shows that the workloads use `torch.cuda` soundly while the host runs ahead. It
cannot show how a real GPU, its driver or NCCL behave.
"""

import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch
from pytest import approx

from scalability_report.verification import device, node, timings, workloads
from scalability_report.verification.power_sensors import PowerSensor
from tests.support.gpu.device import Node
from tests.support.gpu.jobs import POWER_W, TIMEOUT_S, simulated
from tests.support.gpu.kineto import Kineto
from tests.support.gpu.nccl import Fabric

PRODUCT_S = 0.002
#: So fast that the jobs between the two profile windows are over before CUPTI's teardown is.
BUSBW_GB_S = 400.0


def run_rank(workload, rank, size, inboxes):
    """Run a launch's workloads in virtual time. Only the tensors and their product are replaced."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0", SCALABILITY_PUBLISH="later")
    gpu = Node(own=rank, gpus=size)
    fabric = Fabric(gpu, rank, size, BUSBW_GB_S, inboxes)
    with (
        simulated(gpu, fabric, Kineto(gpu)),
        mock.patch.multiple(time, perf_counter=lambda: gpu.now_ns / 1e9, sleep=gpu.sleep),
        mock.patch.multiple(torch, randn=lambda *_, device: gpu.tensor(4), mm=product_on(gpu)),
        mock.patch.object(torch.cuda, "set_device", lambda index: setattr(gpu, "current", index)),
        mock.patch.object(
            device.WorkloadDevice, "zeros", lambda _, size_bytes: gpu.tensor(size_bytes)
        ),
        mock.patch.object(device, "_queued_so_far_s", lambda: 0.0),
        mock.patch.multiple(
            workloads,
            _mean_over_ranks=lambda _, value: value,  # Simulated ranks measure alike.
            open_sensor=lambda properties, rocm: PowerSensor(properties.name, lambda: POWER_W),
        ),
        # Its thread samples in real time, in which the whole job takes an instant.
        mock.patch.object(workloads.PowerLog, "covers", lambda *_: True),
    ):
        result = workload(device.WorkloadDevice(rank))
    assert gpu.contexts == {rank}
    timings.timings_file(Path(), rank).write_bytes(msgspec.json.encode(result))


def product_on(gpu):
    return lambda first, second, out: gpu.compute(PRODUCT_S)


def launch(workload, size, result_type):
    context = multiprocessing.get_context("fork")
    inboxes = [context.SimpleQueue() for _ in range(size)]
    ranks = [
        context.Process(target=run_rank, args=(workload, rank, size, inboxes))
        for rank in range(size)
    ]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(TIMEOUT_S)
            assert process.exitcode == 0
    finally:
        for process in ranks:
            process.kill()
    files = [timings.timings_file(Path(), rank) for rank in range(size)]
    return [msgspec.json.decode(file.read_bytes(), type=result_type) for file in files]


def test_one_gpu_passes_with_its_true_figures():
    (solo,) = launch(workloads.run_solo, 1, timings.SoloTimings)
    found = node.judge_solo(Path(), solo)
    assert [(check.status, check.ran_on) for check in found] == [("pass", "Simulated GPU")] * 4
    assert [check.measured for check in found] == approx([0.02, 0.02, 0.02, 3 * POWER_W], rel=0.01)


@pytest.fixture(scope="module")
def on_three_gpus(tmp_path_factory):
    """The checks of communication, by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("group"))
        ranks = launch(workloads.run_group, 3, timings.GroupTimings)
        return {check.name: check for check in node.judge_group(Path(), ranks, on_gpus=True)}


#: A product takes 2 ms and an all-reduce of 512 MiB 1.8 ms, so a step holds two products.
TRUE_FIGURES = {
    "compute_share": 4 / 5.8,
    "bandwidth": BUSBW_GB_S,
    "slow_rank": 2,
    "slow_rank_timed": 2,
}


@pytest.mark.parametrize("name", TRUE_FIGURES)
@pytest.mark.integration
def test_the_stopwatches_find_the_true_figures_of_several_gpus(on_three_gpus, name):
    assert on_three_gpus[name].expected == approx(TRUE_FIGURES[name], rel=0.02)


@pytest.mark.parametrize(
    "name",
    [
        "compute_share",
        "bandwidth",
        "slow_rank",
        "slow_rank_timed",
    ],
)
@pytest.mark.integration
def test_several_gpus_pass(on_three_gpus, name):
    assert on_three_gpus[name].status == "pass", on_three_gpus[name]
