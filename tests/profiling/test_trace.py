import json
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared.trace.breakdown import (
    activity_of,
    operator_totals,
    step_edges,
    whole_span,
)
from scalability_profiling.shared.trace.events import COMMUNICATION, COMPUTE, read_trace

KINDS = {"gemm": "kernel", "ncclDevKernel_AllReduce": "kernel", "Memcpy HtoD": "gpu_memcpy"}


def event(name, category, start, duration, thread=1, **args):
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "ts": start,
        "dur": duration,
        "tid": thread,
        "args": args,
    }


def trace_of(*events):
    path = Path("trace.json")
    path.write_text(json.dumps({"traceEvents": events}))
    return read_trace(path)


def break_down(trace, windows=None):
    return activity_of(trace).within(whole_span(trace) if windows is None else windows)


def in_us(breakdown):
    return {name.replace("_ns", "_us"): ns / 1000 for name, ns in asdict(breakdown).items()}


def test_real_gpu_traces_give_the_reference_figures(shared_data):
    expected = json.loads((shared_data / "traces" / "expected.json").read_text())
    assert len(expected) > 15
    for name, figures in expected.items():
        del figures["rank"]
        found = in_us(break_down(read_trace(shared_data / "traces" / name)))
        assert found == approx(figures, abs=0.01), name


@given(
    st.lists(
        st.tuples(st.sampled_from(list(KINDS)), st.integers(0, 60), st.integers(1, 20)), min_size=1
    )
)
def test_the_breakdown_agrees_with_a_sweep_of_every_microsecond(work):
    parts = ("compute_only", "overlap", "exposed_comm", "exposed_memory", "idle", "span")
    expected = {f"{part}_us": 0 for part in parts}
    for now in range(min(w[1] for w in work), max(w[1] + w[2] for w in work)):
        compute, comm, copy = (any(n == k and a <= now < a + d for n, a, d in work) for k in KINDS)
        if compute:
            part = "overlap" if comm else "compute_only"
        else:
            part = "exposed_comm" if comm else "exposed_memory" if copy else "idle"
        expected[f"{part}_us"] += 1
        expected["span_us"] += 1
    trace = trace_of(*(event(name, KINDS[name], start, length) for name, start, length in work))
    assert in_us(break_down(trace)) == expected


def test_on_a_cpu_nested_operators_count_once_and_a_blocked_one_is_not_computing():
    trace = trace_of(
        event("aten::linear", "cpu_op", 0, 10),
        event("aten::addmm", "cpu_op", 2, 7),
        event("GatherBackward", "cpu_op", 20, 50),
        event("c10d::allreduce_", "cpu_op", 24, 1),
        event("gloo:all_reduce", "user_annotation", 25, 40, thread=2),
        event("aten::mm", "cpu_op", 30, 5),
    )
    assert list(in_us(break_down(trace)).values()) == [70, 20, 5, 35, 0, 10]
    totals = {total.name: total.total_ns for total in operator_totals(trace)}
    assert (totals["aten::linear"], totals["aten::addmm"]) == (3000, 7000)


def test_a_kernel_belongs_to_the_step_that_launched_it():
    trace = trace_of(
        event("cudaLaunchKernel", "cuda_runtime", 1, 1, correlation=1),
        event("cudaLaunchKernel", "cuda_runtime", 11, 1, correlation=2),
        event("gemm", "kernel", 5, 100, correlation=1),
        event("gemm", "kernel", 105, 100, correlation=2),
    )
    assert step_edges(trace, [(0, 10_000), (10_000, 20_000)]) == [5_000, 105_000, 205_000]


@pytest.mark.parametrize(
    "name",
    [
        "triton_poi_fused_all_reduce_0",
        "triton_poi_fused_all_to_all_single_clone_permute_view_0",
        "triton_red_fused__to_copy_all_gather_into_tensor_mean_12",
        "triton_per_fused_add_reduce_scatter_tensor_3",
        "triton_tem_fused_all_reduce_mm_1",
        "triton_for_fused_all_gather_into_tensor_0",
        "triton_spl_fused_all_reduce_cumsum_2",
        "triton_unk_fused_all_reduce_4",
        "triton_poi_fused_multimem_all_reduce__add_5",
        "triton_poi_fused_all_reduce_0_0d1d2de",
        "triton_poi_fused_all_reduce_0.kd",
        "decoder_triton_poi_fused_all_reduce_0",
        "cutlass_fused_all_reduce_mm_1a2b3c4d",
        "cutedsl_fused_all_gather_into_tensor_mm_1a2b3c4d",
        "nv_universal_gemm_fused_all_reduce_mm_1a2b3c4d",
        "pallas_fused_all_reduce_1a2b3c4d",
        "rocm_fused_all_reduce_mm_0",
        "cpp_fused_all_reduce_0",
    ],
)
def test_a_kernel_that_inductor_names_after_a_collective_is_compute(name):
    trace = trace_of(event(name, "kernel", 0, 10))
    assert (trace.kinds.tolist(), trace.collectives) == ([COMPUTE], [])


@pytest.mark.parametrize(
    "name",
    [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "rccl_main_kernel(ncclDevComm*, unsigned long, ncclWork*)",
        "void multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
        "void one_shot_all_reduce_kernel<float, 16, 8>(float**)",
        "void two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)",
        "void vllm::cross_device_reduce_1stage<__half, 4>(vllm::RankData*)",
        "nvshmemi_proxy_rma_entrypoint",
        "void deep_ep::intranode::dispatch<8, 768>(int4*)",
        "triton_all_reduce_kernel",
        "triton_fused_all_gather_matmul",
        "triton_one_shot_all_reduce_fused_rms_norm",
        "triton_persistent_fused_all_reduce",
        "fused_all_to_all_kernel",
        "cutlass_fused_gemm_reduce_scatter",
    ],
)
def test_a_kernel_that_moves_data_between_gpus_is_communication(name):
    assert trace_of(event(name, "kernel", 0, 10)).kinds.tolist() == [COMMUNICATION]
