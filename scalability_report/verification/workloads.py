"""The known workloads. Each runs under the real recorder, and times itself as well.

They need an initialised process group, and write their spools to the working directory.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist

from scalability_profiling import Recorder
from scalability_profiling.device import cupti
from scalability_profiling.errors import ScalabilityError
from scalability_report.verification import timings
from scalability_report.verification.device import WorkloadDevice
from scalability_report.verification.power_log import PowerLog
from scalability_report.verification.power_sensors import open_sensor

#: Short for a training step, so that a fixed cost of the recorder is not hidden.
STEP_S = 0.02
#: 6 s in all, so that the energy check has 3 s after the profile window and the GPU's warm-up.
EPOCHS, STEPS_PER_EPOCH = 12, 25
#: A run is as long as the recorder's interval between two readings of a GPU.
OVERHEAD_PAIRS, STEPS_PER_RUN = 9, 10
#: These come before a run's timed steps. Before the second, the recorder looks for the model, once.
_WARM_UP_STEPS = 2
#: In a loop of over 64 steps the recorder has several chances to open its profile window.
MIX_STEPS = 70
#: A slow rank shows in every step. On CPUs no profile is needed to see it, so fewer will do.
CPU_SLOW_STEPS = 40
#: The mix computes for twice as long as it communicates, so a share of 0, 1/2 or 1 is far off.
COMPUTE_PER_ALL_REDUCE = 2
#: The slow rank computes for this many times as long, which a busy neighbour rarely causes.
SLOW_FACTOR = 3
#: The buffer doubles until a call takes this long, so that bandwidth and not latency sets its time.
LEAST_ALL_REDUCE_S = 0.008
FIRST_BUFFER_BYTES, MAX_BUFFER_BYTES = 4 * 2**20, 512 * 2**20
BURSTS, CALLS_PER_BURST = 5, 5


def run_solo(device: WorkloadDevice) -> timings.SoloTimings:
    """Run the workloads of a rank that is alone."""
    # Until a device is in use, torch counts with NVML, which can list more than CUDA can open.
    gpus = torch.cuda.device_count() if device.is_gpu else 0
    return timings.SoloTimings(gpus, device.name, run_steady(device), run_overhead(device))


def run_steady(device: WorkloadDevice) -> timings.Steady:
    """Record equal steps with the recorder's defaults, beside a stopwatch and a power log."""
    products = device.products_in(STEP_S)
    properties = torch.cuda.get_device_properties(device.place) if device.is_gpu else None
    sensor = None
    energy: timings.Energy | str = "the readings of the GPU's power have gaps"
    try:
        sensor = open_sensor(properties, rocm=bool(torch.version.hip))
    except ScalabilityError as error:
        energy = str(error)
    power = PowerLog(sensor.read_w) if sensor else None
    spans_s, starts, ends = [], [], []
    with _recorder(timings.STEADY, gpus=sensor.recorder_gpus if sensor else None) as recorder:
        for _ in recorder.epochs(EPOCHS):
            start_s = device.synchronised_now_s()
            for _ in recorder.steps(range(STEPS_PER_EPOCH)):
                starts.append(device.mark())
                device.compute(products)
                ends.append(device.mark())
            spans_s.append((start_s, device.synchronised_now_s()))
        if power:
            power.stop()  # Before the recorder shuts the vendor's library down.
    # Only the second half counts. Before it, loading the profiler can hold up the sampling thread.
    if sensor and power and power.covers(spans_s[EPOCHS // 2][0], spans_s[-1][1]):
        energy = timings.Energy(sensor.gpu_name, [power.energy_j(*span) for span in spans_s])
    return timings.Steady(
        steps_per_epoch=STEPS_PER_EPOCH,
        epoch_s=[end_s - start_s for start_s, end_s in spans_s],
        compute=device.between(starts, ends),
        energy=energy,
    )


def run_overhead(device: WorkloadDevice) -> timings.Overhead:
    """Time the same steps with and without a recorder, in turn.

    A step holds a collective, so that the cost of capturing it counts. Starting the recorder and
    profiling happen once in a job, and are left out.
    """
    products = device.products_in(STEP_S)
    gradient = device.zeros(4)

    def run(numbers: Iterable[int]) -> timings.TimedSteps:
        starts, ends = [], []
        for number in numbers:
            starts.append(device.mark())
            device.compute(products)
            ends.append(device.mark())
            dist.all_reduce(gradient)
            if number == _WARM_UP_STEPS - 1:
                background_s, first = _background_cpu_s(), device.mark()
                start_s = device.synchronised_now_s()
        total_s, queued_s = device.synchronised_now_s() - start_s, device.mark().queued_s
        compute = device.between(starts[_WARM_UP_STEPS:], ends[_WARM_UP_STEPS:])
        return timings.TimedSteps(
            step_s=total_s / STEPS_PER_RUN,
            compute_s=fmean(compute.time_s),
            background_s=(_background_cpu_s() - background_s) / STEPS_PER_RUN,
            queued_s=(queued_s - first.queued_s - sum(compute.queued_s)) / STEPS_PER_RUN,
        )

    numbers = range(_WARM_UP_STEPS + STEPS_PER_RUN)
    recorded, unrecorded = [], []
    for _ in range(OVERHEAD_PAIRS):
        unrecorded.append(run(numbers))
        with _recorder(timings.OVERHEAD, profile=False) as recorder:
            recorded.append(run(recorder.steps(numbers)))
    return timings.Overhead(recorded, unrecorded)


def run_group(device: WorkloadDevice) -> timings.GroupTimings:
    """Record steps that compute and all-reduce: with equal ranks, and with the last one slow."""
    buffer, burst_s = _choose_buffer(device)
    wanted = device.products_in(COMPUTE_PER_ALL_REDUCE * median(burst_s))
    products = round(_mean_over_ranks(device, wanted))
    is_last = dist.get_rank() == dist.get_world_size() - 1
    uneven_products = SLOW_FACTOR * products if is_last else products

    def run(job: str, steps: int, own_products: int, **options: Any) -> timings.Mix:
        starts, computed, ends = [], [], []
        with _recorder(job, **options) as recorder:
            for _ in recorder.steps(range(steps)):
                starts.append(device.mark())
                device.compute(own_products)
                computed.append(device.mark())
                dist.all_reduce(buffer)
                ends.append(device.mark())
        parts = device.between(starts, computed), device.between(computed, ends)
        return timings.Mix(buffer.nbytes, *parts, burst_s)

    jobs = {timings.MIX: run(timings.MIX, MIX_STEPS, products)}
    if device.is_gpu:
        timed = {"collectives": "timed", "profile": False}
        jobs[timings.MIX_TIMED] = run(timings.MIX_TIMED, MIX_STEPS, products, **timed)
        jobs[timings.SLOW_TIMED] = run(timings.SLOW_TIMED, MIX_STEPS, uneven_products, **timed)
        # By default a GPU's collectives are timed only in the profile window, and the recorder
        # opens none for some seconds after the last. Over a fast link the job would be over first.
        while cupti.is_tearing_down():
            time.sleep(0.1)
        _mean_over_ranks(device, 0)  # Each rank has waited for its own time.
    slow_steps = MIX_STEPS if device.is_gpu else CPU_SLOW_STEPS
    jobs[timings.SLOW] = run(timings.SLOW, slow_steps, uneven_products)
    return timings.GroupTimings(jobs)


def _recorder(job: str, **options: Any) -> Recorder:
    """Return a recorder that writes to a spool named after the job."""
    os.environ["SCALABILITY_SPOOL"] = job
    return Recorder("verification", **options)


def _background_cpu_s() -> float:
    """Return the CPU time that this process's other threads have used so far."""
    return time.process_time() - time.thread_time()


def _choose_buffer(device: WorkloadDevice) -> tuple[torch.Tensor, list[float]]:
    """Return a buffer that is large for this link, and the time of a call in each burst on it."""
    size_bytes = FIRST_BUFFER_BYTES
    while True:
        buffer = device.zeros(size_bytes)
        burst_s = [_time_burst_s(device, buffer) for _ in range(BURSTS)]
        if min(burst_s) >= LEAST_ALL_REDUCE_S or size_bytes >= MAX_BUFFER_BYTES:
            return buffer, burst_s
        size_bytes *= 2


def _time_burst_s(device: WorkloadDevice, buffer: torch.Tensor) -> float:
    """Time an all-reduce as nccl-tests does: calls back to back, and the mean over ranks."""

    def burst() -> None:
        for _ in range(CALLS_PER_BURST):
            dist.all_reduce(buffer)

    dist.all_reduce(buffer)  # It warms up, and brings the ranks together.
    return _mean_over_ranks(device, device.time_s(burst) / CALLS_PER_BURST)


def _mean_over_ranks(device: WorkloadDevice, value: float) -> float:
    """Return the same number on every rank, so that all decide alike."""
    total = torch.tensor([float(value)], device=device.place)
    dist.all_reduce(total)
    return float(total.item() / dist.get_world_size())
