"""What a restart did to a measured run's figures, so that a plan does not inherit it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean

from scalability_profiling.shared.job.accounting import Purpose
from scalability_profiling.shared.wording import counted, duration, percent
from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.steady import SteadyRun
from scalability_report.model import Run

#: `redone_s` spreads validation and checkpoints evenly, and knows nothing of a second warm-up or a
#: hang. Advice must therefore stand even if a restart cost this many times as much.
_ALLOWANCE = 2


def redone_s(run: Run) -> float | None:
    """Estimate the time of the work that was done again, with its validation. None if not known."""
    wall = run.wall
    if run.attempts == 1:
        return 0
    if wall is None or wall.lost is None:
        return None
    beside_s = (wall.validation or 0) + (wall.checkpoint or 0)
    return wall.lost and wall.lost * (1 + beside_s / ((wall.training or 0) + wall.lost))


def least_time_s(point: Point, allowance: float = _ALLOWANCE) -> float:
    """Return the least that a point's time to target may have been without its restarts."""

    def saved_s(steady: SteadyRun) -> float:
        most_s = steady.time_s * (1 - 1 / steady.run.attempts)  # If each attempt began again.
        seconds = redone_s(steady.run)
        return most_s if seconds is None else min(allowance * seconds, most_s)

    return point.time_s - fmean(map(saved_s, point.runs))


def restart_remarks(series: Series) -> Iterator[str]:
    """Yield a remark on each size whose time to target may hold work that was done again."""
    timed = series.to_target
    if timed is None:
        return
    for point in timed.curve:
        restarted = [steady.run for steady in point.runs if redone_s(steady.run) != 0]
        if not restarted:
            continue
        restarts = counted(sum(run.attempts - 1 for run in restarted), "restart")
        text = (
            f"On {series.size_words(point.world_size)}, the measurements had {restarts}, and "
            "time to target includes the work that was done again."
        )
        if all(redone_s(run) for run in restarted):
            time_s = least_time_s(point, 1)
            text += f" Without it, the time would be about {duration(time_s)}"
            if point is not timed.baseline:
                gain = point.time_s / time_s
                gain *= least_time_s(timed.baseline, 1) / timed.baseline.time_s
                text += f" and the efficiency {percent(point.efficiency * gain, 0)}\u00a0%"
            text += "."
        yield text


def periods_behind(steady: SteadyRun, purpose: Purpose | None, calls: int) -> float:
    """Return the epochs or steps over which a run made its `calls` of a section.

    Work that is done again is validated again. It held no checkpoint, or it would have been kept.
    """
    run, wall = steady.run, steady.run.wall
    lost = (wall.lost or 0) / steady.time_s if wall and purpose != "checkpoint" else 0
    if not (run.basis == "epoch" and run.epochs):
        return (wall.training or 0) / steady.time_s + lost if wall else 0
    if not (wall and wall.lost):
        return sum(epoch.completed for epoch in run.epochs)
    kept = sum({epoch.number: epoch.completed for epoch in run.epochs}.values())
    # The epoch that failed may or may not have got as far as the section.
    for epochs in (kept + math.floor(lost), kept + math.ceil(lost)):
        if calls and epochs and max(calls, epochs) % min(calls, epochs) == 0:
            return epochs
    return kept + lost
