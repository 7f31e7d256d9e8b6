"""Decide which ranks keep the others waiting.

Arriving last at a collective does not convict a rank: it may have waited in another one just
before. So ranks are compared by their own work, which is all of a step in which no communication
held them. The columns here are windows of one step or several.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution import episodes
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask, lower_median

#: Longer jobs are judged in windows of several steps.
MAX_WINDOWS = 400
#: Healthy GPUs of one model differ by a few percent, so a smaller lead in a step names no one.
LEAST_LEAD = 0.06
#: More than half of the ranks are named only for this lead. Else the others may just be quick.
_LEAST_LEAD_OF_MOST = 0.12
#: If more ranks than this share are late, there is no usual rank to compare them with.
_MOST_NAMED = 0.75
#: The gap between a group and the next rank, as shares of the group's lead over the usual rank.
_LEAST_GAP, _CLEAR_GAP = 0.25, 0.6
#: How far a steady lead must exceed its own scatter from window to window.
_STANDARD_ERRORS = 4
#: A busy host slows a rank a little for a few steps all the time. An episode is more than that.
_LEAST_EPISODE_LEAD, _LEAST_EPISODE_STEPS = 0.15, 10
#: A rank is slow for a while, and not throughout, if this share of its excess lies in that while.
_CONCENTRATED = 0.8
#: Scatter is judged from so many windows, and a rank's longest delays from so many of them.
#: One outlier is cut back at each end for every so many windows.
_LEAST_WINDOWS, _LEAST_DELAYS, _WINDOWS_PER_OUTLIER = 3, 3, 5


@dataclass(frozen=True)
class Straggler:
    """A rank with more work than the rest: when it was slow, and how sure that is."""

    rank: int
    #: The windows in which it was slow.
    during: slice
    #: It stood out in `hits` of those `windows`, which chance would give with `p_value`.
    hits: int
    windows: int
    p_value: float


def first_of_each_window(steps: int) -> Integers:
    """Return the steps at which windows begin."""
    return np.arange(0, steps, max(-(-steps // MAX_WINDOWS), 1))


def find_stragglers(work_s: Floats, length_s: Floats, steps: Floats) -> list[Straggler]:
    """Return the ranks that have more work than the rest, throughout or for a while.

    Never all ranks: where they take turns at being late, the result is empty.

    Args:
        work_s: Each rank's own work in each window. Only the differences between ranks count.
        length_s, steps: How long each window took, and how many steps it holds.
    """
    steady = steady_group(work_s, length_s)
    found = describe(steady, work_s, length_s)
    passing = [
        one for one in _for_a_while(work_s, length_s, steps, steady) if one.rank not in steady
    ]
    return found + passing if may_name(len(found) + len(passing), len(work_s)) else found


def may_name(count: int, ranks: int) -> bool:
    """Whether so many late ranks leave enough others that they can be said to have waited."""
    return count <= _MOST_NAMED * ranks


def steady_group(work_s: Floats, length_s: Floats, allowance_s: float = 0) -> list[int]:
    """Return the ranks that stand apart from the rest over all windows, the slowest first.

    `allowance_s` is a lead, summed over the windows, that something else could explain.
    """
    ranks, span_s = len(work_s), float(length_s.sum())
    if ranks < 2 or span_s <= 0:
        return []
    excess_s = _without_outliers(work_s - lower_median(work_s))
    totals_s = excess_s.sum(axis=1)
    order = np.argsort(-totals_s, kind="stable")
    totals_s, counts = totals_s[order], np.arange(1, int(_MOST_NAMED * ranks) + 1)
    middle = counts + ranks - 1
    lead_s = totals_s[counts - 1] - (totals_s[middle // 2] + totals_s[(middle + 1) // 2]) / 2
    gap_s = totals_s[counts - 1] - totals_s[counts]
    least_s = np.where(counts > ranks / 2, _LEAST_LEAD_OF_MOST, LEAST_LEAD) * span_s + allowance_s
    apart = (lead_s > least_s) & (gap_s >= _LEAST_GAP * lead_s)
    # Most ranks are slow only if they are alike. Otherwise the others just have less to do.
    apart &= (counts <= ranks / 2) | (totals_s[0] - totals_s[counts - 1] <= gap_s / 2)
    rest_range_s = totals_s[counts] - totals_s[(counts + 3 * ranks - 1) // 4]
    clear = apart & (gap_s >= _CLEAR_GAP * lead_s) & (gap_s >= rest_range_s)
    # A clear gap below a second slow rank takes it in. In a range of ranks, only the top is named.
    for count in [*counts[clear][::-1], *counts[apart & ~clear]]:
        if _is_consistent(excess_s[order[:count]], excess_s[order[count:]]):
            return [int(rank) for rank in order[:count]]
    return []


def describe(group: Sequence[int], work_s: Floats, length_s: Floats) -> list[Straggler]:
    """Return for each rank of a steady group when it was slow, and how sure that is."""
    if not group:
        return []
    rest_s = np.delete(work_s, group, axis=0)
    usual_s = np.median(rest_s, axis=0)
    normal = (rest_s - usual_s) / length_s
    found = []
    for rank in group:
        excess_s = work_s[rank] - usual_s
        share, lead = excess_s / length_s, float(excess_s.sum() / length_s.sum())
        # Weighted by itself, the lead is that of the windows which hold most of it.
        typical = float(excess_s @ share / excess_s.sum()) if lead > 0 else 0
        during = episodes.densest(share > typical / 2, np.ones(len(share), dtype=bool))
        if not _is_confined(excess_s, length_s, during):
            during = slice(0, len(share))
        level = float(excess_s[during].sum() / length_s[during].sum()) / 2
        count, trials = int(np.count_nonzero(share[during] > level)), len(share[during])
        # By chance it would trail as often as it leads. With few other ranks, only that shows it.
        chance = max(episodes.chance_above(normal, level), episodes.chance_above(-share, level))
        tail = episodes.binomial_tail(count, trials, chance)
        found.append(Straggler(rank, during, count, trials, min(tail * len(work_s), 1.0)))
    return found


def _is_confined(excess_s: Floats, length_s: Floats, during: slice) -> bool:
    """Whether these windows are a part of the job, outside which a rank was like the others."""
    few_outside = len(length_s) - len(length_s[during]) < _LEAST_EPISODE_STEPS
    if few_outside and length_s[during].sum() > _CONCENTRATED * length_s.sum():
        return False
    usual_lead = float(np.median(np.delete(excess_s / length_s, during)))
    (beyond_s,) = _without_outliers((excess_s - usual_lead * length_s)[None])
    return usual_lead < LEAST_LEAD and beyond_s[during].sum() >= _CONCENTRATED * beyond_s.sum()


def _without_outliers(excess_s: Floats) -> Floats:
    """Cut each rank's two highest and lowest windows back, so that one stall decides nothing."""
    cut = min(2, (excess_s.shape[1] - 1) // _WINDOWS_PER_OUTLIER)
    ordered = np.sort(excess_s, axis=1)
    return np.clip(excess_s, ordered[:, [cut]], ordered[:, [-1 - cut]], out=excess_s)


def _is_consistent(late_s: Floats, rest_s: Floats) -> bool:
    """Whether each late rank leads in window after window, or alone has the longest delays."""
    leads_s = late_s - np.median(rest_s, axis=0)
    windows = leads_s.shape[1]
    if windows < _LEAST_WINDOWS:
        return bool((leads_s > 0).all())
    errors_s = leads_s.std(axis=1, ddof=1) / windows**0.5
    steady = leads_s.mean(axis=1) >= _STANDARD_ERRORS * errors_s
    # If delays fell on ranks at random, the k longest would rarely all fall on this group.
    longest = np.count_nonzero(late_s > max(2 * float(np.ptp(rest_s)), 0), axis=1)
    group_share = len(late_s) / (len(late_s) + len(rest_s))
    alone = (longest >= _LEAST_DELAYS) & (group_share ** (longest - 1.0) < episodes.SIGNIFICANCE)
    return bool((steady | alone | (longest == windows)).all())


def _for_a_while(
    work_s: Floats, length_s: Floats, steps: Floats, steady: Sequence[int]
) -> Iterator[Straggler]:
    """Yield the ranks that were markedly slow during a stretch of the job."""
    ranks = len(work_s)
    if ranks < 2 or steps.sum() < _LEAST_EPISODE_STEPS or len(steps) < 2:
        return
    share = (work_s - lower_median(np.delete(work_s, steady, axis=0))) / length_s
    seen: Mask = np.ones(share.shape, dtype=bool)
    for one in episodes.find_episodes(share, seen, max(ranks // 2, len(steady))):
        hits = one.hits[one.during]
        marked = hits & (share[one.rank, one.during] >= _LEAST_EPISODE_LEAD)
        if steps[one.during][marked].sum() >= _LEAST_EPISODE_STEPS:
            yield Straggler(one.rank, one.during, int(hits.sum()), len(hits), one.p_value)
