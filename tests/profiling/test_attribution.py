"""The arithmetic of who waited for whom, on synthetic arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared.attribution import calls, repeats
from scalability_profiling.shared.attribution.replay import Program, felt_share
from scalability_profiling.shared.attribution.stragglers import find_stragglers

seeds = st.integers(0, 2**32)


def stragglers(work_s):
    return find_stragglers(work_s, work_s.max(axis=0), np.ones(work_s.shape[1]))


def named(work_s):
    return sorted(one.rank for one in stragglers(work_s))


def healthy(draw, ranks, steps):
    """GPUs within 2 % of each other, which vary by 3 % from step to step."""
    return draw.uniform(0.99, 1.01, (ranks, 1)) * draw.normal(1, 0.03, (ranks, steps))


@given(seeds, st.integers(2, 64), st.integers(12, 200))
def test_healthy_ranks_are_not_named(seed, ranks, steps):
    assert named(healthy(np.random.default_rng(seed), ranks, steps)) == []


@given(seeds, st.integers(2, 64), st.floats(0, 0.75), st.floats(1.25, 4))
def test_up_to_three_quarters_of_the_ranks_are_named_exactly(seed, ranks, share, factor):
    draw = np.random.default_rng(seed)
    work_s, slow = healthy(draw, ranks, 60), draw.permutation(ranks)[: max(int(share * ranks), 1)]
    work_s[slow] *= factor
    assert named(work_s) == sorted(slow)


@given(seeds, st.integers(2, 16), st.sampled_from([1, 3, 20]), st.floats(1.2, 4))
def test_ranks_that_take_turns_are_not_named(seed, ranks, turn, factor):
    work_s = healthy(np.random.default_rng(seed), ranks, 2 * ranks * turn)
    steps = np.arange(work_s.shape[1])
    work_s[steps // turn % ranks, steps] *= factor
    assert named(work_s) == []


@given(seeds, st.integers(2, 12), st.integers(1, 60))
def test_whatever_the_work_some_ranks_are_left_to_have_waited(seed, ranks, steps):
    draw = np.random.default_rng(seed)
    work_s = draw.lognormal(0, 0.5, (ranks, 1)) * draw.lognormal(0, draw.random(), (ranks, steps))
    assert len(named(work_s)) <= 0.75 * ranks


@given(seeds, st.integers(2, 32), st.integers(0, 270))
def test_a_rank_that_is_slow_for_a_tenth_of_the_run_is_named_with_its_steps(seed, ranks, first):
    work_s = healthy(np.random.default_rng(seed), ranks, 300)
    work_s[ranks - 1, first : first + 30] *= 1.5
    (found,) = stragglers(work_s)
    assert found.rank == ranks - 1
    assert (found.during.start, found.during.stop) == approx((first, first + 30), abs=4)


def test_ranks_that_are_slow_by_different_amounts_are_all_named():
    work_s = healthy(np.random.default_rng(0), 8, 50) * np.c_[[1, 2.5, 1, 1, 1.4, 1, 1, 1]]
    assert named(work_s) == [1, 4]


def test_one_long_stall_names_no_one_and_hides_no_straggler():
    work_s = healthy(np.random.default_rng(0), 8, 50)
    work_s[3, 20] = 300
    assert named(work_s) == []
    work_s[5] *= 1.3
    assert named(work_s) == [5]


def test_a_rank_that_alone_stalls_again_and_again_is_named():
    work_s = healthy(np.random.default_rng(0), 8, 300)
    work_s[3, ::40] = 20
    assert named(work_s) == [3]


def test_runs_that_blame_every_rank_between_them_blame_none():
    assert repeats.across_runs([({0}, 1.0), ({1}, 1.0)], 2) is None
    blame = repeats.across_runs([({1}, 3.0), ((), 0.0), ({5}, 3.0)], 8)
    assert (blame.ranks, blame.cost_s, blame.affected_runs, blame.alike) == ((1, 5), 2, 2, False)


@given(st.lists(st.tuples(st.integers(-50, 200), st.integers(0, 60)), max_size=12))
def test_overlapping_calls_count_once(spans):
    starts, lengths = np.array(spans, dtype=int).reshape(-1, 2).T
    painted = {tick for start, length in spans for tick in range(start, start + length)}
    assert calls.fresh_ns(starts, lengths.astype(float)).sum() == len(painted)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 60)), max_size=12))
def test_queued_calls_start_when_they_are_issued_or_the_last_has_ended(spans):
    gaps, lengths = np.array(spans, dtype=int).reshape(-1, 2).T
    expected, free = [], 0
    for issued, length in zip(gaps.cumsum(), lengths, strict=True):
        expected.append(max(issued, free))
        free = expected[-1] + length
    assert calls.one_after_another(gaps.cumsum(), lengths.astype(float)).tolist() == expected


def test_calls_that_queue_share_the_time_that_their_group_was_busy():
    ends, durations = np.array([[100.0, 200, 300, 400, 970], [100, 200, 300, 400, 70]])
    shared = calls.shared_transfers_ns(ends, durations, np.full(5, 8), np.zeros(5, dtype=int))
    assert shared.tolist() == [100, 100, 100, 100, 70]


def test_calls_that_stand_for_others_are_spread_over_the_steps_after_them():
    kept = np.array([2.0, 2, 0, 0, 2, 2, 0, 0])
    held_s = np.array([[2.0, 2, 0, 0, 6, 6, 0, 0]])
    assert calls.spread_evenly(held_s, kept, np.ones(8, bool), 4).tolist() == [[1] * 4 + [3] * 4]


@pytest.mark.parametrize(("peer_work", "felt"), [(10, 1), (15, 0.5), (20, 0)])
def test_a_replay_saves_only_what_no_peer_needed_anyway(peer_work, felt):
    """Rank 0 works for 20 before each call, and would need 10."""

    def program(work):
        starts = np.array([0, work + 1, 21 + work + 1])
        return Program(starts, np.array([1.0, 21 - work, 21 - work]), np.arange(3), np.ones(3))

    assert felt_share([program(20), program(peer_work)], {0: 0.5}) == approx(felt)


def test_calls_that_would_deadlock_are_not_replayed():
    def program(*matches):
        return Program(np.array([0, 10]), np.ones(2), np.array(matches), np.ones(2))

    assert felt_share([program(0, 1), program(1, 0)], {0: 0.5}) is None
