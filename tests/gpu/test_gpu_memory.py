"""The memory of a real GPU."""

import pytest
import torch
from pytest import approx

from scalability_profiling import Recorder
from tests.support.recording import only_summary

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


def test_the_peak_is_torchs_despite_a_reset_and_running_out_is_recorded(monkeypatch):
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    weights = torch.ones(8, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with pytest.raises(torch.cuda.OutOfMemoryError), Recorder("gpu", profile=False) as recorder:
        for step in recorder.steps(range(10)):
            weights.add_(1)
            if step == 5:
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
                peak_bytes = torch.cuda.max_memory_reserved()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
        torch.empty(2**45, dtype=torch.uint8, device="cuda")
    memory = only_summary().memory
    assert (memory.peak_bytes, memory.on_gpu, memory.ran_out) == (peak_bytes, True, True)
    assert memory.capacity_bytes == approx(torch.cuda.mem_get_info()[1], rel=0.02)
