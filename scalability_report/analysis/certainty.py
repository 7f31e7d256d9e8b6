"""Whether advice would stand with other runs, or with another kind of scaling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scalability_report.analysis.restarts import least_time_s
from scalability_report.analysis.scaling import Point, Series

#: Values this close are equal but for floating-point rounding.
ROUNDING = 1e-9


@dataclass(frozen=True)
class Doubts:
    """What could change a series' advised size. A size of None means that none is advised."""

    #: The other sizes that some choice among the repeats would advise.
    by_runs: tuple[int | None, ...] = ()
    #: The sizes whose runs differ, among those that decide.
    to_repeat: tuple[int, ...] = ()
    #: The size that weak scaling would give, where strong scaling is only assumed.
    if_weak: tuple[int | None, ...] = ()
    #: Whether some runs of the advised size never reached the target.
    missed_target: bool = False
    #: The other sizes that might be advised, had no measured run been restarted.
    by_restarts: tuple[int | None, ...] = ()
    #: The larger sizes whose runs all ended short of the target, too soon to rule them out.
    cut_short: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return self.missed_target or any(
            (self.by_runs, self.if_weak, self.by_restarts, self.cut_short)
        )


def holds(efficiency: float, min_efficiency: float) -> bool:
    """Return whether an efficiency reaches the minimum, allowing for rounding."""
    return efficiency >= min_efficiency - ROUNDING


def choose(series: Series, efficiencies: Sequence[float], least: float) -> Point | None:
    """Return the fastest point that holds the efficiency `least`, given each point's.

    At equal work, a point's speed is its efficiency times its size. The smallest wins a tie.
    """
    speeds = [
        efficiency * point.world_size if holds(efficiency, least) else 0
        for point, efficiency in zip(series.points, efficiencies, strict=True)
    ]
    fastest = next(i for i, speed in enumerate(speeds) if speed * (1 + ROUNDING) >= max(speeds))
    return series.points[fastest] if speeds[fastest] else None


def find_doubts(series: Series, chosen: Point | None, least: float) -> Doubts:
    """Return what could make another size than `chosen` the advised one."""
    base, others = series.baseline, []
    # A size has its best chance with its own fastest run, and the slowest of all the others.
    for base_s in {*_range_s(base), *(steady.time_s for steady in base.runs)}:
        for favoured in series.points:
            times_s = [_range_s(point)[point is not favoured] for point in series.points]
            others.append(_choose_by_times(series, base_s, times_s, least))
    others = [point for point in others if point is not chosen]
    deciding = [point for point in (base, chosen, *others) if point and others]
    unbroken = []
    if series.basis == "run":
        times_s = [p.time_s if p is chosen else least_time_s(p) for p in series.points]
        ends_s = (base.time_s, least_time_s(base))
        unbroken = [_choose_by_times(series, base_s, times_s, least) for base_s in ends_s]
    if_weak = []
    if series.law.source == "assumed":
        if_weak = [choose(series, [base.time_s / p.time_s for p in series.points], least)]
    return Doubts(
        by_runs=_sizes(others),
        to_repeat=tuple(sorted({p.world_size for p in deciding if len(set(_range_s(p))) > 1})),
        if_weak=_sizes([point for point in if_weak if point is not chosen]),
        by_restarts=_sizes([point for point in unbroken if point is not chosen]),
    )


def _choose_by_times(
    series: Series, base_s: float, times_s: Sequence[float], least: float
) -> Point | None:
    """Return the point that would be advised, had the baseline and each point taken these times."""
    base = series.baseline
    efficiencies = [
        1 if point is base else point.ideal_time_s * base_s / base.time_s / time_s
        for point, time_s in zip(series.points, times_s, strict=True)
    ]
    return choose(series, efficiencies, least)


def _range_s(point: Point) -> tuple[float, float]:
    """Return the point's fastest and slowest time. A table's row has only a standard deviation."""
    if len(point.runs) == 1 and (std_s := point.time_std_s):
        return max(point.time_s - std_s, ROUNDING * point.time_s), point.time_s + std_s
    return point.time_range_s


def _sizes(points: Sequence[Point | None]) -> tuple[int | None, ...]:
    sizes = {point.world_size if point else None for point in points}
    return tuple(sorted(sizes, key=lambda size: size or 0))
