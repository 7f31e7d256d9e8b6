"""Set each of the recorder's figures against what the workload measured by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np

from scalability_profiling.job.summary import JobSummary, summarise_job
from scalability_profiling.spool.reader import JobReader, find_jobs
from scalability_report.verification.timings import Mix, Overhead, Steady
from scalability_report.verification.verdicts import Check, judge, median_noise, median_pair

# Tolerances are shares of the expected figure, unless they say otherwise.
#: Both clocks time the same steps, but the recorder leaves out each epoch's first.
STEP_TIME_TOLERANCE = 0.05
#: The profile holds only kernels or operators, and the stopwatch also the gaps between them.
COMPUTE_TIME_TOLERANCE = 0.10
#: A counter that moves every 100 ms is up to 3 % off over 3 s, and power has an error of its own.
ENERGY_TOLERANCE = 0.10
#: In the share's own unit. On gloo the stopwatch also counts the hand-over between threads, which
#: made up to 0.055 on overloaded cores. A collective missed or counted twice makes over 0.15.
SHARE_TOLERANCE = 0.08
#: That hand-over made up to 12 % of a call. A wrong size, unit or clock makes a factor of two.
BANDWIDTH_TOLERANCE = 0.20
#: The target is 1 % of a step of 50 ms, which is 2.5 % of the workload's 20 ms.
OVERHEAD_TOLERANCE = 0.025
#: If a healthy rank computed longest in more of the steps than this, it was truly slow as well.
MAX_DISTURBED_SHARE = 0.05


@dataclass(frozen=True)
class Recording:
    """What the recorder and its analysis made of one job."""

    summary: JobSummary
    #: The steps that were profiled, by rank. A rank that took no profile is absent.
    windows: Mapping[int, slice]


def read_recording(spool: Path) -> Recording:
    """Summarise the one job in a spool, as a report does."""
    job = JobReader(find_jobs(spool)[0]).read()
    windows = {
        number: slice(window["first_step"], window["first_step"] + window["steps"])
        for number, rank in job.ranks.items()
        if (window := rank.info.get("profile"))
    }
    return Recording(summarise_job(job), windows)


def check_step_time(steady: Steady, recording: Recording) -> Check:
    """Compare step time with a synchronised stopwatch, in each unprofiled epoch but the first."""
    pairs = [
        (period.step_time_s, steady.epoch_s[period.number] / steady.steps_per_epoch)
        for period in recording.summary.periods[1:]
        if period.step_time_s is not None and not period.replaced_steps
    ]
    measured_s, expected_s, noise_s = None, median(steady.epoch_s) / steady.steps_per_epoch, 0.0
    if pairs:
        measured_s, expected_s, noise_s = median_pair(pairs)
    return judge(
        "step_time",
        measured_s,
        expected_s,
        unit="s",
        tolerance=STEP_TIME_TOLERANCE * expected_s,
        noise=noise_s,
        why_missing="it timed no steps",
    )


def check_compute_time(steady: Steady, recording: Recording) -> Check:
    """Compare the profile's computation in a step with the device's time for the same steps."""
    profile = recording.summary.profile
    expected_s = fmean(steady.compute_s[recording.windows.get(0, slice(None))])
    return judge(
        "compute_time",
        profile.compute_s if profile else None,
        expected_s,
        unit="s",
        tolerance=COMPUTE_TIME_TOLERANCE * expected_s,
        why_missing=recording.summary.profile_reason,
    )


def check_energy(steady: Steady, recording: Recording) -> Check:
    """Compare energy with integrated power, over the unprofiled epochs of the second half."""
    if steady.energy_j is None:
        return Check("energy", "skipped", unit="J", reason=steady.energy_note)
    first = len(steady.energy_j) // 2
    periods = [
        period
        for period in recording.summary.periods
        if period.number >= first and not period.replaced_steps and "power_w" in period.readings
    ]
    measured_j, expected_j = None, sum(steady.energy_j[first:])
    if periods:
        measured_j = sum(period.readings["power_w"] * period.time_s for period in periods)
        expected_j = sum(steady.energy_j[period.number] for period in periods)
    check = judge(
        "energy",
        measured_j,
        expected_j,
        unit="J",
        tolerance=ENERGY_TOLERANCE * expected_j,
        why_missing=recording.summary.energy_reason,
    )
    return replace(check, note=steady.energy_note)


def check_overhead(overhead: Overhead) -> Check:
    """Compare the time of a step under the recorder with that of the same step without it."""
    pairs = list(zip(overhead.recorded_s, overhead.unrecorded_s, strict=True))
    recorded_s, unrecorded_s, noise_s = median_pair(pairs)
    return judge(
        "overhead",
        recorded_s,
        unrecorded_s,
        unit="s",
        tolerance=OVERHEAD_TOLERANCE * unrecorded_s,
        noise=noise_s,
        only_excess=True,
    )


def check_compute_share(ranks: Sequence[Mix], recording: Recording) -> Check:
    """Compare the computation fraction with the two parts of the profiled steps, timed apart.

    The recorder discounts a long wait that it puts down to a peer's profiler, and the stopwatch
    does not. So the noise is how far such outliers move the share away from that of the medians.
    """
    windows = recording.windows or dict.fromkeys(range(len(ranks)), slice(None))
    compute_s = np.concatenate([ranks[n].compute_s[steps] for n, steps in windows.items()])
    reduce_s = np.concatenate([ranks[n].all_reduce_s[steps] for n, steps in windows.items()])
    expected = float(compute_s.sum() / (compute_s.sum() + reduce_s.sum()))
    typical = float(np.median(compute_s / (compute_s + reduce_s)))
    profile = recording.summary.profile
    return judge(
        "compute_share",
        profile.computation_fraction if profile else None,
        expected,
        unit="fraction",
        tolerance=SHARE_TOLERANCE,
        noise=abs(expected - typical),
        why_missing=recording.summary.profile_reason,
    )


def check_bandwidth(
    name: str, ranks: Sequence[Mix], recording: Recording, *, on_gpus: bool
) -> Check:
    """Compare the all-reduce's bus bandwidth with nccl-tests' formula over a stopwatch.

    On GPUs the stopwatch times separate bursts, as nccl-tests does. Between CPUs the speed
    changes from one second to the next, so it times the recorded calls themselves, each on the
    rank that came last and so waited for nobody.
    """
    size_bytes, count = ranks[0].size_bytes, len(ranks)
    if on_gpus:
        calls_s = ranks[0].burst_s
    else:
        calls_s = np.min([rank.all_reduce_s for rank in ranks], axis=0).tolist()
    bus_gb = size_bytes * 2 * (count - 1) / count / 1e9
    rates_gb_s = [bus_gb / call_s for call_s in calls_s]
    recorded_gb_s = (
        traffic.busbw_gb_s
        for traffic in recording.summary.traffic
        if (traffic.operation, traffic.size_bytes) == ("all_reduce", size_bytes)
    )
    return judge(
        name,
        next(recorded_gb_s, None),
        median(rates_gb_s),
        unit="GB/s",
        tolerance=BANDWIDTH_TOLERANCE * median(rates_gb_s),
        noise=median_noise(rates_gb_s),
        why_missing=f"it timed no all-reduce of {size_bytes:,} bytes",
    )


def check_slow_rank(name: str, ranks: Sequence[Mix], named: Sequence[int]) -> Check:
    """Check that a diagnosis names the last rank, which was given more work, and no other.

    Args:
        named: The slow ranks of the diagnosis, costliest first.
    """
    slowed = len(ranks) - 1
    check = Check(name, "pass", named[0] if named else None, slowed, unit="rank")
    slowest = np.argmax([rank.compute_s for rank in ranks], axis=0)
    if (disturbed := float(np.mean(slowest != slowed))) > MAX_DISTURBED_SHARE:
        reason = f"other load made another rank the slowest in {disturbed:.0%} of the steps"
        return replace(check, status="skipped", reason=reason)
    if list(named) == [slowed]:
        return check
    found = " and ".join(f"rank {number}" for number in named) or "no rank"
    return replace(check, status="fail", reason=f"the diagnosis named {found} as slow")
