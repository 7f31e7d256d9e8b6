"""What the planned work takes at each size: hours, money, energy and CO₂."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.job.accounting import purpose_of
from scalability_report.analysis.forecast import Forecast
from scalability_report.analysis.request import Request
from scalability_report.analysis.restarts import periods_behind
from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.steady import SteadyRun, mean_of_known
from scalability_report.model import Basis


@dataclass(frozen=True)
class Allocation:
    """What all planned runs take at one size, in steady training. None means not known."""

    world_size: int
    forecast: bool
    efficiency: float
    gpus: float | None
    nodes: float | None
    hours_per_run: float
    worker_hours: float
    gpu_hours: float | None
    node_hours: float | None
    price: float | None
    energy_kwh: float | None
    energy_estimated: bool
    co2_kg: float | None
    #: What named sections would add to a run. No other figure includes it.
    section_hours_per_run: float | None
    #: For a forecast, the factors that take each figure to the ends of its interval.
    low_factor: float | None
    high_factor: float | None


def allocate(
    series: Series, forecasts: Sequence[Forecast], request: Request
) -> tuple[Allocation, ...]:
    """Return what the planned work takes at each measured or forecast size, smallest first.

    The result is empty unless the request states the work in a unit that the series knows.
    """
    if series.no_speedup:
        return ()
    sizes: list[Point | Forecast] = [*series.points, *forecasts]
    rows = [
        _allocation(series, size, amount, request)
        for size in sizes
        if (amount := planned_amount(series, size, request))
    ]
    return tuple(sorted(rows, key=lambda row: row.world_size))


def countable_units(series: Series) -> list[Basis]:
    """Return which of "sample" and "token" can be converted to the series' own basis."""
    units: tuple[Basis, ...] = ("sample", "token")
    return [unit for unit in units if all(_per_period(point, unit) for point in series.curve)]


def planned_amount(series: Series, size: Point | Forecast, request: Request) -> float | None:
    """Return the work of one planned run at this size, in the series' basis, if that is known."""
    if amount := request.amount(series.basis):
        return amount
    unit = _converted_unit(series, request)
    if unit is None:
        return None
    point = size if isinstance(size, Point) else series.points[-1]
    growth = size.world_size / point.world_size if series.law.scaling == "weak" else 1
    return request.amounts[unit] / ((_per_period(point, unit) or 1) * growth)


def is_uneven(series: Series, request: Request) -> bool:
    """Return whether the figures shown for the series' sizes are for different amounts of work."""
    is_converted = not request.amount(series.basis) and _converted_unit(series, request)
    return (series.law.scaling == "weak" or not series.law.regular) and not is_converted


def _converted_unit(series: Series, request: Request) -> Basis | None:
    return next((unit for unit in countable_units(series) if request.amount(unit)), None)


def _per_period(point: Point, unit: Basis) -> float | None:
    return point.runs[0].sample_count if unit == "sample" else point.runs[0].tokens


def footprint(
    series: Series, size: Point | Forecast, gpus_per_node: int | None
) -> tuple[float | None, float | None]:
    """Return the numbers of GPUs and nodes of a size, each None if it is not known.

    Nodes that were not recorded are rounded up, as a scheduler grants whole ones.
    """
    point = size if isinstance(size, Point) else series.points[-1]
    if point.runs[0].run.in_nodes:
        return gpus_per_node and size.world_size * gpus_per_node, size.world_size
    gpus = None
    if point.gpu_hours is not None:
        gpus = round(point.gpu_hours / point.worker_hours * size.world_size, 6)
    if isinstance(size, Point) and (nodes := recorded_nodes(size)):
        return gpus, nodes
    if gpus and gpus_per_node:
        return gpus, math.ceil(gpus / gpus_per_node)
    # Jobs on one node do not show how many workers a node can hold.
    most = recorded_nodes(point)
    if most and (most > 1 or size.world_size < point.world_size):
        return gpus, math.ceil(size.world_size * most / point.world_size)
    return gpus, None


def recorded_nodes(point: Point) -> float | None:
    """Return the mean number of nodes that the point's runs recorded, or None."""
    return mean_of_known(steady.run.facts.nodes for steady in point.runs)


def _allocation(
    series: Series, size: Point | Forecast, amount: float, request: Request
) -> Allocation:
    gpus, nodes = footprint(series, size, request.gpus_per_node)
    hours_per_run = size.time_s * amount / 3600
    hours = hours_per_run * request.runs
    gpu_hours = gpus * hours if gpus else None
    point = size if isinstance(size, Point) else None
    energy_kwh = None
    if point and point.energy_wh is not None:
        energy_kwh = point.energy_wh * amount * request.runs / 1000
    sections_s = _sections_s(point, amount) if point and series.basis == "epoch" else None
    return Allocation(
        world_size=size.world_size,
        forecast=point is None,
        efficiency=size.efficiency,
        gpus=gpus,
        nodes=nodes,
        hours_per_run=hours_per_run,
        worker_hours=size.world_size * hours,
        gpu_hours=gpu_hours,
        node_hours=_product(nodes, hours),
        price=_product(gpu_hours, request.price_per_gpu_hour),
        energy_kwh=energy_kwh,
        energy_estimated=bool(point and point.energy_estimated),
        co2_kg=_product(energy_kwh, request.grid_intensity, 1e-3),
        section_hours_per_run=_product(sections_s, 1 / 3600),
        low_factor=size.low_s / size.time_s if isinstance(size, Forecast) else None,
        high_factor=size.high_s / size.time_s if isinstance(size, Forecast) else None,
    )


def _sections_s(point: Point, epochs: float) -> float | None:
    """Return the seconds that named sections would add to a run of this many epochs."""

    def of_run(steady: SteadyRun) -> float:
        total_s = 0.0
        for section in steady.run.sections:
            ran: float = len(steady.run.epochs)
            if steady.run.attempts > 1:
                ran = periods_behind(steady, purpose_of(section.name), section.calls)
            # A single call in a run of several epochs is a setup or a final save: count it once.
            total_s += section.total_s * (1 if section.calls == 1 and ran > 1 else epochs / ran)
        return total_s

    runs = [steady for steady in point.runs if steady.run.sections and steady.run.epochs]
    return fmean(map(of_run, runs)) if runs else None


def _product(*factors: float | None) -> float | None:
    """Return the product of the factors, or None if any of them is None."""
    known = [factor for factor in factors if factor is not None]
    return math.prod(known) if len(known) == len(factors) else None
