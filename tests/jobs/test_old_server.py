"""The main job against a real MLflow 2.22 server, which `make integration` installs."""

import json
import os
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.faults.test_server import DDP
from tests.support.processes import scalability, torchrun, write_script
from tests.support.server import mlflow_server

pytestmark = pytest.mark.integration

OLD_MLFLOW = Path(sys.prefix, "mlflow2")


def test_jobs_are_published_and_reported_and_the_database_stays_the_servers(tmp_path):
    if not (OLD_MLFLOW / ".installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `make integration` once")
    (folder := tmp_path / "institute").mkdir()
    with mlflow_server(folder, prefix=OLD_MLFLOW) as uri:
        for size in (1, 2):
            torchrun(size, write_script(DDP), MLFLOW_TRACKING_URI=uri)
        assert scalability("sync", check=True).stdout.count("FINISHED") == 2
        assert scalability("sync", check=True).stdout.count("already in") == 2
        source = ["--experiment=main", f"--tracking-uri={uri}"]
        for _ in range(2):
            scalability("report", *source, "--out=out", "--publish", check=True)
        points = json.loads(Path("out/report.json").read_text())["points"]
        assert [(point["world_size"], point["runs"]) for point in points] == [(1, 1), (2, 1)]
        client = MlflowClient(uri)
        runs = client.search_runs([client.get_experiment_by_name("main").experiment_id])
        assert [run.info.status for run in runs] == ["FINISHED"] * 3
        assert "No hang" in scalability("diagnose", "--run", runs[-1].info.run_id, *source).stdout
    before = (folder / "mlflow.db").read_bytes()
    assert "another version of MLflow" in scalability("sync", "--tracking-uri", folder).stderr
    scalability("report", "--experiment=main", "--tracking-uri", folder, "--out=direct", check=True)
    assert (folder / "mlflow.db").read_bytes() == before
