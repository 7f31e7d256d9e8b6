"""What the request assumes, and what it leaves out."""

from __future__ import annotations

from collections.abc import Iterator

from scalability_profiling.shared.job.accounting import purpose_of
from scalability_profiling.shared.wording import counted, listing, number
from scalability_report.analysis.advice import batch_growth
from scalability_report.analysis.cautions import NOISY_SPREAD, SUSPECT_EFFICIENCY, is_noisy
from scalability_report.analysis.forecast import FAR
from scalability_report.analysis.restarts import redone_s
from scalability_report.analysis.scaling import Point, Series
from scalability_report.analysis.series import group_by
from scalability_report.analysis.steady import is_untimed
from scalability_report.proposal.budget import Budget, Row
from scalability_report.proposal.hours import warmup_s
from scalability_report.proposal.words import as_given, given_percent, precise, scope
from scalability_report.render.document import Item, Items

#: A warm-up is pointed out from this share of a run, below which it changes no printed digit much.
_NOTABLE_WARMUP = 0.001


def notes(budget: Budget) -> Items:
    """Return the assumptions and omissions, with one item for each subject that has any."""
    subjects = {
        "Not included.": _left_out(budget),
        "Assumed.": _assumed(budget),
        "Forecasts.": _forecasts(budget),
        "The measurements.": _about_measurements(budget),
        "Energy.": _energy(budget),
    }
    items = (Item(" ".join(dict.fromkeys(texts)), lead) for lead, texts in subjects.items())
    return Items(tuple(item for item in items if item.text))


def unmeasured(budget: Budget) -> Iterator[str]:
    """Yield sentences on the parts of a run's time that are neither measured nor stated."""
    lacking = {
        name: scope(budget, rows)
        for name in budget.rows[0].time.overheads
        if (rows := [row for row in budget.rows if row.time.overheads[name] is None])
    }
    for whose, parts in group_by(lacking, lambda name: lacking[name]).items():
        verb = "were" if len(parts) > 1 or parts == ["checkpoints"] else "was"
        yield f"{listing(parts).capitalize()} {verb} not measured{whose}."


def _left_out(budget: Budget) -> Iterator[str]:
    yield from unmeasured(budget)
    for row in budget.rows:
        if row.time.lacks_checkpoints:
            yield (
                f"A run of “{row.kind.name}” takes {row.time.jobs:,} jobs, and the time of the "
                "checkpoints that it needs between them is not counted."
            )
    rest = []
    # A time to target holds its warm-up and its other sections.
    steady = [row for row in budget.rows if not row.kind.to_target]
    warmups_s = [
        seconds
        for row in steady
        if (seconds := warmup_s(row.sizing))
        and seconds * row.time.jobs > _NOTABLE_WARMUP * row.time.hours * 3600
    ]
    if warmups_s:
        rest.append(f"warm-up (measured at up to {number(max(warmups_s))}\u00a0s a job)")
    runs = [s.run for row in steady for s in row.sizing.points_by_nearness[0].runs]
    if others := sorted({s.name for run in runs for s in run.sections if not purpose_of(s.name)}):
        rest.append(f"the time in {listing((f'“{name}”' for name in others), 3)}")
    restarted = [row for row in budget.rows if _holds_a_restart(row)]
    rest += ["failed jobs", f"work that is redone after a{' further' if restarted else ''} restart"]
    if restarted:
        yield f"The time to target{scope(budget, restarted)} includes a measured restart."
    if budget.plan.margin:
        yield f"Only the margin allows for {listing(rest)}."
    else:
        yield f"Nothing is added for {listing(rest)}."


def _holds_a_restart(row: Row) -> bool:
    size = row.sizing.size
    runs = size.runs if row.kind.to_target and isinstance(size, Point) else ()
    return any(redone_s(steady.run) != 0 for steady in runs)


def _assumed(budget: Budget) -> Iterator[str]:
    rows = budget.rows
    limited = group_by((row for row in rows if row.time.jobs > 1), lambda r: r.kind.time_limit_s)
    for limit_s, same in limited.items():
        hours = f"{(limit_s or 0) / 3600:.4g}"
        yield f"A job ends after {hours}\u00a0h{scope(budget, same)}, and the next starts up again."
    for name in rows[0].time.overheads:
        parts = [(row, part) for row in rows if (part := row.time.overheads[name])]
        if moved := [row for row, part in parts if part.origin == "other_size"]:
            yield f"The time of {name}{scope(budget, moved)} is that of the nearest size with one."
        if guessed := [row for row, part in parts if part.assumes_interval]:
            one = "a checkpoint" if name == "checkpoints" else "a validation"
            yield f"Each epoch has {one}{scope(budget, guessed)}."
    for series in budget.series:
        first = series.points[0].runs[0].run
        if first.facts.gpus is None and not first.in_nodes:
            yield "Each worker is one GPU."
        if all(row.kind.to_target for row in budget.rows_of(series)):
            continue
        if series.judged.basis != "run" and (growth := batch_growth(series)):
            yield (
                f"The global batch grows from {growth[0]:,} to {growth[1]:,} with the size, and "
                "the larger batch is taken to need no more samples."
            )
    if budget.plan.unit != "gpu-hours":
        yield "Nodes are charged whole."
    yield "The planned runs are as fast as the measured ones."


def _forecasts(budget: Budget) -> Iterator[str]:
    for row in budget.rows:
        if (forecast := row.sizing.forecast) is None:
            continue
        scale = row.time.training_s / forecast.time_s / 3600
        low, high = (precise(seconds * scale) for seconds in (forecast.low_s, forecast.high_s))
        largest = row.sizing.timed.points[-1].world_size
        far = ", so far beyond the measured sizes that even this is a guess"
        yield (
            f"A run of “{row.kind.name}” trains for {low} to {high} hours"
            f"{far if forecast.world_size > FAR * largest else ''}."
        )
    forecasts = [row.sizing.forecast for row in budget.rows if row.sizing.forecast]
    if forecasts:
        yield "Such an interval is meant to hold 9 times in 10."
    if any(not forecast.interpolated for forecast in forecasts):
        yield "It cannot foresee a limit that no measured size has met."
    if any(row.sizing.forecast and row.kind.to_target for row in budget.rows):
        yield "A forecast does not know how many samples another batch needs to reach the target."


def _about_measurements(budget: Budget) -> Iterator[str]:
    for series in budget.series:
        of = f" of {budget.name_of(series)}" if len(budget.series) > 1 else ""
        part = budget.rows_of(series)[0].sizing.part
        if missed := series.missed():
            missed_at = sorted({run.world_size for run in missed})
            runs = f"{counted(len(missed), 'run')}{of} on {_sizes(series, missed_at)}"
            text = f"{runs} never reached the target."
            if any(map(series.reached, missed_at)):
                text += " Time to target is that of the others, and so may be too low."
            yield text
        if part.failed:
            yield f"Jobs{of} on {_sizes(series, list(part.failed))} gave no usable run."
        if high := [p.world_size for p in series.curve if p.efficiency > SUSPECT_EFFICIENCY]:
            yield (
                f"Efficiency{of} on {_sizes(series, high)} is far above the ideal, so the "
                "baseline may be too slow."
            )
    noisy = [(s, p.world_size) for s in budget.series for p in s.judged.curve if is_noisy(p)]
    if noisy:
        where = listing(dict.fromkeys(series.size_words(size) for series, size in noisy))
        yield (
            f"On {where}, the times of {'some ' if len(budget.series) > 1 else ''}repeated runs "
            f"spread over more than {given_percent(NOISY_SPREAD)} of their mean."
        )
    sizes = [row.sizing.size for row in budget.rows if not row.kind.to_target]
    if any(isinstance(size, Point) and size.scaled_up for size in sizes):
        yield "Some epochs were cut short, and their time is scaled up to the whole."
    results = budget.results
    if excluded := len(results.excluded) - sum(map(is_untimed, results.records.runs)):
        everything = sum(steady.run.repeats for steady in results.runs) + len(results.excluded)
        yield f"Of the source's {everything:,} runs, {excluded:,} failed or could not be used."


def _sizes(series: Series, sizes: list[int]) -> str:
    if len(sizes) == 1:
        return series.size_words(sizes[0])
    return f"{listing(f'{size:,}' for size in sizes)} {series.size_noun}s"


def _why_no_energy(row: Row) -> str:
    is_metered = any(point.energy_wh is not None for point in row.sizing.timed.points)
    return "is not forecast" if row.sizing.forecast and is_metered else "was not measured"


def _energy(budget: Budget) -> Iterator[str]:
    plan = budget.plan
    lacking = group_by((row for row in budget.rows if row.energy_kwh is None), _why_no_energy)
    if lacking:
        whys = " and ".join(f"{why}{scope(budget, rows)}" for why, rows in lacking.items())
        yield f"It {whys}, so no total of energy or CO₂ is given."
    known = [row for row in budget.rows if row.energy_kwh is not None]
    if not known:
        return
    own = [
        r for r in known if isinstance(r.sizing.size, Point) and r.sizing.size.energy_wh is not None
    ]
    if assumed := [row for row in known if all(row is not other for other in own)]:
        watts = as_given(plan.assume_watts or 0)
        yield f"Each GPU is assumed to draw {watts}\u00a0W{scope(budget, assumed)}."
    is_given = any(row.sizing.series.points[0].runs[0].run.source == "table" for row in own)
    yield (
        f"The figures are {'what the source counts' if is_given else 'for the GPUs alone'}, during "
        "training only, and without the margin."
    )
    if plan.grid_intensity is not None:
        yield f"CO₂ is at an assumed {as_given(plan.grid_intensity)}\u00a0g per kWh."
