"""Studies on a real SLURM of two nodes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_report import Study
from scalability_report.cli import main
from tests.support.bare_python import contained, make_bare_python
from tests.support.processes import wait_for
from tests.support.slurm import slurm_cluster
from tests.support.study import (
    reported,
    sizes_started,
    starts,
    tries,
    write_layout_probe,
    write_probe,
)

pytestmark = pytest.mark.integration

EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm-study.toml"
# Both nodes are this machine, whose name need not resolve.
LOOPBACK = "--setup=export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo"
COMMON = ["study", "--experiment=x", "--launcher=slurm", "--out=out", LOOPBACK]
HELD = [*COMMON, "--partition=closed", "--no-wait", "--workers=1,2", "--", "train.py"]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as config:
        yield config


@pytest.fixture(autouse=True)
def empty_queue(cluster, isolated):
    os.environ["SLURM_CONF"] = str(cluster)
    write_probe()
    yield
    subprocess.run(["scancel", f"--user={os.getuid()}"], check=True)
    wait_for(lambda: not queue())


def queue(field="%j"):
    return sorted(subprocess.check_output(["squeue", "-ho", field], text=True).splitlines())


def queued_jobs():
    return [name.rpartition("-")[0] for name in queue()]


def invoke(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def start(*words):
    return subprocess.Popen([sys.executable, "-m", "scalability_report", *words])


def wrap(program, body, monkeypatch):
    """Put a script in front of one of SLURM's commands, which it knows as $real."""
    path = Path("bin", program).resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\nreal={shutil.which(program)}\n{body}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return path


ONCE_EACH = ["distributed-1-run1", "distributed-2-run1", "scalability-report"]


def test_the_example_compares_ddp_with_fsdp2_across_nodes(store):
    sizes = ["--workers=2", "--repeats=1", "--gpus-per-node=1", "--cpus-per-worker=1"]
    hide_gpus = "--setup=export CUDA_VISIBLE_DEVICES="
    done = invoke("study", str(EXAMPLE), *sizes, "--out=out", LOOPBACK, hide_gpus)
    assert done.exit_code == 0, done.output
    points = [(point["strategy"], point["world_size"]) for point in reported()["points"]]
    assert points == [("ddp", 2), ("fsdp2", 2)]
    assert len(Study.from_mlflow("ddp-vs-fsdp2").runs()) == 2
    assert queue() == []


def test_after_logging_out_a_job_writes_the_report_and_a_later_call_publishes(monkeypatch, store):
    folder = Path('it\'s 100%j #1 "$(touch made)"')
    folder.mkdir()
    monkeypatch.chdir(folder)
    write_probe()
    Path("fail-1").touch()
    arguments = [":", "a b", "$HOME", "`touch made`"]
    flags = [*COMMON, "--workers=1,3,5", "--gpus-per-node=2", f"--tracking-uri={store}"]
    untouched = Path("../mlflow.db").read_bytes()
    done = invoke(*flags, "--no-wait", "--", "train.py", *arguments)
    assert done.exit_code == 0, done.output
    assert "5 workers, run 1 cannot start (Partition" in done.stderr
    wait_for(lambda: queued_jobs() == ["distributed-5-run1"], 200)
    assert [point["world_size"] for point in reported()["points"]] == [3]
    assert Path("../mlflow.db").read_bytes() == untouched
    ranks = [note["env"] for note in starts() if note["env"]["WORLD_SIZE"] == "3"]
    places = sorted((env["RANK"], env["SLURMD_NODENAME"], env["LOCAL_RANK"]) for env in ranks)
    assert places == [("0", "a", "0"), ("1", "a", "1"), ("2", "b", "0")]
    assert len({env["MASTER_PORT"] for env in ranks}) == 1
    assert all(note["arguments"] == arguments for note in starts())
    assert not Path("made").exists()

    done = invoke(*flags, "--report-only", "--", "train.py", *arguments)
    assert (done.exit_code, "out of memory, say" in done.stderr) == (1, True)
    assert len(Study.from_mlflow("own-name", tracking_uri=store).runs()) == 1
    assert sorted(sizes_started()) == [1, 3]


def test_a_job_that_takes_too_long_is_listed():
    Path("train.py").write_text("import time; time.sleep(600)")
    done = invoke(*COMMON, "--workers=1", "--timeout=1", "--", "train.py")
    assert (done.exit_code, "timed out after 1 s" in done.stderr) == (1, True)


def test_a_job_that_sbatch_refuses_is_listed_with_its_reason():
    done = invoke(*COMMON, "--workers=1", "--partition=none", "--", "train.py")
    assert (done.exit_code, "invalid partition" in done.stderr) == (1, True)


def test_two_commands_at_once_submit_each_job_once(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "main")  # It would hide the jobs.
        patch.setenv("SBATCH_JOB_NAME", "mine")  # And this would rename them.
        assert [process.wait() for process in [start(*HELD), start(*HELD)]] == [0, 0]
    assert queued_jobs() == ONCE_EACH
    subprocess.run(["scancel", f"--name={queue()[0]}"], check=True)
    assert "1 under way, 1 to launch" in invoke(*HELD).stderr
    assert queued_jobs() == ONCE_EACH


def test_a_job_whose_id_was_never_noted_is_not_submitted_again(monkeypatch):
    with monkeypatch.context() as patch:
        wrap("sbatch", '$real "$@" >/dev/null; kill -9 $PPID', patch)
        assert start(*HELD).wait() == -9
    assert queued_jobs() == ONCE_EACH[:1]
    with monkeypatch.context() as patch:
        wrap("sbatch", '$real "$@" >/dev/null; echo Socket timed out >&2; exit 1', patch)
        invoke(*HELD)
    assert "2 under way, 0 to launch" in invoke(*HELD).stderr
    assert queued_jobs() == ONCE_EACH


def test_nothing_is_submitted_while_the_queue_cannot_be_read(monkeypatch):
    invoke(*HELD)
    with monkeypatch.context() as patch:
        wrap("squeue", "echo Unable to contact slurm controller >&2; exit 1", patch)
        done = invoke(*HELD)
    assert (done.exit_code, "squeue failed" in done.stderr) == (1, True)
    assert queued_jobs() == ONCE_EACH


def test_a_directive_reaches_slurm_as_it_was_written():
    comment = """a "b" c's \\ #d $HOME --hold"""
    invoke(HELD[0], f"--sbatch-option=--comment={comment}", *HELD[1:])
    assert queue("%k").count(comment) == 2


def test_a_search_submits_round_after_round_until_its_budget_is_spent(store):
    write_layout_probe()
    flags = ["--workers=1", "--axis=micro_batch=1,2,4,8,16,32", "--budget=0.5"]
    done = invoke(*COMMON, *flags, "--samples-per-step=32", "--", "train.py", "{micro_batch}")
    assert done.exit_code == 0, done.output
    assert len(set(tries())) == len(tries()) == 3
    assert len(reported()["points"]) + len(reported()["excluded"]) == 3
    assert queue() == []


def test_the_gpt_example_runs_in_one_allocation_under_a_bare_python(tmp_path, store):
    python = contained(make_bare_python(tmp_path / "bare"))
    flags = ["--workers=1,2", "--axis=tp=1", "--axis=pp=1", "--axis=zero=0", "--one-allocation"]
    flags += ["--workers-per-node=1", "--time=15", f"--python={python}", "--out=out", LOOPBACK]
    done = invoke("study", str(EXAMPLE.with_name("gpt-layouts.toml")), *flags)
    assert done.exit_code == 0, done.output
    assert done.stderr.count("SLURM job") == 1
    assert [point["world_size"] for point in reported()["points"]] == [1, 2]
    assert all(point["tokens_per_s"] for point in reported()["points"])
    assert "Report: " in Path("out/allocations/1/output.log").read_text()
    assert Path("out/report.pdf").read_bytes().startswith(b"%PDF")


def test_an_allocation_that_fails_in_its_set_up_shows_why():
    flags = ["--workers=1,2", "--workers-per-node=1", "--one-allocation", "--setup=no-such-module"]
    done = invoke(*COMMON, *flags, "--", "train.py")
    assert done.exit_code == 1
    assert "The allocation ended as FAILED before it had run 2 jobs" in done.stderr
    assert "no-such-module: command not found" in done.stderr


def test_an_allocation_that_states_no_gpus_per_node_is_said_to_be_spread_over():
    study = [sys.executable, "-m", "scalability_report", *COMMON, "--workers=1", "--setup=exit 1"]
    command = ["salloc", "--nodes=2", *study, "--", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "add --gpus-per-node or --workers-per-node" in done.stderr


def test_a_step_on_one_node_gets_its_gpus_and_cpus_from_a_request_for_two(store):
    Path("job.sh").write_text("#!/bin/bash\n#SBATCH --gpus=4 -N 2 --cpus-per-gpu=1\n{command}\n")
    salloc = ["salloc", "--nodes=2", "--exclusive", "--gpus=4"]
    study = [sys.executable, "-m", "scalability_report", *COMMON, "--template=job.sh"]
    subprocess.run([*salloc, *study, "--workers=1", "--", "train.py"], check=True)
    (env,) = [note["env"] for note in starts()]
    assert (env["SLURM_GPUS_ON_NODE"], env["SLURM_CPUS_PER_TASK"]) == ("2", "1")


def test_inside_an_allocation_a_study_stops_before_its_limit_and_goes_on_later(store):
    def allocated(minutes):
        salloc = ["salloc", "--nodes=2", "--exclusive", "--gres=gpu:2", f"--time={minutes}"]
        study = [sys.executable, "-m", "scalability_report", "study", "--experiment=x", "--out=out"]
        command = [*salloc, *study, LOOPBACK, "--workers=1,3", "--", "train.py"]
        return subprocess.run(command, capture_output=True, text=True)

    Path("hang-3").touch()
    first = allocated(1)
    assert (first.returncode, "run 1 was interrupted" in first.stderr) == (1, True), first.stderr
    assert "add --gpus-per-node" not in first.stderr
    assert [point["world_size"] for point in reported()["points"]] == [1]
    Path("hang-3").unlink()
    assert allocated(10).returncode == 0
    assert sizes_started() == [1, 3, 3]
    ranks = [note["env"] for note in starts()]
    assert len({env["SLURM_JOB_ID"] for env in ranks}) == 2
    assert sorted(env["SLURMD_NODENAME"] for env in ranks[-3:]) == ["a", "a", "b"]
    assert {env["SLURM_CPUS_PER_TASK"] for env in ranks} == {"2"}


def test_a_queue_that_takes_one_job_gets_the_rest_as_its_place_comes_free(monkeypatch, store):
    # The limit itself needs an accounting database, so this gives sbatch's answer to it.
    refusal = "echo sbatch: error: QOSMaxSubmitJobPerUserLimit >&2; exit 1"
    wrap("sbatch", f'if [ -n "$(squeue -h)" ]; then {refusal}; fi; exec $real "$@"', monkeypatch)
    Path("job.sh").write_text(
        "#!/bin/bash\n#SBATCH --gpus-per-node=2 --cpus-per-gpu=2\n{command}\n"
    )
    flags = [*COMMON, "--workers=1,2", "--repeats=2", "--template=job.sh"]
    assert "3 jobs must wait" in invoke(*flags, "--no-wait", "--", "train.py").stderr
    done = invoke(*flags, "--", "train.py")
    assert done.exit_code == 0, done.output
    assert sizes_started() == [1, 2, 1, 2]
    assert not list(Path("out/jobs").glob("*/2"))
