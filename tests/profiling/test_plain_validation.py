"""What counts in an unchanged script's epochs and steps, and what is set apart."""

import functools
import os
from unittest import mock

import pytest
from pytest import approx
from torch.utils.data import DataLoader

from tests.support.plain_loops import epochs, record_script, sections
from tests.support.recording import as_rank, only_job, only_summary


@pytest.fixture
def record(clock):
    return functools.partial(record_script, clock)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_ranks_work_between_epochs_is_a_section_at_any_size(record, ranks):
    def script(t):
        for epoch in range(3):
            for step, _ in enumerate(t.loader):
                t.clock.sleep(6 * bool(rank and epoch and not step))
                t.learn()
            t.clock.sleep(6 * (rank == 0))

    for rank in range(ranks):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
            record(script)
    assert epochs() == [(15, 12)] * 3
    assert sections() == {"between epochs": 12}


@pytest.mark.parametrize("name", ["between epochs", "between loops"])
def test_a_recorder_discounts_waiting_for_time_outside_its_loops(clock, name):
    for rank in range(2):
        with as_rank(rank, 2) as recorder:
            for turn in range(3):
                for _ in recorder.epochs(1) if name == "between epochs" else [0]:
                    for step in recorder.steps(range(8)):
                        clock.sleep(1 + 6 * bool(rank and turn and not step))
                clock.sleep(6 * (rank == 0))
    assert {
        p.time_s / p.steps if name == "between epochs" else p.time_s for p in only_summary().periods
    } == {1}
    assert sections() == {name: 12}


def test_validation_lasts_until_training_mode(record):
    def script(t):
        for _ in range(3):
            for step, _ in enumerate(t.loader):
                t.learn()
                if step == 5:
                    t.model.eval()
                    t.validate()
                    t.clock.sleep(10)
                    t.model.train()

    record(script)
    assert epochs() == [(15, 12)] * 3
    assert sections() == {"validation": 120}


@pytest.mark.parametrize(
    ("batches", "every", "epoch_s", "warning"),
    [
        (12, 2, 21, "counts as training"),
        (4, 2, 7, "counts as training"),
        (20, 5, 29, "counts as training"),
        (40, 10, 50, "left out as validation"),
        (4, 4, 5, None),
    ],
)
def test_frequent_evaluation_mode_is_training(record, batches, every, epoch_s, warning):
    def script(t):
        for _ in range(3):
            for step, _ in enumerate(t.new_loader(batches)):
                if step % every == 0:
                    t.model.eval()
                    t.clock.sleep(1)
                    t.model.train()
                t.learn()

    record(script)
    assert epochs()[2] == (epoch_s, batches)
    assert [warning in text for text in only_summary().warnings] == [True] * bool(warning)


@pytest.mark.parametrize(("sizes", "warnings"), [([4, 8, 8], 0), ([4, 8, 16], 1)])
def test_the_batch_size_is_that_of_the_counted_epochs(record, sizes, warnings):
    record(lambda t: [t.epoch(DataLoader(range(48), n, collate_fn=t.collate)) for n in sizes])
    assert only_summary().facts.batch_size == 8
    assert len(only_summary().warnings) == warnings


@pytest.mark.parametrize("cycle", [5, 7])
@pytest.mark.parametrize("flush", [False, True])
def test_leftover_batches_do_not_lower_the_step_time(record, cycle, flush):
    def script(t):
        for _ in range(3):
            for step, _ in enumerate(t.loader, 1):
                t.learn(update=step % cycle == 0 or (flush and step == 12))

    record(script)
    assert [p.step_time_s for p in only_summary().periods] == approx([1.25 * cycle] * 3)


def test_the_command_sets_the_number_of_profiled_steps(record):
    record(lambda t: [t.epoch() for _ in range(2)], profile=3)
    assert only_job().info.profile.steps == 3


@pytest.mark.parametrize("publish", ["0", "later"])
def test_a_job_that_a_study_publishes_asks_for_no_sync(record, monkeypatch, caplog, publish):
    monkeypatch.setenv("SCALABILITY_PUBLISH", publish)
    record(lambda t: t.epoch())
    assert ("scalability sync" in caplog.text) == (publish == "0")
