"""One rank's loops, on a fake clock."""

import itertools
import threading
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from scalability_profiling import Recorder
from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.summary import Section
from scalability_report import Study
from tests.support.recording import SPOOL, as_rank, only_job, only_summary


def slow(clock, count, fetch_s):
    for item in range(count):
        clock.sleep(fetch_s)
        yield item


def epoch_times():
    return [period.full_time_s for period in only_summary().periods]


def point():
    return Study.from_spool(SPOOL).summary().iloc[0]


def test_epochs_steps_fetches_and_sections_are_told_apart(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for step in recorder.steps(slow(clock, 5, 0.25)):
                clock.sleep(1)
                if step == 2:
                    with recorder.section("checkpoint"):
                        clock.sleep(7)
            clock.sleep(0.5)
            with recorder.section("validation"):
                for _ in recorder.steps(range(3)):
                    clock.sleep(10)
    summary = only_summary()
    epoch = summary.periods[1]
    assert (epoch.time_s, epoch.step_time_s, epoch.fetch_s) == approx((6.75, 1.25, 1.25))
    assert summary.sections == [Section("validation", 2, 60), Section("checkpoint", 2, 14)]


def test_nested_and_background_sections_are_not_subtracted_twice(clock):
    def save():
        with recorder.section("async save"):
            clock.sleep(2)

    with as_rank() as recorder:
        for _ in recorder.epochs(1):
            with recorder.section("outer"), recorder.section("inner"):
                clock.sleep(5)
            thread = threading.Thread(target=save)
            thread.start()
            thread.join()
    assert epoch_times() == approx([2])
    assert {s.name for s in only_summary().sections} == {"outer", "inner", "async save"}


@pytest.mark.parametrize("break_first", [True, False])
def test_an_epoch_cut_short_is_scaled_and_labelled(clock, break_first):
    with as_rank() as recorder:
        for _ in recorder.epochs(3):
            for step in recorder.steps(range(100)):
                if step == 5 and break_first:
                    break
                clock.sleep(1)
                if step == 5:
                    break
    assert point().epoch_time_s == approx(100)
    assert point().scaled_up
    assert any("cut short" in warning for warning in Study.from_spool(SPOOL).warnings)


def test_a_step_limit_in_a_loader_of_unknown_length_is_scaled_by_earlier_epochs(clock):
    done = 0
    with as_rank() as recorder:
        for _ in recorder.epochs(5):
            for _ in recorder.steps(slow(clock, 10, 0)):
                if done == 24:
                    break
                clock.sleep(1)
                done += 1
    assert epoch_times() == approx([10, 10, 10])


def test_epochs_that_share_one_iterator_are_not_scaled(clock):
    with as_rank() as recorder:
        batches = iter(recorder.steps(range(1000)))
        for _ in recorder.epochs(3):
            for _ in range(4):
                next(batches)
                clock.sleep(1)
    assert epoch_times() == approx([4, 4, 4])


def test_a_peek_at_the_loader_does_not_swallow_the_training(clock):
    loader = list(range(20))
    with as_rank() as recorder:
        held = iter(recorder.steps(loader))
        next(held)
        for _ in recorder.steps(loader):
            clock.sleep(2)
    assert point().step_time_s == approx(2)


def test_continue_ends_a_step_as_usual(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for step in recorder.steps(range(6)):
                clock.sleep(1)
                if step % 2:
                    continue
                clock.sleep(1)
    assert epoch_times() == approx([9, 9])


@pytest.mark.parametrize("with_steps", [True, False])
@pytest.mark.parametrize("how", ["range", "start", "continue"])
def test_after_resuming_the_first_real_epoch_is_the_warm_up(clock, how, with_steps):
    with as_rank() as recorder:
        loops = {
            "range": recorder.epochs(range(5, 8)),
            "start": recorder.epochs(8, start=5),
            "continue": recorder.epochs(8),
        }
        for epoch in loops[how]:
            if epoch < 5:
                continue
            for _ in recorder.steps(range(2)) if with_steps else range(2):
                clock.sleep(9 if epoch == 5 else 1)
    assert [period.number for period in only_summary().periods] == [5, 6, 7]
    assert point().epoch_time_s == approx(2)


@pytest.mark.parametrize("with_steps", [True, False])
def test_leaving_the_epochs_at_the_top_adds_no_empty_epoch(clock, with_steps):
    with as_rank() as recorder:
        for epoch in recorder.epochs(itertools.count()):
            if epoch == 3:
                break
            for _ in recorder.steps(range(2)) if with_steps else range(2):
                clock.sleep(1)
    assert epoch_times() == approx([2, 2, 2])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("out of memory"), "FAILED"),
        (KeyboardInterrupt(), "KILLED"),
        (SystemExit(3), "FAILED"),
        (SystemExit(0), "FINISHED"),
    ],
)
def test_an_exception_passes_through_and_sets_the_status(clock, error, status):
    with pytest.raises(type(error)) as raised, as_rank() as recorder:
        for epoch in recorder.epochs(5):
            for step in recorder.steps(range(4)):
                clock.sleep(1)
                if (epoch, step) == (2, 1):
                    raise error
    assert raised.value is error
    assert only_job().status == status
    assert epoch_times() == approx([4] * (3 if status == "FINISHED" else 2))


def test_an_error_of_the_loader_reaches_the_caller(clock):
    def broken():
        yield 1
        raise OSError("bad shard")

    with pytest.raises(OSError, match="bad shard"), as_rank() as recorder:
        list(recorder.steps(broken()))
    assert "bad shard" in only_job().info.error


def test_without_epochs_the_steps_before_settling_are_left_out(clock):
    with as_rank() as recorder:
        for step in recorder.steps(itertools.count()):
            if step == 40:
                break
            clock.sleep({0: 30, 1: 8, 4: 5}.get(step, 0.5))
    assert point().step_time_s == approx(0.5)
    assert point().isna().epoch_time_s
    assert only_summary().warmup_steps == 5


def test_steps_that_are_slow_by_nature_are_no_warm_up(clock):
    with as_rank() as recorder:
        for step in recorder.steps(range(41)):
            clock.sleep(9 if step == 0 else 3 if step % 4 == 0 else 1)
    assert point().step_time_s == approx(1.5)


def test_a_single_epoch_is_counted_at_its_settled_step_time(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(1):
            for step in recorder.steps(range(20)):
                clock.sleep(10 if step < 3 else 1)
    assert point().epoch_time_s == approx(20)


def test_a_timed_loader_has_a_length_and_can_be_used_again(clock):
    with as_rank() as recorder:
        loader = recorder.steps("abc")
        assert len(loader) == 3
        assert [list(loader) for _ in recorder.epochs(2)] == [["a", "b", "c"]] * 2
    assert [period.steps for period in only_summary().periods] == [3, 3]


@pytest.mark.parametrize(
    ("make", "dataset_size", "samples"),
    [
        (lambda d, r: DataLoader(d, 8, sampler=DistributedSampler(d, 2, r)), 101, 102),
        (
            lambda d, r: DataLoader(d, 8, sampler=DistributedSampler(d, 2, r), drop_last=True),
            101,
            96,
        ),
        (lambda d, r: DataLoader(d, 8), 202, 202),
        (lambda d, r: DataLoader(torch.utils.data.Subset(d, range(r, 101, 2)), 8), 101, 101),
        (lambda d, r: ({"ids": torch.ones(8, 5)} for _ in range(3)), 48, 48),
    ],
    ids=["distributed sampler", "drop_last", "no sharding", "own shards", "generator"],
)
def test_work_is_seen_without_being_told(clock, make, dataset_size, samples):
    dataset = TensorDataset(torch.zeros(101, 3))
    for rank in range(2):
        with as_rank(rank, 2) as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(make(dataset, rank)):
                    clock.sleep(1)
    facts = only_summary().facts
    assert (facts.batch_size, facts.global_batch_size) == (8, 16)
    assert (facts.dataset_size, facts.samples_per_epoch) == (dataset_size, samples)
    assert (facts.nodes, facts.versions["torch"]) == (1, torch.__version__)


@pytest.mark.parametrize(
    "keywords",
    [{"strategy": ""}, {"samples_per_epoch": 0}, {"gpus": [-1]}, {"params": 3}, {"profile": "x"}],
)
def test_a_bad_argument_is_named_before_training(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        Recorder("x", **keywords)


def test_credentials_stay_out_of_the_spool_and_the_log(clock, caplog):
    params = {"hf_token": "hunter2", "data": "s3://me:hunter2@bucket", "max_tokens": 7}
    with as_rank(tracking_uri="http://me:hunter2@127.0.0.1:9", params=params):
        pass
    written = b"".join(path.read_bytes() for path in SPOOL.rglob("*.spool"))
    assert b"hunter2" not in written
    assert only_job().info.params["max_tokens"] == "7"
    assert "--tracking-uri http://127.0.0.1:9" in caplog.text


def test_an_unusable_spool_folder_costs_no_training_and_no_data(clock, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("SCALABILITY_SPOOL", "file/spool")
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    with as_rank() as recorder:
        assert list(recorder.epochs(2)) == [0, 1]
    (spare,) = Path.cwd().glob("scalability-spool-*")
    assert only_job(spare).status == "FINISHED"
    assert "SCALABILITY_SPOOL" in caplog.text


def test_a_broken_launcher_variable_costs_no_training(clock, caplog):
    with as_rank(rank="x", world_size=2) as recorder:
        assert list(recorder.steps(range(3))) == [0, 1, 2]
    assert "RANK='x'" in caplog.text
