"""The course of one rank's training: each step's time, samples and place in the whole training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution.arrays import Floats, Integers
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.merged_steps import index_in_epoch, plain_flags, step_counts
from scalability_profiling.shared.job.periods import first_settled
from scalability_profiling.shared.job.tables import count_rows
from scalability_profiling.shared.job.timeline import STEP_SKIPPED, Timeline
from scalability_profiling.shared.trace.intervals import covered_before

Counting = Literal["step", "epoch"]

#: Many loops count from 1, so only a later number shows by itself that a job was resumed.
_LAST_FRESH_NUMBER = 1


@dataclass(frozen=True)
class Course:
    """The steps that a rank trained, or its epochs if it timed no steps. Arrays are (rows,).

    A row is one step, except late in a long job.
    """

    #: How many steps each row holds.
    steps: Integers
    begin_ns: Integers
    end_ns: Integers
    #: Each step's time, without pauses and without what warm-up or the profiler added to it.
    training_ns: Floats
    #: What the first steps took beyond that. None if there are too few steps to tell.
    warmup_ns: float | None
    #: The samples of all replicas. None if they are not known.
    samples: Floats | None
    #: Where each step begins in the whole training, and where the last one ends: (rows + 1,).
    places: Floats
    #: The unit of `places`. None if the job does not say where it began, so that they count from 0.
    counting: Counting | None
    #: The batches before the first step that a resumed job passed over.
    skipped: int
    #: Whether the job is known to have begun from a checkpoint.
    is_resumed: bool
    #: When the last step that ran to its end did so.
    last_whole_ns: int


def follow_course(timeline: Timeline, index: int, facts: JobFacts) -> Course | None:
    """Return the course of the timeline's rank of this index, or None if it did not train."""
    if count_rows(timeline.ranks[index].tables["steps"]):
        return _course_of_steps(timeline, index, facts)
    return _course_of_epochs(timeline, index, facts) if timeline.epochs else None


def _course_of_steps(timeline: Timeline, index: int, facts: JobFacts) -> Course | None:
    """Follow all the rank's steps, also those of a last epoch that the timeline leaves out."""
    rank = timeline.ranks[index]
    steps, info = rank.tables["steps"], rank.info
    end_ns = np.maximum.accumulate(steps["start_ns"] + steps["duration_ns"])
    ended_before_ns = np.concatenate([steps["start_ns"][:1], end_ns[:-1]])
    opens_epoch = np.diff(steps["epoch"], prepend=steps["epoch"][0] - 1) != 0
    opens_loop = opens_epoch | ((steps["flags"] & schema.STEP_FIRST) != 0)
    begin_ns = np.where(opens_loop, np.maximum(steps["start_ns"], ended_before_ns), ended_before_ns)
    paused_ns = np.diff(covered_before(timeline.pauses[index], [begin_ns, end_ns]), axis=0)[0]
    net_ns, flags = end_ns - begin_ns - paused_ns, plain_flags(steps["flags"])
    columns = np.flatnonzero(timeline.step_row[index] >= 0)
    rows = timeline.step_row[index, columns]
    net_ns[rows] -= timeline.waited_ns[index, columns]
    flags[rows] |= timeline.flags[columns] & schema.STEP_PROFILED

    skipped = int(np.count_nonzero(flags & STEP_SKIPPED))
    if skipped == len(flags):
        return None
    firsts = np.flatnonzero(opens_epoch)
    counts, within = step_counts(steps), index_in_epoch(steps)
    in_epoch = np.add.reduceat(counts, firsts).repeat(np.diff(firsts, append=len(flags)))
    counting: Counting | None
    has_epochs = steps["epoch"].max() != schema.NO_EPOCH
    if has_epochs and info.first_epoch is not None and info.first_step is None:
        counting = "epoch"
        places = _places_in_epochs(rank, within, in_epoch)
    else:
        counting = "step" if info.first_step is not None or (skipped and not has_epochs) else None
        places = (info.first_step or 0) + np.append(0.0, np.cumsum(counts))
    samples = _samples_of_steps(rank, within, facts)
    training_ns, warmup_ns = _at_steady_rate(
        np.maximum(net_ns, 0)[skipped:], flags[skipped:], counts[skipped:]
    )
    whole_ns = end_ns[(flags & schema.STEP_CUT) == 0]
    return Course(
        steps=counts[skipped:],
        begin_ns=begin_ns[skipped:],
        end_ns=end_ns[skipped:],
        training_ns=training_ns,
        warmup_ns=warmup_ns,
        samples=None if samples is None else samples[skipped:],
        places=places[skipped:],
        counting=counting,
        skipped=int(counts[:skipped].sum()),
        is_resumed=info.is_resumed or bool(skipped) or bool(places[0] > _LAST_FRESH_NUMBER),
        last_whole_ns=int(whole_ns[-1] if len(whole_ns) else begin_ns[skipped]),
    )


def _course_of_epochs(timeline: Timeline, index: int, facts: JobFacts) -> Course:
    info, epochs = timeline.ranks[index].info, timeline.epochs
    net_ns = np.array([timeline.net_ns[index, e.head : e.tail + 1].sum() for e in epochs])
    training_ns, warmup_ns = _at_steady_rate(net_ns, np.zeros_like(net_ns), np.ones_like(net_ns))
    numbers = [epoch.number for epoch in epochs]
    end_ns = timeline.end_ns[index, [epoch.tail for epoch in epochs]]
    samples = facts.samples_per_epoch
    return Course(
        steps=np.ones_like(net_ns),
        begin_ns=timeline.begin_ns(index)[[epoch.head for epoch in epochs]],
        end_ns=end_ns,
        training_ns=training_ns,
        warmup_ns=warmup_ns,
        samples=np.full(len(epochs), float(samples)) if samples else None,
        places=np.array([*numbers, numbers[-1] + 1], dtype=float),
        counting=None if info.first_epoch is None else "epoch",
        skipped=0,
        is_resumed=info.is_resumed or numbers[0] > _LAST_FRESH_NUMBER,
        last_whole_ns=int(end_ns[-1]),
    )


def _at_steady_rate(
    net_ns: Integers, flags: Integers, counts: Integers
) -> tuple[Floats, float | None]:
    """Return each step's time as training, and what the warm-up took beyond that.

    Steps that were profiled, or left midway as in a hang, count for a steady step at most.
    """
    training_ns = net_ns.astype(float)
    is_profiled, is_cut = (flags & schema.STEP_PROFILED) != 0, (flags & schema.STEP_CUT) != 0
    usable = np.flatnonzero(~is_profiled & ~is_cut)
    if not len(usable):
        return training_ns, None
    first = first_settled(net_ns[usable] // counts[usable])
    steady_ns = float(net_ns[usable[first:]].sum() / counts[usable[first:]].sum())

    def cap(rows: Integers) -> float:
        total_ns, allowed_ns = float(training_ns[rows].sum()), float(counts[rows].sum() * steady_ns)
        if total_ns <= allowed_ns:
            return 0.0
        training_ns[rows] = counts[rows] * steady_ns
        return total_ns - allowed_ns

    cap(np.flatnonzero(is_profiled & ~is_cut))
    cap(np.flatnonzero(is_cut))
    warmup_ns = cap(usable[:first])
    return training_ns, warmup_ns if len(usable) > 1 else None


def _places_in_epochs(rank: Rank, within: Integers, counts: Integers) -> Floats:
    """Return each step's epoch number plus the share of that epoch before it, and then the end.

    `within` is a step's index in its epoch, and `counts` the steps that ran in that epoch.
    """
    epochs, positions = rank.tables["epochs"], np.maximum(rank.tables["steps"]["epoch"], 0)
    # A killed rank wrote no row for its last epoch, which is taken to follow the one before.
    known = np.concatenate([[0], epochs["epoch"]])
    offsets = np.concatenate([[rank.info.first_epoch or 0], epochs["number"] - epochs["epoch"]])
    numbers = positions + offsets[known.searchsorted(positions, side="right") - 1]
    ended = epochs["epoch"][(epochs["flags"] & schema.EPOCH_CUT) == 0]
    has_ended = np.isin(positions, ended)
    usual = counts[has_ended][-1] if has_ended.any() else rank.info.work.steps or 0
    lengths = np.where(has_ended, counts, np.maximum(counts, usual))
    last_end = numbers[-1] + counts[-1] / lengths[-1]
    return np.append(numbers + within / lengths, last_end)


def _samples_of_steps(rank: Rank, within: Integers, facts: JobFacts) -> Floats | None:
    """Return the samples of each step. An epoch's last one may have a short batch."""
    batch, per_epoch = facts.global_batch_size, facts.samples_per_epoch
    planned = rank.tables["epochs"]["planned_steps"]
    lengths = np.unique(planned[np.isfinite(planned)])
    if not batch or len(lengths) > 1:  # The batch may have changed between epochs.
        return None
    counts = step_counts(rank.tables["steps"])
    samples = counts.astype(np.float64) * batch
    if per_epoch and len(lengths) and 0 < (rest := per_epoch - (lengths[0] - 1) * batch) < batch:
        samples[(within < lengths[0]) & (lengths[0] <= within + counts)] -= batch - rest
    return samples
