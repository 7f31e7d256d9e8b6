"""itwinai's stores give the right figures, also where itwinai's own report does not."""

import hashlib
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from mlflow.entities import Metric
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.store import server as server_store
from scalability_report import InputError, Study
from scalability_report.sources.itwinai.operators import DeviceTime, device_time
from tests.support.itwinai import HEADER, Itwinai
from tests.support.recording import SPOOL, record_job

OPERATORS = {"ProfilerStep*": 99e6, "aten::mm": 6e6, "nccl:all_reduce": 2e6}


@pytest.fixture
def logged(store):
    return Itwinai(store)


def study(logged, **keywords):
    return Study.from_mlflow(logged.experiment, tracking_uri=logged.uri, **keywords)


def digest(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]


def test_the_store_that_itwinai_wrote_gives_its_known_figures_and_stays_unchanged(shared_data):
    with tarfile.open(shared_data / "itwinai-store.tar.gz") as archive:
        archive.extractall(filter="data")
    before = digest("mllogs")
    found = Study.from_mlflow("unnamed-experiment", tracking_uri="mllogs/mlflow")
    points = found.summary()
    assert points.epoch_time_s.tolist() == approx([8.140, 4.126, 2.179], abs=0.001)
    assert points.speedup.iloc[2] == approx(3.735, abs=0.001)
    assert points.energy_wh_per_epoch.tolist() == approx([0.678, 0.688, 0.726], abs=0.001)
    assert points.computation_fraction.isna().all()
    assert any("no device time" in warning for warning in found.warnings)
    assert digest("mllogs") == before


@pytest.mark.parametrize("kind", ["sqlite", "files", "server"])
def test_every_kind_of_store_gives_the_same_figures(kind, store, request):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    uri = request.getfixturevalue("server") if kind == "server" else store
    logged = Itwinai(str(Path("files").resolve()) if kind == "files" else uri, "kinds")
    logged.job(1, [11, 8, 8], strategy="non-distributed", operators={"aten::mm": 1e6})
    logged.job(2, [7, 5, 5], operators=OPERATORS)
    logged.job(4, [7, 2.5, float("nan")], name="diverged")
    found = study(logged)
    points = found.summary()
    assert points.speedup.tolist() == approx([1, 1.6])
    assert points.energy_wh_per_epoch.tolist() == approx([300 * 8 / 3600, 600 * 5 / 3600])
    assert points.computation_fraction.tolist() == approx([1, 0.75])
    assert [exclusion.run for exclusion in found.excluded] == ["diverged"]


def test_a_store_copied_from_another_machine_keeps_its_profiles(empty_store):
    Path("cluster").mkdir()
    Path("cluster/mlflow.db").write_bytes(empty_store)
    logged = Itwinai(f"sqlite:///{Path('cluster/mlflow.db').resolve()}", "first")
    location = Path("cluster/mlruns/7").resolve().as_uri()
    logged.experiment_id = logged.client.create_experiment("moved", location)
    logged.job(2, [9, 8], operators=OPERATORS)
    shutil.move("cluster", "laptop")
    points = Study.from_mlflow("moved", tracking_uri="laptop").summary()
    assert points.computation_fraction.tolist() == [0.75]


def test_repeats_are_averaged_and_not_summed(logged):
    for _ in range(3):
        logged.job(2, [120, 120])
    point = study(logged).summary().iloc[0]
    assert (point.runs, point.energy_wh_per_epoch) == (3, approx(20))


def test_one_logging_rank_stands_for_all_with_a_warning(logged):
    logged.job(4, [60, 60], ranks=1)
    assert study(logged).summary().energy_wh_per_epoch[0] == approx(20)
    assert any("from 1 of 4 GPUs" in warning for warning in study(logged).warnings)


def test_the_energy_of_short_jobs_rises_with_their_size(logged):
    for size, epoch_s in [(1, 8), (2, 4.2), (4, 2.3)]:
        logged.job(size, [epoch_s] * 3)
    energies = study(logged).summary().energy_wh_per_epoch
    assert energies.tolist() == approx([300 * s / 3600 for s in (8, 8.4, 9.2)])


def test_power_is_that_of_the_steady_epochs_whatever_the_probing_interval(logged):
    for interval_s in (1, 2):
        logged.job(1, [100, 360], watts=lambda s: 70 if s < 100 else 200, interval_s=interval_s)
    assert study(logged).summary().energy_wh_per_epoch[0] == approx(20, rel=0.005)


def test_no_size_vanishes_among_more_than_a_thousand_runs(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logged = Itwinai(str(Path("files").resolve()))
    logged.job(1, [9, 8], watts=None)
    template = Path("files", logged.experiment_id, logged.run("other"))
    for index in range(1000):
        shutil.copytree(template, template.with_name(f"{index:032x}"))
    logged.job(2, [9, 4], watts=None)
    assert study(logged).summary().speedup.tolist() == [1, 2]


def test_unfinished_deleted_and_crashed_jobs_are_listed_and_not_averaged_in(logged):
    logged.job(2, [9, 4, 4, 4])
    logged.job(2, [9, 50], name="failed", status="FAILED")
    logged.job(2, [9, 60], name="running", status="RUNNING")
    logged.job(2, [70], name="crashed")
    logged.job(2, [], name="empty")
    logged.job(2, [9, 4], name="short")
    logged.client.delete_run(logged.job(2, [9, 80, 80, 80]))
    found = study(logged)
    assert found.summary().epoch_time_s.tolist() == [4]
    excluded = {exclusion.run for exclusion in found.excluded}
    assert excluded == {"failed", "running", "crashed", "empty", "worker_0"}
    assert any("short" in warning and "crashed" in warning for warning in found.warnings)


def test_runs_of_different_models_are_not_averaged_silently(logged):
    for model in ("resnet18", "resnet34"):
        logged.job(2, [9, 8], model_name=model)
    assert any("differ in model_name" in warning for warning in study(logged).warnings)


def test_batch_sizes_are_kept_apart(logged):
    logged.job(2, [9, 8], batch_size=32)
    logged.job(2, [9, 2], batch_size=512)
    assert study(logged).summary().epoch_time_s.tolist() == [8, 2]


def test_a_slow_first_epoch_does_not_flatten_the_speedup(logged):
    logged.job(1, [30, 16, 16], watts=None)
    logged.job(8, [30, 2, 2], ranks=1, watts=None)
    assert study(logged).summary().speedup.tolist() == [1, 8]


def test_a_name_with_a_quote_is_found_and_a_misspelt_one_is_an_error(logged):
    logged.job(1, [9, 8], name="bob's run")
    logged.job(2, [9, 4], name="other")
    assert study(logged, run_names=["bob's run"]).summary().world_size.tolist() == [1]
    with pytest.raises(InputError, match="Did you mean “bob's run”"):
        study(logged, run_names="bobs run")


def test_each_ray_trial_is_a_job_and_our_own_runs_stand_beside_them(logged, clock):
    search = logged.run("search")
    for index, epoch_s in enumerate((4, 6)):
        logged.job(2, [9, epoch_s], name=f"trial_{index}", under=search, strategy="ray-torch-ddp")
    record_job(clock, 4, 3, experiment=logged.experiment)
    list(sync_spool(SPOOL, logged.uri))
    found = study(logged)
    rows = found.summary()[["strategy", "runs", "epoch_time_s"]].values.tolist()
    assert rows == [["ddp", 1, 3], ["ray-torch-ddp", 2, 5]]
    assert found.excluded == []
    assert study(logged, run_names="search").summary().runs.tolist() == [2]
    assert study(logged, run_names="trial_1").summary().epoch_time_s.tolist() == [6]


def test_another_ranks_rows_count_once_and_a_torn_profile_costs_no_times(logged):
    parent = logged.job(3, [9, 4])
    workers = logged.client.search_runs(
        [logged.experiment_id], f"tags.mlflow.parentRunId = '{parent}'"
    )
    texts = ["aten::mm,-1,3,3,-,1,torch-ddp,3,0\nnccl:send,-1,1,1,-,1,torch-ddp,3,0"] * 2
    for worker, text in zip(workers, [*texts, "aten::mm,-1,7"], strict=True):
        logged.profile(worker.info.run_id, f"{HEADER}\n{text}")
    found = study(logged)
    assert found.summary().computation_fraction[0] == approx(0.75)
    assert any("Not every rank" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ({"nccl:_all_gather_base": 1, "nccl:_reduce_scatter_base": 2, "aten::mm": 5}, (5, 3, 0)),
        ({"aten::mm": 4, "cudaStreamSynchronize": 1, "mystery": 2, "ProfilerStep*": 9}, (4, 1, 2)),
        ({"aten::mm": 1, "my_kernel": 5}, (1, 0, 4)),
        (
            {
                "aten::mm": 4,
                "ampere_sgemm_128x64_nn": 4,
                "aten::add_": 1,
                "void at::native::vectorized_elementwise_kernel<4>(int)": 1,
                "aten::copy_": 2,
                "Memcpy HtoD (Pageable -> Device)": 2,
                "nccl:all_reduce": 3,
                "record_param_comms": 3,
                "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)": 3,
                "DistributedDataParallel.forward": 6,
            },
            (7, 3, 0),
        ),
    ],
    ids=[
        "sharded collectives",
        "unknown names",
        "a kernel of no operator",
        "operators beside their kernels",
    ],
)
def test_each_piece_of_device_time_counts_once(rows, expected):
    assert device_time((name, s * 1e6) for name, s in rows.items()) == DeviceTime(*expected)


def test_a_finished_run_is_fetched_from_a_server_once_and_whole(server, monkeypatch):
    import requests

    logged = Itwinai(server, "cached")
    logged.job(3, [20, 40], operators=OPERATORS)
    logged.job(1, [20, 100], name="resumed")
    paths, send = [], requests.Session.send
    monkeypatch.setattr(
        requests.Session, "send", lambda s, r, **k: (paths.append(r.path_url), send(s, r, **k))[1]
    )
    monkeypatch.setattr(server_store, "BULK_ROWS", 70)  # Less than two runs hold.
    shown = []
    first = study(logged, progress=lambda *counts: shown.append(counts))
    assert shown[-1] == (4, 4)
    assert any("bulk" in path for path in paths)
    assert not any("cover only" in warning or "scaled up" in warning for warning in first.warnings)
    paths.clear()
    assert study(logged).summary().equals(first.summary())
    assert not [path for path in paths if "metrics" in path or "artifacts" in path]

    (worker,) = logged.client.search_runs([logged.experiment_id], "params.global_world_size = '1'")
    logged.client.log_batch(worker.info.run_id, [Metric("epoch_time_s", 140, 2 * 10**12, 2)])
    assert study(logged).summary().epoch_time_s[0] == 120
