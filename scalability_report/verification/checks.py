"""Set each of the recorder's figures against what the workload measured by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scalability_profiling.shared.job.summary import JobSummary, summarise_job
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report.verification.timings import Mix, Overhead, Steady, TimedSteps
from scalability_report.verification.verdicts import (
    TOO_BUSY,
    Check,
    judge,
    median_noise,
    median_pair,
)

# Tolerances are shares of the expected figure, unless they say otherwise.
#: Both clocks time the same steps, but the recorder leaves out each epoch's first.
STEP_TIME_TOLERANCE = 0.05
#: The profile holds only kernels or operators, and the stopwatch also the gaps between them.
COMPUTE_TIME_TOLERANCE = 0.10
#: A counter that moves every 100 ms is up to 3 % off over 3 s, and power has an error of its own.
ENERGY_TOLERANCE = 0.10
#: In the share's own unit. On gloo the stopwatch also counts the hand-over between threads. A
#: collective that is missed or counted twice moves a share of 2/3 by over 0.16.
SHARE_TOLERANCE = 0.08
#: That hand-over counts here too. A wrong size, unit or clock makes a factor of two.
BANDWIDTH_TOLERANCE = 0.20
#: For each step. It is twice the target of 1 % of a 50 ms step, since a CPU with cold caches
#: needs 0.3 to 0.5 ms, and a slower one has no fault.
OVERHEAD_TOLERANCE_S = 0.001

#: Recent NVIDIA GPUs report the mean power of the last second, which lags by half of that.
POWER_LAG_S = 0.5
#: The recorder profiles only once step time has settled. If the slowest tenth of the steps take
#: this many times as long as the fastest tenth, it may rightly never do so.
UNSETTLED_RATIO = 1.4
#: If a healthy rank computed longest in more of the steps than this, it was truly slow as well.
MAX_DISTURBED_SHARE = 0.10


@dataclass(frozen=True)
class RecordedFigures:
    """What the recorder and its analysis made of one job."""

    summary: JobSummary
    #: The steps that were profiled, by rank. A rank that took no profile is absent.
    windows: Mapping[int, slice]


def read_recording(spool: Path) -> RecordedFigures:
    """Summarise the one job in a spool, as a report does."""
    job = JobReader(find_jobs(spool)[0]).read()
    windows = {
        number: slice(window.first_step, window.first_step + window.steps)
        for number, rank in job.ranks.items()
        if (window := rank.info.profile)
    }
    return RecordedFigures(summarise_job(job), windows)


def check_step_time(steady: Steady, recording: RecordedFigures) -> Check:
    """Compare step time with a synchronised stopwatch, in each unprofiled epoch but the first."""
    steps_s = [epoch_s / steady.steps_per_epoch for epoch_s in steady.epoch_s]
    pairs = [
        (period.step_time_s, steps_s[period.number])
        for period in recording.summary.periods[1:]
        if period.step_time_s is not None and not period.replaced_steps
    ]
    if not pairs:
        return _no_figure("step_time", median(steps_s), "s", "it timed no steps")
    measured_s, expected_s, scatter_s = median_pair(pairs)
    tolerance_s = STEP_TIME_TOLERANCE * expected_s
    return judge(
        "step_time", measured_s, expected_s, unit="s", tolerance=tolerance_s, scatter=scatter_s
    )


def check_compute_time(steady: Steady, recording: RecordedFigures) -> Check:
    """Compare the profile's computation in a step with the device's time for the same steps."""
    steps = recording.windows.get(0, slice(None))
    expected_s = fmean(steady.compute.time_s[steps])
    if recording.summary.profile is None:
        return _no_profile("compute_time", expected_s, "s", recording, steady.compute.time_s)
    return judge(
        "compute_time",
        recording.summary.profile.compute_s,
        expected_s,
        unit="s",
        tolerance=COMPUTE_TIME_TOLERANCE * expected_s,
        delay=fmean(steady.compute.queued_s[steps]),
    )


def check_energy(steady: Steady, recording: RecordedFigures) -> Check:
    """Compare energy with integrated power, over the unprofiled epochs of the second half."""
    if isinstance(steady.energy, str):
        return Check("energy", "skipped", unit="J", reason=steady.energy)
    epoch_j, first = steady.energy.epoch_j, len(steady.epoch_s) // 2
    periods = [
        period
        for period in recording.summary.periods
        if period.number >= first and not period.replaced_steps and "power_w" in period.readings
    ]
    if periods:
        expected_j = sum(epoch_j[period.number] for period in periods)
        power_w = np.divide(epoch_j, steady.epoch_s)[first:]
        check = judge(
            "energy",
            sum(period.readings["power_w"] * period.time_s for period in periods),
            expected_j,
            unit="J",
            tolerance=ENERGY_TOLERANCE * expected_j,
            scatter=float(np.ptp(power_w)) * POWER_LAG_S,
        )
    else:
        check = _no_figure("energy", sum(epoch_j[first:]), "J", recording.summary.energy_reason)
    return replace(check, ran_on=steady.energy.gpu_name)


def check_overhead(overhead: Overhead, *, on_gpu: bool) -> Check:
    """Compare the time of a step under the recorder with that of the same step without it.

    A CPU's speed drifts by far more than the recorder costs. So there every run's computation
    counts as the median one, and waiting for a core is left out. What the process's other threads
    used is added instead, as if they ran on the same core.
    """
    compute_s = median(run.compute_s for run in overhead.unrecorded)

    def step_s(run: TimedSteps) -> float:
        if on_gpu:
            return run.step_s
        return compute_s + (run.step_s - run.compute_s - run.queued_s) + run.background_s

    pairs = zip(map(step_s, overhead.recorded), map(step_s, overhead.unrecorded), strict=True)
    recorded_s, unrecorded_s, scatter_s = median_pair(list(pairs))
    return judge(
        "overhead",
        recorded_s,
        unrecorded_s,
        unit="s",
        tolerance=OVERHEAD_TOLERANCE_S,
        scatter=scatter_s,
        only_excess=True,
    )


def check_compute_share(ranks: Sequence[Mix], recording: RecordedFigures) -> Check:
    """Compare the computation fraction with the two parts of the profiled steps, timed apart."""
    windows = recording.windows or dict.fromkeys(range(len(ranks)), slice(None))

    def in_windows(by_rank: Sequence[list[float]]) -> NDArray[np.float64]:
        return np.concatenate([by_rank[number][steps] for number, steps in windows.items()])

    compute_s = in_windows([rank.compute.time_s for rank in ranks])
    reduce_s = in_windows([rank.all_reduce.time_s for rank in ranks])
    expected = _share(compute_s.sum(), reduce_s.sum())
    profile = recording.summary.profile
    if profile is None or profile.computation_fraction is None:
        all_steps_s = np.add(ranks[0].compute.time_s, ranks[0].all_reduce.time_s)
        return _no_profile("compute_share", expected, "fraction", recording, all_steps_s)
    # At worst the profile sees none of the wait for a core in one part, and all of it in the other.
    in_compute_s = in_windows([rank.compute.queued_s for rank in ranks]).sum()
    in_reduce_s = in_windows([rank.all_reduce.queued_s for rank in ranks]).sum()
    lowest = _share(compute_s.sum() - in_compute_s, reduce_s.sum())
    highest = _share(compute_s.sum(), reduce_s.sum() - in_reduce_s)
    return judge(
        "compute_share",
        profile.computation_fraction,
        expected,
        unit="fraction",
        tolerance=SHARE_TOLERANCE,
        # The recorder discounts a long wait that it puts down to a peer's profiler, and the
        # stopwatch does not. This is how far such outliers move the share.
        scatter=abs(expected - float(np.median(compute_s / (compute_s + reduce_s)))),
        delay=max(expected - lowest, highest - expected),
    )


def check_bandwidth(ranks: Sequence[Mix], recording: RecordedFigures, *, on_gpus: bool) -> Check:
    """Compare the all-reduce's bus bandwidth with nccl-tests' formula over a stopwatch.

    On GPUs the stopwatch times separate bursts, as nccl-tests does. Between CPUs the speed
    changes from one second to the next, so it times the recorded calls themselves, each on the
    rank that came last and so waited for nobody.
    """
    size_bytes, count = ranks[0].size_bytes, len(ranks)
    bus_gb = size_bytes * 2 * (count - 1) / count / 1e9
    calls_s = undelayed_s = np.array(ranks[0].burst_s)
    if not on_gpus:
        times_s = np.array([rank.all_reduce.time_s for rank in ranks])
        queued_s = np.array([rank.all_reduce.queued_s for rank in ranks])
        calls_s = times_s.min(axis=0)
        # Only the stopwatch counts the wait for a core after gloo's thread has finished a call.
        undelayed_s = np.maximum((times_s - queued_s).min(axis=0), 1e-6)
    rates_gb_s = (bus_gb / calls_s).tolist()
    expected_gb_s = median(rates_gb_s)
    for traffic in recording.summary.traffic:
        is_ours = (traffic.operation, traffic.size_bytes) == ("all_reduce", size_bytes)
        if is_ours and traffic.busbw_gb_s is not None:
            return judge(
                "bandwidth",
                traffic.busbw_gb_s,
                expected_gb_s,
                unit="GB/s",
                tolerance=BANDWIDTH_TOLERANCE * expected_gb_s,
                scatter=median_noise(rates_gb_s),
                delay=float(np.median(bus_gb / undelayed_s)) - expected_gb_s,
            )
    reason = f"it timed no all-reduce of {size_bytes:,} bytes"
    return _no_figure("bandwidth", expected_gb_s, "GB/s", reason)


def check_slow_rank(name: str, ranks: Sequence[Mix], named: Sequence[int]) -> Check:
    """Check that a diagnosis names the last rank, which was given more work, and no other.

    Args:
        named: The slow ranks of the diagnosis, costliest first.
    """
    slowed = len(ranks) - 1
    check = Check(name, "pass", named[0] if named else None, slowed, unit="rank")
    slowest = np.argmax([rank.compute.time_s for rank in ranks], axis=0)
    disturbed = np.count_nonzero(slowest != slowed)
    # A healthy rank that stalled even once may rightly be named too.
    others_rightly_named = slowed in named and len(named) > 1 and set(named) <= set(slowest)
    if disturbed > MAX_DISTURBED_SHARE * len(slowest) or others_rightly_named:
        reason = f"another rank was the slowest in {disturbed} of {len(slowest)} steps"
        return replace(check, status="skipped", reason=f"{reason}, so {TOO_BUSY}")
    if list(named) == [slowed]:
        return check
    found = " and ".join(f"rank {number}" for number in named) or "no rank"
    return replace(check, status="fail", reason=f"the diagnosis named {found} as slow")


def _share(compute_s: float, communication_s: float) -> float:
    """Return the computation fraction. A negative time counts as none."""
    compute_s, communication_s = max(compute_s, 0), max(communication_s, 0)
    return float(compute_s / (compute_s + communication_s))


def _no_figure(name: str, expected: float, unit: str, why: str | None) -> Check:
    """Fail a check because the recorder lacks its figure, for the reason that it gave."""
    reason = f"the recorder gave no figure: {why or 'it did not say why'}"
    return Check(name, "fail", None, expected, unit, reason=reason)


def _no_profile(
    name: str, expected: float, unit: str, recording: RecordedFigures, steps_s: ArrayLike
) -> Check:
    """Fail a check for lack of a profile, or skip it if step time was too unsteady for one."""
    why = recording.summary.profile_reason
    check = _no_figure(name, expected, unit, why)
    fast_s, slow_s = np.quantile(np.asarray(steps_s), [0.1, 0.9])
    if slow_s > UNSETTLED_RATIO * fast_s:
        reason = f"the recorder took no profile ({why}), and {TOO_BUSY}"
        return replace(check, status="skipped", reason=reason)
    return check
