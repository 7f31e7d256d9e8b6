"""Decide which ranks were slow, from when to when, and what that cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_report.diagnosis.arrivals import Arrivals
from scalability_report.diagnosis.grid import Floats, quantile
from scalability_report.diagnosis.lateness import Lateness
from scalability_report.diagnosis.patterns import Patterns

MIN_WINDOWS, MAX_WINDOWS = 4, 400
SIGNIFICANCE = 0.001
#: As shares of a window: lateness below the first is never counted, and lateness above the others
#: matters even if the steps show no change.
_FLOOR = 0.002
_MATERIAL = 0.05
_MATERIAL_IN_TP = 0.15
#: Rank 0 commonly logs a little in every step.
_MATERIAL_ON_RANK_0 = 0.08
#: Logs show only the part of a slow device's delay that falls before a call on which hosts wait.
#: So less is enough from work that took markedly longer, if the rank also trails by the second.
_VISIBLE = 0.01
_HELD_UP = 0.025
_LONGER_STEPS = 0.025
_FAINTER = 0.4
_LEAST_CHANCE = 0.002
_FEW_WINDOWS = 12

#: Where a rank's own lateness shows, the most telling first.
_WIDE, _TENSOR, _PIPELINE = range(3)


@dataclass(frozen=True)
class Windows:
    bounds_s: Floats
    #: How many steps each holds; NaN where that is not known.
    steps: Floats

    @property
    def length_s(self) -> Floats:
        return np.diff(self.bounds_s)


@dataclass(frozen=True)
class SlowRank:
    rank: int
    from_s: float
    until_s: float
    lost_s: float
    #: `lost_s` is how much longer the steps took than the others. Otherwise it is how long peers
    #: were seen to wait, which understates it where hosts run ahead of their devices.
    from_step_times: bool
    #: Through its own work, and the most of any rank that is not named, in the same time.
    late_s: float
    others_late_s: float
    #: It stood out in `hits` of `windows`.
    hits: int
    windows: int
    p_value: float
    #: The ranks that were late because of it.
    delayed: Sequence[int]
    #: Only its pipeline showed it, where the ranks of a TP group all look the same.
    by_pipeline: bool


@dataclass(frozen=True)
class _Candidate:
    rank: int
    during: slice
    hits: NDArray[np.bool_]
    seen: NDArray[np.bool_]
    p_value: float
    channel: int
    #: Its lateness above that of its peers, and above its own usual level if only a change counts.
    excess_s: Floats


def make_windows(arrivals: Arrivals, patterns: Patterns | None) -> Windows:
    """Whole steps if they were found; else equal stretches of the calls after the first tenth."""
    if patterns is None:
        known = arrivals.time_s[:: max(len(arrivals.time_s) // 100_003, 1)]
        known = known[np.isfinite(known)]
        calls = max((len(grid.sequence) for grid in arrivals.grids), default=0)
        shares = np.linspace(0.1, 1, min(max(calls // 4, 1), 40) + 1)
        bounds_s = np.unique(np.quantile(known, shares))
        return Windows(bounds_s, np.full(len(bounds_s) - 1, np.nan))
    count = len(patterns.step_s)
    firsts = np.arange(0, count, -(-count // MAX_WINDOWS))
    steps = np.add.reduceat(np.where(np.isfinite(patterns.step_s), 1.0, np.nan), firsts)
    bounds_s = patterns.bounds_s[[*firsts, count]]
    real = np.diff(bounds_s) > 0
    return Windows(bounds_s[np.append(True, real)], steps[real])


def find_slow_ranks(lateness: Lateness, windows: Windows) -> list[SlowRank]:
    """Costliest first."""
    found: list[_Candidate] = []
    for channel, own_s in enumerate(_channels(lateness)):
        standing_s = own_s - _typical(own_s, lateness.twins)
        share = np.where(lateness.seen, standing_s / windows.length_s, np.nan)
        changed_s = standing_s - np.nan_to_num(quantile(share, 0.15, 1))[:, None] * windows.length_s
        for excess_s in (changed_s,) if lateness.unlike else (standing_s, changed_s):
            candidates = _candidates(excess_s, lateness.seen, windows, channel)
            found += [c for c in candidates if _matters(c, lateness, windows)]
    causes = _causes(found, lateness)
    described = [_describe(cause, causes, lateness, windows) for cause in causes]
    return sorted(described, key=lambda slow: -slow.lost_s)


def _channels(lateness: Lateness) -> tuple[Floats, ...]:
    return lateness.own_wide_s, lateness.own_tensor_s, lateness.own_pipeline_s


def _typical(values: Floats, twins: NDArray[np.int64]) -> Floats:
    """The lower median among each rank's twins."""
    stages = values.reshape(twins[-1] + 1, -1, values.shape[1])
    return np.asarray(np.sort(stages, axis=1)[:, (stages.shape[1] - 1) // 2][twins])


def _candidates(
    excess_s: Floats, seen: NDArray[np.bool_], windows: Windows, channel: int
) -> Iterator[_Candidate]:
    """Ranks that stand out in more windows, close together, than chance explains."""
    share = excess_s / windows.length_s
    least = 3 if share.shape[1] > _FEW_WINDOWS else 2
    # Up to a quarter of the ranks may be slow, or two of four. The others show what is normal.
    suspected = max(len(share) // 4, min(len(share) // 2, 2))
    normal = np.argsort(-np.sort(share, axis=1)[:, -least])[suspected:]
    rest = share[normal][seen[normal]]
    if not len(rest):
        return
    level = max(_FLOOR, 3 * float(np.quantile(rest, 0.95)))
    chance = max((np.count_nonzero(rest > level) + 1) / (rest.size + 2), _LEAST_CHANCE)
    hits = seen & (share > level)
    for rank in np.flatnonzero(hits.sum(axis=1) >= least).tolist():
        # A rank that is somewhat late all along, and very late for a while, is slow for that while.
        own = hits[rank] & (share[rank] > 0.25 * np.quantile(share[rank][hits[rank]], 0.7))
        during = _densest(own, seen[rank])
        # With few windows to count, Chebyshev's bound on so large a value says more.
        bound = max(float(np.mean(rest**2) / share[rank][own].min() ** 2), _LEAST_CHANCE)
        count, trials = int(own[during].sum()), int(seen[rank][during].sum())
        tail = _binomial_tail(count, trials, min(chance, bound)) if count >= least else 1
        p_value = min(tail * share.size, 1.0)  # Any rank, from any window on, could have.
        if p_value < SIGNIFICANCE:
            yield _Candidate(rank, during, own, seen[rank], p_value, channel, excess_s[rank])


def _densest(hits: NDArray[np.bool_], seen: NDArray[np.bool_]) -> slice:
    """The stretch with the most hits, where four misses cancel one."""
    total = np.concatenate([[0], np.cumsum(np.where(hits, 1, np.where(seen, -0.26, -1e-3)))])
    stop = int(np.argmax(total - np.minimum.accumulate(total)))
    return slice(int(np.argmin(total[: stop + 1])), stop)


def _binomial_tail(hits: int, trials: int, chance: float) -> float:
    terms = (
        math.lgamma(trials + 1) - math.lgamma(k + 1) - math.lgamma(trials - k + 1)
        + k * math.log(chance) + (trials - k) * math.log1p(-chance)
        for k in range(hits, trials + 1)
    )  # fmt: skip
    return sum(map(math.exp, terms))


def _matters(candidate: _Candidate, lateness: Lateness, windows: Windows) -> bool:
    """Healthy ranks differ a little, and with enough steps any difference is significant."""
    during, rank = candidate.during, candidate.rank

    def share_of(values_s: Floats) -> float:
        if np.isnan(windows.steps).all():  # Such windows may be slivers of a step.
            return float(np.sort(values_s[during])[:-1].sum() / windows.length_s[during].sum())
        shares = (values_s / windows.length_s)[during][candidate.seen[during]]
        return float(np.sort(shares)[:-1].mean())

    share = share_of(candidate.excess_s)
    if _longer_steps_s(candidate, windows) is not None:
        return share >= (_VISIBLE if candidate.channel == _TENSOR else _FLOOR)
    if candidate.channel == _TENSOR:
        return share >= _MATERIAL_IN_TP
    if candidate.channel == _PIPELINE:
        return not lateness.unlike and share_of(lateness.peak_s[rank]) >= _MATERIAL
    in_tp = lateness.own_tensor_s - _typical(lateness.own_tensor_s, lateness.twins)
    once_a_step = share_of(lateness.peak_s[rank]) < 1.5 * share and share_of(in_tp[rank]) < _FLOOR
    if rank == 0 and once_a_step:
        return share >= _MATERIAL_ON_RANK_0
    if share >= _MATERIAL or lateness.unlike:
        return share >= _MATERIAL
    marked = min(share, share_of(lateness.own_marked_s[rank]))
    trails = share_of(lateness.peak_s[rank])
    return (marked >= _VISIBLE and trails >= _HELD_UP) or (
        marked >= _FLOOR and trails >= 2 * _MATERIAL
    )


def _longer_steps_s(candidate: _Candidate, windows: Windows) -> float | None:
    """How much longer the steps took in all while it stood out, if they clearly did."""
    step_s, during = windows.length_s / windows.steps, candidate.during
    inside, around = np.zeros((2, len(step_s)), dtype=bool)
    inside[during] = True
    known = np.isfinite(step_s)
    slow, others = inside & candidate.hits & known, candidate.seen & ~candidate.hits & known
    if slow.sum() < 2 or others.sum() < 2:
        return None
    # The window at either edge may be partly slow.
    around[max(during.start - 1, 0) : during.stop + 1] = True
    usual_s = float(np.median(step_s[others & ~around if (others & ~around).any() else others]))
    longer = 1 - usual_s / step_s
    if (
        np.median(longer[slow]) < _LONGER_STEPS
        or np.mean(step_s[slow, None] > step_s[others]) < 0.7
    ):
        return None
    # No window counts for much more than the usual one, since other things cause delay too.
    typical = float(np.median(longer[slow]))
    most = max(typical, float(np.quantile(longer[slow], 0.75)))
    longer = np.where(known, np.minimum(longer, most), typical * inside)
    counted = (inside & (candidate.hits | ~candidate.seen)) | (around & ~inside & (longer > 0))
    return float(np.sum((longer * windows.length_s)[counted]))


def _causes(found: Sequence[_Candidate], lateness: Lateness) -> list[_Candidate]:
    """A delay that is passed on leaves a trace in the ranks that pass it, but a fainter one."""

    replica = lateness.replicas

    def explains(cause: _Candidate, other: _Candidate) -> bool:
        if cause.rank == other.rank:
            return True
        if replica[cause.rank] == replica[other.rank] and np.mean(cause.seen[other.hits]) < 0.4:
            return True  # It stands out only where the cause's log has a gap.
        if not (cause.during.start < other.during.stop and other.during.start < cause.during.stop):
            return False
        if other.channel == _PIPELINE and replica[cause.rank] == replica[other.rank]:
            return True
        both = cause.seen & other.seen & other.hits
        peak_s = lateness.peak_s[[other.rank, cause.rank]][:, both].sum(axis=1)
        if peak_s[0] < _FAINTER / 2 * peak_s[1]:
            return True  # Steps were longer while it stood out, but not because of it.
        own_s = _channels(lateness)[cause.channel]
        return bool(own_s[other.rank, both].sum() <= _FAINTER * own_s[cause.rank, both].sum())

    causes: list[_Candidate] = []
    for one in sorted(found, key=lambda c: (c.channel, -float(np.median(c.excess_s[c.hits])))):
        if not any(explains(cause, one) for cause in causes):
            causes.append(one)
    return causes


def _describe(
    cause: _Candidate, causes: Sequence[_Candidate], lateness: Lateness, windows: Windows
) -> SlowRank:
    during, rank = cause.during, cause.rank
    own_s = _channels(lateness)[cause.channel][:, during].sum(axis=1)
    innocent = np.ones(len(own_s), dtype=bool)
    innocent[[other.rank for other in causes]] = False
    peak_s = lateness.peak_s[:, during].sum(axis=1)
    lost_s = _longer_steps_s(cause, windows)
    waited_s = max(
        float(cause.excess_s[during].sum()), float(peak_s[rank] - np.median(peak_s[innocent]))
    )
    late = peak_s > max(0.25 * peak_s[rank], 4 * float(np.quantile(peak_s, 0.25)))
    return SlowRank(
        rank,
        float(windows.bounds_s[during.start]),
        float(windows.bounds_s[during.stop]),
        waited_s if lost_s is None else lost_s,
        from_step_times=lost_s is not None,
        late_s=float(own_s[rank]),
        others_late_s=float(own_s[innocent].max(initial=0)),
        hits=int(cause.hits[during].sum()),
        windows=int(cause.seen[during].sum()),
        p_value=cause.p_value,
        delayed=np.flatnonzero(late & innocent).tolist(),
        by_pipeline=cause.channel == _PIPELINE,
    )
