"""MLflow runs of other loggers. The data is synthetic."""

import pytest
from mlflow.entities import Metric
from pytest import approx

from scalability_report import InputError, Study
from tests.support.itwinai import Itwinai


@pytest.fixture
def logged(store):
    logged = Itwinai(store, "theirs")
    for nodes, devices, size in [(1, "[0, 1]", 2), (2, 4, 8)]:
        series = {
            "train/epoch_time": [50, 80 / size + 2, 80 / size + 2],
            "step_time_ms": [9000, 4000, *[100 + 5 * size] * 20],
            "train_samples_per_second": [1000 * size**0.5],
            "elapsed": [80 / size * n + 3 for n in range(1, 6)],
            "train_steps_per_second": [12.5],
            "minutes": [9, 2, 2],
            "loss": [3, 2, 1],
        }
        logged.run(
            f"size-{size}",
            params={"num_nodes": nodes, "devices": devices, "per_device_train_batch_size": 8},
            tags={"parallelism": "fsdp"},
            metrics=[Metric(k, v, i, i) for k, vs in series.items() for i, v in enumerate(vs)],
        )
    logged.run("notes")
    return logged


def summary(**keywords):
    return Study.from_mlflow("theirs", size_key="num_nodes*devices", **keywords).summary()


def test_a_time_per_epoch_loses_its_warm_up(logged):
    points = summary(time_metric="train/epoch_time", strategy_key="parallelism")
    rows = points[["strategy", "world_size", "epoch_time_s"]].values.tolist()
    assert rows == [["fsdp", 2, 42], ["fsdp", 8, 12]]


def test_a_step_time_has_its_unit_and_a_fixed_batch_per_device_is_weak_scaling(logged):
    points = summary(step_time_metric="step_time_ms")
    assert points.step_time_s.tolist() == approx([0.11, 0.14])
    assert points.efficiency.tolist() == approx([1, 11 / 14])


@pytest.mark.parametrize("scaling", [None, "weak"])
def test_throughput_gives_the_speedup_whatever_the_work(logged, scaling):
    points = summary(throughput_metric="train_samples_per_second", scaling=scaling)
    assert points.speedup.tolist() == approx([1, 2])
    assert points.efficiency.tolist() == approx([1, 0.5])
    assert points.epoch_time_s.isna().all()


def test_a_running_total_is_not_taken_for_ever_slower_epochs(logged):
    assert summary(time_metric="elapsed").epoch_time_s.tolist() == approx([40, 10])


def test_steps_per_second_are_not_samples(logged):
    assert summary(throughput_metric="train_steps_per_second").speedup.tolist() == [1, 4]


def test_the_size_can_come_from_the_name_and_the_unit_from_the_metric(logged):
    points = Study.from_mlflow("theirs", time_metric="minutes", size_key="name").summary()
    assert points[["world_size", "epoch_time_s"]].values.tolist() == [[2, 120], [8, 120]]


def test_without_options_the_error_lists_the_candidates(logged):
    with pytest.raises(InputError) as raised:
        Study.from_mlflow("theirs")
    for name in ("train/epoch_time", "train_samples_per_second", "num_nodes", "parallelism"):
        assert name in str(raised.value)
    assert "loss" not in str(raised.value)


def test_a_misspelt_key_gets_its_near_match(logged):
    with pytest.raises(InputError, match="Did you mean “train/epoch_time”"):
        summary(time_metric="train/epochtime")
    with pytest.raises(InputError, match="Did you mean “parallelism”"):
        summary(time_metric="elapsed", strategy_key="paralelism")
