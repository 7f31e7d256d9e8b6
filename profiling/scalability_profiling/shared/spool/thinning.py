"""Thin out a long job's steps and readings as a rank writes them, so that its spool stays small.

A job's first steps each keep a row. Later, all ranks keep the same short bursts of steps, equally
many for each doubling of the job's length, and merge the steps between two bursts into one row.
Totals so stay exact, and the bursts are a fair sample of the rest. See docs/formats.md.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from scalability_profiling.shared import schema

#: A table's new rows, as a list for each column.
Columns = dict[str, list[Any]]

#: The steps of a burst, and how many of the latest steps are on disk whatever happens.
BURST_STEPS, LATEST_STEPS = 16, 16
#: The bursts of each doubling hold one part in so many of the steps that are kept whole, but no
#: fewer steps than the second number: a slow rank's start is known only to the next burst.
_BURSTS_ONE_IN, _LEAST_SAMPLED_STEPS = 8, 512
#: A job keeps between these numbers of steps whole: fewer, once all ranks' exceed the third.
_LEAST_WHOLE_STEPS, _MOST_WHOLE_STEPS, _WHOLE_STEPS_OF_ALL_RANKS = 2**10, 2**14, 2**24
#: A step is long from this many times the mean. In each doubling of the job's length, so many long
#: steps keep their rows for each doubling of their own length. A rare one is so never lost.
_LONG_RATIO, _LONG_STEPS_KEPT = 2, 64
#: A list of operators is as large as some 400 steps, and nearly the same on all ranks.
_MOST_RANKS_WITH_OPERATORS = 1024
#: The multiplier of Fibonacci hashing, which scatters the bursts.
_GOLDEN = 2654435769
#: Readings come a second apart, so a shorter stretch than this has none to merge.
_LEAST_MERGED_NS = 2 * 10**9

_STEP_COLUMNS, _GPU_COLUMNS = tuple(schema.TABLES["steps"]), tuple(schema.TABLES["gpu_samples"])
_FIRST_GAUGE = _GPU_COLUMNS.index("power_w")
_EPOCH, _START, _DURATION, _FETCH, _STALL, _FLAGS = range(len(_STEP_COLUMNS))


def whole_steps(world_size: int) -> int:
    """Return how many of a job's first steps keep a row each. It is a power of two."""
    share = _WHOLE_STEPS_OF_ALL_RANKS >> (world_size - 1).bit_length()
    return min(max(share, _LEAST_WHOLE_STEPS), _MOST_WHOLE_STEPS)


def keeps_operators(rank: int, world_size: int) -> bool:
    """Return whether this rank lists its profile's operators, from which no figure is made."""
    return rank % -(-world_size // _MOST_RANKS_WITH_OPERATORS) == 0


def sampled_steps(first: int, stop: int, whole: int) -> Iterator[int]:
    """Yield the numbers in range(first, stop) that lie in a burst. `first` is at least `whole`.

    A burst has no fixed place, since it would then always or never hold every 1,024th step.
    """
    one_in = min(max(whole // _LEAST_SAMPLED_STEPS, 2), _BURSTS_ONE_IN)
    while first < stop:
        period = BURST_STEPS * one_in << (first.bit_length() - whole.bit_length())
        cell = first // period
        start = cell * period + (cell * _GOLDEN % 2**32 * (period // 2) >> 32)
        yield from range(max(start, first), min(start + BURST_STEPS, stop))
        first = (cell + 1) * period


class Thinner:
    """Takes a rank's records in their order, and returns them with fewer rows."""

    def __init__(self, whole: int, *, with_operators: bool = True) -> None:
        self._with_operators = with_operators
        self._steps = _Steps(whole)
        self._readings = _GpuReadings()
        self._has_thinned = False

    def thin(self, record: dict[str, Any], *, is_last: bool = False) -> dict[str, Any]:
        """Return the record to write in place of this one. With `is_last`, no reading is held."""
        thinned = dict(record)
        if not self._with_operators:
            thinned.pop("operators", None)
        if "steps" in record:
            thinned["steps"] = self._steps.add(record["steps"])
            if latest := self._steps.latest():
                thinned[schema.LATEST_STEPS] = latest
        thinned["gpu_samples"] = self._readings.add(record.get("gpu_samples", {}), is_last=is_last)
        if not self._has_thinned and (self._readings.has_merged or schema.LATEST_STEPS in thinned):
            self._has_thinned = True
            thinned["info"] = {**record.get("info", {}), "format_version": schema.THINNED_FORMAT}
        return {name: part for name, part in thinned.items() if part or name == "info"}


class _Steps:
    """The steps that are not yet written for good: an open merged row, and the latest ones."""

    def __init__(self, whole: int) -> None:
        self._whole = whole
        #: How many steps came before `_held`, and how long they took.
        self._count = self._total_ns = 0
        self._held: list[list[int]] = [[] for _ in _STEP_COLUMNS]
        self._open: list[int] | None = None
        self._long_steps = Counter[tuple[int, int]]()

    def add(self, steps: Columns) -> Columns:
        """Take the next steps, and return the rows that are now final."""
        for held, name in zip(self._held, _STEP_COLUMNS, strict=True):
            held.extend(steps[name])
        rows: list[Sequence[int]] = []
        if self._count < self._whole:
            early = self._take(self._whole - self._count)
            if not self._held[_EPOCH]:
                return dict(zip(_STEP_COLUMNS, early, strict=True))
            rows += zip(*early, strict=True)
        if (surplus := len(self._held[_EPOCH]) - LATEST_STEPS) > 0:
            first = self._count
            rows += self._thin(self._take(surplus), first)
        return _as_columns(_STEP_COLUMNS, rows)

    def latest(self) -> Columns:
        """Return the rows that follow the final ones, and that later steps will change."""
        rows = [*([self._open] if self._open else []), *zip(*self._held, strict=True)]
        flagged = [(*row[:_FLAGS], row[_FLAGS] | schema.STEP_LATEST) for row in rows]
        return _as_columns(_STEP_COLUMNS, flagged)

    def _take(self, count: int) -> list[list[int]]:
        taken = [held[:count] for held in self._held]
        self._held = [held[count:] for held in self._held]
        self._count += len(taken[_EPOCH])
        self._total_ns += sum(taken[_DURATION])
        return taken

    def _thin(self, steps: list[list[int]], first: int) -> Iterator[Sequence[int]]:
        """Yield the final rows among these steps, of which the earliest has the number `first`."""
        epochs, count = steps[_EPOCH], len(steps[_EPOCH])
        kept = {n - first: 0 for n in sampled_steps(first, first + count, self._whole)}
        if any(steps[_FLAGS]):
            kept.update((at, 0) for at, flags in enumerate(steps[_FLAGS]) if flags)
        kept.update((at, schema.STEP_LONG) for at in self._find_long(steps[_DURATION], first))
        cuts = {*kept, *(at + 1 for at in kept), count}
        if epochs.count(epochs[0]) < count:
            cuts.update(at for at in range(1, count) if epochs[at] != epochs[at - 1])
        start = 0
        for stop in sorted(cuts - {0}):
            if self._open and (start in kept or self._open[_EPOCH] != epochs[start]):
                yield self._open
                self._open = None
            if start in kept:
                row = [column[start] for column in steps]
                yield [*row[:_FLAGS], row[_FLAGS] | kept[start]]
            else:
                self._merge(steps, start, stop)
            start = stop

    def _find_long(self, durations_ns: list[int], first: int) -> Iterator[int]:
        limit_ns = _LONG_RATIO * self._total_ns // self._count
        if max(durations_ns) > limit_ns:
            for at in [at for at, ns in enumerate(durations_ns) if ns > limit_ns]:
                kind = (first + at).bit_length(), durations_ns[at].bit_length()
                self._long_steps[kind] += 1
                if self._long_steps[kind] <= _LONG_STEPS_KEPT:
                    yield at

    def _merge(self, steps: list[list[int]], start: int, stop: int) -> None:
        row = self._open or [steps[_EPOCH][start], steps[_START][start], 0, 0, 0, 0]
        row[_DURATION] = steps[_START][stop - 1] + steps[_DURATION][stop - 1] - row[_START]
        row[_FETCH] += sum(steps[_FETCH][start:stop])
        row[_STALL] += sum(steps[_STALL][start:stop])
        row[_FLAGS] += (stop - start) << schema.MERGED_STEPS_SHIFT
        self._open = row


class _GpuReadings:
    """Merges each GPU's readings over stretches that grow with the job's age."""

    def __init__(self) -> None:
        self._held: dict[str, list[dict[str, Any]]] = {}
        self._written_ns: dict[str, int] = {}
        self.has_merged = False

    def add(self, columns: Columns, *, is_last: bool) -> Columns:
        """Take the next readings, and return the rows that are now final."""
        times_ns = columns.get("time_ns")
        if times_ns and schema.reading_interval_ns(times_ns[-1]) < _LEAST_MERGED_NS:
            return columns
        rows = []
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(_GPU_COLUMNS, values, strict=True))
            uuid, time_ns = row["uuid"], row["time_ns"]
            if all(value is None for value in values[_FIRST_GAUGE:]):
                rows.append(row)  # The energy at the edge of an epoch or a section.
                continue
            self.has_merged = True
            self._held.setdefault(uuid, []).append(row)
            if time_ns - self._written_ns.get(uuid, 0) >= schema.reading_interval_ns(time_ns):
                rows.append(_merged(self._held.pop(uuid)))
                self._written_ns[uuid] = time_ns
        if is_last:
            rows += map(_merged, self._held.values())
            self._held.clear()
        return _as_columns(_GPU_COLUMNS, [list(row.values()) for row in rows])


def _merged(readings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the last reading, with the mean power and utilization and the most memory of all."""
    row = dict(readings[-1])
    for name in ("power_w", "utilization_pct", "memory_bytes"):
        if known := [one[name] for one in readings if one[name] is not None]:
            row[name] = max(known) if name == "memory_bytes" else round(sum(known) / len(known), 3)
    return row


def _as_columns(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Columns:
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))
