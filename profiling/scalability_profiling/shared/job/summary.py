"""Everything that MLflow and the report say about one job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.attempt import AttemptAccount, account_for_attempt
from scalability_profiling.shared.job.cards import find_cards
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.facts import JobFacts, gather_facts, work_cautions
from scalability_profiling.shared.job.holding import Lateness
from scalability_profiling.shared.job.info import RankInfo
from scalability_profiling.shared.job.lent_epochs import lend_epochs
from scalability_profiling.shared.job.machines import Machines, describe_machines
from scalability_profiling.shared.job.memory import Memory, gather_memory
from scalability_profiling.shared.job.pace import TIMED, find_pace
from scalability_profiling.shared.job.periods import (
    Period,
    block_periods,
    epoch_periods,
    settled_period,
)
from scalability_profiling.shared.job.pipeline import Pipeline, find_pipeline
from scalability_profiling.shared.job.profiled import profiled_parts_s
from scalability_profiling.shared.job.readings import average_readings, take_inventory
from scalability_profiling.shared.job.shares import RankTimes, measure_ranks
from scalability_profiling.shared.job.timeline import Timeline, build_timeline
from scalability_profiling.shared.job.traffic import Traffic, untimed
from scalability_profiling.shared.job.training import Training, gather_training
from scalability_profiling.shared.wording import named

#: The tables that no summary reads.
UNUSED_TABLES = ("operators",)
#: A brief summary has the same times, energy and warnings without these.
DETAIL_TABLES = ("collectives", "device_starts", "profiled_calls", "cpu_times", *UNUSED_TABLES)
#: Every loop leaves a small gap, which is not worth a row in the report. Gaps get one if together
#: they exceed both one part in so many of the training time, and this many nanoseconds.
_GAP_ONE_IN, _LEAST_GAP_NS = 100, 10**7


@dataclass(frozen=True)
class Profile:
    """A profiled step, in seconds, as the mean over ranks. The five parts add up to its length."""

    compute_only_s: float
    overlap_s: float
    exposed_comm_s: float
    exposed_memory_s: float
    idle_s: float

    @property
    def compute_s(self) -> float:
        return self.compute_only_s + self.overlap_s

    @property
    def computation_fraction(self) -> float | None:
        """Computation as a share of computation and exposed communication together."""
        busy_s = self.compute_s + self.exposed_comm_s
        return self.compute_s / busy_s if busy_s > 0 else None

    @property
    def computation_vs_other(self) -> float | None:
        """Computation as a share of the whole step."""
        span_s = self.compute_s + self.exposed_comm_s + self.exposed_memory_s + self.idle_s
        return self.compute_s / span_s if span_s > 0 else None


@dataclass(frozen=True)
class Section:
    """A named section on the rank that spent longest in it."""

    name: str
    calls: int
    total_s: float


@dataclass(frozen=True)
class JobSummary:
    """A job's facts, times, readings and warnings, worked out from all its ranks."""

    facts: JobFacts
    training: Training
    memory: Memory
    has_epochs: bool
    #: Epochs, warm-up included; without epochs, blocks of steps.
    periods: list[Period]
    #: When each period ended, in milliseconds since 1970.
    ended_ms: list[int]
    #: With one epoch or none: the time once steps had settled, and the steps before that.
    settled: Period | None
    warmup_steps: int | None
    sections: list[Section]
    profile: Profile | None
    profile_reason: str | None
    energy_reason: str | None
    warnings: list[str]
    traffic: list[Traffic]
    lateness: Lateness | None
    #: Why there is no traffic, or why it was not timed.
    collectives_reason: str | None
    machines: Machines
    account: AttemptAccount = field(compare=False)
    #: By a period's columns.
    rank_times: dict[tuple[int, int], RankTimes | None] = field(compare=False)
    #: Why a cause of lost time may have been missed, and what would show it. Whole sentences.
    doubts: list[str] = field(default_factory=list)
    pipeline: Pipeline | None = None

    def times_in(self, period: Period) -> RankTimes | None:
        return self.rank_times.get((period.columns.start, period.columns.stop))


def summarise_job(job: Job, *, brief: bool = False) -> JobSummary:
    """Work out a job's summary from its raw measurements.

    `brief` leaves out machines, delays and, unless calls were timed, each rank's part.
    """
    job = lend_epochs(job)
    timeline = build_timeline(job)
    inventory = take_inventory(job)
    has_epochs = bool(timeline.epochs)
    if has_epochs:
        periods = epoch_periods(timeline)
    else:
        periods = block_periods(timeline, complete=job.has_ended)
    readings = average_readings(timeline, [period.columns for period in periods], inventory)
    periods = [replace(p, readings=found) for p, found in zip(periods, readings, strict=True)]
    after_warm_up = settled_period(timeline) if len(timeline.epochs) < 2 else None
    settled, warmup_steps = after_warm_up or (None, None)
    if settled is not None:
        (found,) = average_readings(timeline, [settled.columns], inventory)
        settled = replace(settled, readings=found)
    if job.is_from_traces or job.info.no_loader:  # Traces do not show the loader.
        periods = [replace(p, fetch_s=None, data_loading_s=None) for p in periods]
        settled = settled and replace(settled, fetch_s=None, data_loading_s=None)
    parts_s = profiled_parts_s(timeline)
    profile = None if parts_s is None else Profile(*parts_s.mean(axis=0).tolist())
    started_ms = timeline.ranks[0].info.started_ms
    has_energy = any("power_w" in period.readings for period in periods)
    facts = gather_facts(job, timeline, periods, inventory)
    measured = measure_ranks(timeline, parts_s, find_pipeline(timeline.ranks, facts.layout))
    counted = [settled] if settled else periods[1:]
    steady = slice((counted or periods)[0].columns.start if periods else 0, timeline.columns)
    # Blocks of steps only serve MLflow's charts.
    shown = [*(periods if has_epochs or brief else []), *([settled] if settled else [])]
    if brief:
        splits = map(measured.split, shown if measured.holding.held_ns is not None else [])
        times, doubts = [split.times if split else None for split in splits], []
    else:
        pace = find_pace(measured, periods if has_epochs else None)
        times, doubts = [pace.times_in(period) for period in shown], pace.blind_spots + pace.limits
        for index in range(1, len(periods) if has_epochs else 0):
            # An epoch without a sampled step is taken to be like the last that had one.
            if times[index] is None and timeline.is_merged[periods[index].columns].any():
                times[index] = times[index - 1]
    return JobSummary(
        facts=facts,
        training=gather_training(job, facts),
        memory=gather_memory(job),
        has_epochs=has_epochs,
        periods=periods,
        ended_ms=[
            started_ms + int(timeline.end_ns[0, p.columns.stop - 1]) // 10**6 for p in periods
        ],
        settled=settled,
        warmup_steps=warmup_steps,
        sections=_sections(job, timeline),
        profile=profile,
        profile_reason=None if profile else _commonest(job, lambda info: info.profile_reason),
        energy_reason=None if has_energy else _commonest(job, lambda info: info.energy_reason),
        warnings=[
            *_warnings(job, timeline, None if facts.independent else profile),
            *_cautions(counted, timeline),
            *work_cautions(job, facts),
        ],
        traffic=measured.traffic,
        lateness=measured.lateness,
        collectives_reason=_why_no_timing(job, measured.traffic),
        machines=describe_machines(timeline, steady) if periods and not brief else Machines(),
        account=account_for_attempt(job, timeline, facts),
        rank_times={
            (period.columns.start, period.columns.stop): own
            for period, own in zip(shown, times, strict=False)
        },
        doubts=doubts,
        pipeline=measured.pipeline,
    )


def _profiles_communication(job: Job) -> bool:
    windows = (rank.info.profile for rank in job.ranks.values())
    return any(window and window.overlap_ns + window.exposed_comm_ns for window in windows)


def _sections(job: Job, timeline: Timeline) -> list[Section]:
    """Return the named sections and the time between epochs or loops, the longest first."""
    longest: dict[str, Section] = {}
    gaps_ns, training_ns = timeline.between_ns, timeline.net_ns.sum(axis=1).max()
    if gaps_ns.sum() > max(training_ns / _GAP_ONE_IN, _LEAST_GAP_NS) and not job.is_from_traces:
        name = "between epochs" if timeline.epochs else "between loops"
        longest[name] = Section(name, len(gaps_ns), float(gaps_ns.sum() / 1e9))
    for rank in job.ranks.values():
        table = rank.tables["pauses"]
        is_section = table["kind"] != schema.PAUSE_RECORDER
        if not is_section.any():
            continue
        names, which = np.unique(table["name"][is_section], return_inverse=True)
        totals_s = np.bincount(which, (table["end_ns"] - table["start_ns"])[is_section] / 1e9)
        for name, calls, total_s in zip(names, np.bincount(which), totals_s, strict=True):
            if name not in longest or total_s > longest[name].total_s:
                longest[name] = Section(name, int(calls), float(total_s))
    return sorted(longest.values(), key=lambda section: -section.total_s)


def _commonest(job: Job, reason_of: Callable[[RankInfo], str | None]) -> str:
    """Return the reason that most ranks give."""
    reasons = Counter(filter(None, (reason_of(rank.info) for rank in job.ranks.values())))
    return reasons.most_common(1)[0][0] if reasons else "the job recorded nothing about it"


def _why_no_timing(job: Job, traffic: list[Traffic]) -> str | None:
    """Return why collectives are missing or were not timed, as part of a sentence, or None."""
    if job.world_size == 1:
        return None
    if not traffic:
        return job.info.collectives_reason
    if not (operations := untimed(traffic)):
        return None
    if job.info.time_devices or any(one.time_s is not None for one in traffic):
        reason = f"too many calls of {', '.join(operations)} could not be timed on the GPU"
    else:
        reason = f"on a GPU they are timed in every step only with {TIMED}"
    if not job.info.profile:
        return reason
    # Only a recording that says how it timed calls also kept those of its profile.
    has_calls = job.info.time_devices is not None
    kept = "bandwidth, waiting and lateness come" if has_calls else "waiting comes"
    return f"{reason}, so {kept} from the profiled steps"


def _cautions(periods: list[Period], timeline: Timeline) -> list[str]:
    """Return sentences on why the periods' times or energy deserve less trust than usual."""
    cautions = list(dict.fromkeys(period.caution for period in periods if period.caution))
    if doubted := max(
        (period.readings.get("doubted_counters", 0) for period in periods), default=0
    ):
        cautions.append(
            f"The energy counter of {doubted} AMD GPU(s) disagrees with their power readings, so "
            "energy comes from the power."
        )
    cautions += find_cards(timeline.ranks).cautions()
    nodes = len({rank.info.host for rank in timeline.ranks})
    metered = min((period.readings.get("cpu_nodes", nodes) for period in periods), default=nodes)
    if metered < nodes:
        cautions.append(f"CPU energy is scaled up from {metered} of {nodes} nodes.")
    return cautions


def _warnings(job: Job, timeline: Timeline, profile: Profile | None) -> list[str]:
    """Return sentences on what the recording lacks, followed by the ranks' own notes."""
    warnings = list(timeline.warnings)
    if profile and job.world_size > 1 and not _profiles_communication(job):
        advice = (
            " With gradient accumulation, pass --profile-steps N or profile=N, with twice the "
            "cycle's length."
        )
        warnings.append(
            "The profiled steps held no communication, so they cannot show what it costs."
            + ("" if job.is_from_traces else advice)
        )
    if timeline.is_merged.any():
        single = timeline.steps[~timeline.is_merged].sum()
        warnings.append(
            f"Times and totals cover all {timeline.steps.sum():,} steps. Their split into causes "
            f"comes from the {single:,} that were kept singly."
        )
    timed = {rank.number for rank in timeline.ranks}
    if silent := [number for number in range(job.world_size) if number not in timed]:
        advice = " If nodes do not share the spool, run `scalability sync` on each."
        warnings.append(
            f"{named(silent).capitalize()} of {job.world_size} left no times, so the slowest rank "
            "may be missing." + ("" if job.is_from_traces else advice)
        )
    if damaged := [number for number, rank in job.ranks.items() if rank.info.gaps]:
        warnings.append(f"Records of {named(damaged)} are damaged; what they touch is left out.")
    profiled = [number for number, rank in job.ranks.items() if rank.info.profile]
    if 0 < len(profiled) < job.world_size:
        warnings.append(
            f"Only {named(profiled)} of {job.world_size} took a profile, so the "
            "computation fraction is not the whole job's."
        )
    # Notes that differ only in their figures are one matter, told by the first rank.
    matters: dict[str, tuple[str, list[int]]] = {}
    for number, rank in job.ranks.items():
        for note in rank.info.notes:
            matter = "".join(character for character in note if not character.isdigit())
            matters.setdefault(matter, (note, []))[1].append(number)
    for note, numbers in matters.values():
        everyone = len(numbers) >= job.world_size
        warnings.append(note if everyone else f"{named(numbers).capitalize()}: {note}")
    return warnings
