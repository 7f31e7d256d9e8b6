"""Stores that other people own, and servers that behave unlike MLflow's own."""

import json
import shutil
import time
from pathlib import Path

import pytest
import sqlalchemy
from alembic import command
from mlflow import MlflowClient
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from scalability_profiling.outside.publisher.publication import Publication
from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.store import writing
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.store.writing import Writer
from scalability_report import InputError, Study, diagnose
from scalability_report.report.publishing import publish_report
from tests.support.processes import run, scalability, write_script
from tests.support.recording import SPOOL, as_rank, only_job, record_job

pytestmark = pytest.mark.faults

SCHEMA_OF_2_22 = "0584bdc529eb"
TRAIN = """
    import time
    from scalability_profiling import Recorder

    with Recorder("old", profile=False) as recorder:
        for _ in recorder.epochs(2):
            time.sleep(0.01)
"""


def sync(uri=None, spool=SPOOL, **options):
    (outcome,) = sync_spool(spool, uri, **options)
    assert outcome.fault is None, outcome.message
    return outcome.message


def everything_in(uri):
    """Each active run's experiment and name."""
    client = MlflowClient(uri)
    names = {one.experiment_id: one.name for one in client.search_experiments()}
    return sorted(
        (names[r.info.experiment_id], r.info.run_name) for r in client.search_runs(list(names))
    )


def make_old_database(uri):
    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        config = _get_alembic_config(uri)
        config.attributes["connection"] = connection
        command.upgrade(config, SCHEMA_OF_2_22)
    return engine


def test_no_command_migrates_a_database_and_the_spool_keeps_the_job(store):
    make_old_database("sqlite:///old.db")
    before, old = Path("old.db").read_bytes(), {"MLFLOW_TRACKING_URI": "old.db"}
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 5, "args": {}}
    Path("trace.json").write_text(json.dumps({"traceEvents": [kernel]}))
    script = write_script(TRAIN)
    refused = [
        scalability("trace", "trace.json", "--experiment=old", "--strategy=ddp", **old),
        scalability("study", "--experiment=old", "--workers=1", "--out=study", "--", script, **old),
    ]
    trained = run(script, **old)
    refused.append(scalability("sync"))
    assert [done.returncode != 0 for done in refused] == [True] * 3
    for done in (trained, scalability("doctor", **old), *refused):
        assert "mlflow db upgrade" in " ".join((done.stdout + done.stderr).split()), done.args
    assert Path("old.db").read_bytes() == before
    assert "published to" in sync(store)


def test_an_old_postgresql_database_is_not_migrated(clock, database):
    with sqlalchemy.create_engine(database, isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(sqlalchemy.text("CREATE DATABASE old"))
    uri = sqlalchemy.make_url(database).set(database="old").render_as_string(hide_password=False)
    engine = make_old_database(uri)
    record_job(clock)
    (outcome,) = sync_spool(SPOOL, uri)
    assert "another version of MLflow" in outcome.message
    with engine.connect() as connection:
        version = connection.execute(sqlalchemy.text("SELECT * FROM alembic_version")).scalar()
    assert version == SCHEMA_OF_2_22


def test_a_server_that_ignores_the_filter_keeps_its_other_runs(clock, service, proxy, monkeypatch):
    monkeypatch.setattr(writing, "PAGE_SIZE", 2)
    client = MlflowClient(service)
    experiment = client.create_experiment("shared")
    theirs = [client.create_run(experiment).info.run_id for _ in range(3)]
    for run_id in theirs:
        client.log_text(run_id, "theirs", "report.txt")
        client.set_terminated(run_id)
    before = [client.get_run(run_id).to_dictionary() for run_id in theirs]

    def without_filter(request):
        if request.path.endswith("runs/search"):
            request.body = json.dumps({**json.loads(request.body), "filter": ""}).encode()

    careless = proxy(without_filter).uri
    record_job(clock, experiment="shared")
    assert "published to" in sync(careless)
    next(SPOOL.glob("*/published-*.json")).unlink()
    assert "already in" in sync(careless)
    Path("report.txt").write_text("ours")
    assert publish_report([Path("report.txt")], "shared", careless) not in theirs
    assert [client.get_run(run_id).to_dictionary() for run_id in theirs] == before
    assert len(client.search_runs([experiment])) == 5


def refusing_to_overwrite():
    stored = set()

    def fault(request):
        if request.command == "PUT":
            if request.path in stored:
                return 409
            stored.add(request.path)
        return None

    return fault


@pytest.mark.parametrize("size", [1, 2])
def test_a_server_that_replaces_no_file_ends_with_the_whole_job(clock, proxy, size):
    """In the job of two, this spool lacks a rank, and so also uploads parts."""
    uri, name = proxy(refusing_to_overwrite()).uri, f"write once {size}"
    with as_rank(0, size, experiment=name, run_name=name) as recorder:
        for epoch in recorder.epochs(4):
            clock.sleep(1 + epoch)
            time.sleep(0.6 if epoch else 0)
            if epoch == 3:
                publication = Publication(Writer(uri), only_job())
                publication.update(only_job(), with_artifacts=True)
    assert "FINISHED, published" in sync(uri)
    assert "already in" in sync(uri)
    assert Study.from_mlflow(name, tracking_uri=uri).summary().epoch_time_s.tolist() == [3]
    assert diagnose(run=name, tracking_uri=uri, experiment=name).to_dict()["hang"] is None


def test_a_users_own_timeout_lets_a_slow_upload_finish(clock, proxy, monkeypatch):
    monkeypatch.setattr(writing, "CALL_TIMEOUT_S", 1)
    slow = proxy(lambda request: time.sleep(2 * request.path.endswith("ranks.parquet")))
    record_job(clock, experiment="slow upload")
    assert [outcome.fault for outcome in sync_spool(SPOOL, slow.uri)] == ["store"]
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
    assert "published to" in sync(slow.uri)


def test_a_large_upload_gets_more_time_than_a_small_call(clock, proxy, monkeypatch):
    monkeypatch.setattr(writing, "CALL_TIMEOUT_S", 1)
    monkeypatch.setattr(writing, "SLOWEST_BYTES_PER_S", 100)
    slow = proxy(lambda request: time.sleep(2 * request.path.endswith("ranks.parquet")))
    record_job(clock, experiment="large upload")
    assert "published to" in sync(slow.uri)


def test_a_plug_ins_uri_reaches_the_plug_in_and_makes_no_folder(clock, store, tmp_path):
    """The plug-in is ours: it stands for a service, and keeps its runs in the test's database."""
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text(
        "[mlflow.tracking_store]\narn=plugin:get\n"
    )
    Path("plugin.py").write_text(
        "def get(store_uri, artifact_uri=None):\n"
        "    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore\n"
        f"    return SqlAlchemyStore({store!r}, {str(tmp_path / 'files')!r})\n"
    )
    record_job(clock)
    there = {"MLFLOW_TRACKING_URI": "arn:test:tracking:0:server/ours", "PYTHONPATH": tmp_path}
    scalability("sync", check=True, **there)
    assert "8.00" in scalability("report", "--experiment=synthetic", check=True, **there).stdout
    assert list(Path().glob("arn*")) == []


def test_experiments_of_one_name_in_two_workspaces_stay_apart(clock, store, monkeypatch):
    record_job(clock, 1, 8.0)
    sync()
    SPOOL.rename("first")
    with sqlalchemy.create_engine(store).begin() as connection:
        connection.execute(sqlalchemy.text("INSERT INTO workspaces (name) VALUES ('vision')"))
    monkeypatch.setenv("MLFLOW_WORKSPACE", "vision")
    record_job(clock, 1, 3.0)
    record_job(clock, experiment="only there")
    monkeypatch.delenv("MLFLOW_WORKSPACE")
    record_job(clock, experiment="only here")
    assert "no workspace 'audio'" in scalability("sync", MLFLOW_WORKSPACE="audio").stderr
    scalability("sync", check=True)  # Each job remembers its workspace.
    for name in ("synthetic", "only here"):
        assert Study.from_mlflow(name).summary().epoch_time_s.tolist() == [8]
    assert len(list(Path("mlartifacts").rglob("manifest.json"))) == 4
    with pytest.raises(InputError, match=r"but in “vision”\. Set MLFLOW_WORKSPACE"):
        Study.from_mlflow("only there")
    monkeypatch.setenv("MLFLOW_WORKSPACE", "vision")
    assert Study.from_mlflow("synthetic").summary().epoch_time_s.tolist() == [3]


def test_a_folder_with_a_database_means_that_database_to_writers_too(clock, store, tmp_path):
    record_job(clock, tracking_uri=tmp_path)
    assert store in sync()
    assert list(Path().glob("*/meta.yaml")) == []
    assert len(Study.from_mlflow("synthetic", tracking_uri=".").runs()) == 1


@pytest.mark.parametrize("remembered_by", ["receipt", "publisher", None])
def test_a_job_is_found_in_an_experiment_that_was_renamed(clock, store, remembered_by):
    record_job(clock, run_name="job")
    sync()
    client = MlflowClient(store)
    (published,) = client.search_runs(["1"])
    client.rename_experiment("1", "final")
    if remembered_by:
        client.create_experiment("synthetic")
    if remembered_by != "receipt":
        next(SPOOL.glob("*/published-*.json")).unlink()
    if remembered_by == "publisher":  # As earlier releases left it.
        (only_job().folder / "publisher.json").write_text(
            json.dumps({"run_id": published.info.run_id})
        )
    assert sync().endswith("where its experiment is now named 'final'")
    assert everything_in(store) == [("final", "job")]


@pytest.mark.parametrize("whole_experiment", [False, True])
def test_a_purged_run_is_published_again_only_on_request(clock, store, whole_experiment):
    record_job(clock, run_name="job")
    sync()
    client = MlflowClient(store)
    if whole_experiment:
        client.delete_experiment("1")
    else:
        client.delete_run(client.search_runs(["1"])[0].info.run_id)
    assert "was deleted" in sync()
    run("-m", "mlflow", "gc", f"--backend-store-uri={store}", f"--tracking-uri={store}")
    assert "removed from MLflow for good" in sync()
    assert everything_in(store) == []
    assert "published to" in scalability("sync", "--again", check=True).stdout
    assert everything_in(store) == [("synthetic", "job")]


def test_a_new_store_in_the_old_ones_place_gets_the_job(clock, store):
    record_job(clock)
    sync()
    Path("mlflow.db").unlink()
    assert "published to" in scalability("sync", check=True).stdout


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("name", ["mlflow.db", "mlruns"])
def test_a_moved_store_keeps_new_files_beside_it(clock, empty_store, name, how):
    Path("cluster").mkdir()
    if name == "mlflow.db":
        Path("cluster/mlflow.db").write_bytes(empty_store)
    record_job(clock)
    sync(f"cluster/{name}")
    how("cluster", "laptop")
    before = sorted(Path().glob("cluster/**/*"))
    assert "already in" in sync(f"laptop/{name}")
    shutil.rmtree(SPOOL)
    record_job(clock, 2)
    sync(f"laptop/{name}")
    Path("report.txt").write_text("ours")
    run_id = publish_report([Path("report.txt")], "synthetic", f"laptop/{name}")
    assert sorted(Path().glob("cluster/**/*")) == before
    assert len(Study.from_mlflow("synthetic", tracking_uri=f"laptop/{name}").runs()) == 2
    client = Writer(resolve_tracking_uri(f"laptop/{name}")).client
    assert "/laptop/" in client.get_run(run_id).info.artifact_uri


def test_sqlites_own_form_of_uri_is_not_taken_for_a_folder():
    with pytest.raises(InputError, match="Give sqlite:///PATH"):
        resolve_tracking_uri("sqlite:///file:/data/mlflow.db?uri=true")
