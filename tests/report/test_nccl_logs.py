"""NCCL's and RCCL's debug logs."""

import os
import random
from collections import Counter

import pytest

from scalability_profiling.errors import InputError
from scalability_report import files
from scalability_report.diagnosis.evidence import UNKNOWN
from scalability_report.diagnosis.readers import read_evidence
from tests.support.log_lines import Process, column
from tests.support.log_lines import nccl_run as run


@pytest.fixture
def read(tmp_path):
    def read(*texts):
        for index, text in enumerate(texts):
            (tmp_path / f"{index}.log").write_text("".join(text))
        return read_evidence([tmp_path])[0]

    return read


def without(text, part):
    return "".join(line for line in text.splitlines(True) if part not in line)


@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_counting_call_by_call(read, seed, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 7000)
    rng = random.Random(seed)
    groups = [tuple(range(8)), *(tuple(rng.sample(range(8), size)) for size in (2, 3, 4))]
    processes = [Process(rank, pid=rng.choice([50, 900]) + rank % 2) for rank in range(8)]
    logs, expected, counts = [[] for _ in processes], [[] for _ in processes], Counter()
    for comm, group in enumerate(groups):
        for place, rank in enumerate(group):
            name = f"commId {comm + 161:#x}"
            if comm and seed % 2:
                name = f"parent {processes[rank].pointer(0)} splitCount {comm} color 5 key {place}"
            logs[rank] += processes[rank].init(comm, place, len(group), name).splitlines(True)
    for _ in range(200):
        comm, count = rng.randrange(4), rng.randrange(10 ** rng.randint(1, 12))
        group = groups[comm]
        one, other = rng.sample(group, 2)
        calls = [(rank, "AllGather", UNKNOWN) for rank in group]
        if comm > 1 and rng.random() < 0.5:
            calls = [(one, "Send", other), (other, "Recv", one)]
        for rank, name, peer in calls:
            opcount = counts[rank, comm] if seed % 3 else 0
            counts.update([(rank, comm), (rank, comm, name, peer)])
            root = group.index(peer) if peer in group else 0
            logs[rank].append(
                processes[rank].call(comm, len(group), opcount, name, count, datatype=9, root=root)
            )
            expected[rank].append((group, counts[rank, comm, name, peer], count * 2, peer))
    turns = [rank for rank, log in enumerate(logs) for _ in log]
    rng.shuffle(turns)
    ends = ["\n"] * 8 + ["", "\nloss"]  # The last two glue text to the next host's name.
    evidence = read([logs[rank].pop(0)[:-1] + rng.choice(ends) for rank in turns])
    for rank in range(8):
        members = [tuple(evidence.streams[i].members) for i in column(evidence, "stream", rank)]
        rest = [column(evidence, name, rank) for name in ("sequence", "size", "peer")]
        assert list(zip(members, *rest, strict=True)) == expected[rank]
    assert len({stream.key for stream in evidence.streams}) == 4
    assert (evidence.world_size, evidence.ranks[2].host, evidence.warnings) == (8, "nodea0", ())


def test_logs_from_before_communicators_had_names(read):
    evidence = read(*(run(rank, name="") for rank in (3, 1, 0)))
    assert list(evidence.ranks) == [0, 1, 3] and evidence.world_size == 4
    assert {(s.key, tuple(s.members)) for s in evidence.streams} == {("world 1", (0, 1, 2, 3))}


def test_rccl_needs_no_init_lines(read):
    lines = [Process(r).call(0, 4, 0, tail=f" task 0 globalrank {r}") for r in range(4)]
    evidence = read([line.replace(" count", " acc (nil) count") for line in lines])
    assert [state.host for state in evidence.ranks.values()] == ["nodeb0"] * 2 + ["nodea0"] * 2


@pytest.mark.parametrize("prefix", ["[rank{}]:", "{}: ", "[1,{}]<stdout>:"])
def test_a_launcher_gives_ranks_when_init_lines_do_not(read, prefix):
    evidence = read([Process(r, prefix=prefix.format(r)).call(0, 4, 0, count=r) for r in range(4)])
    assert evidence.operations.size.tolist() == [0, 1, 2, 3] and not evidence.warnings


def test_no_rank_is_better_than_a_wrong_one(read):
    with pytest.raises(InputError, match="which process is which rank"):
        read([Process(r, prefix=f"[default{r % 2}]:").call(0, 4, 0) for r in range(4)])


def test_ranks_are_guessed_aloud_when_no_communicator_spans_the_job(read):
    def log(rank):
        process = Process(rank)
        inits = process.init(0, rank % 2, 2, f"commId 0xa{rank // 2}")
        inits += process.init(1, rank // 2, 2, f"commId 0xb{rank % 2}")
        return inits + process.call(0, 2, 0, count=rank)

    evidence = read(*map(log, (2, 0, 3, 1)))
    assert evidence.operations.size.tolist() == [0, 1, 2, 3] and "guessed" in evidence.warnings[0]


def test_a_member_whose_init_lines_are_lost_takes_the_free_place(read):
    evidence = read(run(0), run(1), without(run(2), "Init"), run(3))
    assert [(s.rank, s.key) for s in evidence.streams] == [(rank, "0xa1") for rank in range(4)]


def test_one_process_can_be_several_ranks(read):
    both = [Process(rank, pid=9) for rank in range(2)]
    inits = [process.init(r, r, 2, "commId 0xa1") for r, process in enumerate(both)]
    evidence = read(inits + [both[0].call(r, 2, 0, count=r) for r in range(2)])
    assert [column(evidence, "size", rank) for rank in range(2)] == [[0], [1]]


def test_containers_that_share_a_name_are_not_taken_for_one_rank(read):
    with pytest.raises(InputError, match="call themselves box:9"):
        read([run(rank, host="box", pid=9).split("\n", 1)[1] for rank in (0, 2)])


def test_a_reused_pointer_is_another_communicator(read):
    process = Process(0)
    evidence = read([process.init(0, 0, 2, f"commId 0x{n}") + process.call(0, 2, 0) for n in "ab"])
    assert [stream.key for stream in evidence.streams] == ["0xa", "0xb"]
    assert column(evidence, "sequence", 0) == [1, 1]


def pair(calls):
    """For each of two ranks, its INIT lines and then a line for each call."""
    both = [Process(rank) for rank in range(2)]
    return [[p.init(0, p.rank, 2, "commId 0xa1"), *calls(p)] for p in both]


@pytest.mark.parametrize("lost", [1, 4, 6])
def test_a_lost_line_does_not_shift_later_calls(read, lost):
    opcounts = [0, 1, 2, 3, 3, 4, 5, 6, 7]
    logs = pair(lambda p: [p.call(0, 2, opcount) for opcount in opcounts])
    del logs[1][lost]
    evidence = read(*logs)
    assert column(evidence, "sequence", 0) == list(range(1, 10))
    assert column(evidence, "sequence", 1)[-3:] == [7, 8, 9]


def test_a_lost_send_does_not_shift_later_sends(read):
    def calls(p):
        names = [("Send", "Recv")[(i + p.rank) % 2] for i in range(8)]
        return [p.call(0, 2, i, name, root=1 - p.rank) for i, name in enumerate(names)]

    logs = pair(calls)
    del logs[0][3]
    assert column(read(*logs), "sequence", 0) == [1, 1, 2, 3, 3, 4, 4]


def test_a_cut_line_keeps_its_place_where_opcount_stays_zero(read):
    logs = pair(lambda p: [p.call(0, 2, 0) for _ in range(5)])
    logs[1][2] = logs[1][2][:70] + "\n"
    evidence = read(*logs)
    assert column(evidence, "sequence", 1) == [1, 3, 4, 5] and evidence.skipped_lines == 1


def test_opcount_is_ignored_when_only_some_members_advance_it(read):
    evidence = read(*pair(lambda p: [p.call(0, 2, i * p.rank) for i in range(6)]))
    assert evidence.operations.sequence.tolist() == [1, 2, 3, 4, 5, 6] * 2


@pytest.mark.parametrize(
    ("stamp", "expected_ns"),
    [
        ("[2023-11-14 22:13:20.250] ", 1_700_000_000_250_000_000),
        ("2023-11-14T23:13:20.000000007+01:00 [default0]:", 1_700_000_000_000_000_007),
        ("2023-11-14T22:13:21,5Z [1700000000.125] ", 1_700_000_000_125_000_000),
        ("3: [2023/11/14 22:13:20] ", 1_700_000_000 * 10**9),
        ("(Worker pid=1700000000, ip=10.0.0.1) ", UNKNOWN),
    ],
)
def test_timestamps(read, stamp, expected_ns):
    assert set(column(read(run(0, prefix=stamp)), "time_ns", 0)) == {expected_ns}


def test_a_time_of_day_runs_on_past_midnight(read):
    lines = [Process(0, prefix=at).call(0, 1, 0) for at in ("23:59:59.5 ", "00:00:01.5 ")]
    before, after = column(read(lines), "time_ns", 0)
    assert after - before == 2 * 10**9


@pytest.mark.parametrize("pid", [100, 700])
@pytest.mark.parametrize("names", [("commId 0xa1", "commId 0xb2"), ("", "")])
def test_only_the_last_restart_in_a_file_is_read(read, pid, names):
    earlier = [run(rank, name=names[0]) for rank in range(4)]
    evidence = read(earlier + [run(r, calls=2, name=names[1], pid=pid + r) for r in range(3)])
    assert evidence.operations.sequence.tolist() == [1, 2] * 3 and "latest" in evidence.warnings[0]


def test_jobs_in_two_files_are_refused_unless_one_is_clearly_later(read, tmp_path):
    with pytest.raises(InputError, match=r"\.log and .*\.log claim the same rank"):
        read([run(r) for r in range(4)], [run(r, 4, 2, "commId 0xb2", pid=7 + r) for r in range(4)])
    os.utime(tmp_path / "0.log", (0, 0))
    evidence = read()
    assert len(evidence.operations) == 8 and "1.log" in evidence.warnings[0]


def test_copies_count_once_and_rotated_logs_are_joined(read):
    lines = run(0, calls=9).splitlines(True)
    evidence = read(lines[7:], lines[:7], lines[:5], run(1), run(1))
    assert column(evidence, "size", 0) == column(evidence, "sequence", 0) == list(range(1, 10))
    assert len(column(evidence, "size", 1)) == 5 and "count once" in evidence.warnings[0]
