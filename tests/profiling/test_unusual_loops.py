"""Loops that mislead a naive stopwatch, on a fake clock."""

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset

from scalability_profiling import Recorder
from scalability_profiling.shared.schema import STEP_PROFILED
from scalability_report import Study
from tests.support.recording import SPOOL, as_rank, only_job, only_summary

X = torch.ones(8, 8)


class SlowToStart:
    def __init__(self, clock, length):
        self.clock, self.length = clock, length

    def __len__(self):
        return self.length

    def __iter__(self):
        self.clock.sleep(3)
        for item in range(self.length):
            self.clock.sleep(0.01)
            yield item


def point():
    return Study.from_spool(SPOOL).summary().iloc[0]


def warned(text):
    return any(text in warning for warning in Study.from_spool(SPOOL).warnings)


@pytest.mark.parametrize("epochs", [2, 3])
@pytest.mark.parametrize("limit", [5, 8, 9, 10, 12])
def test_the_loaders_start_is_never_multiplied_by_a_step_limit(clock, limit, epochs):
    with as_rank(profile=True) as recorder:
        for _ in recorder.epochs(epochs):
            for step in recorder.steps(SlowToStart(clock, 100)):
                if step == limit:
                    break
                X @ X
                clock.sleep(0.09 + torch.autograd._profiler_enabled())
    assert point().epoch_time_s == approx(13)


def test_scaling_up_from_a_first_step_alone_is_pointed_out(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for step in recorder.steps(SlowToStart(clock, 100)):
                if step == 1:
                    break
                clock.sleep(1)
    assert warned("first step alone")


def test_a_step_limit_keeps_the_cycle_of_gradient_accumulation(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for step in recorder.steps(range(400)):
                if step == 11:
                    break
                clock.sleep(5 if step % 4 == 3 else 1)
    assert point().epoch_time_s == approx(800, rel=0.005)


def test_a_break_in_a_loader_without_a_length_is_pointed_out(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for step in recorder.steps(step for step in range(100)):
                clock.sleep(1)
                if step == 4:
                    break
    assert point().epoch_time_s == approx(5)
    assert warned("only the steps that ran")


def test_a_dataset_that_shards_itself_is_counted_once(clock):
    class Sharded(IterableDataset):
        def __len__(self):
            return 64

        def __iter__(self):
            return iter(range(rank, 64, 4))

    for rank in range(4):
        with as_rank(rank, 4) as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(DataLoader(Sharded(), 4)):
                    clock.sleep(1)
    facts = only_summary().facts
    assert (facts.dataset_size, facts.samples_per_epoch) == (64, 64)


@pytest.mark.parametrize(("epochs", "resume_at"), [(0, 150), (1, 150), (3, 250), (4, 430)])
def test_batches_passed_over_on_resuming_are_neither_timed_nor_profiled(clock, epochs, resume_at):
    done = 0
    with as_rank(profile=True) as recorder:
        for _ in recorder.epochs(epochs) if epochs else [0]:
            for _ in recorder.steps(range(200)):
                done += 1
                if done <= resume_at:
                    clock.sleep(0.002 if done == 40 else 1e-6)
                    continue
                X @ X
                clock.sleep(0.5)
    assert point().step_time_s == approx(0.5)
    assert not epochs or point().epoch_time_s == approx(100)
    profiled = (only_job().ranks[0].tables["steps"]["flags"] & STEP_PROFILED).nonzero()[0]
    assert profiled.min() > resume_at


def test_stated_samples_per_step_outrank_the_shape_of_a_batch(clock):
    for rank in range(2):
        with as_rank(rank, 2, samples_per_step=16) as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps([torch.ones(35, 8)] * 5):
                    clock.sleep(1)
    assert (point().batch_size, point().dataset_size, point().samples_per_s) == (8, 80, 16)


def test_a_validation_loader_among_the_steps_is_pointed_out(clock):
    with as_rank() as recorder:
        for length in (30, 5):
            for _ in recorder.steps(range(length)):
                clock.sleep(1)
    assert warned("Put validation into recorder.section()")


def test_a_profile_of_several_ranks_without_communication_is_pointed_out(clock):
    for rank in range(2):
        with as_rank(rank, 2, profile=True) as recorder:
            for _ in recorder.steps(range(30)):
                X @ X
                clock.sleep(1)
    assert warned("held no communication")


def test_closing_in_a_finally_block_keeps_the_failure(clock):
    recorder = Recorder("synthetic", profile=False)
    with pytest.raises(SystemExit):
        try:
            for _ in recorder.steps(range(3)):
                raise SystemExit(1)
        finally:
            recorder.close()
    assert only_job().status == "FAILED"
