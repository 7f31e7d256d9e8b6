"""Find the steps of a run from its repeating calls, and what is irregular about them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import CODES, MEGATRACE, UNKNOWN
from scalability_report.diagnosis.layout.series import is_pairwise
from scalability_report.diagnosis.slow.arrivals import Arrivals

#: Fewer steps than this are no pattern.
MIN_STEPS = 4
#: Limits on the search: the kinds of call that are kept, those that are tried as a step's
#: boundary, and the numbers of calls per step that are tried for each.
_MAX_KINDS, _MAX_BOUNDARY_KINDS, _MAX_REPEATS = 400, 12, 64
#: A pipeline's period is looked for on this many ranks, in this many of their last transfers.
_MAX_PIPELINE_RANKS, _MAX_PIPELINE_CALLS = 4, 4000
#: An outlier is off the median by this share of it, and by this many median absolute deviations.
_OUTLIER_SHARE, _OUTLIER_DEVIATIONS = 0.2, 7.5
#: Drift is judged from the medians of this many parts of a run, given this many steps.
_DRIFT_PARTS, _MIN_DRIFT_STEPS = 5, 15
#: A drift exceeds this share of step time, and this many times the typical change between steps
#: over the root of a part's length. No one jump between parts makes up the last share of it.
_DRIFT_SHARE, _DRIFT_NOISES, _MAX_JUMP_SHARE = 0.05, 6, 0.7
#: Shares of what is usual or expected: the least calls of the rank that is examined, and the
#: least calls per step that are tried.
_LEAST_CALLS_SHARE, _LEAST_REPEATS_SHARE = 0.3, 0.7
#: Something is regular if it is the same in this share of the cases.
_REGULAR_SHARE = 0.7
#: Steps are even if most differ from the next by less than the first share, and steps of median
#: length cover more than the second share of the time.
_EVEN_CHANGE, _EVEN_COVER = 0.35, 0.45
#: A step holds a pause if it takes this many times the lower quartile. Despite pauses, steps are
#: even if this quantile of their changes is below this share.
_PAUSE_RATIO, _CALM_QUANTILE, _CALM_CHANGE = 1.3, 0.2, 0.05
#: They must then cover this share of the time, or the second if the pauses come regularly.
_PAUSED_COVER, _REGULAR_COVER = 0.55, 0.7
#: Settled steps are within these factors of each other, and of the usual step. The first is still
#: warming up if it is longer than the next two by the last factor.
_ALIKE_RATIO, _USUAL_RATIO, _WARM_UP_RATIO = 1.5, 4, 1.15


@dataclass(frozen=True)
class RepeatingCall:
    """One kind of call, as its communicator's members saw it between them."""

    communicator: str
    operation: str
    size: int | None
    calls_per_step: float
    period_s: float
    #: Steps that had fewer of them than usual, though the log has no gap there.
    missing_in: Sequence[int]


@dataclass(frozen=True)
class Patterns:
    """The steps of a run, and the calls that repeat in them."""

    #: Step i runs from `bounds_s[i]` to `bounds_s[i + 1]`. Start-up lies before the first.
    bounds_s: Floats
    #: NaN where the log has a gap, so that several steps may have passed.
    step_s: Floats
    periods: Sequence[RepeatingCall]
    #: Where only a sample of the steps is known: their numbers, and how many each stands for.
    numbers: Integers | None = None
    weights: Floats | None = None

    def numbers_of(self, chosen: Mask) -> list[int]:
        at = np.flatnonzero(chosen)
        return [int(step) for step in (at if self.numbers is None else self.numbers[at])]

    @property
    def usual_s(self) -> float:
        """The median step time."""
        if self.weights is None:
            return float(np.nanmedian(self.step_s))
        order = np.argsort(self.step_s)[: np.isfinite(self.step_s).sum()]
        reached = np.cumsum(self.weights[order])
        return float(self.step_s[order[reached.searchsorted(reached[-1] / 2)]])

    @property
    def outliers(self) -> list[int]:
        """The numbers of the steps whose time is far from the median."""
        apart = np.abs(self.step_s - self.usual_s)
        limit = max(_OUTLIER_DEVIATIONS * float(np.nanmedian(apart)), _OUTLIER_SHARE * self.usual_s)
        return self.numbers_of(apart > limit)

    @property
    def drift(self) -> float | None:
        """The change of step time over the run, as a share, if it is steady and above the noise."""
        known = self.step_s[np.isfinite(self.step_s)]
        if len(known) < _MIN_DRIFT_STEPS:
            return None
        parts = np.array_split(known, _DRIFT_PARTS)
        if self.numbers is not None:  # The sample thins out, and parts must be equally long.
            numbers = self.numbers[np.isfinite(self.step_s)]
            edges = np.linspace(numbers[0], numbers[-1], _DRIFT_PARTS + 1)[1:-1]
            parts = np.split(known, numbers.searchsorted(edges))
        levels = np.array([np.median(part) for part in parts])
        change, rises = levels[-1] - levels[0], np.diff(levels)
        noise = np.median(np.abs(np.diff(known))) / math.sqrt(min(map(len, parts)))
        gradual = (rises * change > 0).all() and np.abs(rises).max() < _MAX_JUMP_SHARE * abs(change)
        if gradual and abs(change) > max(_DRIFT_NOISES * noise, _DRIFT_SHARE * levels[0]):
            # The first and last medians lie one part less than the whole run apart.
            return float(change / levels[0] * _DRIFT_PARTS / (_DRIFT_PARTS - 1))
        return None


@dataclass(frozen=True)
class _Kind:
    """The calls on one communicator that have the same operation and size."""

    communicator: str
    members: int
    operation: int
    size: int
    time_s: Floats
    #: How many gaps its stream has had up to each call, and when they began and ended.
    gaps_before: NDArray[np.int64]
    gaps_s: Floats


def find_patterns(arrivals: Arrivals) -> Patterns | None:
    """Return the run's steps and repeating calls, or None if no call repeats regularly."""
    kinds = sorted(_kinds(arrivals), key=lambda kind: -len(kind.time_s))[:_MAX_KINDS]
    if not kinds:
        return None
    # Calls of the start-up are over before the busiest kind is half done.
    halfway_s = float(np.median(kinds[0].time_s))
    kinds = [k for k in kinds if np.count_nonzero(k.time_s >= halfway_s) >= 2]
    counts = [int(np.count_nonzero(k.time_s >= halfway_s)) for k in kinds]
    if not counts:
        return None
    # A few kinds come less often than once a step, for logging; most come once or more.
    shared = sorted(n for n, kind in zip(counts, kinds, strict=True) if kind.members > 1)
    whole = shared if len(shared) > 2 else sorted(counts)  # Peers fill each other's gaps.
    by_pipeline = _steps_by_pipeline(arrivals, halfway_s)
    # The number of steps is the count a third of the way up, which passes over those few.
    steps = by_pipeline or whole[(len(whole) - 1) // 3]
    order = sorted(
        range(len(kinds)),
        key=lambda i: (round(2 * abs(math.log(counts[i] / steps))), -kinds[i].members),
    )
    for index in order[:_MAX_BOUNDARY_KINDS]:
        if found := _steps(
            kinds[index],
            kinds[0],
            max(round(counts[index] / steps), 1),
            known=bool(by_pipeline),
        ):
            periods = [period for kind in kinds if (period := _period(kind, *found))]
            return Patterns(*found, periods)
    return None


def _steps_by_pipeline(arrivals: Arrivals, since_s: float) -> float | None:
    """Return the number of steps since `since_s`, from the first stage's sends and receives.

    Returns None if those do not repeat.
    """
    evidence = arrivals.topology.evidence
    table = evidence.operations
    for rank in sorted(evidence.ranks)[:_MAX_PIPELINE_RANKS]:  # A gap breaks the pattern.
        rows = evidence.rows_of_rank(rank)
        chosen = is_pairwise(table.operation[rows]) & (arrivals.time_s[rows] >= since_s)
        calls = table.operation[rows][chosen]
        end = calls[-_MAX_PIPELINE_CALLS:]
        period = next((n for n in range(1, len(end) // 2 + 1) if (end[n:] == end[:-n]).all()), 0)
        if period > 2:  # Strict turns show no step.
            time_s = arrivals.time_s[rows][chosen]
            if time_s[0] - since_s < 2 * (time_s[period] - time_s[0]):  # No gap came before.
                return len(calls) / period
    return None


def _kinds(arrivals: Arrivals) -> Iterator[_Kind]:
    """Yield the kinds of call of the lowest rank that has a usual number of calls.

    Its peers fill the gaps in its log.
    """
    evidence, table = arrivals.topology.evidence, arrivals.topology.evidence.operations
    calls = np.bincount(evidence.rank_of_row)
    rank = int(np.argmax(calls >= _LEAST_CALLS_SHARE * np.median(calls[calls > 0])))
    grids = {
        g.communicator.streams[rank]: g for g in arrivals.grids if rank in g.communicator.streams
    }
    streams = np.flatnonzero(evidence.rank_of_stream == rank).tolist()
    # A stream whose count stands still shows no gap, but the rank's other streams do.
    own_gaps_s = np.empty((0, 2))
    for rows in map(evidence.rows_of_stream, streams if evidence.format == MEGATRACE else ()):
        at = np.flatnonzero(np.diff(table.sequence[rows]) > 1)
        own_gaps_s = np.concatenate([own_gaps_s, arrivals.time_s[rows[np.stack([at, at + 1], 1)]]])
    for stream in streams:
        if grid := grids.get(stream):
            name, members, rows = (
                grid.communicator.name,
                len(grid.ranks),
                grid.any_row.astype(np.intp),
            )
            time_s = np.fmax.reduce(grid.of(arrivals.time_s), axis=0)
        else:
            own = evidence.streams[stream]
            name, members, rows = (
                f"rank {rank}'s {own.description or own.label}",
                1,
                evidence.rows_of_stream(stream),
            )
            rows = rows[np.isfinite(arrivals.time_s[rows])]
            time_s = arrivals.time_s[rows]
        if len(rows) <= MIN_STEPS:
            continue
        sequence, operation = table.sequence[rows], table.operation[rows]
        time_s = np.maximum.accumulate(time_s)
        jumps = np.diff(sequence, prepend=sequence[0]) > 1
        if evidence.format != MEGATRACE and is_pairwise(operation).any():
            jumps[:] = False  # Each peer has a count of its own.
        gaps_s = np.stack([time_s[np.flatnonzero(jumps) - 1], time_s[jumps]], axis=1)
        if not grid:
            gaps_s = np.concatenate([gaps_s, own_gaps_s])
        uneven = is_pairwise(operation) | (operation == CODES["all_to_all"])
        size = np.where(uneven, UNKNOWN, table.size[rows])
        token = size * 16 + operation
        tokens, counts = np.unique(token, return_counts=True)
        usual = np.argsort(-counts, kind="stable")[:_MAX_KINDS]
        for value in tokens[usual[counts[usual] > MIN_STEPS]]:
            at = np.flatnonzero(token == value)
            yield _Kind(
                name,
                members,
                int(operation[at[0]]),
                int(size[at[0]]),
                time_s[at],
                np.cumsum(jumps, dtype=np.int64)[at],
                gaps_s,
            )


def _steps(
    kind: _Kind, busiest: _Kind, expected: int, *, known: bool
) -> tuple[Floats, Floats] | None:
    """Return the steps' bounds and lengths in seconds, or None if this kind shows no steps.

    Every nth call is a boundary, for the least n near `expected` that gives even steps. If `known`,
    n is not below `expected`.
    """
    least = expected if known else max(int(expected * _LEAST_REPEATS_SHARE), 1)
    for repeats in range(least, min(least + _MAX_REPEATS, (len(kind.time_s) - 1) // MIN_STEPS + 1)):
        if not _is_even(kind.time_s[len(kind.time_s) // 3 :], repeats):
            continue
        # Counted from the end and anew after each gap, since start-up has its own calls.
        stretches = np.split(
            np.arange(len(kind.time_s)), np.flatnonzero(np.diff(kind.gaps_before)) + 1
        )
        at = np.concatenate([stretch[::-repeats][::-1] for stretch in stretches])
        bounds_s = kind.time_s[at]
        step_s = np.where(np.diff(kind.gaps_before[at]) == 0, np.diff(bounds_s), np.nan)
        work = np.diff(np.searchsorted(busiest.time_s, bounds_s, side="right"))
        first = int(np.argmax(work >= 0.5 * np.median(work[len(work) // 2 :])))
        first += _settled(step_s[first:])
        if np.count_nonzero(step_s[first:] > 0) >= MIN_STEPS:
            return bounds_s[first:], step_s[first:]
    return None


def _is_even(time_s: Floats, repeats: int) -> bool:
    """Return whether taking every `repeats` calls as a step gives steps of even length.

    Step time may change for a while, so each step is compared with the next one only.
    """
    lengths = time_s[repeats:] - time_s[:-repeats]
    if len(lengths) <= repeats:
        return False
    change = np.abs(np.diff(lengths)) / np.maximum(np.maximum(lengths[1:], lengths[:-1]), 1e-9)
    later = np.abs(lengths[repeats:] - lengths[:-repeats]) / np.maximum(lengths[repeats:], 1e-9)
    covered = np.median(lengths) * (len(time_s) - 1) / repeats / max(time_s[-1] - time_s[0], 1e-9)
    even = np.quantile(change, 0.75) < _EVEN_CHANGE and covered > _EVEN_COVER
    if even and np.median(later) < _EVEN_CHANGE:
        return True
    # Pauses come at random. The uneven intervals within a step come back in each one.
    long = lengths > _PAUSE_RATIO * np.quantile(lengths, 0.25)
    spacing = np.diff(np.flatnonzero(long))
    regular = len(spacing) > 1 and np.bincount(spacing).max() > _REGULAR_SHARE * len(spacing)
    return bool(
        np.quantile(change, _CALM_QUANTILE) < _CALM_CHANGE
        and covered > (_REGULAR_COVER if regular else _PAUSED_COVER)
    )


def _settled(step_s: Floats) -> int:
    """Return the index of the first step after the warm-up.

    That is the first of three steps in a row that are alike, and about as long as those of the run.
    """
    known = step_s[np.isfinite(step_s)]
    if len(known) < 3:
        return len(step_s)
    usual = np.median(known[len(known) // 3 :])
    for first in range(len(step_s) // 2):
        three = step_s[first : first + 3]
        if (
            three.max() < _ALIKE_RATIO * three.min()
            and usual / _USUAL_RATIO < three[0] < usual * _USUAL_RATIO
        ):
            return first + 1 if three[0] > _WARM_UP_RATIO * three[1:].max(initial=0) else first
    return 1


def _period(kind: _Kind, bounds_s: Floats, step_s: Floats) -> RepeatingCall | None:
    """Return how often a kind of call comes in a step, or None if no whole step has it."""
    whole = np.isfinite(step_s)
    for began_s, ended_s in kind.gaps_s:
        first, last = np.searchsorted(bounds_s, [began_s, ended_s])
        whole[max(first - 2, 0) : last + 1] = False
    counts = np.diff(np.searchsorted(kind.time_s, bounds_s, side="right"))
    if not counts[whole].any():
        return None
    usual = int(np.bincount(counts[whole]).argmax())
    regular = usual > 0 and np.mean(counts[whole] == usual) >= _REGULAR_SHARE
    # A call close to a boundary can fall on either side of it.
    around = np.convolve(counts - usual, np.ones(3, dtype=int), mode="same")
    lacking = whole & (counts < usual) & (around < 0)
    lacking[[0, -1]] = False
    calls = float(usual if regular else counts[whole].mean())
    return RepeatingCall(
        kind.communicator,
        OPERATIONS[kind.operation],
        None if kind.size == UNKNOWN else kind.size,
        calls,
        float(np.nanmedian(step_s)) / calls,
        np.flatnonzero(lacking).tolist() if regular else [],
    )
