import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_profiling.shared import processes
from scalability_report.cli import main
from tests.support.processes import scalability, wait_for

SMALL = ["--workers", "2", "--matrix-size", "64"]


@pytest.fixture
def running():
    """A long load that has begun, and its workers."""
    command = [sys.executable, "-m", "scalability_report", "interfere", "--device", "cpu", *SMALL]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--duration", "600"], start_new_session=True, **pipes) as load:
        try:
            assert "Loading the CPU with 2 workers until" in load.stderr.readline()
            children = Path(f"/proc/{load.pid}/task/{load.pid}/children").read_text().split()
            assert len(children) == 2
            yield load, [processes.identify(int(pid)) for pid in children]
        finally:
            load.kill()


def test_a_cpu_load_needs_no_torch_and_says_what_it_did(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    done = scalability("interfere", "--device", "cpu", "--duration", 0.5, *SMALL, check=True)
    assert re.match(r"Loaded the CPU for 0\.5 s: [\d,]+ products of 64 × 64 .*GFLOP/s", done.stdout)
    done = scalability("interfere", "--device", 0)
    assert (done.returncode, "needs torch" in done.stderr) == (2, True)


def test_it_ends_in_the_middle_of_a_product():
    large = ["--workers", 1, "--matrix-size", 6000]
    done = scalability("interfere", "--device", "cpu", "--duration", 0.05, *large, check=True)
    assert "no product of 6000 × 6000 matrices finished" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_a_signal(running, number):
    load, workers = running
    (os.killpg if number == signal.SIGINT else os.kill)(load.pid, number)
    output, errors = load.communicate(timeout=60)
    wait_for(lambda: not any(map(processes.is_alive, workers)))
    if number != signal.SIGKILL:
        assert (load.returncode, errors) == (128 + number, "")
        assert "(stopped early)" in output


def test_a_worker_that_dies_ends_the_load(running):
    load, workers = running
    os.kill(workers[1]["pid"], signal.SIGKILL)
    _, errors = load.communicate(timeout=60)
    assert (load.returncode, "A worker ended early" in errors) == (1, True)
    assert not any(map(processes.is_alive, workers))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device gpu", "--device must be"),
        ("--device -1", "--device must be"),
        *[(f"--device cpu --duration {s}", "--duration must be") for s in (0, "nan", "inf", 1e6)],
        ("--device cpu --workers 0", "from 1 to 256"),
        ("--device 0 --workers 17", "from 1 to 16"),
        ("--device cpu --matrix-size 0", "--matrix-size must be"),
        ("--device cpu --workers 256 --matrix-size 32768", "over half of the"),
    ],
)
def test_a_load_beyond_the_limits_is_refused(arguments, message):
    done = CliRunner().invoke(main, ["interfere", *arguments.split()])
    assert (done.exit_code, message in done.stderr) == (2, True)
