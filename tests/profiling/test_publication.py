"""`sync` against real stores, with synthetic jobs."""

import shutil
import sqlite3
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.outside.publisher.view import VIEW_TAG
from scalability_profiling.shared.store.settings import configure_process
from scalability_report import Study
from tests.support.recording import SPOOL, as_rank, record_job


def sync(uri=None, spool=SPOOL):
    configure_process()
    outcomes = list(sync_spool(spool, uri))
    assert [outcome for outcome in outcomes if outcome.fault] == []
    return [outcome.message for outcome in outcomes]


def runs_of(uri, experiment="synthetic"):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


@pytest.mark.parametrize("kind", ["sqlite", "files", "server"])
def test_a_job_becomes_one_run_however_often_it_is_published(clock, kind, request, tmp_path):
    if kind == "files":
        uri = (tmp_path / "mlruns").as_uri()
    else:
        uri = request.getfixturevalue("store" if kind == "sqlite" else "server")
    params = {"lr (max)": 0.1, "world_size": "mine", "../x": 1}
    name = "bob" if kind == "files" else "bob's"
    record_job(clock, 2, experiment=name, run_name="bob's run", params=params)
    assert "published to" in sync(uri)[0]
    assert "already in" in sync(uri)[0]
    (run,) = runs_of(uri, name)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "bob's run")
    expected = {"strategy": "ddp", "world_size": "2", "nodes": "1", "user.world_size": "mine"}
    assert run.data.params.items() >= {**expected, "lr _max_": "0.1"}.items()
    history = MlflowClient(uri).get_metric_history(run.info.run_id, "epoch_time_s")
    assert sorted((m.step, m.value) for m in history) == [(0, 16), (1, 8), (2, 8)]
    study = Study.from_mlflow(name, tracking_uri=uri, run_names="bob's run")
    assert study.summary().equals(Study.from_spool(SPOOL).summary())


def test_the_run_table_gets_the_reports_figures_and_a_page_to_preview(clock, store):
    with as_rank(run_name="<b>x</b>", samples_per_epoch=1000) as recorder:
        for epoch in recorder.epochs(3):
            clock.sleep([30, 8, 12][epoch])
    sync()
    (run,) = runs_of(store)
    expected = {"world_size": 1, "steady_epoch_time_s": 10, "steady_samples_per_s": 100}
    assert run.data.metrics.items() >= {**expected, "epoch_time_s": 12}.items()
    assert Study.from_mlflow("synthetic").summary().epoch_time_s.tolist() == [10]
    (page,) = Path("mlartifacts").rglob("scalability-summary.html")
    assert "<h1>&lt;b&gt;x&lt;/b&gt;</h1>" in page.read_text()
    assert "10.0 s per epoch" in page.read_text()


def test_a_view_that_the_user_changed_stays(clock, store):
    client = MlflowClient(store)
    client.create_experiment("synthetic", tags={VIEW_TAG: "mine"})
    record_job(clock)
    sync()
    assert client.get_experiment_by_name("synthetic").tags == {VIEW_TAG: "mine"}


def test_a_name_that_a_file_store_cannot_hold_is_explained(clock, tmp_path):
    record_job(clock, experiment="bob's")
    configure_process()
    (outcome,) = sync_spool(SPOOL, str(tmp_path / "mlruns"))
    assert "publish to a database" in outcome.message


def test_publishing_again_changes_no_byte(clock, store):
    record_job(clock)
    sync()

    def contents():
        files = {p: p.stat().st_mtime_ns for p in Path("mlartifacts").rglob("*")}
        return files, list(sqlite3.connect("mlflow.db").iterdump())

    before = contents()
    sync()
    assert contents() == before


def test_a_failed_job_is_published_as_failed(clock, store):
    record_job(clock, fail=True)
    sync()
    assert runs_of(store)[0].info.status == "FAILED"


def test_a_running_job_is_not_closed(clock, store):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            clock.sleep(1)
        sync()
        assert runs_of(store)[0].info.status == "RUNNING"
    sync()
    assert [run.info.status for run in runs_of(store)] == ["FINISHED"]


def test_a_deleted_run_stays_deleted(clock, store):
    record_job(clock)
    sync()
    MlflowClient(store).delete_run(runs_of(store)[0].info.run_id)
    assert "deleted" in sync()[0]
    assert runs_of(store) == []


def test_ranks_from_separate_spools_join_in_one_run(clock, store, tmp_path):
    for rank in range(2):
        with as_rank(rank, 2) as recorder:
            for _ in recorder.epochs(2):
                clock.sleep(1 + rank)
    other = shutil.copytree(SPOOL, tmp_path / "other")
    next(SPOOL.glob("*/rank-00001.spool")).unlink()
    next(other.glob("*/rank-00000.spool")).unlink()
    sync()
    assert runs_of(store)[0].data.tags["scalability.missing_ranks"] == "1"
    sync(spool=other)
    sync()
    assert runs_of(store)[0].data.tags["scalability.missing_ranks"] == ""
    assert Study.from_mlflow("synthetic").summary().epoch_time_s.tolist() == approx([2])


def test_damaged_artifacts_are_restored(clock, store):
    record_job(clock)
    sync()
    next(Path("mlartifacts").rglob("steps.parquet")).write_bytes(b"x")
    sync()
    assert Study.from_mlflow("synthetic").excluded == []


def test_steps_without_epochs_become_metrics(clock, store):
    with as_rank() as recorder:
        for _ in recorder.steps(range(100)):
            clock.sleep(0.25)
    sync()
    metrics = runs_of(store)[0].data.metrics
    assert metrics["step_time_s"] == approx(0.25)
    assert "epoch_time_s" not in metrics
