"""NeMo 2."""

from __future__ import annotations

import numpy as np

from scalability_report.sources.logs.description import NUMBER, Field, Format, Line, Logged
from scalability_report.sources.logs.megatron import PARAMETERS_LINE, count_parameters

_GROUPS = {"tensor model": "tp", "pipeline model": "pp", "context": "cp", "expert model": "ep"}


def _finish(logged: Logged) -> None:
    for words, degree in _GROUPS.items():
        if ranks := logged.facts.get(words):
            logged.facts[degree] = str(ranks.count(",") + 1)
    count_parameters(logged)
    logged.steps["step"] = logged.steps["step"] + 1  # It counts from 0.
    if "memory_bytes" in logged.steps:
        logged.steps["memory_gib"] = logged.steps["memory_bytes"] / 2**30
    if (losses := logged.steps.get("val_loss")) is not None:
        # Each line repeats the latest validation's, so only a change is news.
        for row in np.flatnonzero(np.isfinite(losses) & (np.diff(losses, prepend=np.nan) != 0)):
            logged.val_loss[int(logged.steps["step"][row]) - 1] = float(losses[row])


NEMO = Format(
    "NeMo",
    signs=("[NeMo ", "train_step_timing in s: "),
    lines=(
        Line(
            " parallel group: [",
            rf"Rank 0 has (?P<key>{'|'.join(_GROUPS)}) parallel group: \[(?P<value>[\d, ]+)\]",
            opens=True,
        ),
        Line("processes registered", r"Starting with (?P<world_size>\d+) processes", opens=True),
        PARAMETERS_LINE,
    ),
    fields=(
        Field("seconds", rf"train_step_timing in s: {NUMBER}"),
        Field("step", r"global_step: (\d{1,12}) "),
        Field("batch", r"global_batch_size: (\d{1,12}) "),
        Field("loss", rf"reduced_train_loss: {NUMBER}"),
        Field("tflops", rf"TFLOPS_per_GPU: {NUMBER}"),
        Field("tokens_per_gpu_s", rf"tokens_per_sec_per_gpu: {NUMBER}"),
        Field("memory_bytes", rf"max_memory_reserved: {NUMBER}"),
        Field("val_loss", rf"val_loss: {NUMBER}"),
    ),
    finish=_finish,
    flops_source="as NeMo logs them",
)
