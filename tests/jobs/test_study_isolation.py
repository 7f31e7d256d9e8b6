"""A study's jobs must not affect each other, and end when they have shown enough."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from pytest import approx

from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report import Study
from scalability_report.cli import main
from tests.support.processes import torchrun, write_script
from tests.support.recording import SPOOL
from tests.support.slurm import require
from tests.support.study import reported

RESUMING = """
    import os, pathlib, sys, time
    from scalability_profiling import Recorder

    data, settings = pathlib.Path("download.json"), pathlib.Path("conf/model.yaml")
    if not data.exists():
        data.write_text("[]")
    data.read_text(), settings.read_text()
    snapshot = pathlib.Path(sys.argv[1], "snapshot")
    first = int(snapshot.read_text()) if snapshot.exists() else 0
    with Recorder(profile=False) as recorder:
        for epoch in recorder.epochs(range(first, 3)):
            for _ in recorder.steps(range(3)):
                time.sleep(0.02)
            snapshot.write_text(str(epoch))
    if pathlib.Path("edit").exists():
        settings.write_text("width: 2")
"""


@pytest.fixture
def study(store):
    require("mpirun")
    write_script(RESUMING)
    Path("conf").mkdir()
    Path("conf/model.yaml").write_text("width: 1")

    def study(folder, *flags):
        words = ["study", "--experiment=x", "--out=out", "--launcher=mpirun", "--workers=1"]
        words += ["--repeats=2", *flags, "--", "train.py", folder]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return study


def test_a_job_that_resumes_from_anothers_snapshot_counts_nowhere(study):
    done = study(".", "--repeats=3")
    assert done.exit_code == 1
    rejection = "snapshot, which was written while distributed-1-run1 trained"
    assert done.output.count(rejection) == 1
    assert rejection in reported()["excluded"][0]["reason"]
    assert "{scratch}" in done.stderr
    assert [point["runs"] for point in reported()["points"]] == [1]
    assert list(Study.from_mlflow("x").summary()["runs"]) == [1]
    assert not Path("out/jobs/distributed-1-run3").exists()
    Path("snapshot").unlink()
    assert study(".").exit_code == 0
    assert [point["runs"] for point in reported()["points"]] == [2]


def test_scratch_keeps_jobs_apart_and_settings_that_the_script_opens_are_watched(study):
    Path("edit").touch()
    done = study("{scratch}")
    assert "model.yaml, which has changed since an earlier job read it" in done.stderr
    assert [point["runs"] for point in reported()["points"]] == [1]
    refused = study("{scratch}")
    assert (refused.exit_code, "a change to conf/model.yaml" in refused.stderr) == (2, True)
    Path("edit").unlink()
    Path("conf/model.yaml").write_text("width: 1")
    assert study("{scratch}").exit_code == 0  # Both read the download, which is no fault.
    assert Path("out/jobs/distributed-1-run2/2/scratch/snapshot").read_text() == "2"


@pytest.mark.integration
@pytest.mark.parametrize("samples", [64, 64_000])
def test_all_ranks_end_at_one_step_once_its_time_is_known(samples):
    script = write_script("""
        import sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer, data = torch.optim.SGD(model.parameters()), torch.randn(int(sys.argv[1]), 8)
        sampler = torch.utils.data.DistributedSampler(data)
        for epoch in range(10**6):
            for batch in torch.utils.data.DataLoader(data, batch_size=2, sampler=sampler):
                model(batch).sum().backward()
                time.sleep(0.1)
                optimizer.step()
    """)
    record = ["-m", "scalability_profiling.record", "--stable-within=5", "--", script, samples]
    done = torchrun(2, *record, SCALABILITY_PUBLISH=0)
    last = int(done.stderr.partition("the job ends after step ")[2].partition(".")[0])
    job = JobReader(find_jobs(SPOOL)[0]).read()
    assert job.status == "FINISHED"
    assert [len(rank.tables["steps"]["flags"]) for rank in job.ranks.values()] == [last, last]
    (epoch_s,) = Study.from_spool(SPOOL).summary().epoch_time_s
    assert epoch_s == approx(0.11 * samples / 4, rel=0.2)


@pytest.mark.integration
def test_under_pbs_the_jobs_run_through_mpiexec_until_the_time_is_up(study):
    Path("nodes").write_text("localhost\nlocalhost\n")
    os.environ["PBS_NODEFILE"] = "nodes"
    flags = ["--launcher=mpiexec", "--workers=1,2", "--repeats=1"]
    late = study("{scratch}", *flags, "--time=0:10")
    assert "The allocation has no time left for 2 jobs" in late.stderr
    assert study("{scratch}", *flags, "--time=10").exit_code == 0
    assert [point["world_size"] for point in reported()["points"]] == [1, 2]
