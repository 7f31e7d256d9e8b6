"""Slow ranks, layouts and step patterns, on synthetic logs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared.attribution.arrays import quantile
from scalability_report import diagnose
from scalability_report.diagnosis import Diagnosis
from scalability_report.diagnosis.examination import examine
from scalability_report.diagnosis.layout.config import Stated
from scalability_report.diagnosis.layout.topology import DP, PP, TP, RankGrid
from tests.support.simulator import Scenario, like_the_real_log, simulate


def judged(scenario):
    job = simulate(scenario)
    return job, Diagnosis(examine([job.evidence()], Stated())).to_dict()


def blocking_job(work_s, offsets_s=0.0, skipped=()):
    """Ranks × steps of work. A step has two all-reduces, which hold every rank."""
    draw, now, lines = np.random.default_rng(0), 0.0, [[] for _ in work_s]
    count = 0
    for step, own_s in enumerate(np.transpose(work_s)):
        for share, size in ((0.7, 4096), (0.3, 1 << 20)):
            if step in skipped and size == 4096:
                now += share * own_s.max()
                continue
            arrivals = now + share * own_s * draw.normal(1, 0.005, len(own_s))
            for rank, at in enumerate(1.7e9 + arrivals + offsets_s):
                lines[rank].append(
                    f"[save_count 1] [{at:.6f}000] [Rank {rank}] Fun AllReduce Data {size} "
                    f"stream 0x7f{rank}0 opCount {count}\n"
                )
            now, count = arrivals.max(), count + 1
    Path("logs").mkdir(exist_ok=True)
    for rank, own in enumerate(lines):
        Path(f"logs/rank_{rank}.log").write_text("".join(own))
    return diagnose("logs").to_dict()


def test_a_gpu_that_is_slow_for_a_while_is_named_with_its_time_and_cost():
    job, found = judged(like_the_real_log(0, slow=True))
    (slow,) = found["slow_ranks"]
    assert (slow["rank"], found["hang"]) == (job.culprit, None)
    assert found["layout"] == {"tp": 2, "pp": 4, "dp": 1}
    assert (slow["from_s"], slow["until_s"]) == approx((job.slow_from_s, job.slow_until_s), abs=2)
    assert slow["lost_s"] == approx(job.lost_s, rel=0.1)
    assert found["steps"]["median_s"] == approx(np.median(job.step_times_s), rel=0.01)


def test_a_rank_that_is_mostly_last_by_a_hair_is_not_slow():
    _, found = judged(like_the_real_log(0, slow=False))
    assert max(rank["groups"]["TP"]["share_last"] for rank in found["ranks"]) > 0.7
    assert (found["slow_ranks"], found["hang"]) == ([], None)


@pytest.mark.parametrize("sizes", [(2, 2, 4), (4, 1, 4), (1, 4, 3), (8, 2, 1), (1, 1, 12)])
@pytest.mark.parametrize("part", ["gpu", "host"])
@pytest.mark.parametrize("build", [{}, {"group_hash": True}])
def test_the_cause_is_named_and_not_those_it_delays(sizes, part, build):
    scenario = Scenario(*sizes, steps=24, fault="slow", rank=9, part=part, slow_factor=2.5, gaps=0)
    _, found = judged(replace(scenario, clock_offset_s=90, **build))
    assert [slow["rank"] for slow in found["slow_ranks"]] == [9]
    assert tuple(found["layout"].values()) == sizes
    assert judged(replace(scenario, fault="none", clock_offset_s=0.02))[1]["slow_ranks"] == []


def test_a_rank_that_is_slow_throughout_costs_what_its_peers_wait():
    work_s = np.full((8, 50), 0.1)
    work_s[5] = 0.15
    (slow,) = blocking_job(work_s)["slow_ranks"]
    assert (slow["rank"], slow["lost_s"]) == (5, approx(50 * 0.05, rel=0.15))


def test_two_slow_ranks_do_not_hide_each_other():
    work_s = np.full((16, 50), 0.1)
    work_s[[3, 12], 20:35] = 0.2
    slow = blocking_job(work_s)["slow_ranks"]
    assert sorted(one["rank"] for one in slow) == [3, 12]
    assert slow[0]["lost_s"] == approx(1.5, rel=0.1)


@pytest.mark.parametrize("offset_s", [0.004, 0.03, -2, 400])
def test_a_host_whose_clock_is_off_is_not_slow(offset_s):
    found = blocking_job(np.full((8, 50), 0.1), np.repeat([0, offset_s], 4))
    assert (found["slow_ranks"], found["slow_suspects"], found["hang"]) == ([], [], None)


def test_megatraces_tables_count_who_was_last_and_by_how_much():
    work_s = np.full((4, 41), 0.1)
    work_s[2, 10:20] = 0.3
    cells = [rank["groups"]["DP"] for rank in blocking_job(work_s)["ranks"]]
    assert sum(cell["times_last"] for cell in cells) == cells[0]["calls"]
    assert min(cell["times_last_above_least"] for cell in cells) == 0
    assert [cell["slow_s"] for cell in cells] == approx([0, 0, 2, 0], abs=0.03)


def test_outliers_and_missing_calls_are_reported_by_step():
    work_s = np.full((4, 60), 0.1)
    work_s[:, 20] = 0.5
    steps = blocking_job(work_s, skipped=[40])["steps"]
    (outlier,) = [step for step in steps["outliers"] if steps["time_s"][step] > 0.25]
    assert steps["start_s"][outlier] == approx(2.0, abs=0.15)
    assert (steps["median_s"], steps["drift"]) == (approx(0.1, rel=0.02), None)
    (missing,) = [step for period in steps["periods"] for step in period["missing_in"]]
    assert steps["start_s"][missing] == approx(4.4, abs=0.15)


def test_a_steady_drift_is_reported_and_blamed_on_no_rank():
    found = blocking_job(np.tile(np.linspace(0.1, 0.13, 100), (4, 1)))
    assert (found["steps"]["drift"], found["slow_ranks"]) == (approx(0.3, abs=0.03), [])


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 8), st.integers(0, 511))
def test_groups_follow_megatrons_order(tp, pp, dp, rank):
    layout = RankGrid(tp, pp, dp)
    rank %= layout.world_size
    place = {r: (r % tp, r // tp % dp, r // (tp * dp)) for r in range(layout.world_size)}
    for role, fixed in ((TP, (1, 2)), (DP, (0, 2)), (PP, (0, 1))):
        same = [r for r in place if all(place[r][i] == place[rank][i] for i in fixed)]
        assert list(layout.group(role, rank)) == same


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20), st.floats(0, 1))
def test_quantiles_pass_over_what_is_missing(values, share):
    padded = np.array([[np.nan, *values, np.nan]])
    assert quantile(padded, share, 1)[0] == approx(np.quantile(values, share), abs=1e-6)
