"""The publisher that a real script starts."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.support.processes import run, scalability, wait_for, write_script
from tests.support.server import free_port

SHORT = """
    import sys, time
    from scalability_profiling import Recorder

    with Recorder("live") as recorder:
        for epoch in recorder.epochs(2):
            time.sleep(0.05)
    assert not {"mlflow", "torch", "pandas", "numpy"} & set(sys.modules)
"""


def runs_of(uri, name="live"):
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(name)
    return client.search_runs([experiment.experiment_id]) if experiment else []


def test_the_run_appears_while_it_trains_and_is_complete_at_the_end(store):
    script = write_script("""
        import pathlib, time
        from scalability_profiling import Recorder

        with Recorder("live") as recorder:
            for epoch in recorder.epochs(600):
                time.sleep(0.2)
                if pathlib.Path("stop").exists():
                    break
    """)
    with subprocess.Popen([sys.executable, script]) as job:
        try:
            (live,) = wait_for(lambda: [r for r in runs_of(store) if r.data.metrics])
        finally:
            Path("stop").touch()
    assert job.returncode == 0
    assert live.info.status == "RUNNING"
    assert [run.info.status for run in runs_of(store)] == ["FINISHED"]


@pytest.mark.integration
def test_the_users_own_run_is_left_alone(store):
    script = write_script("""
        import mlflow, time
        from scalability_profiling import Recorder

        mlflow.set_experiment("mine")
        with mlflow.start_run() as mine:
            with Recorder("live") as recorder:
                for epoch in recorder.epochs(2):
                    mlflow.log_metric("loss", 1, step=epoch)
            assert mlflow.active_run().info.run_id == mine.info.run_id
            assert mlflow.get_run(mine.info.run_id).info.status == "RUNNING"
    """)
    run(script)
    (mine,), (ours,) = runs_of(store, "mine"), runs_of(store)
    assert (mine.data.metrics, mine.data.params) == ({"loss": 1}, {})
    assert "loss" not in ours.data.metrics


def test_a_script_without_a_with_block_ends_its_run_truthfully(store):
    script = write_script("""
        from scalability_profiling import Recorder

        for epoch in Recorder("live").epochs(2):
            1 / (1 - epoch)
    """)
    assert run(script, check=False).returncode == 1
    assert [run.info.status for run in runs_of(store)] == ["FAILED"]


@pytest.mark.integration
def test_with_the_server_down_the_job_prints_a_line_that_works_later(store):
    down = f"http://me:hunter2@127.0.0.1:{free_port()}"
    stderr = run(write_script(SHORT), MLFLOW_TRACKING_URI=down).stderr
    assert "Connection refused" in stderr
    assert "hunter2" not in stderr
    command = shlex.split(stderr.splitlines()[-1])
    assert command[:2] == ["scalability", "sync"]
    still_down = scalability(*command[1:])
    assert (still_down.returncode, "Nothing is lost" in still_down.stderr) == (1, True)
    scalability(*command[1:-1], store, check=True)
    assert [run.info.status for run in runs_of(store)] == ["FINISHED"]


@pytest.mark.integration
def test_jobs_that_start_together_share_one_new_store(tmp_path):
    jobs = [subprocess.Popen([sys.executable, write_script(SHORT, f"{n}.py")]) for n in range(3)]
    assert [job.wait() for job in jobs] == [0] * 3
    wait_for(lambda: all('"complete": true' in p.read_text() for p in tmp_path.rglob("*er.json")))
    statuses = [run.info.status for run in runs_of(f"sqlite:///{tmp_path}/mlflow.db")]
    assert statuses == ["FINISHED"] * 3
