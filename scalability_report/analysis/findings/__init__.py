"""What to fix in a study, costliest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from scalability_profiling.shared.job.pipeline import LEAST_IMBALANCE, LEAST_IMBALANCE_ON_CPUS
from scalability_profiling.shared.wording import counted
from scalability_report.analysis.cautions import describe_range, is_noisy
from scalability_report.analysis.findings import hardware, memory, ranks, stages
from scalability_report.analysis.findings.model import Cause, Finding, each_run, mean_s, ranks_meet
from scalability_report.analysis.scaling import Point, Series

__all__ = ["Cause", "Finding", "find"]

#: The share of a point's time from which a cause is reported, by its kind or detail. A straggler's
#: is low, as it has already stood out from its peers and may have been slow for only part of the
#: time. The others are higher, because every job has a little of each.
THRESHOLDS = {
    "straggler": 0.02,
    "serial": 0.10,
    "data_loading": 0.10,
    "communication": 0.15,
    "oversubscribed": 0.20,
    "changing": 0.10,
    "unbalanced_stage": LEAST_IMBALANCE,
}
#: Ranks on CPUs share their cores with everything else on the host, so healthy ones differ more.
_THRESHOLDS_ON_CPUS = {"changing": 0.20, "unbalanced_stage": LEAST_IMBALANCE_ON_CPUS}
#: A cause's full time is stated too if it exceeds the time lost by this share of the point's time.
_NOTICEABLE_SHARE = 0.01
#: Ranks contend for a host if they keep more than the first share of the cores that they can use
#: busy, and each takes fewer than the second share of the baseline's steps.
_BUSY_SHARE, _FEWER_STEPS = 0.25, 0.9


def find(all_series: Sequence[Series]) -> list[Finding]:
    """Return the findings that reach their threshold at any point, costliest first."""
    found = []
    for series in (part for whole in all_series for part in whole.comparable_parts):
        # The ideal time is the baseline's, scaled, so it includes what the baseline wastes.
        wasted = [c for c in _causes(series, series.baseline) if _matters(c, series.baseline, 0.5)]
        for point in series.points:
            causes = (cause for cause in _causes(series, point) if _matters(cause, point))
            found += [
                Finding(series, point, _within_loss(c, series, point, wasted)) for c in causes
            ]
    return sorted(found, key=lambda one: (-(one.cause.cost_s or 0), -one.point.world_size))


def _matters(cause: Cause, point: Point, share_of_threshold: float = 1) -> bool:
    shares = THRESHOLDS if point.runs[0].run.facts.gpus else THRESHOLDS | _THRESHOLDS_ON_CPUS
    least = shares.get(cause.detail or "") or shares.get(cause.kind, 0)
    return (cause.cost_s or 0) >= share_of_threshold * least * point.time_s


def _within_loss(cause: Cause, series: Series, point: Point, wasted: Sequence[Cause]) -> Cause:
    """Return the cause with its cost limited to the time that the point really loses.

    That is its time beyond the ideal, plus what the ideal inherits of the same cause from the
    baseline's `wasted` causes.
    """
    if point is series.baseline or cause.cost_s is None:
        return cause
    same_s = sum(other.cost_s or 0 for other in wasted if other.family == cause.family)
    in_ideal_s = same_s * point.ideal_time_s / series.baseline.time_s
    lost_s = max(point.time_s - point.ideal_time_s, 0) + in_ideal_s
    if cause.cost_s <= lost_s:
        return cause
    noticeable = cause.cost_s - lost_s > _NOTICEABLE_SHARE * point.time_s
    return replace(cause, cost_s=lost_s, takes_s=cause.cost_s if noticeable else None)


def _causes(series: Series, point: Point) -> Iterator[Cause]:
    """Yield every cause that was measured, however small."""
    straggler = ranks.straggler(point)
    throttling = hardware.throttling(point, straggler)
    explained = throttling and straggler and throttling.cost_s == straggler.cost_s
    crowded = hardware.oversubscribed(series, point)
    causes = [throttling, crowded, None if explained else straggler, _noisy(series, point)]
    causes.append(memory.growth(point))
    if each_run(point):
        # Ranks that take turns on a core are uneven and work longer, and that is all one cause.
        is_crowded = crowded is not None and _matters(crowded, point)
        by_growth = not (is_crowded or throttling or _contends(series, point))
        causes += [
            ranks.data_loading(point),
            hardware.communication(point),
            stages.unbalanced(point),
            ranks.serial(series, point, by_growth=by_growth),
            ranks.jitter(point, straggler) if ranks_meet(point) and not is_crowded else None,
        ]
    yield from filter(None, causes)


def _contends(series: Series, point: Point) -> bool:
    """Return whether CPU ranks may be slower just because more of them share a host.

    That is so if they keep its cores busy and take fewer steps, which stay as large as before.
    """

    def steps(at: Point) -> float:
        return mean_s(at, lambda times, _: times.steps)

    hosts = [host for steady in point.runs for host in steady.run.machines.hosts]
    busy = any(
        (host.busy_cores or 0) > _BUSY_SHARE * min(len(host.ranks), host.cores or 1)
        for host in hosts
    )
    return busy and steps(point) < _FEWER_STEPS * steps(series.baseline)


def _noisy(series: Series, point: Point) -> Cause | None:
    if not is_noisy(point):
        return None
    if len(point.runs) > 1:
        cost_s = point.time_s - min(point.time_range_s)
        evidence = f"range from {describe_range(point)}"
    else:
        cost_s = min(point.time_std_s or 0, point.time_s)
        evidence = f"have a standard deviation of {cost_s / point.time_s:.0%} of their mean"
    reach = ", and with it every speedup," if point is series.baseline and series.curve[1:] else ""
    return Cause(
        "noisy",
        cost_s,
        f"The {counted(point.repeats, 'run')} {evidence}, so this size's time{reach} is uncertain.",
        "Repeat it on nodes and storage that no other job uses, and check that the runs did the "
        "same work.",
    )
