"""The step lines of one job, as columns, in bounded memory."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats

#: A figure's name, and its value in each line. NaN where a line lacks it.
Columns = dict[str, Floats]

#: Past the first number of rows, neighbours are averaged in pairs. The second many at the start are
#: spared, since they hold the warm-up.
_MAX_ROWS, _SPARED_ROWS = 50_000, 2_000
#: Lines of one step disagree if a figure of theirs differs by more than this share.
_DISAGREEMENT = 0.25
_SPEEDS = ("ms", "seconds", "samples_per_s", "tokens_per_gpu_s")


class StepTable:
    """Collects step lines. Those that several ranks print for one step become one row."""

    def __init__(self) -> None:
        self._parts: list[Columns] = []
        self._rows = 0
        self.lines = 0
        #: The lines whose speed is far from that of another line of the same step.
        self.disagreeing = 0

    def add(self, columns: Columns, count: int) -> None:
        """Add so many lines. Without a column "step", they are numbered in their order."""
        self._parts.append(
            {"step": np.arange(self.lines + 1, self.lines + count + 1, dtype=float), **columns}
        )
        self.lines, self._rows = self.lines + count, self._rows + count
        if self._rows > 2 * _MAX_ROWS:
            table = self.joined()
            rows = len(table["step"])
            if rows > _MAX_ROWS:
                table = _averaged(table, np.r_[:_SPARED_ROWS, _SPARED_ROWS:rows:2])
            self._parts, self._rows = [table], len(table["step"])

    def joined(self) -> Columns:
        """Return one row for each step, in their order."""
        if not self._parts:
            return {"step": np.zeros(0)}
        names = dict.fromkeys(name for part in self._parts for name in part)
        table = {
            name: np.concatenate(
                [part.get(name, np.full(len(part["step"]), np.nan)) for part in self._parts]
            )
            for name in names
        }
        # A line that has lost its step's number sorts last, and is dropped.
        order = np.argsort(table["step"], kind="stable")[: np.isfinite(table["step"]).sum()]
        table = {name: values[order] for name, values in table.items()}
        repeats = np.diff(table["step"]) == 0
        if repeats.any():
            for speeds in (table[name] for name in _SPEEDS if name in table):
                gaps = np.abs(np.diff(speeds)) > _DISAGREEMENT * np.fmin(speeds[1:], speeds[:-1])
                self.disagreeing += int((gaps & repeats).sum())
            table = _averaged(table, np.flatnonzero(np.r_[True, ~repeats]))
        self._parts = [table]
        return table


def _averaged(table: Columns, firsts: np.ndarray) -> Columns:
    """Make one row of the rows from each of `firsts` up to the next."""
    merged = {}
    for name, values in table.items():
        if name in ("step", "memory_gib"):
            merged[name] = np.fmax.reduceat(values, firsts)
        else:
            counts = np.add.reduceat(np.isfinite(values), firsts, dtype=float)
            sums = np.add.reduceat(np.nan_to_num(values, posinf=0), firsts)
            merged[name] = sums / np.where(counts, counts, np.nan)
    return merged
