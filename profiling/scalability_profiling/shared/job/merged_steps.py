"""Work with rows that stand for many steps, as a long job's recording has them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.job.tables import Table, count_rows

#: A flag of a timeline's column, not stored: its times are sums or shares of several steps.
STEP_MERGED = 1 << 17
#: The flags of steps that kept their rows for a reason of their own, and stand for no others.
UNSAMPLED = schema.STEP_FIRST | schema.STEP_LONG | schema.STEP_LATEST

_FLAG_BITS = (1 << schema.MERGED_STEPS_SHIFT) - 1
#: The flags of steps that a rank keeps whether or not its peers do.
_OWN_CHOICE = schema.STEP_LONG | schema.STEP_LATEST
#: Of the long steps of the ranks after the first, so many of the longest get a column.
_MOST_PEERS_LONG_STEPS = 256
#: A step's place holds its index in its epoch below this bit, and the epoch above.
_EPOCH_SHIFT = 40


def is_thinned(rank: Rank) -> bool:
    return rank.info.format_version >= schema.THINNED_FORMAT


def step_counts(steps: Table) -> Integers:
    """Return how many steps each row of a steps table stands for."""
    return np.asarray(np.maximum(steps["flags"] >> schema.MERGED_STEPS_SHIFT, 1))


def count_steps(rank: Rank) -> int:
    steps = rank.tables["steps"]
    return int(step_counts(steps).sum()) if is_thinned(rank) else count_rows(steps)


def plain_flags(flags: Integers) -> Integers:
    """Return a table's flags with `STEP_MERGED` in place of the numbers of merged steps."""
    return np.asarray(flags & _FLAG_BITS | np.where(flags > _FLAG_BITS, STEP_MERGED, 0))


def index_in_epoch(steps: Table) -> Integers:
    """Return how many steps of its epoch came before each row."""
    counts = step_counts(steps)
    before = np.cumsum(counts) - counts
    opens_epoch = np.diff(steps["epoch"], prepend=steps["epoch"][:1]) != 0
    return np.asarray(before - np.maximum.accumulate(np.where(opens_epoch, before, 0)))


def align_steps(ranks: Sequence[Rank], *, by_epoch: bool) -> list[Rank]:
    """Return the ranks with their steps cut into the same rows as the first one's.

    They mostly are already. But each rank keeps its own long steps and latest ones, and ranks that
    do unequal numbers of steps drift apart. With `by_epoch`, steps count from each epoch's start.
    """
    stepped = [rank for rank in ranks if count_rows(rank.tables["steps"])]
    if len(stepped) < 2 or not any(map(is_thinned, stepped)):
        return list(ranks)
    cuts = [_places_after(stepped[0].tables["steps"], by_epoch)]
    long_places, long_ns = [], []
    for rank in stepped[1:]:
        steps = rank.tables["steps"]
        after = _places_after(steps, by_epoch)
        marked = after[steps["flags"] & _FLAG_BITS & ~_OWN_CHOICE != 0]
        cuts += [marked - 1, marked]
        is_long = steps["flags"] & schema.STEP_LONG != 0
        long_places.append(after[is_long])
        long_ns.append(steps["duration_ns"][is_long])
    by_length = np.concatenate(long_places)[np.argsort(-np.concatenate(long_ns), kind="stable")]
    longest = by_length[
        np.sort(np.unique(by_length, return_index=True)[1])[:_MOST_PEERS_LONG_STEPS]
    ]
    cuts += [longest - 1, longest]
    places = np.unique(np.concatenate(cuts))
    return [_recut_by_places(rank, places, by_epoch) for rank in ranks]


def _places_after(steps: Table, by_epoch: bool) -> Integers:
    """Return for each row the place of the step after it, which all ranks number alike."""
    if not by_epoch:
        return np.cumsum(step_counts(steps))
    epochs = steps["epoch"] - schema.NO_EPOCH
    return np.asarray((epochs << _EPOCH_SHIFT) + index_in_epoch(steps) + step_counts(steps))


def _recut_by_places(rank: Rank, cuts: Integers, by_epoch: bool) -> Rank:
    steps = rank.tables["steps"]
    if not count_rows(steps):
        return rank
    after, done = _places_after(steps, by_epoch), np.cumsum(step_counts(steps))
    # Each run of rows of one epoch gets the cuts that lie within it, and its own end.
    lasts = np.flatnonzero(np.diff(after >> _EPOCH_SHIFT, append=-1))
    firsts = cuts.searchsorted(after[lasts] >> _EPOCH_SHIFT << _EPOCH_SHIFT, side="right")
    inner = cuts.searchsorted(after[lasts]) - firsts
    chosen = cuts[np.arange(inner.sum()) + np.repeat(firsts - np.cumsum(inner) + inner, inner)]
    stops = np.union1d(chosen + np.repeat(done[lasts] - after[lasts], inner), done[lasts])
    return replace(rank, tables={**rank.tables, "steps": recut(steps, stops)})


def recut(steps: Table, stops: Integers) -> Table:
    """Return the steps in new rows, each of which ends after so many steps in all.

    A merged row that is cut is shared out evenly. Sums over whole rows do not change.
    """
    counts = step_counts(steps)
    done = np.cumsum(counts)
    if len(stops) <= len(done) and np.array_equal(stops, done[: len(stops)]):
        return {column: values[: len(stops)] for column, values in steps.items()}
    starts = np.append(0, stops[:-1])
    first, last = done.searchsorted(starts, side="right"), done.searchsorted(stops)

    def until(values: Integers, rows: Integers, places: Integers) -> Integers:
        """Return the part of each row's value that lies before a place."""
        share = 1 - (done[rows] - places) / counts[rows]
        return np.asarray(np.rint(values[rows] * share), dtype=np.int64)

    def sums(values: Integers) -> Integers:
        before = np.cumsum(values) - values
        return np.diff(before[last] + until(values, last, stops), prepend=0)

    start_ns = steps["start_ns"][first] + until(steps["duration_ns"], first, starts)
    end_ns = steps["start_ns"][last] + until(steps["duration_ns"], last, stops)
    is_merged = (first != last) | (steps["flags"][first] > _FLAG_BITS)
    flags = steps["flags"][first] & _FLAG_BITS | steps["flags"][last] & schema.STEP_LATEST
    return {
        "epoch": steps["epoch"][first],
        "start_ns": start_ns,
        "duration_ns": end_ns - start_ns,
        "fetch_ns": sums(steps["fetch_ns"]),
        "stall_ns": sums(steps["stall_ns"]),
        "flags": flags | np.where(is_merged, (stops - starts) << schema.MERGED_STEPS_SHIFT, 0),
    }


def sample_weights(flags: Integers, counts: Integers, is_usable: Mask) -> Floats:
    """Return how many steps each column stands for, if merged ones are judged by the sample.

    A burst stands for itself and for the merged steps up to the next one, which get no weight.
    """
    is_merged = flags & STEP_MERGED != 0
    is_sample = is_usable & ~is_merged & (flags & UNSAMPLED == 0) & (counts > 0)
    at = np.flatnonzero(is_sample | is_merged)
    opens_burst = np.zeros(len(flags), dtype=bool)
    opens_burst[at[1:]] = is_sample[at[1:]] & is_merged[at[:-1]]
    burst = np.cumsum(opens_burst)
    merged, sampled = (np.bincount(burst, own) for own in (counts * is_merged, is_sample))
    per_step = 1 + merged / np.maximum(sampled, 1)
    return np.asarray(np.where(is_sample, per_step[burst], ~is_merged))
