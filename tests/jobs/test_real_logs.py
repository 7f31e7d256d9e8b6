"""The output of real DeepSpeed and Trainer jobs on two gloo ranks, whose steps sleep for 0.1 s."""

import json
import os
import sys
from pathlib import Path

import pytest
from pytest import approx

from scalability_report import Study
from tests.support.processes import torchrun, write_script

pytestmark = pytest.mark.integration

MODEL = """
    import time, torch

    class Sleeper(torch.nn.Linear):
        def forward(self, x, labels=None):
            time.sleep(0.05)
            return {"loss": super().forward(x).square().mean()}
"""


def launch(source, name):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For ninja.
    done = torchrun(2, write_script(MODEL + source), PATH=path, DS_ACCELERATOR="cpu")
    Path(name).parent.mkdir()
    Path(name).write_text(done.stderr + done.stdout)


def test_deepspeeds_output_gives_its_size_batch_and_step_time():
    source = """
    import deepspeed, logging
    deepspeed.utils.logger.setLevel(logging.INFO)
    for handler in deepspeed.utils.logger.handlers:
        handler.setLevel(logging.INFO)
    model = Sleeper(8, 8)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2,
              "zero_optimization": {"stage": 1}, "steps_per_print": 2, "dump_state": True}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for _ in range(32):
        engine.backward(engine(torch.randn(4, 8))["loss"])
        engine.step()
    """
    launch(source, "logs/job.out")
    (point,) = Study.from_files("logs").summary().itertuples()
    assert (point.strategy, point.world_size, point.global_batch_size) == ("deepspeed", 2, 16)
    assert (point.zero, point.micro_batch, point.accumulation) == (1, 4, 2)
    assert 0.1 < point.step_time_s < 0.5


def test_the_trainers_output_and_its_state_are_one_run():
    source = """
    import transformers
    data = [{"x": torch.randn(8), "labels": 0} for _ in range(96)]
    arguments = transformers.TrainingArguments(
        "logs_saved", per_device_train_batch_size=4, gradient_accumulation_steps=2, use_cpu=True,
        num_train_epochs=2, logging_steps=3, eval_strategy="epoch", save_strategy="no",
        log_level="info", report_to=[], ddp_backend="gloo")
    trainer = transformers.Trainer(Sleeper(8, 8), arguments, None, data, data[:8])
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_state()
    """
    launch(source, "logs/job.out")
    state = json.loads(Path("logs_saved/trainer_state.json").read_text())["log_history"]
    for paths, settings in ((["logs", "logs_saved"], None), (["logs_saved"], "gpus=2")):
        study = Study.from_files(paths, settings=settings)
        (point,) = study.summary().itertuples()
        assert (point.strategy, point.world_size, point.runs) == ("transformers", 2, 1)
        assert point.samples_per_s == approx(state[-1]["train_samples_per_second"], rel=0.02)
        (run,) = study._results.records.runs
        losses = [entry["eval_loss"] for entry in state if "eval_loss" in entry]
        assert [score.value for score in run.quality.scores["eval_loss"]] == approx(
            losses, rel=1e-3
        )
