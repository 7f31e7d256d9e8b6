"""Decide whom to name for a cost that recurs: over epochs, over runs, and on a host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.attribution.stragglers import may_name

#: A run has the cause if it costs at least this share of what it costs in the worst run.
_AFFECTED_SHARE = 0.3
#: A rank is named for a run if the epochs in which it is late hold this share of the cost.
_BORNE_SHARE = 0.6


@dataclass(frozen=True)
class Blame:
    """The ranks that are named for a cost, over several runs."""

    ranks: tuple[int, ...]
    #: The mean over all runs.
    cost_s: float
    affected_runs: int
    #: Whether every affected run has the same ranks.
    alike: bool


def across_epochs(epochs: Sequence[tuple[Collection[int], float]]) -> tuple[set[int], float]:
    """Return the ranks that bear most of a cost in one run, and its mean over the run's epochs."""
    borne_s: dict[int, float] = defaultdict(float)
    for ranks, cost_s in epochs:
        for rank in ranks:
            borne_s[rank] += cost_s
    total_s = sum(cost_s for _, cost_s in epochs)
    own = {rank for rank, cost_s in borne_s.items() if cost_s > _BORNE_SHARE * total_s}
    return own, fmean(0 if own.isdisjoint(ranks) else cost_s for ranks, cost_s in epochs)


def across_runs(runs: Sequence[tuple[Collection[int], float]], size: int) -> Blame | None:
    """Combine each run's late ranks and their cost.

    Returns None if no rank is late, or if between the runs nearly every rank is.
    """
    costs_s = [cost_s if ranks else 0.0 for ranks, cost_s in runs]
    least_s = _AFFECTED_SHARE * max(costs_s, default=0)
    affected = [frozenset(run[0]) for run, s in zip(runs, costs_s, strict=True) if s > least_s]
    named = sorted(frozenset[int]().union(*affected))
    if not named or not may_name(len(named), size):
        return None
    return Blame(tuple(named), fmean(costs_s), len(affected), len(set(affected)) == 1)


def whole_hosts(late: set[int], ranks_of: Mapping[str, Collection[int]]) -> list[str]:
    """Return the hosts that have several ranks, all of them late. Such a host is the suspect."""
    return [host for host, ranks in ranks_of.items() if len(ranks) > 1 and late >= set(ranks)]
