"""Reports and descriptions in real stores."""

import contextlib
import os
import shutil
import sqlite3
import tarfile
from pathlib import Path

import pytest
from mlflow import MlflowClient

from scalability_profiling.outside.publisher.description import NOTE_TAG, as_text
from scalability_profiling.outside.publisher.publication import Publication
from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.store.settings import configure_process
from scalability_profiling.shared.store.writing import Writer
from scalability_report import InputError, ScalabilityError, Study, diagnose
from scalability_report.report.publishing import RUN_NAME, publish_report
from tests.support.recording import SPOOL, as_rank, only_job, record_job
from tests.support.server import free_port


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    paths = [folder / name for name in ("report.pdf", "report.html", "report.json", "plot.png")]
    for path in paths:
        path.write_text(path.name)
    return paths


def sync(uri):
    configure_process()
    assert not any(outcome.fault for outcome in sync_spool(SPOOL, uri))


def runs_of(uri, experiment="synthetic"):
    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def alter(database, *statements):
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        for statement in statements:
            connection.execute(statement)


@pytest.mark.parametrize("kind", ["sqlite", "files", "server"])
def test_later_reports_do_not_see_a_published_one(clock, files, kind, request, tmp_path):
    if kind == "files":
        uri = (tmp_path / "mlruns").as_uri()
    else:
        uri = request.getfixturevalue("store" if kind == "sqlite" else "server")
    record_job(clock, 2, experiment="published")
    sync(uri)
    before = Study.from_mlflow("published", tracking_uri=uri)
    run_id = publish_report(files, "published", uri)
    listed = MlflowClient(uri).list_artifacts(run_id)
    assert {entry.path for entry in listed} == {file.name for file in files}
    after = Study.from_mlflow("published", tracking_uri=uri)
    assert (after.excluded, after.warnings) == ([], before.warnings)
    assert after.summary().equals(before.summary())
    with pytest.raises(InputError, match="There is no run"):
        diagnose(run=RUN_NAME, tracking_uri=uri)


def test_a_report_beside_another_loggers_runs_is_not_excluded(store, files):
    client = MlflowClient(store)
    run = client.create_run(client.create_experiment("theirs")).info.run_id
    client.log_param(run, "gpus", 2)
    client.log_metric(run, "seconds", 3)
    client.set_terminated(run)
    publish_report(files, "theirs", store)
    assert Study.from_mlflow("theirs", time_metric="seconds", size_key="gpus").excluded == []


def test_a_report_beside_itwinais_runs_changes_no_later_one(shared_data, files):
    with tarfile.open(shared_data / "itwinai-store.tar.gz") as archive:
        archive.extractall(filter="data")
    before = Study.from_mlflow("unnamed-experiment", tracking_uri="mllogs/mlflow")
    publish_report(files, "unnamed-experiment", "mllogs/mlflow")
    after = Study.from_mlflow("unnamed-experiment", tracking_uri="mllogs/mlflow")
    assert (after.excluded, after.warnings) == (before.excluded, before.warnings)
    assert after.summary().equals(before.summary())
    assert len(list(Path("mllogs").rglob("report.html"))) == 1


def test_only_a_changed_report_gets_a_new_run(store, files):
    environment = dict(os.environ)
    first = publish_report(files, "synthetic", None)
    assert publish_report(files, "synthetic", ".") == first
    files[2].write_text("other figures")
    assert publish_report(files, "synthetic", None) != first
    assert dict(os.environ) == environment


def test_an_older_database_is_refused_and_not_migrated(store, files):
    alter("mlflow.db", "UPDATE alembic_version SET version_num = 'old'", "DROP TABLE datasets")
    before = Path("mlflow.db").read_bytes()
    with pytest.raises(InputError, match=r"another version of MLflow.*still in"):
        publish_report(files, "synthetic", store)
    assert Path("mlflow.db").read_bytes() == before


@pytest.mark.parametrize("kind", ["sqlite", "files"])
def test_a_moved_store_keeps_the_report_beside_it(clock, files, kind, empty_store, tmp_path):
    name = "mlflow.db" if kind == "sqlite" else "mlruns"
    Path("cluster").mkdir()
    if kind == "sqlite":
        Path("cluster/mlflow.db").write_bytes(empty_store)
    record_job(clock)
    sync(f"cluster/{name}")
    shutil.move("cluster", "laptop")
    publish_report(files, "synthetic", f"laptop/{name}")
    assert len(list(Path("laptop").rglob("report.html"))) == 1
    assert not Path("cluster").exists()


def test_a_failed_upload_leaves_no_run_and_the_local_report(store, files):
    Path("mlartifacts").write_text("not a folder")
    with pytest.raises(ScalabilityError, match=r"not published.*still in"):
        publish_report(files, "synthetic", store)
    assert runs_of(store) == []
    assert all(file.read_text() == file.name for file in files)


def test_a_dead_server_is_named_without_its_password(files):
    with pytest.raises(ScalabilityError, match="Connection refused") as caught:
        publish_report(files, "synthetic", f"http://me:secret@127.0.0.1:{free_port()}")
    assert "secret" not in str(caught.value)


def test_a_folder_of_other_things_does_not_become_a_store(files):
    with pytest.raises(InputError, match="holds no MLflow experiment"):
        publish_report(files, "synthetic", "out")
    assert sorted(Path("out").iterdir()) == sorted(Path("out", file.name) for file in files)


def test_a_description_gives_the_reports_time(clock, store):
    record_job(clock, 2, 8.0, params={"batch_size": 16})
    record_job(clock, 1, 160.0, fail=True)
    sync(store)
    assert {run.data.tags[NOTE_TAG] for run in runs_of(store)} == {
        "2 workers with ddp, global batch 32. 8.00 s per epoch, over 2 epochs after warm-up.",
        "1 worker with ddp. 160 s per epoch, over 2 epochs after warm-up. The job failed, so "
        "reports leave it out.",
    }


@pytest.mark.parametrize("edited", ["Mine.", "", None])
def test_a_description_edited_while_the_job_runs_stays(clock, store, edited):
    configure_process()
    client = MlflowClient(store)
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            clock.sleep(1)
        publication = Publication(Writer(store), only_job())
        publication.update(only_job(), with_artifacts=True)
        if edited is None:
            client.delete_tag(publication.run.run_id, NOTE_TAG)
        else:
            client.set_tag(publication.run.run_id, NOTE_TAG, edited)
    publication.update(only_job(), with_artifacts=True)
    sync(store)
    assert runs_of(store)[0].data.tags.get(NOTE_TAG) == edited


def test_only_markup_in_a_name_is_escaped():
    assert as_text("deepspeed_zero-3 (v0.9), größer") == "deepspeed_zero-3 (v0.9), größer"
    assert as_text("_a_\n# <b>") == "&#95;a&#95; &#35; &#60;b&#62;"
