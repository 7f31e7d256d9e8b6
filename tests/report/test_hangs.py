"""Verdicts on recordings and on logs of enqueued calls."""

from dataclasses import replace

import numpy as np
import pytest

from scalability_report.diagnosis.evidence import (
    CODES,
    COMPLETED,
    NCCL_LOG,
    PENDING,
    RECORDING,
    UNKNOWN,
    Evidence,
    Operations,
    RankState,
    Stream,
)
from scalability_report.diagnosis.hangs import Wait, find_hang
from scalability_report.diagnosis.layout.matching import find_topology
from tests.support.simulator import Scenario, simulate

STUCK = RankState(status="KILLED", timed_out=True)
KILLED = RankState(status="KILLED")
BEREFT = RankState(status="FAILED", error="RuntimeError: Connection closed by peer [::1]:80")
GROUPS = {"a": (0, 1), "b": (2, 3), "c": (0, 2), "d": (1, 3)}


def job(programs, states, source=RECORDING, ends_seen=True):
    """A word per call: its group (w is all ranks), `?` if pending, `!` for a barrier."""
    streams, rows = [], []
    for rank, program in enumerate(programs):
        groups = {"w": range(len(programs))} | {g: m for g, m in GROUPS.items() if rank in m}
        groups = {g: m for g, m in groups.items() if any(g in other for other in programs)}
        position = {group: len(streams) + index for index, group in enumerate(groups)}
        streams += [Stream(rank, group, group, members) for group, members in groups.items()]
        counts = dict.fromkeys(groups, 0)
        for word in program.split():
            counts[word[0]] += 1
            state = (PENDING if "?" in word else COMPLETED) if ends_seen else UNKNOWN
            operation = CODES["barrier" if "!" in word else "all_reduce"]
            rows.append((position[word[0]], counts[word[0]], operation, state))
    names = ("stream", "sequence", "operation", "state")
    table = Operations.of(**{name: [row[i] for row in rows] for i, name in enumerate(names)})
    states = states if isinstance(states, list) else [states] * len(programs)
    evidence = Evidence(source, table, streams, dict(enumerate(states)), world_size=len(programs))
    return find_topology(evidence)


def culprits(topology):
    hang = find_hang(topology)
    return hang and hang.culprits


@pytest.mark.parametrize("ends_seen", [True, False], ids=["gloo", "nccl"])
def test_waits_are_followed_to_the_root(ends_seen):
    states = [STUCK, STUCK, STUCK, replace(STUCK, line="train.py:7 in load")]
    hang = find_hang(job(["a c a c?", "a d a d?", "b c b?", "b d"], states, ends_seen=ends_seen))
    assert hang.culprits == (3,)
    assert "train.py:7 in load" in hang.causes[0].message
    assert Wait((0,), (2,), "c", "all_reduce", 2) == hang.waits[-1]


@pytest.mark.parametrize("status", ["RUNNING", "KILLED", "FINISHED"])
def test_without_a_sign_of_trouble_a_pending_call_is_no_hang(status):
    assert culprits(job(["w w w?", "w w", "w"], RankState(status=status))) is None


def test_a_killed_rank_is_named_although_its_file_ends_early():
    assert culprits(job(["w w w w?", "w w?", "w w w w?"], [BEREFT, KILLED, BEREFT])) == (1,)


@pytest.mark.parametrize("timed_out", [False, True])
def test_a_killed_rank_whose_peers_lost_the_connection_died(timed_out):
    peer = replace(BEREFT, timed_out=timed_out)
    hang = find_hang(job(["w w?", "w", "w w?"], [peer, KILLED, peer]))
    assert hang.culprits == (1,)
    assert "died" in hang.headline


def test_a_job_that_is_killed_as_a_whole_is_no_hang_although_a_rank_notices():
    assert culprits(job(["w w?", "w", "w w?", "w w?"], [BEREFT, KILLED, KILLED, KILLED])) is None


def test_a_lone_rank_can_be_stuck_in_its_own_code():
    assert culprits(job([""], STUCK)) == (0,)


def test_when_all_are_in_the_call_nobody_is_blamed():
    assert culprits(job(["w w?"] * 3, STUCK)) == ()


def test_a_call_that_only_one_rank_makes_does_not_blame_the_rest():
    assert culprits(job(["w w?", "w", "w", "w"], STUCK)) == ()


def test_two_ranks_that_disagree_are_told_apart_by_their_history():
    assert culprits(job(["w w! " * 4 + "w?", "w w! " * 4 + "w!?"], STUCK)) == (1,)
    hang = find_hang(job(["w?", "w!?"], STUCK))
    assert (hang.culprits, hang.suspects) == ((), (0, 1))


def test_in_a_cycle_the_rank_that_left_the_pattern_is_blamed():
    programs = ["a w " * 5 + "a?", "a w " * 5 + "w?", *["b w " * 5 + "b w?"] * 2]
    hang = find_hang(job(programs, STUCK))
    assert (hang.culprits, hang.causes[0].kind) == ((1,), "deadlock")


def test_a_long_chain_takes_linear_time():
    size = 3000
    streams = [Stream(rank, "w", "w", range(size)) for rank in range(size)]
    waiting = np.arange(size - 1)
    table = Operations.of(
        stream=waiting,
        sequence=waiting * 0 + 1,
        operation=waiting * 0 + CODES["recv"],
        peer=waiting + 1,
        state=waiting * 0 + PENDING,
    )
    evidence = Evidence(RECORDING, table, streams, dict.fromkeys(range(size), STUCK))
    assert culprits(find_topology(evidence)) == (size - 1,)


def test_in_a_log_without_times_one_line_short_is_no_hang_but_more_is():
    def log(*lengths):
        return job(["w " * n for n in lengths], RankState(), NCCL_LOG, ends_seen=False)

    assert culprits(log(50, 49, 50, 50)) is None
    assert culprits(log(50, 49, 50, 44)) == (3,)
    assert culprits(log(50, 41, 58, 47)) is None
    assert culprits(log(2000, 40, 2000, 2000)) is None


@pytest.mark.parametrize("shape", [(2, 2, 2), (1, 4, 2), (2, 4, 1)])
@pytest.mark.parametrize("fault", ["none", "slow", "hang", "mismatch"])
def test_simulated_logs(fault, shape):
    scenario = Scenario(*shape, steps=12, fault=fault, rank=5, fault_from=0.54, clock_offset_s=2)
    hang = find_hang(find_topology(simulate(scenario).evidence()))
    if fault in ("none", "slow"):
        assert hang is None
    elif fault == "hang" and scenario.tp == 1:  # Any stage of a pipeline may hold up the others.
        assert (hang.culprits, 5 in hang.suspects) == ((), True)
    else:
        assert hang.culprits == (5,)


def test_a_rank_that_left_no_log_is_a_suspect_when_the_others_stop_for_it():
    scenario = Scenario(4, 2, 2, steps=12, fault="killed", rank=5, fault_from=0.54)
    hang = find_hang(find_topology(simulate(scenario).evidence()))
    assert hang.culprits == ()
    assert [cause.ranks for cause in hang.causes if cause.kind == "no_data"] == [(5,)]
