"""Find the series and the size on which a kind of run is planned."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from scalability_profiling.shared.wording import listing, suggest
from scalability_report.analysis.allocation import footprint
from scalability_report.analysis.cautions import NO_SPEEDUP
from scalability_report.analysis.forecast import Forecast, forecast_series
from scalability_report.analysis.layouts import BEST
from scalability_report.analysis.plan import Plan, SeriesPlan, make_plan
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series
from scalability_report.proposal.plan_file import Kind, PlanFile
from scalability_report.proposal.source import in_plan_words


@dataclass(frozen=True)
class Sizing:
    """The size of one kind of run, and the measurements that it rests on."""

    part: SeriesPlan
    #: The series that gives the run's time: the part's own, or that one timed to its target.
    timed: Series
    size: Point | Forecast
    gpus: float | None
    nodes: int | None
    forecast_warnings: tuple[str, ...]

    @property
    def series(self) -> Series:
        return self.part.series

    @property
    def world_size(self) -> int:
        return self.size.world_size

    @property
    def forecast(self) -> Forecast | None:
        return self.size if isinstance(self.size, Forecast) else None

    @property
    def points_by_nearness(self) -> list[Point]:
        """The series' points, from this size outwards. Of two as near, the larger comes first."""
        is_baseline = self.world_size == self.series.baseline.world_size
        return sorted(
            self.series.all_points if is_baseline else self.series.points,
            key=lambda p: (round(abs(math.log(p.world_size / self.world_size)), 9), -p.world_size),
        )


def size_kind(kind: Kind, plan: PlanFile, results: Results, advised: Plan) -> Sizing:
    """Return the kind's series and size. Raises InputError if the measurements give none."""
    part = _find_part(kind, results, advised)
    series = part.series
    timed = series if series.basis == "run" or not kind.to_target else series.to_target
    if timed is None:
        kind.table.fail(
            "to_target",
            f"no run of {series.label} reached a target. Name one that they reach above the first "
            '[[runs]], as in target = "val_loss<=3.3", or give the work in another way.',
        )
    workers = kind.workers or _advised_size(kind, part, plan)
    size: Point | Forecast | None = timed.measured_at(workers)
    warnings: list[str] = []
    if size is None:
        sizes = listing((f"{point.world_size:,}" for point in timed.all_points), 12)
        known = f"There are times for {sizes} {series.size_noun}s."
        if series.measured_at(workers) or series.missed(workers):
            kind.table.fail("workers", f"no run of size {workers:,} reached the target. {known}")
        forecasts, warnings = forecast_series(timed, [workers])
        if not forecasts:
            kind.table.fail("workers", f"there is {warnings[0]} {known}")
        size = forecasts[0]
    gpus, nodes = footprint(timed, size, plan.gpus_per_node)
    return Sizing(part, timed, size, gpus, math.ceil(nodes) if nodes else None, tuple(warnings))


def _names(series: Series) -> set[str]:
    """Return the names by which a plan can mean the series, in lower case."""
    workload = series.points[0].runs[0].workload.name
    return {name.casefold() for name in (series.label, series.strategy, workload)}


def _find_part(kind: Kind, results: Results, advised: Plan) -> SeriesPlan:
    own = [part for part in advised.parts if not part.only_lends]
    if kind.strategy is None:
        best = [part for part in own if part.series.strategy == BEST]
        if len(own) == 1 or (len(best) == 1 and len({p.series.workload for p in own}) == 1):
            return (best or own)[0]
        labels = listing((f"“{part.series.label}”" for part in own), 12)
        kind.table.fail("strategy", f"the source has several, so name one of {labels}.")
    wanted = kind.strategy.strip().casefold()
    # A single layout is a series too, though the report shows only the best layouts.
    everything = {s.label: s for s in (*(p.series for p in advised.parts), *results.measured)}
    found = (
        [series for label, series in everything.items() if label == kind.strategy]
        or [part.series for part in advised.parts if wanted in _names(part.series)]
        or [series for series in results.measured if wanted in _names(series)]
    )
    if not found:
        offer = suggest(kind.strategy, list(everything), "strategies")
        kind.table.fail("strategy", f"the source has no “{kind.strategy}”. {offer}")
    if len(found) > 1:
        labels = listing((f"“{series.label}”" for series in found), 12)
        kind.table.fail("strategy", f"“{kind.strategy}” has several series. Name one of {labels}.")
    for part in advised.parts:
        if part.series.label == found[0].label:
            return part
    alone = replace(results, series=(found[0],), advised_too=(), unshown=())
    return make_plan(alone, advised.request).parts[0]


def _advised_size(kind: Kind, part: SeriesPlan, plan: PlanFile) -> int:
    series = part.series
    if part.advice and part.advice.recommended:
        return part.advice.recommended.world_size
    if part.advice or len(series.points) > 1:
        why = f"none holds {100 * plan.min_efficiency:.4g} % efficiency."
        if series.no_speedup:
            why = in_plan_words(NO_SPEEDUP[series.no_speedup])
        kind.table.fail("workers", f"give the size. None of {series.label} is advised, since {why}")
    return series.points[0].world_size
