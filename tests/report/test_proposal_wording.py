"""A proposal that rests on restarts, misses and baselines, and the sentences that say so."""

from pathlib import Path

import pytest
from pytest import approx

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.job.summary import Section
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.model import Measurement
from scalability_report.proposal import figure, tables
from scalability_report.proposal.budget import make_budget
from scalability_report.proposal.folder import write_proposal
from scalability_report.proposal.plan_file import read_plan
from tests.support.proposals import budget_of, text_of, write_plan
from tests.support.studies import make_run, make_study

BY_EPOCH = "gpus,epoch,epoch_time_s,val_loss\n4,1,130,3\n4,2,100,2\n4,3,100,1\n8,1,52,3\n8,2,52,2\n"
TO_TARGET = "gpus,time_to_target_s,status\n8,1000,success\n16,520,success\n16,5000,aborted\n"


def restarted_study(lost_s=20.3):
    """Two workers fail after validating epoch 3, and resume from the checkpoint after epoch 1."""
    return make_study(
        make_run(1, 20, "non-distributed", quality=Quality({}, True, 100), wall=WallTime(5)),
        make_run(
            2,
            10,
            epochs=tuple(Measurement(10, number) for number in (0, 1, 2, 2, 3, 4, 5)),
            sections=(Section("validation", 8, 16), Section("checkpoint", 3, 9)),
            wall=WallTime(13, 0, 60, 16, 9, lost_s),
            quality=Quality({}, True, 90),
            attempts=2,
        ),
    )


def plan_on(study, *kinds):
    return make_budget(read_plan(write_plan(*kinds)), study.results)


@pytest.mark.parametrize("lost_s", [19.7, 20.3])
def test_a_planned_run_does_not_inherit_a_measured_restart(lost_s):
    study = restarted_study(lost_s)
    (row,) = plan_on(study, {"epochs": 1000, "workers": 2}).rows
    assert (row.time.validation.times, row.time.checkpoint.times) == (1000, 500)
    assert row.time.hours * 3600 == approx(6.5 + 1000 * (10 + 2) + 500 * 3)
    with pytest.warns(UserWarning, match="ddp: "):
        hours = study.allocation(epochs=1000).section_hours_per_run.max()
    assert hours * 3600 == approx(1000 * 2 + 500 * 3)


def test_a_restart_within_the_time_to_target_is_named():
    text = text_of(plan_on(restarted_study(), {"to_target": True, "workers": 2}))
    assert "On 2 workers, the measurements had 1 restart" in text
    assert "The time to target includes a measured restart." in text
    assert "is 1 worker, though that is inconclusive." in text


def test_a_borrowed_baseline_is_advised_and_can_be_planned():
    budget = plan_on(restarted_study(), {"epochs": 10}, {"to_target": True, "workers": 1})
    assert [row.sizing.world_size for row in budget.rows] == [1, 1]
    assert [row.time.training_s for row in budget.rows] == [200, 100]
    assert budget.rows[0].time.startup.each_s == 5
    assert "This is the non-distributed baseline." in text_of(budget)


def test_stated_checkpoints_take_the_place_of_those_within_the_time_to_target():
    saving = {"checkpoint_s": 600, "checkpoint_every": "40 s"}
    (row,) = plan_on(restarted_study(), {"to_target": True, "workers": 2, **saving}).rows
    assert row.time.hours * 3600 == approx(6.5 + 90 - 3 * 3 + 2 * 600)


def test_a_sum_of_epochs_is_not_said_to_include_validation():
    keys = {"table": BY_EPOCH, "target": "val_loss<=1"}
    budget = budget_of({"to_target": True}, **keys)
    assert budget.rows[0].sizing.world_size == 4
    assert "with validation" not in text_of(budget)
    assert budget.rows[0].time.validation is None
    (row,) = budget_of({"to_target": True, "validation_s": 60}, **keys).rows
    assert row.time.hours * 3600 == approx(330 + 3 * 60)


def test_validation_that_cannot_be_taken_out_of_a_time_to_target_is_refused():
    with pytest.raises(InputError, match=r"runs\[1\]\.validation_s: the time to target includes"):
        budget_of({"to_target": True, "validation_s": 60}, table=TO_TARGET)


def test_aborted_runs_are_misses_and_not_unusable():
    text = text_of(budget_of({"to_target": True}, table=TO_TARGET))
    assert all(words in text for words in ("1 of 2", "inconclusive", "rest on 3 measured runs"))
    assert "could not be used" not in text


def test_unusable_runs_are_counted_against_all_of_the_sources():
    table = "gpus,epoch_time_s,status\n1,10,ok\n2,5,ok\n2,5,ok\n4,,failed\n"
    assert "Of the source's 4 runs, 1 failed" in text_of(budget_of({"epochs": 1}, table=table))


def test_the_mlperf_proposal_says_what_it_rests_on(shared_data):
    keys = {"source": str(shared_data / "training-logs/mlperf/llama2_70b_lora"), "gpus_per_node": 8}
    budget = budget_of(
        {"name": "Steps", "steps": 10_000, "workers": 16},
        {"name": "Long", "samples": 1e6, "time_limit": "4 h"},
        **keys,
    )
    text = text_of(budget)
    assert "until eval_accuracy ≤ 0.925, with validation" in text
    assert "We chose this size. Its efficiency by throughput is 78.5 %." in text
    assert "“Long” follow throughput, by which the efficiency on 2 nodes is 99.7 %." in text
    assert "A run of “Long” takes 7 jobs, and the time of the checkpoints" in text
    steps = tables.time_table(budget).groups[0].rows[0]
    share = float(steps[3].split()[0]) / 100
    assert 10_000 * 0.2102 * (1 + share) + 241.4 == approx(float(steps[-1]) * 3600, rel=1e-3)
    assert "The measurements do not name the GPU model." in text
    named = budget_of({"to_target": True}, set=["gpu_model=B200"], **keys)
    assert "The GPUs were B200." in text_of(named)


def test_a_forecast_between_measured_nodes_reads_well():
    table = "Nodes,Time to target (s),Energy (Wh)\n1,900,50\n8,200,80\n"
    budget = budget_of({"to_target": True, "workers": 4}, table=table, gpus_per_node=8)
    text = text_of(budget)
    assert "Nor does" not in text
    assert "It is not forecast, so no total of energy" in text
    warnings = " ".join(write_proposal(budget, Path("out")).warnings)
    assert "gpus_per_node" not in warnings
    assert 'set = { gpu_model = "H100" }' in warnings


def test_series_have_plain_names_and_each_has_a_visible_ideal(shared_data):
    kinds = [{"strategy": name, "to_target": True} for name in ("flux1", "llama31_8b", "retinanet")]
    budget = budget_of(*kinds, source=str(shared_data / "gpu-runs/mlperf-florida.csv"))
    assert "training (" not in text_of(budget)
    drawn = figure.draw(budget)
    assert drawn.legends[0].get_texts()[0].get_text() == "flux1, by throughput"
    ideals = [line for line in drawn.axes[0].lines if line.get_linestyle() == "--"]
    assert sorted(line.get_ydata()[-1] for line in ideals) == approx([256 / 16, 256 / 8])


def test_a_small_row_does_not_give_the_total_false_precision():
    budget = budget_of({"epochs": 13_531}, {"epochs": 3})  # At 16 GPUs × 35 s.
    rows, sums = (group.rows for group in tables.request_table(budget).groups)
    assert [row[4] for row in (*rows, *sums)] == ["2,105", "0.467", "2,105"]
