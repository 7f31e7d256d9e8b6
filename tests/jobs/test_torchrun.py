"""Real jobs on gloo, from three added lines to a report."""

import json
import signal
from pathlib import Path
from statistics import fmean

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from tests.support.processes import scalability, torchrun, wait_for, write_script
from tests.support.recording import SPOOL


@pytest.mark.integration
def test_a_study_at_1_2_and_4_ranks_agrees_with_the_jobs_own_stopwatches(tmp_path):
    for size in (1, 2, 4):
        torchrun(size, Path(__file__).with_name("sleeper.py"), tmp_path)
    scalability("report", "--experiment", "sleeps", check=True)
    report = json.loads(Path("report/report.json").read_text())
    assert report["excluded"] == []
    assert [point["world_size"] for point in report["points"]] == [1, 2, 4]
    true_s = {}
    for point in report["points"]:
        size = point["world_size"]
        watches = [json.loads(path.read_text()) for path in tmp_path.glob(f"stopwatch-{size}-*")]
        epochs_s = [max(watch[epoch] for watch in watches) for epoch in (1, 2)]
        # On a busy machine the profiler may come late, and the stopwatches then count it.
        notes = [text for text in report["warnings"] if "profiled step" in text]
        late = any(f"ddp-{size}-" in text or "all runs" in text for text in notes)
        true_s[size] = (
            min(epochs_s) if late or max(epochs_s) > 1.3 * min(epochs_s) else fmean(epochs_s)
        )
        assert point["epoch_time_s"] == approx(true_s[size], rel=0.05)
        assert point["speedup"] == approx(true_s[1] / true_s[size], rel=0.07)
        assert point["data_loading_fraction"] == approx(0.2, abs=0.1)
        assert (point["scaling"], point["dataset_size"], point["batch_size"]) == ("strong", 96, 2)
    # The other ranks wait 20 ms in each all-reduce for the last one, and compute next to nothing.
    alone, *together = (point["computation_fraction"] for point in report["points"])
    assert alone > max(together)
    assert max(together) < 0.3

    (kept,) = Path("mlartifacts").rglob("traces")
    traced = json.loads(scalability("trace", kept, "--json", check=True).stdout)
    assert traced["across_ranks"]["waited_for_rank"] == 1
    assert traced["ranks"][0]["collectives"][0]["size_bytes"] == 17 * 4
    assert len(traced["ranks"][0]["steps"]) == 4


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("raise ValueError('boom')", "FAILED"),
        (f"os.kill(os.getpid(), {signal.SIGKILL:d})", "KILLED"),
    ],
)
def test_one_ranks_fate_is_the_runs_status(store, fault, status):
    script = write_script(f"""
        import os, time, torch.distributed as dist
        from scalability_profiling import Recorder

        with Recorder("faults") as recorder:
            dist.init_process_group("gloo")
            for epoch in recorder.epochs(100):
                time.sleep(0.2)
                dist.barrier()
                if epoch == 10 and dist.get_rank() == 1:
                    {fault}
    """)
    assert torchrun(2, script, check=False).returncode != 0
    client = MlflowClient(store)
    wait_for(lambda: 'complete": true' in next(SPOOL.glob("*/publisher.json")).read_text())
    (run,) = client.search_runs([client.get_experiment_by_name("faults").experiment_id])
    assert run.info.status == status
    assert "epoch_time_s" in run.data.metrics


@pytest.mark.integration
def test_recording_changes_no_result_and_keeps_a_scripts_jobs_apart():
    script = write_script("""
        import torch, torch.distributed as dist
        from scalability_profiling import Recorder

        def train(epochs, steps):
            torch.manual_seed(dist.get_rank())
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            loader = torch.utils.data.DataLoader(torch.randn(80, 8), 4, shuffle=True, num_workers=1)
            for _ in epochs(3):
                for batch in steps(loader):
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
            return model.module.weight

        dist.init_process_group("gloo")
        plain = train(range, iter)
        for _ in range(2):
            with Recorder("twice") as recorder:
                assert torch.equal(train(recorder.epochs, recorder.steps), plain)
        dist.destroy_process_group()
    """)
    torchrun(2, script, SCALABILITY_PUBLISH=0)
    jobs = [JobReader(folder).read() for folder in find_jobs(SPOOL)]
    assert [(list(job.ranks), job.status) for job in jobs] == [([0, 1], "FINISHED")] * 2
