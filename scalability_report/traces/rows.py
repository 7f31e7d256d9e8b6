"""The findings as plain data: what `--json` prints, and what the tables show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from scalability_profiling.shared.bandwidth import bandwidths_gb_s
from scalability_profiling.shared.trace.breakdown import Breakdown
from scalability_profiling.shared.trace.collectives import Collective
from scalability_report.traces.analysis import Findings
from scalability_report.traces.ranks import RankTrace

SCHEMA_VERSION = 1

Row = dict[str, Any]


def as_data(findings: Findings, top: int) -> Row:
    """Return the findings as JSON-ready data, with the `top` longest kernels of each trace."""
    return {
        "schema_version": SCHEMA_VERSION,
        "ranks": [_rank(trace, top, findings.waiting is not None) for trace in findings.traces],
        "world_size": findings.world_size,
        "missing_ranks": findings.missing_ranks,
        "across_ranks": _across(findings),
        "skipped": [{"file": str(path), "reason": reason} for path, reason in findings.skipped],
        "warnings": findings.warnings,
    }


def collective_rows(collectives: Iterable[Collective]) -> list[Row]:
    """Return a row for each operation, size and group size, the longest in total first."""
    times_ns: dict[tuple[str, int | None, int | None], list[int]] = defaultdict(list)
    for one in collectives:
        times_ns[one.operation, one.size_bytes, one.group_size].append(one.duration_ns)
    rows = []
    for (operation, size_bytes, group_size), some in times_ns.items():
        mean_s = sum(some) / len(some) / 1e9
        algorithm, bus = bandwidths_gb_s(operation, size_bytes, mean_s, group_size)
        rows.append(
            {
                "operation": operation,
                "size_bytes": size_bytes,
                "group_size": group_size,
                "calls": len(some),
                "total_us": sum(some) / 1000,
                "algbw_gb_s": algorithm,
                "busbw_gb_s": bus,
            }
        )
    return sorted(rows, key=lambda row: -row["total_us"])


def _parts(breakdown: Breakdown) -> Row:
    communication_ns = breakdown.overlap_ns + breakdown.exposed_comm_ns
    compute_ns = breakdown.compute_only_ns + breakdown.overlap_ns
    busy_ns = compute_ns + breakdown.exposed_comm_ns
    return {
        **{name.replace("_ns", "_us"): ns / 1000 for name, ns in asdict(breakdown).items()},
        "overlap_fraction": breakdown.overlap_ns / communication_ns if communication_ns else None,
        "computation_fraction": compute_ns / busy_ns if busy_ns else None,
    }


def _rank(trace: RankTrace, top: int, compared: bool) -> Row:
    return {
        "rank": None if trace.rank_assumed and not compared else trace.rank,
        "world_size": trace.origin.world_size,
        "file": str(trace.path),
        "device": "gpu" if trace.on_device else "cpu",
        "gpu_model": trace.origin.gpu_model,
        **_parts(trace.breakdown),
        "steps": [{"step": step.number, **_parts(step.breakdown)} for step in trace.steps],
        "top_kernels": [
            {"name": k.name, "kind": k.kind, "calls": k.calls, "total_us": k.total_ns / 1000}
            for k in trace.kernels[:top]
        ],
        "collectives": collective_rows(trace.collectives),
    }


def _across(findings: Findings) -> Row | None:
    """Return the comparison of the ranks, or None if they could not be compared."""
    if (waiting := findings.waiting) is None:
        return None
    verdict = findings.verdict
    shortest = [min(m.values(), key=lambda c: c.duration_ns) for m in waiting.matches]
    return {
        "waited_for_rank": verdict.ranks[0] if verdict else None,
        "waited_for_ranks": verdict.ranks if verdict else [],
        "waited_for_us": verdict.lead_ns / 1000 if verdict else None,
        "matched_collectives": len(waiting.matches),
        "ranks": [
            {
                "rank": number,
                "transfer_us": own.transfer_ns / 1000,
                "waiting_us": own.waiting_ns / 1000,
                "exposed_waiting_us": own.exposed_waiting_ns / 1000,
                "unmatched_us": own.unmatched_ns / 1000,
                "times_last": own.times_last,
                "caused_waiting_us": own.caused_ns / 1000,
            }
            for number, own in waiting.ranks.items()
        ],
        "transfers": collective_rows(shortest),
    }
