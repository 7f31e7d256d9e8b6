"""A point's tokens and FLOPs a second, its MFU and its memory."""

from __future__ import annotations

from dataclasses import dataclass

from scalability_report.analysis.peaks import peak_tflops
from scalability_report.analysis.series import Replicates
from scalability_report.analysis.steady import mean_of_known


@dataclass(frozen=True)
class Rates:
    """What all ranks of a point do in a second, and the memory that they need for it."""

    samples_per_s: float | None
    tokens_per_s: float | None
    flops_per_s: float | None
    #: Model FLOP/s over the peak, from 0 to 1, and one device's peak. Without that, the MFU is the
    #: source's own.
    mfu: float | None
    peak_tflops: float | None
    #: Of the fullest GPU of any run, or of the largest rank on CPUs; and what that GPU had left.
    peak_memory_bytes: float | None
    headroom_bytes: float | None


def measure_rates(runs: Replicates, time_s: float, gpus: float, given_peak: float | None) -> Rates:
    """Return the rates of runs that take `time_s` on average.

    `given_peak` is the user's peak of one GPU, or of one worker on CPUs, in TFLOP/s.
    """
    first = runs[0]
    amounts = zip(*((run.sample_count, run.tokens, run.flops) for run in runs), strict=True)
    samples_per_s, tokens_per_s, flops_per_s = (
        amount / time_s if (amount := mean_of_known(values)) else None for values in amounts
    )
    peak = given_peak or peak_tflops(first.workload.gpu_model, first.workload.precision)
    devices = gpus or (0 if first.run.in_nodes else first.run.world_size)
    mfu = mean_of_known(steady.run.training.stated_mfu for steady in runs)
    # Where a source states both MFU and FLOP/s, the MFU has the more digits.
    has_count = first.run.training.flops_per_token or first.run.training.flops_per_step
    if flops_per_s and peak and devices and (given_peak or has_count or mfu is None):
        mfu = flops_per_s / (devices * peak * 1e12)
    else:
        peak = None
    memory = max((steady.run.memory for steady in runs), key=lambda one: one.peak_bytes or 0)
    headroom = None
    if memory.peak_bytes and memory.capacity_bytes:
        headroom = max(
            memory.capacity_bytes - max(memory.peak_bytes, memory.device_peak_bytes or 0), 0
        )
    return Rates(samples_per_s, tokens_per_s, flops_per_s, mfu, peak, memory.peak_bytes, headroom)
