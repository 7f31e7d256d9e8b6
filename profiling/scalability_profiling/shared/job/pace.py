"""One verdict on a recorded job: which ranks were slow, when, and what may have been missed.

`report` costs it epoch by epoch, and `diagnose` over the whole run, so they name the same ranks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.attribution import delays, stragglers
from scalability_profiling.shared.attribution.arrays import Floats, Integers, columns_of, row_blocks
from scalability_profiling.shared.attribution.delays import Slowness, Work
from scalability_profiling.shared.attribution.replay import felt_share
from scalability_profiling.shared.attribution.stages import Stages, beyond_stage
from scalability_profiling.shared.attribution.stragglers import LEAST_LEAD, Straggler
from scalability_profiling.shared.attribution.window import felt_beside_transfers, stragglers_in
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.facts import gather_facts
from scalability_profiling.shared.job.lent_epochs import lend_epochs
from scalability_profiling.shared.job.periods import (
    Period,
    epoch_periods,
    first_settled,
    steps_period,
)
from scalability_profiling.shared.job.pipeline import find_pipeline
from scalability_profiling.shared.job.profiled import profiled_parts_s, profiled_programs
from scalability_profiling.shared.job.readings import take_inventory
from scalability_profiling.shared.job.shares import Measured, RankTimes, Split, measure_ranks
from scalability_profiling.shared.job.staging import weigh_stages, with_stages
from scalability_profiling.shared.job.stand_ins import UNUSABLE
from scalability_profiling.shared.job.timeline import Timeline, build_timeline
from scalability_profiling.shared.wording import format_numbers

TIMED = '--collectives timed or Recorder(collectives="timed")'
_HIDDEN_UNKNOWN = (
    "The collectives ran beside the computation, and only a profile shows how much of them it hid. "
    "So their cost was not measured, and a slow rank's is an upper limit. Record with the profile "
    "on."
)
_UNREPLAYED = (
    "A slow stage does some of its extra work while the pipeline fills and drains, so its cost is "
    "an upper limit."
)

#: A replay takes calls to be blocking, which they are if computation hides no more than this.
_MOST_OVERLAP = 0.1
#: Profiled steps that are longer than the usual one by this share are too unlike it to clear it.
_MOST_INFLATION = 0.1
#: Steps that are longer than every profiled one matter from this share of the job's time.
_UNSEEN_SHARE = 0.02
#: An episode is compared with the job's other steps if there are so many.
_LEAST_OTHER_STEPS = 5
#: A slowdown early in a job looks like a long warm-up, so at most one step in so many is left out.
_WARM_UP_ONE_IN = 10


@dataclass(frozen=True, eq=False)
class StepWindows:
    """The steps that were judged, in windows. In a job without steps, its epochs stand in."""

    #: The timeline's columns, and the position among them at which each window begins.
    columns: Integers
    firsts: Integers
    length_s: Floats
    #: Ranks × windows.
    work_s: Floats
    #: The number of steps in each window. All figures include the merged steps that a sample
    #: stands for, so that windows are equally long throughout a long job.
    steps: Floats

    def columns_of(self, during: slice) -> slice:
        """Return the windows' stretch of the timeline, which is open at the job's start and end."""
        start = int(self.columns[self.firsts[during.start]]) if during.start else 0
        stop = (
            int(self.columns[self.firsts[during.stop]]) if during.stop < len(self.firsts) else None
        )
        return slice(start, stop)


@dataclass(frozen=True, eq=False)
class Pace:
    """The verdict on a job: its stragglers, when they were slow, and what may have been missed."""

    measured: Measured
    #: By a period's columns. Together they cover the job once.
    splits: dict[tuple[int, int], Split | None]
    #: None if no step shows the ranks' own work.
    windows: StepWindows | None
    stragglers: list[Straggler]
    #: By a straggler's position in the timeline, over all of its columns.
    slowness: dict[int, Slowness]
    #: Why a slow rank may have been missed, and what would show it. Whole sentences.
    blind_spots: list[str]
    #: It is a pipeline with a slow stage, and its steps could not be replayed.
    unreplayed: bool = False
    stages: Stages | None = None

    @property
    def limits(self) -> list[str]:
        """Say why a slow rank's cost is only an upper limit, if it is."""
        if self.measured.in_background and self.measured.window is None:
            return [_HIDDEN_UNKNOWN]
        return [_UNREPLAYED] if self.unreplayed else []

    @property
    def rests_on_profile(self) -> bool:
        """Whether any period's exposed time was taken from the profile, for lack of timed calls."""
        return any(split and split.assumed_s is not None for split in self.splits.values())

    def by_profile(self, number: int) -> bool:
        """Whether the profiled steps are the evidence against the rank with this number."""
        ranks, named = self.measured.timeline.ranks, self.measured.window_stragglers
        return self.rests_on_profile and any(ranks[one.rank].number == number for one in named)

    def jitter_share(self) -> float:
        """Return the share of the job's time that steps wait for ranks which are not named."""
        on_gpus = bool(self.measured.timeline.ranks[0].info.cuda_gpus)
        lost_s = all_s = 0.0
        for split, _ in self.works():
            assert split.work is not None
            times, stall_s = split.times, self.measured.stall_s(split.columns)
            found = delays.find_delays(split.work, stall_s, self.slowness_in(split))
            lost_s, all_s = lost_s + found.uneven_s, all_s + float(times.own_s.max())
            if times.waits_for_jitter(on_gpus=on_gpus) and not self.measured.has_pipeline:
                lost_s += max(times.unexplained_waiting_s(found), 0)
        return lost_s / max(all_s, 1e-9)

    def works(self) -> Iterator[tuple[Split, Work]]:
        """Yield the job's work after its warm-up, period by period, each step counted once."""
        stands_for = self.measured.timeline.stands_for
        for split in self.splits.values():
            if split and split.work and self.windows:
                settled = split.columns >= self.windows.columns[0]
                yield split, replace(split.work, weight=settled * stands_for[split.columns])

    def times_in(self, period: Period) -> RankTimes | None:
        """Return the ranks' times in a period, with the cost of each delay where that is known."""
        key = (period.columns.start, period.columns.stop)
        split = self.splits.get(key) or with_stages(
            self.measured, self.measured.split(period), self.stages
        )
        if split is None or split.work is None:
            return split.times if split else None
        stall_s = self.measured.stall_s(split.columns)
        found = delays.find_delays(split.work, stall_s, self.slowness_in(split))
        return replace(split.times, delays=found)

    def slowness_in(self, split: Split) -> dict[int, Slowness]:
        """Return when each straggler was slow, cut down to the columns of this split."""
        return {
            rank: replace(slowness, columns=slowness.columns[split.columns])
            for rank, slowness in self.slowness.items()
        }


def pace_of(job: Job) -> Pace:
    """Judge a job with all its steps, even those of an epoch that never ended."""
    job = lend_epochs(job)
    has_steps = any(len(rank.tables["steps"]["epoch"]) for rank in job.ranks.values())
    timeline = build_timeline(job, by_epoch=job.status == schema.FINISHED or not has_steps)
    epochs = epoch_periods(timeline) if timeline.epochs else None
    layout = gather_facts(job, timeline, epochs or [], take_inventory(job)).layout
    pipeline = find_pipeline(timeline.ranks, layout)
    return find_pace(measure_ranks(timeline, profiled_parts_s(timeline), pipeline), epochs)


def find_pace(measured: Measured, epochs: Sequence[Period] | None) -> Pace:
    """Find a job's stragglers and blind spots. `epochs` is None for a job that has only steps."""
    timeline = measured.timeline
    if epochs is None:
        usable = np.flatnonzero(timeline.lacks(UNUSABLE))
        epochs = [steps_period(timeline, usable)] if len(usable) else []
    splits = {(p.columns.start, p.columns.stop): measured.split(p) for p in epochs}
    stages = weigh_stages(measured, splits)
    splits = {key: with_stages(measured, split, stages) for key, split in splits.items()}
    known = [split for split in splits.values() if split and split.work]
    windows = _windows(measured, known) if len(timeline.ranks) > 1 else None
    if windows is None:
        several = timeline.ranks[0].info.world_size > 1
        return Pace(measured, splits, None, [], {}, [_why_unknown(measured)] if several else [])
    found = stragglers.find_stragglers(windows.work_s, windows.length_s, windows.steps)
    if stages:
        found = _without_whole_stages(found, stages, len(windows.firsts))
    if untimed := [split for split in known if split.assumed_s is not None]:
        # Only the profiled steps are evidence for a lead that was laid over all steps.
        evidence = {one.rank: one for one in measured.window_stragglers}
        found = [replace(evidence.get(one.rank, one), during=one.during) for one in found]
    unseen = list(_blind_spots(measured, windows, untimed, found))
    felt = _felt_share(measured) if found and not stages else 1.0
    slowness = _slowness(measured, windows, found, felt)
    return Pace(measured, splits, windows, found, slowness, unseen, felt is None, stages)


def _without_whole_stages(found: list[Straggler], stages: Stages, windows: int) -> list[Straggler]:
    """Leave out the ranks of a stage that leads as a whole and throughout: it has more to do."""
    is_cleared = np.ones(len(stages.of_rank), dtype=bool)
    is_cleared[[one.rank for one in found if one.windows == windows]] = False
    return [one for one in found if is_cleared[stages.of_rank == stages.of_rank[one.rank]].any()]


def _judged_columns(timeline: Timeline, splits: Sequence[Split]) -> Integers:
    """Return the steps that all ranks took, after their warm-up."""
    columns: Integers = np.concatenate([split.columns for split in splits])
    if not timeline.steps[columns].any():
        columns = columns[timeline.net_ns[:, columns].all(axis=0)]
        return columns[1:] if len(columns) > 1 else columns
    columns = columns[timeline.on_all_ranks[columns]]
    if len(columns) < 2:
        return columns
    settled = first_settled(timeline.longest_ns[columns])
    return columns[max(min(settled, len(columns) // _WARM_UP_ONE_IN), 1) :]


def _windows(measured: Measured, splits: Sequence[Split]) -> StepWindows | None:
    """Sum each rank's work over windows of the judged steps. Returns None if there are none."""
    timeline = measured.timeline
    if not splits or not len(columns := _judged_columns(timeline, splits)):
        return None
    weight = timeline.stands_for[columns]
    wanted = stragglers.first_of_each_window(round(weight.sum()))
    firsts = np.unique(
        np.cumsum(weight).searchsorted(wanted, side="right").clip(max=len(weight) - 1)
    )
    window_of = np.full(timeline.columns, -1)
    window_of[columns] = firsts.searchsorted(np.arange(len(columns)), side="right") - 1
    work_s = np.zeros((len(timeline.ranks), len(firsts)))
    named = [one.rank for one in measured.window_stragglers]
    for split in splits:
        own = window_of[split.columns]
        if split.work is None or not len(chosen := np.flatnonzero(own >= 0)):
            continue
        at, starts = np.unique(own[chosen], return_index=True)
        own_s, stands_for = split.work.comparable_s, timeline.stands_for[split.columns[chosen]]
        for rows in row_blocks(own_s):
            counted_s = columns_of(own_s[rows], chosen) * stands_for
            work_s[rows, at] += np.add.reduceat(counted_s, starts, axis=1)
        if split.assumed_s is not None:
            # Differences that the profiled steps do not bear out would seem to recur in every step.
            # A straggler's are borne out, and serial work has been set aside already.
            rest = np.delete(np.arange(len(work_s)), [*named, *split.work.serial_ranks])
            if len(rest):
                assumed_s = -beyond_stage(-split.assumed_s, measured.places)[rest]
                chance_s = assumed_s - np.median(assumed_s)
                work_s[np.ix_(rest, at)] += np.outer(chance_s, np.add.reduceat(stands_for, starts))
    length_s = np.add.reduceat(timeline.longest_ns[columns] * weight, firsts) / 1e9
    steps = np.add.reduceat(weight, firsts)
    return StepWindows(columns, firsts, np.maximum(length_s, 1e-9), work_s, steps)


def _slowness(
    measured: Measured, windows: StepWindows, found: Sequence[Straggler], felt: float | None
) -> dict[int, Slowness]:
    """Return when each straggler was slow and how much of it counts, by its timeline position."""
    timeline, steps = measured.timeline, windows.steps
    is_step = timeline.steps > 0
    calm = np.ones(len(steps), dtype=bool)
    for one in found:
        calm[one.during] = False
    slowness = {}
    for one in found:
        columns = np.zeros(timeline.columns, dtype=bool)
        columns[windows.columns_of(one.during)] = True
        most_s = np.inf
        # Peers hide part of their waiting, and the profile may not have seen how much.
        if measured.in_background and steps[calm].sum() >= _LEAST_OTHER_STEPS:
            then_s, else_s = (
                windows.length_s[at].sum() / steps[at].sum() for at in (one.during, calm)
            )
            most_s = max(then_s - else_s, 0)
        if is_step.any():
            columns &= is_step
        on_host = _idles(measured, one.rank)
        slowness[one.rank] = Slowness(columns, most_s, 1.0 if felt is None else felt, on_host)
    return slowness


def _idles(measured: Measured, rank: int) -> bool:
    """Whether a rank led in the profiled steps more by its GPU's idle time than by its kernels."""
    window, named = measured.window, [one.rank for one in measured.window_stragglers]
    if not (window and rank in named and measured.timeline.ranks[rank].info.cuda_gpus):
        return False
    lead_s = beyond_stage(window.rest_s, measured.places)
    lead_s = lead_s - beyond_stage(window.compute_s, measured.places)
    return bool(lead_s[rank] > np.median(np.delete(lead_s, named)))


def _felt_share(measured: Measured) -> float | None:
    """Return the share of a straggler's extra work that lengthens a step. None if it is unknown."""
    window, named = measured.window, [one.rank for one in measured.window_stragglers]
    has_stages = measured.has_pipeline
    if not (window and named):
        return None if has_stages else 1.0
    overlaps = window.overlap_s.sum() > _MOST_OVERLAP * window.exposed_s.sum()
    if not has_stages:
        return felt_beside_transfers(window, named) if overlaps else 1.0
    if overlaps or not (programs := profiled_programs(measured.timeline)):
        return None
    work_s = window.compute_s + window.rest_s
    usual_s, usual_stall_s = (np.median(np.delete(s, named)) for s in (work_s, window.stall_s))
    replayed = felt_share(programs, {r: usual_s / work_s[r] for r in named})
    # A batch comes before the pipeline fills, so the wait for it is felt whole.
    extra_s = max((work_s[named] - usual_s).sum(), 1e-9)
    from_input = float(np.clip((window.stall_s[named] - usual_stall_s).sum() / extra_s, 0, 1))
    return None if replayed is None else from_input + (1 - from_input) * replayed


def _why_unknown(measured: Measured) -> str:
    """Return a sentence that says why the ranks' work cannot be compared."""
    timeline = measured.timeline
    if len(timeline.ranks) < 2:
        return "Only one rank left times, so ranks cannot be compared."
    if not timeline.lacks(UNUSABLE).any() and (measured.window or not timeline.epochs):
        return "No step outside the profile was recorded whole, so ranks cannot be compared."
    return (
        "Nothing shows how long each rank worked and how long it waited. Record with the profile "
        f"on, or with {TIMED}."
    )


def _blind_spots(
    measured: Measured, windows: StepWindows, untimed: Sequence[Split], found: Sequence[Straggler]
) -> Iterator[str]:
    """Yield the reasons why judging by the profile alone may have missed a slow rank."""
    timeline, window = measured.timeline, measured.comparable_window
    if not untimed or window is None or not len(window.lengths_s):
        return
    remedy = f"To judge every step, record with {TIMED}."
    longer = measured.inflation_s / max(window.step_s - measured.inflation_s, 1e-9)
    excused = {one.rank for one in stragglers_in(window, 0)}
    if (
        not found
        and not measured.window_stragglers
        and (by_chance := stragglers_in(window, measured.inflation_s))
    ):
        numbers = format_numbers(timeline.ranks[one.rank].number for one in by_chance)
        yield (
            f"The others waited for rank {numbers} in the {len(window.lengths_s)} profiled steps, "
            f"but the job's steps vary so much that this may be chance. {remedy}"
        )
    elif not found and (excused or longer > _MOST_INFLATION):
        numbers = format_numbers(timeline.ranks[rank].number for rank in excused)
        what = f"why the others waited for rank {numbers} in them" if excused else "a slow rank"
        yield (
            f"The profiled steps were {longer * 100:.0f} % longer than the usual step, which may "
            f"{'be' if excused else 'hide'} {what}. {remedy}"
        )
    columns = np.intersect1d(windows.columns, np.concatenate([s.columns for s in untimed]))
    columns = columns[timeline.flags[columns] & schema.STEP_FIRST == 0]
    # A step that is long on some ranks only, or for a batch, has its explanation.
    busy_s = timeline.busy_range_ns[0, columns] / 1e9
    longest_s = float(window.lengths_s.max())
    longer_steps = timeline.stands_for[columns] * (busy_s > (1 + LEAST_LEAD) * longest_s)
    extra_s = (busy_s - longest_s) @ longer_steps
    if extra_s > _UNSEEN_SHARE * windows.length_s.sum():
        steps = windows.steps.sum()
        yield (
            f"{longer_steps.sum():,.0f} of {steps:,.0f} steps took longer than any profiled "
            f"one, by {extra_s:.3g} s in all, and nothing shows on which rank. {remedy}"
        )
