"""Tables as they are published: in a README, wide, aligned, several in a file, or left open."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from scalability_report import InputError, Study
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.table.files import NoTableError
from scalability_report.sources.table.runs import read_frame, read_table

quick = settings(max_examples=40, derandomize=True, deadline=None)


def read(text, **options):
    return read_table(Path("results.md"), text.encode(), ReadOptions(**options))


def read_file(path, **options):
    return read_table(path, path.read_bytes(), ReadOptions(**options))


def markdown(*rows):
    lines = [f"| {' | '.join(row.split(';'))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0].split(";")) + "|", *lines[1:]]) + "\n\n"


def rates(records):
    """Return each run's workload, strategy, size and work per second."""
    return [
        (run.workload, run.strategy, run.world_size, round(1 / run.settled.time_s, 6))
        for run in records.runs
    ]


def says(records, words):
    return any(words in note for note in records.notes)


@pytest.mark.parametrize(
    ("name", "size", "efficiencies"),
    [
        ("gbs-column.csv", 32, [0.952]),
        ("cluster-column.csv", 4, [0.95, 0.95]),
        ("cluster-column.csv", 16, [0.898]),
        ("speed-header.md", 8, [0.9]),
        ("tps-header.md", 4, [0.984]),
        ("speed-in-seconds.md", 32, [0.857]),
        ("two-speed-columns.csv", 32, [0.9375]),
        ("tokens-as-samples.csv", 32, [0.925]),
        ("error-cell.csv", 8, [0.9]),
        ("wide-table.md", 8, [0.9, 0.889]),
        ("table-in-readme.md", 4, [0.9]),
    ],
)
def test_each_case_gives_its_efficiency(shared_data, name, size, efficiencies):
    points = Study.from_csv(shared_data.parent / "cases" / "tables" / name).summary()
    assert points[points.world_size == size].efficiency.tolist() == approx(efficiencies, abs=6e-4)


def test_a_readme_gives_what_its_csv_gives(shared_data):
    def facts(name):
        return [
            (
                run.workload,
                run.strategy,
                run.settled,
                run.facts,
                replace(run.training, flops_source=""),
            )
            for run in read_file(shared_data / "gpu-runs" / name).runs
        ]

    assert facts("llm-foundry-README.md") == facts("llm-foundry.csv")


def test_captions_give_torchtitans_sizes_and_models(shared_data):
    path = shared_data / "gpu-runs" / "torchtitan-llama3.md"
    records = read_file(path, settings={"gpus": "4"})
    assert [rate for rate in rates(records) if rate[1] == "FSDP"] == [
        ("Llama 3.1 8B", "FSDP", 8, 8 * 5762),
        ("Llama 3.1 8B", "FSDP", 128, 128 * 5605),
    ]
    assert says(records, "table 3 (line 42) is read as gpus = 128, global batch size = 256")
    assert {run.world_size for run in read_file(path, table=1, settings={"gpus": "4"}).runs} == {4}


def test_a_table_of_bandwidths_is_told_to_have_no_training_speed(shared_data):
    with pytest.raises(InputError, match="Those are bandwidths"):
        read_file(shared_data / "gpu-runs" / "ultrascale-bandwidth.csv")


def test_a_time_to_train_is_a_basis_of_its_own(shared_data):
    runs = read_file(shared_data / "gpu-runs" / "mlperf-power.csv").runs
    ones = [run for run in runs if (run.workload, run.world_size) == ("resnet", 1)]
    assert {run.basis for run in runs} == {"run"}
    assert fmean(run.settled.time_s for run in ones) == approx(801.7, rel=0.005)
    assert fmean(run.settled.energy_wh for run in ones) == approx(1568, rel=0.005)
    assert all(run.quality.time_to_target_s == run.settled.time_s for run in runs)


def test_a_step_time_stays_the_basis_beside_a_time_to_train():
    records = read(
        "gpus,status,init_s,Time to train (min),eval_s,samples_to_target,median_step_s\n"
        "8,success,30,10,100,4096,0.5\n8,aborted,30,20,100,,0.5\n8,aborted,30,20,100,,"
    )
    reached, aborted, untimed = records.runs
    assert (reached.basis, reached.settled.time_s) == ("step", 0.5)
    assert (reached.quality.time_to_target_s, reached.quality.samples_to_target) == (600, 4096)
    assert (reached.wall.startup, reached.wall.training, reached.wall.total_s) == (30, 500, 630)
    assert (aborted.quality.has_target, aborted.quality.time_to_target_s) == (True, None)
    assert (untimed.quality.has_target, untimed.settled, records.excluded) == (True, None, ())


@pytest.mark.parametrize(
    "text",
    [
        markdown(
            "**GPUs**;Throughput<br>(img/s)[^1]", "`1`;[100](log.txt)", "8;**720**<sup>2</sup>"
        ),
        markdown("GPUs;img/s", "1;100\\*", "8;~~650~~ 720 (7.2x)"),
        markdown(" ; ", "GPUs;img/s", "1;100¹", "8;720"),
        markdown("Unit;GPUs;Throughput", "img/min;1;6000", "img/min;8;43200"),
        "Our results on two days\n\nGPUs   Throughput (img/s)\n----   ----\n   1   100\n   8   720",
        "gpus img/s\n1 100\n8 720",
        "+------+-------+\n| GPUs | img/s |\n+------+-------+\n| 1 | 100 |\n| 8 | 720 |",
        "┃ GPUs ┃ img/s ┃\n┡━━━━━━╇━━━━━━━┩\n│ 1    │ 100   │\n│ 8    │ 720   │",
        "gpus,img/s\n1,100\ngpus,img/s\n8,720",
        markdown("1 GPU (img/s);8 GPUs (img/s)", "100;720"),
        "Throughput in images/s:\n\n" + markdown("1 GPU;8 GPUs", "100;720"),
        markdown("1x A100 samples/s/GPU;8x A100 samples/s/GPU", "100;90"),
    ],
)
def test_every_form_gives_the_same_rates(text):
    assert rates(read(text)) == [("", "training", 1, 100), ("", "training", 8, 720)]


@pytest.mark.parametrize("cell", ["100<br>200", "10<sup>3</sup>", "10³", "fast", "4 kg", "-5"])
def test_an_unreadable_cell_excludes_only_its_row(cell):
    records = read(markdown("GPUs;img/s", "1;100", f"2;{cell}"))
    assert len(records.runs) == 1
    assert [(one.run, "“img/s”" in one.reason) for one in records.excluded] == [("row 4", True)]


def test_an_aligned_row_with_a_gap_is_not_read_from_the_wrong_column():
    records = read("GPUs  img/s  loss\n1     100    2.5\n2            2.4")
    assert (len(records.runs), len(records.excluded)) == (1, 1)


def test_a_column_for_each_precision_keeps_its_own_batch():
    records = read(
        markdown(
            "GPUs;Batch size / GPU (FP32);Batch size / GPU (mixed precision);Throughput - FP32;"
            "Throughput - mixed precision;Throughput speedup (FP32 - mixed precision);"
            "Weak scaling - FP32",
            "1;32;64;100;250;2.5;1",
            "8;32;64;720;OOM;-;7.2",
        )
    )
    assert [rate[1:] for rate in rates(records)] == [
        ("FP32", 1, 100),
        ("FP32", 8, 720),
        ("mixed precision", 1, 250),
    ]
    assert [run.facts.global_batch_size for run in records.runs] == [32, 256, 64]
    assert [one.kind for one in records.excluded] == ["out_of_memory"]


def test_columns_named_only_by_strategy_ask_what_they_hold():
    text = markdown("GPUs;DDP;FSDP", "1;10;20", "2;5;8")
    with pytest.raises(InputError, match="--set cells=epoch_time_s"):
        read(text)
    runs = read(text, settings={"cells": "epoch_time_min"}).runs
    assert [(run.strategy, run.settled.time_s) for run in runs[1::2]] == [
        ("DDP", 300),
        ("FSDP", 480),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "## A\n" + markdown("GPUs;img/s", "1;100") + "## B\n" + markdown("img/s;GPUs", "50;2"),
        "# A\ngpus,img/s\n1,100\n# B\nimg/s,gpus\n50,2",
        markdown("GPUs;img/s", "**A**;", "1;100", "**B**;", "2;50"),
    ],
)
def test_tables_and_sections_that_name_no_model_stay_apart(text):
    assert rates(read(text)) == [("A", "training", 1, 100), ("B", "training", 2, 50)]


def test_tables_are_listed_and_one_can_be_picked():
    text = "## Training\n" + markdown("GPUs;img/s", "1;100") + "## Inference\n"
    text += markdown("GPUs;img/s", "1;900") + "## Other\n" + markdown("Method;img/s", "a;7")
    records = read(text)
    assert rates(records) == [("", "training", 1, 100)]
    assert says(records, "table 3 (line 12, “Other”)")
    assert says(records, "--table 3 --set gpus=8")
    assert rates(read(text, table=2)) == [("", "training", 1, 900)]
    with pytest.raises(InputError, match=r"no table 4.*table 1 \(line 2, “Training”\)"):
        read(text, table=4)


@pytest.mark.parametrize(
    "caption",
    ["From 8 to 64 GPUs", "On 8 and 16 GPUs", "2 nodes with 8 GPUs", "8 GPUs per node", "2x8 GPUs"],
)
def test_a_caption_that_is_not_plain_gives_no_size(caption):
    with pytest.raises(InputError, match="--set gpus=8"):
        read(f"{caption}\n\n" + markdown("Method;img/s", "a;7"))


@pytest.mark.parametrize("text", ["", "Some notes, on time, and GPUs we use.\nMore.", "a,b\n1,2"])
def test_a_file_without_results_can_be_skipped(text):
    with pytest.raises(NoTableError):
        read(text)


def test_an_unknown_setting_separates_series_and_results_do_not():
    text = (
        "gpus,fabric,loss,seed,img/s\n1,ib,2.1,1,100\n1,ib,2.2,2,102\n1,eth,2.3,3,99\n2,ib,2,4,190"
    )
    assert [run.workload for run in read(text).runs] == ["fabric ib"] * 2 + [
        "fabric eth",
        "fabric ib",
    ]
    assert {run.workload for run in read(text, columns=(("ignore", "Fabric"),)).runs} == {""}


def test_words_under_a_results_name_are_a_setting_and_spellings_are_joined():
    records = read("model,gpus,kernel,img/s\nGPT,1,flash,9\ngpt,1,eager,5\nGPT,2,flash,17")
    names = [run.workload for run in records.runs]
    assert names == ["GPT, kernel flash", "GPT, kernel eager", "GPT, kernel flash"]


def test_a_column_that_may_be_a_result_stops_and_its_flags_settle_it():
    text = "gpus,my figure,img/s\n1,0.31,100\n1,0.32,102\n2,0.33,190"
    with pytest.raises(InputError) as raised:
        read(text)
    flags = re.findall(r"--column ('.*?')", str(raised.value))
    ignore, label = (tuple(shlex.split(flag)[0].split("=")) for flag in flags)
    assert len({run.workload for run in read(text, columns=(ignore,)).runs}) == 1
    assert len({run.workload for run in read(text, columns=(label,)).runs}) == 3


def test_what_changes_with_the_size_gives_no_silent_speedup():
    assert says(read("gpus,grid,time_s\n1,64,9\n2,128,9"), "--column label=grid")
    for column, one, other in [("heads", 16, 32), ("Size", "5B", "9B"), ("Net", "5B", "9B")]:
        runs = read(f"gpus,{column},time_s\n1,{one},9\n2,{other},9").runs
        assert len({(run.workload, run.training.parameters) for run in runs}) == 2


def test_time_and_throughput_that_disagree_are_reported():
    header = "gpus,samples/s,epoch_time_s\n1,5000,16.0\n"
    assert says(read(header + "2,5600,9.2"), "56 % and “epoch_time_s” one of 87 %")
    assert not says(read(header + "2,8700,9.2"), "disagree")


def test_flags_settle_what_a_table_leaves_open():
    columns = (("nodes", "Boxes"), ("throughput", "Perf (k tok/min/GPU)"))
    text = "Boxes,Perf (k tok/min/GPU),model\n2,6,a"
    (run,) = read(text, columns=columns, settings={"gpus_per_node": "4", "model": "b"}).runs
    assert (run.world_size, run.basis, run.workload) == (8, "token", "a")
    assert 1 / run.settled.time_s == approx(800)
    with pytest.raises(InputError, match="Did you mean “gpus”"):
        read(text, settings={"gpsu": "8"})


def test_a_dataframe_keeps_its_types():
    frame = pd.DataFrame(
        {
            "epoch_time": pd.to_timedelta([90.5, 50, None], unit="s"),
            "compile": [np.True_, False, pd.NA],
            "energy_wh": np.array([1.234, np.nan, 1], "float32"),
        },
        index=pd.Index([1, 2, 4], name="gpus"),
    )
    records = read_frame(frame, ReadOptions())
    found = [(run.strategy, run.settled.time_s, run.settled.energy_wh) for run in records.runs]
    assert found == [("training + compile", 90.5, approx(1.234)), ("training", 50, None)]
    assert [one.run for one in records.excluded] == ["row 2"]


@quick
@given(
    st.dictionaries(st.integers(1, 4096), st.integers(1, 10**6), min_size=2, max_size=5),
    st.sampled_from(["{}", "**{}**", "`{}`", "[{}](x.log)", "{}[^a]", "<b>{}</b>"]),
)
def test_narrow_wide_and_aligned_tables_agree(speeds, style):
    narrow = markdown("GPUs;img/s", *(f"{n};{style.format(v)}" for n, v in speeds.items()))
    wide = markdown(
        ";".join(f"{n} GPUs img/s" for n in speeds), ";".join(map(str, speeds.values()))
    )
    aligned = "GPUs   img/s\n" + "\n".join(f"{n:4} {v:7}" for n, v in speeds.items())
    for text in (narrow, wide, aligned):
        assert {run.world_size: 1 / run.settled.time_s for run in read(text).runs} == approx(speeds)


@settings(quick, max_examples=300)
@given(st.lists(st.sampled_from([*"||\n\n ,-#18", "|---|---|\n", "GPUs", "img/s", "DDP ", "<br>"])))
def test_any_document_gives_runs_or_one_clear_error(pieces):
    for start in ("", "| GPUs | img/s |\n|---|---|\n", "GPUs  DDP img/s  ZeRO img/s\n1  2  3\n"):
        try:
            runs = read(start + "".join(pieces)).runs
        except InputError:
            continue
        assert all(run.settled.time_s > 0 for run in runs)
