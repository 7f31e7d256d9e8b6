"""Each check of `doctor --verify` passes on a true recording, and fails on a wrong one.

The recordings come from the real recorder on a fake clock, so no test depends on the machine.
"""

from dataclasses import replace

import pytest
from pytest import approx

from scalability_profiling.job.summary import Profile, Traffic
from scalability_report.verification import checks
from scalability_report.verification.text import format_checks
from scalability_report.verification.timings import Mix, Overhead, Steady
from scalability_report.verification.verdicts import Check, judge, median_noise
from tests.support.recording import SPOOL, record_job

#: What a stopwatch sees of `record_job`, on a device that draws 100 W.
STEADY = Steady(
    steps_per_epoch=4,
    epoch_s=[16.0, 8.0, 8.0],
    compute_s=[4.0] * 4 + [2.0] * 8,
    energy_j=[1600.0, 800.0, 800.0],
    energy_note="on the first GPU",
)
#: A step computes for 30 ms, and all-reduces 100 MB in 10 ms. In a burst, a call takes 5 ms.
MIX = Mix(size_bytes=10**8, compute_s=[0.03] * 20, all_reduce_s=[0.01] * 20, burst_s=[0.005] * 5)
SLOWED = replace(MIX, compute_s=[0.09] * 20)


@pytest.fixture
def recording(clock):
    record_job(clock)
    return checks.read_recording(SPOOL)


def altered(recording, windows=None, **fields):
    return checks.Recording(replace(recording.summary, **fields), windows or {})


def outcome(check):
    return check.status, check.measured, check.expected


@pytest.mark.parametrize(("epoch_s", "status"), [(8.0, "pass"), (7.0, "fail"), (9.0, "fail")])
def test_step_time_must_be_the_stopwatchs(clock, epoch_s, status):
    record_job(clock, epoch_s=epoch_s)
    check = checks.check_step_time(STEADY, checks.read_recording(SPOOL))
    assert outcome(check) == (status, approx(epoch_s / 4, rel=1e-3), 2.0)


@pytest.mark.parametrize(("compute_s", "status"), [(2.0, "pass"), (1.5, "fail")])
def test_profiled_computation_must_be_that_of_the_same_steps(recording, compute_s, status):
    profiled = altered(recording, {0: slice(5, 8)}, profile=Profile(compute_s, 0, 0, 0, 0))
    assert outcome(checks.check_compute_time(STEADY, profiled)) == (status, compute_s, 2.0)


@pytest.mark.parametrize(("power_w", "status"), [(100, "pass"), (200, "fail")])
def test_energy_must_be_the_integrated_power(recording, power_w, status):
    periods = [replace(p, readings={"power_w": power_w}) for p in recording.summary.periods]
    check = checks.check_energy(STEADY, altered(recording, periods=periods))
    assert outcome(check) == (status, approx(16 * power_w, rel=1e-3), 1600)


def test_energy_is_skipped_where_power_cannot_be_sampled(recording):
    check = checks.check_energy(replace(STEADY, energy_j=None, energy_note="no GPU"), recording)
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
    waiting = replace(MIX, all_reduce_s=[0.05] * 20)
    check = checks.check_bandwidth(
        "bandwidth", [MIX, *[waiting] * 3], altered(recording, traffic=[traffic]), on_gpus=on_gpus
    )
    assert outcome(check) == (status, busbw_gb_s, approx(expected))


def test_a_figure_that_the_recorder_lacks_fails_with_the_recorders_reason(recording):
    lacking = {
        "it timed no steps": checks.check_step_time(STEADY, altered(recording, periods=[])),
        "turned the profiler off": checks.check_compute_time(STEADY, recording),
        "the job used no GPU": checks.check_energy(STEADY, recording),
        "profile=False": checks.check_compute_share([MIX, MIX], recording),
        "no all-reduce": checks.check_bandwidth("bandwidth", [MIX, MIX], recording, on_gpus=True),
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


def test_the_slow_rank_is_skipped_if_other_load_slowed_its_peer_more():
    disturbed = replace(MIX, compute_s=[0.2] * 5 + [0.03] * 15)
    check = checks.check_slow_rank("slow_rank", [disturbed, SLOWED], [1, 0])
    assert check.status == "skipped" and "25% of the steps" in check.reason


@pytest.mark.parametrize(
    ("ratios", "status"),
    [
        ([1.01] * 31, "pass"),
        ([0.9] * 31, "pass"),
        ([1.0] * 28 + [3.0] * 3, "pass"),
        ([1.05] * 31, "fail"),
        ([0.8, 1.0, 1.2] * 10, "skipped"),
        ([0.9, 1.1, 1.3] * 10, "skipped"),
        ([1.8, 2.0, 2.2] * 10, "fail"),
    ],
)
def test_overhead_is_judged_by_pairs_while_the_machines_speed_drifts(ratios, status):
    unrecorded_s = [0.02 + 0.001 * index for index in range(len(ratios))]
    recorded_s = [ratio * step_s for ratio, step_s in zip(ratios, unrecorded_s, strict=True)]
    assert checks.check_overhead(Overhead(recorded_s, unrecorded_s)).status == status


def test_noise_is_half_the_tabulated_interval_for_a_median():
    # Of 31 ordered values, the 10th and the 22nd hold the median with 97 % confidence.
    assert median_noise(range(1, 32)) == (22 - 10) / 2
    assert median_noise([3.0]) == 0


def test_the_table_gives_both_figures_and_every_reason():
    failed = judge("step_time", 0.055, 0.1, unit="s", tolerance=0.005)
    lines = format_checks([failed, Check("energy", "skipped", reason="no GPU")]).splitlines()
    assert " ".join(lines[1].split()) == "fail step_time 55.00 ms 100.00 ms 5.00 ms"
    assert lines[-2:] == ["         Reason: no GPU.", "0 passed, 1 failed, 1 skipped."]
