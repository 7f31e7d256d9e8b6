"""What a study says about a job that failed, and when it launches that job again."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.cli import main
from tests.support.processes import write_script
from tests.support.slurm import require
from tests.support.study import reported, tries

pytestmark = pytest.mark.integration

SOURCE = """
    import os, time
    from scalability_profiling import Recorder

    size, rank = os.environ["WORLD_SIZE"], os.environ["RANK"]
    if rank == "0":
        with open("tries", "a") as file:
            print(size, file=file)
    with Recorder("x", profile=False) as recorder:
        for epoch in recorder.epochs(2):
            for _ in recorder.steps(range(3)):
                time.sleep(0.01)
            if (size, rank, epoch) == ("2", "1", 1):
                raise KeyError("lr")
"""


def test_a_cause_is_reported_and_logged_and_its_job_is_launched_again_only_on_request():
    require("mpirun")
    write_script(SOURCE)

    def study(*flags):
        words = ["study", "--experiment=x", "--workers=1,2", "--repeats=2", "--launcher=mpirun"]
        return CliRunner().invoke(main, [*words, "--out=out", *flags, "--", "train.py"])

    cause = "rank 1 raised an exception: KeyError: 'lr'"

    def times_told(done):
        # The report's warning about the size that it lacks quotes the start of the reason.
        return sum(cause in line for line in done.output.splitlines() if line[:8] != "Warning:")

    done = study()
    assert done.exit_code == 1, done.output
    assert times_told(done) == 1
    assert cause in reported()["excluded"][0]["reason"]
    assert Path("out/report.pdf").exists()
    store = open_store(resolve_tracking_uri(None))
    runs = store.runs(store.experiment("x").experiment_id)
    assert [
        run.tags["scalability.failure"] for run in runs if "scalability.failure" in run.tags
    ] == [cause]
    assert tries() == ["1", "2", "1"]

    done = study()
    assert (done.exit_code, "--retry-failed" in done.stderr) == (1, True)
    assert times_told(done) == 1
    assert tries() == ["1", "2", "1"]
    study("--retry-failed")
    assert tries() == ["1", "2", "1", "2", "2"]
