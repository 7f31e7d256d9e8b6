"""Lay out the findings as tables for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import fmean

from scalability_profiling.shared.wording import (
    NOT_MEASURED,
    byte_size,
    counted,
    format_numbers,
    number,
    percent,
)
from scalability_report.render.document import Column, RowGroup, TextTable
from scalability_report.render.terminal import format_table
from scalability_report.traces.analysis import Findings
from scalability_report.traces.rows import Row, as_data, collective_rows

#: The most rows of a table. Further rows are in the JSON.
MAX_ROWS = 64

Cells = dict[Column, Callable[[Row], str]]


def describe(findings: Findings, top: int) -> str:
    """Return the findings as text, with the `top` longest kernels and collectives."""
    data = as_data(findings, top)
    ranks, across = data["ranks"], data["across_ranks"]
    label: Cells = {Column("Rank"): lambda row: "?" if row["rank"] is None else str(row["rank"])}
    if len({row["world_size"] for row in ranks}) > 1:
        label[Column("Of")] = lambda row: str(row["world_size"] or "?")
    repeated = len({row["rank"] for row in ranks}) < len(ranks)
    if repeated or any(trace.rank_assumed for trace in findings.traces):
        label[Column("File", numeric=False)] = lambda row: row["file"][-36:]
    parts = [
        _table(
            "Every instant of a span is in exactly one of the five parts.", label | _PARTS, ranks
        )
    ]
    if findings.waiting is not None or len(ranks) == 1:
        parts += _one_job(findings, ranks, top)
    if across:
        caption = (
            f"From {counted(across['matched_collectives'], 'matched collective')}. Transfer is the "
            "shortest duration among the ranks; waiting is the rest. Caused is what the others "
            "waited, as a mean, when this rank came last."
        )
        waits: Cells = {
            Column("Rank"): lambda row: str(row["rank"]),
            Column("Transfer", "ms"): _ms("transfer_us"),
            Column("Waiting", "ms"): _ms("waiting_us"),
            Column("Exposed waiting", "ms"): _ms("exposed_waiting_us"),
            Column("Not matched", "ms"): _ms("unmatched_us"),
            Column("Last", "times"): lambda row: str(row["times_last"]),
            Column("Caused", "ms"): _ms("caused_waiting_us"),
        }
        parts += [_table(caption, waits, across["ranks"]), _verdict(findings)]
    elif len(ranks) > 1:
        parts += _totals(findings, top)
    return "\n\n".join(filter(None, parts))


def _ms(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key] / 1000:,.3f}"


_PARTS: Cells = {
    Column("Span", "ms"): _ms("span_us"),
    Column("Compute only", "ms"): _ms("compute_only_us"),
    Column("Overlap", "ms"): _ms("overlap_us"),
    Column("Exposed comm.", "ms"): _ms("exposed_comm_us"),
    Column("Exposed memory", "ms"): _ms("exposed_memory_us"),
    Column("Idle", "ms"): _ms("idle_us"),
    Column("Comm. overlapped", "%"): lambda row: percent(row["overlap_fraction"]),
}


def _one_job(findings: Findings, ranks: list[Row], top: int) -> list[str]:
    """Return the table of steps and the tables of totals, for traces that are of one job."""
    steps: dict[int, list[Row]] = {}
    for step in (step for rank in ranks for step in rank["steps"]):
        steps.setdefault(step["step"], []).append(step)
    means = []
    for step_number, some in sorted(steps.items()):
        row = {key: fmean(step[key] for step in some) for key in some[0] if key.endswith("_us")}
        communication_us = row["overlap_us"] + row["exposed_comm_us"]
        share = row["overlap_us"] / communication_us if communication_us else None
        means.append({**row, "step": step_number, "overlap_fraction": share})
    caption = "Each profiler step, with the work that it launched" + (
        ", as the mean over ranks." if len(ranks) > 1 else "."
    )
    label: Cells = {Column("Step"): lambda row: str(row["step"])}
    return [_table(caption, label | _PARTS, means), *_totals(findings, top)]


def _totals(findings: Findings, top: int) -> list[str]:
    """Return the tables of the longest kernels and collectives, summed over the traces."""
    kernels: dict[str, Row] = {}
    for kernel in (kernel for trace in findings.traces for kernel in trace.kernels):
        row = kernels.setdefault(kernel.name, {"name": kernel.name, "calls": 0, "total_us": 0})
        row["calls"] += kernel.calls
        row["total_us"] += kernel.total_ns / 1000
    counts: Cells = {
        Column("Calls"): lambda row: f"{row['calls']:,}",
        Column("Time", "ms"): _ms("total_us"),
    }
    summed = ", summed over the traces" if len(findings.traces) > 1 else ""
    noun = "Kernel" if any(trace.on_device for trace in findings.traces) else "Operator"
    names: Cells = {Column(noun, numeric=False): lambda row: row["name"][:72]}
    longest = sorted(kernels.values(), key=lambda row: -row["total_us"])[:top]
    collectives = (c for trace in findings.traces for c in trace.collectives)
    sizes: Cells = {
        Column("Collective", numeric=False): lambda row: row["operation"],
        Column("Size"): lambda row: byte_size(row["size_bytes"]),
        Column("Group"): lambda row: str(row["group_size"] or NOT_MEASURED),
        **counts,
        Column("Algorithm", "GB/s"): lambda row: number(row["algbw_gb_s"]),
        Column("Bus", "GB/s"): lambda row: number(row["busbw_gb_s"]),
    }
    caption = (
        f"The longest collectives{summed}. Time and bandwidth include waiting for peers. Bandwidth "
        "needs sizes, and the bus figure the group's size, which not every trace has."
    )
    return [
        _table(f"The longest {noun.lower()}s{summed}.", counts | names, longest),
        _table(caption, sizes, collective_rows(collectives)[:top]),
    ]


def _verdict(findings: Findings) -> str:
    text = "No single rank keeps the others waiting."
    if verdict := findings.verdict:
        text = (
            f"The others wait for rank{'s' if len(verdict.ranks) > 1 else ''} "
            f"{format_numbers(verdict.ranks)}, which costs them {verdict.lead_ns / 1e6:,.1f} ms, "
            f"or {percent(verdict.share_of_span, 0)} % of the span."
        )
    return f"{text} That is among the ranks that are here." if findings.missing_ranks else text


def _table(caption: str, cells: Cells, rows: Sequence[Row]) -> str:
    """Format the first MAX_ROWS rows as a table. Returns an empty text if there are none."""
    if len(rows) > MAX_ROWS:
        caption += f" These are the first {MAX_ROWS} of {len(rows):,}; --json gives all."
    texts = tuple(tuple(cell(row) for cell in cells.values()) for row in rows[:MAX_ROWS])
    return (
        format_table(TextTable(caption, tuple(cells), (RowGroup("", "", texts),))) if rows else ""
    )
