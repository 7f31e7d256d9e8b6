"""Loops that know nothing of us, on a fake clock. A fetch takes 0.25 s, and a batch's work 1 s."""

import contextlib
import functools
import itertools

import pytest
import torch
from pytest import approx

from scalability_report import Study
from tests.support.plain_loops import epochs, record_script, sections
from tests.support.recording import SPOOL, only_job, only_summary


@pytest.fixture
def record(clock):
    return functools.partial(record_script, clock)


def validation_after(t):
    for _ in range(3):
        t.epoch()
        t.validate()
        t.clock.sleep(5)


def validation_first(t):
    for _ in range(3):
        t.validate()
        t.epoch()


def validation_within(t):
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            t.learn()
            if step == 5:
                t.validate()


def validation_before_the_first_update(t):
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            if step == 0:
                t.validate()
            t.learn()


def validation_left_early(t):
    for _ in range(3):
        t.epoch()
        t.validate(itertools.islice(t.new_loader(20), 3))


def validation_on_the_training_loader(t):
    for _ in range(3):
        t.epoch()
        with torch.no_grad():
            t.validate(itertools.islice(t.loader, 3))


def validation_from_a_kept_iterator(t):
    kept = iter(t.new_loader(20))
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            t.learn()
            if step == 5:
                t.validate(itertools.islice(kept, 3))


def validation_without_a_loader(t):
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            t.model.train()
            t.learn()
            if step == 5:
                t.model.eval()
                t.clock.sleep(30)


def validation_that_never_leaves_evaluation_mode(t):
    for _ in range(3):
        t.epoch()
        t.model.eval()
        t.validate()


def validation_with_gradients(t):
    for _ in range(3):
        t.epoch()
        for _ in t.validation:
            t.model(torch.ones(1)).backward()
            t.clock.sleep(9.75)


@pytest.mark.parametrize(
    "script", [value for name, value in list(globals().items()) if name.startswith("validation_")]
)
def test_validation_is_set_apart(record, script):
    record(script)
    summary = only_summary()
    assert epochs() == [(15, 12)] * 3
    assert [period.fetch_s for period in summary.periods] == approx([3] * 3)
    gaps = {"between epochs": 10} if script is validation_after else {}
    assert sections() == {"validation": 90, **gaps}
    assert (summary.facts.samples_per_epoch, summary.facts.batch_size) == (48, 4)
    assert summary.warnings == []


def with_two_optimizers(t):
    other = t.new_optimizer()
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            t.learn()
            if step % 3 == 0:
                other.step()


def with_skipped_updates(t):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            t.optimizer.zero_grad()
            scaler.scale(t.model(torch.ones(1)) * (torch.inf if step % 3 == 0 else 1)).backward()
            t.clock.sleep(1)
            scaler.step(t.optimizer)
            scaler.update()


def with_updates_inside_backward(t):
    for parameter in t.model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    for _ in range(3):
        for _ in t.loader:
            t.learn(update=False)


def with_a_look_at_the_data(t):
    next(iter(t.loader))
    kept = iter(t.new_loader(50))
    next(kept)
    t.clock.sleep(100)
    t.optimizer = t.new_optimizer()
    for _ in range(3):
        t.epoch()


def with_a_new_loader_each_epoch(t):
    for _ in range(3):
        t.epoch(t.new_loader(12))


def with_a_generator_that_cycles(t):
    def forever():
        while True:
            yield from t.loader

    t.epoch(itertools.islice(forever(), 36))


def with_a_prefetcher(t):
    for _ in range(3):
        t.epoch(ahead for ahead, _ in itertools.pairwise(itertools.chain(t.loader, [None])))


def with_counted_fetches(t):
    for _ in range(3):
        batches = iter(t.loader)
        for _ in range(len(batches)):
            next(batches)
            t.learn()
        t.validate()
        t.clock.sleep(5)


def with_a_break_after_the_update(t):
    for _ in range(3):
        t.epoch(itertools.islice(t.loader, 6))
        t.clock.sleep(5)


def with_a_break_before_the_update(t):
    for _ in range(3):
        for step, _ in enumerate(t.loader):
            if step == 6:
                break
            t.learn()


def with_checkpoints(t):
    class Slow:
        def __reduce__(self):
            t.clock.sleep(20)
            return int, ()

    for _ in range(3):
        for step, _ in enumerate(t.loader):
            t.learn()
            if step == 4:
                torch.save(Slow(), "checkpoint.pt")


WITH = [value for name, value in list(globals().items()) if name.startswith("with_")]


@pytest.mark.parametrize("script", WITH)
def test_an_epoch_is_one_pass_over_the_training_loader(record, script):
    record(script)
    assert epochs() == [(15, 12)] * 3
    assert only_summary().facts.samples_per_epoch == 48


@pytest.mark.parametrize("script", [*WITH, validation_first, validation_on_the_training_loader])
def test_a_limit_of_epochs_ends_any_loop(record, script):
    record(script, max_epochs=2)
    assert epochs() == [(15, 12)] * 2
    assert only_job().status == "FINISHED"


@pytest.mark.parametrize(("cycle", "flush"), [(4, False), (5, False), (5, True), (12, False)])
def test_accumulated_batches_make_one_step(record, cycle, flush):
    def script(t):
        for _ in range(3):
            for step, _ in enumerate(t.loader, 1):
                t.learn(update=step % cycle == 0)
            if flush:
                t.optimizer.step()
            t.validate()

    record(script)
    facts = only_summary().facts
    assert epochs() == [(15, -(-12 // cycle))] * 3
    assert (facts.batch_size, facts.samples_per_epoch) == (4 * cycle, 48)


def test_one_update_after_each_pass_is_one_step(record):
    def script(t):
        for _ in range(3):
            for _ in t.loader:
                t.learn(update=False)
            t.optimizer.step()

    record(script)
    assert epochs() == [(15, 1)] * 3


@pytest.mark.parametrize("cycle", [1, 2])
@pytest.mark.parametrize("limit", [4, 6, 12, 16])
def test_a_limit_of_steps_is_exact_and_its_epoch_is_scaled_up(record, limit, cycle):
    def script(t):
        while True:
            for step, _ in enumerate(t.loader, 1):
                with contextlib.suppress(Exception):
                    t.learn(update=step % cycle == 0)
            t.validate()

    assert record(script, max_steps=limit).batches == limit * cycle
    assert sum(period.steps for period in only_summary().periods) == limit
    assert epochs() == [(15, 12 // cycle)] * -(-limit * cycle // 12)
    assert only_job().status == "FINISHED"


def test_a_script_that_catches_everything_is_stopped_again(record):
    def script(t):
        with contextlib.suppress(BaseException):
            t.epoch()
        t.epoch()

    assert record(script, max_steps=3).batches == 3


def test_the_copies_of_itertools_cycle_make_epochs_too(record):
    training = record(lambda t: t.epoch(itertools.cycle(t.loader)), max_epochs=3)
    assert training.batches == 36
    assert epochs() == [(15, 12), (12, 12), (12, 12)]


def test_a_second_training_loader_is_part_of_the_step(record):
    def script(t):
        def forever():
            while True:
                yield from t.validation

        extra = forever()
        for _ in range(3):
            t.epoch(zip(t.loader, extra, strict=False))

    record(script)
    assert epochs() == [(18, 12)] * 3
    assert only_summary().periods[1].fetch_s == approx(6)
    assert sections() == {}


def test_zipped_loaders_end_with_the_shorter(record):
    record(lambda t: [t.epoch(zip(t.validation, t.loader, strict=False)) for _ in range(3)])
    assert epochs() == [(4.5, 3)] * 3


def test_batches_passed_over_on_resuming_leave_the_epoch_whole(record):
    record(lambda t: t.epoch(itertools.islice(t.loader, 6, None)))
    assert Study.from_spool(SPOOL).summary().iloc[0].epoch_time_s == approx(15)
