"""Breakdown, losses and findings, on synthetic jobs whose every second is known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from scalability_report import Study
from scalability_report.analysis.plan import make_plan
from scalability_report.analysis.request import Request
from scalability_report.report.compose import compose
from scalability_report.report.explanation import top_findings
from tests.support.lockstep import as_run, lockstep_job
from tests.support.long_jobs import LongJob
from tests.support.studies import make_run, make_study


def job(*arguments, **how):
    return as_run(lockstep_job(*arguments, **how))


def parts(*runs, prefix=""):
    row = make_study(*runs).breakdown().iloc[-1]
    names = ("compute", "communication", "waiting", "data_loading", "other")
    return [row[f"{prefix}{name}_s"] for name in names]


def findings(*runs):
    return [
        (f["kind"], f["ranks"], f["cost_s"])
        for f in make_study(*runs).findings().to_dict("records")
    ]


ONE_SLOW = np.array([[1], [1], [1.6], [1]])


@pytest.mark.parametrize("timed", [True, False])
def test_waiting_for_a_straggler_is_its_cost_and_not_communication(timed):
    runs = job(1), job(4, ONE_SLOW, fetch_s=0.05, transfer_s=0.1, timed=timed)
    assert parts(*runs) == approx([0.9 * 11.5, 1, 4.5, 0.5, 0.1 * 11.5])
    assert parts(*runs, prefix="loss_") == approx([1.35, 1, 4.5, 0.5, 0.15])
    assert findings(*runs) == [("straggler", [2], approx(6))]
    found = make_study(*runs).findings().iloc[0]
    assert (found.hosts, found.detail) == (["node1"], "compute")


def test_the_pop_factors_and_the_serial_fraction():
    row = make_study(job(1), job(4, ONE_SLOW, transfer_s=0.4)).breakdown().iloc[-1]
    factors = [row.load_balance, row.communication_efficiency, row.computation_scaling]
    assert factors == approx([1.15 / 1.6, 1.6 / 2, 1 / 1.15])
    assert (np.prod(factors), row.serial_fraction) == approx((0.5, 1 / 3))


def test_communication_that_computation_hides_costs_nothing():
    hidden = job(4, transfer_s=0.5, hidden_s=0.45)
    assert (parts(hidden)[:3], findings(hidden)) == (approx([9, 0.5, 0]), [])


@pytest.mark.parametrize(("size_bytes", "detail"), [(64, "small_messages"), (2**26, "bandwidth")])
def test_exposed_communication_is_told_by_its_sizes(size_bytes, detail):
    (found,) = make_study(job(4, transfer_s=0.5, bytes=size_bytes)).findings().to_dict("records")
    assert (found["kind"], found["detail"], found["cost_s"]) == ("communication", detail, approx(5))


def test_one_ranks_slow_input_is_apart_from_everyones():
    found = make_study(job(4, fetch_s=ONE_SLOW - 0.7)).findings()
    assert list(zip(found.kind, found.cost_s, strict=True)) == [
        ("straggler", approx(6)),
        ("data_loading", approx(3)),
    ]
    assert found.detail[0] == "input"


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("size", [2, 4])
def test_a_checkpoint_on_rank_0_is_serial_work(timed, size):
    after_s, work_s = np.zeros(size), np.ones((size, 40 // size))
    after_s[0], work_s[0, 3] = 5, 6
    assert findings(job(size, after_s=after_s, timed=timed)) == [("serial", [0], approx(5))]
    # Before the step's collective, only its durations can tell whose work it was.
    assert findings(job(size, work_s, timed=timed)) == [("serial", [0] * timed, approx(5))]


def test_a_wait_outside_the_profiled_window_is_still_waiting():
    assert parts(job(2, after_s=np.array([6, 0]), timed=False))[2] == approx(3)


def test_ranks_that_are_slow_by_turns_are_not_named():
    assert findings(job(4, 1 + np.tile(np.eye(4), 2), steps=8)) == [("straggler", [], approx(6))]


def test_most_ranks_can_be_the_slow_ones():
    assert findings(job(1), job(4, 2.6 - ONE_SLOW)) == [("straggler", [0, 1, 3], approx(6))]


def test_work_that_does_not_shrink_is_found_across_sizes():
    runs = [job(size, 0.5 + 4 / size, steps=10) for size in (1, 4)]
    # Of the 5 s that every size spends on it, the ideal time allows a quarter.
    assert findings(*runs) == [("serial", [], approx(3.75))]


def test_a_throttled_gpu_explains_its_straggler_but_a_power_limit_alone_is_no_fault():
    free, hot, capped = (1400, 0, 0), (900, 0, 0x40), (1350, 0, 0x4)
    assert findings(job(4, ONE_SLOW, gpus=[free, free, hot, free])) == [
        ("throttling", [2], approx(6))
    ]
    assert findings(job(4, gpus=[capped] * 4)) == []


def test_ranks_that_share_a_core_are_oversubscribed_only_if_they_keep_it_busy():
    busy, idle = (job(2, 2, cores="0", cpu=cpu) for cpu in (0.5, 0.01))
    assert findings(job(1, cpu=1), busy) == [("oversubscribed", [], approx(20, rel=0.01))]
    assert findings(idle) == []


def test_a_healthy_job_with_jitter_gets_no_alarm():
    draw = np.random.default_rng(0)
    assert findings(*(job(n, draw.normal(1, 0.04, (n, 40 // n)), 0.02) for n in (1, 2, 4, 8))) == []


def test_repeats_that_disagree_are_noisy():
    assert findings(make_run(1, 100), make_run(2, 50), make_run(2, 80)) == [("noisy", [], 15)]


def test_what_the_source_cannot_support_is_null():
    make_study(
        job(1), job(2, fetch_s=0.2, timed=False, profile=False), make_run(4, 9, "table")
    ).report("out", formats="")
    points = json.loads(Path("out/report.json").read_text())["points"]
    unknown = dict.fromkeys(("compute", "communication", "waiting"))
    assert points[1]["breakdown_s"] == {**unknown, "data_loading": approx(4), "other": approx(20.2)}
    assert points[1]["loss_s"] == {**unknown, "data_loading": approx(4), "other": approx(0.2)}
    assert (points[2]["breakdown_s"], points[2]["loss_s"]) == (None, None)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([2, 4, 5]), st.booleans(), st.booleans())
def test_the_parts_add_up_and_none_is_negative(seed, size, timed, profile):
    draw, shape = np.random.default_rng(seed), (size, 40 // size)
    runs = [job(1)] + [
        job(
            size,
            draw.lognormal(0, 0.7, shape),
            draw.exponential(0.3, shape),
            draw.random(),
            draw.random(size),
            timed=timed,
            profile=profile,
        )
        for _ in range(2)
    ]
    row = make_study(*runs).breakdown().iloc[-1]
    assert np.nansum(parts(*runs)) == approx(row.time_s, rel=1e-12)
    assert np.nansum(parts(*runs, prefix="loss_")) == approx(
        row.time_s - row.ideal_time_s, rel=1e-9
    )
    assert np.nanmin(parts(*runs)) >= 0
    assert all(0 <= cost_s < row.time_s for _, _, cost_s in findings(*runs))


@pytest.mark.parametrize(
    ("profiled", "shown"), [(1.0, 0.9 / 1.4), (0.2, 0.9 / 1.4), (0.6, 0.6)], ids=str
)
def test_a_profile_that_is_unlike_the_timed_steps_does_not_give_the_compute_share(profiled, shown):
    # In every step, 0.9 s of computation go with a transfer of 0.5 s.
    study = make_study(replace(job(4, transfer_s=0.5), computation_fraction=profiled))
    (row,) = study.summary().itertuples()
    assert (row.computation_fraction, row.computation_vs_other) == approx((shown, 0.9 / 1.5))
    assert ("unlike the others" in " ".join(str(study).split())) == (shown != profiled)


@pytest.mark.parametrize(("once_s", "cost_s"), [(0.5, 3.75), (2, 5.75)])
def test_serial_work_recovers_only_what_its_finding_tells_of(once_s, cost_s):
    study = make_study(job(1, 4.5, steps=10), job(4, 1.5, steps=10, after_s=once_s))
    (found,) = study.findings().itertuples()
    assert found.cost_s == approx(cost_s)
    brief = " ".join(top_findings(study.results, 1).items[0].text.split())
    assert "3.75 s per epoch longer than the ideal" in brief
    assert ("spends 2.00 s of each epoch" in brief) == (once_s == 2)


def test_a_thinned_job_of_one_size_is_not_said_to_have_every_step_or_a_speedup(tmp_path):
    LongJob(steps=3000, epoch_steps=1000).write(tmp_path / "spool" / "job", whole_steps=64)
    results = Study.from_spool(tmp_path / "spool").results
    text = " ".join(compose(results, make_plan(results, Request()), []).texts())
    assert "kept singly" in text
    assert "in every step" not in text
    assert "scaling is assumed" not in text
