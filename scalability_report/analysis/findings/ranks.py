"""Causes that lie in the ranks' own work: stragglers, their batches, and serial work."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean

from scalability_profiling.shared.attribution import repeats
from scalability_profiling.shared.attribution.delays import Delays
from scalability_profiling.shared.job.shares import RankTimes
from scalability_profiling.shared.wording import listing, number, percent
from scalability_report.analysis.findings.model import (
    Cause,
    each_run,
    hosts_of,
    mean_s,
    ranks_meet,
    unexplained_waiting_s,
    who,
)
from scalability_report.analysis.pipelines import has_pipeline
from scalability_report.analysis.scaling import Point, Series

#: The shares from which a part is mentioned: waiting for batches within a straggler's extra time,
#: and one form of serial work within all of it.
_NOTABLE_INPUT, _NOTABLE_SERIAL = 0.05, 0.2
#: Work counts as fixed only if the ideal time is below the first share of the baseline's, and the
#: excess is above the second share of the point's time.
_CLEAR_SHRINK, _CLEAR_EXCESS = 0.9, 0.08
_SLOW_COMPUTE = (
    "Look for work that the other ranks do not have, or for another process on the same device. "
    "If the same hardware is slow in other jobs, have it checked or leave it out."
)
_SLOW_HOST = (
    "Its GPU computes as fast as the others, and waits for the script. Look for Python work or "
    "I/O that only this rank does, and for other processes on its cores."
)
_SLOW_INPUT = (
    "Check the storage and the loader workers of that host, and whether its shard has larger "
    "samples."
)


def straggler(point: Point) -> Cause | None:
    """Return the cause for ranks that keep the others waiting, or None if none stands out."""

    def late_in(run: list[tuple[RankTimes, Delays]]) -> tuple[set[int], float]:
        ranks = {int(times.ranks[row]) for times, delays in run for row in delays.stragglers}
        return ranks, fmean(delays.straggler_s for _, delays in run)

    blame = repeats.across_runs([late_in(run) for run in each_run(point)], point.world_size)
    if blame is None:
        return None

    def weighted(value: Callable[[Delays], float]) -> float:
        total_s = mean_s(point, lambda _, d: d.straggler_s)
        return mean_s(point, lambda _, d: value(d) * d.straggler_s) / total_s

    ranks, from_input = blame.ranks, weighted(lambda d: d.straggler_input)
    hosts, detail = hosts_of(point, ranks), "input" if from_input >= 0.5 else "compute"
    its, it = ("its", "It") if len(ranks) == 1 else ("their", "The worst")
    others = "other" if point.world_size - len(ranks) == 1 else "others"
    is_idle = weighted(lambda d: d.straggler_on_host) > 0.5
    slow_part = "host" if detail == "compute" and is_idle else detail
    longer = percent(weighted(lambda d: d.straggler_excess), 0)
    effect = f"held the {others} up" if ranks_meet(point) else f"fell behind the {others}"
    what = f"{who(ranks, hosts)} {effect}{_in_runs(point, blame)}: {its} {slow_part} is slow."
    evidence = f"{it} took {longer}\u00a0% longer over its steps than a usual rank"
    if from_input >= _NOTABLE_INPUT:
        evidence += f", and {percent(from_input, 0)}\u00a0% of that was waiting for batches"
    evidence += "."
    ranks_of = {host.name: host.ranks for s in point.runs for host in s.run.machines.hosts}
    if blame.alike and (whole := repeats.whole_hosts(set(ranks), ranks_of)):
        evidence += f" Every rank on {listing(whole, 3)} is slow, which points to the node itself."
    if any(times.exposed_from == "profile" for run in each_run(point) for times, _ in run):
        evidence += " The profiled steps show this, and are taken to stand for the others."
    remedy = {"input": _SLOW_INPUT, "host": _SLOW_HOST, "compute": _SLOW_COMPUTE}[slow_part]
    knows_stages = any(delays.stage_work_s for run in each_run(point) for _, delays in run)
    if slow_part == "compute" and has_pipeline(point) and not knows_stages:
        remedy += " In a pipeline, a stage may simply have more layers than the others."
    return Cause(
        "straggler", blame.cost_s, what, remedy, ranks, hosts, detail, evidence=(evidence,)
    )


def jitter(point: Point, straggler: Cause | None) -> Cause:
    """Return the cost of waiting for ranks that take turns at being late, in or between runs."""
    cost_s = mean_s(point, lambda _, delays: delays.uneven_s + delays.straggler_s)
    cost_s -= (straggler.cost_s or 0) if straggler else 0
    cost_s += unexplained_waiting_s(point, as_jitter=True)
    among = "the other ranks" if straggler else "the ranks"
    return Cause(
        "straggler",
        cost_s,
        f"Each step waits for its slowest rank, and none of {among} is clearly the slowest.",
        "Give ranks equal work in each step, as by grouping samples of like length, and run "
        "garbage collection at the same step on all.",
        detail="changing",
    )


def data_loading(point: Point) -> Cause:
    """Return the cost of the time in which ranks sit idle waiting for a batch."""
    stalled = mean_s(point, lambda times, _: float(times.data_loading_s.mean())) / point.time_s
    return Cause(
        "data_loading",
        mean_s(point, lambda _, delays: delays.loading_s),
        f"Ranks sit idle waiting for their next batch, on average for {percent(stalled, 0)} % of "
        "the time.",
        "Raise the loader's num_workers, set persistent_workers and pin_memory, move the data to "
        "faster storage, or preprocess it once.",
    )


def serial(series: Series, point: Point, *, by_growth: bool) -> Cause | None:
    """Return the cost of work that more workers do not shorten, or None if there is none.

    With `by_growth`, a rank's work that shrank less than its share of the data counts too.
    """
    if point.world_size == 1:
        return None
    runs = [
        repeats.across_epochs(
            [(t.ranks[list(d.serial_ranks)].tolist(), d.serial_s) for t, d in run]
        )
        for run in each_run(point)
    ]
    blame = repeats.across_runs(runs, point.world_size)
    ranks, alone_s = (blame.ranks, blame.cost_s) if blame else ((), 0.0)
    strong = series.law.scaling == "strong"
    once_s = mean_s(point, lambda _, delays: delays.once_s) if strong else 0
    fixed_s = _fixed_work_s(series, point) if strong and by_growth else 0
    hosts, unit = hosts_of(point, ranks), series.basis
    untimed = any(t.exposed_from == "profile" for run in each_run(point) for t, _ in run)
    texts = {
        "alone": (
            f"{who(ranks, hosts)} now and then {'works' if len(ranks) == 1 else 'work'} alone"
            f"{' while the others wait' if ranks_meet(point) else ''}{_in_runs(point, blame)}.",
            "If it is a checkpoint or logging, do it less often, in the background or sharded over "
            "the ranks. Inside recorder.section() it is reported apart.",
        ),
        "once": (
            f"Every rank spends {number(once_s)} s of each {unit} on work that comes once, between "
            "the steps or in a single one"
            f"{', or on waiting for a peer to do it' if untimed else ''}.",
            "Share it out among the ranks or do it less often. If it is validation or a "
            "checkpoint, put it inside recorder.section().",
        ),
        "fixed": (
            f"From {series.baseline.world_size:,} to {series.size_words(point.world_size)}, a "
            "rank's own work shrank less than its share of the data, and takes "
            f"{number(fixed_s)} s per {unit} longer than the ideal.",
            "Look for work that does not depend on the rank's share of the data, such as the "
            "optimizer or launching small kernels. A larger batch per rank spreads it thinner.",
        ),
    }
    costs_s = {"alone": alone_s, "once": once_s, "fixed": fixed_s}
    total_s = sum(costs_s.values())
    told = [
        k
        for k in sorted(costs_s, key=lambda k: -costs_s[k])
        if costs_s[k] > _NOTABLE_SERIAL * total_s
    ]
    if not told:
        return None
    # The cost is that of the forms that are told, and even a brief list tells them all.
    what, cost_s = " ".join(texts[key][0] for key in told), sum(costs_s[key] for key in told)
    named = (ranks, hosts) if "alone" in told else ((), ())
    return Cause("serial", cost_s, what, texts[told[0]][1], *named, told[0])


def excess_work_s(series: Series, point: Point) -> float:
    """Return the seconds by which the median rank's work exceeds its ideal.

    It compares the fastest runs of the point and of the baseline, to leave out noise.
    """

    def least_s(at: Point) -> float:
        return min((fmean(d.usual_work_s for _, d in run) for run in each_run(at)), default=0)

    base_s, own_s = least_s(series.baseline), least_s(point)
    ideal_s = base_s * point.ideal_time_s / series.baseline.time_s
    return max(own_s - ideal_s, 0) if base_s else 0


def _fixed_work_s(series: Series, point: Point) -> float:
    """Return the excess work in seconds, or 0 if it is as small as any two sizes could show."""
    shrink, excess_s = point.ideal_time_s / series.baseline.time_s, excess_work_s(series, point)
    return excess_s if shrink < _CLEAR_SHRINK and excess_s > _CLEAR_EXCESS * point.time_s else 0


def _in_runs(point: Point, blame: repeats.Blame | None) -> str:
    """Return words for the runs that have the cause, unless all have it alike."""
    if blame is None:
        return ""
    runs = len(each_run(point))
    words = f" in {blame.affected_runs} of {runs} runs" if blame.affected_runs < runs else ""
    return words if blame.alike else f"{words}, not the same ones in each run"
