"""The table of collectives."""

from __future__ import annotations

from scalability_profiling.shared.job.traffic import Traffic
from scalability_profiling.shared.wording import byte_size, number
from scalability_report.analysis.communication import traffic_of
from scalability_report.analysis.results import Results
from scalability_report.render.document import Column, RowGroup, TextTable

#: How many kinds of collective the table lists for one size.
MAX_ROWS = 12

_COLUMNS = (
    Column("Operation", numeric=False),
    Column("Size"),
    Column("Group", "ranks"),
    Column("Calls", "per rank"),
    Column("Time", "s per rank"),
    Column("Transfer", "ms per call"),
    Column("Bus bandwidth", "GB/s"),
)


def traffic_table(results: Results, most: int = MAX_ROWS) -> TextTable | None:
    """Return the table of each size's longest collectives, or None if none was recorded."""
    groups, shown = [], []
    for series, point in results.points:
        traffic = sorted(
            traffic_of(point), key=lambda t: (-(t.time_s or 0), -t.calls * t.size_bytes)
        )
        remark = series.size_words(point.world_size)
        if len(traffic) > most:
            remark += f"; the longest {most} of {len(traffic)}, with all in report.json"
        if longest := traffic[:most]:
            groups.append(RowGroup(series.label, remark, tuple(map(_row, longest))))
            shown.extend(longest)
    caption = (
        "Collectives by operation and the size of the full buffer. Calls and time are of a whole "
        "run, with its warm-up, sections and waiting. Transfer is the median of each call's "
        "shortest duration among its ranks; bus bandwidth follows from it as in nccl-tests. "
        "Calls that overlap each count in full in the time, and share the transfer by size."
    )
    if any(one.mixed_sizes for one in shown):
        caption += " ≈ marks the mean of several sizes."
    if any(one.bound_only and one.transfer_s for one in shown):
        caption += " ≤ and ≥ mark calls that gloo ends only when they are waited for."
    return TextTable(caption, _COLUMNS, tuple(groups)).narrowed() if groups else None


def _row(one: Traffic) -> tuple[str, ...]:
    bound = one.bound_only and one.busbw_gb_s is not None
    return (
        one.operation,
        ("≈ " if one.mixed_sizes else "") + byte_size(one.size_bytes),
        f"{one.group_size:,}",
        f"{one.calls:,.0f}" if one.calls == round(one.calls) else f"{one.calls:,.1f}",
        number(one.time_s),
        ("≤ " if bound else "") + number(one.transfer_s and one.transfer_s * 1000),
        ("≥ " if bound else "") + number(one.busbw_gb_s),
    )
