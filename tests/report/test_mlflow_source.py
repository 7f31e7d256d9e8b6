import json
import shutil
import socket
import sqlite3
from pathlib import Path

import pytest
from click.testing import CliRunner
from mlflow import MlflowClient
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.store import client as client_store
from scalability_profiling.shared.store import sql
from scalability_report import Study
from scalability_report.cli import main
from tests.support.processes import run, scalability
from tests.support.recording import SPOOL, record_job
from tests.support.server import free_port


def record_study(clock, uri, experiment="resnet"):
    for size, name in [(1, "one"), (2, "two, again"), (4, "four")]:
        record_job(clock, size, 8 / size, experiment=experiment, run_name=name)
    assert not any(outcome.fault for outcome in sync_spool(SPOOL, uri))


@pytest.fixture
def study(clock, store):
    record_study(clock, store)


def report(*arguments):
    return CliRunner().invoke(main, ["report", *arguments])


def speedups(**keywords):
    return Study.from_mlflow("resnet", **keywords).summary().speedup.tolist()


def test_the_command_prints_the_table_and_needs_neither_torch_nor_a_writable_store(study):
    before = Path("mlflow.db").read_bytes()
    code = (
        "import sys; sys.modules['torch'] = None; from scalability_report.cli import main; main()"
    )
    done = run("-c", code, "report", "--experiment", "resnet", "--out", "a b")
    assert "4.00" in done.stdout
    assert "Energy was not measured" in done.stderr
    points = json.loads(Path("a b/report.json").read_text())["points"]
    assert [point["efficiency"] for point in points] == approx([1, 1, 1])
    assert Path("mlflow.db").read_bytes() == before


def test_run_names_may_hold_commas(study):
    assert speedups(run_names="two, again,four") == approx([1, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--experiment", "resnt"], "Did you mean “resnet”?"),
        (["--experiment", "resnet", "--run-names", "one,fuor"], "Did you mean “four”?"),
        (["--experiment", "Default"], "has no runs"),
        (["--experiment", "resnet", "--tracking-uri", "sqlite:///mlfow.db"], "mlflow.db?"),
        (["--experiment", "resnet", "--tracking-uri", "no/such/folder"], "no MLflow store"),
        (["--experiment", "resnet", "--tracking-uri", "mlartifacts"], "no MLflow experiment"),
        (["--experiment", "resnet", "--tracking-uri", "htp://x"], "cannot open"),
        (["--experiment", "resnet", "--out", "mlflow.db"], "Name another folder"),
        (["--spool", "nowhere"], "no spool folder"),
        (["--spool", str(SPOOL), "--experiment", "Resnet"], "Did you mean “resnet”?"),
        ([], "--experiment"),
    ],
)
def test_bad_input_exits_2_with_a_remedy_and_creates_nothing(study, arguments, message):
    before = set(Path.cwd().rglob("*"))
    result = report(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert set(Path.cwd().rglob("*")) == before


@pytest.mark.parametrize("content", [b"", b"not a database" * 99])
def test_a_file_that_is_no_store_is_left_alone(content):
    Path("mlflow.db").write_bytes(content)
    assert report("--experiment", "x").exit_code == 2
    assert Path("mlflow.db").read_bytes() == content


@pytest.mark.parametrize(
    ("name", "content"),
    [("steps.parquet", b"PAR1"), ("epochs.parquet", None), ("manifest.json", b"[]")],
)
def test_a_damaged_run_is_listed_and_the_rest_are_reported(study, name, content):
    run_id = Study.from_mlflow("resnet").runs().set_index("run").run_id["four"]
    (path,) = Path("mlartifacts").glob(f"*/{run_id}/**/{name}")
    path.write_bytes(content) if content else path.unlink()
    (excluded,) = Study.from_mlflow("resnet").excluded
    assert (excluded.run, name in excluded.reason) == ("four", True)
    assert speedups() == approx([1, 2])


def test_foreign_runs_are_listed_and_deleted_ones_ignored(study, store):
    client = MlflowClient(store)
    client.create_run(client.get_experiment_by_name("resnet").experiment_id, run_name="mine")
    client.delete_run(Study.from_mlflow("resnet").runs().run_id[0])
    assert [exclusion.run for exclusion in Study.from_mlflow("resnet").excluded] == ["mine"]
    assert speedups() == approx([1, 2])


def test_a_store_that_was_moved_still_finds_its_artifacts(study):
    Path("new #1?").mkdir()
    for name in ("mlflow.db", "mlartifacts"):
        shutil.move(name, "new #1?")
    assert speedups(tracking_uri="new #1?") == approx([1, 2, 4])


def test_an_unknown_schema_is_read_through_a_copy(study, monkeypatch):
    monkeypatch.setitem(sql._COLUMNS, "runs", "a_column_of_the_future")
    before = list(sqlite3.connect("mlflow.db").iterdump())
    assert speedups() == approx([1, 2, 4])
    assert list(sqlite3.connect("mlflow.db").iterdump()) == before


def test_all_pages_of_a_server_are_read(clock, server, monkeypatch):
    record_study(clock, server)
    monkeypatch.setattr(client_store, "PAGE_SIZE", 2)
    assert speedups(tracking_uri=server) == approx([1, 2, 4])
    assert report("--experiment", "resnt", "--tracking-uri", server).exit_code == 2


@pytest.mark.parametrize("listens", [False, True])
def test_a_dead_or_silent_server_is_one_error(listens):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if listens else free_port()
        done = scalability(
            "report", "--experiment=x", f"--tracking-uri=http://a:pw@127.0.0.1:{port}"
        )
    assert done.returncode == 1
    (message,) = done.stderr.splitlines()
    assert f"http://127.0.0.1:{port} could not be read" in message
    assert ("timed out" if listens else "refused") in message
