"""The real profiler, on a fake clock."""

import pytest
import torch
from pytest import approx

from scalability_profiling.recording import profiler
from scalability_profiling.shared.schema import STEP_PROFILED
from tests.support.recording import as_rank, only_job, only_summary

X = torch.ones(32, 32)


def train(clock, step_s, epochs=3, steps=12, body=lambda step: X @ X, sized=True, **keywords):
    """`step_s` takes the step's index. A profiled step takes a second longer."""
    index = 0
    with as_rank(**{"profile": True, **keywords}) as recorder:
        for _ in recorder.epochs(epochs):
            for _ in recorder.steps(range(steps) if sized else iter(range(steps))):
                body(index)
                clock.sleep(step_s(index) + torch.autograd._profiler_enabled())
                index += 1
    flags = only_job().ranks[0].tables["steps"]["flags"]
    return [step for step, flag in enumerate(flags) if flag & STEP_PROFILED]


@pytest.mark.parametrize("sized", [True, False])
def test_the_window_fits_into_a_warm_up_epoch_of_a_dozen_steps(clock, sized):
    assert train(clock, lambda step: 5 if step < 4 else 0.1, sized=sized) == [8, 9, 10, 11]
    summary = only_summary()
    assert summary.profile.computation_fraction == 1
    assert summary.warnings == []
    assert "aten::mm" in only_job().ranks[0].tables["operators"]["name"]


def test_a_late_window_and_its_reduction_are_kept_out_of_the_times(clock, monkeypatch):
    reduce = profiler.Capture.reduce
    monkeypatch.setattr(
        profiler.Capture, "reduce", lambda *a, **k: (clock.sleep(9), reduce(*a, **k))
    )
    profiled = train(clock, lambda step: max(0.1, 60 * 0.55**step))
    assert min(profiled) > 12
    assert [period.time_s for period in only_summary().periods[1:]] == approx([1.2, 1.2])


def test_a_window_inside_a_flat_warm_up_is_taken_again(clock):
    train(clock, lambda step: 1 if step < 15 else 0.1, epochs=1, steps=100)
    assert only_job().info.profile.first_step > 15


def test_steps_that_stay_slower_are_pointed_out(clock, caplog):
    train(clock, lambda step: 0.1 if step < 12 else 0.12)
    assert "20% slower after the profiler" in only_summary().warnings[0]
    assert "20% slower" in caplog.text


@pytest.mark.parametrize("starts_at", [0, 9])
def test_the_users_profiler_comes_first(clock, starts_at):
    theirs = torch.profiler.profile()
    prepare = torch.autograd.profiler.profile._prepare_trace

    def body(step):
        if step == starts_at:
            theirs.start()
        X @ X
        if step == 20:
            theirs.stop()

    train(clock, lambda step: 0.1, body=body)
    assert sum(event.name == "aten::mm" for event in theirs.events()) == 21 - starts_at
    assert "profiler of its own" in only_summary().profile_reason
    assert torch.autograd.profiler.profile._prepare_trace is prepare


def test_the_users_profiler_comes_first_while_it_only_warms_up(clock):
    schedule = torch.profiler.schedule(wait=2, warmup=12, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs:
        assert train(clock, lambda step: 0.1, body=lambda step: (X @ X, theirs.step())) == []
    assert sum(event.name == "aten::mm" for event in theirs.events()) == 3


def test_a_profiler_that_fails_costs_no_training(clock, monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", lambda *_: 1 / 0)
    train(clock, lambda step: 0.1)
    assert only_job().status == "FINISHED"
    assert only_summary().profile_reason == "the profile could not be reduced"
    assert not torch.autograd._profiler_enabled()


def test_a_section_in_every_step_is_cut_out_of_the_profile(clock):
    with as_rank(profile=True) as recorder:
        for _ in recorder.steps(range(20)):
            X @ X
            clock.sleep(0.1)
            with recorder.section("logging"):
                X.sum()
    names = only_job().ranks[0].tables["operators"]["name"]
    assert "aten::mm" in names
    assert "aten::sum" not in names


def test_only_whole_cycles_of_gradient_accumulation_are_kept(clock):
    optimizer = torch.optim.SGD([torch.nn.Parameter(X.clone())], lr=0.1)
    train(
        clock, lambda step: 0.1, steps=40, body=lambda step: (X @ X, step % 3 or optimizer.step())
    )
    assert only_job().info.profile.steps == 6


def test_very_short_steps_after_the_window_count_as_much_as_the_rare_long_ones(clock):
    def step_s(step):
        return 60e-6 if step < 12 else 1.2e-3 if step % 20 == 0 else 40e-6

    train(clock, step_s, epochs=1, steps=1200)
    assert only_summary().warnings == []
