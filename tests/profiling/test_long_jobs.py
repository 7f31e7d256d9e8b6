"""A long job's spool is thinned out. Its totals must not change, nor much what is found in it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import make_table
from scalability_profiling.shared.job.merged_steps import count_steps, recut, step_counts
from scalability_profiling.shared.job.summary import summarise_job
from scalability_profiling.shared.spool import thinning, write_interval_s
from scalability_profiling.shared.spool.reader import JobReader
from scalability_report import Study
from scalability_report.analysis.breakdown import breakdown_of
from scalability_report.diagnosis import diagnose
from tests.support.long_jobs import CHECKPOINT_NS, STALL_NS, LongJob
from tests.support.recording import as_rank, only_job, only_summary

WHOLE, NEVER = 2**11, 2**30
COLUMNS = list(schema.TABLES["steps"])


@pytest.fixture(scope="module", params=[None, 8000, 400], ids=["steps", "epochs", "short epochs"])
def written(request, tmp_path_factory):
    """The job, and its spool with all steps and with thinned ones."""
    job, folder = LongJob(epoch_steps=request.param), tmp_path_factory.mktemp("long")
    return job, job.write(folder / "all" / "job", NEVER), job.write(folder / "few" / "job", WHOLE)


def summary_of(folder):
    return summarise_job(JobReader(folder).read())


def test_times_and_totals_are_those_of_all_steps(written):
    job, *folders = written
    whole, thinned = map(summary_of, folders)
    for ours, theirs in (
        zip(thinned.periods, whole.periods, strict=True)
        if job.epoch_steps
        else [(thinned.settled, whole.settled)]
    ):
        assert (ours.number, ours.steps) == (theirs.number, theirs.steps)
        assert ours.data_loading_s == approx(theirs.data_loading_s, rel=1e-6)
        # A checkpoint's step may differ by the work that its waiting hid.
        assert ours.time_s == approx(theirs.time_s, abs=0.005 if job.epoch_steps else 1e-6)
    wall = thinned.account.wall
    assert wall.checkpoint == approx(6 * CHECKPOINT_NS / 1e9)
    assert wall.training + wall.warmup + wall.checkpoint == approx(job.length.sum() / 1e9)
    assert thinned.account.course.samples.sum() == approx(8 * job.steps)


def test_the_split_into_causes_is_nearly_that_of_all_steps(written):
    _, *folders = written
    whole, thinned = map(Study.from_spool, folders)
    ours, theirs = (breakdown_of(s.results.series[0].points[0]) for s in (thinned, whole))
    assert ours == approx(theirs, abs=0.02 * sum(theirs.values()))
    assert "Times and totals cover all 48,000 steps" in " ".join(thinned.warnings)
    assert "Times and totals" not in " ".join(whole.warnings)


def test_a_rank_that_becomes_slow_late_is_named_with_its_cost(written):
    job, _, folder = written
    cost_s = 60  # It works 64 s more, of which the others' slow batches hide up to 10.
    found = diagnose(folder).to_dict()
    assert [(one["rank"], one["lost_s"]) for one in found["slow_ranks"]] == [
        (2, approx(cost_s, abs=10))
    ]
    assert found["slow_ranks"][0]["from_s"] == approx(job.start[job.steps * 2 // 3] / 1e9, rel=0.08)
    assert job.stalled_step in found["steps"]["outliers"]


def test_a_killed_job_keeps_its_long_step_and_its_latest_ones(tmp_path):
    job = LongJob(ranks=3)
    rank = JobReader(job.write(tmp_path / "job", WHOLE, until=40_001)).read().ranks[1]
    steps = rank.tables["steps"]
    assert count_steps(rank) == 40_001 and len(steps["epoch"]) < 3 * WHOLE
    assert steps["duration_ns"][-16:].tolist() == job.length[40_001 - 16 : 40_001].tolist()
    assert steps["fetch_ns"][step_counts(steps) == 1].max() == STALL_NS
    assert steps["fetch_ns"].sum() == job.fetch[1, :40_001].sum()


def test_a_rank_without_a_loader_borrows_the_epochs_of_a_thinned_peer(tmp_path):
    job = LongJob(steps=24_000, epoch_steps=3000)
    periods = summary_of(job.write(tmp_path / "job", WHOLE, no_epochs=[3])).periods
    trained_s = (job.length - job.paused[0]).reshape(8, -1).sum(axis=1) / 1e9
    assert [period.time_s for period in periods] == approx(trained_s.tolist(), rel=1e-3)
    assert {period.steps for period in periods} == {3000}


def test_a_real_loop_of_empty_steps_leaves_a_small_spool_with_exact_totals(clock):
    with as_rank() as recorder:
        for _ in recorder.epochs(3):
            for _ in recorder.steps(range(40_000)):
                clock.sleep(1e-4)
    assert [(p.steps, p.time_s) for p in only_summary().periods] == [(40_000, approx(4))] * 3
    assert len(only_job().ranks[0].tables["steps"]["epoch"]) < 25_000
    assert only_job().format_version == schema.THINNED_FORMAT


def test_a_short_job_stays_in_the_format_that_earlier_releases_read(clock):
    with as_rank() as recorder:
        for _ in recorder.steps(range(1000)):
            clock.sleep(1)
    assert only_job().format_version == schema.WHOLE_FORMAT


def thin(rows, chunks, whole):
    thinner, final, latest = thinning.Thinner(whole), [], []
    for chunk in filter(len, np.split(np.array(rows), sorted(chunks))):
        record = thinner.thin({"steps": dict(zip(COLUMNS, chunk.T.tolist(), strict=True))})
        final += zip(*record.get("steps", {}).values(), strict=True)
        latest = list(zip(*record.get(schema.LATEST_STEPS, {}).values(), strict=True))
    return make_table("steps", dict(zip(COLUMNS, zip(*final, *latest, strict=True), strict=True)))


@given(st.integers(0, 99), st.integers(1, 3000), st.lists(st.integers(0, 3000), max_size=20))
def test_thinning_and_cutting_anew_lose_no_step_and_no_time(seed, count, chunks):
    random = np.random.default_rng(seed)
    lengths = (1000 * random.pareto(2, count)).astype(int) + 100
    epochs, fetches = np.cumsum(random.random(count) < 0.003), random.integers(0, 100, count)
    flags = schema.STEP_PROFILED * (random.random(count) < 0.01)
    rows = np.column_stack([epochs, np.cumsum(lengths) - lengths, lengths, fetches, fetches, flags])
    table = thin(rows, chunks, whole=128)
    for values, column in ((lengths, table["duration_ns"]), (fetches, table["stall_ns"])):
        assert np.bincount(table["epoch"], column).tolist() == np.bincount(epochs, values).tolist()
    assert np.repeat(table["epoch"], step_counts(table)).tolist() == epochs.tolist()
    assert np.count_nonzero(table["flags"] & schema.STEP_PROFILED) == np.count_nonzero(flags)
    stops = np.unique([*random.integers(1, count + 1, 30), count])
    other = recut(table, stops)
    assert np.cumsum(step_counts(other)).tolist() == stops.tolist()
    assert (other["duration_ns"].sum(), other["fetch_ns"].sum()) == (lengths.sum(), fetches.sum())


def test_the_sample_is_fair_to_a_step_that_recurs_at_a_power_of_two():
    sample = np.array([*thinning.sampled_steps(2**20, 2**24, 2**14)])
    assert len(sample) == 4 * 2**11
    assert np.mean(sample % 64 == 0) == approx(1 / 64, rel=0.25)


def test_merged_readings_keep_the_energy_of_a_gpu_without_a_counter(clock, monkeypatch):
    monkeypatch.setattr("scalability_profiling.shared.spool.writer.FLUSH_INTERVAL_S", 1e6)
    watts = np.random.default_rng(0).uniform(100, 500, 30_000)
    with as_rank() as recorder:
        spool = recorder._trial.session.spool
        spool.describe(gpus=[{"uuid": "GPU-0", "model": "Synthetic"}])
        for _ in recorder.epochs(2):
            for _ in recorder.steps(range(150)):
                for _ in range(100):
                    clock.sleep(1)
                    power_w = watts[spool.now_ns() // 10**9 - 1]
                    spool.add(
                        ("gpu_samples", "GPU-0", spool.now_ns(), None, power_w, 50, 60, 9, 1, 0)
                    )
                spool.flush()
    last = only_summary().periods[1]
    assert last.full_energy_wh == approx(watts[15_000:].sum() / 3600, rel=2e-3)
    assert last.readings["coverage"] == approx(1, abs=1e-3)
    assert len(only_job().ranks[0].tables["gpu_samples"]["uuid"]) < 5000


def test_at_most_1024_ranks_list_their_operators():
    for size, listing in ((1024, 1024), (100_000, 1021)):
        assert sum(thinning.keeps_operators(rank, size) for rank in range(size)) == listing


def test_ranks_write_less_often_in_an_old_or_large_job():
    assert write_interval_s(600, 64) == 1
    assert write_interval_s(10_000, 64) == write_interval_s(1, 10_000) == 10
    assert write_interval_s(86_400, 64) == write_interval_s(1, 100_000) == 60
