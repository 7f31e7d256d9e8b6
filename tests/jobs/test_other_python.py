"""Ranks under a Python that has only torch and NumPy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from pytest import approx

from scalability_report import Study
from scalability_report.cli import main
from tests.support.bare_python import contained, make_bare_python
from tests.support.processes import write_script
from tests.support.recording import SPOOL, only_job
from tests.support.slurm import require
from tests.support.study import reported

pytestmark = pytest.mark.integration

TRAINING = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters())
    for epoch in range(3):
        for batch in torch.utils.data.DataLoader(torch.randn(96, 64), batch_size=4):
            model(batch).sum().backward()
            time.sleep(0.03)
            optimizer.step()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return make_bare_python(tmp_path_factory.mktemp("bare"))


def invoke(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def study(words, *flags):
    write_script(TRAINING)
    common = ["study", "--experiment=x", "--out=out", "--workers=2", f"--python={words}"]
    return invoke(*common, *flags, "--", "train.py")


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_a_study_is_profiled_there_although_the_environment_is_cleared(python, launcher, store):
    require("mpirun")
    done = study(contained(python), f"--launcher={launcher}")
    assert done.exit_code == 0, done.output
    (point,) = reported()["points"]
    assert point["world_size"] == 2
    assert 0 < point["computation_fraction"] < 1
    assert Study.from_mlflow("x").summary().computation_fraction[0] == approx(
        point["computation_fraction"]
    )


def test_a_folder_that_the_ranks_cannot_see_is_named_with_what_to_bind(python):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this machine allows no mount namespaces")
    Path("out").mkdir()
    done = study(contained(python, hidden="out"))
    assert (done.exit_code, f"--bind {Path('out').resolve()}" in done.stderr) == (1, True)


def test_a_bundle_records_the_energy_and_the_profile(python, nvml_folder):
    assert invoke("bundle", "side").exit_code == 0
    script = write_script("""
        import time, torch
        from scalability_profiling import Recorder
        with Recorder("x", gpus=[0]) as recorder:
            for _ in recorder.epochs(3):
                for _ in recorder.steps(range(16)):
                    torch.ones(8).sum(), time.sleep(0.04)
    """)
    env = {"PATH": os.defpath, "LD_LIBRARY_PATH": str(nvml_folder)}
    done = subprocess.run([python, "side", "--", script], env=env, capture_output=True, text=True)
    assert "this Python has no mlflow" in done.stderr
    assert "scalability sync" in done.stderr
    point = Study.from_spool(SPOOL).summary().iloc[0]
    assert point.energy_wh_per_epoch * 3600 / point.epoch_time_s == approx(100, rel=0.05)
    first = only_job().info.profile
    (trace,) = SPOOL.glob("*/unreduced/*.gz")
    trace.unlink()  # The first reader has kept what it shows.
    assert first is not None
    assert only_job().info.profile == first


def test_doctor_says_whether_a_python_can_record(python):
    def check(words):
        return json.loads(invoke("doctor", "--json", f"--python={words}").stdout)["checks"][-1]

    assert "with a profile" in check(python)["found"]
    lacking = check(f"{python} -S -c 'import torch'")
    assert (lacking["ok"], "No module named 'torch'" in lacking["found"]) == (False, True)


def test_a_python_without_torch_is_named():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "empty"], check=True)
    done = study("empty/bin/python")
    assert (done.exit_code, "empty/bin/python, which has no torch" in done.stderr) == (1, True)


def test_doctor_names_a_python_that_does_not_exist():
    check = json.loads(invoke("doctor", "--json", "--python=no-such-python").stdout)["checks"][-1]
    assert (check["ok"], check["found"]) == (False, "there is no program no-such-python")
