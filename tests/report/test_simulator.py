"""The physics of the simulator, whose synthetic logs the diagnosis is tested on."""

import re
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from scalability_profiling.shared.schema import OPERATIONS
from tests.support.simulator import (
    FAULTS,
    Scenario,
    like_the_real_log,
    random_scenario,
    simulate,
    sized_scenario,
)

QUIET = Scenario(steps=10, rank=5, bias=0, jitter=0, hiccups_per_rank=0, gaps=0, short_files=0)
LINE = re.compile(
    r"\[save_count \d+\] \[(\d+)\.(\d{9})\] \[Rank (\d+)\] "
    r"Fun (\w+) Data (\d+) stream (0x[0-9a-f]+) opCount (\d+)( groupHash -?\d+)?"
)


def logs(scenario):
    return {log.rank: log for log in simulate(scenario).logs()}


def arrivals_s(job, stage, *groups):
    chosen = [call.group in groups and call.step > 0 for call in job.programs[stage]]
    return job.timeline.enqueued_s[stage][chosen]


def test_a_pipeline_step_takes_its_microbatches_and_a_bubble():
    bare = replace(QUIET, tp=1, dp=1, pp=4, rank=0, microbatches=8, layers=8, compute_s=0.01)
    bare = replace(bare, host_share=0.01, last_stage_extra=0, optimizer_s=0)
    microbatch_s = 8 * 4 * 0.01
    assert simulate(bare).step_times_s[1:] == approx((8 + 4 - 1) * microbatch_s, rel=0.08)


@pytest.mark.parametrize("part", ["gpu", "host"])
def test_a_slow_rank_delays_every_rank_by_the_time_lost(part):
    slow = replace(QUIET, fault="slow", part=part, slow_factor=3)
    job, late, healthy = simulate(slow), logs(slow), logs(QUIET)
    delays_s = [(late[r].time_ns[-1] - healthy[r].time_ns[-1]) / 1e9 for r in range(8)]
    assert job.lost_s > 0.3
    assert delays_s == approx([job.lost_s] * 8)
    assert (job.slow_from_s, job.slow_until_s) == approx(job.step_bounds_s[[4, 8]], abs=0.05)


def test_a_host_enqueues_ahead_of_its_gpu_as_far_as_the_queue_allows():
    deep = replace(QUIET, pp=1, rank=0, layers=32, host_share=0.1, compute_s=0.01, queue_calls=20)
    gaps_s = np.diff(arrivals_s(simulate(deep), 0, "tensor")[:, 0])
    assert gaps_s[:18].max() < 0.001
    assert gaps_s[25:60].mean() == approx(0.0085, rel=0.1)


@pytest.mark.parametrize("fault", ["hang", "mismatch", "killed"])
def test_one_rank_blocks_the_whole_job(fault):
    stopped = replace(QUIET, fault=fault, fault_from=0.43)
    blocked, healthy = logs(stopped), logs(QUIET)
    assert len(simulate(stopped).step_times_s) == 4
    assert (5 in blocked) == (fault != "killed")
    for rank, log in blocked.items():
        whole = healthy[rank]
        assert len(log.size) < 0.6 * len(whole.size)
        differing = np.count_nonzero(log.size != whole.size[: len(log.size)])
        assert differing == (fault == "mismatch" and rank == 5)


def test_clock_offsets_are_constant_and_shared_by_a_host():
    true = replace(QUIET, dp=4)
    exact, shifted = logs(true), logs(replace(true, clock_offset_s=60))
    offsets_ns = [shifted[rank].time_ns - exact[rank].time_ns for rank in range(16)]
    assert np.ptp(np.concatenate(offsets_ns[:8])) <= 1
    assert np.ptp(np.concatenate(offsets_ns[8:])) <= 1
    assert abs(offsets_ns[0][0] - offsets_ns[8][0]) > 1e9


def test_the_real_log_is_imitated():
    job = simulate(like_the_real_log(0, slow=True))
    pairs = [arrivals_s(job, stage, "tensor") for stage in range(4)]
    last = np.concatenate([np.bincount(pair.argmax(axis=1)) / len(pair) for pair in pairs])
    assert last[job.culprit] == approx(0.77, abs=0.03)
    assert np.delete(last, job.culprit).max() == approx(0.74, abs=0.04)

    everyone = np.hstack([arrivals_s(job, s, "world", "model", "timers") for s in range(4)])
    lateness_s = np.bincount(everyone.argmax(axis=1), np.diff(np.sort(everyone))[:, -1])
    assert lateness_s[job.culprit] == approx(3.4, rel=0.1)
    assert np.delete(lateness_s, job.culprit).max() < 0.03

    ratios = job.step_times_s[1:] / np.median(job.step_times_s)
    assert ratios[ratios > 1.5] == approx([2] * 10, rel=0.15)
    assert all(11_000 <= len(log.size) <= 20_000 for log in job.logs())
    assert max(np.diff(log.sequence[log.group == 0]).max() for log in job.logs()) > 100


@pytest.mark.parametrize("other_build", [False, True])
def test_the_files_say_what_the_evidence_says(tmp_path, other_build):
    job = simulate(Scenario(steps=5, group_hash=other_build, nccl_names=other_build))
    job.write(tmp_path, config=True)
    evidence = job.evidence()
    rows = evidence.operations
    lines = [
        LINE.fullmatch(line).groups()
        for rank in range(8)
        for line in (tmp_path / f"rank_{rank}.log").read_text().splitlines()
    ]
    assert len(lines) == len(rows)
    for row, (s, ns, rank, name, size, address, count, group_hash) in enumerate(lines):
        stream = evidence.streams[rows.stream[row]]
        operation = OPERATIONS[rows.operation[row]].replace("_", "")
        assert (int(rank), address) == (stream.rank, stream.label)
        assert (group_hash and group_hash.split()[1]) == stream.key
        assert name.lower() == "nccl" * other_build + operation
        assert int(s + ns) == rows.time_ns[row]
        assert (int(size), int(count)) == (rows.size[row], rows.sequence[row])
    assert rows.sequence.min() == other_build
    assert len({stream.label for stream in evidence.streams}) == len(evidence.streams)
    assert "TP: 2\nPP: 2\nworld_size: 8\n" in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize("seed", range(10))
def test_a_random_scenario_repeats_and_its_times_ascend(seed):
    scenario = random_scenario(seed, FAULTS[seed % 5])
    first, again = logs(scenario), logs(scenario)
    assert 8 <= scenario.ranks <= 512
    for rank, log in first.items():
        assert np.array_equal(log.time_ns, again[rank].time_ns)
        assert (np.diff(log.time_ns) > 0).all()


def test_a_sized_scenario_has_about_the_lines_asked_for():
    lengths = [len(log.size) for log in logs(sized_scenario(32, 2000, 0)).values()]
    assert len(lengths) == 32
    assert np.mean(lengths) == approx(2000, rel=0.1)
