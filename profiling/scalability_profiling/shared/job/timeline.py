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
from scalability_profiling.shared.attribution.arrays import (
    Floats,
    Integers,
    Lengths,
    Mask,
    column_range,
    columns_of,
    row_blocks,
)
from scalability_profiling.shared.attribution.pauses import waiting_for_pauses
from scalability_profiling.shared.job.data import EMPTY, Job, Rank
from scalability_profiling.shared.job.merged_steps import (
    STEP_MERGED,
    align_steps,
    is_thinned,
    plain_flags,
    sample_weights,
    step_counts,
)
from scalability_profiling.shared.job.placing import EpochGrid, EpochSpan, StepSequence, among
from scalability_profiling.shared.job.tables import Table, count_rows, join, select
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
class Timeline:
    """A job's ranks, lined up. The matrices are (ranks, columns), in nanoseconds."""

    ranks: list[Rank]
    epochs: list[EpochSpan]
    end_ns: Integers
    #: The few columns that may not begin where the one before ended, and when each rank's do.
    openings: Integers
    opening_ns: Integers
    #: Length less the rank's own pauses and its waiting for the pauses of others.
    net_ns: Integers
    #: That waiting.
    waited_ns: Integers
    #: The host's time in the loader, and the time that the device sat idle for it.
    fetch_ns: Lengths
    stall_ns: Lengths
    #: The row of the rank's steps table, or -1 where it has no step.
    step_row: NDArray[np.int32]
    #: How many steps that row holds. None unless the job is long enough for its steps to be merged.
    counts: Integers | None
    #: Per column, the step flags of all ranks together.
    flags: Integers
    pauses: list[Intervals]
    #: The gaps between epochs or loops, less their pauses, on the rank where they are longest.
    between_ns: Integers
    warnings: list[str]

    @property
    def columns(self) -> int:
        return len(self.flags)

    @cached_property
    def numbers(self) -> Integers:
        return np.array([rank.number for rank in self.ranks])

    def begin_ns(self, ranks: int | slice | Integers) -> Integers:
        """Return when each column began, for these rows of the matrices."""
        begin_ns = np.roll(self.end_ns[ranks], 1, axis=-1)
        begin_ns[..., self.openings] = self.opening_ns[ranks]
        return begin_ns

    def steps_in(self, columns: Integers | slice) -> Integers | Mask:
        """Return how many steps each rank has in each of these columns."""
        if self.counts is None:
            return columns_of(self.step_row, columns) >= 0
        return columns_of(self.counts, columns)

    @cached_property
    def steps(self) -> Integers:
        """Per column, the most steps that a rank has in it."""
        most = self.step_row.max(axis=0) >= 0 if self.counts is None else self.counts.max(axis=0)
        return np.asarray(most, dtype=np.int64)

    @cached_property
    def on_all_ranks(self) -> Mask:
        """The columns in which every rank has a step."""
        return np.asarray(self.step_row.min(axis=0) >= 0)

    @cached_property
    def longest_ns(self) -> Integers:
        """Per column, the greatest `net_ns` of any rank."""
        return np.asarray(self.net_ns.max(axis=0))

    @cached_property
    def busy_range_ns(self) -> Integers:
        """The least and the greatest `net_ns` less `stall_ns` of each column, as two rows."""
        return column_range(self.net_ns[r] - self.stall_ns[r] for r in row_blocks(self.net_ns))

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
    epochs = _lay_out_epochs(ranks, job.status, warnings) if by_epoch else []
    # Ranks that have epochs, but none that is whole, get no column.
    stepless = [replace(rank, tables=EMPTY) for rank in ranks] if by_epoch and not epochs else None
    grid = EpochGrid(ranks, epochs) if epochs else StepSequence(stepless or ranks)
    shape, openings = (len(ranks), grid.columns), grid.openings
    end, net = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.int64)
    paused, fetch, stall = (_Narrow(shape) for _ in range(3))
    opening_ns, gaps = np.zeros((2, len(ranks), len(openings)), dtype=np.int64)
    # Ranks that are all placed alike share one row of this matrix.
    are_alike = all(block.at is grid.blocks[0].at for block in grid.blocks)
    step_row = np.full((1 if are_alike else len(ranks), grid.columns), -1, dtype=np.int32)
    counts = np.zeros(shape, dtype=np.int64) if any(map(is_thinned, ranks)) else None
    flags = np.zeros(grid.columns, dtype=np.int64)
    pauses = [pauses_of(rank) for rank in ranks]
    for block in grid.blocks if grid.columns else []:
        own, at = block.ranks, block.at
        opening_ns[own] = grid.place(block, end[own])
        step_row[slice(1) if are_alike else own, at] = block.rows
        fetch.put((own, at), block.stacked("fetch_ns"))
        stall.put((own, at), block.stacked("stall_ns"))
        flags[at] |= block.flags()
        if counts is not None:
            counts[own, at] = step_counts(block.tables[0])[block.rows]
        net[own], paused_ns, gaps[own] = _less_pauses(
            end[own], openings, opening_ns[own], pauses[own]
        )
        paused.put((own, slice(None)), paused_ns)
    flags = plain_flags(flags)
    groups = [epoch.steps for epoch in epochs] or [slice(0, grid.columns)]
    ordinary = (flags == 0) & (step_row.min(axis=0) >= 0)
    waited = waiting_for_pauses(net, paused.matrix, ordinary, groups)
    if waited.any():
        net -= waited
    if epochs:
        gaps = gaps[:, 1:][:, [b.position == a.position + 1 for a, b in pairwise(epochs)]]
    else:
        gaps = gaps.clip(min=0)
    between = gaps[gaps.sum(axis=1).argmax()]
    if not epochs:
        between = between[between > 0]
    return Timeline(
        *(ranks, epochs, end, openings, opening_ns, net, waited, fetch.matrix, stall.matrix),
        *(np.broadcast_to(step_row, shape), counts, flags, pauses, between, warnings),
    )


class _Narrow:
    """A matrix of integers that takes 32 bits for each, until it is given one that needs more."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.matrix: Lengths = np.zeros(shape, dtype=np.int32)

    def put(self, cells: tuple[slice, Integers | slice], values: Integers) -> None:
        if np.abs(values).max(initial=0) > np.iinfo(self.matrix.dtype).max:
            self.matrix = self.matrix.astype(np.int64)
        self.matrix[cells] = values


def _less_pauses(
    end_ns: Integers, openings: Integers, opening_ns: Integers, pauses: list[Intervals]
) -> tuple[Integers, Integers, Integers]:
    """Return some ranks' columns less their pauses, those pauses, and the gap before each opening.

    A column's pauses are all since the column before. They include a gap between the two, which
    holds peers up just as a section does.
    """
    columns = end_ns.shape[1]
    edges_ns = np.concatenate([end_ns, opening_ns], axis=1)
    paused_by_ns = np.array([*map(covered_before, pauses, edges_ns)])
    edges_ns -= paused_by_ns
    net_ns = np.diff(edges_ns[:, :columns], axis=1, prepend=0)
    opened_ns = edges_ns[:, openings] - edges_ns[:, columns:]
    gaps_ns = (net_ns[:, openings] - opened_ns) * (openings > 0)
    net_ns[:, openings] = opened_ns
    paused_ns = np.diff(paused_by_ns[:, :columns], axis=1, prepend=0)
    paused_ns[:, openings] += gaps_ns.clip(min=0)
    return net_ns, paused_ns, gaps_ns


def _has_timings(rank: Rank) -> bool:
    return bool(count_rows(rank.tables["steps"]) or count_rows(rank.tables["epochs"]))


def _flag_skipped_steps(rank: Rank) -> Rank:
    """Flag the steps at the job's start that did next to nothing with their batch."""
    steps = rank.tables["steps"]
    bodies_ns = steps["duration_ns"] - steps["stall_ns"]
    if min(bodies_ns[:_FIRST_STEPS].tolist(), default=_LONGEST_SKIP_NS) >= _LONGEST_SKIP_NS:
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
    spans = np.array([table["start_ns"], table["end_ns"]]).T
    return union(spans[table["kind"] != schema.PAUSE_ASIDE])


def _lay_out_epochs(ranks: list[Rank], status: str, warnings: list[str]) -> list[EpochSpan]:
    """Assign columns to the epochs that every rank recorded whole, and in which it trained."""
    tables = [_undamaged_epochs(rank) for rank in ranks]
    positions, counts = np.unique(join(tables, ["epoch"])["epoch"], return_counts=True)
    if status == schema.FINISHED and (counts < len(ranks)).any():
        numbers = [t["number"][np.isin(t["epoch"], positions[counts < len(ranks)])] for t in tables]
        warnings.append(
            f"Epoch {format_numbers(np.concatenate(numbers).tolist())} is left out, because not "
            "every rank recorded it whole."
        )
    positions = positions[counts == len(ranks)]
    tables = [
        t if count_rows(t) == len(positions) else select(t, among(t["epoch"], positions))
        for t in tables
    ]
    rows = {c: values.reshape(len(tables), -1) for c, values in join(tables, tables[0]).items()}
    steps = np.zeros(len(positions), dtype=np.int64)
    whole_steps = steps.copy()
    # Most ranks share these two columns with their neighbours.
    pairs = ((rank.tables["steps"]["epoch"], rank.tables["steps"]["flags"]) for rank in ranks)
    for epoch_of_step, flags in {(id(pair[0]), id(pair[1])): pair for pair in pairs}.values():
        whole = epoch_of_step[(flags & (schema.STEP_CUT | STEP_SKIPPED)) == 0]
        steps = np.maximum(steps, _occurrences(epoch_of_step, positions))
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


def _skipped(lengths_ns: Integers) -> Mask:
    """Mark the epochs that a `continue` passed over, as when resuming."""
    real = lengths_ns[lengths_ns >= _LONGEST_SKIP_NS].tolist()
    if not real:
        return np.zeros(len(lengths_ns), dtype=bool)
    return np.asarray(lengths_ns < max(_LONGEST_SKIP_NS, median_low(real) / _SKIPPED_EPOCH_RATIO))
