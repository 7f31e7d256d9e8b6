"""itwinai's functions and command, on its runs and on ours."""

import io
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from matplotlib.text import Text
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_report import data, plot, reports, utils
from scalability_report.cli import main
from tests.support.itwinai import Itwinai
from tests.support.recording import SPOOL, as_rank

NAME = "unnamed-experiment"


@pytest.fixture
def client(store):
    logged = Itwinai(store)
    logged.job(1, [40, 20, 20], strategy="non-distributed", operators={"aten::mm": 4, "other": 1})
    for _ in range(3):
        logged.job(4, [48, 6, 6], ranks=1, operators={"aten::mm": 6, "nccl:send": 2, "other": 2})
    logged.job(4, [48, 99], status="FAILED", name="broken")
    return logged.client


def figures(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_frames_go_from_readers_through_statistics_to_figures(client):
    settings = dict(matplotlib.rcParams)
    epochs = data.read_epoch_time_from_mlflow(client, NAME, [])
    assert {"metric_name", "sample_idx", "timestamp", "value", "batch_size"} <= set(epochs)
    assert len(epochs) == 12
    means = utils.calculate_epoch_statistics(epochs[epochs.sample_idx > 0], {"value"})
    assert means.values.tolist() == [["non-distributed", 1, 20], ["torch-ddp", 4, 6]]
    _, axes = plot.relative_epoch_time_speedup_plot(means)
    (line,) = (line for line in axes.lines if line.get_label() == "torch-ddp")
    assert list(line.get_ydata()) == approx([1, 20 / 6])
    _, axes = plot.absolute_avg_epoch_time_plot(means)
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")

    samples = data.read_gpu_metrics_from_mlflow(client, NAME)
    before = samples.copy()
    gpu = utils.calculate_gpu_statistics(samples, {"value"})
    assert list(gpu) == ["strategy", "global_world_size", "total_energy_wh", "utilization"]
    assert gpu.total_energy_wh.tolist() == approx([300 * 80 / 3600, 20])
    assert gpu.utilization.tolist() == approx([80, 80])
    assert samples.equals(before)

    profile = data.read_profiling_data_from_mlflow(client, NAME, expected_columns={"calls"})
    fractions = utils.get_computation_fraction_data(profile).dropna()
    assert fractions.values.tolist() == [["non-distributed", 1, 1], ["torch-ddp", 4, approx(0.75)]]
    others = utils.get_computation_vs_other_data(profile)
    assert others.dropna().computation_fraction.tolist() == approx([0.8, 0.6])
    figure, axes = plot.computation_vs_other_bar_plot(others)
    assert [bar.get_height() for bar in axes.patches] == approx([80, 20, 60, 40])
    figure.savefig(io.BytesIO())
    assert len(plot.computation_fraction_bar_plot(fractions)[1].patches) == 4
    assert dict(matplotlib.rcParams) == settings


def test_they_work_on_our_own_runs(store, clock):
    from mlflow import MlflowClient

    with as_rank(experiment="ours", strategy="ddp", profile=True) as recorder:
        for epoch in recorder.epochs(3):
            for _ in recorder.steps(range(12)):
                torch.ones(9, 9) @ torch.ones(9, 9)
                clock.sleep(1 if epoch else 1.25)
    list(sync_spool(SPOOL, store))
    client = MlflowClient(store)
    assert data.read_epoch_time_from_mlflow(client, "ours").value.tolist() == approx([15, 12, 12])
    assert data.read_gpu_metrics_from_mlflow(client, "ours") is None
    profile = data.read_profiling_data_from_mlflow(client, "ours")
    assert utils.get_computation_fraction_data(profile).values.tolist() == [["ddp", 1, 1]]
    assert "12.00 s" in reports.epoch_time_report("plots", client, "ours")
    assert reports.gpu_data_report("plots", client, "ours") is None


def sampled(repeats=1, interval="1", timestamps=range(0, 60_000, 1000)):
    rows = [
        ("gpu_power_W", index, at, 300, "ddp", "4", interval, "0")
        for _ in range(repeats)
        for index, at in enumerate(timestamps)
    ]
    columns = "metric_name sample_idx timestamp value strategy global_world_size probing_interval"
    return pd.DataFrame(rows, columns=[*columns.split(), "global_rank"])


@pytest.mark.parametrize(
    "frame",
    [
        sampled(3),
        sampled(3).sort_values("sample_idx"),
        sampled(timestamps=range(60)),
        sampled(2)[::-1],
    ],
    ids=["repeats", "interleaved", "seconds", "reversed"],
)
def test_a_frame_of_ones_own_gives_the_energy_of_one_job(frame):
    assert utils.calculate_gpu_statistics(frame, set()).total_energy_wh.tolist() == approx([20])


@pytest.mark.parametrize(
    "check",
    [
        utils.check_probing_interval_consistency,
        lambda frame: utils.calculate_gpu_statistics(frame, set()),
        lambda frame: utils.calculate_epoch_statistics(frame, set()),
    ],
)
def test_two_probing_intervals_are_a_value_error(check):
    with pytest.raises(ValueError, match="ddp at 4 GPUs"):
        check(pd.concat([sampled(), sampled(interval="2")]))


def test_times_are_in_seconds_and_a_missing_column_is_named():
    frame = pd.DataFrame({"name": ["aten::mm", "nccl:recv"], "self_cuda_time_total": [3e6, 1e6]})
    assert utils.calculate_comp_and_comm_time(frame) == (3, 1)
    assert utils.calculate_comp_time(frame) == 3
    with pytest.raises(ValueError, match="Missing columns: num_gpus, strategy"):
        utils.get_computation_vs_other_data(frame)


@pytest.mark.parametrize(("strategy", "shown"), [("ray-torch-ddp", True), ("array", False)])
def test_the_footnote_is_for_ray_alone(strategy, shown):
    frame = pd.DataFrame({"strategy": [strategy], "global_world_size": [2], "wh": [3.0]})
    figure, _ = plot.gpu_bar_plot(frame, "Energy", "Wh", "wh", "per trial")
    assert ("per trial" in [text.get_text() for text in figure.findobj(Text)]) == shown


def test_reports_leave_out_the_warm_up_and_save_under_itwinais_names(client, caplog):
    assert "6.00 s" in reports.epoch_time_report("new/plots", client, NAME, None, ".svg")
    assert "20.00 Wh" in reports.gpu_data_report("new/plots", client, NAME, None, ".svg")
    assert "75.00 %" in reports.communication_data_report("new/plots", client, NAME, None, ".svg")
    assert "60.00 %" in reports.computation_data_report("new/plots", client, NAME, None, ".svg")
    assert figures("new/plots") == [
        "absolute_epoch_time.svg",
        "computation_vs_communication_plot.svg",
        "computation_vs_other_plot.svg",
        "gpu_energy_plot.svg",
        "relative_epoch_time_speedup.svg",
        "utilization_plot.svg",
    ]
    assert "broken: its status is FAILED" in caplog.text


def test_no_data_is_none_and_a_misspelt_experiment_is_an_error(client):
    assert data.read_epoch_time_from_mlflow(client, "Default") is None
    assert reports.epoch_time_report("plots", client, "Default") is None
    with pytest.raises(ValueError, match=NAME):
        data.read_gpu_metrics_from_mlflow(client, "unamed-experiment")


def test_the_command_has_itwinais_defaults(client):
    def generate(*arguments):
        return CliRunner().invoke(main, ["generate-scalability-report", *arguments])

    missing = generate()
    assert (missing.exit_code, "mllogs/mlflow" in missing.stderr) == (2, True)
    done = generate("--tracking-uri", "mlflow.db")
    assert (len(figures("plots")), "Warning" in done.stderr) == (5, True)
    done = generate("--tracking-uri", "mlflow.db", "--include-communication", "--no-warnings")
    assert (len(figures("plots")), "Warning" in done.stderr) == (6, False)
    assert "broken" in done.stderr
    assert generate("--tracking-uri", "mlflow.db", "--plot-file-suffix", ".doc").exit_code == 2
