"""Find the steps of a run from its repeating calls, and what is irregular about them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import CODES, MEGATRACE, UNKNOWN
from scalability_report.diagnosis.layout.series import is_pairwise
from scalability_report.diagnosis.slow.arrivals import Arrivals

MIN_STEPS = 4
_MAX_KINDS = 400
_MAX_REPEATS = 64
_MAX_PIPELINE_CALLS = 4000
_OUTLIER_SHARE = 0.2
_DRIFT_SHARE = 0.05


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
    #: Step i runs from `bounds_s[i]` to `bounds_s[i + 1]`. Start-up lies before the first.
    bounds_s: Floats
    #: NaN where the log has a gap, so that several steps may have passed.
    step_s: Floats
    periods: Sequence[RepeatingCall]

    @property
    def usual_s(self) -> float:
        return float(np.nanmedian(self.step_s))

    @property
    def outliers(self) -> list[int]:
        apart = np.abs(self.step_s - self.usual_s)
        limit = max(7.5 * float(np.nanmedian(apart)), _OUTLIER_SHARE * self.usual_s)
        return [int(step) for step in np.flatnonzero(apart > limit)]

    @property
    def drift(self) -> float | None:
        """The change of step time over the run, as a share, if it is steady and above the noise."""
        known = self.step_s[np.isfinite(self.step_s)]
        if len(known) < 15:
            return None
        parts = np.array_split(known, 5)
        levels = np.array([np.median(part) for part in parts])
        change, rises = levels[-1] - levels[0], np.diff(levels)
        noise = 1.5 * np.median(np.abs(np.diff(known))) / math.sqrt(len(parts[0]))
        gradual = (rises * change > 0).all() and np.abs(rises).max() < 0.7 * abs(change)
        if gradual and abs(change) > max(4 * noise, _DRIFT_SHARE * levels[0]):
            return float(change / levels[0] * 5 / 4)  # The medians lie four fifths apart.
        return None


@dataclass(frozen=True)
class _Kind:
    communicator: str
    members: int
    operation: int
    size: int
    time_s: Floats
    #: How many gaps its stream has had up to each call, and when they began and ended.
    gaps_before: NDArray[np.int64]
    gaps_s: Floats


def find_patterns(arrivals: Arrivals) -> Patterns | None:
    """None if no call repeats regularly."""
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
    per_step: float = whole[max((len(whole) - 1) // 3, int(len(whole) > 3))]
    if by_pipeline := _steps_by_pipeline(arrivals, halfway_s):
        per_step = by_pipeline
    order = sorted(
        range(len(kinds)),
        key=lambda i: (round(2 * abs(math.log(counts[i] / per_step))), -kinds[i].members),
    )
    for index in order[:12]:
        if found := _steps(
            kinds[index],
            kinds[0],
            max(round(counts[index] / per_step), 1),
            known=bool(by_pipeline),
        ):
            periods = [period for kind in kinds if (period := _period(kind, *found))]
            return Patterns(*found, periods)
    return None


def _steps_by_pipeline(arrivals: Arrivals, since_s: float) -> float | None:
    """How many steps there were since then, if the first stage's sends and receives repeat."""
    evidence = arrivals.topology.evidence
    table = evidence.operations
    for rank in sorted(evidence.ranks)[:4]:  # A gap breaks the pattern.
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
    """Those of the lowest rank with a usual number of calls. Its peers fill its gaps."""
    evidence, table = arrivals.topology.evidence, arrivals.topology.evidence.operations
    calls = np.bincount(evidence.rank_of_row)
    rank = int(np.argmax(calls >= 0.3 * np.median(calls[calls > 0])))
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
            which = (name, members, int(operation[at[0]]), int(size[at[0]]))
            yield _Kind(*which, time_s[at], np.cumsum(jumps, dtype=np.int64)[at], gaps_s)


def _steps(
    kind: _Kind, busiest: _Kind, expected: int, *, known: bool
) -> tuple[Floats, Floats] | None:
    """Takes every nth call as a boundary, for the least n near `expected` that gives even steps."""
    least = expected if known else max(int(expected * 0.7), 1)
    for repeats in range(least, min(least + _MAX_REPEATS, (len(kind.time_s) - 1) // MIN_STEPS + 1)):
        late = slice(len(kind.time_s) // 3, None)
        if not _is_even(kind.time_s[late], repeats):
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
    """Step time may change for a while, so each step is compared with the next one only."""
    lengths = time_s[repeats:] - time_s[:-repeats]
    if len(lengths) <= repeats:
        return False
    change = np.abs(np.diff(lengths)) / np.maximum(np.maximum(lengths[1:], lengths[:-1]), 1e-9)
    later = np.abs(lengths[repeats:] - lengths[:-repeats]) / np.maximum(lengths[repeats:], 1e-9)
    covered = np.median(lengths) * (len(time_s) - 1) / repeats / max(time_s[-1] - time_s[0], 1e-9)
    even = np.quantile(change, 0.75) < 0.35 and covered > 0.45
    if even and np.median(later) < 0.35:
        return True
    # Pauses come at random. The uneven intervals within a step come back in each one.
    long = lengths > 1.3 * np.quantile(lengths, 0.25)
    spacing = np.diff(np.flatnonzero(long))
    regular = len(spacing) > 1 and np.bincount(spacing).max() > 0.7 * len(spacing)
    return bool(np.quantile(change, 0.2) < 0.05 and covered > (0.7 if regular else 0.55))


def _settled(step_s: Floats) -> int:
    """The first of three steps in a row that are alike, and about as long as those of the run."""
    known = step_s[np.isfinite(step_s)]
    if len(known) < 3:
        return len(step_s)
    usual = np.median(known[len(known) // 3 :])
    for first in range(len(step_s) // 2):
        three = step_s[first : first + 3]
        if three.max() < 1.5 * three.min() and usual / 4 < three[0] < usual * 4:
            return first + int(three[0] > 1.15 * three[1:].max(initial=0))
    return 1


def _period(kind: _Kind, bounds_s: Floats, step_s: Floats) -> RepeatingCall | None:
    whole = np.isfinite(step_s)
    for began_s, ended_s in kind.gaps_s:
        first, last = np.searchsorted(bounds_s, [began_s, ended_s])
        whole[max(first - 2, 0) : last + 1] = False
    counts = np.diff(np.searchsorted(kind.time_s, bounds_s, side="right"))
    if not counts[whole].any():
        return None
    usual = int(np.bincount(counts[whole]).argmax())
    regular = usual > 0 and np.mean(counts[whole] == usual) >= 0.7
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
