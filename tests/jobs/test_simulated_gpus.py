"""Whole jobs on simulated GPUs, against their true times. benchmarks/devices.py has all cases."""

import json
import re
from pathlib import Path

import pypdf
import pytest
from pytest import approx

from scalability_report import Study, diagnose
from tests.support.gpu.ground_truth import CASES, examine, record
from tests.support.gpu.jobs import POWER_W, Scenario, run
from tests.support.processes import scalability
from tests.support.recording import SPOOL

QUICK = {
    ("healthy", 4, True),
    ("slow GPU", 4, True),
    ("slow GPU", 4, "timed"),
    ("slow node", 0, True),
    ("slow link", 4, "timed"),
    ("starved loader", 4, True),
    ("one starved loader", 4, True),
    ("DDP with overlap, slow GPU", 4, "timed"),
    ("sharded", 4, "timed"),
    ("pipeline, slow GPU", 4, True),
    ("touches GPU 0 first", 0, "timed"),
}


@pytest.mark.parametrize(
    ("name", "ahead", "collectives"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.integration)
        for case in ((n, a, c) for n in CASES for a in (0, 4) for c in (True, "timed"))
    ],
)
def test_figures_and_ranks_match_the_truth(name, ahead, collectives):
    case = CASES[name]
    found = examine(case, ahead=ahead, collectives=collectives)
    assert found.step_error < 0.01
    assert max(found.exposed_error, found.busbw_error or 0, *found.cost_errors) < 0.1
    assert found.ranks_right
    assert sorted(found.kinds) == sorted(filter(None, [case.kind, *case.beside]))


def recorded(scenario, **recording):
    truth = record(scenario, SPOOL, **recording)
    return truth, Study.from_spool(SPOOL, experiment="truth"), diagnose(SPOOL).to_dict()


def test_ranks_that_wait_for_rank_0s_occasional_work_are_not_blamed():
    _, study, found = recorded(Scenario(slow={0: 3}, slow_during=range(0, 99, 6)))
    assert [(one.kind, one.ranks) for one in study.findings().itertuples()] == [("serial", [0])]
    assert found["slow_ranks"] == []


@pytest.mark.parametrize("seed", [1, 3])
def test_a_chance_lead_in_the_profiled_steps_names_no_rank(seed):
    _, study, found = recorded(Scenario(size=2, jitter=0.2, seed=seed))
    assert not any(one.ranks for one in study.findings().itertuples())
    assert found["slow_ranks"] == []


def test_ranks_that_take_turns_are_jitter_to_both_commands_by_default():
    _, study, found = recorded(Scenario("ddp", size=2, in_turn=1.6))
    assert study.findings().detail.tolist() == ["changing"]
    assert (found["slow_ranks"], "to jitter" in found["remarks"][0]) == ([], True)


def test_a_rank_that_slows_down_after_the_first_epoch_is_not_slow_throughout():
    scenario = Scenario(slow={1: 1.5}, slow_during=range(24, 99))
    _, _, found = recorded(scenario, collectives="timed")
    assert "throughout" not in found["verdict"]
    assert found["slow_ranks"][0]["lost_s"] == approx(48 * 0.05, rel=0.05)


@pytest.mark.integration
def test_a_starved_first_stage_costs_all_its_waiting():
    _, study, _ = recorded(Scenario("pipeline", slow_fetch_s={0: 0.2}))
    (finding,) = study.findings().itertuples()
    lost_s = study.summary().epoch_time_s[0] - run(Scenario("pipeline")).epoch_s
    assert (finding.detail, finding.ranks, finding.cost_s) == ("input", [0], approx(lost_s, 0.1))


@pytest.mark.parametrize("collectives", [True, "timed"])
@pytest.mark.integration
def test_a_pipeline_with_batched_sends_has_its_waiting_and_lateness(collectives):
    truth, study, _ = recorded(Scenario("pipeline"), collectives=collectives)
    waiting_s = truth.exposed_s - truth.exposed_transfer_s
    assert study.breakdown().waiting_s[0] == approx(waiting_s, rel=0.05)
    study.report("out", formats="png")
    assert {"lateness_heat_map.png", "transfer_vs_waiting_plot.png"} <= {
        p.name for p in Path("out").iterdir()
    }


def test_calls_that_could_not_be_timed_are_given_as_the_reason_for_using_the_profile():
    _, study, _ = recorded(Scenario("sharded_async", size=2), collectives="timed")
    assert any("all_gather could not be timed" in text for text in study.warnings)


def test_a_slow_gpu_is_named_without_any_collectives():
    _, study, found = recorded(Scenario(size=2, slow={1: 1.5}), collectives=False)
    assert study.findings().ranks[0] == [slow["rank"] for slow in found["slow_ranks"]] == [1]


@pytest.mark.parametrize("program", ["blocking", "ddp"])
def test_timed_calls_show_a_gpu_that_is_slow_for_a_while(program):
    scenario = Scenario(program, size=2, slow={1: 1.5}, slow_during=range(40, 60))
    _, study, found = recorded(scenario, collectives="timed")
    (slow,), (finding,) = found["slow_ranks"], study.findings().to_dict("records")
    assert (slow["rank"], slow["lost_s"]) == (1, approx(20 * 0.05, rel=0.1))
    assert (finding["ranks"], finding["cost_s"]) == ([1], approx(10 * 0.05, rel=0.1))


def test_a_slowdown_outside_the_profile_is_not_measured_by_default():
    _, study, found = recorded(Scenario(size=2, slow={1: 1.5}, slow_during=range(40, 60)))
    assert found["slow_ranks"] == []
    assert re.search("not measured. 19 of .* --collectives timed", found["verdict"])
    assert any("nothing shows on which rank" in text for text in study.warnings)


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("collectives", [True, "timed"])
def test_a_rank_that_only_the_profiler_slows_is_not_blamed(collectives, epochs):
    scenario = Scenario(size=2, epochs=epochs, steps=72 // epochs, profiler_launch_s={1: 0.008})
    _, study, found = recorded(scenario, collectives=collectives)
    assert (len(study.findings()), found["slow_ranks"]) == (0, [])
    parts = study.breakdown().iloc[0]
    assert parts.waiting_s < 0.02 * parts.time_s


def test_without_a_profile_hidden_communication_is_not_called_exposed():
    scenario = Scenario("ddp", size=2, slow={1: 1.5}, busbw_gb_s=12)
    _, study, found = recorded(scenario, collectives="timed", profile=False)
    assert study.breakdown().communication_s.isna().all()
    assert list(study.findings().kind) == ["straggler"]
    assert re.match("Slow: rank 1 .* cost at most", found["verdict"])


@pytest.mark.integration
def test_three_sizes_go_through_mlflow_to_a_pdf_that_matches_the_truth(store):
    truths = {
        size: record(Scenario(size=size, steps=96 // size, slow={3: 4 / 3}, busbw_gb_s=10), SPOOL)
        for size in (1, 2, 4)
    }
    scalability("sync", check=True)
    scalability("report", "--experiment", "truth", "--out", "out", check=True)
    report = json.loads(Path("out/report.json").read_text())
    (pdf,) = Path("out").glob("*report.pdf")
    text = " ".join(" ".join(page.extract_text() for page in pypdf.PdfReader(pdf).pages).split())
    for point, (size, truth) in zip(report["points"], truths.items(), strict=True):
        parts = point["breakdown_s"]
        assert point["epoch_time_s"] == approx(truth.epoch_s, rel=0.01)
        assert point["speedup"] == approx(truths[1].epoch_s / truth.epoch_s, rel=0.01)
        assert point["energy_wh_per_epoch"] == approx(
            size * POWER_W * truth.epoch_s / 3600, rel=0.01
        )
        assert parts["compute"] == approx(truth.compute_s, rel=0.02)
        assert parts["communication"] == approx(truth.exposed_transfer_s, rel=0.1)
        assert parts["communication"] + parts["waiting"] == approx(truth.exposed_s, rel=0.1)
        assert f"{truths[1].epoch_s / truth.epoch_s:.2f}" in text
    assert [row["busbw_gb_s"] for row in report["collectives"]] == approx([10, 10], rel=0.02)
    assert (report["findings"][0]["ranks"], report["findings"][0]["cost_s"]) == (
        [3],
        approx(0.8, rel=0.1),
    )
    assert "Rank 3 on node1 held the others up" in text
