"""A point's wall time and goodput, and how often it should write a checkpoint."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from statistics import fmean

from scalability_profiling.shared.job.wall import WallTime
from scalability_report.analysis.scaling import Point, Series

_CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class Checkpointing:
    """The interval between checkpoints that loses the least time."""

    interval_s: float
    cost_s: float
    #: The job's mean time between failures.
    mtbf_s: float
    #: How many restarts that rests on. None if the user stated it.
    observed: int | None

    @property
    def lost_share(self) -> float:
        """The share of the time that goes into checkpoints, and into work that is done again."""
        return min(self.cost_s / self.interval_s + self.interval_s / (2 * self.mtbf_s), 1)


def wall_of(point: Point) -> WallTime | None:
    """Return the mean wall time of the runs that have one. A part that any lacks is in `other`."""
    walls = [steady.run.wall for steady in point.runs if steady.run.wall]
    walls = [wall for wall in walls if wall.training is not None] or walls
    if not walls:
        return None
    *parts, other = (
        None if None in own else fmean(own) for own in zip(*map(astuple, walls), strict=True)
    )
    rest_s = fmean(wall.total_s for wall in walls) - sum(part or 0 for part in parts)
    return replace(WallTime(*parts), other=rest_s if other is not None or rest_s > 1e-9 else None)


def goodput_of(point: Point) -> float | None:
    """Return training over wall time, or None unless both training and start-up are known."""
    wall = wall_of(point)
    if wall is None or wall.startup is None or not wall.training:
        return None
    return wall.training / wall.total_s


def checkpoint_cost_s(point: Point) -> float | None:
    """Return the mean time of one of the point's checkpoints, or None if it wrote none."""
    saves = [
        s for steady in point.runs for s in steady.run.sections if _CHECKPOINT in s.name.lower()
    ]
    return sum(s.total_s for s in saves) / sum(s.calls for s in saves) if saves else None


def advise_checkpoints(
    series: Series, point: Point, cost_s: float | None, mtbf_s: float | None
) -> Checkpointing | None:
    """Return Young's interval, √(2 × cost × time between failures), where both are known.

    What is not given is measured. A job fails in proportion to its workers, so restarts at any of
    the series' sizes count.
    """
    cost_s, observed = cost_s or checkpoint_cost_s(point), None
    if mtbf_s is None:
        runs = [steady.run for each in series.points for steady in each.runs]
        observed = sum(run.attempts - 1 for run in runs)
        worker_s = sum(run.wall.total_s * run.world_size for run in runs if run.wall)
        mtbf_s = worker_s / observed / point.world_size if observed else None
    if not (cost_s and mtbf_s):
        return None
    return Checkpointing(math.sqrt(2 * cost_s * mtbf_s), cost_s, mtbf_s, observed)
