"""Real jobs' wall time against a stopwatch around their command."""

import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_report.sources.mlflow import read_mlflow
from scalability_report.sources.spool import read_spool
from tests.support.processes import run, torchrun
from tests.support.recording import SPOOL

pytestmark = pytest.mark.integration

JOB = Path(__file__).with_name("timed_job.py")
#: torchrun unloads torch after its ranks have gone, which is slow on a busy machine.
TORCHRUN_EXIT_S = 2


def timed(launch, *command, **environment):
    """Run the job, and return its run if its wall time is the command's."""
    began_s = time.monotonic()
    launch(*command, **environment)
    outside_s = time.monotonic() - began_s
    (found,) = read_spool(SPOOL, None, None).runs
    print(f"Outside {outside_s:.2f} s, recorded {found.wall.total_s:.2f} s: {found.wall}")
    assert -0.1 < outside_s - found.wall.total_s < (1 if launch is run else 1 + TORCHRUN_EXIT_S)
    return found


def test_a_plain_job_is_accounted_for_to_its_end_in_mlflow_too(store):
    found = timed(run, JOB)
    wall = found.wall
    assert wall.startup > 1.5
    assert wall.other > 2
    assert (wall.warmup, wall.training, wall.validation, wall.checkpoint) == approx(
        (1, 2.5, 1, 0.5), rel=0.2
    )
    (stored,) = read_mlflow("timed", store, None).runs
    assert (stored.wall, stored.quality) == (wall, found.quality)
    history = MlflowClient(store).get_metric_history(stored.run_id, "val_loss")
    assert sorted((point.step, point.value) for point in history) == [
        (10 * (epoch + 1), 5 - epoch) for epoch in range(5)
    ]


def test_torchruns_own_start_counts():
    assert timed(torchrun, 2, JOB, SCALABILITY_PUBLISH=0).attempts == 1


def test_a_job_that_torchrun_restarts_is_one_run(store):
    found = timed(torchrun, 2, "--max-restarts=1", JOB, "die", SCALABILITY_PUBLISH=0)
    assert (found.attempts, found.status) == (2, "FINISHED")
    assert found.wall.startup > 3
    assert found.wall.training == approx(2.5, rel=0.2)
    assert 0 < found.wall.lost < 1.4  # Up to a second before the kill is not written.
    assert found.quality.scores["val_loss"][-1].samples == 200
    list(sync_spool(SPOOL, store))
    (stored,) = read_mlflow("timed", store, None).runs
    assert (stored.attempts, stored.wall) == (2, found.wall)
