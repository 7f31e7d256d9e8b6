"""A finding: what happened, the evidence, what it costs and what to try."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from scalability_profiling.shared.attribution.delays import Delays
from scalability_profiling.shared.job.shares import RankTimes
from scalability_profiling.shared.wording import format_numbers, listing
from scalability_report.analysis.pipelines import has_pipeline
from scalability_report.analysis.scaling import Point, Series

Kind = Literal[
    "straggler",
    "data_loading",
    "communication",
    "serial",
    "throttling",
    "oversubscribed",
    "noisy",
    "memory_growth",
    "unbalanced_stage",
]


@dataclass(frozen=True)
class Cause:
    """One reason why time is lost, with its cost and a remedy."""

    kind: Kind
    #: What fixing it alone would recover, per epoch, step or sample. None if nothing measures it.
    cost_s: float | None
    #: What happened, in one sentence, and what to try, in whole sentences.
    what: str
    remedy: str
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    #: Which form of its kind it is, as one word.
    detail: str | None = None
    #: The time that it takes, where that is more than the point loses and so more than `cost_s`.
    takes_s: float | None = None
    #: Whole sentences that follow `what`, and that a brief list leaves out.
    evidence: tuple[str, ...] = ()

    @property
    def family(self) -> str:
        """Its kind, except that jitter is one of its own."""
        return "jitter" if self.detail == "changing" else self.kind

    @property
    def title(self) -> str:
        return self.family.replace("_", " ").capitalize()


@dataclass(frozen=True)
class Finding:
    """A cause that is large enough to report, with the series and the point that have it."""

    series: Series
    point: Point
    cause: Cause


def each_run(point: Point) -> list[list[tuple[RankTimes, Delays]]]:
    """Return the times and delays of each steady epoch, by run, for the runs that have them."""
    runs = (
        [(m.ranks, m.ranks.delays) for m in steady.counted if m.ranks and m.ranks.delays]
        for steady in point.runs
    )
    return [epochs for epochs in runs if epochs]


def mean_s(point: Point, value: Callable[[RankTimes, Delays], float]) -> float:
    """Average `value` as a point's time is averaged: over each run's epochs, then over the runs.

    Return 0 if no run shows each rank's work.
    """
    return fmean([fmean(value(*epoch) for epoch in run) for run in each_run(point)] or [0])


def unexplained_waiting_s(point: Point, *, as_jitter: bool) -> float:
    """Return the part of `RankTimes.unexplained_waiting_s` that is jitter, or else communication.

    In a pipeline it is the bubble, and neither.
    """
    on_gpus = bool(point.runs[0].run.facts.gpus)

    def part_s(times: RankTimes, delays: Delays) -> float:
        wanted = times.waits_for_jitter(on_gpus=on_gpus) == as_jitter
        return times.unexplained_waiting_s(delays) if wanted else 0.0

    return 0.0 if has_pipeline(point) else max(mean_s(point, part_s), 0)


def ranks_meet(point: Point) -> bool:
    """Return whether a collective was recorded or profiled, in which ranks can wait for others."""
    return any(s.run.traffic or s.run.computation_fraction != 1 for s in point.runs)


def hosts_of(point: Point, ranks: Collection[int]) -> tuple[str, ...]:
    """Return the names of the hosts that any of these ranks ran on."""
    wanted = set(ranks)
    hosts = (host for steady in point.runs for host in steady.run.machines.hosts)
    return tuple(dict.fromkeys(host.name for host in hosts if not wanted.isdisjoint(host.ranks)))


def who(ranks: Collection[int], hosts: Collection[str]) -> str:
    """Return words for some ranks and their hosts, such as `Rank 3 on node7`."""
    where = f" on {listing(hosts, 3)}" if hosts else ""
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {format_numbers(ranks, 6)}{where}"
