"""Steps on a simulated device that runs behind its host. tests/gpu has the checks for real ones."""

import sys

import pytest
import torch
from pytest import approx

from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from scalability_profiling.shared.job.info import Gpu
from tests.support.plain_loops import Training
from tests.support.recording import as_rank, only_job, only_summary

#: Launches and the polling of events take the host a little time.
CLOSELY = {"abs": 0.005}


def batches(node, count, fetch_s):
    for _ in range(count):
        node.sleep(fetch_s)
        yield None


def gpus_listed():
    return [gpu.uuid for gpu in only_job().info.cuda_gpus]


@pytest.mark.parametrize(("fetch_s", "idle_s"), [(0.02, 0.02), (0.3, 0.3 + 49 * 0.2)])
def test_a_fetch_costs_only_what_the_device_idles(node, fetch_s, idle_s):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(batches(node, 50, fetch_s)):
                node.compute(0.1)
            with recorder.section("validation"):
                node.compute(3)
    epoch = only_summary().periods[1]
    assert epoch.time_s == approx(5 + idle_s, **CLOSELY)
    assert (epoch.fetch_s, epoch.data_loading_s) == approx((50 * fetch_s, idle_s), **CLOSELY)
    assert only_summary().sections[0].total_s == approx(6, **CLOSELY)
    assert sum(end > start for start, end in node.waits) == 4  # Before and after each section.


def test_without_epochs_steps_are_the_devices_and_it_is_synchronised_now_and_then(node):
    with as_rank() as recorder:
        for _ in recorder.steps(range(1000)):
            node.sleep(0.02)
            node.compute(0.05)
    # Each synchronisation empties the queue, and the device then idles for one launch.
    assert only_summary().settled.time_s == approx(0.05, abs=15 * 0.02 / 1000)
    assert 2 < sum(end > start for start, end in node.waits) < 15


def test_the_gpu_is_the_one_in_use_and_not_the_current_one(node):
    with as_rank() as recorder:
        list(recorder.epochs(1))
    assert only_job().info.cuda_gpus == [Gpu("GPU-node0-1", "Simulated GPU")]
    assert only_summary().facts.gpus == 1
    assert node.contexts == {1}


@pytest.mark.parametrize("size_bytes", [512, 2**33], ids=["barrier", "checkpoint"])
def test_a_visit_to_another_gpu_does_not_move_the_stopwatch_there(node, size_bytes):
    node.reserved.clear()
    node.allocate(size_bytes, gpu=0, tensors=300)
    with as_rank(gpus=[]) as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(batches(node, 50, 0.05)):
                node.compute(0.1)
    epoch = only_summary().periods[1]
    assert (epoch.step_time_s, epoch.data_loading_s) == approx((0.1, 0.05), **CLOSELY)
    assert gpus_listed() == ["GPU-node0-1"]


def test_steps_that_replay_a_graph_stay_on_their_gpu_after_a_barrier_on_another(node):
    with as_rank() as recorder:
        for _ in recorder.epochs(3):
            for _ in recorder.steps(range(20)):
                node.compute(0.1)
                node.allocations[1] -= 1  # A replay allocates nothing.
            node.allocate(512, gpu=0)
    assert only_summary().periods[2].step_time_s == approx(0.1, **CLOSELY)
    assert gpus_listed()[0] == "GPU-node0-1"


def test_no_event_is_touched_while_a_graph_is_captured(node):
    with as_rank() as recorder:
        for step in recorder.steps(range(9)):
            node.compute(0.1)
            node.capturing = step in (3, 4)
    assert len(only_job().ranks[0].tables["steps"]["flags"]) == 9
    assert only_summary().warnings == []


def test_a_failing_event_costs_no_training(node):
    with as_rank() as recorder, pytest.MonkeyPatch.context() as patch:
        for step in recorder.steps(range(9)):
            node.sleep(1)
            if step == 0:
                patch.setattr(torch.cuda, "current_stream", lambda index: 1 / 0)
    assert only_summary().settled.time_s == approx(1)
    assert any("Timing steps on the GPU failed" in text for text in only_summary().warnings)


@pytest.mark.parametrize("leave", ["break", "exit"])
def test_steps_still_queued_when_a_loop_is_left_are_timed(node, leave):
    with pytest.raises(SystemExit), as_rank() as recorder:
        epochs = recorder.epochs(3)  # Kept, so that only the recorder's end closes the epoch.
        next(epochs)
        for step in recorder.steps(range(100)):
            node.compute(0.5)
            if step == 19 and leave == "break":
                break
            if step == 19:
                sys.exit(0)
        sys.exit(0)
    (epoch,) = only_summary().periods
    assert (epoch.steps, epoch.full_time_s) == (20, approx(50, **CLOSELY))


class OnDevice(Training):
    """A fetch takes the host 0.25 s, and a batch's work takes the device 1 s."""

    def learn(self):
        self.model(torch.ones(1)).backward()
        self.clock.compute(1)
        self.optimizer.step()


@pytest.mark.parametrize("before_work", [False, True])
def test_an_unchanged_script_may_break_out_of_its_loaders(node, before_work):
    with supervised(RecordOptions("plain", profile=False)):
        training = OnDevice(node)
        for _ in range(3):
            for step, _ in enumerate(training.loader):
                if before_work and step == 8:
                    break
                training.learn()
                if not before_work and step == 7:
                    break
            with torch.no_grad():
                for step, _ in enumerate(training.validation):
                    node.compute(5)
                    if step == 1:
                        break
    summary = only_summary()
    times_s = [period.time_s for period in summary.periods]
    # The device is waited for after an epoch's first step, so two fetches are not hidden.
    assert times_s[1:] == approx([8.5, 8.5], **CLOSELY)
    assert summary.sections[0].total_s == approx(3 * 10.25, **CLOSELY)
