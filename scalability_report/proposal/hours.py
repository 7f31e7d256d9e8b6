"""The time of one planned run: start-up, training, validation and checkpoints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import Literal

from scalability_profiling.shared.job.accounting import Purpose, purpose_of
from scalability_profiling.shared.wording import duration, number
from scalability_report.analysis.allocation import planned_amount
from scalability_report.analysis.certainty import ROUNDING
from scalability_report.analysis.request import Request
from scalability_report.analysis.restarts import periods_behind
from scalability_report.analysis.scaling import Point
from scalability_report.analysis.steady import SteadyRun
from scalability_report.analysis.targets import holds_validation
from scalability_report.analysis.wall import wall_of
from scalability_report.model import Basis, Run
from scalability_report.proposal.plan_file import Kind, Recurring
from scalability_report.proposal.sizing import Sizing

#: Where a time comes from: this size's runs, another size's, or the plan. A time that is
#: "included" lies within the time to target already.
Origin = Literal["measured", "other_size", "stated", "included"]

_UNITS: tuple[Basis, ...] = ("epoch", "step", "sample", "token")


@dataclass(frozen=True)
class Overhead:
    """What a run spends beside training: so many times so many seconds."""

    #: None if the source gives only a share of the training time. `each_s` is then all of it.
    times: int | None
    each_s: float
    origin: Origin
    #: Whether it happens once an epoch only because nothing says how often it does.
    assumes_interval: bool = False

    @property
    def total_s(self) -> float:
        return self.each_s * (1 if self.times is None else self.times)


@dataclass(frozen=True)
class RunTime:
    """The parts of one run's time. None means neither measured nor stated, and so left out."""

    #: The run's work, in the basis of the series that times it.
    periods: float
    training_s: float
    startup: Overhead | None
    validation: Overhead | None
    checkpoint: Overhead | None
    #: The jobs that the run needs under its time limit.
    jobs: int
    #: What was taken out of a time to target, since the plan states those parts itself.
    replaced_s: float = 0

    @property
    def lacks_checkpoints(self) -> bool:
        """Whether the run takes several jobs, and has too few checkpoints to carry it over."""
        saves = self.checkpoint
        if self.jobs == 1 or (saves and saves.origin == "included"):
            return False
        return not (saves and saves.total_s and (saves.times or self.jobs) >= self.jobs - 1)

    @property
    def overheads(self) -> dict[str, Overhead | None]:
        return {
            "start-up": self.startup,
            "validation": self.validation,
            "checkpoints": self.checkpoint,
        }

    @property
    def hours(self) -> float:
        return (self.training_s + sum(o.total_s for o in self.overheads.values() if o)) / 3600


def time_run(kind: Kind, sizing: Sizing) -> RunTime:
    """Return the time of one run. Raises InputError if the plan asks for what is not known."""
    periods = _periods(kind.unit, kind.amount, sizing)
    if periods is None:
        keys = [f"{unit}s" for unit in _UNITS if _periods(unit, 1, sizing)]
        keys += ["to_target = true"] if sizing.series.judged.basis == "run" else []
        remedy = f"Give the work as {' or '.join(keys)}." if keys else "They state only FLOP/s."
        kind.table.fail(
            kind.work_key,
            f"the runs of {sizing.series.label} do not show how long {kind.work_key} take at this "
            f"size. {remedy}",
        )
    training_s = periods * sizing.size.time_s
    stated: dict[Purpose, Recurring] = {
        "validation": kind.validation,
        "checkpoint": kind.checkpoint,
    }
    seen = {
        purpose: _in_target(kind, purpose, own, sizing)
        if kind.to_target
        else _as_measured(kind, purpose, sizing)
        for purpose, own in stated.items()
    }
    replaced_s = sum(one.total_s for one in seen.values() if one) if kind.to_target else 0
    training_s -= replaced_s
    epochs = _epochs(kind, sizing)
    validation, checkpoint = (
        _recurring(kind, purpose, own, seen[purpose], training_s, epochs)
        for purpose, own in stated.items()
    )
    busy_s = training_s + sum(one.total_s for one in (validation, checkpoint) if one)
    startup_s, origin = _startup_s(kind, sizing)
    jobs = 1
    if kind.time_limit_s:
        useful_s = kind.time_limit_s - (startup_s or 0)
        if useful_s <= 0:
            kind.table.fail(
                "time_limit", f"start-up alone takes {number(startup_s)} s. Give a longer limit."
            )
        jobs = max(_round_up(busy_s / useful_s), 1)
        if jobs > 1:
            _check_progress(kind, training_s, busy_s, useful_s)
    startup = None if startup_s is None else Overhead(jobs, startup_s, origin)
    return RunTime(periods, training_s, startup, validation, checkpoint, jobs, replaced_s)


def _epochs(kind: Kind, sizing: Sizing) -> float | None:
    """Return the epochs of a run, if the plan counts them or a table's rows did."""
    if kind.unit == "epoch":
        return kind.amount
    point = sizing.series.measured_at(sizing.world_size)
    counts = []
    for steady in point.runs if point and kind.to_target else ():
        if steady.run.source == "table" and (time_s := steady.run.quality.time_to_target_s):
            ends_s = accumulate(epoch.time_s for epoch in steady.run.epochs)
            counts.append(sum(end_s <= time_s * (1 + ROUNDING) for end_s in ends_s))
    return fmean(counts) if counts and all(counts) else None


def _check_progress(kind: Kind, training_s: float, busy_s: float, useful_s: float) -> None:
    """Raise InputError if each job would end before it has written its first checkpoint."""
    stated = kind.checkpoint
    interval_s = stated.every_s or (stated.every or 0) / kind.amount * training_s
    # Validation and the checkpoint itself take their share of the job too.
    needed_s = interval_s * busy_s / training_s
    if needed_s > useful_s * (1 + ROUNDING):
        kind.table.fail(
            "checkpoint_every",
            f"a job needs {duration(needed_s)} to get to its first checkpoint, and time_limit "
            f"leaves it {duration(useful_s)}, so the run would never get on. Give a shorter "
            "interval.",
        )


def _round_up(value: float) -> int:
    return math.ceil(value - min(value * ROUNDING, 0.5))


def _round_down(value: float) -> int:
    return math.floor(value + min(value * ROUNDING, 0.5))


def _periods(unit: Basis, amount: float, sizing: Sizing) -> float | None:
    """Return the work in the basis of the series that times it, if the runs tell how much it is."""
    series, size = sizing.timed, sizing.size
    if unit == series.basis:
        return amount
    if series.basis == "run":
        return None
    points = [size] if isinstance(size, Point) else series.curve
    if unit == "step":  # At a size that was not run, only a constant number of steps is known.
        steps = {point.runs[0].steps for point in points}
        return amount / each if len(steps) == 1 and (each := steps.pop()) else None
    if unit == "epoch":
        datasets = {point.runs[0].run.facts.dataset_size for point in points}
        dataset = datasets.pop() if len(datasets) == 1 else None
        return _periods("sample", amount * dataset, sizing) if dataset else None
    request = Request(samples=amount) if unit == "sample" else Request(tokens=amount)
    return planned_amount(series, size, request)


def _origin(point: Point, sizing: Sizing) -> Origin:
    return "measured" if point.world_size == sizing.world_size else "other_size"


def _startup_s(kind: Kind, sizing: Sizing) -> tuple[float | None, Origin]:
    """Return one start's seconds: as stated, or else as measured at the nearest size."""
    if kind.startup_s is None:
        for point in sizing.points_by_nearness:
            known = [
                wall.startup / steady.run.attempts
                for steady in point.runs
                if (wall := steady.run.wall) and wall.startup is not None
            ]
            if known:
                return fmean(known), _origin(point, sizing)
    return kind.startup_s, "stated"


def warmup_s(sizing: Sizing) -> float | None:
    """Return what the first steps took beyond their steady time, at the nearest measured size."""
    point = sizing.points_by_nearness[0]
    wall, jobs = wall_of(point), fmean(steady.run.attempts for steady in point.runs)
    return wall.warmup / jobs if wall and wall.warmup else None


def _in_target(kind: Kind, purpose: Purpose, stated: Recurring, sizing: Sizing) -> Overhead | None:
    """Return the validations or checkpoints that the time to target holds, if it holds any.

    They are only timed if the plan states its own, which take their place.
    """
    point = sizing.points_by_nearness[0]
    runs = [steady.run for steady in point.runs]
    timed = [one for run in runs if (one := _share_of(run, purpose, sizing.size.time_s))]
    is_held = purpose == "validation" and all(map(holds_validation, runs))
    if not (timed or is_held):
        return None
    if not stated.is_stated:
        return Overhead(0, 0.0, "included")
    if not timed:
        kind.table.fail(
            f"{purpose}_every" if stated.each_s is None else f"{purpose}_s",
            "the time to target includes validation already, and the source does not say how "
            "much, so it cannot be replaced. Remove validation_s and validation_every.",
        )
    mean = _mean_overhead(timed, _origin(point, sizing))
    if mean.times is None:
        return mean
    # Rounding the calls up must not take more out of the time to target than they took.
    times = max(round(fmean(calls for calls, _ in timed)), 1)
    return replace(mean, times=times, each_s=min(mean.each_s, fmean(s for _, s in timed)))


def _share_of(run: Run, purpose: Purpose, time_s: float) -> tuple[float, float] | None:
    """Return the calls and seconds for this purpose in so long a stretch of the run, if timed."""
    wall = run.wall
    if not (wall and wall.training and (spent_s := getattr(wall, purpose))):
        return None
    share = time_s / (wall.total_s - (wall.startup or 0) - (wall.other or 0))
    calls = sum(section.calls for section in run.sections if purpose_of(section.name) == purpose)
    return calls * share, spent_s * share


def _mean_overhead(runs: Sequence[tuple[float, float]], origin: Origin) -> Overhead:
    """Return the mean of some runs' calls and seconds. Calls of 0 were not counted."""
    calls, total_s = (fmean(values) for values in zip(*runs, strict=True))
    if all(own_calls for own_calls, _ in runs):
        return Overhead(_round_up(calls), total_s / calls, origin)
    return Overhead(None, total_s, origin)


def _recurring(
    kind: Kind,
    purpose: Purpose,
    stated: Recurring,
    seen: Overhead | None,
    training_s: float,
    epochs: float | None,
) -> Overhead | None:
    """Return a run's validations or checkpoints. What the plan states replaces what was seen."""
    if not stated.is_stated:
        return seen
    if stated.each_s == 0:
        return Overhead(0, 0.0, "stated")
    counted = seen if seen and seen.times else None
    origin: Origin = "stated"
    if (each_s := stated.each_s) is None:
        if counted is None:
            kind.table.fail(
                f"{purpose}_every", f"no single {purpose} was timed, so give {purpose}_s too."
            )
        each_s, origin = counted.each_s, counted.origin
    if stated.every_s:
        return Overhead(_round_down(training_s / stated.every_s), each_s, origin)
    if stated.every and not kind.to_target:
        return Overhead(_round_down(kind.amount / stated.every), each_s, origin)
    if counted and not stated.every:
        return Overhead(counted.times, each_s, origin)
    if epochs is None or stated.every:
        in_work = "" if kind.to_target else f"a number of {kind.work_key}, or "
        remedy = f'give the interval as {in_work}a time such as "30 min".'
        kind.table.fail(f"{purpose}_every", remedy)
    return Overhead(_round_up(epochs), each_s, origin, assumes_interval=True)


def _as_measured(kind: Kind, purpose: Purpose, sizing: Sizing) -> Overhead | None:
    """Return what the planned run would spend if it did as the nearest measured runs did."""
    for point in sizing.points_by_nearness:
        timed = sizing.timed.measured_at(point.world_size)
        periods = timed and _periods(kind.unit, kind.amount, replace(sizing, size=timed))
        if not (timed and periods):
            continue
        scaled = [one for steady in point.runs if (one := _scaled(steady, purpose, periods))]
        if scaled:
            return _mean_overhead(scaled, _origin(point, sizing))
    return None


def _scaled(steady: SteadyRun, purpose: Purpose, periods: float) -> tuple[float, float] | None:
    """Return a run's calls and seconds for this purpose, had it done so many epochs or steps.

    The calls are 0 if the source does not count them.
    """
    run = steady.run
    sections = [section for section in run.sections if purpose_of(section.name) == purpose]
    calls, total_s = sum(s.calls for s in sections), sum(s.total_s for s in sections)
    if run.wall and run.wall.training:  # Its parts count nested and background sections rightly.
        total_s = getattr(run.wall, purpose) or 0
    done = periods_behind(steady, purpose, calls)
    if not (total_s and done):
        return None
    # A single call is a final test or save, unless the run had only one epoch to make it in.
    if calls == 1 and not (run.basis == "epoch" and len(run.epochs) == 1):
        return 1, total_s
    return calls * periods / done, total_s * periods / done
