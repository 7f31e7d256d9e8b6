"""A plan as rows, for report.json and DataFrames."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from scalability_profiling.shared.layout import Layout
from scalability_report.analysis.advice import batch_growth
from scalability_report.analysis.forecast import Forecast
from scalability_report.analysis.layouts import BEST
from scalability_report.analysis.plan import Plan
from scalability_report.analysis.scaling import Point, Series

Row = dict[str, Any]


def forecast_rows(plan: Plan) -> list[Row]:
    """Return one row for each series and forecast size."""
    return [_forecast_row(part.series, one) for part in plan.parts for one in part.forecasts]


def advice_rows(plan: Plan) -> list[Row]:
    """Return one row for each series that has advice, with the sizes that it picks."""

    def size(point: Point | None) -> int | None:
        return point.world_size if point else None

    return [
        {
            **_names(part.series),
            "min_efficiency": plan.request.min_efficiency,
            "recommended": size(advice.recommended),
            "largest_efficient": size(advice.largest_efficient),
            "fastest": size(advice.fastest),
            "cheapest": size(advice.cheapest),
            "least_energy": size(advice.least_energy),
            "beaten_by_strategy": part.rival.series.strategy if part.rival else None,
            "beaten_by_world_size": part.rival.point.world_size if part.rival else None,
            "borderline": advice.borderline,
            "judged_by": "time_to_target" if advice.by_target else "throughput",
            "conclusive": not advice.doubts,
            "checkpoint_interval_s": part.checkpoints.interval_s if part.checkpoints else None,
            "global_batch_grows": _batch_grows(part.series),
            "layout": layout_fields(advice.recommended.layout if advice.recommended else None),
        }
        for part in sorted(plan.parts, key=lambda part: part.series.strategy != BEST)
        if (advice := part.advice)
    ]


def allocation_rows(plan: Plan) -> list[Row]:
    """Return one row for each series and size, with what the planned work takes there."""
    return [
        {**_names(part.series), **asdict(row)} for part in plan.parts for row in part.allocations
    ]


def layout_fields(layout: Layout | None) -> Row | None:
    """Return a layout as in report.json. Its accumulation stands beside it, with the batches."""
    if layout is None:
        return None
    return {key: value for key, value in asdict(layout).items() if key != "accumulation"}


def _names(series: Series) -> Row:
    return {"strategy": series.strategy, "workload": series.workload}


def _batch_grows(series: Series) -> bool | None:
    """Return whether the global batch grows with the size, or None if that is not known."""
    if batch_growth(series) or (series.basis == "step" and series.law.scaling == "weak"):
        return True
    return False if all(p.runs[0].run.facts.global_batch_size for p in series.curve) else None


def _forecast_row(series: Series, forecast: Forecast) -> Row:
    return {
        **_names(series),
        "world_size": forecast.world_size,
        "forecast": True,
        "basis": series.basis,
        "epoch_time_s": forecast.time_s if series.basis == "epoch" else None,
        "step_time_s": forecast.time_s if series.basis == "step" else None,
        "run_time_s": forecast.time_s if series.basis == "run" else None,
        "samples_per_s": 1 / forecast.time_s if series.basis == "sample" else None,
        "tokens_per_s": 1 / forecast.time_s if series.basis == "token" else None,
        "flops_per_s": 1 / forecast.time_s if series.basis == "flop" else None,
        "low_s": forecast.low_s,
        "high_s": forecast.high_s,
        "speedup": forecast.speedup,
        "efficiency": forecast.efficiency,
        "interpolated": forecast.interpolated,
        "method": forecast.method,
        "discounted_sizes": list(forecast.discounted_sizes),
        "backtest_error": forecast.backtest_error,
        "backtested_sizes": list(forecast.backtested_sizes),
    }
