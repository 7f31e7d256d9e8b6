"""The profiler window on a simulated GPU, through torch's real profiler classes."""

import os

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from tests.support.gpu.nccl import LATENCY_S
from tests.support.recording import as_rank, only_job, only_summary

KERNELS = 10


def train(node, step_s=lambda step: 0.1, steps=100, then=lambda step: None, size=1):
    """Each step is ten kernels, and then reads its loss."""
    with as_rank(0, size, profile=True) as recorder:
        for step in recorder.steps(range(steps)):
            for _ in range(KERNELS):
                node.compute(step_s(step) / KERNELS)
            then(step)
            node.item()
    return only_job().info


@pytest.fixture
def graph(monkeypatch):
    """A live CUDA graph. A real one cannot be made without a GPU."""
    kind = type("CUDAGraph", (), {})
    monkeypatch.setattr(torch.cuda, "CUDAGraph", kind)
    return kind()


def test_profiling_opens_no_context_on_the_current_gpu(node, kineto):
    profile = train(node).profile
    assert (profile.steps, profile.compute_only_ns) == (8, approx(8 * 10**8, rel=1e-4))
    assert node.contexts == {1}


def test_the_profiled_steps_calls_are_timed_by_their_kernels(node, fabric, kineto):
    gradients, call_ns = node.tensor(50_000_000), (LATENCY_S + 0.001) * 1e9
    info = train(node, then=lambda step: dist.all_reduce(gradients), size=2)
    tables, first = only_job().ranks[0].tables, info.profile.first_step
    calls = tables["profiled_calls"]
    assert calls["sequence"].tolist() == list(range(first + 1, first + 9))
    assert calls["duration_ns"] == approx([call_ns] * 8, rel=1e-3)
    assert info.profile.step_exposed_ns == approx([call_ns] * 8, rel=1e-3)
    after_step_start_s = (calls["start_ns"] - tables["steps"]["start_ns"][first : first + 8]) / 1e9
    assert after_step_start_s == approx([0.1] * 8, abs=1e-4)


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize(("capacity", "whole"), [(45, 3), (85, 7)])
def test_only_steps_before_the_profilers_buffers_filled_count(node, kineto, told, capacity, whole):
    kineto.capacity, kineto.tells_when_full = capacity, told  # One step before those that count.
    profile = train(node).profile
    assert (profile.steps, profile.compute_only_ns) == (whole, approx(whole * 1e8, rel=1e-4))
    assert "profiler's buffers fill" in only_summary().warnings[0]


def test_buffers_that_hold_no_whole_step_give_no_profile(node, kineto):
    kineto.capacity = 15
    info = train(node)
    assert info.profile is None
    assert "buffers fill" in info.profile_reason


def teardown_setting_after_window(node):
    settings = []
    train(node, then=lambda step: settings.append(os.environ.get("TEARDOWN_CUPTI")))
    return settings[-1]


def test_the_teardown_variable_stays_set_for_kinetos_thread(node, kineto):
    assert teardown_setting_after_window(node) == "1"
    assert kineto.teardowns == ["1"]


@pytest.mark.parametrize(("cuda", "setting"), [("12.6", "1"), ("12.4", None), (None, None)])
def test_cupti_is_torn_down_beside_graphs_only_where_that_is_safe(
    node, kineto, graph, cuda, setting
):
    torch.version.cuda = cuda  # The node's fixture restores it.
    assert teardown_setting_after_window(node) == setting
    assert kineto.teardowns == [setting or "0"]


def test_a_user_may_forbid_the_teardown(node, kineto, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "0")
    assert teardown_setting_after_window(node) == "0"
    assert kineto.teardowns == ["0"]


def flat_warm_up(step):
    return 0.3 if step < 15 else 0.1


def test_a_second_window_keeps_its_distance_from_the_teardown(node, kineto):
    stopped_ns = []

    def watch(step):
        if kineto.teardowns and not stopped_ns:
            stopped_ns.append(node.now_ns)

    train(node, flat_warm_up, steps=200, then=watch)
    assert len(kineto.started_ns) == 2
    assert kineto.started_ns[1] - stopped_ns[0] > 4.9e9


def test_a_process_with_graphs_is_not_profiled_again_after_a_teardown(node, kineto, graph):
    assert train(node, flat_warm_up, steps=200).profile is not None
    assert len(kineto.started_ns) == 1


@pytest.mark.parametrize("variable", ["NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH"])
def test_nsight_keeps_the_gpu_to_itself(node, kineto, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    info = train(node)
    assert kineto.started_ns == []
    assert "Nsight" in info.profile_reason and variable in info.profile_reason


def test_a_window_that_a_break_ends_is_reduced_and_torn_down_later(node, kineto):
    with as_rank(profile=True) as recorder:
        for _ in recorder.epochs(2):
            for step in recorder.steps(range(100)):
                node.compute(0.1)
                node.item()
                if step == 14:
                    break
    assert only_job().info.profile.steps == 4
    assert kineto.teardowns == ["0", "1"]


def test_a_window_that_ends_in_an_exception_handler_is_taken_again(node, kineto):
    with as_rank(profile=True) as recorder:
        for step in recorder.steps(range(200)):
            node.compute(0.1)
            node.item()
            try:
                _ = 1 / (step - 8)
            except ZeroDivisionError:
                with recorder.section("recovery"):
                    pass
        assert kineto.teardowns == ["0", "1", "1"]
    assert only_job().info.profile.steps == 8
