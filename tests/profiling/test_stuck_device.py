"""A script fails while its simulated GPU is stuck. Its traceback and status must not wait."""

import atexit
import contextlib
import importlib
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from scalability_profiling import CommsLogger, Recorder
from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from tests.support import frameworks
from tests.support.gpu.device import STUCK_S
from tests.support.plain_loops import Training
from tests.support.recording import as_rank, only_job, only_summary

#: On the simulated clock.
LONGEST_DELAY_S = 5


class Failure:
    """Leaves the device stuck, raises, and knows for how long the rank was held up since."""

    def __init__(self, node):
        self.node, self.raised_ns = node, None

    def __call__(self, error=ZeroDivisionError):
        self.node.compute(STUCK_S)
        self.raised_ns = self.node.now_ns
        raise error

    @property
    def delay_s(self):
        return (self.node.now_ns - self.raised_ns) / 1e9


@pytest.fixture
def fail(node):
    """Every test that takes this also asserts, as it ends, that the rank was not held up."""
    failure = Failure(node)
    yield failure
    assert failure.delay_s < LONGEST_DELAY_S


@pytest.fixture
def exit_python(monkeypatch):
    """Gives a function that does what Python does at exit, given the uncaught exception."""
    handlers = []
    monkeypatch.setattr(atexit, "register", lambda *call: handlers.append(call))

    def run(error):
        with (
            mock.patch.object(sys, "last_value", error, create=True),
            mock.patch.object(threading.main_thread(), "is_alive", return_value=False),
        ):
            for handler, *arguments in handlers[::-1]:
                if handler.__module__.startswith("scalability_profiling"):
                    handler(*arguments)

    return run


def train(recorder, node, at_step, then, where="step"):
    def loader():
        for step in range(40):
            if where == "fetch" and step == at_step:
                then()
            yield step

    for _ in recorder.epochs(2):
        for step in recorder.steps(loader()):
            node.compute(0.1)
            node.item()
            if where == "step" and step == at_step:
                then()
            if where == "section in a step" and step == at_step:
                with recorder.section("logging"):
                    then()
        if where == "epoch":
            then()
        with recorder.section("validation"):
            then()


@pytest.mark.parametrize("where", ["fetch", "step", "section in a step", "epoch", "section"])
def test_an_exception_leaves_a_recorders_loops_at_once(node, fail, where):
    with pytest.raises(ZeroDivisionError), as_rank() as recorder:
        train(recorder, node, 5, fail, where)
    assert only_job().status == "FAILED"
    assert len(only_job().ranks[0].tables["steps"]["flags"]) >= 5


def test_an_exception_leaves_a_loop_without_epochs_at_once(node, fail):
    with pytest.raises(KeyboardInterrupt), as_rank() as recorder:
        for _ in recorder.steps(range(9)):
            fail(KeyboardInterrupt)
    assert only_job().status == "KILLED"


def test_an_exception_leaves_the_profiled_steps_at_once(node, kineto, fail):
    with pytest.raises(ZeroDivisionError), as_rank(profile=True) as recorder:
        train(recorder, node, 12, fail)
    assert len(kineto.started_ns) == 1
    assert kineto.teardowns == ["0"]  # A teardown would make the next CUDA call wait.
    assert "the job failed" in only_job().info.profile_reason


def test_a_call_whose_peer_is_lost_is_recorded_as_unfinished(node, fabric, fail):
    def lose_peer():
        dist.all_reduce(node.tensor(1024))
        node.item()
        fabric.peers_lost = True
        dist.all_reduce(node.tensor(2048))
        fail()

    with pytest.raises(ZeroDivisionError), as_rank(0, 2, collectives="timed") as recorder:
        train(recorder, node, 5, lose_peer)
    (unfinished,) = only_job().info.collective_state.unfinished
    assert (unfinished[2], unfinished[4]) == (2, 2048)


def test_a_section_and_close_in_a_finally_block_do_not_wait(node, fail):
    recorder = Recorder("stuck", profile=False)
    with pytest.raises(ZeroDivisionError):
        try:
            train(recorder, node, 5, fail)
        finally:
            with recorder.section("checkpoint"):
                pass
            recorder.close()
    assert only_job().status == "FAILED"


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(1)], ids=repr)
def test_a_recorder_that_is_never_closed_does_not_hold_up_the_exit(node, fail, exit_python, error):
    with pytest.raises(type(error)):
        train(Recorder("stuck", profile=False), node, 5, lambda: fail(error))
    exit_python(None if isinstance(error, SystemExit) else error)
    assert only_job().has_ended


def test_a_clean_exit_over_a_stuck_device_says_what_is_left_out(node, fail):
    with pytest.raises(SystemExit), as_rank() as recorder:
        train(recorder, node, 5, lambda: fail(SystemExit(0)))
    assert only_job().status == "FINISHED"
    assert "Steps still queued" in only_job().info.notes[0]


def test_training_that_is_retried_in_a_handler_is_timed_in_full(node, fail):
    with pytest.raises(ZeroDivisionError), as_rank() as recorder:
        try:
            raise ZeroDivisionError
        except ZeroDivisionError:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(range(10)):
                    node.compute(0.1)
            assert node.current_stream(1).free_ns <= node.now_ns
        with recorder.section("validation"):
            fail()  # This exception may well get the address of the first.
    assert [period.time_s for period in only_summary().periods] == approx([1, 1], abs=0.001)


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(1)], ids=repr)
@pytest.mark.parametrize("where", ["step", "after the update", "validation"])
def test_an_exception_leaves_an_unchanged_script_at_once(node, fail, where, error):
    with pytest.raises(type(error)), supervised(RecordOptions("stuck", profile=False)):
        training = Training(node)
        training.epoch()
        for step, _ in enumerate(training.loader):
            if where == "step" and step == 5:
                fail(error)
            training.learn()
            if where == "after the update" and step == 5:
                fail(error)
        with torch.no_grad():
            for _ in training.validation:
                fail(error)
    assert only_job().status == "FAILED"
    whole_epochs = (only_job().ranks[0].tables["epochs"]["flags"] == 0).sum()
    assert whole_epochs == (2 if where == "validation" else 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_training", [True, False], ids=["training", "validation"])
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_an_exception_leaves_a_framework_at_once(node, fail, exit_python, framework, in_training):
    forward, steps = frameworks.Model.forward, []

    def failing(model, x, labels):
        steps.append(model.training)
        if steps.count(True) > 4 and model.training == in_training:
            fail()
        return forward(model, x, labels)

    # The frameworks themselves stay on the CPU.
    with (
        mock.patch.object(torch.cuda, "is_available", return_value=False),
        mock.patch.object(frameworks.Model, "forward", failing),
        pytest.raises(ZeroDivisionError) as caught,
    ):
        module = importlib.import_module(f"scalability_profiling.integrations.{framework}")
        callback = module.ScalabilityCallback("stuck", profile=False)
        getattr(frameworks, framework)(node, callbacks=[callback])
    exit_python(caught.value)  # Transformers tells its callbacks nothing.
    assert only_job().status == "FAILED"


def test_an_exception_leaves_a_comms_logger_at_once(node, fabric, fail, monkeypatch):
    monkeypatch.setattr("time.sleep", node.sleep)
    with pytest.raises(ZeroDivisionError), CommsLogger() as comms:
        dist.all_reduce(node.tensor(8))
        fabric.peers_lost = True
        dist.all_reduce(node.tensor(1024))
        fail()
    assert fail.delay_s == 0
    assert comms.comms_dict["all_reduce"][1024][:2] == [1, []]


def test_the_straggler_detector_reports_what_has_finished_without_waiting(node, gpu_detector, fail):
    with pytest.raises(ZeroDivisionError):
        try:
            with gpu_detector:
                node.compute(0.1)
            node.item()
            with gpu_detector:
                fail()
        finally:
            elapsed_ms = gpu_detector.elapsed()[0]
    assert elapsed_ms == approx(100, abs=0.1)


def test_a_device_that_has_failed_does_not_replace_the_scripts_exception(
    node, fabric, gpu_detector
):
    broken = RuntimeError("CUDA error: device-side assert triggered")
    with (
        contextlib.ExitStack() as patches,
        pytest.raises(ZeroDivisionError),
        as_rank(0, 2) as recorder,
        CommsLogger(),
    ):
        for _ in recorder.steps(range(3)):
            with gpu_detector:
                dist.all_reduce(node.tensor(1024))
                for owner, name in ((node, "touch"), (torch.cuda, "is_current_stream_capturing")):
                    patches.enter_context(mock.patch.object(owner, name, side_effect=broken))
                raise ZeroDivisionError
    assert only_job().status == "FAILED"
