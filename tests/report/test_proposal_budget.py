"""A proposal's sizes, hours and totals, and what it says of them."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.job.summary import Section
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.proposal import figure, tables
from scalability_report.proposal.budget import make_budget
from scalability_report.proposal.plan_file import read_plan
from scalability_report.proposal.source import read_source
from tests.support.proposals import budget_of, text_of, write_plan
from tests.support.recording import as_rank
from tests.support.studies import make_run, make_study

EXAMPLES = Path(__file__).parents[2] / "examples"


def budget_from(runs, *kinds, **keys):
    return make_budget(read_plan(write_plan(*kinds, **keys)), make_study(*runs).results)


def test_the_example_plan_adds_up():
    plan = read_plan(EXAMPLES / "virgo-plan.toml")
    budget = make_budget(plan, read_source(plan.table))
    # 769 + 120 + 200 + 50 s; and 36,360 + 1,600 + 200 s in two jobs of six hours.
    assert [row.time.hours * 3600 for row in budget.rows] == approx([1139, 38_400])
    assert [row.sizing.world_size for row in budget.rows] == [16, 32]
    assert "inconclusive" not in text_of(budget)
    assert budget.total == approx((20 * 1139 * 4 + 5 * 38_400 * 8) / 3600 * 1.15)


@pytest.mark.parametrize(
    ("keys", "name", "total"),
    [
        ({}, "gpu-hours", 3 * 7 * 16),
        ({"unit": "node-hours", "gpus_per_node": 6}, "node-hours", 3 * 7 * 3),
        ({"unit": "core-hours", "gpus_per_node": 4, "cores_per_node": 48}, "core-hours", 21 * 192),
        ({"unit_factor": 2.5, "unit_name": "credits"}, "credits", 3 * 7 * 16 * 2.5),
        ({"unit_factor": 2}, "weighted GPU-hours", 3 * 7 * 16 * 2),
    ],
)
def test_a_row_is_in_the_centres_unit_and_the_margin_is_added_to_the_sum(keys, name, total):
    budget = budget_of({"count": 3, "epochs": 720}, margin="10%", **keys)  # 720 × 35 s is 7 hours.
    assert budget.plan.unit_name == name
    assert (budget.rows[0].total, budget.total) == approx((total, total * 1.1))


@pytest.mark.parametrize(("epochs", "jobs"), [(100, 1), (101, 2), (200, 2), (201, 3)])
def test_each_job_under_a_time_limit_starts_up(epochs, jobs):
    (row,) = budget_of({"epochs": epochs, "startup_s": 100}, time_limit="1:00:00").rows
    assert row.time.hours * 3600 == approx(35 * epochs + 100 * jobs)


def test_what_was_not_measured_is_said_and_a_stated_zero_is_not():
    text = text_of(budget_of({"epochs": 10}))
    assert "Start-up, validation and checkpoints were not measured." in text
    text = text_of(budget_of({"epochs": 10, "validation_s": 0, "checkpoint_s": 7}))
    assert "Start-up was not measured." in text
    assert "10 × 7 s†" in text
    assert "Each epoch has a checkpoint." in text


def test_a_forecast_is_marked_and_has_no_measured_energy():
    kinds = {"name": "A", "epochs": 100}, {"name": "B", "epochs": 100, "workers": 12}
    budget = budget_of(*kinds, grid_intensity=200)
    measured, forecast = budget.rows
    assert (measured.energy_kwh, measured.co2_kg) == approx((5, 1))
    assert (forecast.energy_kwh, budget.energy_kwh) == (None, None)
    assert 35 < forecast.time.training_s / 100 < 60
    rows, sums = (group.rows for group in tables.request_table(budget).groups)
    assert ["*" in row[4] for row in (*rows, *sums)] == [False, True, True]
    assert "rests on a forecast" in text_of(budget)


def test_an_assumed_power_counts_the_gpus_of_a_source_that_counts_nodes():
    table = "Nodes,Epoch time (s)\n1,360\n2,180\n"
    budget = budget_of({"epochs": 20}, table=table, gpus_per_node=8, assume_watts=500)
    assert (budget.total, budget.energy_kwh) == approx((16, 8))
    assert "8.00†" in text_of(budget)


@pytest.mark.parametrize("work", [{"steps": 1000}, {"samples": 256e3}, {"tokens": 256e3 * 4096}])
def test_steps_samples_and_tokens_are_converted_by_the_batch(work):
    budget = budget_of({**work, "workers": 8}, source=str(EXAMPLES / "playbook-8b.csv"))
    assert budget.rows[0].time.training_s == approx(1000 * 256 * 4096 / (8 * 7503))


def test_overheads_are_as_measured_unless_the_plan_states_them():
    sections = (
        Section("validation", 3, 12.0),
        Section("checkpoint", 1, 9.0),
        Section("plot", 1, 1),
    )
    runs = [
        make_run(1, 100, sections=sections, wall=WallTime(20, 30, 300, 12, 9)),
        make_run(2, 50, sections=sections, wall=WallTime(26, 30, 150, 12, 9)),
    ]
    kinds = [
        {"name": "as measured", "epochs": 10},
        {"name": "stated", "epochs": 10, "checkpoint_every": 3, "validation_s": 1, "startup_s": 5},
        {"name": "larger", "epochs": 10, "workers": 4},
    ]
    budget = budget_from(runs, *kinds)
    own, stated, larger = (row.time for row in budget.rows)
    assert own.hours * 3600 == approx(500 + 26 + 10 * 4 + 9)  # The one save was a final one.
    assert stated.hours * 3600 == approx(500 + 5 + 10 * 1 + 3 * 9)
    assert (larger.startup.each_s, larger.startup.origin) == (26, "other_size")
    assert larger.validation.total_s == approx(40)
    assert "warm-up (measured at up to 30.0 s a job), the time in “plot”" in text_of(budget)


def test_a_recorded_job_gives_its_own_validation_and_checkpoints(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(4):
            for _ in recorder.steps(range(4)):
                clock.sleep(2)
            with recorder.section("validation"):
                clock.sleep(3)
            with recorder.section("checkpoint"):
                clock.sleep(1)
    keys = {"source": "scalability-spool", "unit": "node-hours"}
    (row,) = budget_of({"epochs": 100, "startup_s": 60}, **keys).rows
    assert row.total * 3600 == approx(60 + 100 * (8 + 3 + 1), rel=1e-3)


def test_time_to_target_decides_the_size_and_holds_its_validation():
    def run(size, epoch_s, target_s):
        wall = WallTime(startup=50, training=target_s - 100, validation=100)
        return make_run(size, epoch_s, wall=wall, quality=Quality({}, True, target_s))

    runs = [run(1, 100, 1000), run(2, 50, 600), run(4, 25, 500)]
    stated = {"validation_s": 30, "validation_every": "1 min"}
    saving = {"checkpoint_s": 10, "checkpoint_every": "4 min"}
    budget = budget_from(runs, {"to_target": True, **stated}, {"to_target": True, **saving})
    assert [row.sizing.world_size for row in budget.rows] == [2, 2]
    assert [row.time.hours * 3600 for row in budget.rows] == approx([50 + 600 - 100 + 8 * 30, 670])
    assert "600.0 s to target, less 100.0 s" in text_of(budget)
    assert "Throughput alone would suggest 4 workers" in text_of(budget)
    runs[2] = replace(runs[2], quality=Quality({}, True))
    with pytest.raises(InputError, match=r"runs\[1\]\.workers: no run of size 4 reached"):
        budget_from(runs, {"to_target": True, "workers": 4})


def test_the_mlperf_logs_give_two_nodes(shared_data):
    source = str(shared_data / "training-logs/mlperf/llama2_70b_lora")
    budget = budget_of({"to_target": True}, source=source, gpus_per_node=8)
    (row,) = budget.rows
    assert (row.sizing.nodes, row.charged) == (2, 16)
    assert row.time.training_s / 60 == approx(6.15, rel=0.01)
    assert row.time.hours * 3600 == approx(row.time.training_s + row.time.startup.each_s)


def test_a_series_can_be_named_by_its_workload():
    runs = [make_run(1, 100, workload="small"), make_run(1, 900, workload="large")]
    (row,) = budget_from(runs, {"name": "A\u00a0B", "epochs": 4, "strategy": "Large"}).rows
    assert row.total == approx(1)


def test_runs_that_have_only_a_time_to_target_are_drawn_once():
    budget = budget_of(
        {"to_target": True}, table="Nodes,Time to target (s)\n1,900\n2,450\n", gpus_per_node=4
    )
    assert budget.total == approx(1)
    labels = [text.get_text() for text in figure.draw(budget).legends[0].get_texts()]
    assert labels == ["by time to target", "ideal", "planned size"]


def test_noisy_advice_is_called_inconclusive():
    table = "GPUs,Epoch time (s)\n1,3.2\n1,5.8\n2,3.3\n2,4.4\n"
    assert "inconclusive" in text_of(budget_of({"epochs": 1}, table=table))


def test_a_reader_can_recompute_any_total_from_the_page():
    def product(cell):
        numbers = re.findall(r"\d[\d,.]*", cell)
        first, *others = (float(text.replace(",", "")) for text in numbers)
        return first * (others[0] if others else 1)

    rng = random.Random(7)
    results = budget_of({"epochs": 1}).results
    for _ in range(40):
        kinds = [
            {
                "count": rng.randint(1, 500),
                "epochs": rng.randint(1, 5000),
                "workers": rng.choice([4, 8, 16, 32]),
                "startup_s": rng.randint(1, 900),
                "checkpoint_s": rng.randint(1, 60),
                "checkpoint_every": rng.randint(1, 20),
                "time_limit": f"{rng.randint(1, 24)} h",
            }
            for _ in range(rng.randint(1, 6))
        ]
        margin, factor = rng.choice([0.05, 0.3]), rng.choice([0.5, 2, 7])
        plan = read_plan(write_plan(*kinds, margin=margin, unit_factor=factor))
        budget, total = make_budget(plan, results), 0
        (times,), (rows, sums) = (
            tables.time_table(budget).groups,
            tables.request_table(budget).groups,
        )
        for kind, parts, row in zip(kinds, times.rows, rows.rows, strict=True):
            busy_s = kind["epochs"] * {4: 100, 8: 60, 16: 35, 32: 25}[kind["workers"]]
            busy_s += kind["epochs"] // kind["checkpoint_every"] * kind["checkpoint_s"]
            seconds = 0
            while busy_s > 0:  # One job after the other.
                worked_s = min(busy_s, int(kind["time_limit"][:-2]) * 3600 - kind["startup_s"])
                seconds, busy_s = seconds + kind["startup_s"] + worked_s, busy_s - worked_s
            assert sum(map(product, parts[1:-1])) == approx(seconds)
            count, hours, gpus, weight, shown = map(product, row[1:6])
            assert count * hours * gpus * weight == approx(shown, rel=0.006)
            total += kind["count"] * seconds / 3600 * kind["workers"] * factor
        assert budget.total == approx(total * (1 + margin))
        assert product(sums.rows[-1][5]) == approx(budget.total, rel=0.001)


@pytest.mark.parametrize(
    ("keys", "run", "message"),
    [
        ({"margin": 15}, {}, "margin: give a share from 0 to 1"),
        ({"margin": 1}, {}, 'margin: 1 could mean 1 % or 100 %. Write "1%"'),
        (
            {"time_limit": "1 h"},
            {"epochs": 500, "checkpoint_s": 1, "checkpoint_every": "5 h"},
            "runs[2].checkpoint_every: a job needs 5.00",
        ),
        (
            {"time_limit": "1 h"},
            {"epochs": 500, "checkpoint_s": 1, "checkpoint_every": 103},
            "runs[2].checkpoint_every: a job needs",
        ),
        ({"unit": "hours"}, {}, 'unit: give "node-hours" or'),
        ({"unit": "node-hours"}, {}, "gpus_per_node: "),
        ({"unit": "core-hours", "gpus_per_node": 4}, {}, "cores_per_node: "),
        ({"margn": 0.1}, {}, "margn: there is no such key here. Did you mean “margin”"),
        ({"epochs": 3}, {}, "epochs: there is no such key here. It belongs under [[runs]]"),
        ({"time_limit": 24}, {}, "time_limit: give a time with its unit"),
        ({"time_limit": "24:00"}, {}, "time_limit: give a time with its unit"),
        ({"min_efficiency": 0}, {}, "min_efficiency: it takes a share"),
        ({"source": None}, {}, "source: name the measurements"),
        ({"source": "absent.csv"}, {}, "source: "),
        ({"tracking_uri": "a.db"}, {}, "tracking_uri: this does not go with source"),
        ({"target": "loss"}, {}, "target: "),
        ({"target": "loss<=1"}, {}, "target: No run has"),
        ({"name_pattern": "n"}, {}, "name_pattern: "),
        ({}, {"margin": 0.1}, "runs[2].margin: there is no such key here. It belongs above"),
        ({}, {"count": 0}, "runs[2].count: "),
        ({}, {"name": "First"}, "runs[2].name: “First” is used twice"),
        ({}, {"epochs": None}, "runs[2].epochs: give a run's work"),
        ({}, {"epochs": "5"}, "runs[2].epochs: give a number"),
        ({}, {"epochs": True}, "runs[2].epochs: give a number"),
        ({}, {"steps": 5}, "runs[2].steps: the work is given as epochs too"),
        ({}, {"epochs": None, "tokens": 5}, "Give the work as epochs."),
        ({}, {"epochs": None, "to_target": True}, "runs[2].to_target: no run"),
        ({}, {"strategy": "zero"}, "runs[2].strategy: the source has no “zero”"),
        ({}, {"workers": 2}, "runs[2].workers: there is no forecast for 2 GPUs"),
        ({}, {"startup_s": -1}, "runs[2].startup_s: "),
        ({}, {"checkpoint_every": 5}, "runs[2].checkpoint_every: no single checkpoint was timed"),
        ({}, {"startup_s": 60, "time_limit": "1 min"}, "runs[2].time_limit: start-up alone"),
        ({"source": str(EXAMPLES / "virgo.csv")}, {}, "runs[1].strategy: the source has several"),
    ],
)
def test_a_mistake_is_reported_with_its_key(keys, run, message):
    with pytest.raises(InputError, match=rf"^plan\.toml: .*{re.escape(message)}"):
        budget_of({"name": "First", "epochs": 1}, {"epochs": 1, **run}, **keys)
