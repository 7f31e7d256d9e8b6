"""The straggler detector's sections on a simulated GPU that is not the current one."""

from unittest import mock

import torch
from pytest import approx


def test_sections_are_timed_on_the_gpu_in_use(node, gpu_detector):
    for _ in range(10):
        with gpu_detector:
            node.compute(0.1)
    assert gpu_detector.elapsed()[0] == approx(1000, abs=0.1)
    assert node.contexts == {1}


def test_sections_leave_a_gpu_that_only_holds_a_checkpoint(node, gpu_detector):
    node.allocate(2**33, gpu=0, tensors=300)
    for _ in range(2):
        for _ in range(10):
            with gpu_detector:
                node.compute(0.1)
        elapsed_ms = gpu_detector.elapsed()[0]
    assert elapsed_ms == approx(1000, abs=0.1)


def test_an_allocator_without_statistics_leaves_sections_to_the_host(node, gpu_detector):
    refusal = RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
    with mock.patch.object(torch.cuda, "memory_reserved", side_effect=refusal):
        with gpu_detector:
            node.sleep(0.1)
        assert gpu_detector.elapsed()[0] == approx(100)
