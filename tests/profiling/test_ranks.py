"""Putting ranks together."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared.attribution.pauses import waiting_for_pauses
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from tests.support.recording import SPOOL, as_rank, only_summary, record_job


def test_the_slowest_rank_sets_the_time(clock):
    for rank, step_s in enumerate([1, 3, 2]):
        with as_rank(rank, 3) as recorder:
            for _ in recorder.epochs(2):
                for _ in recorder.steps(range(4)):
                    clock.sleep(step_s)
    assert [period.time_s for period in only_summary().periods] == approx([12, 12])


@pytest.mark.parametrize("waits", ["at a barrier", "in the next epoch", "never"])
def test_waiting_for_a_peers_section_is_not_training(clock, waits):
    step_s = [1, 1.5 if waits == "never" else 1]
    for rank in range(2):
        with as_rank(rank, 2) as recorder:
            for epoch in recorder.epochs(3):
                for step in recorder.steps(range(8)):
                    held_up = rank and epoch and not step and waits == "in the next epoch"
                    clock.sleep(step_s[rank] + (20 if held_up else 0))
                if rank == 0:
                    with recorder.section("checkpoint"):
                        clock.sleep(20)
                elif waits == "at a barrier":
                    clock.sleep(20)
    assert [period.time_s for period in only_summary().periods] == approx([8 * max(step_s)] * 3)


@given(st.data(), st.integers(2, 5), st.sampled_from([1, 4]))
def test_a_synchronous_job_takes_as_long_as_it_would_without_pauses(data, ranks, meet_every):
    """Simulate ranks that meet in a collective, and pause after it at random."""
    steps, step_ns = 24, 10**7
    pause = st.sampled_from([0] * 6 + [10**6, 10**8, 10**9])
    paused = np.array([[data.draw(pause) for _ in range(steps)] for _ in range(ranks)])
    now, net = np.zeros(ranks, dtype=np.int64), np.zeros((ranks, steps), dtype=np.int64)
    for step in range(steps):
        done = np.full(ranks, now.max() + step_ns) if step % meet_every == 0 else now + step_ns
        net[:, step] = done - now
        now = done + paused[:, step]
    waited = waiting_for_pauses(net, paused, np.ones(steps, dtype=bool), [slice(0, steps)])
    assert (net - waited == step_ns).all()


def test_launches_with_the_same_variables_are_different_jobs(clock, monkeypatch):
    record_job(clock, world_size=2)
    record_job(clock, world_size=2)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    record_job(clock, world_size=2)
    record_job(clock, world_size=2)
    assert [list(JobReader(job).read().ranks) for job in find_jobs(SPOOL)] == [[0, 1]] * 4


def test_nodes_without_a_shared_spool_agree_through_the_launcher(clock, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    for rank in range(2):
        monkeypatch.setenv("SCALABILITY_SPOOL", f"node{rank}")
        with as_rank(rank, 2):
            pass
    assert find_jobs(tmp_path / "node0")[0].name == find_jobs(tmp_path / "node1")[0].name


def test_missing_ranks_are_named(clock):
    with as_rank(0, 4) as recorder:
        for _ in recorder.epochs(2):
            clock.sleep(1)
    assert "Ranks 1-3 of 4 left no times" in only_summary().warnings[0]
