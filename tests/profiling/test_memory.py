"""Peaks, growth and running out of memory, on a simulated GPU and on made-up levels."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from scalability_profiling.shared.job.artifacts import read_artifacts, write_artifacts
from scalability_profiling.shared.job.memory import gather_memory, steady_rate
from scalability_report import Study
from tests.support.recording import SPOOL, as_rank, only_job, only_summary

MIB, GIB = 2**20, 2**30


def train(node, each_step=lambda step: None, steps=100, **keywords):
    with as_rank(**keywords) as recorder:
        for step in recorder.steps(range(steps)):
            node.compute(0.2)
            node.item()
            each_step(step)


def test_the_peak_outlives_the_scripts_resets_and_is_not_reset_by_us(node):
    def spikes(step):
        if step in (70, 80):
            node.allocate((30 if step == 70 else 9) * GIB)
            torch.cuda.empty_cache()
        if step == 70:
            torch.cuda.reset_peak_memory_stats(1)

    train(node, spikes)
    memory = only_summary().memory
    assert (memory.peak_bytes, memory.capacity_bytes, memory.on_gpu) == (30 * GIB, 80 * GIB, True)
    assert (node.peaks[1], node.contexts, memory.growth) == (9 * GIB, {1}, ())


def test_ranks_that_share_a_gpu_add_up(node):
    for rank in range(2):
        train(node, steps=3, rank=rank, world_size=2)
    assert only_summary().memory.peak_bytes == 2 * GIB


def test_a_trial_does_not_inherit_the_peak_of_the_one_before(node, monkeypatch):
    train(node, lambda _: node.allocate(50 * GIB), steps=3)
    torch.cuda.empty_cache()
    monkeypatch.setenv("SCALABILITY_SPOOL", "second")
    train(node, lambda _: node.allocate(5 * GIB), steps=3)
    assert only_summary(SPOOL.with_name("second")).memory.peak_bytes == 5 * GIB


def test_an_allocator_without_statistics_gives_no_peak(node):
    with mock.patch.object(torch.cuda, "memory_reserved", side_effect=RuntimeError):
        train(node, steps=3)
    assert only_summary().memory.peak_bytes is None


def test_a_leak_is_a_finding_that_says_when_the_gpu_is_full(node, tmp_path):
    train(node, lambda _: node.keep(64 * MIB))
    write_artifacts(only_job(), tmp_path)
    memory = gather_memory(read_artifacts(lambda name: (tmp_path / name).read_bytes()))
    assert memory == only_summary().memory
    (finding,) = Study.from_spool(SPOOL).findings().to_dict("records")
    # 79 GiB were free, which is 1,264 steps of 0.2 s, and 100 of them have run.
    assert "64 MiB more GPU memory with each step" in finding["message"]
    assert "about 1,164 steps (233 s)" in finding["message"]


def test_a_cache_that_grows_without_tensors_is_no_leak(node):
    train(node, lambda step: node.allocate(GIB + step * 64 * MIB))
    assert only_summary().memory.growth == ()


def test_a_long_job_keeps_few_rows(clock):
    with as_rank() as recorder:
        for _ in recorder.steps(range(20_000)):
            clock.sleep(1)
    assert 100 < len(only_job().ranks[0].tables["memory_samples"]["step"]) < 300


STEPS = np.unique(np.geomspace(250, 1000, 45).astype(int))
NOISE = np.random.default_rng(0).uniform(0, 30, len(STEPS))


@pytest.mark.parametrize(
    ("mib", "rate"),
    [
        pytest.param(STEPS, 1, id="leak"),
        pytest.param(STEPS + NOISE, 1, id="noisy leak"),
        pytest.param(STEPS // 50 * 50, 1, id="leak in each epoch"),
        pytest.param(STEPS / 100, None, id="our own buffers"),
        pytest.param(np.minimum(STEPS, 600), None, id="warm-up"),
        pytest.param(np.minimum(STEPS, 850), None, id="long warm-up"),
        pytest.param((STEPS > 600) * 900 + NOISE, None, id="jump"),
        pytest.param(300 * np.log(STEPS), None, id="settling cache"),
        *(pytest.param(9 * (STEPS % n), None, id=f"sawtooth {n}") for n in (7, 31, 100, 400, 900)),
    ],
)
def test_only_steady_growth_has_a_rate(mib, rate):
    found = steady_rate(STEPS, (500.0 + mib) * MIB)
    assert found == (rate and approx(rate * MIB, rel=0.1))


def fail_with(error):
    raise error


def exit_on_lack_of_memory():
    try:
        raise MemoryError
    except MemoryError:
        raise SystemExit(1) from None


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, dtype=np.uint8),
        lambda: fail_with(torch.cuda.OutOfMemoryError("HIP out of memory. Tried to allocate")),
        lambda: fail_with(RuntimeError("CUDA error: out of memory")),
        exit_on_lack_of_memory,
    ],
)
def test_running_out_is_recorded_even_before_the_first_step(clock, fail, steps_before):
    raised = pytest.raises((RuntimeError, MemoryError, SystemExit))
    with raised, supervised(RecordOptions("full", profile=False)):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        for _ in range(steps_before):
            clock.sleep(1)
            optimizer.step()
        fail()
    assert (only_job().status, only_summary().memory.ran_out) == ("FAILED", True)


def test_another_error_or_one_that_is_handled_is_no_lack_of_memory(clock):
    with pytest.raises(ValueError), as_rank():
        with contextlib.suppress(MemoryError):
            raise MemoryError
        raise ValueError("CUDA out of memory is not what happened")
    assert not only_summary().memory.ran_out
