"""Quality figures, from `recorder.log` and from the frameworks, on a fake clock."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from scalability_profiling.integrations.script import supervised
from scalability_profiling.outside.publisher.entries import job_metrics
from scalability_profiling.recording.supervision import RecordOptions
from scalability_profiling.shared.job.quality import Score
from scalability_report.sources.spool import read_spool
from tests.support import frameworks
from tests.support.recording import SPOOL, as_rank, only_job, only_summary


def only_run():
    (run,) = read_spool(SPOOL, None, None).runs
    return run


def test_a_score_has_the_time_since_the_first_step_and_all_replicas_samples(clock):
    for rank in range(2):
        with as_rank(rank, 2, samples_per_step=8) as recorder:
            clock.sleep(50)
            for epoch in recorder.epochs(2):
                for _ in recorder.steps(range(5)):
                    clock.sleep(1)
                with recorder.section("val"):
                    clock.sleep(3)
                if rank == 1:
                    recorder.log("val_loss", 4 - epoch)
    assert only_run().quality.scores == {"val_loss": (Score(4, 8, 40), Score(3, 16, 80))}


def test_a_short_last_batch_counts_for_what_it_holds(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(DataLoader(range(10), batch_size=4)):
                clock.sleep(1)
                recorder.log("loss", 1)
    assert [s.samples for s in only_run().quality.scores["loss"]] == [4, 8, 10, 14, 18, 20]


def test_the_recorders_own_work_is_left_out(clock, monkeypatch):
    survey = "scalability_profiling.recording.training.TrainingWatch.survey"
    monkeypatch.setattr(survey, lambda self: clock.sleep(100))
    with as_rank() as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(range(5)):
                clock.sleep(1)
        recorder.log("loss", 1)
    run = only_run()
    assert (run.quality.scores["loss"][0].time_s, run.wall.training) == (10, 10)
    assert run.wall.other >= 100


def test_any_single_number_is_taken_and_anything_else_is_a_warning(clock):
    good = [1, np.float32(2), np.array([3.0]), torch.tensor(4.0, requires_grad=True)]
    with as_rank() as recorder:
        for value in recorder.steps([*good, None, torch.ones(2), float("nan")]):
            clock.sleep(1)
            recorder.log("loss", value)
    run = only_run()
    assert [score.value for score in run.quality.scores["loss"]] == [1, 2, 3, 4]
    assert any("could not be read as one number" in text for text in run.warnings)
    assert any("not finite" in text for text in run.warnings)


def test_a_value_in_every_step_is_thinned_out_but_keeps_its_extremes(clock):
    with as_rank() as recorder:
        for step in recorder.steps(range(20_001)):
            clock.sleep(1)
            recorder.log("loss", 0.5 if step == 15_003 else 30_000 - step)
    scores = only_run().quality.scores["loss"]
    assert len(scores) < 2500
    assert Score(0.5, 15_004, None) in scores
    assert scores[-1].value == 10_000
    assert next(s.time_s for s in scores if s.value <= 18_000) == approx(12_001, rel=0.005)


def test_a_tensor_on_the_gpu_is_read_without_waiting(node):
    def to(device, *, non_blocking):
        assert (device, non_blocking) == ("cpu", True)
        return torch.tensor(2.5)

    loss = SimpleNamespace(device=torch.device("cuda", 1), is_cuda=True, to=to)
    loss.detach, loss.item = lambda: loss, lambda: pytest.fail("it waited for the GPU")
    with as_rank() as recorder:
        for _ in recorder.steps(range(5)):
            node.allocate(1024)
            recorder.log("loss", loss)
    assert only_job().ranks[0].tables["scores"]["value"].tolist() == [2.5] * 5


def test_figures_become_metrics_and_never_replace_ours(clock):
    with as_rank() as recorder:
        for step in recorder.steps(range(100, 102)):
            clock.sleep(1)
            recorder.log("val_loss", step)
            recorder.log("step_time_s", 7)
    points = {(p.key, p.step): p.value for p in job_metrics(only_job(), only_summary())}
    assert (points["val_loss", 101], points["val_loss", 102]) == (100, 101)
    assert points["user.step_time_s", 101] == 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("framework", "options", "validation", "training"),
    [
        ("lightning", {"log_every_n_steps": 3}, "val_loss", "train_loss"),
        ("transformers", {"logging_steps": 3}, "eval_loss", "loss"),
    ],
)
def test_what_a_framework_logs_is_taken(clock, framework, options, validation, training):
    with supervised(RecordOptions("quality", profile=False)):
        getattr(frameworks, framework)(clock, **options)
    scores = only_run().quality.scores
    assert scores.keys() == {validation, training}
    assert [(s.time_s, s.samples) for s in scores[validation]] == [
        (approx(45 * epoch), 48 * epoch) for epoch in (1, 2, 3)
    ]
    assert [s.samples for s in scores[training]] == [24, 48, 72, 96, 120, 144]
