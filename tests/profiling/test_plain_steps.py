"""Unchanged scripts with streams, without loaders, or with a Recorder of their own."""

import functools
import itertools

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset

from scalability_profiling import Recorder
from tests.support.plain_loops import epochs, record_script
from tests.support.recording import only_job, only_summary


@pytest.fixture
def record(clock):
    return functools.partial(record_script, clock)


class Stream(IterableDataset):
    def __init__(self, samples=None):
        self.samples = samples

    def __iter__(self):
        return itertools.islice(itertools.count(), self.samples)


def test_a_stream_that_runs_out_has_epochs(record):
    record(lambda t: [t.epoch(DataLoader(Stream(48), 4, collate_fn=t.collate)) for _ in range(2)])
    assert epochs() == [(15, 12)] * 2
    assert only_summary().facts.samples_per_epoch == 48


@pytest.mark.parametrize("limit", [{"max_steps": 20}, {"max_epochs": 2, "samples_per_epoch": 40}])
def test_an_endless_stream_has_steps_only(record, limit):
    training = record(lambda t: t.epoch(DataLoader(Stream(), 4, collate_fn=t.collate)), **limit)
    summary = only_summary()
    assert (training.batches, summary.has_epochs, summary.facts.batch_size) == (20, False, 4)
    assert (summary.settled.time_s, summary.settled.fetch_s) == approx((1.25, 0.25))


def without_a_loader(t):
    other = t.new_optimizer()
    for step in itertools.count():
        if step % 10 == 0:
            t.model.eval()
            t.clock.sleep(30)
            t.model.train()
        t.learn()
        other.step()


def without_a_second_batch(t):
    kept = iter(t.loader)
    next(kept)
    t.epoch(itertools.count())


def without_a_second_batch_or_its_iterator(t):
    next(iter(t.loader))
    t.epoch(itertools.count())


def without_keeping_an_iterator(t):
    t.epoch(next(iter(t.loader)) for _ in itertools.count())


def without_one_main_loader(t):
    loaders = [iter(t.new_loader(50)), iter(t.new_loader(60))]
    t.epoch(next(loaders[step % 2]) for step in itertools.count())


@pytest.mark.parametrize(
    ("script", "step_s"),
    [
        (without_a_loader, 1),
        (without_a_second_batch, 1),
        (without_a_second_batch_or_its_iterator, 1),
        (without_keeping_an_iterator, 1.25),
        (without_one_main_loader, 1.25),
    ],
)
def test_without_passes_over_a_loader_there_is_a_step_time(record, script, step_s):
    assert record(script, max_steps=40).batches == 40
    summary = only_summary()
    assert (summary.has_epochs, summary.settled.time_s) == (False, approx(step_s))


def test_loading_that_was_not_seen_is_not_measured(record):
    record(without_a_loader, max_steps=10)
    assert only_summary().settled.data_loading_s is None


def test_evaluation_mode_in_every_step_is_training(record):
    def script(t):
        for _ in range(2):
            for _ in t.loader:
                t.model.eval()
                t.clock.sleep(1)
                t.model.train()
                t.learn()

    record(script)
    assert epochs()[1] == (27, 12)
    assert "evaluation mode in every step" in only_summary().warnings[0]


def test_profiled_steps_do_not_count(record):
    def script(t):
        for _ in range(3):
            for _ in t.loader:
                t.clock.sleep(5 * torch.autograd._profiler_enabled())
                t.learn()
            t.validate()

    record(script, profile=True)
    assert epochs() == [(15, 12)] * 3
    assert only_summary().profile is not None


def test_an_exception_fails_the_run_and_passes_through(record):
    with pytest.raises(ZeroDivisionError):
        record(lambda t: (t.epoch(), 1 / 0))
    assert only_job().status == "FAILED"


@pytest.mark.parametrize(
    ("limit", "batches"),
    [({"max_epochs": 2}, 24), ({"max_steps": 12}, 12), ({"max_steps": 17}, 17)],
)
def test_a_scripts_own_recorder_is_the_only_one_and_obeys_the_limits(record, limit, batches):
    def script(t):
        with Recorder(params={"lr": 2}) as recorder:
            for _ in recorder.epochs(5):
                t.epoch(recorder.steps(t.loader))

    training = record(script, strategy="ddp", params={"lr": "1", "size": "s"}, **limit)
    job = only_job()
    assert (training.batches, job.status) == (batches, "FINISHED")
    assert (job.info.experiment, job.info.strategy) == ("plain", "ddp")
    assert job.info.params == {"lr": "2", "size": "s"}
    assert epochs() == [(15, 12)] * -(-batches // 12)


def test_trial_steps_before_a_scripts_own_recorder_leave_no_run(record):
    def script(t):
        t.epoch(range(3))
        with Recorder("own") as recorder:
            t.epoch(recorder.steps(t.loader))

    record(script)
    assert only_job().info.experiment == "own"


def test_a_recorder_without_steps_ends_at_the_next_epoch(record):
    def script(t):
        with Recorder() as recorder:
            for _ in recorder.epochs(5):
                t.epoch()

    assert record(script, max_steps=13).batches == 24
