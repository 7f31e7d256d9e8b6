"""Estimate how long the rest of a study will take."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

from scalability_report.launch.outcomes import JobOutcome
from scalability_report.launch.spec import PlannedJob

#: A duration is shown in minutes from 1.5 minutes on, and in hours from 1.5 hours on.
_MINUTES_FROM_S, _HOURS_FROM_S = 90, 5400


def expected_times_s(
    wanted: Sequence[PlannedJob], jobs: Sequence[PlannedJob], outcomes: Mapping[str, JobOutcome]
) -> list[float]:
    """Return each wanted job's expected seconds: the mean of the finished jobs most like it.

    The list is empty until some job is done.
    """
    done = [job for job in jobs if outcomes[job.name].state == "done"]

    def expected_s(job: PlannedJob) -> float:
        distances = [
            (one.strategy != job.strategy, abs(math.log(one.workers / job.workers))) for one in done
        ]
        least = min(distances)
        nearest = [one for one, distance in zip(done, distances, strict=True) if distance == least]
        return statistics.fmean(outcomes[one.name].duration_s or 0 for one in nearest)

    return [expected_s(job) for job in wanted] if done else []


def span(seconds: float) -> str:
    """Format a duration roughly, in seconds, minutes or hours."""
    if seconds < _MINUTES_FROM_S:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < _HOURS_FROM_S else f"{seconds / 3600:.1f} h"
