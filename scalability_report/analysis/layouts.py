"""The best layout of each workload at each size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.series import SeriesRuns, group_by
from scalability_report.analysis.steady import comparable_work
from scalability_report.model import Exclusion

#: The strategy of the series that the winners form.
BEST = "best layout"


@dataclass(frozen=True)
class Contest:
    """The layouts of one workload that were tried at one size."""

    world_size: int
    #: The fastest first. Empty if every layout failed.
    points: tuple[Point, ...]
    #: A job for each layout that gave no result.
    failures: tuple[Exclusion, ...]

    @property
    def tried(self) -> int:
        return len(self.points) + len(self.failures)


@dataclass(frozen=True)
class BestLayouts:
    """One workload's contests by rising size, and the series of their winners."""

    contests: tuple[Contest, ...]
    series: Series

    @property
    def is_choice(self) -> bool:
        """Whether any size was tried with several layouts."""
        return any(
            len({point.layout for point in contest.points}) + len(contest.failures) > 1
            for contest in self.contests
        )

    def winner(self, contest: Contest) -> Point | None:
        """Return the contest's fastest layout, as a point of the winners' series."""
        return self.series.at(contest.world_size)


def find_contests(
    measured: Sequence[Series], excluded: Sequence[Exclusion]
) -> list[tuple[Contest, ...]]:
    """Return the contests of each workload whose layouts are known."""
    points = [p for s in measured if not s.no_speedup for p in s.points if p.layout]
    by_workload = group_by(points, lambda p: (p.runs[0].run.basis, p.runs[0].workload))
    rivals = [same for alike in by_workload.values() for same in _by_dataset(alike)]
    failed = [one for one in excluded if one.layout and one.kind != "unusable"]
    names = group_by(rivals, lambda same: same[0].runs[0].workload.name)
    contests = []
    for same in rivals:
        name = same[0].runs[0].workload.name
        # A failed job does not show which of several models of one name it was to train.
        own = [one for one in failed if one.workload in (name, None)]
        is_certain = len(names[name]) == 1 and (len(names) == 1 or None not in _workloads(own))
        contests.append(_by_size(same, own if is_certain else []))
    return [each for each in contests if each]


def winners(contests: Sequence[Contest]) -> SeriesRuns:
    """Return the runs of each contest's fastest layout, as one series."""
    return SeriesRuns(tuple(one.points[0].runs for one in contests if one.points), name=BEST)


def _workloads(exclusions: Sequence[Exclusion]) -> set[str | None]:
    return {one.workload for one in exclusions}


def _by_dataset(points: list[Point]) -> list[list[Point]]:
    """Part the points by the size of their data set, if one size of job has several."""

    def dataset(point: Point) -> int | None:
        return point.runs[0].run.facts.dataset_size

    sizes = group_by(points, lambda point: point.world_size).values()
    if all(len(set(map(dataset, same)) - {None}) < 2 for same in sizes):
        return [points]
    return list(group_by(points, dataset).values())


def _by_size(points: list[Point], failed: Sequence[Exclusion]) -> tuple[Contest, ...]:
    """Return a contest for each size, or none if the points' work cannot be compared."""
    work = comparable_work([point.runs[0] for point in points])
    if work is None and points[0].runs[0].run.basis == "step":
        return ()
    speeds = {id(p): (work[index] if work else 1) / p.time_s for index, p in enumerate(points)}
    ran = group_by(points, lambda point: point.world_size)
    failures = group_by(failed, lambda one: one.world_size or 0)
    contests = []
    for size in sorted({*ran, *failures} - {0}):
        ranked = sorted(ran.get(size, []), key=lambda point: -speeds[id(point)])
        lost = {one.layout: one for one in failures.get(size, [])}
        for point in ranked:  # A layout that ran on another try has not failed.
            lost.pop(point.layout, None)
        contests.append(Contest(size, tuple(ranked), tuple(lost.values())))
    return tuple(contests)
