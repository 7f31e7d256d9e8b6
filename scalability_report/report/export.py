"""The results as rows, for report.json, summary.csv and DataFrames."""

from __future__ import annotations

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.wording import guard_formula
from scalability_report.analysis.communication import traffic_of
from scalability_report.analysis.plan import Plan
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series, samples_to_target
from scalability_report.analysis.targets import has_missed
from scalability_report.analysis.wall import goodput_of
from scalability_report.model import RATES, Exclusion
from scalability_report.report.explanation import finding_rows, largest_loss_rows, point_fields
from scalability_report.report.plan_rows import (
    Row,
    advice_rows,
    allocation_rows,
    forecast_rows,
    layout_fields,
)

SCHEMA_VERSION = 1
GIB = 2**30
_OF_WINNERS = (
    *("layout", "accumulation", "samples_per_s", "tokens_per_s", "flops_per_s", "mfu"),
    *("peak_memory_gib", "efficiency"),
)


def point_rows(results: Results) -> list[Row]:
    """Return one row for each series and size, as in summary.csv."""
    return [flat(point_row(series, point)) for series, point in results.measured_points]


def flat(row: Row) -> Row:
    """Return the row with a column for each of its layout's values, in place of the layout."""
    layout = row["layout"] or dict.fromkeys(layout_fields(Layout(1)) or ())
    return {key: value for key, value in row.items() if key != "layout"} | layout


def best_layout_rows(results: Results) -> list[Row]:
    """Return one row for each workload and size, with its fastest layout if any ran."""
    rows = []
    for best in results.best_layouts:
        for contest in best.contests:
            winner = best.winner(contest)
            figures = point_row(best.series, winner) if winner else {}
            rows.append(
                {
                    "workload": best.series.workload,
                    "world_size": contest.world_size,
                    "strategy": winner.runs[0].run.strategy if winner else None,
                    **{key: figures.get(key) for key in _OF_WINNERS},
                    "tried": contest.tried,
                    "failed": len(contest.failures),
                }
            )
    return rows


def exclusion_row(exclusion: Exclusion) -> Row:
    return {**asdict(exclusion), "layout": layout_fields(exclusion.layout)}


def run_rows(results: Results) -> list[Row]:
    """Return one row for each run that was used."""
    return [
        {
            "run": steady.run.name,
            "run_id": steady.run.run_id,
            "strategy": series.strategy,
            "workload": series.workload,
            "world_size": point.world_size,
            "status": steady.run.status,
            "epochs": len(steady.run.epochs),
            "epoch_time_s": steady.time_s if series.basis == "epoch" else None,
            "step_time_s": steady.time_s if series.basis == "step" else steady.mean("step_time_s"),
            "samples_per_s": steady.sample_count and steady.sample_count / steady.time_s,
            "tokens_per_s": steady.tokens and steady.tokens / steady.time_s,
            "flops_per_s": steady.flops and steady.flops / steady.time_s,
            "energy_wh_per_epoch": steady.energy_wh if series.basis == "epoch" else None,
            "energy_estimated": steady.run.energy_estimated,
            "gpu_utilization_pct": steady.mean("utilization_pct"),
            "computation_fraction": steady.run.computation_fraction,
            **asdict(steady.run.facts),
            "layout": layout_fields(steady.run.facts.layout),
            "parameters": steady.run.training.parameters,
            "attempts": steady.run.attempts,
            "time_to_target_s": steady.run.quality.time_to_target_s,
            "missed_target": has_missed(steady),
            "arguments": list(steady.run.training.arguments),
            "sections": [asdict(section) for section in steady.run.sections],
        }
        for series, point in results.measured_points
        for steady in point.runs
    ]


def collective_rows(results: Results) -> list[Row]:
    """Return one row for each kind of collective at each point."""
    return [
        {
            "strategy": series.strategy,
            "workload": series.workload,
            "world_size": point.world_size,
            "layout": layout_fields(point.layout),
            **asdict(traffic),
        }
        for series, point in results.measured_points
        for traffic in traffic_of(point)
    ]


def write_json(
    results: Results, plan: Plan, figures: Sequence[str], digests: Mapping[str, str], target: Path
) -> None:
    """Write report.json. `digests` has the SHA-256 of the report's other files, by name."""
    report = {
        "schema_version": SCHEMA_VERSION,
        "experiment": results.records.title,
        "points": [
            point_row(series, point) | point_fields(series, point)
            for series, point in results.measured_points
        ],
        "best_layouts": best_layout_rows(results),
        "findings": finding_rows(results),
        "largest_losses": largest_loss_rows(results),
        "forecasts": forecast_rows(plan),
        "advice": advice_rows(plan),
        "allocation": allocation_rows(plan),
        "request": asdict(plan.request),
        "excluded": list(map(exclusion_row, results.excluded)),
        "warnings": results.warnings,
        "files": [asdict(one) for one in results.records.results],
        "collectives": collective_rows(results),
        "runs": run_rows(results),
        "figures": figures,
        "sha256": digests,
    }
    text = json.dumps(report, indent=1, ensure_ascii=False, allow_nan=False)
    target.write_text(text + "\n", "utf-8", errors="replace")


def write_csv(rows: Sequence[Row], target: Path) -> None:
    """Write rows with the same keys as CSV, with text guarded against running as a formula."""
    # Excel reads a file as UTF-8 only if it starts with a byte order mark, which trips up other
    # readers. So there is one only where it is needed.
    plain = all(str(value).isascii() for row in rows for value in row.values())
    encoding = "utf-8" if plain else "utf-8-sig"
    with target.open("w", newline="", encoding=encoding, errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows([_as_text(value) for value in row.values()] for row in rows)


def _as_text(value: object) -> object:
    return guard_formula(value) if isinstance(value, str) else value


def point_row(series: Series, point: Point) -> Row:
    """Return a point's figures, as in report.json."""

    def per(basis: str, value: float | None) -> float | None:
        return value if series.basis == basis else None

    reached = series.to_target.at(point.world_size) if series.to_target else None
    facts, workload, rates = point.runs[0].run.facts, point.runs[0].workload, point.rates
    return {
        "strategy": series.strategy,
        "workload": series.workload,
        "world_size": point.world_size,
        "runs": point.repeats,
        "epoch_time_s": per("epoch", point.time_s),
        "epoch_time_std_s": per("epoch", point.time_std_s),
        "step_time_s": per("step", point.time_s) or point.step_time_s,
        "step_time_std_s": per("step", point.time_std_s),
        "samples_per_s": point.samples_per_s,
        "speedup": None if series.no_speedup else point.speedup,
        "efficiency": None if series.no_speedup else point.efficiency,
        "scaling": None if series.basis in RATES or series.no_speedup else series.law.scaling,
        "baseline_world_size": series.baseline.world_size,
        "gpu_hours_per_epoch": per("epoch", point.gpu_hours),
        "gpu_hours_per_step": per("step", point.gpu_hours),
        "energy_wh_per_epoch": per("epoch", point.energy_wh),
        "energy_wh_per_step": per("step", point.energy_wh),
        "energy_wh_per_million_samples": per("sample", point.energy_wh and point.energy_wh * 1e6),
        "energy_estimated": point.energy_estimated,
        "run_time_s": per("run", point.time_s),
        "energy_wh_per_run": per("run", point.energy_wh),
        "cpu_energy_wh_per_epoch": per("epoch", point.cpu_energy_wh),
        "cpu_energy_wh_per_step": per("step", point.cpu_energy_wh),
        "gpu_utilization_pct": point.utilization_pct,
        "computation_fraction": point.computation_fraction,
        "computation_vs_other": point.computation_vs_other,
        "fetch_fraction": point.fetch_s and point.fetch_s / point.time_s,
        "data_loading_fraction": point.data_loading_s and point.data_loading_s / point.time_s,
        "scaled_up": point.scaled_up,
        "size_unit": "node" if point.runs[0].run.in_nodes else "rank",
        "nodes": facts.nodes,
        "gpus": facts.gpus,
        "gpu_model": facts.gpu_model,
        "batch_size": facts.batch_size,
        "global_batch_size": facts.global_batch_size,
        "dataset_size": facts.dataset_size,
        "parameters": point.runs[0].run.training.parameters,
        "precision": workload.precision,
        "sequence_length": workload.sequence_length,
        "tokens_per_s": rates.tokens_per_s,
        "flops_per_s": rates.flops_per_s,
        "mfu": rates.mfu,
        "peak_memory_gib": rates.peak_memory_bytes and rates.peak_memory_bytes / GIB,
        "memory_headroom_gib": rates.headroom_bytes and rates.headroom_bytes / GIB,
        "goodput": goodput_of(point),
        "time_to_target_s": reached and reached.time_s,
        "efficiency_to_target": reached and reached.efficiency,
        "samples_to_target": reached and samples_to_target(reached),
        "accumulation": point.layout.accumulation if point.layout else None,
        "layout": layout_fields(point.layout),
    }
