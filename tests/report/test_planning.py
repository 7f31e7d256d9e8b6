import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from pypdf import PdfReader
from pytest import approx

from scalability_profiling.shared.job.summary import Section
from scalability_report import InputError, Study
from scalability_report.analysis.plan import make_plan
from scalability_report.analysis.request import make_request
from scalability_report.cli import main
from scalability_report.render.document import Column, Document, RowGroup, TextTable
from scalability_report.render.latex import tables_as_latex
from scalability_report.render.markdown import tables_as_markdown
from scalability_report.report.answer import lead, recommendations
from scalability_report.report.plan_tables import choices_table
from tests.support.studies import make_run, make_study

VIRGO = str(Path(__file__).parents[2] / "examples" / "virgo.csv")
CHOICES = ["recommended", "largest_efficient", "fastest", "cheapest", "least_energy"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def choices(study, *arguments):
    return study.advice(*arguments).loc[0, CHOICES].tolist()


def on(run, **facts):
    return replace(run, facts=replace(run.facts, **facts))


def table(text):
    Path("t.csv").write_text(text)
    return Study.from_csv("t.csv")


def test_each_choice_has_its_own_size():
    rows = [(1, 100, 30), (2, 48, 29), (4, 30, 20), (8, 20, 40), (16, 25, 90)]
    study = make_study(*(make_run(p, t, energy_wh=e) for p, t, e in rows))
    assert choices(study) == [4, 4, 8, 2, 4]
    assert (
        choices(study, 62.5) == choices(study, 0.625) == choices(study, "62.5%") == [8, 8, 8, 2, 4]
    )
    assert choices(study, 20) == [8, 16, 8, 2, 4]


def test_weak_scaling_compares_equal_work():
    rows = [(1, 10, 10), (2, 11, 19), (4, 20, 60)]
    study = make_study(*(make_run(p, t, dataset=100 * p, energy_wh=e) for p, t, e in rows))
    assert choices(study) == [2, 2, 4, 1, 2]
    with pytest.warns(UserWarning, match="different amounts of work"):
        study.allocation(epochs=1)


def test_the_non_distributed_run_is_advised_where_no_size_holds_against_it():
    study = make_study(make_run(1, 10, "non-distributed"), make_run(2, 9), make_run(4, 8))
    assert choices(study)[0] == 1
    assert "the non-distributed baseline" in study._repr_html_()


def test_repeats_on_both_sides_of_the_limit_are_pointed_out():
    study = make_study(make_run(1, 14), make_run(2, 9.5), make_run(2, 10.3))
    assert study.advice(70)["borderline"].item()
    assert not study.advice(50)["borderline"].item()


@pytest.mark.parametrize("seed", range(20))
def test_the_allocation_is_time_by_work_by_resources(seed):
    chance = random.Random(seed)
    size, each, epochs, runs = (chance.randint(1, most) for most in (500, 8, 900, 40))
    time_s, energy_wh, price, grams = (chance.uniform(0.1, 900) for _ in range(4))
    frame = make_study(make_run(size, time_s, energy_wh=energy_wh)).allocation(
        epochs=epochs, runs=runs, gpus_per_node=each, price_per_gpu_hour=price, grid_intensity=grams
    )
    (row,) = frame.itertuples()
    hours = time_s * epochs * runs / 3600
    assert row.hours_per_run == approx(hours / runs)
    assert (row.gpu_hours, row.price) == approx((size * hours, size * hours * price))
    assert row.node_hours == approx(-(-size // each) * hours)
    assert row.co2_kg == approx(energy_wh * epochs * runs * grams / 1e6)


def test_recorded_nodes_count_and_carry_over_to_a_forecast_without_energy():
    runs = [on(make_run(p, 3600 / p, energy_wh=9), nodes=p // 4, gpus=p) for p in (4, 8, 16)]
    frame = make_study(*runs).allocation(epochs=1, forecast=[30], grid_intensity=100)
    assert frame["nodes"].tolist() == [1, 2, 4, 8]
    assert frame["forecast"].tolist() == [False, False, False, True]
    assert frame["co2_kg"].isna().tolist() == [False, False, False, True]


def test_one_node_says_nothing_of_the_next():
    study = make_study(*(on(make_run(p, 80 / p), nodes=1, gpus=p) for p in (1, 2, 4)))
    with pytest.warns(UserWarning, match="nothing of the network"):
        assert math.isnan(study.allocation(epochs=1, forecast=8)["node_hours"].iloc[-1])


def test_a_table_of_nodes_has_gpu_hours_only_with_gpus_per_node():
    study = table("nodes,epoch_time_s\n2,1800\n")
    with pytest.warns(UserWarning, match="--gpus-per-node"):
        row = study.allocation(epochs=3, price_per_gpu_hour=2).iloc[0]
    assert row["node_hours"] == 3
    assert math.isnan(row["gpu_hours"])
    assert study.allocation(epochs=3, gpus_per_node=4)["gpu_hours"].item() == 12


def test_a_cpu_job_has_no_gpu_hours_or_price():
    study = make_study(on(make_run(2, 3600), gpus=0, nodes=1))
    row = study.allocation(epochs=1, price_per_gpu_hour=2).iloc[0]
    assert (row["worker_hours"], row["node_hours"]) == (2, 1)
    assert row[["gpu_hours", "price"]].isna().all()


def test_sections_are_flagged_and_shown_beside_the_totals():
    sections = (Section("validation", 3, 108), Section("setup", 1, 360))
    with pytest.warns(UserWarning, match="validation and setup"):
        frame = make_study(make_run(1, 72, sections=sections)).allocation(epochs=100)
    assert frame.loc[0, ["gpu_hours", "section_hours_per_run"]].tolist() == approx([2, 1.1])


def test_a_growing_global_batch_is_a_warning():
    assert "from 32 to 128" in (
        make_study(make_run(1, 9, batch=32), make_run(4, 3, batch=32))._repr_html_()
    )
    fixed = make_study(make_run(1, 9, batch=32), make_run(4, 3, batch=8))
    assert not fixed.advice()["global_batch_grows"].item()


def first_page(study, **options):
    results = study._results
    plan = make_plan(results, make_request(**options))
    choices = [choices_table(plan, basis) for basis in results.bases]
    texts = [lead(plan), recommendations(plan), *choices, *plan.caveats]
    return " ".join(map(str, texts)).replace("\\xa0", " ").replace("\xa0", " ")


def test_a_choice_that_another_strategy_beats_is_not_the_headline():
    rows = "strategy,gpus,epoch_time_s\nddp,1,100\nddp,4,28\nddp,8,20\nfsdp,8,40\nfsdp,16,25\n"
    page = first_page(table(rows))
    assert "is then the fastest" not in page
    assert "ddp on 8 GPUs does the work in 20 % less time and at 60 % less cost" in page
    assert table(rows).advice()["beaten_by_world_size"].iloc[1] == 8
    assert "But hvd on 4 GPUs does the work in the same time" in first_page(
        table("strategy,gpus,epoch_time_s\nddp,8,20\nddp,16,10\nhvd,4,10\n")
    )
    assert "hvd on 2 GPUs, with 90.0 s" in first_page(table(rows + "hvd,2,90\n"))


def test_less_work_beats_nothing():
    runs = [make_run(1, 10, dataset=900), make_run(2, 5, dataset=900)]
    assert "But" not in first_page(make_study(*runs, make_run(1, 1, "other", dataset=50)))


def test_a_size_that_failed_is_named_and_not_suggested():
    rows = "gpus,epoch_time_s\n1,100\n2,52\n"
    assert "measure that" in first_page(table(rows))
    crashed = make_study(make_run(1, 100), make_run(2, 52), make_run(4, 9, status="FAILED"))
    for study in (table(rows + "4,OOM\n"), crashed):
        assert "measure that" not in first_page(study)
        assert "size 4 was tried" in first_page(study)


def test_samples_plan_equal_work_in_weak_scaling():
    study = table("gpus,step_time_s,global_batch_size\n8,1,100\n16,1.2,200\n")
    frame = study.allocation(samples=360_000)
    assert frame["world_size"].tolist() == [8, 16, 32]
    foreseen_s = study.forecast()["step_time_s"].item()
    assert frame["hours_per_run"].tolist() == approx([1, 0.6, foreseen_s / 4])
    assert "different amounts" not in first_page(study, samples=360_000)
    for text in ("fastest per sample", "2 times the work", "give --samples"):
        assert text in first_page(study, steps=3600)
    with pytest.raises(InputError, match="global batch is not known"):
        table("gpus,step_time_s\n2,1\n").allocation(samples=3)


def test_the_first_page_gives_the_money_only_where_there_is_some():
    terms = {"epochs": 1, "price_per_gpu_hour": 2, "currency": "EUR"}
    rows = ",epoch_time_s\n1,7200\n2,3600\n"
    assert "2.00 GPU-hours, and costs 4.00 EUR" in first_page(table("gpus" + rows), **terms)
    assert "EUR" not in first_page(table("nodes" + rows), **terms)
    cpus = make_study(*(on(make_run(p, 7200 / p), gpus=0, nodes=1) for p in (1, 2)))
    assert "2.00 worker-hours and 1.00 node-hours" in first_page(cpus, epochs=1)


def test_work_in_the_wrong_unit_is_refused():
    with pytest.raises(InputError, match="--steps"):
        table("gpus,step_time_s\n2,1\n").allocation(epochs=3)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--runs 3", "--epochs"),
        ("--epochs 0", "above 0"),
        ("--epochs nan", "above 0"),
        ("--epochs 1 --currency EUR", "--price-per-gpu-hour"),
        ("--min-efficiency 170", "0.7 or 70"),
        ("--min-efficiency 1.5", "1.5 % or 150 %"),
        ("--epochs 1e308", "too large"),
        ("--forecast 1,024", "Write 1024"),
        ("--forecast 64,8,192", "Write 8192"),
        ("--forecast many", "64,128"),
        ("--publish", "--experiment"),
    ],
)
def test_a_bad_request_is_refused_before_the_source_is_read(arguments, remedy):
    done = CliRunner().invoke(main, ["report", "--csv", "absent.csv", *arguments.split()])
    assert done.exit_code == 2
    assert remedy in done.stderr


def test_the_first_page_is_the_answer_and_forecasts_stay_apart():
    plan = "--epochs 500 --runs 20 --gpus-per-node 4 --price-per-gpu-hour 2.5 --currency EUR"
    names = ["--title", "#Virgo $1", "--authors", "A. One", "--authors", "B. Two"]
    done = CliRunner().invoke(main, ["report", "--csv", VIRGO, *plan.split(), *names])
    assert "deepspeed: ask for 32 GPUs (8 nodes)" in done.stdout
    pages = [" ".join(p.extract_text().split()) for p in PdfReader("report/report.pdf").pages]
    for text in ("#Virgo $1", "A. One, B. Two", "808 GPU-hours", "2,020", "Figure 1"):
        assert text in pages[0]
    assert "≈" not in pages[0]
    report = json.loads(Path("report/report.json").read_text())
    assert [advice["recommended"] for advice in report["advice"]] == [32, 16, 16]
    assert [forecast["world_size"] for forecast in report["forecasts"]] == [64] * 3
    assert all(row["forecast"] == (row["world_size"] == 64) for row in report["allocation"])
    assert max(point["world_size"] for point in report["points"]) == 32
    assert Study.from_csv("report/summary.csv").summary()["world_size"].max() == 32
    assert "| 64 | forecast | ≈" in Path("report/tables.md").read_text()


def test_a_table_is_published_to_the_named_store(monkeypatch):
    from scalability_report.report import publishing

    calls = []
    monkeypatch.setattr(publishing, "publish_report", lambda *given: calls.append(given) or "r1")
    Path("t.csv").write_text("gpus,epoch_time_s\n2,1\n")
    with pytest.raises(InputError, match="experiment"):
        Study.from_csv("t.csv").report("out", publish=True)
    assert not Path("out").exists()
    arguments = "report --csv t.csv --experiment e --tracking-uri other.db --publish"
    assert "Published in run r1" in CliRunner().invoke(main, arguments.split()).stdout
    ((files, experiment, uri, to_import),) = calls
    assert to_import is None
    assert Path("report/report.html") in files
    assert (experiment, Path(uri).name) == ("e", "other.db")


def test_exported_tables_keep_names_as_text():
    name = "[a](b) <i>|*_ \\input{x} 5% & $#~^--"
    group = RowGroup(name, "", ((name,),))
    document = Document("", "", (TextTable("Sizes.", (Column("Name", numeric=False),), (group,)),))
    assert r"| \[a\](b) \<i\>\|\*\_ \\input{x} 5% \& \$\#\~^-- |" in tables_as_markdown(document)
    assert (
        r"{[}a{]}(b) \textless{}i\textgreater{}\textbar{}{*}\_ \textbackslash{}input\{x\} 5\% \& "
        r"\$\#\textasciitilde{}\textasciicircum{}-{}- \\"
    ) in tables_as_latex(document)
