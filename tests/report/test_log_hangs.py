"""Where logs end: in a hang, and for the harmless reasons that look like one."""

import gzip
from dataclasses import replace

import numpy as np
import pytest

from scalability_report.diagnosis.evidence import Operations
from scalability_report.diagnosis.examination import examine
from scalability_report.diagnosis.hangs import find_hang
from scalability_report.diagnosis.layout.config import Stated
from scalability_report.diagnosis.layout.matching import find_topology
from scalability_report.diagnosis.readers import read_evidence
from tests.support.log_lines import Process, megatrace_line
from tests.support.simulator import Scenario, random_scenario, simulate

#: Each call's communicator, operation, size, and the milliseconds until the next.
PLAIN = [(0, "AllReduce", 4096, 10)]
TWO_STREAMS = [*PLAIN * 3, (1, "AllGather", 8192, 10)]
CALLS = 600


def write(folder, form, step, lengths, wrong=None):
    """All ranks make the same calls at the same times. A length of None leaves no file."""
    for rank, length in enumerate(lengths):
        process, counts, at_ms, size = Process(rank), [0, 0], 0, len(lengths)
        lines = [process.init(c, rank, size, f"commId 0xa{c}") for c in (0, 1) if form == "nccl"]
        for index in range(length or 0):
            comm, name, count, pause_ms = step[index % len(step)]
            name, count = (wrong or {}).get((rank, index), (name, count))
            if form == "nccl":
                lines.append(process.call(comm, size, counts[comm], name, count))
            else:
                fields = {"name": name, "size": count, "address": 0xA0 + 16 * rank + comm}
                lines.append(megatrace_line(rank, counts[comm], round(at_ms * 1e6), **fields))
            counts[comm] += 1
            at_ms += pause_ms
        if length is not None:
            (folder / f"rank_{rank}.log").write_text("".join(lines))


def culprits(folder):
    hang = examine(read_evidence([folder]), Stated(), "hang").hang
    return hang and hang.culprits


def but_rank_1(length, ranks=4, others=CALLS):
    return [length if rank == 1 else others for rank in range(ranks)]


each_form = pytest.mark.parametrize("form", ["megatrace", "nccl"])
each_step = pytest.mark.parametrize("step", [PLAIN, TWO_STREAMS], ids=["one", "two"])


@each_form
@each_step
@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("early", [0, 1, 2, 5, 500, None])
def test_a_rank_must_lack_two_calls(tmp_path, form, step, ranks, early):
    write(tmp_path, form, step, but_rank_1(None if early is None else CALLS - early, ranks))
    assert culprits(tmp_path) == ((1,) if early and early > 1 else None)


@each_form
@each_step
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("at", [CALLS // 2, CALLS - 2])
@pytest.mark.parametrize("call", [("AllReduce", 77), ("Broadcast", 4096)])
def test_a_wrong_call_is_named(tmp_path, form, step, ranks, at, call):
    write(tmp_path, form, step, [CALLS - 1] * ranks, {(1, at): call})
    assert culprits(tmp_path) == (1,)


@each_form
@pytest.mark.parametrize(
    ("lengths", "said"),
    [
        (but_rank_1(CALLS - 1), "The log of rank 1 ends one call before its peers'."),
        (
            [CALLS, CALLS - 9, CALLS - 20, CALLS],
            "The logs of ranks 1 and 2 end before their peers'",
        ),
    ],
)
def test_ranks_left_behind_are_named_even_if_that_is_no_hang(tmp_path, form, lengths, said):
    write(tmp_path, form, PLAIN, lengths)
    found = examine(read_evidence([tmp_path]), Stated(), "hang")
    assert found.hang is None
    assert any(warning.startswith(said) for warning in found.warnings)


@each_form
def test_suspects_come_with_what_would_separate_them(tmp_path, form):
    write(tmp_path, form, PLAIN, [CALLS, CALLS - 9, None, CALLS])
    found = examine(read_evidence([tmp_path]), Stated(), "hang")
    assert (found.hang.culprits, found.hang.suspects) == ((), (1, 2))
    assert any("TORCH_NCCL_DUMP_ON_TIMEOUT" in warning for warning in found.warnings)


@each_form
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: gzip.compress(text)[:-900],
        lambda text: text[: text.index(b"Fun" if b"Fun" in text else b"recvbuff", len(text) // 2)],
        lambda text: text[: text.index(b"\n", len(text) // 2) + 1] + bytes(500),
    ],
    ids=["gzip", "torn", "nuls"],
)
def test_a_damaged_file_is_not_a_rank_that_stopped(tmp_path, form, damage):
    write(tmp_path, form, PLAIN, [CALLS] * 4)
    path = tmp_path / "rank_1.log"
    path.write_bytes(damage(path.read_bytes()))
    assert [r for r, s in read_evidence([tmp_path])[0].ranks.items() if s.cut_short] == [1]
    assert culprits(tmp_path) is None
    path = tmp_path / "rank_3.log"
    path.write_text("".join(path.read_text().splitlines(True)[:-5]).rstrip())
    hang = examine(read_evidence([tmp_path]), Stated(), "hang").hang
    assert 3 in (*hang.culprits, *hang.suspects)
    assert 1 not in hang.culprits


def test_a_pipeline_whose_last_rank_left_no_file_is_not_taken_for_a_shorter_one():
    scenario = Scenario(1, 8, 1, steps=12, fault="killed", rank=7, fault_from=0.54)
    topology = find_topology(simulate(scenario).evidence())
    assert topology.missing_ranks == [7]


def saved_at(job, evidence, spread_s, draw):
    """As if each rank's log was last written up to `spread_s` before one moment of the run."""
    table = evidence.operations
    until_s = draw.uniform(*job.step_bounds_s[[3, -1]]) - draw.uniform(0, spread_s, 512)
    kept = table.time_ns - table.time_ns.min() <= 1e9 * until_s[evidence.rank_of_row]
    names = ("stream", "sequence", "operation", "size", "time_ns")
    columns = {name: getattr(table, name)[kept] for name in names}
    return replace(evidence, operations=Operations.of(**columns))


@pytest.mark.parametrize("spreads_s", [(0, 0, 0, 0), (0.5, 1, 2, 4)], ids=["copied", "saved"])
@pytest.mark.integration
def test_the_logs_of_a_running_job_seldom_blame_a_rank(spreads_s):
    scenarios = [random_scenario(seed, "none") for seed in range(150)]
    alarms = []
    for scenario in [one for one in scenarios if one.ranks <= 20][:25]:
        job = simulate(replace(scenario, clock_offset_s=0))
        evidence, draw = job.evidence(), np.random.default_rng(scenario.seed)
        for spread_s in spreads_s:
            hang = find_hang(find_topology(saved_at(job, evidence, spread_s, draw)))
            alarms.append(bool(hang and hang.culprits))
    assert len(alarms) == 100
    assert sum(alarms) <= 1


def write_pipeline(folder, form, lengths):
    """Three stages of two ranks, a call every millisecond, and no call that spans the stages."""
    for rank, length in enumerate(lengths):
        stage, process, step = rank // 2, Process(rank), []
        for source in (-1, 1):
            calls = [
                ("Recv", stage + source),
                *[("AllReduce", stage)] * 3,
                ("Send", stage - source),
            ]
            step += [call for call in calls if 0 <= call[1] < 3]
        groups = [(rank, 6, 0), (rank % 2, 2, 1 + stage), (stage, 3, 4 + rank % 2)]
        inits = [process.init(c, *g[:2], f"commId 0xa{g[2]}") for c, g in enumerate(groups)]
        lines, counts = inits if form == "nccl" else [], [0, 0, 0]
        for index, (name, peer) in enumerate((step * 20)[: length or 0]):
            comm = 1 if name == "AllReduce" else 2
            at_ns = (index // len(step) * 40 + index % len(step) + 4 * stage) * 10**6
            fields = {"name": name, "size": 4096, "address": 0xA0 + comm}
            lines.append(
                process.call(comm, comm + 1, counts[comm], name, 4096, root=peer * (comm - 1))
                if form == "nccl"
                else megatrace_line(rank, counts[comm], at_ns, **fields)
            )
            counts[comm] += 1
        if length is not None:
            (folder / f"rank_{rank}.log").write_text("".join(lines))


def test_an_unanswered_receive_counts_as_a_call_that_the_peer_lacks(tmp_path):
    write_pipeline(tmp_path, "nccl", [85, 85, 102, 104, 81, 81])
    assert culprits(tmp_path) == (2,)


@each_form
@pytest.mark.parametrize("missing", range(6))
def test_a_finished_pipeline_that_lacks_a_file_is_no_hang(tmp_path, form, missing):
    write_pipeline(tmp_path, form, [None if rank == missing else 999 for rank in range(6)])
    assert culprits(tmp_path) is None
