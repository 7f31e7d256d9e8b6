"""Line the ranks up step by step, and take out what is not training.

Ranks share no clock, but they share the order of their steps. A timeline is a matrix with a row
per rank and a column per piece of the job: for each epoch its head (before the first step), its
steps and its tail. A job without epochs has only step columns. Late in a long job, a column may
merge many steps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.attribution.pauses import waiting_for_pauses
from scalability_profiling.shared.job.data import Job, Rank, Table, select
from scalability_profiling.shared.job.merged_steps import (
    STEP_MERGED,
    align_steps,
    is_thinned,
    plain_flags,
    sample_weights,
    step_counts,
)
from scalability_profiling.shared.trace.intervals import Intervals, covered_before, union
from scalability_profiling.shared.wording import format_numbers

#: A step flag that is inferred here, not stored: a resumed job passed over the batch.
STEP_SKIPPED = 1 << 16

#: A skipped step is shorter than this many nanoseconds, and so many times shorter than a real one.
#: A skipped epoch is either that short, or the last number of times shorter than a real one.
_LONGEST_SKIP_NS, _SKIPPED_STEP_RATIO, _SKIPPED_EPOCH_RATIO = 1_000_000, 50, 100
#: Skipping must show within the first few steps. A real step is this quantile of the last ones.
_FIRST_STEPS, _LAST_STEPS, _REAL_QUANTILE = 3, 16, 0.75
#: Skipping is told only from real steps of this length. Among the skipped steps, one that is not
#: idle cancels so many that are.
_SHORTEST_REAL_NS, _BUSY_PENALTY = 10 * schema.IDLE_STEP_NS, 4


@dataclass(frozen=True)
class EpochSpan:
    """An epoch's columns, and its row in each rank's epochs table."""

    head: int
    tail: int
    rows: Table

    @property
    def steps(self) -> slice:
        return slice(self.head + 1, self.tail)

    @property
    def position(self) -> int:
        return int(self.rows["epoch"][0])

    @property
    def number(self) -> int:
        return int(self.rows["number"][0])


@dataclass(frozen=True)
class Timeline:
    """A job's ranks, lined up. The matrices are (ranks, columns), in nanoseconds."""

    ranks: list[Rank]
    epochs: list[EpochSpan]
    begin_ns: Integers
    end_ns: Integers
    #: Length less the rank's own pauses and its waiting for the pauses of others.
    net_ns: Integers
    #: That waiting.
    waited_ns: Integers
    #: The host's time in the loader, and the time that the device sat idle for it.
    fetch_ns: Integers
    stall_ns: Integers
    #: The row of the rank's steps table, or -1 where it has no step.
    step_row: NDArray[np.int32]
    #: How many steps that row holds. None unless the job is long enough for its steps to be merged.
    counts: Integers | None
    #: Per column, the step flags of all ranks together.
    flags: Integers
    pauses: list[Intervals]
    #: Per rank, the gaps between its epochs or loops, less the pauses in them.
    between_ns: list[Integers]
    warnings: list[str]

    @property
    def columns(self) -> int:
        return len(self.flags)

    def steps_in(self, columns: Integers | slice) -> Integers | Mask:
        """Return how many steps each rank has in each of these columns."""
        return self.step_row[:, columns] >= 0 if self.counts is None else self.counts[:, columns]

    @cached_property
    def steps(self) -> Integers:
        """Per column, the most steps that a rank has in it."""
        return np.asarray(self.steps_in(slice(None)).max(axis=0), dtype=np.int64)

    @cached_property
    def steps_before(self) -> Integers:
        return np.asarray(np.cumsum(self.steps) - self.steps)

    @cached_property
    def is_merged(self) -> Mask:
        return np.asarray(self.flags & STEP_MERGED != 0)

    @cached_property
    def stands_for(self) -> Floats:
        """Per column, how often it counts where only single steps can be judged."""
        is_usable = self.lacks(schema.STEP_PROFILED | schema.STEP_CUT | STEP_SKIPPED)
        return sample_weights(self.flags, self.steps, is_usable)

    def lacks(self, flags: int) -> Mask:
        """Mark the step columns in which no rank has one of these flags."""
        return np.asarray(((self.flags & flags) == 0) & (self.steps > 0))


def build_timeline(job: Job, *, by_epoch: bool = True) -> Timeline:
    """Line up the steps of a job's ranks, and subtract their pauses and the waiting for them.

    Without `by_epoch` the timeline has only steps, and so also those of an epoch that never ended.
    """
    ranks = [rank for rank in job.ranks.values() if _has_timings(rank)] or [*job.ranks.values()]
    by_epoch = by_epoch and not any(rank.info.no_epochs for rank in ranks)
    by_epoch = by_epoch and any(map(_has_epochs, ranks))
    ranks = [_flag_skipped_steps(rank) for rank in align_steps(ranks, by_epoch=by_epoch)]
    warnings: list[str] = []
    if by_epoch:
        epochs = _lay_out_epochs(ranks, job.status, warnings)
        columns = epochs[-1].tail + 1 if epochs else 0
    else:
        epochs, columns = [], max(_steps_before_damage(rank) for rank in ranks)
    shape = (len(ranks), columns)
    begin, end, net, paused, fetch, stall = (np.zeros(shape, dtype=np.int64) for _ in range(6))
    step_row = np.full(shape, -1, dtype=np.int32)
    counts = np.zeros(shape, dtype=np.int64) if any(map(is_thinned, ranks)) else None
    flags = np.zeros(columns, dtype=np.int64)
    pauses = [pauses_of(rank) for rank in ranks]
    between = []
    heads = np.array([b.head for a, b in pairwise(epochs) if b.position == a.position + 1], int)
    grid = _EpochGrid(epochs) if epochs else None
    for r, rank in enumerate(ranks if columns else []):
        steps = rank.tables["steps"]
        if grid:
            rows, at = grid.place(steps, r, begin[r], end[r])
        else:
            rows = at = np.arange(_steps_before_damage(rank))
            _place_in_sequence(select(steps, rows), begin[r], end[r])
        step_row[r, at] = rows
        fetch[r, at], stall[r, at] = steps["fetch_ns"][rows], steps["stall_ns"][rows]
        flags[at] |= steps["flags"][rows]
        if counts is not None:
            counts[r, at] = step_counts(steps)[rows]
        paused_by_begin, paused_by_end = covered_before(pauses[r], [begin[r], end[r]])
        net[r] = end[r] - begin[r] - (paused_by_end - paused_by_begin)
        paused[r] = np.diff(paused_by_end, prepend=0)
        # Time that is in no column holds peers up just as a section does.
        gaps = np.zeros(columns, dtype=np.int64)
        gaps[1:] = (begin[r] - paused_by_begin)[1:] - (end[r] - paused_by_end)[:-1]
        paused[r] += np.maximum(gaps, 0)
        between.append(gaps[heads] if epochs else gaps[gaps > 0])
    flags = plain_flags(flags)
    groups = [epoch.steps for epoch in epochs] or [slice(0, columns)]
    ordinary = (flags == 0) & (step_row >= 0).all(axis=0)
    waited = waiting_for_pauses(net, paused, ordinary, groups)
    net -= waited
    return Timeline(
        *(ranks, epochs, begin, end, net, waited, fetch, stall),
        *(step_row, counts, flags, pauses, between, warnings),
    )


def _has_timings(rank: Rank) -> bool:
    return bool(len(rank.tables["steps"]["epoch"]) or len(rank.tables["epochs"]["epoch"]))


def _flag_skipped_steps(rank: Rank) -> Rank:
    """Flag the steps at the job's start that did next to nothing with their batch."""
    steps = rank.tables["steps"]
    bodies_ns = steps["duration_ns"] - steps["stall_ns"]
    if not (bodies_ns[:_FIRST_STEPS] < _LONGEST_SKIP_NS).any():
        return rank
    bodies_ns //= step_counts(steps)
    real_ns = np.quantile(bodies_ns[-_LAST_STEPS:], _REAL_QUANTILE)
    idle = bodies_ns < min(real_ns / _SKIPPED_STEP_RATIO, _LONGEST_SKIP_NS)
    if real_ns < _SHORTEST_REAL_NS or not idle[:_FIRST_STEPS].any():
        return rank
    # A few may have been held up by the system. Steps that are idle by turns are no prefix.
    score = np.cumsum(np.where(idle, 1, -_BUSY_PENALTY))
    count = int(score.argmax()) + 1
    if score[count - 1] <= 0:
        return rank
    flags = steps["flags"] | np.where(np.arange(len(idle)) < count, STEP_SKIPPED, 0)
    return replace(rank, tables={**rank.tables, "steps": {**steps, "flags": flags}})


def _has_epochs(rank: Rank) -> bool:
    in_epochs = rank.tables["steps"]["epoch"] != schema.NO_EPOCH
    return bool(len(rank.tables["epochs"]["epoch"]) or in_epochs.any())


def pauses_of(rank: Rank) -> Intervals:
    """Return the intervals that are subtracted from the rank's training time."""
    table = rank.tables["pauses"]
    spans = np.column_stack([table["start_ns"], table["end_ns"]])
    return union(spans[table["kind"] != schema.PAUSE_ASIDE])


def _steps_before_damage(rank: Rank) -> int:
    """Count the rank's steps before its first lost record.

    Later steps no longer line up with those of its peers.
    """
    steps = rank.tables["steps"]
    if not rank.info.gaps:
        return len(steps["epoch"])
    return int((steps["start_ns"] + steps["duration_ns"] <= rank.info.gaps[0][0]).sum())


def _lay_out_epochs(ranks: list[Rank], status: str, warnings: list[str]) -> list[EpochSpan]:
    """Assign columns to the epochs that every rank recorded whole, and in which it trained."""
    tables = [_undamaged_epochs(rank) for rank in ranks]
    positions, counts = np.unique(np.concatenate([t["epoch"] for t in tables]), return_counts=True)
    if status == schema.FINISHED and (counts < len(ranks)).any():
        numbers = [t["number"][np.isin(t["epoch"], positions[counts < len(ranks)])] for t in tables]
        warnings.append(
            f"Epoch {format_numbers(np.concatenate(numbers).tolist())} is left out, because not "
            "every rank recorded it whole."
        )
    positions = positions[counts == len(ranks)]
    tables = [
        t if len(t["epoch"]) == len(positions) else select(t, _among(t["epoch"], positions))
        for t in tables
    ]
    rows = {column: np.stack([table[column] for table in tables]) for column in tables[0]}
    steps = np.zeros(len(positions), dtype=np.int64)
    whole_steps = steps.copy()
    # Most ranks share these two columns with their neighbours.
    alike = {(id(t["epoch"]), id(t["flags"])): t for t in (rank.tables["steps"] for rank in ranks)}
    for table in alike.values():
        whole = table["epoch"][(table["flags"] & (schema.STEP_CUT | STEP_SKIPPED)) == 0]
        steps = np.maximum(steps, _occurrences(table["epoch"], positions))
        whole_steps = np.maximum(whole_steps, _occurrences(whole, positions))
    cut = np.asarray((rows["flags"] & schema.EPOCH_CUT).any(axis=0))
    if steps.any():
        keep = whole_steps > 0 if whole_steps.any() else steps > 0
    else:
        keep = ~_skipped((rows["end_ns"] - rows["start_ns"]).max(axis=0, initial=0))
    # Without steps to count, nothing says how much of an epoch that was left had been done.
    if status != schema.FINISHED or (not steps.any() and (keep & ~cut).sum() > 1):
        keep &= ~cut
    spans, head = [], 0
    for index in np.flatnonzero(keep):
        tail = head + int(steps[index]) + 1
        spans.append(EpochSpan(head, tail, select(rows, (slice(None), index))))
        head = tail + 1
    return spans


def _undamaged_epochs(rank: Rank) -> Table:
    table = rank.tables["epochs"]
    for lost_from_ns, lost_until_ns in rank.info.gaps:
        table = select(
            table, (table["end_ns"] < lost_from_ns) | (table["start_ns"] > lost_until_ns)
        )
    return table


def _occurrences(values: Integers, of: Integers) -> Integers:
    """Count how often each entry of `of` occurs in `values`."""
    ordered = np.sort(values)
    return np.asarray(ordered.searchsorted(of, side="right") - ordered.searchsorted(of))


def _among(values: Integers, ordered: Integers) -> Mask:
    """Mark the values that are in `ordered`, without `np.isin`'s set-up cost for every rank."""
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(ordered.take(ordered.searchsorted(values), mode="clip") == values)


def _skipped(lengths_ns: Integers) -> Mask:
    """Mark the epochs that a `continue` passed over, as when resuming."""
    real = lengths_ns[lengths_ns >= _LONGEST_SKIP_NS].tolist()
    if not real:
        return np.zeros(len(lengths_ns), dtype=bool)
    return np.asarray(lengths_ns < max(_LONGEST_SKIP_NS, median_low(real) / _SKIPPED_EPOCH_RATIO))


class _EpochGrid:
    """Places the ranks' steps in the columns of their epochs, one rank after another."""

    def __init__(self, epochs: list[EpochSpan]) -> None:
        self._positions = np.array([epoch.position for epoch in epochs])
        self._heads, self._tails = np.array([(epoch.head, epoch.tail) for epoch in epochs]).T
        self._starts, self._ends = (
            np.column_stack([epoch.rows[edge] for epoch in epochs])
            for edge in ("start_ns", "end_ns")
        )
        self._arranged: Integers | None = None

    def place(
        self, steps: Table, rank_index: int, begin: Integers, end: Integers
    ) -> tuple[Integers, Integers]:
        """Fill in one rank's `begin` and `end`, so that each epoch's columns tile it.

        Returns the rows of the steps that were placed, and the column of each.
        """
        if steps["epoch"] is not self._arranged:
            self._arrange(steps["epoch"])
        rows, at, firsts = self._rows, self._at, self._firsts
        starts, ends = self._starts[rank_index], self._ends[rank_index]
        # A device's clock may stray a little from the host's, so keep steps inside their epoch.
        earliest, latest = starts[self._owner], ends[self._owner]
        start_ns = steps["start_ns"][rows]
        end[self._heads] = starts
        end[at[firsts] - 1] = np.minimum(np.maximum(start_ns, earliest), latest)[firsts]
        end[at] = np.minimum(np.maximum(start_ns + steps["duration_ns"][rows], earliest), latest)
        end[self._tails] = ends
        np.maximum.accumulate(end, out=end)
        begin[1:] = end[:-1]
        begin[self._heads] = starts
        return rows, at

    def _arrange(self, epoch_of_step: Integers) -> None:
        """Work out the rows and columns for steps in these epochs, which most ranks share."""
        rows = np.flatnonzero(_among(epoch_of_step, self._positions))
        self._rows = rows[np.argsort(epoch_of_step[rows], kind="stable")]
        self._owner = self._positions.searchsorted(epoch_of_step[self._rows])
        order = np.arange(len(rows)) - self._owner.searchsorted(self._owner)
        self._at, self._firsts = self._heads[self._owner] + 1 + order, np.flatnonzero(order == 0)
        self._arranged = epoch_of_step


def _place_in_sequence(steps: Table, begin: Integers, end: Integers) -> None:
    """Fill in one rank's edges. The time between two loops belongs to no step."""
    count = len(steps["epoch"])
    end[:count] = steps["start_ns"] + steps["duration_ns"]
    np.maximum.accumulate(end, out=end)
    begin[1:] = end[:-1]
    firsts = np.flatnonzero((steps["flags"] & schema.STEP_FIRST) | (np.arange(count) == 0))
    begin[firsts] = steps["start_ns"][firsts]
