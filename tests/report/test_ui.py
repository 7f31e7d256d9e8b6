import contextlib
import os
import shutil
import socket
import sqlite3
import urllib.request
from pathlib import Path
from urllib.parse import unquote

import psutil
import pytest
from click.testing import CliRunner

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_report.cli import main
from scalability_report.ui.pages import find_page
from tests.support.processes import wait_for
from tests.support.recording import SPOOL, record_job
from tests.support.ui import is_running, running_ui


def ui(*arguments):
    return CliRunner().invoke(main, ["ui", "--no-browser", *arguments])


def publish_job(clock, uri, experiment="synthetic"):
    record_job(clock, experiment=experiment)
    assert not any(outcome.fault for outcome in sync_spool(SPOOL, uri))


@pytest.mark.parametrize("arguments", [[], ["--tracking-uri", "mlruns"]])
def test_a_missing_store_is_not_created(arguments):
    done = ui(*arguments)
    assert (done.exit_code, list(Path().iterdir())) == (2, [])
    assert "There is no MLflow store" in done.stderr


def test_an_older_store_is_not_migrated(store):
    with contextlib.closing(sqlite3.connect("mlflow.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'old'")
    before = Path("mlflow.db").read_bytes()
    done = ui("--port=0")
    assert (done.exit_code, Path("mlflow.db").read_bytes()) == (2, before)
    assert "mlflow db upgrade" in done.stderr


def test_a_busy_port_is_explained(store):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = ui("--port", str(busy.getsockname()[1]))
    assert done.exit_code == 2
    assert "Name another with --port" in done.stderr


def test_the_only_experiment_needs_no_name(clock, store):
    publish_job(clock, store)
    assert find_page(store, None).route.startswith("/#/experiments/1/runs?")
    publish_job(clock, store, "second")
    page = find_page(store, None)
    assert unquote(page.route).startswith('/#/compare-experiments/s?experiments=["1", "2"]')
    assert [(name, route.partition("?")[0]) for name, route in page.links] == [
        ("synthetic", "/#/experiments/1/runs"),
        ("second", "/#/experiments/2/runs"),
    ]
    assert "Did you mean “second”" in ui("--experiment", "secnod").stderr


def test_a_moved_store_is_pointed_out(clock, tmp_path):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    publish_job(clock, "cluster/mlruns")
    assert find_page((tmp_path / "cluster/mlruns").as_uri(), None).warnings == ()
    shutil.move("cluster", "laptop")
    assert "moved" in find_page((tmp_path / "laptop/mlruns").as_uri(), None).warnings[0]


def test_a_server_has_its_page_printed_without_credentials(clock, server):
    publish_job(clock, server, "served")
    done = ui("--experiment", "served", "--tracking-uri", server.replace("//", "//me:secret@"))
    assert done.exit_code == 0
    assert done.stdout.startswith(f"{server}/#/experiments/")
    assert done.stdout.endswith("viewStateShareKey=scalability\n")


@pytest.mark.integration
def test_it_listens_on_loopback_and_leaves_nothing_behind_even_if_killed(clock, store):
    publish_job(clock, store)
    before = set(Path().iterdir()), Path("mlflow.db").read_bytes()
    with running_ui() as (process, url):
        urllib.request.urlopen(url).close()
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [one for child in family for one in child.net_connections()]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        process.kill()
    wait_for(lambda: not any(map(is_running, family)))
    assert (set(Path().iterdir()), Path("mlflow.db").read_bytes()) == before
