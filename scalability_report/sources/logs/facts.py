"""A logged job's size, layout and model, from its lines and from what the user stated."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.training import Training
from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.wording import suggest
from scalability_report.sources.table import cells
from scalability_report.sources.table.headers import read_header
from scalability_report.sources.table.training import dense_flops, precision_of

_TEXTS = ("strategy", "workload", "gpu_model", "precision")
_COUNTS = (
    *("world_size", "nodes", "gpus_per_node", "dp", "tp", "pp", "cp", "ep", "zero", "micro_batch"),
    *("accumulation", "global_batch_size", "sequence_length"),
    *("parameters", "layers", "hidden_size"),
)
_SYNONYMS = {"gpus": "world_size", "workers": "world_size", "other_strategy": "strategy"}
_SYNONYMS |= {"batch_size": "micro_batch"}
_NO_SIZE = (
    "it does not state its size. Add --set gpus=N or, if the size is in the files' or folders' "
    "names, a pattern such as --name-pattern '{gpus}gpu'"
)
_SHAPE_CONVENTION = (
    "computed from the log as 6N + 12·L·h·s a token, which holds for a dense transformer with no "
    "frozen weights"
)


def common_keys(stated: Mapping[str, str]) -> dict[str, str]:
    """Return the values of `--set` and `--name-pattern` under the names that formats use.

    Raises InputError for a key that says nothing of a logged job, or a value that it cannot have.
    """
    facts: dict[str, str] = {}
    for key, value in stated.items():
        meaning = read_header(0, key).meaning or ""
        meaning = _SYNONYMS.get(meaning, meaning)
        if meaning in ("label", "setting"):
            name = "workload" if meaning == "label" else "strategy"
            facts[name] = ", ".join(filter(None, [facts.get(name), f"{key} {value}"]))
        elif meaning in _TEXTS or (meaning, value) == ("zero", "0"):
            facts[meaning] = value
        elif meaning in _COUNTS:
            try:
                facts[meaning] = str(cells.amount(value, ".", None))
            except cells.CellError as error:
                raise InputError(f"The value “{value:.40}” for {key} {error}.") from None
        elif key != "cells":  # That is for the tables among the files.
            offer = suggest(key, ["gpus", *_COUNTS[1:], *_TEXTS], "keys")
            raise InputError(f"A log has no “{key:.40}” to set. {offer}")
    return facts


class Facts:
    """One job's facts by their common names. What the log states outranks what the user does."""

    def __init__(self, logged: Mapping[str, str], stated: Mapping[str, str]) -> None:
        known = {name: value for name, value in logged.items() if value}
        names = {name: stated[name] for name in ("strategy", "workload") if name in stated}
        self.texts = {**stated, **known, **names}
        self.warnings = [
            f"The log has {name} {self.texts[name]}, which is used in place of {value}."
            for name, value in stated.items()
            if name in _COUNTS and self.count(name) != int(value)
        ]

    def count(self, name: str) -> int | None:
        match = re.fullmatch(r"(\d{1,15})(\.0*)?", self.texts.get(name, "").replace(",", ""))
        return int(match[1]) if match else None

    def size(self) -> tuple[int, bool]:
        """Return the job's size, and whether that counts nodes. Raises DamagedRunError without."""
        nodes, each, dp = (self.count(name) for name in ("nodes", "gpus_per_node", "dp"))
        by_layout = dp and dp * self._split()
        size = self.count("world_size") or (nodes and each and nodes * each) or by_layout
        if not (size or nodes):
            raise DamagedRunError(_NO_SIZE)
        return size or nodes or 0, not size

    def of_job(self, size: int, in_nodes: bool, batch: int | None) -> JobFacts:
        """Return the hardware, batch and layout. `batch` is the global one of the steady steps."""
        nodes, each = self.count("nodes"), self.count("gpus_per_node")
        layout = None if in_nodes else self._layout(size)
        micro_batch, batch = self.count("micro_batch"), batch or self.count("global_batch_size")
        if layout and micro_batch:
            passes = self.count("accumulation")
            batch = batch or (passes and passes * micro_batch * layout.dp)
            if batch and batch % (micro_batch * layout.dp) == 0:
                passes = batch // (micro_batch * layout.dp)
            layout = replace(layout, micro_batch=micro_batch, accumulation=passes)
        return JobFacts(
            nodes=nodes or (each and -(-size // each)),
            gpu_model=self.texts.get("gpu_model"),
            batch_size=batch // layout.dp if batch and layout and batch % layout.dp == 0 else None,
            global_batch_size=batch,
            layout=layout,
        )

    def of_training(self, batch: int | None) -> Training:
        """Return the model and its tokens, with the FLOPs that its shape implies."""
        length = self.count("sequence_length")
        training = Training(
            parameters=self.count("parameters"),
            copied_parameters=self.count("copied_parameters") or 0,
            precision=precision_of(self.texts.get("precision", "")),
            sequence_length=length,
            tokens_per_step=batch and length and batch * length,
        )
        flops = dense_flops(training, self.count("layers"), self.count("hidden_size"))
        if flops and "has_experts" not in self.texts:
            return replace(training, flops_per_token=flops, flops_source=_SHAPE_CONVENTION)
        return training

    def _split(self) -> int:
        return math.prod(self.count(name) or 1 for name in ("tp", "pp", "cp"))

    def _layout(self, size: int) -> Layout | None:
        if not any(self.count(name) for name in ("dp", "tp", "pp", "cp")):
            return None
        dp, left_over = divmod(size, self._split())
        if left_over or self.count("dp") not in (None, dp):
            self.warnings.append(
                f"The layout does not multiply to the size of {size:,}, so it is left out. Give "
                "the degrees that the log lacks, as with --set tp=2."
            )
            return None
        tp, pp, cp, ep = (self.count(name) or 1 for name in ("tp", "pp", "cp", "ep"))
        return Layout(dp, tp, pp, cp, ep, self.count("zero"))
