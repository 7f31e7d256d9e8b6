"""Tables of large-model runs: layouts, tokens, FLOPs and memory."""

from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

from scalability_report import Study
from scalability_report.report.export import best_layout_rows


def read(text, **keywords):
    Path("table.csv").write_text(text, "utf-8")
    return Study.from_csv("table.csv", **keywords)


def says(study, words):
    return any(words in warning for warning in study.warnings)


def test_the_playbook_gives_its_best_layouts(shared_data):
    study = Study.from_csv(shared_data / "gpu-runs" / "ultrascale.csv")
    best = [row for row in best_layout_rows(study._results) if row["workload"].startswith("8B")]
    rates = [round(row["tokens_per_s"] / row["world_size"]) for row in best]
    assert rates == [7503, 7290, 7186, 6555, 6028, 5428, 3101]
    assert [one.kind for one in study.excluded].count("failed") == 616


def test_every_mfu_of_llm_foundry_follows_from_its_tokens(shared_data):
    shapes = {"125m": (768, 12), "350m": (1024, 24), "760m": (1536, 24), "1b": (2048, 24)}
    shapes |= {"3b": (2560, 32), "7b": (4096, 32), "13b": (5120, 40), "30b": (7168, 48)}
    shapes["70b"] = (8192, 80)
    table = pd.read_csv(shared_data / "gpu-runs" / "llm-foundry.csv")
    table[["hidden_size", "layers"]] = [shapes[model] for model in table.model]
    study = read(table.drop(columns=["mfu_percent", "model_tflop_s"]).to_csv(index=False))
    found = {p.runs[0].run.name: p.rates.mfu * 100 for _, p in study._results.measured_points}
    assert found == approx({f"row {i + 2}": v for i, v in enumerate(table.mfu_percent)}, abs=0.01)


@pytest.mark.parametrize(
    "text",
    [
        "gpus,dp,tp,pp,zero,mbs,grad_acc,tokens_per_s\n16,2,4,2,3,2,8,8000",
        "GPUs,TP size,PP size,ZeRO stage,Micro-batch size,GBS,Tokens/s/GPU\n16,4,2,ZeRO-3,2,32,500",
        "DP,TP,PP,Sharding,MicroBatchSize,GradAccum,Tokens/GPU/s\n2,4,2,FULL_SHARD,2,8,500",
        "#-GPUs,FSDP,Tensor parallel,Pipeline parallel,CP,MBS,GA,TPS/GPU\n16,2,4,2,-,2,8,0.5k",
        "world_size,data_parallel_size,tensor_model_parallel_size,pipeline_model_parallel_size,"
        "zero_stage,micro_batch_size,gradient_accumulation_steps,Throughput\n"
        "16,2,4,2,3,2,8,8000 tokens/s",
    ],
)
def test_every_spelling_gives_the_same_layout(text):
    point = read(text).summary().iloc[0]
    keys = ["world_size", "dp", "tp", "pp", "zero", "micro_batch", "accumulation"]
    assert point[keys].tolist() == [16, 2, 4, 2, 3, 2, 8]
    assert (point.global_batch_size, point.tokens_per_s) == (32, approx(8000))
    assert pd.isna(point.samples_per_s)


@pytest.mark.parametrize(
    "columns",
    [
        "params,precision,seq_len,mfu,memory_gb\n1,9,7B,amp_bf16,4096,0.41,60.5",
        "Params (B),dtype,Context length,MFU (%),Peak memory (MiB)\n1,9,7,bfloat16,4k,41,61952",
        "Model size,Precision,SeqLen (T),MFU,Memory\n1,9,7000M,bf16-mixed,4096,41.0,60.5GiB(76%)",
    ],
)
def test_every_spelling_gives_the_same_model(columns):
    study = read(f"gpus,tokens/s,{columns}")
    keys = ["parameters", "precision", "sequence_length", "mfu", "peak_memory_gib"]
    assert study.summary().iloc[0][keys].tolist() == [7e9, "bf16", 4096, approx(0.41), 60.5]
    assert says(study, "GB is read as GiB") == ("memory_gb" in columns)


@pytest.mark.parametrize(
    ("text", "tokens_per_s"),
    [
        ("tokens/s,tokens/s/GPU\n8,1.2M,151234", 1_209_872),
        ("tokens/s,samples/s,seq_len\n8,1.2M,590.25,2048", 1_208_832),
        ("samples/s,tokens/s\n8,0,1234", 1234),
        ("step time (s),tokens/s\n8,2,1234", 1234),
        ("step time (s),global batch,seq_len\n8,2.5,10,2048", 8192),
        ("step time (s),global batch,tokens/s\n8,2.5,10,1234", 1234),
    ],
)
def test_the_most_precise_speed_is_used(text, tokens_per_s):
    assert read(f"gpus,{text}").summary().tokens_per_s[0] == approx(tokens_per_s)


def test_columns_that_disagree_are_named_and_only_a_fixed_length_is_derived():
    assert says(read("gpus,tokens/s,tokens/s/GPU\n8,1234,1234"), "does not agree")
    header = "gpus,samples/s,tokens/s\n"
    assert read(header + "1,100.1,205005").summary().sequence_length[0] == 2048
    assert read(header + "1,100.1,34721").summary().sequence_length.isna().all()


@pytest.mark.parametrize(
    ("header", "values"),
    [("TFLOP/s", (400, 300)), ("TFLOPS", (400, 1200)), ("Aggregate PFLOP/s", (0.4, 1.2))],
)
def test_flops_are_the_whole_jobs(header, values):
    points = read(f"gpus,{header}\n1,{values[0]}\n4,{values[1]}").summary()
    assert points.flops_per_s.tolist() == approx([4e14, 12e14])
    assert points.samples_per_s.isna().all()


def test_rows_without_a_result_say_what_they_tried():
    study = read(
        "model,gpus,dp,tp,status,tokens/s\na,4,4,1,ok,100\na,4,2,2,OOM,\na,4,1,4,crashed_or_oom,\n"
        "a,4,1,4,,OOM\na,4,4,2,ok,900\na,4,4,1,ok,9\na,4,4,1,ok,100"
    )
    kinds = [one.kind for one in study.excluded]
    assert kinds == ["out_of_memory", "failed", "out_of_memory", "unusable", "unusable"]
    _, crashed, _, wrong, slow = study.excluded
    assert (crashed.layout.tp, crashed.workload) == (4, "a")
    assert "crashed_or_oom" in crashed.reason
    assert "dp 4 × tp 2, is not its size of 4" in wrong.reason
    assert "11 times slower" in slow.reason
    assert study.summary().tokens_per_s.tolist() == approx([100])


@pytest.mark.parametrize(
    ("column", "one", "other"),
    [
        ("global_batch", 8, 64),
        ("activation_checkpointing", False, True),
        ("CPU offload", "no", "optimizer"),
        ("sharding", "FULL_SHARD", "HYBRID_SHARD"),
        ("precision", "int8", "int4"),
        ("params", 1.3, 2.7),
        ("layers", 12, 24),
        ("table", "Ethernet", "InfiniBand"),
    ],
)
def test_rows_that_differ_in_what_matters_are_never_averaged(column, one, other):
    study = read(f"gpus,dp,mbs,grad_acc,tokens/s,{column}\n2,2,4,1,90,{one}\n2,2,4,1,80,{other}")
    assert sorted(study.summary().tokens_per_s) == approx([80, 90])
    assert says(study, "is not the global batch") == (column == "global_batch")


@pytest.mark.parametrize(
    "text",
    [
        "model,gpus,tp,mbs,gbs,seq_len,params,tokens/s,mfu,memory_gb\na,2,1,1,8,512,1B,90,0.4,7\n"
        "a,2,2,1,8,512,1B,80,0.3,5\nb,2,2,1,8,512,2B,40,0.2,9\nb,4,2,1,8,512,2B,70,0.1,8",
        "gpus,gpu,precision,TFLOP/s/GPU\n1,A100,bf16,150\n2,A100,bf16,140",
        "gpus,time to train (min),energy_kwh\n1,20,1.5\n2,12,1.75",
        "gpus,step_time_s,tokens per step\n1,2,4096\n2,2.5,8192",
    ],
)
def test_our_own_summary_reads_back(text):
    original = read(text)
    original.summary().to_csv("summary.csv", index=False)
    pd.testing.assert_frame_equal(Study.from_csv("summary.csv").summary(), original.summary())
