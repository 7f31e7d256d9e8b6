"""Causes that lie in the ranks' own work: stragglers, their batches, and serial work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from scalability_profiling.job.delays import Delays
from scalability_report.analysis.findings.model import Cause, each_run, hosts_of, mean_s, who
from scalability_report.analysis.scaling import Point, Series
from scalability_report.wording import number, percent

_SLOW_COMPUTE = (
    "If the same host is slow in other jobs, have it checked or exclude it. Otherwise look for "
    "work that only these ranks do, or another process on their devices."
)
_SLOW_INPUT = (
    "Check the storage and the loader workers of that host, and whether its shard has larger "
    "samples."
)


def straggler(point: Point) -> Cause | None:
    ranks, cost_s, runs = _recurring(point, lambda d: (d.stragglers, d.straggler_s))
    if not ranks:
        return None

    def weighted(value: Callable[[Delays], float]) -> float:
        total_s = mean_s(point, lambda _, d: d.straggler_s)
        return mean_s(point, lambda _, d: value(d) * d.straggler_s) / total_s

    hosts, from_input = hosts_of(point, ranks), weighted(lambda d: d.straggler_input)
    its = "its" if len(ranks) == 1 else "their"
    part = f"{its} input is slow" if from_input >= 0.5 else f"{its} compute is slow"
    what = (
        f"{who(ranks, hosts)} held the others up{runs}: {part}. It took "
        f"{percent(weighted(lambda d: d.straggler_excess), 0)} % longer over its steps than a "
        f"usual rank, and {percent(from_input, 0)} % of that was waiting for batches."
    ).replace("It took", "It took" if len(ranks) == 1 else "The worst took")
    remedy, detail = (_SLOW_INPUT, "input") if from_input >= 0.5 else (_SLOW_COMPUTE, "compute")
    return Cause("straggler", cost_s, what, remedy, ranks, hosts, detail)


def uneven_steps(point: Point) -> Cause:
    """With the stragglers of single epochs, which are no fixed ranks."""
    fixed = straggler(point)
    cost_s = mean_s(point, lambda _, d: d.uneven_s + d.straggler_s) - (
        (fixed and fixed.cost_s) or 0
    )
    return Cause(
        "straggler",
        cost_s,
        "Each step waits for its slowest rank, and that is a different one from step to step.",
        "Give ranks equal work in each step, as by grouping samples of like length, and run "
        "garbage collection at the same step on all.",
        detail="changing",
    )


def data_loading(point: Point) -> Cause:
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
    """`by_growth` allows the conclusion from work that shrank less than the workers grew."""
    if point.world_size == 1:
        return None
    ranks, alone_s, runs = _recurring(point, lambda d: (d.serial_ranks, d.serial_s))
    strong = series.law.scaling == "strong"
    once_s = mean_s(point, lambda _, delays: delays.once_s) if strong else 0
    fixed_s = _fixed_work_s(series, point) if strong and by_growth else 0
    hosts, unit = hosts_of(point, ranks), series.basis
    untimed = any(t.exposed_from == "profile" for run in each_run(point) for t, _ in run)
    texts = {
        "alone": (
            f"{who(ranks, hosts)} now and then works alone while the others wait{runs}.",
            "If it is a checkpoint or logging, do it less often, in the background or sharded over "
            "the ranks. Inside recorder.section() it is reported apart.",
        ),
        "once": (
            f"Every rank spends {number(once_s)} s of each {unit} on work that comes once, between "
            f"the steps or in a single one{', or on waiting for a peer to do it' * untimed}.",
            "Share it out among the ranks or do it less often. If it is validation or a "
            "checkpoint, put it inside recorder.section().",
        ),
        "fixed": (
            f"From {series.baseline.world_size:,} to {point.world_size:,} workers, a rank's own "
            f"work shrank as if {number(fixed_s)} s of it were fixed.",
            "Look for work that does not depend on the rank's share of the data, such as the "
            "optimizer or launching small kernels. A larger batch per rank spreads it thinner.",
        ),
    }
    costs_s = {"alone": alone_s, "once": once_s, "fixed": fixed_s}
    total_s = sum(costs_s.values())
    told = [k for k in sorted(costs_s, key=lambda k: -costs_s[k]) if costs_s[k] > 0.2 * total_s]
    if not told:
        return None
    what = " ".join(texts[key][0] for key in told)
    named = (ranks, hosts) if "alone" in told else ((), ())
    return Cause("serial", total_s, what, texts[told[0]][1], *named, told[0])


def excess_work_s(series: Series, point: Point) -> float:
    """The middle rank's work beyond its ideal, from the fastest runs so that noise is no part."""

    def least_s(at: Point) -> float:
        return min((fmean(d.usual_work_s for _, d in run) for run in each_run(at)), default=0)

    base_s, own_s = least_s(series.baseline), least_s(point)
    ideal_s = base_s * point.ideal_time_s / series.baseline.time_s
    return max(own_s - ideal_s, 0) if base_s else 0


def _fixed_work_s(series: Series, point: Point) -> float:
    """By Amdahl's law. Work differs a little between any two sizes, so a small excess is none."""
    shrink, excess_s = point.ideal_time_s / series.baseline.time_s, excess_work_s(series, point)
    return excess_s / (1 - shrink) if shrink < 0.9 and excess_s > 0.08 * point.time_s else 0


def _recurring(
    point: Point, find: Callable[[Delays], tuple[tuple[int, ...], float]]
) -> tuple[tuple[int, ...], float, str]:
    """The ranks that bear most of a cost, that cost, and words for the runs that have it."""
    runs, costs_s = each_run(point), []
    for run in runs:
        found = [([int(t.ranks[i]) for i in find(d)[0]], find(d)[1]) for t, d in run]
        borne_s: dict[int, float] = defaultdict(float)
        for ranks, cost_s in found:
            for rank in ranks:
                borne_s[rank] += cost_s
        total_s = sum(cost_s for _, cost_s in found)
        own = {rank for rank, cost_s in borne_s.items() if cost_s > 0.6 * total_s}
        costs_s.append((fmean(s if own.intersection(ranks) else 0 for ranks, s in found), own))
    most_s = max((cost_s for cost_s, _ in costs_s), default=0)
    affected = [own for cost_s, own in costs_s if cost_s > 0.3 * most_s]
    named = {rank for own in affected for rank in own}
    words = f" in {len(affected)} of {len(runs)} runs" * (len(affected) < len(runs))
    return tuple(sorted(named)), fmean([cost_s for cost_s, _ in costs_s] or [0]), words
