"""Tables as people save them."""

import datetime
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pypdf
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_report import InputError, Study
from scalability_report.cli import main
from scalability_report.sources.table import files
from tests.support.studies import make_run, make_study

VIRGO = Path(__file__).parents[2] / "examples" / "virgo.csv"


def read(text, encoding="utf-8", **keywords):
    Path("table.csv").write_bytes(text.encode(encoding))
    return Study.from_csv("table.csv", **keywords)


def test_the_virgo_example_gives_its_published_speedup():
    point = Study.from_csv(VIRGO).summary().query("strategy == 'deepspeed'").iloc[-1]
    assert (point.speedup, point.efficiency) == approx((5.63, 0.704), abs=0.001)


@pytest.mark.parametrize(
    "text",
    [
        "world_size,epoch_time_s\n4,3690\n8,90.5",
        "GPUs,Epoch time (s)\r\n4,3690\r\n8,90.5\r\n\r\n",
        "Our study, 2026\n\n,# GPUs,Avg. time per epoch [sec],\n,4,3690,\n,,,\n,8,90.5,",
        "Workers;Epoch time\n4;3.690,0\n8;90,5",
        "sep=;\nnum_gpus;s/epoch\n4;3 690\n8;90,5\nSource: our own runs",
        'nGPUs,epochTimeMs\n4,"3,690,000"\n8,9.05e4',
        "Nodes\tGPUs per node\tTime (min)\n1\t4\t61.5\n2\t4\t90.5 s",
        "world size,duration\n4 GPUs,1:01:30\n8 GPUs,1:30.5\nTotal,1:03:00.5",
        "gpus,epoch time (mm:ss)\n4.0,61:30\n8.0,1m 30.5s",
        "| GPUs | Epoch time (h) |\n|---|---|\n| 4 | 1.025 |\n| 8 | 90500 ms |",
        "method,gpus,time\n,,(min)\nDDP,4,61.5\nddp,8,90.5 s",
        "gpus,num_workers,rank,time_s\n4,2,0,3690 ± 7\n8x A100,2,0,90.5",
        "GPU,workers,epochs,Total time (s),status\nA100,4,2,7380,ok\n,8,10,905,ok\n,8,1,3,FAILED",
        "gpus,epoch,time_s\n4,0,9999\n4,1,3690\n8,0,9999\n8,1,90\n8,2,91",
        "gpus,epoch_time_s\n4,3680\n8,90.5\ngpus,epoch_time_s\n4,3700\n16,OOM",
    ],
)
def test_every_spelling_gives_the_same_points(text):
    points = read(text).summary()
    assert points.world_size.tolist() == [4, 8]
    assert points.epoch_time_s.tolist() == approx([3690, 90.5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_names_and_units_survive_every_encoding(encoding):
    point = read("strategy,gpus,step time (µs)\nétude,2,500", encoding).summary().iloc[0]
    assert (point.strategy, point.step_time_s) == ("étude", approx(0.0005))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("first", ["Ökonomie", "étude"])
def test_utf_16_without_a_mark_may_start_with_an_accent(first, encoding):
    assert read(f"{first},gpus,time\na,2,5", encoding).summary().epoch_time_s.tolist() == [5]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("first", ["名前", "一覧"])
def test_utf_16_that_cannot_be_told_is_refused_for_its_encoding(first, encoding):
    with pytest.raises(InputError, match=r"its encoding cannot be told.*CSV in UTF-8"):
        read(f"{first},gpus,time\na,2,5", encoding)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('gpus,time\n1,5\n2,"1,234"', "row 3, column “time”: “1,234” may mean 1.234 or 1234"),
        ("gpus;time\n1;1.234", "row 2, column “time”: “1.234” may mean"),
        ("gpus,time\n1,1:30", "row 2, column “time”: “1:30” may be minutes"),
        ("gpus,time\n\n1,0", "row 3, column “time”: “0” must be above 0"),
        ("gpus,time\n1,-4", "row 2, column “time”: “-4” must be above 0"),
        ("gpus,time\n0,4", "row 2, column “gpus”"),
        ("gpus,time\n1.5,4", "row 2, column “gpus”"),
        ("gpus,time\n,4", "row 2, column “gpus”"),
        ("gpus,time\n1,inf", "row 2, column “time”"),
        ("gpus,time\n1,4 kg", "the unit “kg”"),
        ("gpus,time,energy\n1,4,-1", "row 2, column “energy”"),
        ("gpus,time\n1,4,5", "row 2 has more cells"),
        ("gpus,time (s),time (min)\n1,60,2", "two columns"),
        ("nodes,devices,time\n1,8,100\n2,8,52", "“GPUs per node”"),
        ("gpus,time (mm:ss)\n1,25:30:00", "has hours"),
        ("gpus,samples/s/node\n4,1000", "needs a column “nodes”"),
        ("gpus,loss\n1,4", "no column for the speed"),
        ("gpus,time\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, message):
    with pytest.raises(InputError) as raised:
        read(text)
    assert message in str(raised.value)


def test_the_decimal_option_settles_a_doubt():
    assert read("gpus\ttime\n1\t1,234", decimal=".").summary().epoch_time_s[0] == 1234
    assert read("gpus\ttime\n1\t1,234", decimal=",").summary().epoch_time_s[0] == 1.234


@given(st.integers(1, 10**9), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_a_number_reads_back_in_every_locale(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert read(f"gpus\ttime_s\n1\t{text}").summary().epoch_time_s[0] == approx(cents / 100)


@given(st.text('0123456789.,:;e-+ "\n\tsmh%', max_size=24))
def test_any_text_gives_positive_times_or_one_clear_error(text):
    try:
        points = read(f"gpus,time,energy\n1,{text}").summary()
    except InputError:
        return
    assert (points.epoch_time_s > 0).all()


@pytest.mark.parametrize(
    ("header", "rates"),
    [
        ("Throughput (ms/sample)", (10, 10 / 3)),
        ("Throughput (k img/s)", (0.1, 0.3)),
        ("Per-GPU throughput", (100, 75)),
        ("Throughput (images/s)", (100, 300)),
        ("samples/s/GPU", (100, 75)),
        ("img/min", (6e3, 18e3)),
    ],
)
def test_throughput_is_the_whole_jobs_per_second(header, rates):
    points = read(f"gpus,{header}\n1,{rates[0]}\n4,{rates[1]}").summary()
    assert points.samples_per_s.tolist() == approx([100, 300])
    assert points.efficiency.tolist() == approx([1, 0.75])


def test_a_step_time_without_a_batch_size_says_what_is_assumed():
    assert any("--scaling weak" in w for w in read("gpus,step_time_s\n1,2\n4,2.5").warnings)


@pytest.mark.parametrize(
    "text", ["Throughput (s/it)\n1,0.5", "Speed\n1,2 it/s", "Speed\n1,0.5 s/it", "steps/s\n1,2"]
)
def test_a_rate_of_steps_is_a_step_time(text):
    assert read(f"gpus,{text}").summary().step_time_s.tolist() == [0.5]


def test_settings_are_filled_down_and_those_that_we_do_not_know_are_named():
    study = read("model,gpus,bucket,time_s\na,1,512,9\n,2,512,5\nb,1,512,7\n,2,512,4\n,2,64,4")
    assert study.summary().epoch_time_s.tolist() == [9, 5, 7, 4, 4]
    assert any("“bucket” (“512” and “64”) are kept apart" in warning for warning in study.warnings)


def test_a_summary_of_throughput_on_nodes_reads_back():
    original = read("nodes,samples/s\n1,1000\n2,1900", assume_watts=300)
    original.report("out", formats=[])
    assert str(Study.from_csv("out/summary.csv")) == str(original)


def test_nodes_are_never_billed_as_gpus():
    assert read("nodes,epoch_time_s\n1,8\n2,5").summary().gpu_hours_per_epoch.isna().all()


def test_models_are_kept_apart_and_energy_has_its_unit():
    points = read("model,gpus,time_s,Energy (kJ)\na,1,8,36\nb,1,80,2 kWh").summary()
    assert points.energy_wh_per_epoch.tolist() == approx([10, 2000])


def test_a_workbook_with_merged_cells_times_and_several_sheets():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Runs")
    rows = [["ddp", 4, datetime.time(0, 1, 30)], [None, 8, datetime.timedelta(seconds=50)]]
    for row in [["Results"], [], ["Strategy", "GPUs", "Epoch time"], *rows]:
        sheet.append(row)
    sheet.merge_cells("A4:A5")
    book.save("one.xlsx")
    assert Study.from_csv("one.xlsx").summary().speedup.tolist() == approx([1, 1.8])
    book.copy_worksheet(sheet)
    book.save("two.xlsx")
    with pytest.raises(InputError, match="--sheet"):
        Study.from_csv("two.xlsx")
    assert len(Study.from_csv("two.xlsx", sheet="Runs").summary()) == 2


def test_a_table_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read("gpus,time\n" + "1,2\n" * 5)


@pytest.mark.parametrize("options", [{}, {"scaling": "weak", "assume_watts": 250}])
def test_our_own_summary_reads_back(options):
    work = {"batch": 32, "dataset": 6400, "gpu": "A100"}
    original = make_study(
        make_run(1, 80, "non-distributed", energy_wh=7, computation_fraction=1.0, **work),
        *(make_run(4, time_s, "=1+1 é", **work) for time_s in (21, 24)),
        make_run(4, 12, "=1+1 é", **{**work, "batch": 512}),
        **options,
    )
    original.report("out", formats=[])
    pd.testing.assert_frame_equal(Study.from_csv("out/summary.csv").summary(), original.summary())


def test_assumed_power_is_labelled_everywhere_and_never_replaces_a_measurement():
    Path("t.csv").write_text("gpus,epoch_time_s,energy_wh\n1,36,2\n4,12,")
    arguments = ["report", "--csv", "t.csv", "--assume-watts", "300", "--formats", "svg"]
    done = CliRunner().invoke(main, arguments)
    assert "~4.00" in done.stdout
    assert "estimate" in done.stdout
    points = json.loads(Path("report/report.json").read_text())["points"]
    energies = [(point["energy_wh_per_epoch"], point["energy_estimated"]) for point in points]
    assert energies == [(2, False), (approx(4), True)]
    assert "estimated" in Path("report/gpu_energy_plot.svg").read_text()
    summary = pypdf.PdfReader("report/report.pdf").pages[0].extract_text()
    assert "an estimated 4.00 Wh" in " ".join(summary.split())
    assert CliRunner().invoke(main, [*arguments, "--assume-watts", "nan"]).exit_code == 2
