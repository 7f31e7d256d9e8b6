"""The report's sentences."""

from __future__ import annotations

from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Series
from scalability_report.document.model import Item, Items
from scalability_report.wording import counted, listing, number, percent


def scope(results: Results) -> str:
    runs = results.runs
    sizes = sorted({steady.run.world_size for steady in runs})
    span = f"{sizes[0]:,} to " if len(sizes) > 1 else ""
    hardware = sorted({model for steady in runs if (model := steady.run.facts.gpu_model)})
    if all(steady.run.facts.gpus == 0 for steady in runs):
        hardware = ["CPUs"]
    where = f" on {listing(hardware)}" if hardware else ""
    text = (
        f"This report rests on {counted(len(runs), 'run')} with {span}"
        f"{counted(sizes[-1], 'worker')}{where}."
    )
    caveats = [
        counted(len(results.warnings), "note") if results.warnings else "",
        counted(len(results.excluded), "excluded run") if results.excluded else "",
    ]
    if any(caveats):
        text += f" Its last part lists {listing(filter(None, caveats))}."
    return text


def headlines(results: Results) -> Items:
    return Items(tuple(Item(_headline(series), f"{series.label}:") for series in results.series))


def _headline(series: Series) -> str:
    base, last = series.baseline, series.points[-1]
    unit = "an epoch" if series.basis == "epoch" else "a step"
    at_last = f"{number(last.time_s)} s on {counted(last.world_size, 'worker')}"
    if base is last:
        return f"{unit} takes {at_last}. With one size only, there is no speedup to report."
    text = (
        f"{unit} takes {number(base.time_s)} s on {counted(base.world_size, 'worker')} and "
        f"{at_last}. That is a speedup of {last.speedup:,.2f} against an ideal of "
        f"{last.world_size / base.world_size:,g}, or {percent(last.efficiency)}\u00a0% "
        f"{series.law.scaling}-scaling efficiency."
    )
    fastest = max(series.curve, key=lambda point: point.speedup)
    if fastest is not last:
        text += f" It is fastest on {counted(fastest.world_size, 'worker')}."
    if base.energy_wh and last.energy_wh:
        text += (
            f" GPU energy goes from {number(base.energy_wh)} to {number(last.energy_wh)} Wh per "
            f"{series.basis}."
        )
    return text


def method(results: Results) -> Items:
    items = [
        Item(_time_method(results), "Time."),
        Item(
            "A point is the mean over its runs of each run's mean. Runs that differ in batch size, "
            "dataset size or GPU model are never averaged together.",
            "Repeats.",
        ),
        Item(_scaling_method(results), "Speedup and efficiency."),
    ]
    measurements = [m for steady in results.runs for m in steady.counted if m.energy_wh is not None]
    if measurements:
        ways = []
        if any(m.counter_gpus for m in measurements):
            ways.append("each GPU's hardware energy counter")
        if any(m.counter_gpus < m.measured_gpus for m in measurements):
            ways.append("time-weighted samples of power" + ", where it has none" * len(ways))
        source = f" It comes from {' or from '.join(ways)}." if ways else ""
        items.append(
            Item(
                f"Energy is that of all the job's GPUs, each counted once.{source} CPUs, memory, "
                "network and cooling are not included.",
                "Energy.",
            )
        )
    if any(steady.run.computation_fraction is not None for steady in results.runs):
        items.append(
            Item(
                "A few steps of each run were profiled. Every instant in them counts once: as "
                "computation, whether or not communication overlaps it; as exposed communication; "
                "as a memory copy; or as idle. The computation fraction is computation over the "
                "sum of computation and exposed communication, across ranks.",
                "Computation.",
            )
        )
    return Items(tuple(items))


def _time_method(results: Results) -> str:
    warmup = results.options.warmup_epochs
    sentences = [
        "Times are those of the slowest rank, less named sections and the waiting that they cause "
        "on other ranks. Profiled steps never count."
    ]
    by_steps = [s.run.warmup_steps for s in results.runs if s.counted == (s.run.settled,)]
    if len(by_steps) < len(results.runs):
        first = "The first epoch is" if warmup in (None, 1) else f"The first {warmup} epochs are"
        sentences.append(f"{first if warmup != 0 else 'No epoch is'} left out as warm-up.")
    if by_steps:
        most = max(steps or 0 for steps in by_steps)
        sentences.append(
            "In a run with one epoch or none, the steps before step time settled are left out "
            f"({'at most ' * (len(set(by_steps)) > 1)}{most:,})."
        )
    return " ".join(sentences)


def _scaling_method(results: Results) -> str:
    laws = [series.law for series in results.series]
    sentences = ["The baseline p₀ of a series is its smallest size."]
    if any(series.borrows_baseline for series in results.series):
        sentences.append("Where it has no one-worker run, the non-distributed run stands in.")
    if any(law.scaling == "strong" for law in laws):
        sentences.append(
            "In strong scaling the work is fixed: speedup is T(p₀)/T(p), and efficiency is "
            "speedup × p₀/p."
        )
    if any(law.scaling == "weak" for law in laws):
        sentences.append(
            "In weak scaling the work grows with the workers: efficiency is T(p₀)/T(p), and "
            "speedup is that of the throughput."
        )
    if any(law.source == "assumed" for law in laws):
        sentences.append("Strong scaling is assumed where the runs did not record their work.")
    return " ".join(sentences)
