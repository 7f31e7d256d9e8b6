"""Which measured size to ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from scalability_report.analysis.certainty import ROUNDING, Doubts, choose, find_doubts, holds
from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.series import WORK_TOLERANCE
from scalability_report.analysis.targets import tried_for_s

#: A global batch counts as growing if it ends above this multiple of where it began.
_BATCH_GROWTH = 1.1


@dataclass(frozen=True)
class Advice:
    """The measured sizes of one series that are best at something.

    Sizes are compared at equal work, which matters where the work grows with them.
    """

    #: The series that these points are of. It is timed by the run if time to target decides.
    series: Series
    doubts: Doubts
    #: The fastest of the sizes that hold the efficiency. Nearly always, it is the largest of them.
    recommended: Point | None
    largest_efficient: Point | None
    fastest: Point
    cheapest: Point
    #: None unless two sizes can be compared. Estimates are never ranked against measurements.
    least_energy: Point | None
    #: Whether the runs at a size that decides the recommendation lie on both sides of the limit.
    borderline: bool

    @property
    def by_target(self) -> bool:
        """Whether time to target decides, and not throughput."""
        return self.series.basis == "run"


@dataclass(frozen=True)
class Rival:
    """A point of another series that does the same work in no more time and at no more cost."""

    series: Series
    point: Point
    #: Its time and cost, each divided by that of the point that it beats.
    time_ratio: float
    cost_ratio: float


def advise(whole: Series, min_efficiency: float) -> Advice | None:
    """Return the series' best sizes, or None if it has only one size, counting its baseline."""
    series = whole.judged
    if len(series.curve) < 2:
        return None
    points = series.points

    def least(candidates: Sequence[Point], value: Callable[[Point], float]) -> Point:
        values = [value(point) / work_ratio(series, point) for point in candidates]
        return next(
            p for p, v in zip(candidates, values, strict=True) if v <= min(values) * (1 + ROUNDING)
        )

    # A borrowed baseline can be advised too. A size that never reached the target cannot, unless
    # none did.
    unreached = whole.unreached_sizes
    eligible = tuple(p for p in series.curve if p.world_size not in unreached) or series.curve
    contest = replace(series, points=eligible)
    holding = [point for point in eligible if holds(point.efficiency, min_efficiency)]
    recommended = choose(contest, [point.efficiency for point in eligible], min_efficiency)
    size = recommended.world_size if recommended else 0
    doubts = replace(
        find_doubts(contest, recommended, min_efficiency),
        missed_target=bool(whole.missed(size)),
        cut_short=tuple(
            n for n in unreached if n > size and _may_yet_hold(whole, n, min_efficiency)
        ),
    )
    known = [point for point in points if point.energy_wh]
    metered = [point for point in known if not point.energy_estimated] or known
    deciding = [p for p in points if not recommended or p.world_size >= recommended.world_size]
    return Advice(
        series=series,
        doubts=doubts,
        recommended=recommended,
        largest_efficient=holding[-1] if holding else None,
        fastest=least(points, lambda p: p.time_s),
        cheapest=least(points, billed_hours),
        least_energy=least(metered, lambda p: p.energy_wh or 0) if len(metered) > 1 else None,
        borderline=any(_straddles(p, min_efficiency) for p in deciding if p is not series.baseline),
    )


def _may_yet_hold(series: Series, size: int, min_efficiency: float) -> bool:
    """Return whether a size's runs ended before the time to target that it would need to hold."""
    if series.to_target is None:
        return True
    base = series.to_target.baseline
    allowed_s = base.time_s * base.world_size / size / min_efficiency
    return max(map(tried_for_s, series.missed(size))) < allowed_s


def find_rival(series: Series, point: Point, others: Sequence[Series]) -> Rival | None:
    """Return the fastest point of another series that beats `point`, or None.

    Efficiency cannot show such a rival, because a slow baseline flatters its series.
    """
    rivals = []
    for other in others:
        for candidate in () if other is series or other.no_speedup else other.points:
            if work := _relative_work(series, point, other, candidate):
                time = round(candidate.time_s / point.time_s / work, 9)
                cost = round(billed_hours(candidate) / billed_hours(point) / work, 9)
                if max(time, cost) <= 1 and min(time, cost) < 1:
                    rivals.append(Rival(other, candidate, time, cost))
    return min(rivals, key=lambda rival: (rival.time_ratio, rival.cost_ratio), default=None)


def _relative_work(series: Series, point: Point, other: Series, candidate: Point) -> float | None:
    """Return the candidate's work divided by the point's.

    Return None if they do different work, or if their hours are those of different hardware.
    """

    def kind(one: Point) -> tuple[object, ...]:
        run = one.runs[0].run
        return run.basis, one.runs[0].workload, run.in_nodes, one.gpu_hours is None

    if kind(point) != kind(candidate):
        return None
    own, theirs = point.runs[0].work, candidate.runs[0].work
    weak = [one.law.scaling == "weak" for one in (series, other)]
    if own and theirs:
        # A step is only a batch of the same data, whereas another epoch is another dataset.
        divisible = any(weak) or series.basis == "step"
        same = abs(theirs / own - 1) <= WORK_TOLERANCE
        return 1.0 if same else theirs / own if divisible else None
    if own or theirs or weak[0] != weak[1]:
        return None
    return candidate.world_size / point.world_size if weak[0] else 1.0


def work_ratio(series: Series, point: Point) -> float:
    """Return the work of an epoch or step at this size, divided by that at the baseline."""
    return point.speedup * point.time_s / series.baseline.time_s


def billed_hours(point: Point) -> float:
    """Return the GPU-hours per epoch, step or sample, or the worker-hours if there are none."""
    return point.worker_hours if point.gpu_hours is None else point.gpu_hours


def batch_growth(series: Series) -> tuple[int, int] | None:
    """Return the first and the last known global batch, by size, if it grows. Else None."""
    batches = [batch for p in series.curve if (batch := p.runs[0].run.facts.global_batch_size)]
    grows = batches and batches[-1] > _BATCH_GROWTH * batches[0]
    return (batches[0], batches[-1]) if grows else None


def _straddles(point: Point, min_efficiency: float) -> bool:
    """Return whether the point's fastest run holds the efficiency and its slowest does not."""
    fastest_s, slowest_s = point.time_range_s
    best, worst = point.ideal_time_s / fastest_s, point.ideal_time_s / slowest_s
    return holds(best, min_efficiency) and not holds(worst, min_efficiency)
