"""One attempt at a job: its wall time and quality, and what joining it to another one needs."""

from __future__ import annotations

from dataclasses import dataclass

from scalability_profiling.shared.job.accounting import account_for_wall_time, span_ns
from scalability_profiling.shared.job.course import Course, follow_course
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.job.scores import elapsed_s, gather_quality
from scalability_profiling.shared.job.timeline import Timeline, pauses_of
from scalability_profiling.shared.job.wall import WallTime


@dataclass(frozen=True)
class AttemptAccount:
    """What one attempt did with its time, as its lowest rank saw it."""

    wall: WallTime | None
    quality: Quality
    #: None if it did not train, or if records were lost.
    course: Course | None
    #: The time of a score that is logged after the attempt's last whole step or section.
    elapsed_s: float
    #: Seconds since 1970 at which its wall time began and ended, by that rank's host.
    started_s: float
    ended_s: float


def account_for_attempt(job: Job, timeline: Timeline, facts: JobFacts) -> AttemptAccount:
    """Work out the wall time and the quality of a recorded job."""
    lead = timeline.ranks[0]
    course = None if lead.info.gaps else follow_course(timeline, 0, facts)
    quality = gather_quality(job, timeline, facts)
    times_s = [scores[-1].time_s or 0.0 for scores in quality.scores.values()]
    if course:
        last_ns = max(course.last_whole_ns, int(pauses_of(lead).max(initial=0)))
        times_s.append(float(elapsed_s(lead, course, last_ns)))
    start_ns, end_ns = span_ns(job, lead, course)
    return AttemptAccount(
        wall=None if job.is_from_traces else account_for_wall_time(job, lead, course),
        quality=quality,
        course=course,
        elapsed_s=max(times_s, default=0.0),
        started_s=lead.info.started_ms / 1e3 + start_ns / 1e9,
        ended_s=lead.info.started_ms / 1e3 + end_ns / 1e9,
    )
