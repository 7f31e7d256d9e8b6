"""What the proposal says of its request, its set-up and its sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from scalability_profiling.shared.wording import counted, listing
from scalability_report.analysis.advice import Advice
from scalability_report.analysis.certainty import choose, holds
from scalability_report.analysis.layouts import BEST
from scalability_report.analysis.scaling import Point, Series, samples_to_target
from scalability_report.analysis.series import group_by
from scalability_report.analysis.targets import holds_validation, own_target
from scalability_report.model import UNNAMED
from scalability_report.proposal.budget import Budget, Row
from scalability_report.proposal.tables import total_text
from scalability_report.proposal.words import (
    as_percent,
    forecast_mark,
    full_size,
    given_percent,
    names,
    unit_words,
)
from scalability_report.render.document import Item, Items

#: Samples to the target count as growing from this multiple, which is beyond their usual noise.
_MORE_SAMPLES = 1.1


def request(budget: Budget) -> str:
    """Return the sentences that say what is asked for."""
    plan, rows = budget.plan, budget.rows
    runs = counted(sum(row.kind.count for row in rows), "run")
    kinds = f" of {len(rows)} kinds" if len(rows) > 1 else ""
    text = f"We request {total_text(budget, budget.total)} {unit_words(budget)} for {runs}{kinds}"
    text += (
        f", including a margin of {given_percent(plan.margin)}."
        if plan.margin
        else ", with no margin."
    )
    if forecast := [row for row in rows if row.sizing.forecast]:
        share = sum(row.total for row in forecast) / budget.subtotal
        part = "All of it" if len(forecast) == len(rows) else f"Of that, {as_percent(share)}"
        text += f" {part} rests on a forecast, for a size that was not measured."
    return text


def setup(budget: Budget) -> str:
    """Return the paragraph that says what was measured, and on what."""
    everything = budget.series
    runs = {id(s): s for one in everything for p in (*one.curve, *one.points) for s in p.runs}
    count = sum(steady.run.repeats for steady in runs.values())
    count += sum(len(series.untimed) for series in everything)
    span, *other_spans = dict.fromkeys(map(_span, everything))
    where = "" if other_spans else f" on {span}"
    sentences = [f"The figures rest on {counted(count, 'measured run')}{where}."]
    if hardware := sorted({s.run.facts.gpu_model or "" for s in runs.values()} - {""}):
        sentences.append(f"The GPUs were {listing(hardware)}.")
    elif all(steady.run.facts.gpus == 0 for steady in runs.values()):
        sentences.append("They ran on CPUs.")
    elif not budget.plan.description:
        sentences.append("The measurements do not name the GPU model.")
    node = {"GPU": budget.plan.gpus_per_node, "core": budget.plan.cores_per_node}
    if parts := [counted(amount, noun) for noun, amount in node.items() if amount]:
        sentences.append(f"A node has {listing(parts)}.")
    if len(everything) == 1:
        sentences += _workload(everything[0])
    if any(series.strategy == BEST for series in everything):
        usable = sum(steady.run.repeats for steady in budget.results.runs)
        sentences.append(
            "At each size, the best layout is the fastest of those that were tried. In all, "
            f"{counted(usable, 'run')} gave a result."
        )
    for law, same in group_by(everything, _law).items():
        if law and len(same) == len(everything):
            sentences.append(f"The {law}.")
        elif law:
            sentences.append(f"For {listing(map(budget.name_of, same), 3)}, the {law}.")
    sentences += _time_to_target(budget)
    return " ".join(sentences)


def lacks_gpu_model(budget: Budget) -> bool:
    """Return whether the runs may have used GPUs, and none says which."""
    facts = [s.run.facts for series in budget.series for p in series.points for s in p.runs]
    return any(one.gpus != 0 for one in facts) and not any(one.gpu_model for one in facts)


def _time_to_target(budget: Budget) -> Iterator[str]:
    """Yield the sentences that say what the target is, and what a time to it holds."""
    runs = {
        budget.name_of(series): [steady.run for point in series.points for steady in point.runs]
        for series in budget.series
        if series.to_target or series.basis == "run"
    }
    if not runs:
        return
    given = budget.results.options.parsed_target
    targets = {name: given or own_target(own) for name, own in runs.items()}
    shared, *others = set(targets.values())
    until = shared if shared and not others else "a run reaches its quality target"
    parts = "with validation and without start-up"
    if not all(holds_validation(run) for own in runs.values() for run in own):
        parts = "without start-up and perhaps without validation"
    yield f"Time to target runs from the first training step until {until}, {parts}."
    if others:
        yield from (f"For {name}, that is {one}." for name, one in targets.items() if one)


def _span(series: Series) -> str:
    low, high = series.baseline.world_size, series.points[-1].world_size
    return (f"{low:,} to " if low < high else "") + series.size_words(high)


def _workload(series: Series) -> Iterator[str]:
    first = series.points[0].runs[0]
    workload, length = first.workload, first.workload.sequence_length
    words = workload.model_words()
    facts = [
        words.get("parameters"),
        workload.precision and f"{workload.precision} precision",
        f"sequences of {length:,} tokens" if length else None,
    ]
    datasets = {point.runs[0].run.facts.dataset_size for point in series.points}
    if len(datasets) == 1 and (samples := datasets.pop()):
        facts.append(f"a data set of {samples:,} samples")
    traits = listing(filter(None, facts))
    if workload.name:
        yield f"The workload is {workload.name}{traits and f', with {traits}'}."
    elif traits:
        yield f"The workload has {traits}."
    # A log that names no strategy has its program's name for one.
    if series.strategy not in (UNNAMED, BEST) and first.run.source != "log":
        yield f"The strategy is {series.strategy}."


def _law(series: Series) -> str | None:
    """Return words that follow "the" and say how the work changes, if times are compared."""
    if len(series.curve) < 2 or series.basis not in ("epoch", "step"):
        return None
    work = "an epoch" if series.basis == "epoch" else "a step"
    if not series.law.regular:
        return f"work of {work} differs between sizes, so speedup is that of the throughput"
    verb = "is" if series.law.source == "recorded" else "is taken to be"
    if series.law.scaling == "strong":
        return f"work of {work} {verb} the same at every size (strong scaling)"
    return f"work of {work} {verb} in proportion to the size (weak scaling)"


def reasons(budget: Budget) -> Items:
    """Return an item for each planned size, which says why it was chosen."""
    items = []
    alike = group_by(budget.rows, lambda row: (row.sizing.series.label, row.sizing.world_size))
    for (_, size), rows in alike.items():
        lead = f"{listing(row.kind.name for row in rows)}: {full_size(rows[0])}"
        if len(budget.series) > 1:
            lead += f", for {budget.name_of(rows[0].sizing.series)}"
        sentences = list(_why(budget, rows))
        advice = rows[0].sizing.part.advice
        if advice and advice.recommended and advice.recommended.world_size == size:
            sentences += _doubts(advice)
        items.append(Item(" ".join(sentences), f"{lead}."))
    return Items(tuple(items))


def _why(budget: Budget, rows: Sequence[Row]) -> Iterator[str]:
    sizing, least = rows[0].sizing, budget.plan.min_efficiency
    series, advice, limit = sizing.series, sizing.part.advice, given_percent(least)
    if advice is None:
        if series.no_speedup == "independent":
            yield "Its ranks never communicate, so it is no parallel job and has no speedup."
        elif series.no_speedup:
            yield "We chose this size. The work of a step is not known, so neither is efficiency."
        else:
            yield "This is the only size that was measured, so its efficiency is not known."
        return
    judged, best = advice.series, advice.recommended
    measure = "by time to target" if advice.by_target else "by throughput"
    if best and best.world_size == sizing.world_size:
        yield from _why_advised(series, advice, best, least)
        yield from _timed_otherwise(rows, advice)
        return
    if forecast := sizing.forecast:
        by = "by time to target" if sizing.timed.basis == "run" else "by throughput"
        low, high = (forecast.ideal_time_s / s for s in (forecast.high_s, forecast.low_s))
        yield (
            "We chose this size, which was not measured. Its efficiency "
            f"{by} is forecast at {as_percent(forecast.efficiency)}{forecast_mark(rows)}, in an "
            f"interval from {as_percent(low)} to {as_percent(high)}."
        )
    elif sizing.world_size in series.unreached_sizes:
        yield "We chose this size, although none of its runs reached the target."
    elif sizing.world_size == series.baseline.world_size:
        yield "We chose this size. It is the baseline."
    else:
        yield "We chose this size."
        # The measure that times a row comes first, and then the one that judges the sizes.
        for one in {s.basis: s for s in (*(row.sizing.timed for row in rows), judged)}.values():
            if len(one.curve) > 1 and (point := one.at(sizing.world_size)):
                by = "time to target" if one.basis == "run" else "throughput"
                below = "" if holds(point.efficiency, least) else f", below our limit of {limit}"
                yield f"Its efficiency by {by} is {as_percent(point.efficiency)}{below}."
    if best:
        advised = series.size_words(best.world_size)
        also = " and reached the target" if _passed_over(series, advice) else ""
        is_explained = any(
            row.sizing.world_size == best.world_size for row in budget.rows_of(series)
        )
        doubt = ", though that is inconclusive" if advice.doubts and not is_explained else ""
        yield f"The fastest measured size that holds {limit} {measure}{also} is {advised}{doubt}."
    else:
        yield f"No measured size holds {limit} {measure}."


def _passed_over(series: Series, advice: Advice) -> bool:
    """Return whether throughput judges, but only among the sizes that reached the target."""
    best, unreached = advice.recommended, series.unreached_sizes
    return bool(unreached and best and not advice.by_target and best.world_size not in unreached)


def _timed_otherwise(rows: Sequence[Row], advice: Advice) -> Iterator[str]:
    """Yield a sentence on the rows that throughput times, where time to target chose their size."""
    steady = [row for row in rows if row.sizing.timed.basis != "run"]
    is_larger = advice.recommended is not advice.series.baseline
    if steady and is_larger and advice.by_target and not steady[0].sizing.series.no_speedup:
        efficiency = as_percent(steady[0].sizing.size.efficiency)
        size = advice.series.size_words(steady[0].sizing.world_size)
        yield (
            f"The hours of {names(steady)} follow throughput, by which the efficiency on {size} "
            f"is {efficiency}."
        )


def _why_advised(series: Series, advice: Advice, best: Point, least: float) -> Iterator[str]:
    judged = advice.series
    measure = "time to target" if advice.by_target else "throughput"
    rule = f"{given_percent(least)} efficiency by {measure}"
    baseline = series.size_words(judged.baseline.world_size)
    if _passed_over(series, advice):
        yield "This is the only measured size at which a run reached the target."
        return
    if best is judged.baseline and judged.borrows_baseline:
        yield f"This is the non-distributed baseline. No larger size holds {rule}."
    elif best is judged.baseline:
        yield f"This is the smallest size with a time. No larger one is faster and holds {rule}."
    else:
        yield (
            f"This is the fastest measured size that holds {rule}: it has "
            f"{as_percent(best.efficiency)} against {baseline}."
        )
    if larger := [point for point in judged.points if point.world_size > best.world_size]:
        following = series.size_words(larger[0].world_size)
        yield f"The next size, {following}, has {as_percent(larger[0].efficiency)}."
    elif best.world_size == series.points[-1].world_size:
        yield "No larger size has a result."
    if judged is series or series.no_speedup:
        return
    other = choose(series, [point.efficiency for point in series.points], least)
    if other and other.world_size > best.world_size:
        text = f"Throughput alone would suggest {series.size_words(other.world_size)}"
        there = judged.at(other.world_size)
        if there is None:
            yield f"{text}, but no run of that size reached the target."
            return
        text += f", but by time to target that size has {as_percent(there.efficiency)}"
        few, many = samples_to_target(judged.baseline), samples_to_target(there)
        if few and many and many > _MORE_SAMPLES * few:
            text += f", and needs {many:,.0f} samples where the smallest needs {few:,.0f}"
        yield f"{text}."


def _doubts(advice: Advice) -> Iterator[str]:
    """Yield a sentence for each reason why the advised size is not certain."""
    doubts, series = advice.doubts, advice.series

    def sizes(found: Sequence[int | None]) -> str:
        *first, last = (series.size_words(size) if size else "no size" for size in found)
        return f"{', '.join(first)} or {last}" if first else last

    if doubts.by_runs:
        yield (
            "The choice by efficiency is inconclusive: within the spread of the runs, it could "
            f"also be {sizes(doubts.by_runs)}."
        )
    if doubts.if_weak:
        yield (
            "The choice by efficiency is inconclusive without the assumption of strong scaling: if "
            f"the work grew with the size, it would be {sizes(doubts.if_weak)}."
        )
    if doubts.missed_target:
        yield "The choice is inconclusive, since runs of this size missed the target."
    if doubts.cut_short:
        yield (
            f"The choice is inconclusive, since longer runs on {sizes(doubts.cut_short)} might "
            "still reach the target in time."
        )
    if doubts.by_restarts:
        yield (
            "The choice is inconclusive: without the restart in the measurements, it might be "
            f"{sizes(doubts.by_restarts)}."
        )
