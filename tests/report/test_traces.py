"""`scalability trace`, on real traces and on synthetic ones."""

import gzip
import json
import random
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared.trace import decoding
from scalability_report import InputError, Study, analyse_traces
from scalability_report.cli import main
from tests.support.processes import run

PARTS = ("compute_only_us", "overlap_us", "exposed_comm_us", "exposed_memory_us", "idle_us")
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32"


def event(name, start, duration, category="kernel", **args):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "args": args}


def write(name, events, **info):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events, "distributedInfo": info}))
    return path


def write_job(folder, computes_us, clocks_us=None, transfer_us=100, steps=3, **args):
    """Each step is computation, then an all-reduce that ends when the slowest has sent."""
    step_us = max(computes_us) + transfer_us
    for rank, compute_us in enumerate(computes_us):
        events = []
        for step in range(steps):
            start = step * step_us + (clocks_us[rank] if clocks_us else 0)
            events += [
                event(f"ProfilerStep#{step}", start, step_us, "user_annotation"),
                event("gemm", start, compute_us),
                event(ALL_REDUCE, start + compute_us, step_us - compute_us, **args),
            ]
        write(f"{folder}/{rank}.json", events, rank=rank, world_size=len(computes_us))


def trace(*arguments):
    return CliRunner().invoke(main, ["trace", *map(str, arguments)])


def test_the_command_gives_the_reference_figures_of_every_real_trace(shared_data):
    folder = shared_data / "traces"
    found = json.loads(trace(folder, "--json").stdout)
    by_file = {str(Path(rank["file"]).relative_to(folder)): rank for rank in found["ranks"]}
    for name, figures in json.loads((folder / "expected.json").read_text()).items():
        assert {key: by_file[name][key] for key in figures} == approx(figures, abs=0.01), name
    assert by_file["single/cpu-only.json.gz"]["device"] == "cpu"
    assert [Path(one["file"]).name for one in found["skipped"]] == ["expected.json"]
    assert found["across_ranks"] is None


def test_real_ranks_are_matched_and_drawn(shared_data):
    done = trace(shared_data / "traces" / "dlrm-8-ranks", "--out", "figures")
    assert "From 8 matched collectives" in done.stdout
    assert "The others wait for rank 7" in done.stdout  # It has by far the least communication.
    assert {p.name for p in Path("figures").iterdir()} == {"trace_ranks.png", "trace_timeline.png"}
    some = analyse_traces(shared_data / "traces" / "sampled-2-of-128")
    assert some.to_dict()["missing_ranks"] == list(range(2, 128))
    assert "Ranks 2-127 of 128 are missing" in some.warnings[0]


def test_a_real_trace_gives_sizes_and_steps(shared_data):
    (rank,) = analyse_traces(shared_data / "traces/single/nccl-metadata.json.gz").to_dict()["ranks"]
    (bucket,) = (row for row in rank["collectives"] if row["size_bytes"] == 6637568 * 4)
    assert (bucket["operation"], bucket["calls"], bucket["group_size"]) == ("all_reduce", 3, 2)
    assert [step["step"] for step in rank["steps"]] == [4, 5, 6]
    for part in PARTS:
        assert sum(step[part] for step in rank["steps"]) == approx(rank[part])


@pytest.mark.parametrize("clocks_us", [None, [0, 7 * 10**9, -300, 10**15]])
def test_waiting_is_told_from_transfer_whatever_the_clocks(clocks_us):
    sizes = {"Collective name": "allreduce", "In msg nelems": 10**6, "dtype": "BFloat16"}
    write_job("job", [1000, 1000, 1700, 1100], clocks_us, **sizes, **{"Group size": 4})
    across = analyse_traces("job").to_dict()["across_ranks"]
    assert across["waited_for_rank"] == 2
    assert [rank["waiting_us"] for rank in across["ranks"]] == [2100, 2100, 0, 1800]
    assert {rank["transfer_us"] for rank in across["ranks"]} == {300}
    (transfer,) = across["transfers"]
    assert (transfer["algbw_gb_s"], transfer["busbw_gb_s"]) == approx((20, 30))


def test_a_balanced_job_blames_no_rank():
    write_job("job", [1000, 1002, 1001])
    assert "No single rank" in str(analyse_traces("job"))


def test_two_equally_slow_ranks_are_both_named():
    write_job("job", [1000, 1700, 1000, 1690])
    assert analyse_traces("job").to_dict()["across_ranks"]["waited_for_ranks"] == [1, 3]


def test_ranks_that_take_turns_at_being_late_are_not_named():
    for rank, lengths in enumerate([(100, 900, 100, 300), (900, 100, 900, 100)]):
        events = []
        for step, length in enumerate(lengths):
            events.append(event(f"ProfilerStep#{step}", 2000 * step, 2000, "user_annotation"))
            events.append(event("gemm", 2000 * step, 2000 - length))
            events.append(event(ALL_REDUCE, 2000 * (step + 1) - length, length))
        write(f"job/{rank}.json", events, rank=rank, world_size=2)
    assert analyse_traces("job").to_dict()["across_ranks"]["waited_for_rank"] is None


def test_a_rank_that_is_last_because_it_waited_in_a_broadcast_is_not_blamed():
    # Rank 2 is late, and passes the broadcast on to rank 3, which then comes last of all.
    for rank, (begin, end) in enumerate([(0, 10), (0, 10), (800, 810), (0, 830)]):
        events = [
            event("ncclDevKernel_Broadcast", begin, end - begin),
            event("gemm", end, 1000),
            event(ALL_REDUCE, end + 1000, 900 - end),
        ]
        write(f"job/{rank}.json", events, rank=rank, world_size=4)
    across = analyse_traces("job").to_dict()["across_ranks"]
    assert across["ranks"][3]["times_last"] == 1
    assert across["waited_for_ranks"] == [2]


@pytest.mark.parametrize("named", [True, False])
def test_ranks_of_different_groups_are_never_matched(named):
    for rank in range(4):
        pair, late = divmod(rank, 2)
        group = {"Collective name": "allreduce", "Process Group Name": str(pair)} if named else {}
        ends = [5000 + step * (9000 + 3000 * pair) for step in range(9)]
        length = 100 if late else 400
        events = [event(ALL_REDUCE, end - length, length, **group) for end in ends]
        write(f"job/{rank}.json", events, rank=rank, world_size=4)
    across = analyse_traces("job").to_dict()["across_ranks"]
    waits = across and [rank["waiting_us"] for rank in across["ranks"]]
    assert waits == ([2700, 0, 2700, 0] if named else None)


def test_a_trace_that_begins_a_collective_later_is_matched_by_time():
    for rank, first in enumerate((0, 1)):
        length = 900 - 800 * rank
        events = [event(ALL_REDUCE, 5000 * n - length, length) for n in range(first + 1, 6)]
        write(f"job/{rank}.json", events, rank=rank, world_size=2)
    early = analyse_traces("job").to_dict()["across_ranks"]["ranks"][0]
    assert (early["waiting_us"], early["unmatched_us"]) == (3200, 900)


WORK = st.tuples(
    st.sampled_from([("gemm", "kernel"), (ALL_REDUCE, "kernel"), ('a"},{"b', "gpu_memset")]),
    st.integers(0, 50_000),
    st.integers(1, 9000),
)


@given(st.lists(WORK, min_size=1, max_size=30), st.integers(0, 99), st.integers(20, 500))
def test_the_parts_add_up_in_any_order_at_any_date_and_block_size(work, seed, block_bytes):
    def parts(work, origin_us):
        events = [
            event(name, f"<{origin_us + at // 1000}.{at % 1000:03}>", ns / 1000, kind, x=[{}, {}])
            for (name, kind), at, ns in work
        ]
        text = json.dumps({"a": [{}, {}], "traceEvents": events, "deviceProperties": [{}, {}]})
        Path("t.json").write_text(text.replace('"<', "").replace('>"', ""))
        (rank,) = analyse_traces("t.json").to_dict()["ranks"]
        return [rank[part] for part in PARTS], rank["span_us"]

    expected, span_us = parts(work, 0)
    assert sum(expected) == approx(span_us)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_BYTES", block_bytes)
        shuffled = random.Random(seed).sample(work, len(work))
        assert parts(shuffled, 1_700_000_000_000_000) == (expected, span_us)


WHOLE = json.dumps({"traceEvents": [event("gemm", 0, 5, bandwidth=1)]}).encode()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (WHOLE[:-9], "cut short"),
        (gzip.compress(WHOLE)[:-12], "cut short"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "compression is damaged"),
        (b'{"name": "other"}', "no PyTorch profiler trace"),
        (b"\x89PNG\r\n", "not JSON"),
        (b'{"traceEvents": []}', "no kernel"),
        (b'{"traceEvents": [{"x":' + b"[" * 10**6, "limit of about 1,000 levels"),
        (gzip.compress(b" " * 2**20) * 4096, "64 MiB"),
        (WHOLE.replace(b'"ts": 0', b'"ts": 1e400'), "not a time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_the_other_ranks_are_analysed(content, reason):
    write_job("job", [1000, 1500])
    Path("job/bad.json").write_bytes(content)
    done = trace("job")
    assert (done.exit_code, "wait for rank 1" in done.stdout) == (0, True)
    assert "bad.json" in done.stderr
    assert reason in done.stderr
    assert trace("job/bad.json").exit_code == 2


def test_a_bomb_of_valid_events_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "RATIO_FROM_BYTES", 2**20)
    Path("bomb.json.gz").write_bytes(gzip.compress(b'{"traceEvents":[' + b'{"ph":"i"},' * 10**6))
    with pytest.raises(InputError, match="250 times its size"):
        analyse_traces("bomb.json.gz")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + WHOLE,
        WHOLE.replace(b'"bandwidth": 1', b'"bandwidth": inf'),
        WHOLE.replace(b'"bandwidth": 1', b'"bandwidth": '),
        WHOLE.replace(b"gemm", b"ge\xff\x01mm"),
        WHOLE.replace(b"}]}", b"},\n]}"),
        WHOLE[WHOLE.index(b"[") : -1],
    ],
    ids=["BOM", "inf", "no value", "bad bytes", "last comma", "bare list"],
)
def test_what_profilers_really_write_is_read(content):
    Path("t.json").write_bytes(content)
    assert analyse_traces("t.json").to_dict()["ranks"][0]["compute_only_us"] == 5


def test_published_traces_make_a_scaling_study_once(store):
    write_job("one", [900], transfer_us=100)
    write_job("four", [900] * 4, transfer_us=300)
    options = ["--experiment", "traced", "--strategy", "ddp", "--batch-size", 8]
    for folders in (["four/0.json"], ["one", "four"], ["four", "--world-size", 4]):
        assert trace(*folders, *options).exit_code == 0
    study = Study.from_mlflow("traced")
    points = study.summary()
    assert points.runs.tolist() == [1, 1]
    assert points.computation_fraction.tolist() == approx([0.9, 0.75])
    assert points.efficiency.tolist() == approx([1, 1000 / 1200])
    assert points.data_loading_fraction.isna().all()
    assert Path("out/computation_vs_communication_plot.png") in study.report("out").files
    shutil.copytree("four", "again")
    assert "not of one job" in trace("four", "again", *options).stderr


def test_json_needs_no_heavy_library():
    write_job("job", [1000, 1500])
    heavy = "('pandas', 'matplotlib', 'mlflow', 'torch', 'pyarrow', 'rich')"
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import scalability_report.cli"
    done = run("-c", f"{code} as c; c.main()", "trace", "job", "--json")
    assert len(json.loads(done.stdout)["ranks"]) == 2
