"""Workloads, layouts, tokens, MFU and memory in the report, on synthetic runs."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from pypdf import PdfReader
from pytest import approx

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.memory import Memory
from scalability_profiling.shared.job.training import Training
from scalability_profiling.shared.layout import Layout
from scalability_report import Study
from scalability_report.analysis.peaks import peak_tflops
from scalability_report.model import Exclusion, Measurement
from scalability_report.report.models import winners_table
from scalability_report.report.tables import summary_tables
from tests.support.studies import make_run, make_study

GIB = 2**30
MODEL = Training(10**9, precision="bf16", sequence_length=1000, flops_per_step=64 * 6e12)


def run(size, step_s, strategy="gpt", *, gpu="NVIDIA A100-SXM4-80GB", training=MODEL, **more):
    """A step of 64 sequences. Keywords that `Layout` has go there."""
    given = {key: more.pop(key) for key in ("tp", "pp", "zero", "micro_batch") if key in more}
    layout = Layout(size // given.get("tp", 1) // given.get("pp", 1), **given)
    facts = JobFacts(gpu_model=gpu, batch_size=64 // layout.dp, global_batch_size=64, layout=layout)
    fields = {"facts": facts, "epochs": (), "settled": Measurement(step_s), "basis": "step"}
    return make_run(size, step_s, strategy, training=training, **fields | more)


def failure(size, kind, **layout):
    dp = size // layout.get("tp", 1) // layout.get("pp", 1)
    return Exclusion(f"job-{size}", "it failed", "", "gpt", size, kind, Layout(dp, **layout))


def test_tokens_flops_mfu_and_the_fullest_gpu():
    full, less = Memory(70 * GIB, 80 * GIB), Memory(60 * GIB, 80 * GIB)
    (row,) = make_study(run(4, 1.0, memory=less), run(4, 1.0, memory=full)).summary().itertuples()
    assert (row.tokens_per_s, row.flops_per_s) == (64_000, 384e12)
    assert row.mfu == approx(384 / (4 * 312))
    assert (row.peak_memory_gib, row.memory_headroom_gib) == (70, 10)


def test_an_epoch_has_as_many_steps_as_its_samples_fill():
    facts = JobFacts(global_batch_size=64, dataset_size=640, samples_per_epoch=640)
    training = replace(MODEL, tokens_per_step=32_000, sequence_length=None)
    (row,) = make_study(make_run(2, 20, facts=facts, training=training)).summary().itertuples()
    assert (row.tokens_per_s, row.flops_per_s) == (16_000, 192e12)


def test_an_unknown_gpu_has_no_mfu_until_its_peak_is_given():
    runs = [run(4, 1.0, gpu="NVIDIA GeForce RTX 4090"), run(4, 1.0)]
    study = make_study(*runs)
    assert study.summary()["mfu"].isna().tolist() == [False, True]
    assert any("RTX 4090 in bf16" in w and "--peak-tflops" in w for w in study.warnings)
    assert make_study(*runs, peak_tflops=192).summary()["mfu"].tolist() == approx([96 / 312, 0.5])
    with pytest.raises(InputError, match="TFLOP/s"):
        make_study(*runs, peak_tflops=312e12)


def test_a_count_with_holes_gives_no_mfu_and_says_why():
    holes = replace(MODEL, flops_per_step=None, flops_reason="aten.fft is not counted")
    study = make_study(run(4, 1.0, training=holes))
    assert study.summary()[["mfu", "flops_per_s"]].isna().all(axis=None)
    assert any("aten.fft" in warning for warning in study.warnings)


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989.4),
        ("h100_80gb", "fp16", 989.4),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H200 NVL", "bf16", 835.5),
        ("NVIDIA GH200 120GB", "fp8", 1978.9),
        ("NVIDIA GB200", "bf16", 2500),
        ("NVIDIA A100 80GB PCIe", "tf32", 156),
        ("Tesla V100-PCIE-32GB", "fp16", 112),
        ("AMD Instinct MI250X/MI250", "bf16", 191.5),
        ("Tesla V100-SXM2-32GB", "bf16", None),
        ("NVIDIA A100-SXM4-40GB", "fp8", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA A100 + NVIDIA H100", "bf16", None),
        ("NVIDIA A100", None, None),
    ],
)
def test_peaks_are_dense_and_never_guessed(name, precision, peak):
    assert peak_tflops(name, precision) == peak


@pytest.mark.parametrize(
    "other", [{"parameters": 10**9 + 1}, {"precision": "fp32"}, {"sequence_length": 2000}]
)
def test_different_workloads_never_share_a_curve(other):
    study = make_study(run(1, 4.0), run(2, 2.0, training=replace(MODEL, **other)))
    assert sorted(study.summary()["baseline_world_size"]) == [1, 2]
    assert study.advice().empty


def test_a_tied_layer_or_an_older_recording_does_not_part_a_curve():
    tied = replace(MODEL, parameters=11 * 10**8, copied_parameters=10**8)
    study = make_study(
        run(1, 4.0), run(2, 2.5, pp=2, training=tied), run(4, 2, training=Training())
    )
    assert study.summary()["efficiency"].tolist() == approx([1, 0.8, 0.5])
    assert any("1,000,000,000 and 1,100,000,000 parameters" in w for w in study.warnings)


def test_a_layout_that_changes_with_the_size_is_one_series():
    summary = make_study(run(1, 4.0), run(2, 2.5, tp=2), run(4, 2.0, tp=4)).summary()
    assert summary["efficiency"].tolist() == approx([1, 0.8, 0.5])
    assert set(summary["scaling"]) == {"strong"}


def test_the_best_layouts_form_the_series_that_is_advised(tmp_path):
    study = make_study(
        *(run(2, 4.0), run(4, 2.5), run(8, 2.0)),
        *(run(2, 5.0, tp=2), run(4, 2.6, tp=2), run(8, 1.25, tp=2)),
        failure(8, "failed", pp=2),
        failure(8, "failed", tp=2),  # It ran on another try.
        failure(1, "out_of_memory"),
    )
    written = study.report(tmp_path, tokens=64e6)
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["points"]) == 6
    best = report["best_layouts"]
    assert [row["layout"] and row["layout"]["tp"] for row in best] == [None, 1, 1, 2]
    assert [(row["tried"], row["failed"]) for row in best] == [(1, 1), (2, 0), (2, 0), (3, 1)]
    assert [row["efficiency"] for row in best[1:]] == approx([1, 0.8, 0.8])
    (advice,) = report["advice"]
    assert (advice["recommended"], advice["layout"]["tp"]) == (8, 2)
    (planned,) = (row for row in report["allocation"] if row["world_size"] == 8)
    assert planned["gpu_hours"] == approx(1000 * 1.25 * 8 / 3600)
    text = " ".join(" ".join(p.extract_text() for p in PdfReader(written.pdf).pages).split())
    assert "ask for 8 GPUs with the layout DP 4 × TP 2" in text
    assert "none: out of memory" in text


def test_the_best_layouts_are_chosen_across_strategies():
    study = make_study(
        *(run(2, 4.0, "ddp"), run(4, 2.2, "ddp"), run(8, 2.0, "ddp")),
        *(run(4, 2.5, "fsdp", zero=3), run(8, 1.25, "fsdp", zero=3)),
    )
    assert study.best_layouts()["strategy"].tolist() == ["ddp", "ddp", "fsdp"]
    advice = study.advice()
    assert dict(zip(advice["strategy"], advice["recommended"], strict=True)) == {
        "best layout": 8,
        "ddp": 4,
        "fsdp": 8,
    }


@pytest.mark.parametrize("seed", range(5))
def test_the_winner_is_the_fastest_whatever_the_order(seed):
    chance = random.Random(seed)
    times_s = {
        (size, tp, micro_batch): chance.uniform(1, 9)
        for size in (4, 8, 16)
        for tp in (1, 2, 4)
        for micro_batch in (1, 2)
    }
    runs = [run(size, t, tp=tp, micro_batch=m) for (size, tp, m), t in times_s.items()]
    chance.shuffle(runs)
    study = make_study(*runs)
    assert sorted(study.summary()["step_time_s"]) == approx(sorted(times_s.values()))
    for row in study.best_layouts().itertuples():
        fastest = min((key for key in times_s if key[0] == row.world_size), key=times_s.get)
        assert (row.world_size, row.tp, row.micro_batch, row.tried) == (*fastest, 6)


def test_of_very_many_series_the_longest_are_shown_and_all_are_exported():
    runs = [run(2, 4, f"s{n}", workload=f"w{n}") for n in range(40)]
    runs += [run(4, 2, f"s{n}", workload=f"w{n}") for n in range(20, 40)]
    study = make_study(*runs)
    assert str(study).count("baseline 2 GPUs") == 8 and "one size only" not in str(study)
    assert "Of 40 series" in study.warnings[0]
    assert (len(study.summary()), len(study.advice())) == (60, 20)


def test_unknown_work_gives_no_efficiency_until_it_is_stated(tmp_path):
    runs = [run(size, 0.2, facts=JobFacts(), training=Training()) for size in (1, 2, 4)]
    study = make_study(*runs)
    assert study.summary()[["speedup", "efficiency"]].isna().all(axis=None)
    assert study.advice().empty and study.forecast().empty
    assert any("--samples-per-step" in warning for warning in study.warnings)
    assert not [file for file in study.report(tmp_path).files if "speedup" in file.name]
    assert make_study(*runs, scaling="weak").summary()["efficiency"].tolist() == approx([1, 1, 1])
    stated = [replace(r, training=Training(tokens_per_step=r.world_size * 100)) for r in runs]
    assert set(make_study(*stated).summary()["scaling"]) == {"weak"}


def test_ranks_that_never_communicate_have_no_speedup():
    copies = make_run(2, 10, facts=JobFacts(dataset_size=160, independent=True))
    study = make_study(make_run(1, 10, "non-distributed", dataset=160), copies)
    assert study.summary()["speedup"].isna().tolist() == [False, True]
    assert study.advice().empty
    assert any("never communicate" in warning for warning in study.warnings)


def test_a_run_that_ran_out_of_memory_is_shown_as_such(tmp_path):
    study = make_study(
        run(1, 9, status="FAILED", memory=Memory(ran_out=True)), run(2, 4), run(4, 2)
    )
    assert [(one.world_size, one.kind) for one in study.excluded] == [(1, "out_of_memory")]
    study.report(tmp_path)
    assert "| 1 | out of memory |" in (tmp_path / "tables.md").read_text()


def test_averaged_runs_with_different_arguments_are_pointed_out():
    def with_arguments(*words):
        return run(2, 4, training=replace(MODEL, arguments=words))

    seeds = make_study(with_arguments("--seed", "1"), with_arguments("--seed=2"))
    assert not any("arguments" in warning for warning in seeds.warnings)
    data = make_study(with_arguments("--lr", "1", "--data", "a"), with_arguments("--lr", "1"))
    assert any("different arguments (--data a)" in warning for warning in data.warnings)


def test_layouts_that_are_timed_by_the_run_have_their_speed_in_runs():
    Path("t.csv").write_text("GPUs,tp,Time to train (min)\n2,1,60\n2,2,30\n")
    found = winners_table(Study.from_files("t.csv").results)
    cells = dict(zip((c.title for c in found.columns), found.groups[0].rows[0], strict=True))
    assert cells["Runs/h"] == "1.00"  # Two runs an hour, on two GPUs.


def test_a_winner_of_another_strategy_is_listed_once():
    others = run(1, 7.0, "non-distributed"), run(4, 2.0, "fsdp", zero=3)
    study = make_study(run(2, 4.0), run(2, 5.0, tp=2), run(4, 2.5), *others)
    (table,) = summary_tables(study.results)
    assert [row[0] for group in table.groups for row in group.rows] == ["1", "2", "4"]
    assert study.best_layouts()["strategy"].tolist() == ["non-distributed", "gpt", "fsdp"]
    assert len(study.summary()) == 5
