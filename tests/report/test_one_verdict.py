"""`report` and `diagnose` agree about a job, and say no more than they know. Jobs are synthetic."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, Rank, concatenate
from scalability_profiling.shared.job.tables import select
from scalability_report.diagnosis import Diagnosis
from scalability_report.diagnosis.examination import examine
from scalability_report.diagnosis.layout.config import Stated
from scalability_report.diagnosis.output.drawing import _lateness
from scalability_report.diagnosis.readers.recorded_job import evidence_of
from tests.support.lockstep import EPOCHS, as_run, lockstep_job
from tests.support.studies import make_run, make_study


def diagnosis(job):
    return Diagnosis(examine([evidence_of(job)], Stated())).to_dict()


def findings(*jobs):
    return make_study(*map(as_run, jobs)).findings().to_dict("records")


def report_json(*runs):
    make_study(*runs).report("out", formats="")
    return json.loads(Path("out/report.json").read_text())


def slowed(size, ranks, factor):
    return np.where(np.isin(np.arange(size), ranks), factor, 1.0)[:, None]


@pytest.mark.parametrize("timed", [True, False])
def test_half_of_the_ranks_are_named_by_both_with_their_hosts(timed):
    job = lockstep_job(8, slowed(8, [4, 5, 6, 7], 2.5), steps=20, timed=timed)
    (finding,), found = findings(job), diagnosis(job)
    assert finding["ranks"] == sorted(s["rank"] for s in found["slow_ranks"]) == [4, 5, 6, 7]
    assert finding["hosts"] == found["slow_hosts"] == ["node2", "node3"]
    assert "Every rank on node2 and node3 is slow" in finding["message"]
    assert (
        "every rank on node2 and node3. Together they cost an estimated 90.0 s" in found["verdict"]
    )
    assert finding["cost_s"] == approx(30)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(2, 8), st.booleans())
def test_both_name_the_same_ranks_at_the_same_cost(seed, size, timed):
    draw = np.random.default_rng(seed)
    slow = sorted(draw.permutation(size)[: draw.integers(size // 2 + 1)].tolist())
    work_s = slowed(size, slow, draw.uniform(1.3, 3)) * draw.normal(1, 0.01, (size, 20))
    job = lockstep_job(size, work_s, steps=20, timed=timed)
    reported, found = findings(job), diagnosis(job)["slow_ranks"]
    assert [rank for one in reported for rank in one["ranks"]] == slow
    assert sorted(one["rank"] for one in found) == slow
    if slow:
        assert found[0]["lost_s"] == approx(EPOCHS * reported[0]["cost_s"], rel=0.05)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([2, 4, 5]), st.booleans())
def test_no_finding_names_every_rank_or_costs_more_than_was_lost(seed, size, timed):
    draw, shape = np.random.default_rng(seed), (size, 40 // size)

    def job():
        work_s = draw.lognormal(0, 0.4, (size, 1)) * draw.lognormal(0, draw.random(), shape)
        waits = (draw.exponential(0.2, shape), draw.random(), 3 * draw.random(size))
        return as_run(lockstep_job(size, work_s, *waits, timed=timed))

    study = make_study(as_run(lockstep_job(1, draw.uniform(1, 3))), job(), job())
    point = study.breakdown().iloc[-1]
    for finding in study.findings().itertuples():
        assert len(finding.ranks) < size
        assert finding.cost_s <= max(point.time_s - point.ideal_time_s, 0) + 1e-9


def test_two_ranks_that_are_late_in_different_runs_are_jitter():
    (finding,) = findings(*(lockstep_job(2, slowed(2, [rank], 1.5)) for rank in (0, 1)))
    assert (finding["ranks"], finding["detail"], finding["cost_s"]) == ([], "changing", approx(10))


def test_ranks_that_take_turns_are_jitter_to_diagnose_too():
    found = diagnosis(lockstep_job(4, 1 + np.tile(np.eye(4), 2), steps=8))
    assert found["slow_ranks"] == []
    assert "to jitter" in found["remarks"][0]


def test_a_cost_beyond_the_loss_is_told_with_both_figures():
    (finding,) = findings(lockstep_job(1, 1.26), lockstep_job(2, slowed(2, [1], 1.5)))
    assert finding["cost_s"] == approx(5)
    assert "It takes 10.0 s per epoch (33\xa0%), of which 5.00 s is lost" in finding["message"]


def test_waste_that_the_baseline_shares_keeps_its_cost():
    found = findings(lockstep_job(1, fetch_s=1), lockstep_job(2, fetch_s=1, transfer_s=0))
    assert [one["cost_s"] for one in found] == approx([40, 20])


@pytest.mark.parametrize(
    ("how", "part", "words"),
    [
        ({"transfer_s": 0.05}, "communication", "0.500 s for the average rank, is in transfers"),
        ({"work_s": 1.05, "transfer_s": 0}, "compute", "We cannot tell why"),
        ({"work_s": slowed(4, [2], 2)}, "waiting", "“Straggler” accounts for it"),
        ({"timed": False, "profile": False}, None, "with the profile on would show it"),
    ],
)
def test_the_largest_loss_has_a_sentence_with_or_without_a_finding(how, part, words):
    (loss,) = report_json(as_run(lockstep_job(1)), as_run(lockstep_job(4, **how)))["largest_losses"]
    assert (loss["part"], loss["world_size"]) == (part, 4)
    assert words in loss["message"]


def test_advice_that_rests_on_runs_that_disagree_says_so():
    study = make_study(make_run(1, 80), make_run(1, 120), make_run(2, 55))
    assert "uncertain, since the runs of size 1 disagree" in study._repr_html_()
    assert "and with it every speedup, is uncertain" in study.findings().message[0]


def test_a_loss_in_a_table_is_said_to_be_unexplained():
    (loss,) = report_json(make_run(1, 100), make_run(2, 60))["largest_losses"]
    assert (loss["part"], loss["loss_s"]) == (None, 10)
    assert "`scalability record` would show it" in loss["message"]


def test_without_evidence_no_job_is_called_healthy():
    job = lockstep_job(4, slowed(4, [2], 2), timed=False, profile=False)
    found = diagnosis(job)
    assert "not measured" in found["verdict"]
    assert "--collectives timed" in found["verdict"]
    assert any(found["not_measured"][0] in text for text in report_json(as_run(job))["warnings"])


def test_the_steps_of_an_epoch_that_never_ended_are_judged():
    job = lockstep_job(4, slowed(4, [2], 2))
    for rank in job.ranks.values():
        job.ranks[rank.number] = Rank({**rank.stored, "status": schema.KILLED}, rank.tables)
        rank.tables["epochs"] = {name: rows[:0] for name, rows in rank.tables["epochs"].items()}
    assert [slow["rank"] for slow in diagnosis(job)["slow_ranks"]] == [2]


def test_a_slowdown_is_found_after_calls_have_been_thinned_out(monkeypatch):
    monkeypatch.setattr(schema, "ALL_CALLS_BITS", 11)
    work_s = np.ones((2, 2400))
    work_s[1, 1200:] = 1.5
    job = lockstep_job(2, work_s, steps=2400)
    for rank in job.ranks.values():
        table = rank.tables["collectives"]
        kept = [schema.weight_of_call(number) > 0 for number in table["sequence"].tolist()]
        rank.tables["collectives"] = {name: rows[kept] for name, rows in table.items()}
    (finding,) = findings(job)
    assert (finding["ranks"], finding["cost_s"]) == ([1], approx(600, rel=0.1))


@pytest.mark.parametrize("lost_steps", [700, 1500])
def test_a_killed_rank_whose_last_records_are_lost_is_not_slow(monkeypatch, lost_steps):
    monkeypatch.setattr(schema, "ALL_CALLS_BITS", 11)
    job = lockstep_job(2, 0.1, transfer_s=0.9, steps=2400)
    until_ns = job.ranks[0].tables["steps"]["start_ns"][-lost_steps]
    for rank in job.ranks.values():
        calls = rank.tables["collectives"]
        kept = [schema.weight_of_call(number) > 0 for number in calls["sequence"].tolist()]
        tables = {**rank.tables, "collectives": select(calls, np.array(kept))}
        tables["epochs"] = select(tables["epochs"], slice(-1))
        for name in ("steps", "collectives") if rank.number == 0 else ():
            tables[name] = select(tables[name], tables[name]["start_ns"] < until_ns)
        job.ranks[rank.number] = Rank({**rank.stored, "status": schema.KILLED}, tables)
    found = diagnosis(job)
    assert found["slow_ranks"] == []
    assert found["verdict"].startswith("The job was killed before its end. No hang, and no slow")
    assert "sacct" in found["next_steps"][0]


def test_the_heat_map_of_lateness_is_grey_for_steps_that_were_not_judged():
    job = lockstep_job(4, slowed(4, [2], 2), transfer_s=0, steps=40)
    for rank in job.ranks.values():
        rank.tables["steps"]["flags"][60:70] |= schema.STEP_PROFILED
    figure = _lateness(examine([evidence_of(job)], Stated()).timing)
    shares = figure.axes[0].images[0].get_array()[2]
    assert shares.compressed() == approx(50)
    assert shares.mask.mean() == approx(10 / 120, abs=0.02)


def test_an_earlier_recording_with_the_hosts_starts_gives_the_devices_times():
    """Its host issued all of an epoch's calls at once, so that they seem to overlap."""
    job = lockstep_job(4, slowed(4, [2], 1.5), transfer_s=0.1, backend="nccl", bytes=10**9)
    for rank in job.ranks.values():
        issued_ns = np.repeat(rank.tables["epochs"]["start_ns"], 10) + np.arange(1, 31)
        rank.tables["collectives"]["start_ns"] = issued_ns
    study = make_study(as_run(job))
    parts = study.breakdown().iloc[0]
    assert (parts.communication_s, parts.waiting_s) == approx((1, 3.75))
    assert study.collectives().busbw_gb_s[0] == approx(15)
    assert (findings(job)[0]["ranks"], findings(job)[0]["cost_s"]) == ([2], approx(5))
    assert diagnosis(job)["slow_ranks"][0]["lost_s"] == approx(15)


def without_collectives(work_s):
    """Two ranks that each take their steps at their own pace. `work_s` is ranks × steps."""
    ranks = {}
    for number, own_s in enumerate(work_s):
        alone = lockstep_job(1, own_s, steps=len(own_s)).ranks[0]
        info = {**alone.stored, "rank": number, "world_size": 2, "collective_totals": []}
        ranks[number] = Rank(info, {**alone.tables, "collectives": concatenate("collectives", [])})
    return Job(ranks)


def test_without_collectives_no_rank_is_said_to_wait():
    job = without_collectives(slowed(2, [1], 2) * np.ones(20))
    (finding,), text = findings(job), str(Diagnosis(examine([evidence_of(job)], Stated())))
    assert "Rank 1 on node0 fell behind the other" in finding["message"]
    assert "60.0 s by which it lengthened the job" in " ".join(text.split())
    assert "waited" not in text


@pytest.mark.parametrize(
    "work_s",
    [
        np.tile([[1, 0.1, 1.9, 1.9, 0.1], [1, 1.9, 0.1, 0.1, 1.9]], 4),
        1 + np.tile(np.eye(2), 10),
    ],
)
def test_without_collectives_ranks_that_are_slow_by_turns_lose_nothing(work_s):
    job = without_collectives(work_s)
    assert findings(job) == []
    assert not any("jitter" in remark for remark in diagnosis(job)["remarks"])
