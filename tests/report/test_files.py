"""`report PATH`: any results, told apart by their content. All inputs are synthetic."""

import gzip
import json
import os
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from pytest import approx

from scalability_profiling.errors import InputError
from scalability_report import Study, files
from scalability_report.cli import main
from tests.support.recording import record_job
from tests.support.training_logs import megatron, megatron_step


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def report(*words):
    return CliRunner().invoke(main, ["report", *words], catch_exceptions=False)


def test_a_folder_mixes_kinds_and_each_file_is_accounted_for(clock):
    write("logs/a.txt", megatron(8, 500))
    write("logs/a.txt.gz", gzip.compress(megatron(8, 500).encode()))
    write("logs/b", gzip.compress(megatron(16, 300).encode()))
    write("times.dat", "GPUs,strategy,samples/s\n1,fsdp,100\n2,fsdp,150\n")
    write("notes.txt", "Nothing to see.\n")
    write("model.bin", bytes(range(1, 256)) * 9)
    record_job(clock, 2)
    for _ in range(2):  # The second time, the first report lies among the results.
        done = report(".")
        found = json.loads(Path("report/report.json").read_text())
        efficiency = {(p["strategy"], p["world_size"]): p["efficiency"] for p in found["points"]}
        assert efficiency == approx(
            {("ddp", 2): 1, ("fsdp", 1): 1, ("fsdp", 2): 0.75}
            | {("megatron", 8): 1, ("megatron", 16): 5 / 6}
        )
        assert {point["runs"] for point in found["points"]} == {1}
    read = {one["name"] for one in found["files"] if not one["skipped"]}
    assert read == {"logs/a.txt", "logs/b", "times.dat", "scalability-spool"}
    assert "Read: logs/b: a log of Megatron, with 1 run on 16 workers." in done.stderr
    assert "Skipped: model.bin: it is not text." in done.stderr


def test_files_that_are_alike_are_each_said_to_hold_their_run():
    write("logs/a", megatron(8, 500))
    write("logs/b", megatron(8, 510))
    assert "Read: each of a and b: a log of Megatron, with 1 run" in report("logs").stderr


def test_a_name_pattern_gives_what_the_logs_leave_open():
    for nodes, step_ms in ((1, 800), (4, 250)):
        lines = (megatron_step(step, step_ms) + "\n" for step in range(1, 9))
        write(f"run2/zero-n{nodes}/out.log", "".join(lines))
    with pytest.raises(InputError, match="--name-pattern"):
        Study.from_files("run2")
    with pytest.raises(InputError, match="matches no path"):
        Study.from_files("run2", name_pattern="{gpus}gpu")
    study = Study.from_files(
        ["run2"], name_pattern="/{strategy}-n{nodes}", settings="gpus_per_node=4"
    )
    rows = study.summary()[["strategy", "world_size", "efficiency"]].values.tolist()
    assert rows == [["zero", 4, 1], ["zero", 16, approx(0.8)]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: os.urandom(2**16), "it is not text"),
        (lambda: b"a" * 2**25, "a line of over 16 MiB"),
        (lambda: gzip.compress(b"a\n" * 2**22), "times its size"),
        (lambda: b"", "it is empty"),
    ],
)
def test_what_is_no_result_is_refused_with_the_reason(content, words, monkeypatch):
    monkeypatch.setattr(files, "RATIO_FROM_BYTES", 2**20)
    write("job.out", content())
    with pytest.raises(InputError, match=words):
        Study.from_files("job.out")


def test_the_csv_flag_and_a_dataframe_read_the_same_things():
    write("job.out", megatron())
    assert Study.from_csv("job.out").summary().step_time_s.tolist() == [approx(0.5)]
    frame = pd.DataFrame({"n": [1, 4], "rate": [100.0, 360.0]})
    study = Study.from_dataframe(frame, columns={"gpus": "n", "throughput": "rate"})
    assert study.summary().efficiency.tolist() == approx([1, 0.9])


def test_imported_runs_report_alike_and_importing_again_changes_nothing(store):
    from mlflow import MlflowClient

    def stored():
        client = MlflowClient(store)
        runs = client.search_runs([client.get_experiment_by_name("x").experiment_id])
        return {run.info.run_name: run for run in runs if "scalability.import" in run.data.tags}

    def publish():
        study = Study.from_files("in", experiment="x")
        study.report("out", publish=True)
        return study, {name: run.info.run_id for name, run in stored().items()}

    write("in/a.out", megatron(8, 500))
    write("in/b.out", megatron(16, steps=()) + "RuntimeError: CUDA out of memory\n")
    write("in/t.csv", "GPUs,epoch time (s)\n1,10\n1,10\n")
    study, first = publish()
    assert len(first) == 4
    assert stored()["a.out"].data.metrics["steady_step_time_s"] == approx(0.5)
    assert stored()["a.out"].data.params["layout.tp"] == "2"
    again = Study.from_mlflow("x")
    pd.testing.assert_frame_equal(again.summary(), study.summary())
    assert [(one.world_size, one.kind) for one in again.excluded] == [(16, "out_of_memory")]

    write("in/a.out", megatron(8, 400))
    _, second = publish()
    assert [name for name in first if first[name] != second[name]] == ["a.out"]
    assert publish()[1] == second


def write_events(folder, scalars, texts=(), hparams=None):
    from torch.utils.tensorboard import SummaryWriter, summary

    with SummaryWriter(folder) as writer:
        for tag, values in scalars.items():
            for step, value in enumerate(values, 1):
                writer.add_scalar(tag, value, step, new_style=tag.startswith("new"))
        for tag, text in dict(texts).items():
            writer.add_text(tag, text)
        for record in summary.hparams(hparams, {}) if hparams else ():
            writer.file_writer.add_summary(record)


def test_tensorboards_files_take_the_options_of_mlflow_runs():
    for size, step_s in ((2, 1.0), (8, 0.5)):
        scalars = {"iteration-time": [9, *[step_s] * 9], "throughput": [150] * 10}
        scalars |= {"throughput(tps)": [10, *[8 / size / step_s] * 9], "new/step_ms": [500] * 10}
        texts = {"world_size": str(size), "global_batch_size": "64"}
        write_events(f"tb/run{size}", scalars, texts, {"devices": size})
    with pytest.raises(InputError, match=r"(?s)step-time-metric: iteration-time.*world_size"):
        Study.from_files("tb")
    points = Study.from_files("tb", step_time_metric="iteration-time").summary()
    assert points[["world_size", "samples_per_s"]].values.tolist() == [[2, 64], [8, 128]]
    points = Study.from_files(
        "tb", throughput_metric="throughput(tps)", size_key="devices"
    ).summary()
    assert (points.tokens_per_s.tolist(), points.samples_per_s.isna().all()) == ([8, 16], True)
    points = Study.from_files(
        "tb", step_time_metric="new/step_ms", name_pattern="run{gpus}"
    ).summary()
    assert points.step_time_s.tolist() == [0.5, 0.5]
    with pytest.raises(InputError, match="one GPU's TFLOP/s"):
        Study.from_files("tb", throughput_metric="throughput")
