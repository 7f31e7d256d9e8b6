"""The real frameworks on one rank and a fake clock."""

import importlib

import pytest
from pytest import approx

from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from scalability_report import Study
from tests.support import frameworks
from tests.support.recording import SPOOL, only_job, only_summary

pytestmark = pytest.mark.filterwarnings("ignore")

ALL = ["plain", "accelerate", "lightning", "pytorch_lightning", "transformers"]
WITH_CALLBACKS = ["lightning", "pytorch_lightning", "transformers"]


def callback(framework, *arguments, **keywords):
    module = "scalability_profiling.integrations." + framework.removeprefix("pytorch_")
    return importlib.import_module(module).ScalabilityCallback(*arguments, **keywords)


def epochs():
    return [
        (approx(p.full_time_s), approx(p.fetch_s), p.steps, p.full_steps)
        for p in only_summary().periods
    ]


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("framework", ALL)
def test_the_same_training_gives_the_same_figures(clock, framework, within):
    with supervised(RecordOptions("same", profile=False)):
        getattr(frameworks, framework)(clock, within)
    summary = only_summary()
    assert epochs() == [(15, 3, 6, 6)] * 3
    assert (summary.facts.batch_size, summary.facts.samples_per_epoch) == (8, 48)
    validation = summary.sections[0]
    assert (validation.name, validation.calls) == ("validation", 6 if within else 3)
    assert validation.total_s == approx(30 * validation.calls)
    assert summary.warnings == []


@pytest.mark.parametrize(
    ("limit", "steps"), [({"max_epochs": 2}, 6), ({"max_steps": 10}, 4), ({"max_steps": 12}, 6)]
)
@pytest.mark.parametrize("framework", ALL)
def test_limits_end_every_framework_alike(clock, framework, limit, steps):
    with supervised(RecordOptions("same", profile=False, **limit)):
        getattr(frameworks, framework)(clock)
        pytest.fail("the script went on")
    whole, cut = only_summary().periods
    assert (whole.steps, cut.steps, cut.full_steps) == (6, steps, 6)
    # Accelerate fetches one batch ahead, so its last step fetches one fewer.
    assert cut.full_time_s == approx(15, abs=0.26)
    assert only_job().status == "FINISHED"


@pytest.mark.parametrize("framework", WITH_CALLBACKS)
def test_a_callback_records_without_the_command(clock, framework):
    own = callback(framework, "own", strategy="ddp", profile=False)
    getattr(frameworks, framework)(clock, callbacks=[own])
    assert epochs() == [(15, 3, 6, 6)] * 3
    assert (only_job().info.experiment, only_job().status) == ("own", "FINISHED")


@pytest.mark.parametrize("framework", WITH_CALLBACKS)
def test_a_scripts_own_callback_is_the_only_one(clock, framework):
    with supervised(RecordOptions("study", "ddp", max_epochs=1)):
        getattr(frameworks, framework)(clock, callbacks=[callback(framework)])
    info = only_job().info
    assert (info.experiment, info.strategy, len(epochs())) == ("study", "ddp", 1)


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_frameworks_own_step_limit_is_scaled_up(clock, framework):
    own = callback(framework, "own", profile=False)
    getattr(frameworks, framework)(clock, callbacks=[own], max_steps=10)
    assert Study.from_spool(SPOOL).summary().iloc[0].epoch_time_s == approx(15, abs=0.26)


def test_an_epoch_that_transformers_resumes_is_scaled_up(clock):
    frameworks.transformers(clock, max_steps=8)
    own = callback("transformers", "own", profile=False)
    frameworks.transformers(clock, callbacks=[own], resume=True)
    periods = only_summary().periods
    assert [(p.number, p.steps, p.full_steps) for p in periods] == [(1, 4, 6), (2, 6, 6)]


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_an_exception_fails_the_run(clock, framework, monkeypatch):
    monkeypatch.setattr(frameworks.Model, "forward", lambda self, x, labels: 1 / 0)
    options = {"num_sanity_val_steps": 0} if framework == "lightning" else {}
    with pytest.raises(ZeroDivisionError), supervised(RecordOptions("study")):
        getattr(frameworks, framework)(clock, **options)
    assert only_job().status == "FAILED"


@pytest.mark.parametrize("framework", WITH_CALLBACKS)
def test_a_callback_records_collectives_as_the_command_asks(clock, framework):
    with supervised(RecordOptions("off", profile=False, collectives=False)):
        getattr(frameworks, framework)(clock, callbacks=[callback(framework)])
    assert "--collectives off turned their capture off" in only_job().info.collectives_reason
