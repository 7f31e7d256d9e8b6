"""The live publisher follows a large job by some of its ranks, and publishes all in the end."""

import shutil

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_profiling.outside.publisher import follow, sampling
from scalability_profiling.outside.publisher.uploads import Uploads
from scalability_profiling.shared.spool import rank_file
from scalability_profiling.shared.store.settings import configure_process
from scalability_report import Study
from tests.profiling.test_publication import runs_of, sync
from tests.support.long_jobs import LongJob
from tests.support.recording import SPOOL, as_rank


@pytest.fixture
def growing(tmp_path):
    """A job's folder, and a function that gives its files so much of their final length."""
    whole = LongJob(steps=4000, epoch_steps=500).write(tmp_path / "whole", 2**10)
    folder = shutil.copytree(whole, SPOOL / "long")

    def grow_to(share):
        for rank in range(4):
            content = rank_file(whole, rank).read_bytes()
            rank_file(folder, rank).write_bytes(content[: int(share * len(content))])

    return folder, grow_to


def test_ever_fewer_ranks_are_read_until_the_job_ends(growing, monkeypatch):
    folder, grow_to = growing
    monkeypatch.setattr(sampling, "MOST_ROWS", 2500)
    reader, followed = sampling.SampledReader(folder), []
    for share in (0.1, 0.4, 0.9, 1):
        grow_to(share)
        followed.append(list(reader.read().ranks))
    assert followed == [[0, 1, 2, 3], [0, 2], [0], [0, 1, 2, 3]]


def test_a_sampled_job_has_live_charts_all_its_tables_and_exact_figures(
    growing, store, monkeypatch
):
    folder, grow_to = growing
    configure_process()
    monkeypatch.setattr(sampling, "MOST_RANKS", 1)
    monkeypatch.setattr(follow, "ARTIFACT_INTERVAL_S", 0)
    grow_to(0.95)
    follower = follow._Follower(folder, store)
    assert follower._publish(follower._reader.read(), final=False)
    (run,) = runs_of(store, "long")
    client = MlflowClient(store)
    assert run.data.tags["scalability.followed_ranks"] == "1"
    assert len(client.get_metric_history(run.info.run_id, "epoch_time_s")) == 7
    stored = follow.Publication(follow.Writer(store), follower._reader.read())
    assert len(Uploads(stored.run).stored().ranks) == 4

    grow_to(1)
    follower.run()
    assert "already in" in sync(store)[0]
    history = client.get_metric_history(run.info.run_id, "data_loading_s")
    latest = {one.step: one.value for one in sorted(history, key=lambda one: one.timestamp)}
    (steady,) = Study.from_mlflow("long").results.runs
    assert [*latest.values()] == approx([epoch.data_loading_s for epoch in steady.run.epochs])
    assert runs_of(store, "long")[0].data.tags["scalability.format_version"] == "2"


def test_a_chart_of_many_epochs_has_few_points_and_the_last(clock, store):
    with as_rank() as recorder:
        for _ in recorder.epochs(2002):
            clock.sleep(1)
    sync()
    history = MlflowClient(store).get_metric_history(runs_of(store)[0].info.run_id, "epoch_time_s")
    steps = sorted(one.step for one in history)
    assert steps[:512] == list(range(512)) and steps[-1] == 2001 and len(steps) < 1100
