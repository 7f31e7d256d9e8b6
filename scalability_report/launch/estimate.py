"""How long the rest of a study will take."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

from scalability_report.launch.outcomes import JobOutcome
from scalability_report.launch.spec import PlannedJob


def expected_times_s(
    wanted: Sequence[PlannedJob], jobs: Sequence[PlannedJob], outcomes: Mapping[str, JobOutcome]
) -> list[float]:
    """For each wanted job, the time of those most like it. Empty until one is done."""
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
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
