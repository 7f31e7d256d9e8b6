"""Read the job that a row ran: its size, its layout and its batch."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.layout import DEGREES, Layout
from scalability_report.model import MAX_WORLD_SIZE
from scalability_report.sources.table.headers import SIZES
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.stated import column_flag

COUNTS_NODES = (
    "The table counts nodes, so a worker is a node. Add --set gpus_per_node=N to get GPU-hours; "
    "without it, --assume-watts is a node's power."
)
_SPLITS = (*DEGREES, "ep", "dp_shard", "dp_replicate", "zero")
#: DeepSpeed's stages and FSDP's strategies, in lower case and without punctuation.
_ZERO_STAGES = {
    **{f"{word}{n}": n for n in range(4) for word in ("", "z", "zero", "stage", "zerostage")},
    **dict.fromkeys(["noshard", "ddp", "no", "false", "off"], 0),
    "shardgradop": 2,
    **dict.fromkeys(["fullshard", "full", "fsdp", "fsdp2"], 3),
}


class LayoutMismatchError(ValueError):
    """A row's degrees do not fit its size. The message is the reason for leaving the row out."""


def read_size(row: Row) -> tuple[int, bool]:
    """Return the row's size, and whether it counts nodes."""
    given = [meaning for meaning in SIZES if meaning in row.columns]
    if not given:
        row.note("The table gives no size, so it is the product of the parallel degrees.")
        return math.prod(row.count(name) or 1 for name in (*DEGREES, "dp_shard")), False
    meaning = next((meaning for meaning in given if row.has(meaning)), given[0])
    size = row.count(meaning)
    if size is None:
        raise row.error(row.columns[meaning], "gives no size. Enter the number of workers")
    nodes, each = row.count("nodes"), row.count("gpus_per_node")
    if meaning == "gpus" and nodes and size % nodes:  # The column's meaning is in doubt.
        error = row.error(
            row.columns[meaning],
            f"does not divide among {nodes} nodes. If it is the “GPUs per node”, add "
            + column_flag("gpus_per_node", row.columns[meaning].text),
        )
        raise InputError(str(error))
    size *= (each or 1) if meaning == "nodes" else 1
    if size > MAX_WORLD_SIZE:
        raise row.error(row.columns[meaning], f"is over the limit of {MAX_WORLD_SIZE:,}")
    if in_nodes := meaning == "nodes" and not each:
        if len(given) > 1 or "gpus_per_node" in row.columns:
            raise row.error(row.columns[meaning], "is the row's only size. Add its GPUs")
        row.note(COUNTS_NODES)
    if meaning == "gpus" and row.has("workers") and row.count("workers") != size:
        row.note(f"The size is read from “{row.columns[meaning].text}”, not from the workers.")
    return size, in_nodes or row.text("size_unit") == "node"


def zero_stage(row: Row) -> int | None:
    """Return the ZeRO stage that the row's sharding amounts to, or None if it is none of them."""
    text = re.sub(r"^shardingstrategy|[\W_]|(?<=\d)[.,]0+$", "", row.text("zero").casefold())
    if text in ("1", "true", "yes", "on") and row.columns["zero"].text.casefold() == "fsdp":
        return _ZERO_STAGES["fsdp"]
    return 0 if row.text("zero").casefold() == "none" else _ZERO_STAGES.get(text)


def read_layout(row: Row, size: int, in_nodes: bool) -> Layout | None:
    """Return the row's layout, if the table has one. Raises LayoutMismatchError if it cannot be."""
    if not any(map(row.has, _SPLITS)):
        return None
    tp, pp, cp, ep = (_degree(row, name) or 1 for name in ("tp", "pp", "cp", "ep"))
    parts = {name: n for name in ("dp", "dp_replicate", "dp_shard") if (n := _degree(row, name))}
    dp, replica = math.prod(parts.values()), tp * pp * cp
    if in_nodes and not parts:
        row.note("The layout is left out, since the table gives neither the GPUs nor dp.")
        return None
    if not parts:
        dp = max(size // replica, 1)
        row.note("Where the table gives no dp, it is taken to be the size ÷ (tp × pp × cp).")
    elif dp * ep * replica == size:
        dp *= ep  # Some frameworks count the experts' ranks apart. Each reads its own batch.
    if dp * replica != size and not in_nodes:
        degrees = {**parts, "tp": tp, "pp": pp, "cp": cp}
        words = " × ".join(f"{name} {n:,}" for name, n in degrees.items() if n > 1 or name == "dp")
        relation = "is not" if parts else "does not divide"
        raise LayoutMismatchError(f"its layout, {words}, {relation} its size of {size:,}")
    zero = zero_stage(row)
    if zero is None and parts.get("dp_shard", 1) > 1:
        zero = _ZERO_STAGES["fsdp"]
    return Layout(dp, tp, pp, cp, ep, zero, row.count("micro_batch"), row.count("accumulation"))


def read_facts(row: Row, size: int, in_nodes: bool, layout: Layout | None) -> JobFacts:
    """Return the row's hardware and batch. The layout gains its accumulation, if that follows."""
    micro_batch, accumulation = row.count("micro_batch"), row.count("accumulation")
    batch_size, total = row.count("batch_size") or micro_batch, row.count("global_batch_size")
    replicas = layout.dp if layout else size
    if row.layout.is_summary:
        pass
    elif micro_batch and total and layout:
        passes, left_over = divmod(total, micro_batch * replicas)
        if not left_over and not accumulation:
            layout = replace(layout, accumulation=passes)
    elif batch_size and not total:
        header = row.columns["batch_size" if row.has("batch_size") else "micro_batch"]
        is_one_pass = header.per_worker and not (layout and layout.pp > 1)
        if micro_batch and accumulation and layout:
            total = micro_batch * accumulation * replicas
        elif is_one_pass:
            total = batch_size * (accumulation or 1) * replicas
    if micro_batch and total and layout and total % replicas == 0 and not row.has("batch_size"):
        batch_size = total // replicas  # As in a recording, it includes the accumulation.
    no_gpus = row.has("world_size") and row.cell("gpus") in ("0", 0.0)
    return JobFacts(
        nodes=row.count("nodes"),
        gpus=0 if no_gpus else None if in_nodes else row.count("gpus"),
        gpu_model=row.text("gpu_model") or None,
        batch_size=batch_size,
        global_batch_size=total,
        dataset_size=row.count("dataset_size"),
        layout=layout,
    )


def batch_multiplies_out(facts: JobFacts) -> bool:
    """Return whether the global batch is dp × micro-batch × accumulation, as far as is known."""
    layout, total = facts.layout, facts.global_batch_size
    if not (layout and layout.micro_batch and total):
        return True
    passes, left_over = divmod(total, layout.dp * layout.micro_batch)
    return not left_over and layout.accumulation in (None, passes)


def _degree(row: Row, name: str) -> int | None:
    """Return a parallel degree. Some tables write 0 for a kind of parallelism that is not used."""
    return None if row.text(name) == "0" else row.count(name)
