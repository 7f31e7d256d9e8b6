"""DeepSpeed's engine, and its pipeline engine."""

from __future__ import annotations

import numpy as np

from scalability_report.sources.logs.description import NUMBER, Field, Format, Line, Logged

#: Its `world_size` counts only the replicas.
_CONFIG = {
    "world_size": "dp",
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch",
    "gradient_accumulation_steps": "accumulation",
    "zero_optimization_stage": "zero",
}
_PRECISIONS = {"bfloat16": "bf16", "fp16": "fp16"}
_LINES = (
    Line("DeepSpeedEngine configuration", "DeepSpeedEngine configuration", opens=True),
    Line(
        "print]   ",
        rf"print\]   (?P<key>{'|'.join(_CONFIG)}|(?:bfloat16|fp16)_(?:enabled|config)) \.* +"
        r"(?:enabled=)?(?P<value>\w+)\s",
    ),
    Line("dist_world_size=", r"dist_world_size=(?P<launched>\d+)\s", opens=True),
    Line("UNIQUE_PARAMS=", r"UNIQUE_PARAMS=(?P<parameters>\d+) "),
    Line(" layers=", r"stage=(\d+) layers=\d", listed="stages"),
)


def _finish(logged: Logged) -> None:
    facts = logged.facts
    logged.take(_CONFIG)
    facts["world_size"] = facts.get("launched", "")
    for name, precision in _PRECISIONS.items():
        if "True" in (facts.get(f"{name}_enabled"), facts.get(f"{name}_config")):
            facts["precision"] = precision
    if stages := set(logged.lists["stages"]):
        facts["pp"] = str(len(stages))
    if "rounded_s" in logged.steps:  # Each is rounded to three decimals, so the larger says more.
        steps = logged.steps
        if "samples_per_s" not in steps or np.nanmax(steps["rounded_s"]) > np.nanmax(
            steps["samples_per_s"]
        ):
            steps["seconds"] = steps["rounded_s"]
    elif "samples_per_s" in logged.steps:
        logged.warnings.append(
            "DeepSpeed times a step from the forward pass on, so waiting for data is not counted."
        )


DEEPSPEED = Format(
    "DeepSpeed",
    signs=("DeepSpeedEngine configuration", "dist_world_size=", "SamplesPerSec="),
    lines=_LINES,
    fields=(
        Field("samples_per_s", rf"(?:Curr|\d, )SamplesPerSec={NUMBER}"),
        Field("step", r"/(?:global_step=)?(\d{1,12}), (?:RunningAvg)?SamplesPerSec="),
        Field("memory_gib", rf"MaxMemAllocated={NUMBER}"),
    ),
    finish=_finish,
)
DEEPSPEED_PIPELINE = Format(
    "DeepSpeed",
    signs=("Partitioning pipeline stages", " iter time (s): "),
    lines=_LINES[3:],
    fields=(
        Field("step", r"steps: (\d{1,12}) loss: "),
        Field("samples_per_s", rf"samples/sec: {NUMBER}"),
        Field("rounded_s", rf"iter time \(s\): {NUMBER}"),
        Field("loss", rf" loss: {NUMBER}"),
    ),
    finish=_finish,
)
