"""Which measured size to ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scalability_report.analysis.scaling import Point, Series

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Advice:
    """Sizes are compared at equal work, which matters where the work grows with them."""

    #: The fastest of the sizes that hold the efficiency. Nearly always, it is the largest of them.
    recommended: Point | None
    largest_efficient: Point | None
    fastest: Point
    cheapest: Point
    #: None unless two sizes can be compared. Estimates are never ranked against measurements.
    least_energy: Point | None
    #: Whether the runs at a size that decides the recommendation lie on both sides of the limit.
    borderline: bool


def advise(series: Series, min_efficiency: float) -> Advice | None:
    """None for a series with nothing to compare."""
    if len(series.curve) < 2:
        return None
    points = series.points

    def least(candidates: Sequence[Point], value: Callable[[Point], float]) -> Point:
        values = [value(point) / work_ratio(series, point) for point in candidates]
        return next(
            p for p, v in zip(candidates, values, strict=True) if v <= min(values) * (1 + _ROUNDING)
        )

    holding = [point for point in points if holds(point.efficiency, min_efficiency)]
    recommended = least(holding, lambda p: p.time_s) if holding else None
    known = [point for point in points if point.energy_wh]
    metered = [point for point in known if not point.energy_estimated] or known
    deciding = [p for p in points if not recommended or p.world_size >= recommended.world_size]
    return Advice(
        recommended=recommended,
        largest_efficient=holding[-1] if holding else None,
        fastest=least(points, lambda p: p.time_s),
        cheapest=least(points, billed_hours),
        least_energy=least(metered, lambda p: p.energy_wh or 0) if len(metered) > 1 else None,
        borderline=any(_straddles(p, min_efficiency) for p in deciding if p is not series.baseline),
    )


def holds(efficiency: float, min_efficiency: float) -> bool:
    return efficiency >= min_efficiency - _ROUNDING


def work_ratio(series: Series, point: Point) -> float:
    """The work of an epoch or step at this size, over that at the baseline."""
    return point.speedup * point.time_s / series.baseline.time_s


def billed_hours(point: Point) -> float:
    return point.worker_hours if point.gpu_hours is None else point.gpu_hours


def batch_growth(series: Series) -> tuple[int, int] | None:
    """The global batch at the smallest and the largest size, if it is known to grow."""
    batches = [batch for p in series.curve if (batch := p.runs[0].run.facts.global_batch_size)]
    return (batches[0], batches[-1]) if batches and batches[-1] > 1.1 * batches[0] else None


def _straddles(point: Point, min_efficiency: float) -> bool:
    fastest_s, slowest_s = point.time_range_s
    ends = (point.ideal_time_s / fastest_s, point.ideal_time_s / slowest_s)
    return holds(ends[0], min_efficiency) and not holds(ends[1], min_efficiency)
