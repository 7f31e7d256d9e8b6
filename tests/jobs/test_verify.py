"""`scalability doctor --verify` with real ranks on CPUs, and the real pynvml over nvml.c."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared.processes import identify, is_alive
from scalability_report.cli import main
from scalability_report.verification import node, processes, timings
from scalability_report.verification.verdicts import Check, Verification
from tests.support.processes import scalability, wait_for, write_script

#: What a shell inside someone's job holds.
ANOTHER_JOB = {
    "RANK": 5,
    "LOCAL_RANK": 1,
    "WORLD_SIZE": 8,
    "SLURM_PROCID": 5,
    "SLURM_STEP_NUM_TASKS": 8,
    "SCALABILITY_SPOOL": "their-spool",
    "SCALABILITY_PUBLISH": 1,
}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary folder of the commands that a test starts."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.fixture
def replace_module(tmp_path, monkeypatch):
    """A function that makes child processes run some source in place of a library."""
    folder = tmp_path / "modules"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return lambda name, source: write_script(source, folder / f"{name}.py")


@pytest.fixture
def stuck_rank(tmp_path, replace_module):
    """Ranks hang while they load torch. Gives a function that waits for a rank's process id."""
    note = tmp_path / "pid"
    replace_module(
        "torch",
        f"""
        import os, pathlib, time
        if os.environ["RANK"] == "1":
            while not os.path.exists({str(note)!r}):
                time.sleep(0.05)
            raise RuntimeError("the device is lost")
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.rename("pid", {str(note)!r})
        time.sleep(600)
        """,
    )
    return lambda: int(wait_for(lambda: note.exists() and note.read_text()))


@pytest.mark.integration
def test_the_recorder_is_proved_on_cpus_and_nothing_is_left(scratch, replace_module, nvml_folder):
    replace_module("mlflow", "raise SystemExit('MLflow was imported')")
    gpu = {"LD_LIBRARY_PATH": nvml_folder, "CUDA_VISIBLE_DEVICES": 1}
    done = scalability("doctor", "--verify", "--json", check=True, **gpu, **ANOTHER_JOB)
    found = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert list(found) == [
        *("step_time", "compute_time", "overhead", "energy"),
        *("compute_share", "bandwidth", "slow_rank"),
    ]
    for check in found.values():
        # A busy machine may leave a timing undecided, but never without saying so.
        assert check["status"] == "pass" or "too busy" in check["reason"], check
        assert check["expected"] > 0
    assert found["energy"]["status"] == "pass"
    assert found["energy"]["ran_on"] == "GPU 1, which torch does not use"
    assert not any(scratch.iterdir())
    assert {path.name for path in Path().iterdir()} == {"scratch", "modules"}


@pytest.mark.parametrize(("status", "code"), [("pass", 0), ("skipped", 0), ("fail", 1)])
def test_only_a_failed_check_makes_the_command_fail(monkeypatch, status, code):
    passed = Check("step_time", "pass", 0.02, 0.02)
    outcome = [passed, replace(passed, name="energy", status=status, measured=None)]
    monkeypatch.setattr(node, "verify_node", lambda on_progress: Verification(outcome, gpus=0))
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)  # Keep pytest's handlers.
    done = CliRunner().invoke(main, ["doctor", "--verify", "--json"])
    assert done.exit_code == code
    assert json.loads(done.stdout)["checks"][1]["measured"] is None


def test_a_tracking_uri_is_refused():
    done = CliRunner().invoke(main, ["doctor", "--verify", "--tracking-uri", "mlflow.db"])
    assert done.exit_code == 2 and "Leave out --tracking-uri" in done.stderr


def test_without_torch_there_is_one_error_with_the_remedy(scratch, replace_module):
    replace_module("torch", "raise ModuleNotFoundError(\"No module named 'torch'\")")
    done = scalability("doctor", "--verify")
    assert (done.returncode, done.stdout) == (1, "")
    assert "No module named 'torch'" in done.stderr and "need PyTorch" in done.stderr
    assert "Traceback" not in done.stderr and not any(scratch.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_command(scratch, stuck_rank, ending):
    command = [sys.executable, "-m", "scalability_report", "doctor", "--verify"]
    with subprocess.Popen(command) as parent:
        try:
            rank = identify(stuck_rank())
        finally:
            parent.send_signal(ending)
    wait_for(lambda: not is_alive(rank))
    if ending != signal.SIGKILL:
        assert parent.returncode == 1 and not any(scratch.iterdir())


def test_a_stuck_rank_is_ended_at_the_limit(tmp_path, monkeypatch, stuck_rank):
    real_wait = processes._wait

    def wait_once_stuck(*arguments):
        stuck_rank()
        real_wait(*arguments)

    monkeypatch.setattr(processes, "_wait", wait_once_stuck)
    monkeypatch.setattr(processes, "LAUNCH_LIMIT_S", 0.2)
    with pytest.raises(ScalabilityError, match=r"not finished after 0\.2 s"):
        processes.run_ranks(timings.SOLO, 1, tmp_path / "solo", timings.SoloTimings)
    assert not is_alive(identify(stuck_rank()))


def test_a_failed_rank_ends_its_peers_and_fails_their_checks(tmp_path, stuck_rank):
    found = node.check_group(tmp_path, 2, on_gpus=False)
    assert [check.status for check in found] == ["fail"] * 3
    assert found[0].reason.endswith("rank 1 ended with status 1 (RuntimeError: the device is lost)")
    assert not is_alive(identify(stuck_rank()))
