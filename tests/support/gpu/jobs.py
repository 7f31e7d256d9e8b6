"""Whole jobs on simulated GPUs: a process for each rank, the real recorder, and the true times."""

import contextlib
import gc
import multiprocessing
import os
import random
import socket
import traceback
import uuid
import warnings
from dataclasses import dataclass, field
from statistics import fmean
from unittest import mock

import numpy as np
import torch._dynamo  # Every rank would import these two.
import torch._inductor.config  # noqa: F401

from scalability_profiling import Recorder
from scalability_profiling.meters.base import Device, Reading
from scalability_profiling.meters.nvml import NvmlMeter
from scalability_profiling.recording import gpus
from tests.support.gpu.device import Node, has_spec_of
from tests.support.gpu.kineto import Kineto
from tests.support.gpu.nccl import Fabric
from tests.support.gpu.programs import PROGRAMS

POWER_W = 400.0
PYTHON_S = 0.0005
TIMEOUT_S = 200


@dataclass(frozen=True)
class Scenario:
    program: str = "blocking"
    size: int = 4
    gpus_per_node: int = 2
    #: How many steps the host may be ahead. At 0 it reads the loss after each.
    ahead: int = 4
    epochs: int = 3
    steps: int = 24
    busbw_gb_s: float = 50.0
    #: By rank: how many times longer its kernels take, in the steps `slow_during`.
    slow: dict = field(default_factory=dict)
    slow_during: range = range(10**9)
    #: In every step, the next rank's kernels take so many times longer.
    in_turn: float = 1.0
    #: The loader's time for a batch, and by rank where that differs.
    fetch_s: float = 0.001
    slow_fetch_s: dict = field(default_factory=dict)
    #: The standard deviation of a rank's speed from step to step, and between GPUs.
    jitter: float = 0.005
    spread: float = 0.005
    touches_gpu_0: bool = False
    #: By rank: what the profiler adds to each launch.
    profiler_launch_s: dict = field(default_factory=dict)
    seed: int = 0


@dataclass(frozen=True)
class Truth:
    """Per epoch after the first. Parts are means over ranks."""

    epoch_s: float
    #: From one step's last kernel to the next one's, within an epoch.
    step_s: float
    #: All epochs, with the warm-up and whatever the recorder added.
    run_s: float
    compute_s: float
    exposed_s: float
    #: The part of that in which all ranks of the call were there.
    exposed_transfer_s: float
    #: The GPUs on which each rank has a context.
    contexts: list


def run(scenario, experiment=None, **recording):
    """Run the job, under a Recorder with these arguments if there is an experiment."""
    context = multiprocessing.get_context("fork")
    inboxes = [context.SimpleQueue() for _ in range(scenario.size)]
    results, launch = context.Queue(), str(uuid.uuid4())

    def main(rank):
        try:
            gc.freeze()
            os.environ.update(TORCHELASTIC_RUN_ID=launch, SCALABILITY_PUBLISH="later")
            results.put((rank, _run_rank(scenario, rank, inboxes, experiment, recording)))
        except BaseException:
            results.put((rank, traceback.format_exc()))

    ranks = [context.Process(target=main, args=(r,), daemon=True) for r in range(scenario.size)]
    found = {}
    try:
        for process in ranks:
            process.start()
        while len(found) < scenario.size:
            rank, found[rank] = results.get(timeout=TIMEOUT_S)
            assert not isinstance(found[rank], str), found[rank]
    finally:
        for process in ranks:
            process.kill()
            process.join()
    epochs_s, *parts, steps_s, runs_s, contexts = zip(
        *(found[rank] for rank in sorted(found)), strict=True
    )
    return Truth(max(epochs_s), max(steps_s), max(runs_s), *map(fmean, parts), list(contexts))


@contextlib.contextmanager
def simulated(node, *parts):
    """Put a node, and its Fabric and Kineto, beneath torch in this process."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*overrid", UserWarning)
        for part in (node, *parts):
            part.install(stack)
        for owner, name, stand_in in (
            (socket, "gethostname", lambda: node.name),
            (os, "sched_getaffinity", lambda _: set(range(64))),
            (gpus, "open_gpu_meter", lambda: _Meter(node)),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


@has_spec_of(NvmlMeter)
class _Meter:
    """Every GPU draws a constant power, on the virtual clock."""

    name = "simulated"

    def __init__(self, node):
        self.node = node

    def find(self, name):
        return Device(name, "Simulated GPU", handle=name)

    def read(self, device):
        return Reading(POWER_W * self.node.now_ns / 1e9, POWER_W)

    read_energy = read

    def driver_version(self):
        return None

    def close(self):
        pass


def _run_rank(scenario, rank, inboxes, experiment, recording):
    host, local = divmod(rank, scenario.gpus_per_node)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local), WORLD_SIZE=str(scenario.size))
    node = Node(local, scenario.gpus_per_node, name=f"node{host}")
    fabric = Fabric(node, rank, scenario.size, scenario.busbw_gb_s, inboxes)
    draw = random.Random(f"{scenario.seed} {rank}")
    per_launch_s = scenario.profiler_launch_s.get(rank, 20e-6)
    kineto = Kineto(node, draw.uniform(0.2, 0.5), draw.uniform(0.4, 1.2), per_launch_s)
    with simulated(node, fabric, kineto), contextlib.ExitStack() as stack:
        if scenario.touches_gpu_0:  # A checkpoint is loaded without map_location.
            node.allocate(2**33, gpu=0, tensors=300)
        recorder = experiment and stack.enter_context(Recorder(experiment, **recording))
        edges_ns, lasts = _train(scenario, rank, node, draw, recorder)
    ends_ns = np.reshape([kernel.end_ns for kernel in lasts], (scenario.epochs, -1))
    step_s = np.diff(ends_ns[-max(scenario.epochs - 1, 1) :]).mean() / 1e9
    run_s = (edges_ns[-1][1] - edges_ns[0][0]) / 1e9
    return (*_true_times(node, edges_ns[1:]), step_s, run_s, sorted(node.contexts))


def _train(scenario, rank, node, draw, recorder):
    own_speed, factor, edges_ns, lasts = draw.gauss(1, scenario.spread), 1.0, [], []
    step = PROGRAMS[scenario.program](node, lambda seconds: node.compute(seconds * factor))

    def batches():
        for _ in range(scenario.steps):
            node.sleep(scenario.slow_fetch_s.get(rank, scenario.fetch_s))
            yield None

    epochs = recorder.epochs(scenario.epochs) if recorder else range(scenario.epochs)
    for epoch in epochs:
        began_ns = node.now_ns
        for index, _ in enumerate(recorder.steps(batches()) if recorder else batches()):
            number = epoch * scenario.steps + index
            factor = own_speed * max(draw.gauss(1, scenario.jitter), 0.1)
            factor *= scenario.slow.get(rank, 1) if number in scenario.slow_during else 1
            factor *= scenario.in_turn if number % scenario.size == rank else 1
            factor *= 3 if number == 0 else 1  # Warm-up.
            launched = len(node.kernels)
            node.sleep(PYTHON_S)
            step()
            lasts.append(node.kernels[-1])
            if scenario.ahead:
                node.queue_depth = scenario.ahead * (len(node.kernels) - launched)
            else:
                node.item()
        node.item()  # The epoch's loss is printed.
        edges_ns.append((began_ns, node.now_ns))
    return edges_ns, lasts


def _true_times(node, edges_ns):
    """By painting each kernel on a grid of microseconds, which the product never does."""
    totals_us = np.zeros(4)
    for began_ns, ended_ns in edges_ns:
        compute, calls, transfers = np.zeros((3, (ended_ns - began_ns) // 1000), dtype=bool)
        for kernel in node.kernels:
            if began_ns <= kernel.start_ns < ended_ns:
                start, end = ((at - began_ns) // 1000 for at in (kernel.start_ns, kernel.end_ns))
                if kernel.transfer_from_ns is None:
                    compute[start:end] = True
                else:
                    calls[start:end] = True
                    transfers[(kernel.transfer_from_ns - began_ns) // 1000 : end] = True
        parts = (compute, calls & ~compute, transfers & ~compute)
        totals_us += [len(compute), *map(np.count_nonzero, parts)]
    return (totals_us / 1e6 / max(len(edges_ns), 1)).tolist()
