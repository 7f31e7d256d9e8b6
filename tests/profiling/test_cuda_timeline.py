"""A simulated device that runs behind its host. tests/gpu has the checks for real ones."""

from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from tests.support.recording import as_rank, only_job, only_summary


class Device:
    """Device 1 of two. Work queues up, and the host goes on."""

    def __init__(self, clock):
        self.clock, self.free_ns, self.synchronisations = clock, 0, 0

    def launch(self, seconds):
        self.free_ns = max(self.free_ns, self.clock.now_ns) + round(seconds * 1e9)

    def synchronize(self, index):
        assert index == 1
        self.synchronisations += 1
        self.clock.now_ns = max(self.clock.now_ns, self.free_ns)

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda stream: setattr(event, "ns", max(self.free_ns, self.clock.now_ns))
        event.query = lambda: event.ns <= self.clock.now_ns
        event.elapsed_time = lambda other: (other.ns - event.ns) / 1e6
        return event


@pytest.fixture
def device(clock, monkeypatch):
    device = Device(clock)
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "memory_reserved": lambda index: index,
        "get_device_properties": lambda index: SimpleNamespace(uuid=f"u{index}", name="Simulated"),
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda index: None,
        "synchronize": device.synchronize,
        "Event": device.event,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return device


def batches(clock, count, fetch_s):
    for _ in range(count):
        clock.sleep(fetch_s)
        yield None


@pytest.mark.parametrize(("fetch_s", "idle_s"), [(0.02, 0.02), (0.3, 0.3 + 49 * 0.2)])
def test_a_fetch_costs_only_what_the_device_idles(clock, device, fetch_s, idle_s):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(batches(clock, 50, fetch_s)):
                device.launch(0.1)
            with recorder.section("validation"):
                device.launch(3)
    epoch = only_summary().periods[1]
    assert epoch.time_s == approx(5 + idle_s)
    assert (epoch.fetch_s, epoch.data_loading_s) == approx((50 * fetch_s, idle_s))
    assert only_summary().sections[0].total_s == approx(6)
    assert device.synchronisations < 15


def test_without_epochs_steps_are_the_devices_and_it_is_synchronised_now_and_then(clock, device):
    with as_rank() as recorder:
        for _ in recorder.steps(range(1000)):
            clock.sleep(0.02)
            device.launch(0.05)
    # Each synchronisation empties the queue, and the device then idles for one launch.
    assert only_summary().settled.time_s == approx(0.05, abs=15 * 0.02 / 1000)
    assert 4 < device.synchronisations < 15


def test_the_gpu_is_the_one_in_use_and_not_the_current_one(clock, device):
    with as_rank() as recorder:
        list(recorder.epochs(1))
    assert only_job().info["cuda_gpus"] == [{"uuid": "GPU-u1", "model": "Simulated"}]
    assert only_summary().facts.gpus == 1


def test_a_failing_event_costs_no_training(clock, device, monkeypatch):
    with as_rank() as recorder:
        for step in recorder.steps(range(9)):
            clock.sleep(1)
            if step == 0:
                monkeypatch.setattr(torch.cuda, "current_stream", lambda index: 1 / 0)
    assert only_summary().settled.time_s == approx(1)
    assert any("Timing steps on the GPU failed" in text for text in only_summary().warnings)
