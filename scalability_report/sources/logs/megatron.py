"""Megatron-LM and its forks."""

from __future__ import annotations

import datetime

from scalability_profiling.shared.job.wall import WallTime
from scalability_report.sources.logs.description import NUMBER, Field, Format, Line, Logged

_ARGUMENTS = {
    "num_layers": "layers",
    "hidden_size": "hidden_size",
    "seq_length": "sequence_length",
    "micro_batch_size": "micro_batch",
    "batch_size": "micro_batch",
    "global_batch_size": "global_batch_size",
    "expert_model_parallel_size": "ep",
    "context_parallel_size": "cp",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "train_iters": "planned_steps",
}
#: Arguments that change the speed, so that runs which differ in them are not true repeats.
_SETTINGS = (
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "sequence_parallel"),
    *("checkpoint_activations", "use_flash_attn", "overlap_grad_reduce", "overlap_param_gather"),
    *("tp_comm_overlap", "num_layers_per_virtual_pipeline_stage", "transformer_impl"),
    *("num_attention_heads", "num_query_groups", "ffn_hidden_size", "cpu_optimizer"),
)
_OTHERS = (
    *("fp16", "bf16", "fp8", "deepspeed", "zero_stage", "use_distributed_optimizer", "num_experts"),
    *("untie_embeddings_and_output_weights", "max_position_embeddings"),
)
#: A step with full recomputation does four passes' worth of FLOPs, of which MFU counts three.
_WITHOUT_RECOMPUTATION = 3 / 4

#: NeMo prints this too.
PARAMETERS_LINE = Line(
    "number of parameters on (",
    r"on \(tensor, pipeline\) model parallel rank \((\d+) ?, ?(\d+)\): (\d+)\s",
    listed="parameters",
)


def count_parameters(logged: Logged) -> None:
    """Add up the shards' parameters, if every shard printed its own and none is an expert's."""
    shards = {(tp, pp): int(count) for tp, pp, count in logged.lists["parameters"]}
    tp, pp, hidden = (logged.number(name) or 1 for name in ("tp", "pp", "hidden_size"))
    stages = {stage: count for (_, stage), count in shards.items()}
    if len(stages) != pp or (logged.number("ep") or 1) > 1:
        return
    total = sum(stages.values()) * tp
    if pp > 1 and logged.facts.get("untie_embeddings_and_output_weights") != "True":
        total -= (logged.number("vocabulary") or 0) * hidden  # The last stage has a copy.
    # Each tensor-parallel rank holds the positions, and six vectors of each layer, whole.
    vectors = (logged.number("max_position_embeddings") or 0) + 6 * (logged.number("layers") or 0)
    logged.facts.setdefault("parameters", f"{total:.0f}")
    logged.facts["copied_parameters"] = f"{(tp - 1) * hidden * (vectors + 2):.0f}"


def _finish(logged: Logged) -> None:
    facts = logged.facts
    logged.take(_ARGUMENTS)
    logged.params = {name: facts[name] for name in _SETTINGS if name in facts}
    logged.name_shape()
    if experts := logged.number("num_experts"):
        logged.model += [f"{experts:,.0f} experts"] if experts > 1 else []
        facts["has_experts"] = "yes" if experts > 1 else ""
    count_parameters(logged)
    if billions := logged.number("billions"):
        facts.setdefault("parameters", f"{billions * 1e9:.0f}")
    if "fp16" in facts:
        in_use = [
            n for n in ("fp8", "bf16", "fp16") if facts.get(n, "None") not in ("None", "False")
        ]
        facts["precision"] = [*in_use, "fp32"][0]
    if facts.get("deepspeed") == "True":
        facts["strategy"] = "megatron-deepspeed"
        logged.take({"zero_stage": "zero"})
    elif "use_distributed_optimizer" in facts:
        facts["zero"] = str(int(facts["use_distributed_optimizer"] == "True"))
    steps = logged.steps
    if "ms" in steps:
        steps["seconds"] = steps.pop("ms") / 1e3
    if "tflops" not in steps and "hardware_tflops" in steps and "checkpoint_activations" in facts:
        recomputes = facts["checkpoint_activations"] == "True"
        steps["tflops"] = steps["hardware_tflops"] * (_WITHOUT_RECOMPUTATION if recomputes else 1)
    if peaks := [float(mib) for (mib,) in logged.lists["memory"]]:
        facts["memory_gib"] = str(max(peaks) / 1024)
    logged.val_loss = {int(step): float(loss) for step, loss in logged.lists["validation"]}
    logged.paused_after = {*logged.val_loss, *(int(step) for (step,) in logged.lists["saves"])}
    logged.completed = "done" in facts
    if (first_s := logged.number("initialising_s")) is not None and {"ready", "began"} <= {*facts}:
        ready, began = (datetime.datetime.fromisoformat(facts[name]) for name in ("ready", "began"))
        logged.wall = WallTime(startup=first_s + max((began - ready).total_seconds(), 0))


_DATE = r"datetime: (?P<{}>\d{{4}}-(?:0[1-9]|1[0-2])-[0-3]\d [0-2]\d:[0-5]\d:[0-5]\d)"
_SIZE = r"(?:[^\n]{{0,300}}?{}[- ]size: ?(?P<{}>\d+))?"

MEGATRON = Format(
    "Megatron",
    signs=("using world size: ", "elapsed time per iteration"),
    lines=(
        Line(
            "using world size: ",
            r"using world size: (?P<world_size>\d+)(?=[\s,])"
            + "".join(
                f"(?={_SIZE.format(words, name)})"
                for name, words in {
                    "tp": "(?<!-)(?:tensor-|and )model-parallel",
                    "pp": "[ ,]pipeline-model-parallel",
                    "cp": ", context-parallel",
                    "dp": "data-parallel",
                }.items()
            ),
            opens=True,
        ),
        Line(
            "... ",
            rf"  (?<!\]   )(?P<key>{'|'.join([*_ARGUMENTS, *_SETTINGS, *_OTHERS])}) \.{{3,}} "
            r"\[?(?P<value>[\w.]{1,40})",
        ),
        PARAMETERS_LINE,
        Line("padded vocab", r"dummy tokens \(new size: (?P<vocabulary>\d+)\)"),
        Line("total parameters", r"and total parameters (?P<billions>[\d.]+) B"),
        Line("in billions", r"Total number of parameters in billions: (?P<billions>[\d.]+)\s"),
        Line("max reserved: ", r"max reserved: (\d+\.\d+)", listed="memory"),
        Line(
            "validation loss at",
            rf"validation loss at iteration (\d+)[^|\n]* \| lm.loss value: {NUMBER}",
            listed="validation",
        ),
        Line("saving checkpoint at", r"saving checkpoint at iteration +(\d+) ", listed="saves"),
        Line("time to initialize", r"initialize megatron \(seconds\): (?P<initialising_s>[\d.]+)"),
        Line("is initialized] ", r"\[after megatron is initialized\] " + _DATE.format("ready")),
        Line("training step] ", r"\[before the start of training step\] " + _DATE.format("began")),
        Line("training is done]", r"\[after training is (?P<done>done)\]"),
    ),
    fields=(
        Field("step", r"iteration +(\d{1,12})/ *\d+ \| (?!lr:)"),
        Field("ms", rf"elapsed time per iteration \(ms\): {NUMBER}"),
        Field("seconds", rf"elapsed time per iteration \(s\): {NUMBER}"),
        Field("batch", r"global batch size: +(\d{1,12}) "),
        Field("sequence_length", r"actual seqlen: +(\d{1,9}) "),
        Field("loss", rf"lm.loss: {NUMBER}"),
        Field("tflops", rf"\(TFLOP/s/GPU\): {NUMBER}"),
        Field("hardware_tflops", rf"TFLOPs: {NUMBER}"),
        Field("joules", rf"\(J/iter/GPU\): {NUMBER}"),
    ),
    finish=_finish,
    flops_source="as Megatron logs them, less any recomputation. Since 2024 it halves causal "
    "attention",
)
