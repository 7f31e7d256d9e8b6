"""Place the ranks' steps in the columns of a timeline, many ranks at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Integers, Mask, rows_per_block
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.job.tables import Table, join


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
class Block:
    """Neighbouring ranks whose steps have the same epochs and flags, and so the same columns."""

    #: Their positions in the timeline, and their tables of steps.
    ranks: slice
    tables: list[Table]
    #: The rows of those tables that are placed, and the column of each.
    rows: Integers
    at: Integers

    def stacked(self, column: str) -> Integers:
        """Return a column of the placed steps, as (ranks, steps)."""
        values = join(self.tables, [column])[column].reshape(len(self.tables), -1)
        return values.take(self.rows, axis=1)

    def flags(self) -> Integers:
        return self.tables[0]["flags"][self.rows]


class EpochGrid:
    """Places steps in the columns of their epochs, so that each epoch's columns tile it."""

    def __init__(self, ranks: Sequence[Rank], epochs: Sequence[EpochSpan]) -> None:
        self.columns = epochs[-1].tail + 1
        self._positions = np.array([epoch.position for epoch in epochs])
        #: The columns that need not begin where the one before ended.
        self.openings, self._tails = np.array([(epoch.head, epoch.tail) for epoch in epochs]).T
        self._starts, self._ends = (
            np.column_stack([epoch.rows[edge] for epoch in epochs])
            for edge in ("start_ns", "end_ns")
        )
        self.blocks: list[Block] = []
        for own, tables, is_like_last in _alike(ranks, self.columns):
            if not is_like_last:
                rows, at = self._arrange(tables[0]["epoch"])
            self.blocks.append(Block(own, tables, rows, at))

    def place(self, block: Block, end_ns: Integers) -> Integers:
        """Fill in when the block's columns end. Returns when the `openings` begin."""
        starts, ends = self._starts[block.ranks], self._ends[block.ranks]
        owner = self.openings.searchsorted(block.at) - 1
        firsts = np.flatnonzero(block.at == self.openings[owner] + 1)
        # A device's clock may stray a little from the host's, so keep steps inside their epoch.
        earliest, latest = starts.take(owner, axis=1), ends.take(owner, axis=1)
        start_ns = block.stacked("start_ns")
        end_ns[:, self.openings] = starts
        end_ns[:, block.at[firsts] - 1] = np.minimum(
            np.maximum(start_ns[:, firsts], earliest[:, firsts]), latest[:, firsts]
        )
        step_end_ns = np.maximum(start_ns + block.stacked("duration_ns"), earliest)
        end_ns[:, block.at] = np.minimum(step_end_ns, latest)
        end_ns[:, self._tails] = ends
        np.maximum.accumulate(end_ns, axis=1, out=end_ns)
        return starts

    def _arrange(self, epoch_of_step: Integers) -> tuple[Integers, Integers]:
        """Return the rows of the steps that lie in the grid's epochs, and their columns."""
        rows = np.flatnonzero(among(epoch_of_step, self._positions))
        rows = rows[np.argsort(epoch_of_step[rows], kind="stable")]
        owner = self._positions.searchsorted(epoch_of_step[rows])
        return rows, self.openings[owner] + 1 + np.arange(len(rows)) - owner.searchsorted(owner)


class StepSequence:
    """Gives the n-th column to each rank's n-th step. The time between loops is in no column."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.columns = max(map(_steps_before_damage, ranks))
        self.blocks: list[Block] = []
        is_opening = np.arange(self.columns) == 0
        for own, tables, is_like_last in _alike(ranks, self.columns):
            if not is_like_last:
                rows = np.arange(_steps_before_damage(ranks[own.start]))
            self.blocks.append(Block(own, tables, rows, rows))
            is_opening[self._firsts(self.blocks[-1])] = True
        #: The columns that need not begin where the one before ended.
        self.openings = np.flatnonzero(is_opening)

    def place(self, block: Block, end_ns: Integers) -> Integers:
        """Fill in when the block's columns end. Returns when the `openings` begin."""
        start_ns, firsts = block.stacked("start_ns"), self._firsts(block)
        end_ns[:, : len(block.rows)] = start_ns + block.stacked("duration_ns")
        np.maximum.accumulate(end_ns, axis=1, out=end_ns)
        opening_ns = end_ns[:, self.openings - 1] * (self.openings > 0)
        opening_ns[:, self.openings.searchsorted(firsts)] = start_ns[:, firsts]
        return np.asarray(opening_ns)

    @staticmethod
    def _firsts(block: Block) -> Integers:
        return np.flatnonzero((block.flags() & schema.STEP_FIRST) | (block.rows == 0))


def _alike(ranks: Sequence[Rank], columns: int) -> Iterator[tuple[slice, list[Table], bool]]:
    """Yield the ranks of each block, their steps, and whether those are like the block before's."""
    tables = [rank.tables["steps"] for rank in ranks]
    most, first, is_like_last = rows_per_block(columns), 0, False
    for end in range(1, len(ranks) + 1):
        goes_on = end < len(ranks) and not (ranks[first].info.gaps or ranks[end].info.gaps)
        goes_on = goes_on and all(
            _equal(tables[first][column], tables[end][column]) for column in ("epoch", "flags")
        )
        if not goes_on or end - first == most:
            yield slice(first, end), tables[first:end], is_like_last
            first, is_like_last = end, goes_on


def _equal(one: Integers, other: Integers) -> bool:
    return one is other or one.tobytes() == other.tobytes()


def _steps_before_damage(rank: Rank) -> int:
    """Count the rank's steps before its first lost record.

    Later steps no longer line up with those of its peers.
    """
    steps = rank.tables["steps"]
    if not rank.info.gaps:
        return len(steps["epoch"])
    return int((steps["start_ns"] + steps["duration_ns"] <= rank.info.gaps[0][0]).sum())


def among(values: Integers, ordered: Integers) -> Mask:
    """Mark the values that are in `ordered`, without `np.isin`'s set-up cost for every rank."""
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(ordered.take(ordered.searchsorted(values), mode="clip") == values)
