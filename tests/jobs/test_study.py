"""Studies on this machine, under real launchers."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from scalability_report import Study
from scalability_report.cli import main
from tests.support.processes import wait_for, write_script
from tests.support.slurm import require
from tests.support.study import reported, sizes_started, starts, write_probe

AWKWARD = ["a b", "", ":", "--", "$$", "${local_rank}", "$(touch made)", "it's", "a\nb", "-np", "*"]
COMMON = ["study", "--experiment=x", "--out=out"]


@pytest.fixture(autouse=True)
def probe(store):
    write_probe()


def study(*flags, launcher="mpirun", arguments=()):
    require(*["mpirun"] * (launcher == "mpirun"))
    words = [*COMMON, f"--launcher={launcher}", *flags, "--", "train.py", *arguments]
    return CliRunner().invoke(main, words, catch_exceptions=False)


def start_study(*flags):
    command = [sys.executable, "-m", "scalability_report", *COMMON, *flags, "--", "train.py"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def survivors():
    return [pid for note in starts() for pid in note["pids"] if psutil.pid_exists(pid)]


def test_a_study_goes_on_after_a_failure_and_later_does_only_what_is_missing():
    Path("fail-1").touch()
    done = study("--workers=1,2", "--title=Mine", arguments=AWKWARD)
    assert done.exit_code == 1, done.output
    assert "Failed: distributed, 1 worker, run 1 exited with 1" in done.stderr
    assert "out of memory, say" in done.stderr
    assert [point["world_size"] for point in reported()["points"]] == [2]
    assert [one["run"] for one in reported()["excluded"]] == ["distributed-1-run1"]
    assert "Mine" in Path("out/report.html").read_text()
    assert all(note["arguments"] == AWKWARD for note in starts())
    assert {note["env"]["OMP_NUM_THREADS"] for note in starts()} == {"1"}

    Path("fail-1").unlink()
    done = study("--workers=1,2", "--repeats=2", arguments=AWKWARD)
    assert done.exit_code == 0, done.output
    assert "4 jobs: 1 done, 0 under way, 3 to launch" in done.stderr
    assert "left)" in done.stderr
    assert sizes_started() == [1, 2, 1, 1, 2]
    assert [(p["strategy"], p["runs"]) for p in reported()["points"]] == [("own", 2)] * 2
    assert list(Study.from_mlflow("own-name").summary()["runs"]) == [2, 2]
    assert "out of memory" in Path("out/jobs/distributed-1-run1/1/output.log").read_text()

    # Also for a size that has not been run, since a later call could ask for all.
    refused = study("--workers=3", arguments=["--other"])
    assert (refused.exit_code, "a change to the command" in refused.stderr) == (2, True)
    with Path("train.py").open("a") as file:
        file.write("# edited\n")
    refused = study("--workers=1,2,3", arguments=AWKWARD)
    assert (refused.exit_code, "a change to train.py" in refused.stderr) == (2, True)
    assert len(sizes_started()) == 5


def test_a_job_without_a_recording_is_not_done_and_its_script_may_change():
    Path("idle-1").touch()
    done = study("--workers=1")
    assert done.exit_code == 1
    assert "nothing to report" in done.stderr
    assert "1 to launch" in study("--workers=1", "--dry-run", arguments=["--fixed"]).stderr


@pytest.mark.integration
def test_an_edit_while_the_study_runs_stops_later_jobs_unless_it_is_accepted():
    with Path("train.py").open("a") as file:
        file.write("if size == '1': open(__file__, 'a').write('# edited')\n")
    done = study("--workers=1,2")
    assert "train.py changed after the study began" in done.stderr
    assert sizes_started() == [1]
    assert study("--workers=1,2", "--accept-changes").exit_code == 0
    assert any("train.py changed during" in warning for warning in reported()["warnings"])


@pytest.mark.integration
def test_strategies_that_the_script_calls_alike_are_kept_apart():
    require("mpirun")
    Path("s.toml").write_text(
        'experiment = "x"\nscript = "train.py"\nworkers = [1]\nlauncher = "mpirun"\nout = "out"\n'
        '[strategies.a]\n[strategies.b]\nenv = { SIZE = "{workers * 3}" }\n'
    )
    assert CliRunner().invoke(main, ["study", "s.toml"]).exit_code == 0
    assert [(p["strategy"], p["runs"]) for p in reported()["points"]] == [("a", 1), ("b", 1)]
    assert [note["env"].get("SIZE") for note in starts()] == [None, "3"]


@pytest.mark.integration
def test_a_job_that_takes_too_long_is_ended_whole():
    Path("hang-1").touch()
    done = study("--workers=1", "--timeout=2")
    assert "timed out after 2 s" in done.stderr
    assert survivors() == []


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("torchrun", signal.SIGINT),
        pytest.param("mpirun", signal.SIGTERM, marks=pytest.mark.integration),
        pytest.param("mpirun", signal.SIGKILL, marks=pytest.mark.integration),
    ],
)
def test_a_signal_leaves_no_process(launcher, number):
    require(*["mpirun"] * (launcher == "mpirun"))
    Path("hang-2").touch()
    with start_study("--workers=2", f"--launcher={launcher}") as process:
        try:
            wait_for(lambda: len(starts()) == 2)
        finally:
            process.send_signal(number)
        message = process.communicate()[1]
    if number == signal.SIGKILL:
        wait_for(Path("out/jobs/distributed-2-run1/1/exit").exists)
    else:
        assert (process.returncode, "Interrupted" in message) == (128 + number, True)
    assert survivors() == []


@pytest.mark.integration
def test_mpirun_runs_a_script_that_knows_only_the_env_rendezvous():
    write_script(
        """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = torch.utils.data.DataLoader(torch.ones(64, 4), batch_size=4)
        while True:
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
        """
    )
    done = study("--workers=2", "--max-epochs=2", "--no-profile", "--timeout=200")
    assert done.exit_code == 0, done.output
    assert [point["world_size"] for point in reported()["points"]] == [2]
