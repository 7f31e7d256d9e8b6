"""Attempts that continue one another are one run, and repeats never are. On a fake clock."""

import contextlib
import os
import time
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
from pytest import approx

from scalability_profiling.integrations.script import supervised
from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.recording import lifetime
from scalability_profiling.recording.supervision import RecordOptions
from scalability_profiling.shared.job.wall import WallTime
from scalability_report import Study
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.outcomes import _judge
from scalability_report.sources.mlflow import read_mlflow
from scalability_report.sources.spool import read_spool
from tests.support import frameworks
from tests.support.recording import SPOOL, as_rank


@pytest.fixture(autouse=True)
def calendar(clock, monkeypatch):
    """The date moves with the fake clock."""
    today_s = time.time()
    monkeypatch.setattr(time, "time", lambda: today_s + clock.now_ns / 1e9)


@contextlib.contextmanager
def process(clock, env=(), **keywords):
    """A process that takes 20 s to start, and may fail."""
    clock.sleep(1000)
    clock.start_process()
    clock.sleep(20)
    with (
        mock.patch.dict(os.environ, env),
        contextlib.suppress(ZeroDivisionError),
        as_rank(samples_per_step=8, **keywords) as recorder,
    ):
        yield recorder
    lifetime.current.end()


def train(clock, start=0, end=6, fail_at=None, **keywords):
    """Epochs of ten steps of 1 s and a validation of 2 s. The first step takes 5 s more."""
    with process(clock, **keywords) as recorder:
        for epoch in recorder.epochs(end, start=start):
            for step in recorder.steps(range(10)):
                clock.sleep(6 if (epoch, step) == (start, 0) else 1)
                if (epoch, step) == fail_at:
                    raise ZeroDivisionError
            with recorder.section("validation"):
                clock.sleep(2)
            recorder.log("val_loss", 10 - epoch)


def runs():
    return read_spool(SPOOL, None, None).runs


def slurm(requeues, job="7"):
    return {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": str(requeues)}


def torchrun(restarts, run_id="one"):
    return {"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": str(restarts)}


def test_a_resumed_job_is_one_run_in_a_spool_and_in_mlflow(clock, store):
    train(clock, fail_at=(3, 3))
    train(clock, start=2)
    (run,) = runs()
    assert (run.status, run.attempts) == ("FINISHED", 2)
    assert asdict(run.wall) == approx(asdict(WallTime(40, 10, 60, 14, None, 14, 0)))
    scores = run.quality.scores["val_loss"]
    assert [s.time_s for s in scores] == [17, 29, 41, 61, 73, 85, 97]
    assert [s.samples for s in scores] == [80, 160, 240, 240, 320, 400, 480]
    assert "It joins 2 attempts" in run.warnings[0]
    assert Study.from_spool(SPOOL).summary().iloc[0].epoch_time_s == approx(10)

    list(sync_spool(SPOOL, store))
    (stored,) = read_mlflow("synthetic", store, None).runs
    assert (stored.wall, stored.quality, stored.attempts) == (run.wall, run.quality, 2)


def test_a_study_joins_a_retry_to_the_attempt_that_it_resumed(clock, monkeypatch):
    for number, options in (("1", {"fail_at": (3, 3)}), ("2", {"start": 2})):
        monkeypatch.setenv("SCALABILITY_SPOOL", f"job/{number}/spool")
        train(clock, **options)
    attempt = mock.Mock(Attempt, folder=Path("job/2"), spool=Path("job/2/spool"))
    attempt.facts = {"workers": 1}
    (recording,) = _judge(attempt, "0", 1.0).recordings
    assert (recording.run.attempts, recording.run.wall.lost) == (2, 14)


@pytest.mark.parametrize("launcher", [slurm, torchrun])
def test_a_relaunch_from_the_beginning_loses_all_that_was_done(clock, launcher):
    train(clock, fail_at=(1, 4), env=launcher(0))
    train(clock, env=launcher(1))
    (run,) = runs()
    assert (run.attempts, run.wall.lost, run.wall.training) == (2, 15, 60)


def test_a_job_that_exits_cleanly_to_be_requeued_is_joined(clock):
    train(clock, end=3, env=slurm(0))
    train(clock, start=3, env=slurm(1))
    (run,) = runs()
    assert (run.wall.lost, run.wall.training) == (0, 60)


def test_two_attempts_may_resume_from_one_checkpoint(clock):
    train(clock, fail_at=(2, 4))
    train(clock, start=2, fail_at=(2, 7), params={"resume_from": "2.pt"})
    train(clock, start=2, params={"resume_from": "2.pt"})
    (run,) = runs()
    assert (run.attempts, run.wall.lost, run.wall.training) == (3, 13, 60)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        ({"fail_at": (3, 3)}, {}),
        ({"start": 1, "fail_at": (3, 3)}, {"start": 1}),
        ({"end": 3}, {"start": 3}),
        ({"fail_at": (1, 3)}, {"start": 2}),
        ({"fail_at": (3, 3), "params": {"lr": 1}}, {"start": 2, "params": {"lr": 2}}),
        ({"fail_at": (3, 3)}, {"start": 2, "strategy": "other"}),
        ({"fail_at": (3, 3), "env": slurm(0)}, {"env": slurm(0)}),
        ({"fail_at": (3, 3), "env": slurm(0)}, {"env": slurm(1, "8")}),
        ({"env": slurm(0)}, {"env": slurm(1)}),
        ({"fail_at": (3, 3), "env": torchrun(0)}, {"env": torchrun(0)}),
        ({"fail_at": (3, 3), "env": torchrun(0)}, {"env": torchrun(1, "two")}),
    ],
)
def test_repeats_and_other_jobs_stay_apart(clock, first, second):
    train(clock, **first)
    train(clock, **second)
    assert [run.attempts for run in runs()] == [1, 1]


def test_a_resumed_job_without_its_beginning_has_no_time_to_a_target(clock):
    train(clock, start=4)
    (run,) = runs()
    assert {(s.time_s, s.samples) for s in run.quality.scores["val_loss"]} == {(None, None)}
    assert run.wall.lost is None


def test_steps_that_are_numbered_by_a_range_are_joined_at_their_mean(clock):
    for start, end, step_s in ((0, 41, 1), (30, 70, 2)):
        with process(clock) as recorder:
            for step in recorder.steps(range(start, 70)):
                clock.sleep(step_s)
                if step + 1 == end < 70:
                    raise ZeroDivisionError
    (run,) = runs()
    assert (run.wall.lost, run.settled.time_s) == (11, approx(1.5))


def test_work_done_again_is_unknown_where_a_job_does_not_say_where_it_began(clock):
    for restarts in range(2):
        with process(clock, torchrun(restarts)) as recorder:
            for _ in recorder.steps([0] * 10):
                clock.sleep(1)
            recorder.log("loss", 1)
            if not restarts:
                raise ZeroDivisionError
    (run,) = runs()
    assert (run.wall.lost, run.wall.training) == (None, 20)
    assert [(s.time_s, s.samples) for s in run.quality.scores["loss"]] == [(10, 80), (20, None)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("framework", "lost_s"), [("transformers", 5), ("lightning", 10)])
def test_a_frameworks_restored_step_continues_the_failed_job(clock, framework, lost_s):
    """The Trainer saves after 8 steps and Lightning after 6. Both fail after 10, of 2.5 s each."""
    forward, batches = frameworks.Model.forward, iter(range(20))

    def failing(model, x, labels):
        if model.training and next(batches, None) is None:
            raise ZeroDivisionError
        return forward(model, x, labels)

    with (
        mock.patch.object(frameworks.Model, "forward", failing),
        pytest.raises(ZeroDivisionError),
        supervised(RecordOptions("resumed", profile=False)),
    ):
        getattr(frameworks, framework)(clock)
    clock.start_process()
    with supervised(RecordOptions("resumed", profile=False)):
        getattr(frameworks, framework)(clock, resume=next(Path().rglob("*.ckpt"), True))
    (run,) = runs()
    assert (run.attempts, run.wall.lost) == (2, approx(lost_s, abs=0.6))
    assert run.wall.training == approx(45, abs=0.6)
