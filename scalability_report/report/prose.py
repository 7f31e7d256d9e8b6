"""The report's sentences."""

from __future__ import annotations

from collections.abc import Sequence

from scalability_profiling.shared.wording import counted, listing, number, percent
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series, size_noun
from scalability_report.analysis.series import group_by
from scalability_report.model import RATES, UNITS, Exclusion, Measurement, speed, speed_unit_of
from scalability_report.render.document import Item, Items

#: Up to this many runs that were excluded for one reason are listed one by one.
_MAX_ALIKE = 10
#: Up to this many series of one size are each told of in words. More would only repeat the table.
MAX_LONE = 3
_TIMES = {
    "recorder": "Recorded times are those of the slowest rank, less named sections and the waiting "
    "that they cause on other ranks. Profiled steps never count.",
    "traces": "From profiler traces, the time is the slowest rank's median step.",
    "itwinai": "itwinai's times are those that its trainer logged for each epoch.",
    "metrics": "Other MLflow runs, and TensorBoard's, are timed by the metric that was named.",
    "table": "Times are as the table gives them.",
    "log": "From a log, the time is the mean of its logged steps once the global batch has stopped "
    "growing, without the intervals that follow a validation or a checkpoint.",
}


def scope(results: Results, notes: int) -> str:
    """Return the paragraph that says which runs, sizes and hardware the report rests on."""
    runs = results.runs
    spans = []
    for alike in group_by(results.measured, lambda series: series.in_nodes).values():
        points = [point for series in alike for point in series.points]
        sizes = sorted({point.world_size for point in points})
        start = f"{sizes[0]:,} to " if len(sizes) > 1 else ""
        spans.append(start + counted(sizes[-1], size_noun(points)))
    hardware = sorted({model for steady in runs if (model := steady.run.facts.gpu_model)})
    if all(steady.run.facts.gpus == 0 for steady in runs):
        hardware = ["CPUs"]
    where = f" ({listing(hardware)})" if hardware else ""
    text = (
        f"This report rests on {counted(sum(s.run.repeats for s in runs), 'run')} on "
        f"{' or '.join(spans)}{where}."
    )
    if results.unshown:
        text += f" It leaves out {len(results.unshown):,} series, which summary.csv has."
    caveats = [
        counted(notes, "note") if notes else "",
        counted(len(results.excluded), "excluded run") if results.excluded else "",
    ]
    if any(caveats):
        text += f" Its last part lists {listing(filter(None, caveats))}."
    return text


def exclusions_by_reason(excluded: Sequence[Exclusion]) -> list[tuple[str, str]]:
    """Return each excluded run's name and reason. Many runs with one reason share an entry."""
    entries = []
    for reason, same in group_by(excluded, lambda one: one.reason).items():
        names = [one.run for one in same]
        if len(names) > _MAX_ALIKE:
            names = [f"each of {listing(names, 3)}"]
        entries += [(name, reason) for name in names]
    return entries


def headlines(results: Results) -> Items:
    """Return one item for each series, on how it scales from its baseline to its largest size."""
    lone = sum(len(series.all_points) == 1 for series in results.series)
    told = [s for s in results.series if lone <= MAX_LONE or len(s.all_points) > 1]
    items = [Item(_headline(series), f"{series.label}:") for series in told]
    if lone > MAX_LONE:
        items.append(Item(f"{lone:,} series have one size only, and so no speedup."))
    return Items(tuple(items))


def _headline(series: Series) -> str:
    base, last = series.baseline, series.points[-1]
    by_rate = series.basis in RATES
    leads = {"epoch": "an epoch takes", "step": "a step takes", "run": "a run takes"}
    lead = leads.get(series.basis, "throughput is")
    is_plain = series.law.regular and not by_rate
    # Where the work follows no rule, the ratio of two times is not the speedup.
    by_samples = not (series.law.regular or by_rate) and all(
        point.samples_per_s for point in series.all_points
    )
    if by_samples:
        lead = "throughput is"

    def at(point: Point) -> str:
        shown = f"{number(speed(series.basis, point.time_s))} {speed_unit_of(series.basis)}"
        if by_samples:
            shown = f"{number(point.samples_per_s)} samples/s"
        return f"{shown} on {series.size_words(point.world_size)}"

    if series.no_speedup:
        return f"{lead} {listing(map(at, series.points))}. These sizes cannot be compared."
    if base is last:
        return f"{lead} {at(last)}. With one size only, there is no speedup to report."
    text = (
        f"{lead} {at(base)} and {at(last)}. That is a speedup of "
        f"{last.speedup:,.2f} against an ideal of {last.world_size / base.world_size:,g}, or "
        f"{percent(last.efficiency)}\u00a0% {f'{series.law.scaling}-scaling ' if is_plain else ''}"
        "efficiency."
    )
    reached = series.judged.at(last.world_size)
    if series.judged is not series and series.basis != "run" and reached:
        text += f" By time to target, the efficiency is {percent(reached.efficiency)}\u00a0%."
    fastest = max(series.curve, key=lambda point: point.speedup)
    if fastest is not last:
        text += f" It is fastest on {series.size_words(fastest.world_size)}."
    if base.energy_wh and last.energy_wh:
        amount, unit = UNITS[series.basis]
        low, high = (
            ("an estimated " if point.energy_estimated else "")
            + number((point.energy_wh or 0) * amount)
            for point in (base, last)
        )
        text += f" GPU energy goes from {low} to {high} Wh per {unit}."
    return text


def method(results: Results) -> list[Item]:
    """Return the items of the "Method" section on how this study was measured."""
    items = [
        Item(_time_method(results), "Time."),
        Item(
            "A point is the mean over its runs of each run's mean. Runs that differ in batch size, "
            "dataset size, model, layout or GPU are never averaged together.",
            "Repeats.",
        ),
    ]
    if curves := [series for series in results.series if len(series.curve) > 1]:
        items.append(Item(_scaling_method(curves), "Speedup and efficiency."))
    metered = [steady for steady in results.runs if not steady.run.energy_estimated]
    measurements = [m for steady in metered for m in steady.counted if m.energy_wh is not None]
    if measurements:
        items.append(Item(_energy_method(measurements), "Energy."))
    watts = results.options.assume_watts
    if watts and any(p.energy_estimated for _, p in results.points):
        items.append(
            Item(
                f"Where none was measured, {watts:g} W is assumed for each GPU, or each worker.",
                "Estimated energy.",
            )
        )
    profiled = {s.run.source for s in results.runs if s.run.computation_fraction is not None}
    if "itwinai" in profiled:
        items.append(
            Item(
                "In itwinai's runs, the profiler's device times are summed by operator. "
                "Computation is ATen and autograd operators; communication is NCCL operations and "
                "stream waits. Sums cannot show overlap or idle time.",
                "Summed operator times.",
            )
        )
    if profiled & {"recorder", "traces"}:
        items.append(
            Item(
                "A few steps of each run were profiled. Every instant in them counts once: as "
                "computation, whether or not communication overlaps it; as exposed communication; "
                "as a memory copy; or as idle. The computation fraction is computation over the "
                "sum of computation and exposed communication, across ranks.",
                "Computation.",
            )
        )
    return items


def _energy_method(measurements: list[Measurement]) -> str:
    """Say what the measured energy covers, and which readings it comes from."""
    sentences = ["Energy is that of all the job's GPUs, each counted once."]
    by_counter = any(m.counter_gpus for m in measurements)
    by_power = any(m.counter_gpus < m.measured_gpus for m in measurements)
    if by_counter and by_power:
        sentences.append(
            "It comes from each GPU's hardware energy counter or, where it has none that can be "
            "used, from time-weighted samples of power."
        )
    elif by_counter:
        sentences.append("It comes from each GPU's hardware energy counter.")
    elif by_power:
        sentences.append("It comes from time-weighted samples of power.")
    if any(m.foreign_dies for m in measurements):
        sentences.append(
            "Where a job used one die of a card that has two, the whole card is counted, with the "
            "die that is not the job's."
        )
    sentences.append("CPUs, memory, network and cooling are not included.")
    return " ".join(sentences)


def _time_method(results: Results) -> str:
    warmup = results.options.warmup_epochs
    sentences = [_TIMES[source] for source in dict.fromkeys(s.run.source for s in results.runs)]
    settled = [steady.run for steady in results.runs if steady.counted == (steady.run.settled,)]
    by_steps = [run.warmup_steps for run in settled if run.warmup_steps is not None]
    if any(len(steady.run.epochs) > 1 for steady in results.runs):
        first = "The first epoch is" if warmup in (None, 1) else f"The first {warmup} epochs are"
        sentences.append(f"{first if warmup != 0 else 'No epoch is'} left out as warm-up.")
    if by_steps:
        sentences.append(
            "In a run with one epoch or none, the steps before step time settled are left out "
            f"({'at most ' if len(set(by_steps)) > 1 else ''}{max(by_steps):,})."
        )
    return " ".join(sentences)


def _scaling_method(curves: Sequence[Series]) -> str:
    """Say how speedup and efficiency are worked out for these series, which have several sizes."""
    laws = [series.law for series in curves if series.basis not in RATES and series.law.regular]
    sentences = ["The baseline p₀ of a series is its smallest size."]
    if any(series.borrows_baseline for series in curves):
        sentences.append("Where it has no run of size 1, the non-distributed run stands in.")
    if any(law.scaling == "strong" for law in laws):
        sentences.append(
            "In strong scaling the work is fixed: speedup is T(p₀)/T(p), and efficiency is "
            "speedup × p₀/p."
        )
    if any(law.scaling == "weak" for law in laws):
        sentences.append(
            "In weak scaling the work grows with the size: efficiency is T(p₀)/T(p), and "
            "speedup is that of the throughput."
        )
    if len(laws) < len(curves):
        sentences.append(
            "From throughput, speedup is its ratio to the baseline's, and efficiency is speedup × "
            "p₀/p."
        )
    if any(law.source == "assumed" for law in laws):
        sentences.append("Strong scaling is assumed where the runs did not record their work.")
    return " ".join(sentences)
