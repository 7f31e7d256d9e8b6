"""The capture, the logger and the detector on real gloo ranks."""

import json
import os
import re
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_report import Study
from tests.support.processes import torchrun, write_script

ALL = [0, 1, 2, 3]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("cases"), Path.cwd()
    os.chdir(folder)
    try:
        done = torchrun(4, Path(__file__).with_name("collective_cases.py"))
    finally:
        os.chdir(before)
    assert "scalability" not in done.stderr
    return [json.loads((folder / f"found-{rank}.json").read_text()) for rank in ALL]


def kinds(case):
    return [tuple(call[:2]) for call in case["calls"]]


def test_direct_calls_are_seen_once_with_their_full_buffers(found):
    for rank in found:
        assert kinds(rank["direct"]) == [
            *[("all_reduce", 32), ("all_gather", 128), ("reduce_scatter", 32), ("all_to_all", 32)],
            *[("broadcast", 32), ("all_gather", 48), ("reduce", 20), ("gather", 32)],
            *[("scatter", 32), ("barrier", 0), ("barrier", 0)],
        ]
        assert [call[2:4] for call in rank["direct"]["calls"]] == [[ALL, n] for n in range(1, 12)]


def test_an_async_call_lasts_until_it_ends_and_not_until_it_is_waited_for(found):
    reduction, send, receive = found[0]["subgroup"]["calls"]
    assert reduction[:4] == ["all_reduce", 16, [0, 2], 1]
    assert 0.2e9 < reduction[5] < 0.9e9
    assert (send[:5], receive[:5]) == (["send", 24, [0, 2], 1, 2], ["recv", 24, [0, 2], 1, 2])


def test_the_calls_inside_ddp_fsdp_dtensor_and_compiled_code_are_seen(found):
    for rank in found:
        assert kinds(rank["ddp"]).count(("all_reduce", 128)) == 3
        assert kinds(rank["fsdp"]).count(("reduce_scatter", 128)) == 3
        assert ("all_gather", 128) in kinds(rank["fsdp"])
        assert kinds(rank["dtensor"]) == [("reduce_scatter", 32), ("all_gather", 32)]
        assert kinds(rank["compiled"]) == [("all_reduce", 36)] * 2


@pytest.mark.parametrize("case", ["direct", "subgroup", "ddp", "fsdp", "dtensor", "compiled"])
def test_every_call_is_timed_and_no_result_changes(found, case):
    for rank in found:
        assert rank[case]["identical"]
        assert all(call[5] for call in rank[case]["calls"])
        assert rank["removed"]


def test_memory_is_bounded_and_counts_stay_exact(found):
    (half, whole), count, released = found[0]["memory"]
    assert (count, released) == (5000, True)
    assert whole - half < 50_000


def test_the_straggler_table_splits_latency_into_transfer_and_waiting(found):
    summary, stragglers = found[0]["tables"].split("Breakdown with straggler effect")
    assert "all_reduce | [Caller Func: synchronise]" in summary
    total_ms = float(re.search(r"1\.0 KB\s+5\s+(\S+)", summary)[1])
    transfer_ms, waiting_ms = map(float, re.search(r"KB\s+5\s+(\S+)\s+(\S+)", stragglers).groups())
    assert transfer_ms + waiting_ms == approx(total_ms, abs=0.02)
    assert waiting_ms == approx(500, rel=0.4)
    assert "waited most for rank 3" in stragglers


@pytest.mark.integration
def test_a_recorded_job_gives_a_communication_section_and_the_detectors_metrics(store, shared_data):
    script = write_script("""
        import time, urllib.request, torch, torch.distributed as dist
        from scalability_profiling import Recorder, StragglerDetector

        dist.init_process_group("gloo")
        rank, detector = dist.get_rank(), StragglerDetector()
        detector.configure(2, rank, port=0)
        if rank == 0:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"http://127.0.0.1:{detector.port}").read()
        with Recorder("talk", strategy="ddp") as recorder:
            for epoch in recorder.epochs(3):
                for _ in recorder.steps(range(20)):
                    with detector:
                        time.sleep(0.06 if rank else 0.02)
                    dist.all_reduce(torch.ones(2**16))
                assert detector.report(1e12, 20) == (epoch > 0)
                if rank == 0:
                    with recorder.section("checkpoint"):
                        time.sleep(0.5)
    """)
    done = torchrun(2, script)
    assert re.search(
        r"MnRtt/Rnk: 2\d\.\d\dms/0 \| MxRtt/Rnk: 6\d\.\d\dms/1 \| MnPwr/Rnk: n/a", done.stderr
    )
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("talk").experiment_id])
    metrics = run.data.metrics
    assert (metrics["straggler/slowest_rank"], metrics["collective_calls/all_reduce"]) == (1, 60)
    assert metrics["collective_waiting_s"] == approx(20 * 0.04 / 2, rel=0.15)
    study = Study.from_mlflow("talk")
    row = study.collectives().set_index("size_bytes").loc[2**18]
    assert (row.operation, row.calls, row.group_size) == ("all_reduce", 60, 2)
    assert row.transfer_s < 0.02
    assert row.busbw_gb_s == approx(2**18 / row.transfer_s / 1e9, rel=0.05)
    report = study.report("out", nccl_tests=shared_data / "nccl-tests/nccl_allreduce.log")
    names = {path.stem for path in report.files}
    assert {"bus_bandwidth_plot", "transfer_vs_waiting_plot", "lateness_heat_map"} <= names
