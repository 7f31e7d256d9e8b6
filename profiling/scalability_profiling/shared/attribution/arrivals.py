"""Decide which ranks were slow from how late they arrived, for logs that show no call's end.

Without ends a rank's work cannot be told from its waiting. What such logs do show is how late each
rank issued its calls, and which part of that it did not inherit from an earlier call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask, quantile
from scalability_profiling.shared.attribution.episodes import FLOOR, find_episodes
from scalability_profiling.shared.attribution.stragglers import steady_group

#: The fewest windows in which ranks can be compared.
MIN_WINDOWS = 4
#: As shares of a window: lateness above these matters even if the steps show no change.
_MATERIAL = 0.05
_MATERIAL_IN_TP = 0.15
#: Rank 0 commonly logs a little in every step.
_MATERIAL_ON_RANK_0 = 0.08
#: Logs show only the part of a slow device's delay that falls before a call on which hosts wait.
#: So less is enough from work that took markedly longer, if the rank also trails by the second.
_VISIBLE = 0.01
_HELD_UP = 0.025
#: Steps were clearly longer if they lost this share of their time, and a slow window's steps are
#: longer than another's in the second share of all pairs. A window counts up to the quantile.
_LONGER_STEPS, _LONGER_PAIRS, _MOST_LONGER_QUANTILE = 0.025, 0.7, 0.75
#: A rank only passes a delay on if it has no more than this share of the cause's lateness, or if
#: the cause's log holds less than the second share of the windows in which it stands out.
_FAINTER, _LEAST_SEEN = 0.4, 0.4
#: A rank's usual level is this quantile of its windows.
_USUAL_QUANTILE = 0.15
#: A rank is late only once in a step if its peak lateness is below this multiple of its excess.
_ONCE_A_STEP = 1.5
#: A rank was delayed if its lateness exceeds this share of the cause's, and this multiple of that
#: of the rank at this quantile.
_DELAYED_SHARE, _DELAYED_FACTOR, _PUNCTUAL_QUANTILE = 0.25, 4, 0.25

#: Where a rank's own lateness shows, the most telling first.
_WIDE, _TENSOR, _PIPELINE = range(3)


@dataclass(frozen=True)
class OwnLateness:
    """How late each rank issued its calls. The times are (ranks, windows) arrays in seconds."""

    #: Through its own work, within TP groups and within all others. They are kept apart because
    #: a small standing bias adds up over the thousands of calls of a TP group.
    own_tensor_s: Floats
    own_wide_s: Floats
    #: What it added to the first micro-batch that passed through its pipeline.
    own_pipeline_s: Floats
    #: The part of `own_wide_s` from work that took it markedly longer than its peers.
    own_marked_s: Floats
    #: The furthest that it was behind its peers, for any reason.
    peak_s: Floats
    #: Whether its log holds most of the window's calls.
    seen: Mask
    #: Each rank is compared with those that have the same number here, and so the same work.
    twins: Integers
    #: The data-parallel replica that each rank belongs to.
    replicas: Integers
    #: The ranks run different programs, so only a change over time can tell.
    unlike: bool


@dataclass(frozen=True)
class Windows:
    """The consecutive stretches of time in which ranks are compared."""

    bounds_s: Floats
    #: How many steps each holds; NaN where that is not known.
    steps: Floats

    @property
    def length_s(self) -> Floats:
        return np.diff(self.bounds_s)


@dataclass(frozen=True)
class SlowRank:
    """A rank that was slow from `from_s` until `until_s`, with the cost and the evidence."""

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
    """A rank that stood out in one channel, and may be a cause or only have been delayed by one."""

    rank: int
    during: slice
    hits: Mask
    seen: Mask
    p_value: float
    channel: int
    #: Its lateness above that of its peers, and above its own usual level if only a change counts.
    excess_s: Floats


def find_slow_ranks(lateness: OwnLateness, windows: Windows) -> list[SlowRank]:
    """Return the ranks that were late through their own work, the costliest first."""
    found: list[_Candidate] = []
    for channel, own_s in enumerate(_channels(lateness)):
        standing_s = own_s - _typical(own_s, lateness.twins)
        share = np.where(lateness.seen, standing_s / windows.length_s, np.nan)
        usual_share = np.nan_to_num(quantile(share, _USUAL_QUANTILE, 1))
        changed_s = standing_s - usual_share[:, None] * windows.length_s
        for excess_s in (changed_s,) if lateness.unlike else (standing_s, changed_s):
            candidates = _candidates(excess_s, lateness.seen, windows, channel)
            found += [c for c in candidates if _matters(c, lateness, windows)]
    causes = _causes(found, lateness)
    described = [_describe(cause, causes, lateness, windows) for cause in causes]
    return sorted(described, key=lambda slow: -slow.lost_s)


def _channels(lateness: OwnLateness) -> tuple[Floats, ...]:
    """Return the ranks' own lateness in each channel: _WIDE, _TENSOR and _PIPELINE."""
    return lateness.own_wide_s, lateness.own_tensor_s, lateness.own_pipeline_s


def _typical(values: Floats, twins: Integers) -> Floats:
    """Return for each rank and window the lower median among the rank's twins."""
    stages = values.reshape(twins[-1] + 1, -1, values.shape[1])
    return np.asarray(np.sort(stages, axis=1)[:, (stages.shape[1] - 1) // 2][twins])


def _candidates(
    excess_s: Floats, seen: Mask, windows: Windows, channel: int
) -> Iterator[_Candidate]:
    """Yield the ranks that stand out in more windows, close together, than chance explains."""
    share = excess_s / windows.length_s
    # Up to a quarter of the ranks may be slow, or two of four, or a group that stands clear.
    group = steady_group(np.where(seen, excess_s, 0), windows.length_s)
    suspected = max(len(share) // 4, min(len(share) // 2, 2), len(group))
    for one in find_episodes(share, seen, suspected):
        yield _Candidate(
            one.rank, one.during, one.hits, seen[one.rank], one.p_value, channel, excess_s[one.rank]
        )


def _matters(candidate: _Candidate, lateness: OwnLateness, windows: Windows) -> bool:
    """Whether a candidate is late by enough to be named.

    Healthy ranks differ a little, and with enough steps any difference is significant.
    """
    during, rank = candidate.during, candidate.rank

    def share_of(values_s: Floats) -> float:
        if np.isnan(windows.steps).all():  # Such windows may be slivers of a step.
            return float(np.sort(values_s[during])[:-1].sum() / windows.length_s[during].sum())
        shares = (values_s / windows.length_s)[during][candidate.seen[during]]
        return float(np.sort(shares)[:-1].mean())

    share = share_of(candidate.excess_s)
    if _longer_steps_s(candidate, windows) is not None:
        return share >= (_VISIBLE if candidate.channel == _TENSOR else FLOOR)
    if candidate.channel == _TENSOR:
        return share >= _MATERIAL_IN_TP
    if candidate.channel == _PIPELINE:
        return not lateness.unlike and share_of(lateness.peak_s[rank]) >= _MATERIAL
    in_tp = lateness.own_tensor_s - _typical(lateness.own_tensor_s, lateness.twins)
    once_a_step = (
        share_of(lateness.peak_s[rank]) < _ONCE_A_STEP * share and share_of(in_tp[rank]) < FLOOR
    )
    if rank == 0 and once_a_step:
        return share >= _MATERIAL_ON_RANK_0
    if share >= _MATERIAL or lateness.unlike:
        return share >= _MATERIAL
    marked = min(share, share_of(lateness.own_marked_s[rank]))
    trails = share_of(lateness.peak_s[rank])
    return (marked >= _VISIBLE and trails >= _HELD_UP) or (
        marked >= FLOOR and trails >= 2 * _MATERIAL
    )


def _longer_steps_s(candidate: _Candidate, windows: Windows) -> float | None:
    """Return how much longer the steps took in all while it stood out, or None if not clearly."""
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
        or np.mean(step_s[slow, None] > step_s[others]) < _LONGER_PAIRS
    ):
        return None
    # No window counts for much more than the usual one, since other things cause delay too.
    typical = float(np.median(longer[slow]))
    most = max(typical, float(np.quantile(longer[slow], _MOST_LONGER_QUANTILE)))
    longer = np.where(known, np.minimum(longer, most), typical * inside)
    counted = (inside & (candidate.hits | ~candidate.seen)) | (around & ~inside & (longer > 0))
    return float(np.sum((longer * windows.length_s)[counted]))


def _causes(found: Sequence[_Candidate], lateness: OwnLateness) -> list[_Candidate]:
    """Return the candidates whose lateness no other candidate explains.

    A delay that is passed on leaves a trace in the ranks that pass it, but a fainter one.
    """

    def explains(cause: _Candidate, other: _Candidate) -> bool:
        if cause.rank == other.rank:
            return True
        same_replica = lateness.replicas[cause.rank] == lateness.replicas[other.rank]
        if same_replica and np.mean(cause.seen[other.hits]) < _LEAST_SEEN:
            return True  # It stands out only where the cause's log has a gap.
        if not (cause.during.start < other.during.stop and other.during.start < cause.during.stop):
            return False
        if other.channel == _PIPELINE and same_replica:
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
    cause: _Candidate, causes: Sequence[_Candidate], lateness: OwnLateness, windows: Windows
) -> SlowRank:
    """Work out what a cause cost, and which ranks it delayed."""
    during, rank = cause.during, cause.rank
    own_s = _channels(lateness)[cause.channel][:, during].sum(axis=1)
    innocent = np.ones(len(own_s), dtype=bool)
    innocent[[other.rank for other in causes]] = False
    peak_s = lateness.peak_s[:, during].sum(axis=1)
    lost_s = _longer_steps_s(cause, windows)
    waited_s = max(
        float(cause.excess_s[during].sum()), float(peak_s[rank] - np.median(peak_s[innocent]))
    )
    late = peak_s > max(
        _DELAYED_SHARE * peak_s[rank],
        _DELAYED_FACTOR * float(np.quantile(peak_s, _PUNCTUAL_QUANTILE)),
    )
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
