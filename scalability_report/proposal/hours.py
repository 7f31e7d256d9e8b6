"""The time of one planned run: start-up, training, validation and checkpoints."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from scalability_profiling.shared.job.accounting import Purpose, purpose_of
from scalability_profiling.shared.wording import number
from scalability_report.analysis.allocation import planned_amount
from scalability_report.analysis.certainty import ROUNDING
from scalability_report.analysis.request import Request
from scalability_report.analysis.scaling import Point
from scalability_report.analysis.steady import SteadyRun
from scalability_report.analysis.wall import wall_of
from scalability_report.model import Basis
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
    validation = _recurring(kind, "validation", kind.validation, sizing, training_s)
    checkpoint = _recurring(kind, "checkpoint", kind.checkpoint, sizing, training_s)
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
    startup = None if startup_s is None else Overhead(jobs, startup_s, origin)
    return RunTime(periods, training_s, startup, validation, checkpoint, jobs)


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
            walls = (steady.run.wall for steady in point.runs)
            if known := [wall.startup for wall in walls if wall and wall.startup is not None]:
                return fmean(known), _origin(point, sizing)
    return kind.startup_s, "stated"


def warmup_s(sizing: Sizing) -> float | None:
    """Return what the first steps took beyond their steady time, at the nearest measured size."""
    wall = wall_of(sizing.points_by_nearness[0])
    return wall.warmup if wall else None


def _recurring(
    kind: Kind, purpose: Purpose, stated: Recurring, sizing: Sizing, training_s: float
) -> Overhead | None:
    """Return a run's validations or checkpoints. What the plan states replaces what was seen."""
    seen = _as_measured(kind, purpose, sizing)
    if kind.to_target and (purpose == "validation" or seen):
        return Overhead(0, 0.0, "included")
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
    if kind.unit != "epoch":
        in_work = "" if kind.to_target else f"a number of {kind.work_key}, or "
        remedy = f'give the interval as {in_work}a time such as "30 min".'
        kind.table.fail(f"{purpose}_every", remedy)
    return Overhead(_round_up(kind.amount), each_s, origin, assumes_interval=True)


def _as_measured(kind: Kind, purpose: Purpose, sizing: Sizing) -> Overhead | None:
    """Return what the planned run would spend if it did as the nearest measured runs did."""
    for point in sizing.points_by_nearness:
        timed = sizing.timed.at(point.world_size)
        periods = timed and _periods(kind.unit, kind.amount, replace(sizing, size=timed))
        if not (timed and periods):
            continue
        periods *= timed.time_s / point.time_s  # From a run to the target to epochs or steps.
        scaled = [one for steady in point.runs if (one := _scaled(steady, purpose, periods))]
        if scaled:
            calls, total_s = (fmean(values) for values in zip(*scaled, strict=True))
            if all(own_calls for own_calls, _ in scaled):
                return Overhead(_round_up(calls), total_s / calls, _origin(point, sizing))
            return Overhead(None, total_s, _origin(point, sizing))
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
    if run.basis == "epoch" and run.epochs:
        done = sum(epoch.completed for epoch in run.epochs)
    else:
        done = ((run.wall.training or 0) + (run.wall.lost or 0)) / steady.time_s if run.wall else 0
    if not (total_s and done):
        return None
    # A single call is a final test or save, unless the run had only one epoch to make it in.
    if calls == 1 and not (run.basis == "epoch" and len(run.epochs) == 1):
        return 1, total_s
    return calls * periods / done, total_s * periods / done
