"""Choose which of a study's jobs are worth running, given how the others ended."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scalability_profiling.shared.wording import counted
from scalability_report.analysis.steady import SteadyRun, comparable_work, steady_run
from scalability_report.launch.outcomes import JobOutcome
from scalability_report.launch.search import Search
from scalability_report.launch.spec import PlannedJob, Spec


@dataclass(frozen=True)
class Selection:
    """The jobs that a study consists of for now. A search adds to them as results come in."""

    jobs: list[PlannedJob]
    #: The most layouts that the search tries, or None if the study runs them all.
    limit: int | None = None
    #: Why the search cannot go on, as a sentence.
    fault: str | None = None


def select_jobs(
    spec: Spec, planned: Sequence[PlannedJob], outcomes: Mapping[str, JobOutcome]
) -> Selection:
    """Return the jobs that were launched, and those to launch next.

    What ran out of memory or would fail again is not repeated. A search judges each layout by its
    first run, and repeats those that ran once its budget is spent.
    """

    def state(job: PlannedJob) -> str:
        return outcomes[job.name].state

    futile = {job.setting for job in planned if state(job) == "out_of_memory"}
    futile |= {job.setting for job in planned if outcomes[job.name].would_recur}
    jobs = [job for job in planned if state(job) != "new" or job.setting not in futile]
    if spec.budget is None:
        return Selection(jobs)
    launched = [job for job in jobs if outcomes[job.name].attempt]
    firsts = [job for job in planned if job.repeat == 1]
    tried = [job for job in launched if job.repeat == 1]
    points = {job.name: _point(job) for job in firsts}
    by_size = itertools.groupby(firsts, lambda job: job.workers)
    search = Search({size: [points[j.name] for j in same] for size, same in by_size}, spec.budget)
    if any(state(job) == "active" for job in tried):
        return Selection(launched, search.limit)
    for size, same_size in itertools.groupby(tried, lambda job: job.workers):
        rivals = list(same_size)
        throughputs = _throughputs(rivals, outcomes)
        if throughputs is None:
            fault = (
                "The search has stopped, since the jobs do not show how much work a step does. "
                "Start a new study with --samples-per-step or --tokens-per-step."
            )
            return Selection(launched, search.limit, fault)
        for job in rivals:
            search.add(size, points[job.name], throughputs.get(job.name))
    # A queue makes each round slow, so there every size gets a try at once.
    queues_each = spec.is_submitted and not spec.one_allocation
    tries = itertools.islice(search.next_tries(), None if queues_each else 1)
    owners = {id(points[job.name]): job for job in firsts}
    following = [owners[id(point)] for _, point in tries]
    if not following:
        ran = {job.setting for job in tried if state(job) == "done"}
        following = [job for job in jobs if job.setting in ran and not outcomes[job.name].attempt]
    return Selection(launched + following, search.limit)


def describe_search(planned: Sequence[PlannedJob], limit: int) -> str:
    """Return a sentence on how much of the study a search runs."""
    layouts = counted(sum(job.repeat == 1 for job in planned), "layout")
    return (
        f"The search tries at most {limit:,} of {layouts}, so a faster one may be among the rest."
    )


def _point(job: PlannedJob) -> dict[str, object]:
    """Return what sets a job apart from its rivals, with numbers as numbers so they have an order.

    Derived values are included, since the number of replicas says as much as the split does.
    """
    point: dict[str, object] = {"strategy": job.strategy.name}
    for name, value in job.combination.values.items():
        point[name] = value
        with contextlib.suppress(ValueError):
            if str(float(value)) == value:
                point[name] = float(value)
    return point


def _throughputs(
    rivals: Sequence[PlannedJob], outcomes: Mapping[str, JobOutcome]
) -> dict[str, float] | None:
    """Return the throughput of each job that ran, by name, or None if they cannot be compared."""
    runs = {
        job.name: steady
        for job in rivals
        for recording in outcomes[job.name].recordings[-1:]
        if isinstance(steady := steady_run(recording.run, None, False), SteadyRun)
    }
    work = comparable_work(list(runs.values()))
    if work is None:
        batches = {job.name: job.combination.values.get("global_batch") for job in rivals}
        if all(steady.run.basis == "epoch" for steady in runs.values()):
            work = [1.0] * len(runs)
        elif all(steady.run.basis == "step" and batches[name] for name, steady in runs.items()):
            work = [float(batches[name] or 0) for name in runs]
        else:
            return None
    return {name: amount / runs[name].time_s for name, amount in zip(runs, work, strict=True)}
