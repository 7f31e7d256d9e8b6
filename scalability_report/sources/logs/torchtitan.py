"""torchtitan."""

from __future__ import annotations

import datetime
import math
import re

from scalability_profiling.shared.job.wall import WallTime
from scalability_report.sources.logs.description import NUMBER, Field, Format, Line, Logged

_TIME = r"(?P<{}>\d{{4}}-(?:0[1-9]|1[0-2])-[0-3]\d [0-2]\d:[0-5]\d:[0-5]\d),\d+ - [\w.]+ - INFO - "


def _finish(logged: Logged) -> None:
    facts = logged.facts
    mesh = re.findall(r"(\w+)=(\d+)", facts.get("degrees", ""))
    names, sizes = (re.findall(r"\w+", facts.get(key, "")) for key in ("names", "sizes"))
    degrees = {name: int(size) for name, size in mesh or zip(names, sizes, strict=False)}
    if degrees or "dimensions" in facts:
        replicas = {name: size for name, size in degrees.items() if name.startswith("dp")}
        splits = {name: degrees.get(name, 1) for name in ("tp", "pp", "cp")}
        dp = math.prod(replicas.values())
        is_sharded = any(size > 1 for name, size in replicas.items() if name != "dp_replicate")
        stated = {**splits, "dp": dp, "ep": degrees.get("ep", 1), "zero": 3 if is_sharded else 0}
        stated["world_size"] = dp * math.prod(splits.values())
        facts.update({name: str(value) for name, value in stated.items()})
    logged.model += [facts["model"]] if "model" in facts else []
    if dense := logged.number("dense"):
        facts.setdefault("parameters", f"{dense + (logged.number('sparse') or 0):.0f}")
    facts["precision"] = "fp8" if "float8" in facts else ""
    if "unknown_peak" in facts:  # Its MFU then rests on the A100's peak.
        logged.steps.pop("mfu_pct", None)
    logged.val_loss = {int(step): float(loss) for step, loss in logged.lists["validation"]}
    logged.paused_after = set(logged.val_loss)
    logged.completed = "done" in facts
    if {"started", "began"} <= facts.keys():
        started, began = (datetime.datetime.fromisoformat(facts[n]) for n in ("started", "began"))
        logged.wall = WallTime(startup=max((began - started).total_seconds(), 0))


TORCHTITAN = Format(
    "torchtitan",
    signs=("device mesh with", "  tps: ", "  wps: "),
    lines=(
        Line("Starting job", _TIME.format("started") + "Starting job", opens=True),
        Line(
            "device mesh with",
            r"Building (?:device mesh with parallelism: (?P<degrees>[\w=, ]+)|(?P<dimensions>\d)-D "
            r"device mesh with [\[(](?P<names>[\w', ]*)[\])], \[(?P<sizes>[\d, ]*)\])",
            opens=True,
        ),
        Line(
            "local batch size",
            r"local batch size (?P<micro_batch>\d+), global batch size (?P<global_batch_size>\d+), "
            r"(?:gradient accumulation steps \d+, )?sequence length (?P<sequence_length>\d+)"
            r"(?:, total steps (?P<planned_steps>\d+))?",
        ),
        Line(
            " capacity: ",
            r"(?:CUDA|GPU|XPU) capacity: (?P<gpu_model>[^\n(]{1,80}?)(?: \(\d+\))? with "
            r"(?P<capacity_gib>[\d.]+)GiB",
        ),
        Line(
            "total parameters",
            r"Model (?P<model>[^\n]{1,80}?) size: (?P<parameters>[\d,]+) total parameters",
        ),
        Line("Float8", r"(?P<float8>Swapped to Float8Linear|Float8 [\w ]{0,30}training active)"),
        Line(
            "Total parameter count",
            r"Total parameter count: dense (?P<dense>[\d,]+), sparse (?P<sparse>[\d,]+),",
        ),
        Line("Peak flops undefined", r"Peak flops (?P<unknown_peak>undefined)"),
        Line("Training starts at", _TIME.format("began") + "Training starts at"),
        Line("validate step:", rf"validate step: *(\d+) +loss: +{NUMBER}", listed="validation"),
        Line("Training completed", r"Training (?P<done>completed)"),
    ),
    fields=(
        Field("step", r"step:(?<!validate step:) *(\d{1,12}) +loss:"),
        Field("tokens_per_gpu_s", r" [tw]ps: +(\d[\d,]{0,20}) "),
        Field("loss", rf" loss: +{NUMBER}"),
        Field("memory_gib", rf"memory: +{NUMBER}"),
        Field("tflops", r"tflops: +(\d[\d,]{0,20}\.\d{1,9}) "),
        Field("mfu_pct", rf"mfu: +{NUMBER}"),
    ),
    finish=_finish,
    flops_source="as torchtitan logs them: 6N + 12·L·h·s a token, without an untied embedding",
)
