"""Each check of `doctor --verify` passes on a true recording, and fails on a wrong one.

The recordings come from the real recorder on a fake clock, so no test depends on the machine.
"""

from dataclasses import replace

import pytest
from pytest import approx

from scalability_profiling.shared.job.summary import Profile, Traffic
from scalability_report.verification import checks
from scalability_report.verification.text import format_verification
from scalability_report.verification.timings import (
    Energy,
    Mix,
    Overhead,
    Steady,
    StepPart,
    TimedSteps,
)
from scalability_report.verification.verdicts import Check, Verification, judge, median_noise
from tests.support.recording import SPOOL, record_job


def part(time_s, queued_s=0.0):
    return StepPart(time_s, [queued_s] * len(time_s))


#: What a stopwatch sees of `record_job`, on a device that draws 100 W.
STEADY = Steady(
    steps_per_epoch=4,
    epoch_s=[16.0, 8.0, 8.0],
    compute=part([2.0] * 12),
    energy=Energy("A100", [1600.0, 800.0, 800.0]),
)
#: A step computes for 30 ms, and all-reduces 100 MB in 10 ms. In a burst, a call takes 5 ms.
MIX = Mix(10**8, compute=part([0.03] * 20), all_reduce=part([0.01] * 20), burst_s=[0.005] * 5)
SLOWED = replace(MIX, compute=part([0.09] * 20))


@pytest.fixture
def recording(clock):
    record_job(clock)
    return checks.read_recording(SPOOL)


def altered(recording, windows=None, **fields):
    return checks.RecordedFigures(replace(recording.summary, **fields), windows or {})


def outcome(check):
    return check.status, check.measured, check.expected


@pytest.mark.parametrize(("epoch_s", "status"), [(8.0, "pass"), (7.0, "fail"), (9.0, "fail")])
def test_step_time_must_be_the_stopwatchs(clock, epoch_s, status):
    record_job(clock, epoch_s=epoch_s)
    check = checks.check_step_time(STEADY, checks.read_recording(SPOOL))
    assert outcome(check) == (status, approx(epoch_s / 4, rel=1e-3), 2.0)


@pytest.mark.parametrize(
    ("compute_s", "queued_s", "status"),
    [
        (2.0, 0, "pass"),
        (1.5, 0, "fail"),
        (1.5, 0.5, "skipped"),  # The wait for a core may have fallen between the operators.
        (1.0, 0.5, "fail"),
        (2.0, 1.0, "skipped"),  # Half the true figure would not have failed.
    ],
)
def test_profiled_computation_must_be_that_of_the_same_steps(
    recording, compute_s, queued_s, status
):
    steady = replace(STEADY, compute=part([4.0] * 4 + [2.0] * 8, queued_s))
    profiled = altered(recording, {0: slice(5, 8)}, profile=Profile(compute_s, 0, 0, 0, 0))
    assert outcome(checks.check_compute_time(steady, profiled)) == (status, compute_s, 2.0)


@pytest.mark.parametrize(("power_w", "status"), [(100, "pass"), (200, "fail")])
def test_energy_must_be_the_integrated_power(recording, power_w, status):
    periods = [replace(p, readings={"power_w": power_w}) for p in recording.summary.periods]
    check = checks.check_energy(STEADY, altered(recording, periods=periods))
    assert outcome(check) == (status, approx(16 * power_w, rel=1e-3), 1600)


def test_energy_is_skipped_where_power_cannot_be_sampled(recording):
    check = checks.check_energy(replace(STEADY, energy="no GPU"), recording)
    assert (*outcome(check), check.reason) == ("skipped", None, None, "no GPU")


@pytest.mark.parametrize(("comm_s", "status"), [(0.01, "pass"), (0, "fail"), (0.02, "fail")])
def test_a_collective_that_is_missed_or_counted_twice_fails_the_share(recording, comm_s, status):
    windows = {0: slice(9, 17), 1: slice(9, 17)}
    profiled = altered(recording, windows, profile=Profile(0.03, 0, comm_s, 0, 0))
    check = checks.check_compute_share([MIX, MIX], profiled)
    assert (check.status, check.expected) == (status, approx(0.75))


@pytest.mark.parametrize(
    ("on_gpus", "busbw_gb_s", "status", "expected"),
    [
        (False, 15, "pass", 15),
        (False, 10, "fail", 15),
        (True, 30, "pass", 30),
        (True, 345, "fail", 30),
    ],
)
def test_bandwidth_must_be_nccl_tests_bus_bandwidth(
    recording, on_gpus, busbw_gb_s, status, expected
):
    traffic = Traffic("all_reduce", 10**8, False, 4, 20, None, None, busbw_gb_s)
    waiting = replace(MIX, all_reduce=part([0.05] * 20))
    check = checks.check_bandwidth(
        [MIX, *[waiting] * 3], altered(recording, traffic=[traffic]), on_gpus=on_gpus
    )
    assert outcome(check) == (status, busbw_gb_s, approx(expected))


def test_a_rank_that_waits_for_a_core_after_each_call_fails_nothing(recording):
    delayed = replace(MIX, all_reduce=part([0.02] * 20, queued_s=0.01))
    true = altered(
        recording,
        profile=Profile(0.03, 0, 0.01, 0, 0),
        traffic=[Traffic("all_reduce", 10**8, False, 2, 20, None, None, 10)],
    )
    assert checks.check_compute_share([delayed] * 2, true).status == "skipped"
    assert checks.check_bandwidth([delayed] * 2, true, on_gpus=False).status == "skipped"


def test_a_figure_that_the_recorder_lacks_fails_with_the_recorders_reason(recording):
    lacking = {
        "it timed no steps": checks.check_step_time(STEADY, altered(recording, periods=[])),
        "turned the profiler off": checks.check_compute_time(STEADY, recording),
        "the job used no GPU": checks.check_energy(STEADY, recording),
        "profile=False": checks.check_compute_share([MIX, MIX], recording),
        "no all-reduce": checks.check_bandwidth([MIX, MIX], recording, on_gpus=True),
    }
    for reason, check in lacking.items():
        assert (check.status, check.measured) == ("fail", None)
        assert check.expected > 0 and reason in check.reason


@pytest.mark.parametrize(
    ("named", "status", "measured"),
    [([1], "pass", 1), ([], "fail", None), ([0], "fail", 0), ([1, 0], "fail", 1)],
)
def test_the_slowed_rank_and_no_other_must_be_named(named, status, measured):
    check = checks.check_slow_rank("slow_rank", [MIX, SLOWED], named)
    assert outcome(check) == (status, measured, 1)


@pytest.mark.parametrize(
    ("stalls", "named", "status"),
    [(5, [1], "skipped"), (1, [1, 0], "skipped"), (1, [1], "pass"), (1, [0], "fail")],
)
def test_other_load_on_a_healthy_rank_is_not_blamed_on_the_diagnosis(stalls, named, status):
    disturbed = replace(MIX, compute=part([0.2] * stalls + [0.03] * (20 - stalls)))
    check = checks.check_slow_rank("slow_rank", [disturbed, SLOWED], named)
    assert check.status == status
    assert status != "skipped" or f"{stalls} of 20 steps" in check.reason


def test_a_lacking_profile_is_skipped_if_step_time_never_settled(recording):
    uneven = part([0.03, 0.06] * 10)
    assert checks.check_compute_time(replace(STEADY, compute=uneven), recording).status == "skipped"
    assert checks.check_compute_share([replace(MIX, compute=uneven)], recording).status == "skipped"


@pytest.mark.parametrize(
    ("added_ms", "status"),
    [
        ([0.2] * 11, "pass"),
        ([-2] * 11, "pass"),
        ([0] * 9 + [40] * 2, "pass"),
        ([2] * 11, "fail"),
        ([-4, 0, 4] * 4, "skipped"),
        ([-2, 2, 6] * 4, "skipped"),
        ([16, 20, 24] * 4, "fail"),
    ],
)
def test_overhead_on_a_cpu_is_judged_while_its_speed_drifts(added_ms, status):
    unrecorded = [TimedSteps(0.02, 0.02, 0)] * len(added_ms)
    computed_s = [0.015 + 0.002 * index for index in range(len(added_ms))]
    recorded = [TimedSteps(s + ms / 1000, s, 0) for s, ms in zip(computed_s, added_ms, strict=True)]
    assert checks.check_overhead(Overhead(recorded, unrecorded), on_gpu=False).status == status


@pytest.mark.parametrize(
    ("recorded", "on_gpu", "status"),
    [
        (TimedSteps(0.02, 0.02, background_s=0.002), False, "fail"),
        (TimedSteps(0.02, 0.02, background_s=0.002), True, "pass"),
        (TimedSteps(0.022, 0.022, background_s=0), True, "fail"),
        (TimedSteps(0.022, 0.02, background_s=0, queued_s=0.002), False, "pass"),
    ],
)
def test_overhead_counts_the_recorders_threads_on_a_cpu_and_slower_kernels_on_a_gpu(
    recorded, on_gpu, status
):
    overhead = Overhead([recorded] * 11, [TimedSteps(0.02, 0.02, 0)] * 11)
    assert checks.check_overhead(overhead, on_gpu=on_gpu).status == status


def test_noise_is_half_the_tabulated_interval_for_a_median():
    # Of 31 ordered values, the 10th and the 22nd hold the median with 97 % confidence.
    assert median_noise(range(1, 32)) == (22 - 10) / 2
    assert median_noise([3.0]) == 0


def test_the_table_gives_both_figures_every_reason_and_what_was_not_checked():
    failed = judge("step_time", 0.055, 0.1, unit="s", tolerance=0.005)
    found = [failed, Check("energy", "skipped", reason="no GPU")]
    text = format_verification(Verification(found, gpus=1))
    assert "fail step_time 55.00 ms 100.00 ms 5.00 ms" in " ".join(text.split())
    assert "Reason: no GPU." in text and "0 passed, 1 failed, 1 skipped." in text
    assert "NCCL was not checked" in text
    assert "not checked" not in format_verification(Verification(found, gpus=2))
