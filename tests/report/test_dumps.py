"""Flight Recorder dumps, from the files to the verdict."""

import json
import os
import pickle
from pathlib import Path

import pytest

from scalability_report.diagnosis.evidence import COMPLETED, PENDING
from scalability_report.diagnosis.hangs import find_hang, last_operations
from scalability_report.diagnosis.layout.matching import find_topology
from scalability_report.diagnosis.readers.flight_recorder import looks_like_dump, read_dumps

START_NS = 1_700_000_000 * 10**9


def verdict(evidence):
    hang = find_hang(find_topology(evidence))
    return hang and (hang.culprits, hang.suspects)


def real(shared_data, name, without=()):
    paths = sorted((shared_data / "flight-recorder" / name).iterdir())
    files = [(path, path.read_bytes()) for path in paths if path.name not in without]
    return read_dumps(file for file in files if looks_like_dump(file[1]))


@pytest.mark.parametrize(
    ("name", "culprits", "kind"),
    [
        ("nccl-gil-lock", (9, 14), "never_arrived"),
        ("nccl-gpu-error", (12, 14), "stalled"),
        ("gloo-skipped", (1,), "never_arrived"),
        ("gloo-skipped-then-barrier", (1,), "mismatch"),
    ],
)
def test_real_hangs_have_their_known_culprits(shared_data, name, culprits, kind):
    hang = find_hang(find_topology(real(shared_data, name)))
    assert (hang.culprits, {cause.kind for cause in hang.causes}) == (culprits, {kind})


def test_a_real_healthy_job_is_no_hang(shared_data):
    assert verdict(real(shared_data, "gloo-healthy")) is None


@pytest.mark.parametrize(
    ("gone", "expected"),
    [((9, 14), ((9, 14), ())), ((9,), ((14,), (9,))), ((10,), ((9, 14), (10,)))],
)
def test_a_missing_dump_is_blamed_only_if_nothing_else_explains_it(shared_data, gone, expected):
    evidence = real(shared_data, "nccl-gil-lock", [f"_dump_{rank}" for rank in gone])
    assert verdict(evidence) == expected
    assert any("no usable dump" in warning for warning in evidence.warnings)


def test_an_empty_dump_still_gives_its_last_numbers(shared_data):
    found = last_operations(find_topology(real(shared_data, "nccl-gil-lock")))
    (expert,) = [o for o in found if o.rank == 9 and o.communicator.startswith("EXPERT_MODEL")]
    assert (expert.sequence, expert.completed) == (45264, True)


def entry(name, sequence, done=True, group="0", transfers=0, size=8, **more):
    gloo = name.startswith("gloo")
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": sequence,
        "p2p_seq_id": transfers,
        "profiling_name": name,
        "time_created_ns": START_NS + (sequence + transfers) * 10**7 + int(group),
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done and not gloo else "scheduled",
        "retired": done,
        "timeout_ms": 60_000,
        **more,
    }


def calls(done, pending=0, name="nccl:all_reduce", **more):
    return [entry(name, n, n <= done, **more) for n in range(1, done + pending + 1)]


def dump(entries, groups=None):
    config = {name: {"ranks": str(ranks)} for name, ranks in (groups or {}).items()}
    return pickle.dumps({"version": "2.10", "pg_config": config, "entries": entries}, protocol=2)


def job(*ranks, groups=None):
    """None stands for a rank that left no dump."""
    return read_dumps(
        (Path(f"trace_{rank}"), dump(entries, groups))
        for rank, entries in enumerate(ranks)
        if entries is not None
    )


@pytest.mark.parametrize(
    "ranks",
    [
        [calls(9, 2), calls(9, 1), calls(9, 3)],
        [calls(10, 1), calls(9, 1), calls(9, 2)],
        [calls(30, 1), calls(20), calls(30)],
    ],
    ids=["all in one call", "one is finishing", "dumped at different times"],
)
def test_calls_in_flight_are_no_hang(ranks):
    assert verdict(job(*ranks)) is None


def test_a_dump_written_just_after_the_call_is_no_hang(tmp_path):
    files = [(tmp_path / "_dump_0", dump(calls(9, 1))), (tmp_path / "_dump_1", dump(calls(9)))]
    for seconds, expected in [(0.15, None), (30, ((1,), ()))]:
        for path, content in files:
            path.write_bytes(content)
            os.utime(path, ns=(START_NS + int(seconds * 1e9),) * 2)
        assert verdict(read_dumps(files)) == expected


@pytest.mark.parametrize("retired", [False, True], ids=["while waiting", "after the timeout"])
def test_gloo_waits_are_followed_through_unnamed_subgroups(retired):
    def rank(*groups):
        found = []
        for group, count, waits in groups:
            found += calls(count - waits, waits, "gloo:all_reduce", group=group)
        found.sort(key=lambda call: call["time_created_ns"])
        return [{**call, "retired": call["retired"] or retired} for call in found]

    ranks = [
        rank(("1", 3, 0), ("3", 3, 1)),
        rank(("1", 3, 0), ("4", 3, 1)),
        rank(("2", 3, 1), ("3", 2, 0)),
        rank(("2", 2, 0), ("4", 2, 0)),
    ]
    assert verdict(job(*ranks, groups={"": []})) == ((3,), ())
    if not retired:
        assert verdict(job(*ranks[:3], groups={"": []})) == ((3,), ())


def test_the_odd_size_is_outvoted():
    odd = [*calls(9), entry("nccl:all_reduce", 10, done=False, size=9)]
    hang = find_hang(find_topology(job(calls(9, 1), odd, calls(9, 1))))
    assert hang.culprits == (1,)
    assert "36 bytes" in hang.headline


def test_all_to_all_sizes_may_differ():
    assert verdict(job(*(calls(9, 1, "nccl:all_to_all", size=size) for size in (1, 2, 3)))) is None


def test_a_batch_of_transfers_has_the_state_of_the_entry_that_closes_it():
    def batch(number, done, closed=True):
        names = ["nccl:send 0->1", "nccl:recv 0<-1"]
        inner = [entry(name, 0, False, "5", number) for name in names]
        return inner + [entry("nccl:coalesced", 0, done, "5", number)] * closed

    entries = [*batch(1, True, closed=False), *batch(2, True), *batch(3, False)]
    table = read_dumps([(Path("_dump_2"), dump(entries, {"5": [2, 6]}))]).operations
    assert table.state.tolist() == [COMPLETED] * 4 + [PENDING] * 2
    assert set(table.peer.tolist()) == {6}


@pytest.mark.parametrize(
    "pattern", ["_dump_{}", "job77_trace_{}.json.gz", "rank_{}_step_500.pkl", "rank{}/trace_9.json"]
)
def test_the_rank_comes_from_the_path(pattern):
    evidence = read_dumps((Path(pattern.format(rank)), dump(calls(2))) for rank in (1, 3))
    assert list(evidence.ranks) == [1, 3]


def test_groups_correct_a_name_that_holds_the_local_rank():
    evidence = read_dumps([(Path("trace_1"), dump(calls(2), {"1": [8, 9], "2": [1 + 8, 17]}))])
    assert list(evidence.ranks) == [9]


def test_the_first_version_is_read():
    old = [{"pg_id": 0, "seq_id": 4, "profiling_name": "nccl:all_reduce", "state": "started"}]
    content = json.dumps(old).encode()
    assert looks_like_dump(content)
    assert read_dumps([(Path("0.json"), content)]).operations.sequence.tolist() == [4]


def test_the_line_is_the_innermost_of_the_users_own():
    frames = [
        {"filename": "/env/site-packages/torch/distributed/c10d.py", "line": 1, "name": "barrier"},
        {"filename": "train.py", "line": 12, "name": "step"},
        {"filename": "train.py", "line": 40, "name": "main"},
    ]
    assert job(calls(1, frames=frames)).ranks[0].line == "train.py:12 in step"


def test_a_pickle_that_names_code_is_refused():
    evidence = read_dumps([(Path("_dump_0"), pickle.dumps({"entries": Path("x")}))])
    assert not evidence.ranks
    assert "refers to code" in evidence.warnings[0]


@pytest.mark.parametrize("content", [b"", dump(calls(9))[:-40], b'{"entries": 3}', b"[[[["])
def test_a_damaged_dump_is_named_and_its_rank_has_no_data(content):
    contents = [dump(calls(9, 1)), dump(calls(9, 1)), content]
    evidence = read_dumps((Path(f"_dump_{rank}"), each) for rank, each in enumerate(contents))
    assert "_dump_2" in evidence.warnings[0]
    assert verdict(evidence) == ((2,), ())


def test_a_profiler_trace_is_no_dump():
    assert not looks_like_dump(b'{"distributedInfo": {"pg_config": [{"pg_name": "0"}]}}')
