"""Place the quality figures that a job's ranks logged on its training's time and samples."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.job.course import Course, follow_course
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.quality import Quality, Score
from scalability_profiling.shared.job.tables import Table, count_rows, select
from scalability_profiling.shared.job.timeline import Timeline
from scalability_profiling.shared.trace.intervals import covered_before, union


def logged_scores(job: Job) -> dict[str, tuple[Rank, Table]]:
    """Return for each figure the lowest rank that logged it, and its rows in the order of time."""
    found: dict[str, tuple[Rank, Table]] = {}
    for rank in job.ranks.values():
        table = rank.tables["scores"]
        for name in dict.fromkeys(table["name"].tolist()):
            if name not in found:
                rows = select(table, table["name"] == name)
                found[name] = rank, select(rows, np.argsort(rows["time_ns"], kind="stable"))
    return found


def gather_quality(job: Job, timeline: Timeline, facts: JobFacts) -> Quality:
    """Return the job's scores. Their times and samples count from this attempt's first step."""
    indices = {rank.number: index for index, rank in enumerate(timeline.ranks)}
    courses: dict[int, Course | None] = {}
    scores = {}
    for name, (rank, rows) in logged_scores(job).items():
        if rank.number in indices and rank.number not in courses and not rank.info.gaps:
            courses[rank.number] = follow_course(timeline, indices[rank.number], facts)
        times_s = samples = [None] * count_rows(rows)
        if course := courses.get(rank.number):
            times_s = elapsed_s(rank, course, rows["time_ns"]).tolist()
            if course.samples is not None:
                if count_rows(rank.tables["steps"]):
                    done = rows["step"] - course.skipped
                else:
                    done = course.begin_ns.searchsorted(rows["time_ns"])
                steps, seen = (np.append(0, np.cumsum(a)) for a in (course.steps, course.samples))
                samples = np.interp(done, steps, seen).tolist()
        scores[name] = tuple(map(Score, rows["value"].tolist(), times_s, samples))
    return Quality(scores)


def elapsed_s(rank: Rank, course: Course, instants_ns: ArrayLike) -> Floats:
    """Return the time from the first step to each instant, less the recorder's own work."""
    table, first_ns = rank.tables["pauses"], course.begin_ns[0]
    is_own = (table["kind"] == schema.PAUSE_RECORDER) & (table["name"] != schema.UNUSED_STEP)
    own = union(np.column_stack([table["start_ns"], table["end_ns"]])[is_own].clip(min=first_ns))
    at_ns = np.maximum(instants_ns, first_ns)
    return np.asarray((at_ns - first_ns - covered_before(own, at_ns)) / 1e9)
