"""Where a point's time went, what it lost against the ideal, and the efficiency factors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from scalability_report.analysis.pipelines import bubble_of
from scalability_report.analysis.scaling import Point, Series
from scalability_report.model import Measurement

CATEGORIES = ("compute", "communication", "waiting", "data_loading", "other")
SHOWN_CATEGORIES = ("compute", "communication", "bubble", "waiting", "data_loading", "other")

#: Seconds by category. A category that was not measured is None, and its time is in "other".
Parts = dict[str, float | None]


@dataclass(frozen=True)
class Factors:
    """A point's efficiency factors, as the POP methodology defines them.

    They rest on useful time, which is all that a rank does outside communication and waiting.
    """

    load_balance: float | None
    communication_efficiency: float | None
    computation_scaling: float | None
    #: The Karp–Flatt metric: the serial share of the work that would explain the speedup.
    serial_fraction: float | None


def label_of(category: str) -> str:
    """Return a breakdown category's name as it is shown to readers."""
    return category.replace("_", " ")


def breakdown_of(point: Point) -> Parts | None:
    """Return the point's time by category, or None if no run has its ranks' times.

    The parts add up to the point's time.
    """
    runs = [
        own
        for steady in point.runs
        if (own := [parts for m in steady.counted if (parts := _parts(m)) is not None])
    ]
    if not runs:
        return None
    mean = _mean([_mean(own) for own in runs])
    scale = point.time_s / _total(mean)
    return _with_remainder(
        {name: value and value * scale for name, value in mean.items()}, point.time_s
    )


def sources_of(point: Point) -> dict[str, str | None] | None:
    """Return how compute and communication were measured, in the least detailed of the runs."""
    times = [m.ranks for steady in point.runs for m in steady.counted if m.ranks]
    if not times:
        return None
    if any(one.exposed_s is None for one in times):
        return {"compute": None, "communication": None}
    exposed = {one.exposed_from for one in times}
    return {
        "compute": "steps" if any(one.compute_s is None for one in times) else "profile",
        "communication": next((n for n in ("profile", "collectives") if n in exposed), None),
    }


def loss_of(series: Series, point: Point) -> Parts | None:
    """Return the seconds that the point loses in each category, against the scaled baseline.

    The parts add up to the point's time less its ideal time. None if either has no breakdown.
    """
    own, base = breakdown_of(point), breakdown_of(series.baseline)
    if own is None or base is None or series.no_speedup:
        return None
    scale, loss = point.ideal_time_s / series.baseline.time_s, Parts()
    for name in CATEGORIES:
        now, then = own[name], base[name]
        loss[name] = None if now is None or then is None else now - then * scale
    return _with_remainder(loss, point.time_s - point.ideal_time_s)


def shown_breakdown(point: Point) -> Parts | None:
    """Return `breakdown_of` as documents show it, with a pipeline's bubble apart from waiting."""
    return _with_bubble(breakdown_of(point), _bubble_s(point))


def shown_loss(series: Series, point: Point) -> Parts | None:
    """Return `loss_of` as documents show it, with a pipeline's bubble apart from waiting."""
    own_s, base_s = _bubble_s(point), _bubble_s(series.baseline)
    if own_s is None and base_s is None:
        return loss_of(series, point)
    ideal_s = (base_s or 0) * point.ideal_time_s / series.baseline.time_s
    return _with_bubble(loss_of(series, point), (own_s or 0) - ideal_s)


def _bubble_s(point: Point) -> float | None:
    bubble = bubble_of(point)
    waiting_s = (breakdown_of(point) or {}).get("waiting") if bubble else None
    return None if bubble is None or waiting_s is None else min(bubble.measured_s, waiting_s)


def _with_bubble(parts: Parts | None, bubble_s: float | None) -> Parts | None:
    if parts is None or bubble_s is None or parts["waiting"] is None:
        return parts
    split = {**parts, "waiting": parts["waiting"] - bubble_s, "bubble": bubble_s}
    return {name: split[name] for name in SHOWN_CATEGORIES}


def factors_of(series: Series, point: Point) -> Factors:
    """Return the point's efficiency factors, with None for those that cannot be worked out."""
    own = _useful_shares(point)
    base = None if series.no_speedup else _useful_shares(series.baseline)
    more = 1 if series.no_speedup else point.world_size / series.baseline.world_size
    serial = None
    if more > 1 and series.law.scaling == "strong" and series.law.regular:
        serial = (1 / point.speedup - 1 / more) / (1 - 1 / more)
    if own is None:
        return Factors(None, None, None, serial)
    scaling = base and base[0] * point.ideal_time_s / (own[0] * point.time_s)
    return Factors(own[0] / own[1], own[1], scaling, serial)


def _parts(measurement: Measurement) -> Parts | None:
    """Return one measurement's seconds by category, as means over ranks."""
    times = measurement.ranks
    if times is None or not (times.steps or times.exposed_from):
        return None
    parts: Parts = dict.fromkeys(CATEGORIES)
    if measurement.data_loading_s is not None:
        parts["data_loading"] = float(times.data_loading_s.mean())
    if times.exposed_s is not None and times.exposed_transfer_s is not None:
        work_s = times.own_s - times.data_loading_s - times.exposed_s
        compute_s = work_s - times.between_steps_s if times.compute_s is None else times.compute_s
        early_s = times.own_s.max() - times.own_s
        parts["compute"] = float(np.minimum(compute_s, work_s).clip(0).mean())
        parts["communication"] = float(times.exposed_transfer_s.mean())
        parts["waiting"] = float(
            (times.exposed_s - times.exposed_transfer_s + early_s).clip(0).mean()
        )
    return _with_remainder(parts, measurement.time_s)


def _useful_shares(point: Point) -> tuple[float, float] | None:
    """Return the mean and the greatest useful time over ranks, as shares of the whole time."""
    shares = []
    for steady in point.runs:
        known = [m for m in steady.counted if m.ranks and m.ranks.exposed_s is not None]
        useful = [
            t.own_s - t.exposed_s for m in known if (t := m.ranks) and t.exposed_s is not None
        ]
        if useful and np.any(total := np.sum(useful, axis=0) / sum(m.time_s for m in known)):
            shares.append((float(total.mean()), float(total.max())))
    return (fmean(s[0] for s in shares), min(fmean(s[1] for s in shares), 1)) if shares else None


def _mean(several: Sequence[Parts]) -> Parts:
    """Return the mean of several breakdowns. A category that any lacks goes into "other"."""

    def of(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if len(known) == len(several) else None

    means = {name: of(parts[name] for parts in several) for name in CATEGORIES}
    return _with_remainder(means, fmean(map(_total, several)))


def _total(parts: Parts) -> float:
    return math.fsum(value or 0 for value in parts.values())


def _with_remainder(parts: Parts, total_s: float) -> Parts:
    """Return the parts with "other" set to whatever the rest leave of `total_s`."""
    rest_s = total_s - _total({**parts, "other": None})
    return {**parts, "other": rest_s if abs(rest_s) > 1e-12 * abs(total_s) else 0.0}
