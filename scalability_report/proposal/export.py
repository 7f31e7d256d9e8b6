"""proposal.json."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from scalability_report.proposal.budget import Budget, Row

_SCHEMA_VERSION = 1


def write_json(
    budget: Budget, warnings: Sequence[str], digests: Mapping[str, str], target: Path
) -> None:
    """Write the request without rounding. `digests` tell a later run which files it may replace."""
    plan = budget.plan
    content = {
        "schema_version": _SCHEMA_VERSION,
        "unit": plan.unit_name,
        "base_unit": plan.unit,
        "unit_factor": plan.unit_factor,
        "subtotal": budget.subtotal,
        "margin": plan.margin,
        "total": budget.total,
        "energy_kwh": budget.energy_kwh,
        "co2_kg": budget.co2_kg,
        "rows": [_row(row, plan.unit_factor) for row in budget.rows],
        "warnings": list(warnings),
        "sha256": dict(digests),
    }
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    target.write_text(f"{text}\n", "utf-8", "backslashreplace")


def _row(row: Row, unit_factor: float) -> dict[str, object]:
    sizing, time, advice = row.sizing, row.time, row.sizing.part.advice
    best = advice.recommended if advice else None
    parts = {"startup": time.startup, "validation": time.validation, "checkpoint": time.checkpoint}
    return {
        "name": row.kind.name,
        "strategy": sizing.series.label,
        "world_size": sizing.world_size,
        "world_size_counts": "nodes" if sizing.series.in_nodes else "workers",
        "gpus": sizing.gpus,
        "nodes": sizing.nodes,
        "count": row.kind.count,
        "hours_per_run": time.hours,
        "units_per_hour": row.charged * unit_factor,
        "total": row.total,
        "seconds": {
            "training": time.training_s,
            **{name: part.total_s if part else None for name, part in parts.items()},
        },
        "origins": {name: part.origin if part else None for name, part in parts.items()},
        "jobs_per_run": time.jobs,
        "forecast": sizing.forecast is not None,
        "advised_world_size": best.world_size if best else None,
        "judged_by": advice and ("time_to_target" if advice.by_target else "throughput"),
        "conclusive": not advice.doubts if advice else None,
        "energy_kwh": row.energy_kwh,
        "energy_estimated": row.energy_estimated,
        "co2_kg": row.co2_kg,
    }
