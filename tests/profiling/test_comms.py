"""DeepSpeed's interface, and the capture on torch's `fake` backend."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.testing._internal.distributed.fake_pg import FakeStore

from scalability_profiling import CommsLogger, comms
from scalability_profiling.collectives import hook
from scalability_profiling.comms import tables
from scalability_profiling.errors import InputError
from scalability_profiling.shared import schema
from tests.support.recording import as_rank, only_job, only_summary


@pytest.fixture
def ranks_512():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=512)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("all_reduce", (16, 12)),
        ("inference_all_reduce", (16, 12)),
        ("all_gather_into_tensor", (32, 24)),
        ("reduce_scatter_tensor", (32, 24)),
        ("all_to_all_single", (8, 6)),
        *((name, (8, 8)) for name in ("gather", "scatter", "isend", "reduce", "barrier", "new")),
    ],
)
def test_a_megabyte_in_a_millisecond_among_four(name, expected):
    assert comms.calc_bw_log(name, 10**6, 1.0, world_size=4) == approx(expected)
    assert comms.calc_bw_log(name, 0, 1.0) == comms.calc_bw_log(name, 8, 0) == (0, 0)


def test_the_helpers():
    def gather(out, input_list, group=None, log_name="x"):
        return comms.get_debug_log_name({"log_name": log_name}, debug=True)

    tensors = [torch.zeros(3), torch.zeros(2, dtype=torch.float64)]
    assert [comms.convert_size(n) for n in (0, 1536, 2**30)] == ["0B", "1.5 KB", "1.0 GB"]
    assert comms.get_default_args(gather) == {"group": None, "log_name": "x"}
    assert (comms.get_tensor_position(gather), comms.get_tensor_position(len)) == (1, -1)
    assert comms.get_msg_size_from_args(gather, 0, tensors) == 28
    assert comms.get_msg_size_from_args(gather, 0, input_list=tensors) == 28
    assert comms.get_msg_size_from_args(len, []) == 0
    assert gather(0, 0) == "x | [Caller Func: test_the_helpers]"


def test_averages_are_trimmed_and_totals_stay_exact_in_bounded_memory():
    logger = CommsLogger()
    for latency in [0, *[2] * 8, 84]:
        logger.append("broadcast", "b", latency, 10**6)
    assert logger.log_all().split()[-5:] == ["10", "100.00", "2.00", "3.51", "3.51"]
    for index in range(20_000):
        logger.append("all_reduce", "same", 0.5, 8)
        logger.append("all_to_all", "varied", 1, index)
    assert "20000 10000.00" in " ".join(logger.log_all().split())
    assert len(logger.comms_dict["same"][8][1]) <= 2000
    assert len(logger.comms_dict["varied"]) < 300
    assert sum(entry[0] for entry in logger.comms_dict["varied"].values()) == 20_000


@pytest.mark.parametrize("as_object", [True, False])
def test_settings_choose_the_operations_and_bandwidth_uses_the_group(ranks_512, as_object, caplog):
    section = {"enabled": True, "prof_all": False, "prof_ops": ["reduce_scatter"], "verbose": True}
    config = SimpleNamespace(comms_logger_enabled=True, comms_logger=SimpleNamespace(**section))
    four = dist.new_group([0, 1, 2, 3])
    with CommsLogger(config if as_object else {"comms_logger": section, "fp16": {}}) as logger:
        dist.all_reduce(torch.zeros(1))
        dist.reduce_scatter_tensor(torch.zeros(100), torch.zeros(400), group=four)
        logger.stop_profiling_op(["reduce_scatter"])
        dist.reduce_scatter_tensor(torch.zeros(100), torch.zeros(400), group=four)
    ((name, sizes),) = logger.comms_dict.items()
    count, (latency_ms,), (algorithm,), (bus,) = sizes[400]
    assert (name, count) == ("reduce_scatter_tensor", 1)
    assert (algorithm, bus) == approx((1600 * 8e-6 / latency_ms, 1200 * 8e-6 / latency_ms))
    assert "comm op: reduce_scatter_tensor" in caplog.text


def test_a_misspelt_setting_is_named():
    with pytest.raises(InputError, match="prof_op'"):
        CommsLogger({"comms_logger": {"prof_op": []}})


def test_a_torch_that_cannot_be_hooked_is_a_warning(ranks_512, monkeypatch, caplog):
    monkeypatch.setattr(hook, "measure", lambda payload: (0, None))
    with CommsLogger() as logger:
        dist.all_reduce(torch.zeros(1))
    assert (logger.comms_dict, "cannot be captured" in caplog.text) == ({}, True)


def test_a_long_job_keeps_fewer_rows_and_exact_totals(ranks_512, clock):
    tensor = torch.zeros(4)
    with as_rank() as recorder:
        for _ in recorder.steps(range(40)):
            for _ in range(1000):
                dist.all_reduce(tensor)
            clock.sleep(1)
    rank = only_job().ranks[0]
    sequences = rank.tables["collectives"]["sequence"].tolist()
    assert len(sequences) < 27_000
    assert sum(map(schema.weight_of_call, sequences)) == approx(40_000, abs=256)
    assert [(t.calls, t.group_size) for t in only_summary().traffic] == [(40_000, 512)]
    assert rank.info.groups[0].members == "0:512:1"


@given(st.lists(st.integers(0, 9), unique=True))
def test_members_read_back(members):
    assert list(schema.decode_members(schema.encode_members(members))) == members


def test_calls_of_two_blocks_are_not_taken_for_each_other(ranks_512):
    logger = CommsLogger()
    for size in (8, 2):
        with logger:
            dist.all_reduce(torch.zeros(size))
    first, second = (entry.identities for entry in logger._ledger.snapshot().values())
    assert len(first) == 1 and first != second


@pytest.mark.parametrize(
    "settings", ["ds_config.json", {"comms_logger": True}, {"enable": True}, {"enabled": "false"}]
)
def test_settings_that_would_do_nothing_are_refused(settings):
    with pytest.raises(InputError):
        CommsLogger(settings)


def test_the_longest_wait_is_named_though_rank_0_had_no_part_in_it():
    everyone = [{"a": 1.0}, {"a": 3.0}, {"b": 50.0}, {"b": 2.0}]
    assert "rank 2 waited most for rank 3: 48.00 ms" in tables.straggler_table({}, everyone)
