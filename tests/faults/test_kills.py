"""Signals to ranks and publishers, at seeded random instants."""

import itertools
import random
import signal
import time
from pathlib import Path

import pytest

from scalability_profiling.errors import InputError
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from scalability_report import Study
from tests.faults.jobs import (
    assert_whole,
    ending,
    logged_epochs,
    only_run,
    runs_of,
    sync,
    sync_at_once,
)
from tests.support.processes import wait_for

pytestmark = pytest.mark.faults

ENDLESS = {"EPOCHS": 10**6}


def assert_little_is_lost(job, ranks):
    (folder,) = find_jobs(job.spool)
    recorded = JobReader(folder).read().ranks
    for rank in ranks:
        steps_s = job.facts(rank, "step")
        kept = len(recorded[rank].tables["steps"]["start_ns"])
        lost_s = steps_s[-1] - steps_s[max(min(kept, len(steps_s)) - 1, 0)]
        # What kept a step from running on a busy machine also kept the flush from it.
        stall_s = max((b - a for a, b in itertools.pairwise(steps_s)), default=0)
        print(f"rank {rank} lost {lost_s:.2f} s")
        assert lost_s <= 2 + stall_s


@pytest.mark.parametrize(
    ("how", "ranks", "missing"),
    [
        (signal.SIGKILL, [1], "1"),
        (signal.SIGTERM, [0], "0"),
        (signal.SIGKILL, [0, 1, 2], "0-2"),
        (signal.SIGTERM, [0, 1, 2], "0-2"),
    ],
)
def test_sync_closes_a_killed_job_with_its_missing_ranks(store, node, how, ranks, missing):
    job = node("job", "killed", size=3, **ENDLESS).reach("step")
    time.sleep(random.Random(f"{how.name}{ranks}").uniform(2.2, 3.5))
    job.kill(ranks, how)
    assert_little_is_lost(job, ranks)
    sync(job.spool, store)
    assert ending(only_run(store, "killed")) == ("KILLED", missing)
    job.kill()
    sync(job.spool, store)
    run = only_run(store, "killed")
    assert ending(run) == ("KILLED", "0-2")
    epochs = logged_epochs(store, run)
    assert epochs == list(range(len(epochs)))
    assert "already in" in sync(job.spool, store)[0]


def test_the_publisher_closes_a_killed_job_by_itself(store, node):
    job = node("job", "killed", store, size=2, **ENDLESS)
    wait_for(lambda: [run for run in runs_of(store, "killed") if run.data.metrics])
    job.kill()
    job.await_publisher()
    assert ending(only_run(store, "killed")) == ("KILLED", "0-1")
    with pytest.raises(InputError, match="its status is KILLED"):
        Study.from_mlflow("killed")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_outlives_its_publisher_and_is_not_closed_before_its_end(store, node, how):
    job = node("job", "orphan", store, size=2, GATE_EPOCH=2).reach("gate")
    wait_for(lambda: runs_of(store, "orphan"))
    time.sleep(random.Random(how.name).uniform(0, 0.3))
    job.kill_publisher(how)
    sync(job.spool, store)
    assert ending(only_run(store, "orphan")) == ("RUNNING", "")
    job.ranks[1].send_signal(signal.SIGSTOP)  # As when a scheduler suspends it.
    sync(job.spool, store)
    assert ending(only_run(store, "orphan")) == ("RUNNING", "")
    job.ranks[1].send_signal(signal.SIGCONT)
    assert "scalability sync" in job.go().finish().errors()
    sync(job.spool, store)
    assert_whole(store, "orphan", job.spool)


def test_a_kill_while_the_store_is_created_leaves_it_usable(node):
    uri = f"sqlite:///{Path('new/mlflow.db').resolve()}"
    job = node("job", "created", uri, **ENDLESS)
    wait_for(lambda: list(Path("new").glob("*/draft.db")) or Path("new/mlflow.db").exists())
    job.kill_publisher()
    job.kill()
    sync_at_once([job.spool] * 2, uri)
    assert ending(only_run(uri, "created")) == ("KILLED", "0")
    assert list(Path("new").glob(".*")) == []


def test_eight_jobs_start_at_once_on_a_new_store(node):
    uri = f"sqlite:///{Path('new/mlflow.db').resolve()}"
    jobs = [node(f"job-{number}", "eight", uri) for number in range(8)]
    for job in jobs:
        job.finish().await_publisher()
    print("exit delays:", [job.facts(0, "exit_delay_s") for job in jobs])
    runs = runs_of(uri, "eight")
    assert [ending(run) for run in runs] == [("FINISHED", "")] * 8
    assert [logged_epochs(uri, run) for run in runs] == [[0, 1, 2, 3]] * 8
    assert Study.from_mlflow("eight", tracking_uri=uri).summary().runs.tolist() == [8]


@pytest.mark.parametrize(
    ("counter", "launch"),
    [
        ("TORCHELASTIC_RESTART_COUNT", {"TORCHELASTIC_RUN_ID": "mine"}),
        ("SLURM_RESTART_COUNT", {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}),
        ("SLURM_RESTART_COUNT", {"SLURM_JOB_ID": 7, "TORCHELASTIC_RUN_ID": 7}),
    ],
)
def test_a_restart_or_a_requeue_is_a_new_attempt_of_one_run(store, node, counter, launch):
    # Rank 1 never started in the first attempt, so its place there is still free.
    first = node("job", "again", size=2, ranks=[0], **ENDLESS, **launch, **{counter: 0})
    first.reach("step").kill()
    second = node("job", "again", size=2, **launch, **{counter: 1}).finish()
    sync(second.spool, store)
    endings = sorted(ending(run) for run in runs_of(store, "again"))
    assert endings == [("FINISHED", ""), ("KILLED", "0-1")]
    study = Study.from_mlflow("again", tracking_uri=store)
    assert (study.summary().runs.tolist(), len(study.excluded)) == ([1], 0)
