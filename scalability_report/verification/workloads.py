"""The known workloads. Each runs under the real recorder, and times itself as well.

They need an initialised process group, and write their spools to the working directory.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from scalability_profiling import Recorder
from scalability_profiling.errors import ScalabilityError
from scalability_report.verification import timings
from scalability_report.verification.device import Device
from scalability_report.verification.power import PowerLog

#: Short for a training step, so that a fixed cost of the recorder is not hidden.
STEP_S = 0.02
#: 6 s in all. The energy check uses the second half, since an H100 reports power as the mean of
#: the last second, and the profile window in the first epochs leaves the device idle for a while.
EPOCHS, STEPS_PER_EPOCH = 12, 25
#: Pairs of runs, and the steps in a run. A shared CPU changes its speed within a second, so its
#: runs are many and short. A GPU's are long enough to hold the recorder's readings of it.
CPU_OVERHEAD_RUNS, GPU_OVERHEAD_RUNS = (31, 3), (7, 20)
#: In a loop of over 64 steps the recorder has several chances to open its profile window.
MIX_STEPS = 70
#: A slow rank shows in every step, and this many still leave room for a whole window.
SLOW_STEPS = 40
#: The mix computes for twice as long as it communicates, so a share of 0, 1/2 or 1 is far off.
COMPUTE_PER_ALL_REDUCE = 2
#: The slow rank computes for this many times as long, which a busy neighbour rarely causes.
SLOW_FACTOR = 3
#: The buffer doubles until a call takes this long, so that bandwidth and not latency sets its time.
LEAST_ALL_REDUCE_S = 0.008
FIRST_BUFFER_BYTES, MAX_BUFFER_BYTES = 4 * 2**20, 512 * 2**20
BURSTS, CALLS_PER_BURST = 5, 5


def run_steady(device: Device) -> timings.Steady:
    """Record equal steps with the recorder's defaults, beside a stopwatch and a power log."""
    products = device.products_in(STEP_S)
    power, gpus, energy_note = _start_power_log(device)
    spans_s, marks = [], []
    with _recorder(timings.STEADY, gpus=gpus) as recorder:
        for _ in recorder.epochs(EPOCHS):
            start_s = device.synchronised_now_s()
            for _ in recorder.steps(range(STEPS_PER_EPOCH)):
                start = device.mark()
                device.compute(products)
                marks.append((start, device.mark()))
            spans_s.append((start_s, device.synchronised_now_s()))
    energy_j = None
    if power:
        power.stop()
        energy_j = [power.energy_j(start_s, end_s) for start_s, end_s in spans_s]
    return timings.Steady(
        steps_per_epoch=STEPS_PER_EPOCH,
        epoch_s=[end_s - start_s for start_s, end_s in spans_s],
        compute_s=[device.between_s(start, end) for start, end in marks],
        energy_j=energy_j,
        energy_note=energy_note,
    )


def run_overhead(device: Device) -> timings.Overhead:
    """Time the same steps with and without a recorder, in turn.

    A step holds a collective, so that the cost of capturing it counts. Starting the recorder and
    profiling happen once in a job, and are left out.
    """
    products = device.products_in(STEP_S)
    pairs, run_steps = GPU_OVERHEAD_RUNS if device.is_gpu else CPU_OVERHEAD_RUNS
    gradient = torch.zeros(1, device=device.place)

    def step() -> None:
        device.compute(products)
        dist.all_reduce(gradient)

    def mean_step_s(steps: Iterable[int]) -> float:
        start_s = 0.0
        for number in steps:
            step()
            if number == 0:  # This step only warms up.
                start_s = device.synchronised_now_s()
        return (device.synchronised_now_s() - start_s) / run_steps

    numbers = range(1 + run_steps)
    recorded_s, unrecorded_s = [], []
    for _ in range(pairs):
        unrecorded_s.append(mean_step_s(numbers))
        with _recorder(timings.OVERHEAD, profile=False) as recorder:
            recorded_s.append(mean_step_s(recorder.steps(numbers)))
    return timings.Overhead(recorded_s, unrecorded_s)


def run_mixes(device: Device) -> dict[str, timings.Mix]:
    """Record steps that compute and all-reduce: with equal ranks, and with the last one slow."""
    buffer, burst_s = _choose_buffer(device)
    wanted = device.products_in(COMPUTE_PER_ALL_REDUCE * median(burst_s))
    products = round(_mean_over_ranks(device, wanted))
    uneven_products = products
    if dist.get_rank() == dist.get_world_size() - 1:
        uneven_products = SLOW_FACTOR * products

    def run(job: str, steps: int, own_products: int, **options: Any) -> timings.Mix:
        marks = []
        with _recorder(job, **options) as recorder:
            for _ in recorder.steps(range(steps)):
                start = device.mark()
                device.compute(own_products)
                computed = device.mark()
                dist.all_reduce(buffer)
                marks.append((start, computed, device.mark()))
        return timings.Mix(
            size_bytes=buffer.nbytes,
            compute_s=[device.between_s(start, computed) for start, computed, _ in marks],
            all_reduce_s=[device.between_s(computed, end) for _, computed, end in marks],
            burst_s=burst_s,
        )

    jobs = {timings.MIX: run(timings.MIX, MIX_STEPS, products)}
    if device.is_gpu:
        # These come between the two profiled jobs, since a window that opens soon after another
        # has closed can lose its GPU events.
        timed = {"collectives": "timed", "profile": False}
        jobs[timings.MIX_TIMED] = run(timings.MIX_TIMED, MIX_STEPS, products, **timed)
        jobs[timings.SLOW_TIMED] = run(timings.SLOW_TIMED, SLOW_STEPS, uneven_products, **timed)
    jobs[timings.SLOW] = run(timings.SLOW, SLOW_STEPS, uneven_products)
    return jobs


def _recorder(job: str, **options: Any) -> Recorder:
    """Return a recorder that writes to a spool named after the job."""
    os.environ["SCALABILITY_SPOOL"] = job
    return Recorder("verification", **options)


def _start_power_log(device: Device) -> tuple[PowerLog | None, list[str] | None, str]:
    """Return the log if power can be read, the recorder's `gpus`, and a note for the user.

    On a GPU the recorder must find the device by itself. Where torch uses none but NVML shows
    one, both are pointed at that GPU, which still proves the meter.
    """
    if device.is_gpu:
        uuid = str(torch.cuda.get_device_properties(device.place).uuid)
        gpu, gpus = "GPU-" + uuid.removeprefix("GPU-"), None
        note = "on the first GPU"
    else:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
        gpus = [gpu]
        note = f"of GPU {gpu}, which torch does not use"
    try:
        return PowerLog(gpu), gpus, note
    except ScalabilityError as error:
        return None, None, str(error)


def _choose_buffer(device: Device) -> tuple[torch.Tensor, list[float]]:
    """Return a buffer that is large for this link, and the time of a call in each burst on it."""
    size_bytes = FIRST_BUFFER_BYTES
    while True:
        buffer = torch.zeros(size_bytes // torch.float32.itemsize, device=device.place)
        burst_s = [_time_burst_s(device, buffer) for _ in range(BURSTS)]
        if min(burst_s) >= LEAST_ALL_REDUCE_S or size_bytes >= MAX_BUFFER_BYTES:
            return buffer, burst_s
        size_bytes *= 2


def _time_burst_s(device: Device, buffer: torch.Tensor) -> float:
    """Time an all-reduce as nccl-tests does: calls back to back, and the mean over ranks."""

    def burst() -> None:
        for _ in range(CALLS_PER_BURST):
            dist.all_reduce(buffer)

    dist.all_reduce(buffer)  # It warms up, and brings the ranks together.
    return _mean_over_ranks(device, device.time_s(burst) / CALLS_PER_BURST)


def _mean_over_ranks(device: Device, value: float) -> float:
    """Return the same number on every rank, so that all decide alike."""
    total = torch.tensor([float(value)], device=device.place)
    dist.all_reduce(total)
    return float(total.item() / dist.get_world_size())
