"""The product as people get it."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import run

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.integration


def test_the_demo_works_from_a_wheel_outside_the_checkout(tmp_path):
    run("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run("-m", "venv", "env")
    python = str(tmp_path / "env" / "bin" / "python")
    subprocess.run(
        [python, "-m", "pip", "install", "--no-deps", *tmp_path.glob("*.whl")], check=True
    )
    # Borrow the dependencies. Their .pth files are not read, so the checkout stays out of sight.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = [tmp_path / "env" / "bin" / "scalability", "demo", "--workers=1,2", "--repeats=1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "Speedup" in done.stdout
    assert "[2/2]" in done.stderr
    points = json.loads(Path("scalability-demo/report.json").read_text())["points"]
    assert [point["world_size"] for point in points] == [1, 2]
    assert all(0 < point["computation_fraction"] <= 1 for point in points)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
def test_the_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert next(tmp_path.rglob("report.pdf")).read_bytes().startswith(b"%PDF")
