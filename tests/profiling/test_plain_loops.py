"""Loops that know nothing of us, on a fake clock. A fetch takes 0.25 s, and a batch's work 1 s."""

import contextlib
import itertools

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset

from scalability_profiling import Recorder
from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import Options
from scalability_report import Study
from tests.support.recording import SPOOL, only_job, only_summary


class Training:
    def __init__(self, clock):
        self.clock = clock
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = self.new_optimizer()
        self.loader, self.validation = self.new_loader(12), self.new_loader(3)
        self.batches = 0

    def new_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0)

    def new_loader(self, batches):
        return DataLoader(range(4 * batches), 4, collate_fn=self.collate)

    def collate(self, samples):
        self.clock.sleep(0.25)
        return torch.ones(len(samples), 1)

    def learn(self, update=True):
        self.model(torch.ones(1)).backward()
        self.clock.sleep(1)
        self.batches += 1
        if update:
            self.optimizer.step()

    def epoch(self, batches=None):
        for _ in self.loader if batches is None else batches:
            self.learn()

    def validate(self, batches=None):
        for _ in self.validation if batches is None else batches:
            self.clock.sleep(9.75)


@pytest.fixture
def record(clock):
    def run(script, **options):
        with supervised(Options(**{"experiment": "plain", "profile": False, **options})):
            training = Training(clock)
            script(training)
        return training

    return run


def epochs():
    return [(approx(p.full_time_s), p.full_steps) for p in only_summary().periods]


def sections():
    return {section.name: approx(section.total_s) for section in only_summary().sections}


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
    assert sections() == {"validation": 90}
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
    assert (job.info["experiment"], job.info["strategy"]) == ("plain", "ddp")
    assert job.info["params"] == {"lr": "2", "size": "s"}
    assert epochs() == [(15, 12)] * -(-batches // 12)


def test_trial_steps_before_a_scripts_own_recorder_leave_no_run(record):
    def script(t):
        t.epoch(range(3))
        with Recorder("own") as recorder:
            t.epoch(recorder.steps(t.loader))

    record(script)
    assert only_job().info["experiment"] == "own"


def test_a_recorder_without_steps_ends_at_the_next_epoch(record):
    def script(t):
        with Recorder() as recorder:
            for _ in recorder.epochs(5):
                t.epoch()

    assert record(script, max_steps=13).batches == 24
