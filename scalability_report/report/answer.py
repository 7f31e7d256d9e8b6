"""The first page: what to ask for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from scalability_profiling.shared.wording import counted, duration, listing, number, percent
from scalability_report.analysis.advice import Advice, Rival, billed_hours, work_ratio
from scalability_report.analysis.allocation import Allocation, footprint, is_uneven
from scalability_report.analysis.cautions import is_noisy
from scalability_report.analysis.certainty import choose, holds
from scalability_report.analysis.layouts import BEST
from scalability_report.analysis.plan import Plan, SeriesPlan
from scalability_report.analysis.request import Request
from scalability_report.analysis.scaling import Point, Series
from scalability_report.model import UNITS
from scalability_report.render.document import Item, Items
from scalability_report.report.prose import MAX_LONE


def limit(request: Request) -> str:
    """Return the minimum efficiency as text, such as `70 %`."""
    return f"{100 * request.min_efficiency:.4g}\u00a0%"


def planned_work(request: Request) -> str:
    """Return the planned work in words, such as `3 runs of 90 epochs`."""
    work = [
        f"{amount:,.15g} {unit}{'' if amount == 1 else 's'}"
        for unit, amount in request.amounts.items()
    ]
    return f"{counted(request.runs, 'run')} of {' or '.join(work)}"


def lead(plan: Plan) -> str:
    """Return the paragraph that opens the advice."""
    request = plan.request
    if not any(part.advice for part in plan.parts) and any(p.series.no_speedup for p in plan.parts):
        text = "The sizes cannot be compared, so there is no advice."
    elif not any(part.advice for part in plan.parts):
        text = "No series has two sizes, so there is nothing to choose from. Measure more sizes."
    else:
        text = f"The advice is the fastest measured size that holds {limit(request)} efficiency"
        by_target = [part.advice.by_target for part in plan.parts if part.advice]
        where = "" if all(by_target) else " where that is known"
        text += f", judged by the time to the target{where}." if any(by_target) else "."
    if (best := plan.best) and best.advice and best.advice.recommended:
        choice = _named(best.advice.series, best.advice.recommended, request)
        if best.rival:
            text += (
                " That is against each strategy's own baseline, and hides a better choice: "
                f"compared with {choice}, {_beats(best.rival, request)}."
            )
        else:
            text += f" Of the strategies, {choice} is then the fastest."
    if request.has_work:
        text += f" Totals are for {planned_work(request)}."
    return text


def recommendations(plan: Plan, most: int | None = None) -> Items | None:
    """Return the advice for each series as a list, or None if there is no advice.

    The best series come first, so that a list that is shortened to `most` keeps them.
    """
    best = plan.best

    def place(part: SeriesPlan) -> tuple[bool, ...]:
        return part.series.strategy != BEST, bool(part.rival), part is not best

    items = [
        Item(_recommendation(part, part.advice, plan.request), f"{part.series.label}:")
        for part in sorted(plan.parts, key=place)
        if part.advice
    ]
    if most is not None and len(items) > most:
        items[most:] = [
            Item(
                f"{len(items) - most:,} more series are under “Sizes and their cost” in the report."
            )
        ]
    lone = [p.series for p in plan.parts if not (p.advice or p.only_lends or p.series.no_speedup)]
    if items and lone:
        lone.sort(key=lambda series: series.points[0].time_s)
        texts = [_measured(series, plan.request) for series in lone]
        if len(lone) > MAX_LONE:  # Their workloads may differ, so the fastest few say nothing.
            texts = [f"{len(lone):,} series, which the table of measurements lists"]
        items.append(Item(f"{'; '.join(texts)}.", "Measured at one size only:"))
    return Items(tuple(items)) if items else None


def _recommendation(part: SeriesPlan, advice: Advice, request: Request) -> str:
    series, point = advice.series, advice.recommended
    if point is None:
        nearest = max(series.points, key=lambda p: p.efficiency)
        return (
            f"no size holds {limit(request)}. The nearest is "
            f"{_size(series, nearest, request)}, at {percent(nearest.efficiency)}\u00a0%."
        ) + _doubts(advice)
    text = f"ask for {_size(series, point, request)}"
    if series.strategy == BEST:
        text += f" with the layout {point.layout}"
    if point is series.baseline:
        base_words = "non-distributed baseline" if series.borrows_baseline else "baseline"
        merit = "is faster"
        if (
            not advice.by_target
            and part.series.unreached_sizes
            and part.series.reached(point.world_size)
        ):
            merit = "reached the target"
        text += f", the {base_words}: no larger size {merit} and holds {limit(request)}."
    else:
        base = series.size_words(series.baseline.world_size)
        opening = ". That is" if series.strategy == BEST else ","
        text += f"{opening} {percent(point.efficiency)}\u00a0% as efficient as {base}."
    for row in part.allocations:
        if row.world_size == point.world_size:
            text += f" It takes {_totals(row, point, request)}"
            if is_uneven(series, request) and point is not series.baseline:
                text += (
                    f", for {work_ratio(series, point):,.4g} times the work that "
                    f"{series.baseline.world_size:,} would do in as many {series.basis}s"
                )
            text += "."
    if series is not part.series:
        text += f" A run then reaches its target in {duration(point.time_s)}."
    if part.series.basis != "run" and (advice.by_target or part.series.unreached_sizes):
        text += _by_throughput(part.series, point, request)
    if advice.doubts:
        text += _doubts(advice)
    elif noisy := [f"{p.world_size:,}" for p in series.curve if is_noisy(p)]:
        text += f" The figures are uncertain, since the runs of size {listing(noisy)} disagree."
    if part.rival:
        return f"{text} But {_beats(part.rival, request)}."
    beyond = [f for f in part.forecasts if not f.interpolated]
    if (
        point is part.series.points[-1]
        and beyond
        and not any(point.world_size < size <= beyond[0].world_size for size in part.failed)
        and holds(beyond[0].efficiency, request.min_efficiency)
    ):
        text += f" By the forecast, {beyond[0].world_size:,} would hold it too: measure that."
    return text


def _by_throughput(series: Series, point: Point, request: Request) -> str:
    """Return a sentence on what throughput alone would advise, if that is another size."""
    other = choose(series, [p.efficiency for p in series.points], request.min_efficiency)
    if series.no_speedup or other is None or other.world_size == point.world_size:
        return ""
    text = f" Throughput alone would suggest {_size(series, other, request)}"
    if series.to_target and (reached := series.to_target.at(other.world_size)):
        text += f", whose efficiency to the target is {percent(reached.efficiency)}\u00a0%"
    return f"{text}."


def _doubts(advice: Advice) -> str:
    """Return sentences on why the advice is inconclusive and what would settle it, if it is."""

    def sizes(some: Sequence[int | None]) -> str:
        return " or ".join("no size" if size is None else f"{size:,}" for size in some)

    doubts, reasons = advice.doubts, []
    if doubts.by_runs:
        repeat = listing(f"{size:,}" for size in doubts.to_repeat)
        remedy = "More runs" if advice.by_target else "Runs on idle nodes"
        reasons.append(
            f"another choice among the repeats gives {sizes(doubts.by_runs)}. {remedy} at "
            f"size{'s' if doubts.to_repeat[1:] else ''} {repeat} would settle it."
        )
    if doubts.if_weak:
        reasons.append(
            "the work is only assumed to be the same at every size. If it grows with the size, "
            f"the advice is {sizes(doubts.if_weak)}. State it with --scaling strong or weak."
        )
    if doubts.missed_target:
        reasons.append("some runs of this size never reached the target. Run them for longer.")
    if doubts.cut_short:
        reasons.append(
            f"no run of size {sizes(doubts.cut_short)} reached the target, but longer ones might "
            "reach it in time. Run them for longer."
        )
    if doubts.by_restarts:
        reasons.append(
            "a restart lengthened a time to target, and without it the advice might be "
            f"{sizes(doubts.by_restarts)}. Repeat the run that was restarted."
        )
    return f" This is inconclusive: {' Also, '.join(reasons)}" if reasons else ""


def _totals(row: Allocation, point: Point, request: Request) -> str:
    totals = []
    if row.gpu_hours:
        totals.append(f"{number(row.gpu_hours)} GPU-hours")
    elif not point.runs[0].run.in_nodes:
        totals.append(f"{number(row.worker_hours)} worker-hours")
    if row.node_hours:
        totals.append(f"{number(row.node_hours)} node-hours")
    if row.price is None:
        return listing(totals)
    return f"{listing(totals)}, and costs {number(row.price)} {request.currency}".rstrip()


def _beats(rival: Rival, request: Request) -> str:
    gains = {"time": rival.time_ratio, "cost": rival.cost_ratio}
    time, cost = (
        f"the same {name}" if ratio == 1 else f"{number(100 * (1 - ratio), 2)}\u00a0% less {name}"
        for name, ratio in gains.items()
    )
    return f"{_named(rival.series, rival.point, request)} does the work in {time} and at {cost}"


def _measured(series: Series, request: Request) -> str:
    point, (amount, unit) = series.points[0], UNITS[series.basis]
    billed = "GPU" if point.gpu_hours else series.size_noun
    hours = f"{number(billed_hours(point) * amount)} {billed}-hours"
    time = number(point.time_s * amount)
    return f"{_named(series, point, request)}, with {time}\u00a0s and {hours} per {unit}"


def _named(series: Series, point: Point, request: Request) -> str:
    return f"{series.label} on {_size(series, point, request)}"


def _size(series: Series, point: Point, request: Request) -> str:
    """Return a size and its nodes, such as `16 GPUs (2 nodes)`."""
    _, nodes = footprint(series, point, request.gpus_per_node)
    text = series.size_words(point.world_size)
    if nodes and nodes > 1 and not series.in_nodes:
        return f"{text} ({counted(round(nodes), 'node')})"
    return text


def method(plan: Plan) -> Iterator[Item]:
    """Yield the items of the "Method" section on advice, forecasts and allocation."""
    if any(part.advice for part in plan.parts):
        yield Item(
            "Only measured sizes are advised. They are compared at equal work, and the cheapest "
            "takes the fewest GPU-hours, or worker-hours on CPUs. Efficiency is against each "
            "series' own baseline.",
            "Advice.",
        )
    if any(part.forecasts for part in plan.parts):
        yield Item(
            "Where runs on GPUs keep one layout, a step is modelled as a replica's work, the "
            "pipeline's bubble and the exchange of gradients. Otherwise the cost is fitted as "
            "a + b·pᵏ. The interval widens with the distance and the spread of repeats, and beyond "
            "128 GPUs. A larger run is sometimes slower than a smaller one, which nothing "
            "foretells.",
            "Forecasts.",
        )
    if plan.request.has_work:
        text = (
            "Totals are steady time × planned work × runs. They leave out start-up, warm-up, named "
            "sections and a margin, which `scalability proposal` adds. Node-hours count whole "
            "nodes."
        )
        if plan.request.grid_intensity is not None:
            text += (
                " CO₂ is GPU energy × the grid's intensity, and leaves out CPUs, memory, network, "
                "cooling and manufacture."
            )
        yield Item(text, "Allocation.")
