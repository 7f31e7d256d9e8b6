"""Checkpoints are sections, whoever writes them. On a fake clock, each write takes 7 s."""

import importlib
import inspect
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pytest import approx
from safetensors.torch import save_file

from scalability_profiling.integrations import checkpoints
from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from tests.support import frameworks
from tests.support.plain_loops import epochs, record_script
from tests.support.recording import only_summary

pytestmark = pytest.mark.filterwarnings("ignore")


def saves():
    (section,) = (s for s in only_summary().sections if s.name == "checkpoint")
    return section.calls, approx(section.total_s)


class Slow:
    """Takes 7 s to pickle, or to give its state."""

    def __init__(self, clock):
        self.clock = clock

    def __reduce__(self):
        self.clock.sleep(7)
        return int, ()

    def state_dict(self):
        self.clock.sleep(7)
        return {"weight": torch.ones(1)}

    def load_state_dict(self, state): ...


class SlowTensors(dict):
    def __init__(self, clock):
        super().__init__(weight=torch.ones(1))
        self.waits = [lambda: clock.sleep(7)]

    def items(self):
        while self.waits:
            self.waits.pop()()
        return super().items()


@pytest.mark.parametrize(
    "write",
    [
        lambda clock: torch.save(Slow(clock), "file"),
        lambda clock: dcp.save({"model": Slow(clock)}, checkpoint_id="folder"),
        lambda clock: dcp.async_save({"model": Slow(clock)}, checkpoint_id="folder").result(),
        lambda clock: save_file(SlowTensors(clock), "file"),
    ],
)
def test_a_plain_loops_checkpoints_are_apart_from_its_steps(clock, write):
    def script(training):
        for _ in range(2):
            for step, _ in enumerate(training.loader):
                training.learn()
                if step == 5:
                    write(clock)

    record_script(clock, script)
    assert (epochs(), saves()) == ([(15, 12)] * 2, (2, 14))


def test_a_patched_writer_keeps_its_signature_and_pickles(clock):
    record_script(clock, lambda training: None)
    for writer in (torch.save, dcp.save, dcp.async_save, save_file):
        assert pickle.loads(pickle.dumps(writer)) is writer
    assert list(inspect.signature(save_file).parameters)[:2] == ["tensors", "filename"]


def test_every_listed_writer_exists():
    for name, paths in checkpoints._WRITERS.items():
        if not name.startswith("deepspeed"):  # It is slow to import; a real job tests it.
            for path in paths:
                owner = importlib.import_module(name)
                for part in path.split("."):
                    owner = getattr(owner, part)


@pytest.mark.parametrize(
    ("trigger", "calls"),
    [
        ({}, 3),
        ({"save_on_train_epoch_end": False}, 3),
        ({"monitor": "step", "mode": "max"}, 3),
        ({"every_n_train_steps": 4}, 4),
        ({"save_last": True}, 6),
    ],
)
def test_lightnings_checkpoints_last_as_long_as_their_writing(clock, trigger, calls):
    from lightning.pytorch.callbacks import Callback, ModelCheckpoint

    from scalability_profiling.integrations.lightning import ScalabilityCallback

    class SlowState(Callback):
        def state_dict(self):
            return {"slow": Slow(clock)}

        def on_train_batch_start(self, trainer, module, *_):
            module.log("step", float(trainer.global_step))

        def on_validation_epoch_end(self, trainer, module):
            if not trainer.sanity_checking and trainer.current_epoch == 0:
                trainer.save_checkpoint("by-hand.ckpt")

    ours = ScalabilityCallback("own", profile=False)
    frameworks.lightning(clock, callbacks=[ours, SlowState(), ModelCheckpoint("out", **trigger)])
    assert (epochs(), saves()) == ([(15, 6)] * 3, (calls + 1, 7 * (calls + 1)))


@pytest.mark.parametrize(("strategy", "calls"), [("steps", 3), ("epoch", 3)])
def test_a_trainers_files_are_one_checkpoint(clock, monkeypatch, strategy, calls):
    from transformers import Trainer

    monkeypatch.setattr(Trainer, "_save_rng_state", lambda *_: torch.save(Slow(clock), "rng"))
    with supervised(RecordOptions("trainer", profile=False)):
        frameworks.transformers(clock, save_strategy=strategy)
    assert (epochs(), saves()) == ([(15, 6)] * 3, (calls, 7 * calls))
