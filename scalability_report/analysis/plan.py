"""Forecasts, advice and allocation for a whole study, with what to beware of in them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import counted, listing
from scalability_report.analysis.advice import Advice, Rival, advise, batch_growth, find_rival
from scalability_report.analysis.allocation import (
    Allocation,
    allocate,
    countable_units,
    footprint,
    is_uneven,
    planned_amount,
)
from scalability_report.analysis.cautions import NO_SPEEDUP
from scalability_report.analysis.forecast import Forecast, forecast_series
from scalability_report.analysis.layouts import BEST
from scalability_report.analysis.request import Request
from scalability_report.analysis.restarts import restart_remarks
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Series
from scalability_report.analysis.series import group_by
from scalability_report.analysis.wall import Checkpointing, advise_checkpoints
from scalability_report.model import RATES, Exclusion

#: The list of excluded runs gives a longer reason in full.
_MAX_REASON_LENGTH = 100


@dataclass(frozen=True)
class SeriesPlan:
    """The advice, forecasts and allocations for one series."""

    series: Series
    advice: Advice | None
    forecasts: tuple[Forecast, ...]
    allocations: tuple[Allocation, ...]
    #: A point of another series that beats the recommended size, if there is one.
    rival: Rival | None
    #: For each size that was tried and has no usable run, the reason.
    failed: dict[int, str]
    #: Whether it is just the one-worker baseline of other series.
    only_lends: bool
    #: For the recommended size or, without one, the largest.
    checkpoints: Checkpointing | None = None


@dataclass(frozen=True)
class Plan:
    """The advice, forecasts and allocations for a whole study, with their warnings."""

    request: Request
    #: One for each series that is shown, advised too or not shown, in that order.
    parts: tuple[SeriesPlan, ...]
    #: What could make the advice or the allocation wrong. The first page shows these.
    caveats: tuple[str, ...]
    forecast_warnings: tuple[str, ...]

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self.caveats, *self.forecast_warnings)

    @property
    def best(self) -> SeriesPlan | None:
        """The series with the fastest recommended size, where all of them do the same work."""
        advised = [part for part in self.parts if part.advice]
        if any(part.series.strategy == BEST for part in advised):
            return None  # The best layouts are the best of all strategies already.
        times_s = [
            (part.advice.recommended.time_s, index)
            for index, part in enumerate(advised)
            if part.advice and part.advice.recommended
        ]
        judged = [part.series.judged for part in advised]
        kinds = {(one.basis, one.workload, one.law.scaling) for one in judged}
        fixed = all(one.law.scaling == "strong" and one.law.regular for one in judged)
        return advised[min(times_s)[1]] if len(times_s) > 1 and len(kinds) == 1 and fixed else None


def make_plan(results: Results, request: Request) -> Plan:
    """Return the plan for a request. Raise InputError if no series knows its unit of work."""
    if request.has_work and not any(planned_amount(s, s.baseline, request) for s in results.series):
        raise InputError(f"These runs are {_timed_by(results.series[0], request)}.")
    lent = [series.baseline.runs for series in results.series if series.borrows_baseline]
    parts, caveats, doubts = [], [], []
    judged = [series.judged for series in results.series]
    for series in (*results.series, *results.advised_too, *results.unshown):
        only_lends = len(series.points) == 1 and any(series.points[0].runs is r for r in lent)
        forecasts, texts = forecast_series(series, () if only_lends else request.forecast)
        advice = advise(series, request.min_efficiency)
        chosen = advice.recommended if advice else None
        sized = series.at(chosen.world_size if chosen else 0) or series.points[-1]
        mtbf_s = request.mtbf_hours and request.mtbf_hours * 3600
        checkpoints = advise_checkpoints(series, sized, request.checkpoint_s, mtbf_s)
        part = SeriesPlan(
            series,
            advice,
            forecasts,
            allocate(series, forecasts, request),
            rival=find_rival(series.judged, chosen, judged) if chosen else None,
            checkpoints=checkpoints,
            failed=_failed_sizes(series, results.excluded),
            only_lends=only_lends,
        )
        parts.append(part)
        if len(parts) > len(results.series) + len(results.advised_too):
            continue  # No warning about a series that is not shown.
        caveats += [(series.label, text) for text in _caveats(part, request)]
        doubts += [(series.label, text) for text in (*texts, *_network_warning(part, request))]
    return Plan(request, tuple(parts), _merged(caveats), _merged(doubts))


def _timed_by(series: Series, request: Request) -> str:
    """Return words that say how the series is timed, and which flag states work in that unit."""
    basis = series.basis
    units = dict.fromkeys(
        [*([] if basis in ("flop", "run") else [basis]), *countable_units(series)]
    )
    lacking = "global batch" if basis == "step" else "dataset's size"
    why = ""
    if request.samples and "sample" not in units and basis not in RATES:
        why = f", and the {lacking} is not known"
    if not units and basis == "run":
        return "timed by the whole run. `scalability proposal` adds such runs up"
    if not units:
        return "timed by their FLOP/s alone, which does not say how long any work takes"
    return f"timed by the {basis}{why}. Give the work with {' or '.join(f'--{u}s' for u in units)}"


def _failed_sizes(series: Series, excluded: Sequence[Exclusion]) -> dict[int, str]:
    measured = {*(point.world_size for point in series.points), *series.unreached_sizes}
    failed = {
        one.world_size: one.reason
        for one in excluded
        if series.was_tried_by(one) and one.world_size and one.world_size not in measured
    }
    return dict(sorted(failed.items()))


def _merged(pairs: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    """Return each distinct text of the (label, text) pairs once, after its series' labels."""
    alike = group_by(pairs, lambda pair: pair[1])
    return tuple(f"{listing(label for label, _ in same)}: {text}" for text, same in alike.items())


def _caveats(part: SeriesPlan, request: Request) -> Iterator[str]:
    series, advice, rows = part.series, part.advice, part.allocations
    if kind := series.judged.no_speedup:
        yield NO_SPEEDUP[kind]
        return
    if part.failed:
        first = min(part.failed)
        text = (
            f"size {listing(f'{size:,}' for size in part.failed)} was tried and gave no usable run "
            f"({textwrap.shorten(part.failed[first], _MAX_REASON_LENGTH, placeholder='…')})."
        )
        if first > series.points[-1].world_size:
            text += " Find out why before you ask for more: no forecast allows for it."
        yield text
    if missed := [run.name for run in series.missed()]:
        text = f"{counted(len(missed), 'run')} never reached the target: {listing(missed, 4)}."
        if any(series.reached(run.world_size) for run in series.missed()):
            text += " Time to target is that of the others, and so may be too low."
        yield text
    for remark in restart_remarks(series):
        yield remark[0].lower() + remark[1:]
    if advice and advice.by_target:
        pass  # What a larger batch does to convergence has been measured.
    elif growth := batch_growth(series):
        yield (
            f"the global batch grows with the size, from {growth[0]:,} to {growth[1]:,}, so "
            "convergence may change. Check that a larger job needs no more "
            f"{'epochs' if series.basis == 'epoch' else 'samples'} for the same result."
        )
    elif series.basis == "step" and series.law.scaling == "weak" and advice:
        yield "the global batch grows with the size, so convergence may change."
    if request.mtbf_hours and not part.checkpoints:
        yield "no checkpoint was timed, so there is no interval. Give its time with --checkpoint-s."
    if request.has_work and not rows:
        yield f"there is no allocation, since it is {_timed_by(series, request)}."
    if not rows:
        return
    if is_uneven(series, request):
        yield (
            f"the allocation plans the same number of {series.basis}s at every size, so the sizes "
            "do different amounts of work."
        ) + (
            " For equal work, give --samples instead."
            if "sample" in countable_units(series)
            else ""
        )
    sections = [s.name for p in series.points for steady in p.runs for s in steady.run.sections]
    if sections:
        yield (
            f"named sections ({listing(dict.fromkeys(sections), 3)}) are not in the allocation's "
            "totals. `scalability proposal` adds validation and checkpoints."
        )
    if request.price_per_gpu_hour is not None and all(row.price is None for row in rows):
        why = "its GPUs are not known. Add --gpus-per-node" if series.in_nodes else "it used no GPU"
        yield f"there is no price, since {why}."
    if request.grid_intensity is not None and all(row.co2_kg is None for row in rows):
        yield "there is no CO₂ figure, since energy was not measured. --assume-watts estimates it."
    each = request.gpus_per_node
    if each and any(r.gpus and r.nodes and r.gpus > each * r.nodes for r in rows):
        yield f"its jobs had more than {counted(each, 'GPU')} on a node; their own nodes count."


def _network_warning(part: SeriesPlan, request: Request) -> Iterator[str]:
    """Yield a warning if the largest job ran on one node and a forecast may need more."""
    series, last = part.series, part.series.points[-1]
    _, nodes = footprint(series, last, request.gpus_per_node)
    if nodes != 1:
        return
    beyond = [forecast for forecast in part.forecasts if not forecast.interpolated]
    if any(footprint(series, forecast, request.gpus_per_node)[1] != 1 for forecast in beyond):
        yield (
            "every job ran on one node, so the forecast knows nothing of the network. On several "
            "nodes, expect it to be slower."
        )
