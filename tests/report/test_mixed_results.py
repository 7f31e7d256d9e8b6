"""A folder as users have it: several workloads, units and jobs side by side. All is synthetic."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_report import Study, diagnose
from scalability_report.analysis.plan import make_plan
from scalability_report.analysis.request import Request
from scalability_report.cli import main
from scalability_report.figures.charts import EFFICIENCY, SPEEDUP, plan_charts
from scalability_report.proposal.folder import write_proposal
from scalability_report.render.terminal import format_document
from scalability_report.report import models, plan_tables, prose, tables
from scalability_report.report.compose import compose
from tests.support.proposals import TIMES, budget_of, text_of
from tests.support.studies import make_run, make_study
from tests.support.training_logs import megatron


def plain(text):
    return " ".join(text.split())


def logs(*texts):
    Path("logs").mkdir()
    for index, text in enumerate(texts):
        Path(f"logs/{index}.out").write_text(text)
    return Study.from_files("logs")


def test_nodes_and_workers_never_share_a_column_of_the_summary():
    by_node = [make_run(size, 3600 / size, "nodes", in_nodes=True) for size in (1, 2)]
    study = make_study(make_run(8, 90), make_run(16, 50), *by_node)
    found = {table.columns[0].title: table for table in tables.summary_tables(study.results)}
    assert [[group.title for group in found[unit].groups] for unit in ("Workers", "Nodes")] == [
        ["ddp"],
        ["nodes"],
    ]
    assert found["Nodes"].columns[-1].unit == "node-h"
    assert [row[-1] for row in found["Nodes"].groups[0].rows] == ["1.00", "1.00"]
    assert "8 to 16 workers or 1 to 2 nodes" in prose.scope(study.results, 0)
    _, axes = plan_charts(study.results)[0].draw()
    assert axes.get_xlabel() == "Workers or nodes"


def test_the_figures_of_a_headline_give_its_speedup_where_the_batch_follows_no_rule():
    # 64 samples in 0.5 s, and then 128 in 0.4 s on four times the GPUs.
    study = logs(megatron(8, 500, batch=64), megatron(32, 400, batch=128))
    (headline,) = prose.headlines(study.results).items
    assert plain(headline.text).startswith(
        "throughput is 128 samples/s on 8 workers and 320 samples/s on 32 workers. "
        "That is a speedup of 2.50"
    )


@pytest.mark.parametrize("name", [SPEEDUP, EFFICIENCY])
def test_a_model_of_one_size_is_not_drawn_as_scaling_perfectly(name):
    study = make_study(make_run(2, 90), make_run(4, 50), make_run(64, 9, "lone"))
    _, axes = next(chart for chart in plan_charts(study.results) if chart.name == name).draw()
    labels = {line.get_label() for line in axes.lines}
    assert "ddp" in labels
    assert "lone" not in labels


def test_many_series_of_one_size_are_counted_and_not_retold():
    lone = [make_run(8, 9, f"model {index}") for index in range(5)]
    study = make_study(make_run(2, 90), make_run(4, 50), *lone)
    items = prose.headlines(study.results).items
    assert [item.lead for item in items] == ["ddp:", ""]
    assert items[-1].text.startswith("5 series have one size only")


def test_a_table_of_the_work_needs_more_than_the_nodes():
    runs = [make_run(size, 90) for size in (8, 16)]
    runs = [replace(run, facts=replace(run.facts, nodes=run.world_size // 8)) for run in runs]
    assert tables.work_table(make_study(*runs).results) is None


def test_a_log_without_its_gpu_says_how_to_name_it():
    study = logs(megatron(8, 500), megatron(16, 300))
    assert any("--set gpu_model=" in warning for warning in study.warnings)


@pytest.mark.parametrize(("flags", "is_told"), [((), False), (("--forecast", "16"), True)])
def test_the_terminal_warns_only_of_a_forecast_that_it_shows(flags, is_told):
    Path("times.csv").write_text("GPUs,Epoch time (s)\n4,100\n8,60\n")
    done = CliRunner().invoke(main, ["report", "times.csv", *flags], catch_exceptions=False)
    assert ("rests on only two sizes" in plain(done.stderr)) is is_told
    assert "rests on only two sizes" in Path("report/report.json").read_text()
    assert "83.3 % as efficient as 4 GPUs" in plain(done.stdout)


def test_a_proposal_asks_only_for_the_overheads_that_it_lacks():
    budget = budget_of({"name": "A", "epochs": 9, "startup_s": 5, "validation_s": 0}, table=TIMES)
    warning = write_proposal(budget, Path("out")).warnings[0]
    assert re.findall(r"\w+_s\b", warning) == ["checkpoint_s"]


def table(text):
    Path("t.csv").write_text(text)
    return Study.from_files("t.csv")


def test_steps_and_runs_are_never_shown_as_epochs():
    Path("runs.csv").write_text("GPUs,strategy,Time to train (min)\n8,other,60\n16,other,40\n")
    Path("a.out").write_text(megatron(8, 500))
    found = models.training_table(Study.from_files(["runs.csv", "a.out"]).results)
    assert "Epochs/h" not in [column.title for column in found.columns]
    assert [group.title for group in found.groups] == ["megatron"]


def test_sizes_in_nodes_are_called_nodes_in_every_table():
    results = table("nodes,Epoch time (s),Memory (GiB)\n1,100,9\n2,60,9\n4,35,9\n").results
    plan = make_plan(results, Request(epochs=10))
    found = (
        models.training_table(results),
        plan_tables.forecast_table(plan, "epoch"),
        plan_tables.allocation_table(plan),
    )
    assert [one.columns[0].title for one in found] == ["Nodes"] * 3


def test_the_summary_names_the_model_where_strategies_trained_different_ones():
    text = str(table("model,strategy,GPUs,tokens/s\n8B,FSDP,8,46000\n70B,2D,256,212000\n"))
    assert "FSDP: 8B; one size only" in text
    assert "2D: 70B; one size only" in text


def cancelled(job, why=""):
    return f"slurmstepd: error: *** STEP {job}.0 ON n1 CANCELLED AT 2026-01-01T10:00:00 {why}***\n"


def test_the_output_of_several_jobs_is_not_silently_judged_as_one():
    Path("a.out").write_text("step 7 loss 1.0\n" + cancelled(11, "DUE TO TIME LIMIT "))
    Path("b.out").write_text("step 900 loss 1.0\n" + cancelled(12))
    done = CliRunner().invoke(main, ["diagnose", "a.out", "b.out"], catch_exceptions=False)
    assert "2 SLURM jobs (11 and 12)" in plain(done.stderr)
    assert "The last sign of progress: step 7 " in plain(done.stdout)


@pytest.mark.parametrize(
    ("names", "is_mixed"),
    [(("slurm-5.out", "slurm-6.out"), True), (("slurm-5_1.out", "slurm-5_1.err"), False)],
)
def test_jobs_are_also_told_apart_by_their_files_names(names, is_mixed):
    for name in names:
        Path(name).write_text("step 7 loss 1.0\n" + cancelled(9))
    assert any("SLURM jobs" in warning for warning in diagnose(list(names)).warnings) is is_mixed


def test_the_example_plan_totals_what_the_readme_says():
    root = Path(__file__).parents[2]
    done = CliRunner().invoke(main, ["proposal", str(root / "examples/playbook-plan.toml")])
    ablations = 12 * 8 * (20e9 / (64 * 6555) + 180 + 6 * 40)
    final = 32 * (1e12 / (256 * 5428) + 9 * 300 + 199 * 40)
    sentence = f"We request {1.15 * (ablations + final) / 3600:,.0f} node-hours"
    assert sentence in plain(done.stdout)
    assert sentence in (root / "README.md").read_text()


@pytest.mark.parametrize(
    ("header", "noun"), [("GPUs", "GPU"), ("Workers", "worker"), ("Nodes", "node")]
)
def test_the_report_and_the_proposal_have_one_word_for_a_size(header, noun):
    budget = budget_of(
        {"name": "A", "epochs": 1}, table=TIMES.replace("GPUs", header), gpus_per_node=4
    )
    study = Study.from_files("times.csv")
    plan = make_plan(study.results, Request(forecast=(1000,)))
    report = plain(format_document(compose(study.results, plan, [])))
    for text in (report, text_of(budget)):
        assert set(re.findall(r"\b(?:4 to 32|16|1,000) (GPU|worker|node)s", text)) == {noun}
        assert set(re.findall(r"(GPUs|Workers|Nodes) Runs", text)) == {header}
    assert plan_charts(study.results)[0].draw()[1].get_xlabel() == header
