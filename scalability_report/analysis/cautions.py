"""Everything that a reader must know before trusting a figure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scalability_profiling.shared.schema import FINISHED, KILLED, NON_DISTRIBUTED
from scalability_profiling.shared.wording import abbreviated, counted, listing, number
from scalability_report.analysis.layouts import BEST, BestLayouts
from scalability_report.analysis.scaling import NoSpeedup, Point, Series, infer_law
from scalability_report.analysis.series import group_by, keeps_its_batch
from scalability_report.analysis.steady import SteadyRun, comparable_work
from scalability_report.model import RATES, speed, speed_unit_of

#: Repeats or epochs that differ by more than this share of their mean are pointed out.
NOISY_SPREAD = 0.25
#: Energy is called uncertain if power samples cover less than this share of the time.
LOW_COVERAGE = 0.5
#: An epoch whose samples differ from the dataset's size by more than this share is pointed out.
_SAMPLES_TOLERANCE = 0.05
#: Caches and memory can give a little more than the ideal speedup, but rarely this efficiency.
#: A size that is five times slower than its baseline suggests a mistake in the units or the work.
SUSPECT_EFFICIENCY, _SUSPECT_SPEEDUP = 1.25, 0.2

#: Rounded rates of one model give FLOPs a token that lie within this factor of each other.
_SAME_MODEL_FLOPS = 1.25

#: Names of parameters that are expected to differ between repeats of one experiment.
_VARIES_BY_DESIGN = re.compile(
    r"seed|repeat|trial|dir$|(^|[\W_])(run|out|output|log|job|id|time|timestamp|date|port)($|[\W_])"
    r"|^name$|(checkpoint|ckpt|save|experiment).*(path|name)|^local_rank$"
)

#: Why a series has no speedup, and what would give it one.
NO_SPEEDUP: dict[NoSpeedup, str] = {
    "independent": "the ranks never communicate, so they are copies of a job for one worker and "
    "have no speedup. Make the script distributed. If it communicates without torch.distributed, "
    "state its --layout when you record it, such as dp=4.",
    "unknown_work": "the work of a step is not known, so there is no speedup or efficiency. If "
    "each worker's batch is fixed, add --scaling weak; if the global batch is, --scaling strong. "
    "Or record with --samples-per-step or --tokens-per-step.",
}


def is_noisy(point: Point) -> bool:
    """Return whether the point's runs disagree by more than `NOISY_SPREAD` of its time.

    A table's row gives only their standard deviation, so twice that stands for their range.
    """
    fastest_s, slowest_s = point.time_range_s
    spread_s = slowest_s - fastest_s if len(point.runs) > 1 else 2 * (point.time_std_s or 0)
    return spread_s > NOISY_SPREAD * point.time_s


def describe_range(point: Point) -> str:
    """Return the range of the point's runs in words, as times or else as throughputs."""
    fastest_s, slowest_s = point.time_range_s
    basis = point.runs[0].run.basis
    low, high = sorted(speed(basis, time_s) for time_s in (fastest_s, slowest_s))
    return f"{number(low)} to {number(high)} {speed_unit_of(basis)}"


def gather_cautions(
    all_series: Sequence[Series],
    measured: Sequence[Series],
    best_layouts: Sequence[BestLayouts],
    assume_watts: float | None,
) -> list[str]:
    """Return the warnings about all `measured` runs and the series that are shown, as sentences."""
    points = [point for series in measured for point in series.points]
    runs = [run for point in points for run in point.runs]
    cautions = [gap.sentence for gap in not_measured(runs)]
    cautions += by_message(runs, [list(_about_run(r)) for r in runs])
    if any(point.energy_estimated for series in all_series for point in series.points):
        how = (
            f"{assume_watts:g} W per GPU (or per worker) × time" if assume_watts else "the source's"
        )
        cautions.append(f"Where none was measured, energy is an estimate: {how}.")
    has_single = any(series.strategy == NON_DISTRIBUTED for series in all_series)
    singles = {s.points[0].runs[0].workload: s for s in all_series if s.points[-1].world_size == 1}
    for series in all_series:
        single = singles.get(series.points[0].runs[0].workload)
        lone = single.label if single and single.strategy != series.strategy else None
        cautions += [f"{series.label}: {text}" for text in _about_series(series, has_single, lone)]
        for point in series.points:
            where = f"{series.label} at {series.size_words(point.world_size)}"
            cautions += [f"{where}: {text}" for text in _about_point(point)]
    for strategy, several in group_by(all_series, lambda series: series.strategy).items():
        if len(several) > 1 and strategy != BEST:
            cautions.append(
                f"The runs of {strategy} differ in their workload, so they form {len(several)} "
                "series that are not averaged together."
            )
    for best in best_layouts:
        cautions += [f"{best.series.label}: {text}" for text in _about_layouts(best)]
    return cautions + list(dict.fromkeys(filter(None, map(_about_mfu, points))))


def _about_layouts(best: BestLayouts) -> Iterator[str]:
    uneven = [
        f"{contest.world_size:,}"
        for contest in best.contests
        if len({p.runs[0].run.facts.global_batch_size for p in contest.points} - {None}) > 1
    ]
    if uneven and best.is_choice:
        yield (
            f"at size {listing(uneven)}, the layouts differ in their global batch. They are "
            "compared by throughput, but a larger batch may need more samples for the same result."
        )


def _about_mfu(point: Point) -> str | None:
    """Return why a point on GPUs has no MFU though its model is known, or why its MFU is wrong."""
    first, mfu = point.runs[0], point.rates.mfu
    if mfu is not None:
        wrong = "An MFU is above 100 %. Check the FLOPs, the precision and the peak."
        return wrong if mfu > 1 else None
    if reason := first.run.training.flops_reason:
        return f"FLOPs were not counted, so there is no MFU: {reason}."
    if not point.rates.flops_per_s or first.run.facts.gpus == 0:
        return None
    gpu, precision = first.workload.gpu_model, first.workload.precision
    if gpu is None and first.run.source in ("log", "table"):
        return (
            "There is no MFU, since the GPU is not named. Name it as in --set gpu_model=H100, or "
            "give its peak with --peak-tflops."
        )
    gpu = gpu or "the GPU"
    what = f"{gpu} in {precision}" if precision else f"{gpu} at the precision used"
    return f"There is no MFU, since the peak of {what} is not known. Give it with --peak-tflops."


class Gap(NamedTuple):
    """Something that some runs did not measure."""

    subject: str
    reason: str
    #: Whether that is so for all runs.
    everywhere: bool
    sentence: str


def not_measured(runs: list[SteadyRun]) -> Iterator[Gap]:
    """Yield a gap for each reason why energy, a profile or collectives are missing."""
    lacking: dict[str, list[tuple[SteadyRun, str | None]]] = {
        "energy": [(r, r.run.energy_reason) for r in runs if r.energy_wh is None],
        "the computation fraction": [
            (r, r.run.profile_reason) for r in runs if r.run.computation_fraction is None
        ],
        "the time of collectives": [(r, why) for r in runs if (why := r.run.collectives_reason)],
    }
    for subject, pairs in lacking.items():
        for given, same in group_by(pairs, lambda pair: pair[1]).items():
            reason, everywhere = given or "no reading covers it", len(same) == len(runs)
            where = "" if everywhere else f" in {_names([run for run, _ in same])}"
            sentence = f"{subject.capitalize()} was not measured{where}: {reason}."
            yield Gap(subject, reason, everywhere, sentence)


def by_message(runs: list[SteadyRun], messages: list[list[str]]) -> Iterator[str]:
    """Yield each distinct message once, naming its runs. `messages` has one list for each run."""
    pairs = [(run, text) for run, texts in zip(runs, messages, strict=True) for text in texts]
    for text, same in group_by(pairs, lambda pair: pair[1]).items():
        who = "all runs" if len(same) == len(runs) > 1 else _names([run for run, _ in same])
        yield f"In {who}: {text}"


def _names(runs: list[SteadyRun]) -> str:
    return (
        f"{'runs' if len(runs) > 1 else 'run'} {listing((steady.run.name for steady in runs), 4)}"
    )


def _about_run(steady: SteadyRun) -> Iterator[str]:
    yield from steady.run.doubts
    run, measurements = steady.run, steady.counted
    yield from run.warnings
    if run.status != FINISHED and not (run.source == "log" and run.status == KILLED):
        yield f"The status is {run.status}; what was completed is counted, as asked."
    if len(run.epochs) == 1 and run.settled is None and run.source != "metrics":
        yield "There is one epoch and no step times, so the time includes the warm-up."
    if cut := [m.completed for m in measurements if m.completed < 1]:
        yield (
            f"{counted(len(cut), 'epoch')} cut short, after as little as {min(cut):.0%} of the "
            "steps; time and energy are scaled up to the full length."
        )
    if replaced := sum(m.replaced_steps for m in measurements):
        yield f"{counted(replaced, 'profiled step')} counted at the mean time of the other steps."
    times_s = [m.time_s for m in measurements]
    if max(times_s) - min(times_s) > 2 * NOISY_SPREAD * steady.time_s:
        yield (
            f"The counted epochs range from {number(min(times_s))} to {number(max(times_s))} s. "
            "If the early ones are the slow ones, raise --warmup-epochs."
        )
    if (
        run.basis == "epoch"
        and steady.work
        and abs((steady.samples or 0) / steady.work - 1) > _SAMPLES_TOLERANCE
    ):
        yield (
            f"An epoch goes through {steady.samples:,} samples of a dataset of {steady.work:,}, "
            "through padding or a dropped last batch, which affects the speedup."
        )
    if metered := [m for m in measurements if m.measured_gpus]:
        measured = min(m.measured_gpus for m in metered)
        gpus = run.world_size if run.facts.gpus is None else run.facts.gpus
        if measured < gpus:
            yield f"Energy is scaled up from {measured} of {gpus} GPUs."
        coverage = sum(m.energy_coverage * m.time_s for m in metered) / sum(times_s)
        if coverage < LOW_COVERAGE:
            yield f"Power samples cover only {coverage:.0%} of the time, so energy is uncertain."


def _about_series(series: Series, has_single: bool, lone: str | None) -> Iterator[str]:
    """Yield the warnings about one series.

    `has_single` says whether the study has non-distributed runs. `lone` is the label of a series
    of the same workload that ran only on one worker, if there is one.
    """
    if series.no_speedup:
        yield NO_SPEEDUP[series.no_speedup]
        return
    runs = [point.runs[0] for point in series.curve]
    recorded = infer_law([point.runs for point in series.curve])
    if not series.law.regular:
        amounts = listing(f"{amount:,.0f}" for amount in comparable_work(runs) or ())
        unit = "tokens" if all(run.tokens for run in runs) else "FLOPs"
        yield (
            f"the work neither stays fixed nor grows in step with the workers ({amounts} "
            f"{'samples' if all(run.work for run in runs) else unit}), so speedup follows "
            "throughput."
        )
    counts = dict.fromkeys(n for run in runs if (n := run.run.training.parameters))
    if len(counts) > 1:
        yield (
            f"the sizes have {listing(f'{count:,}' for count in counts)} parameters. They are "
            "taken for one model, since stages can hold copies of a layer and shards can be "
            "padded. If the model grows with the size, the speedup means nothing."
        )
    per_token = [run.flops / run.tokens for run in runs if run.flops and run.tokens]
    if per_token and max(per_token) > _SAME_MODEL_FLOPS * min(per_token):
        yield (
            f"a token takes from {abbreviated(min(per_token))} to {abbreviated(max(per_token))} "
            "FLOPs, so the sizes trained different models, and the speedup means nothing. Tell "
            "them apart, as with --name-pattern '{model}'."
        )
    if series.basis == "step" and series.law.source == "assumed" and len(runs) > 1:
        yield (
            "the global batch is not known, so strong scaling is assumed. If the batch per worker "
            "is fixed, the speedup is far too low: pass --scaling weak."
        )
    if (
        series.basis not in RATES
        and recorded.source == "recorded"
        and recorded.scaling != series.law.scaling
    ):
        yield f"{series.law.scaling} scaling was asked for, but the work shows {recorded.scaling}."
    if series.strategy != BEST and not keeps_its_batch(runs):
        batches = listing(run.run.facts.batch_size for run in runs)
        yield f"neither the batch per worker ({batches}) nor the global batch is constant."
    if has_single and series.baseline.world_size > 1:
        yield "the non-distributed runs have another workload, so they are not its baseline."
    if not has_single and lone and series.baseline.world_size > 1:
        yield f"to make {lone} its baseline, call that strategy {NON_DISTRIBUTED}."
    threads = {run.run.facts.threads for run in runs if not run.run.facts.gpus} - {None}
    if len(threads) > 1:
        yield (
            f"CPU workers had {listing(sorted(t or 0 for t in threads))} threads each at different "
            "sizes, which distorts the speedup. Set OMP_NUM_THREADS for all of them."
        )


def _about_point(point: Point) -> Iterator[str]:
    if point.efficiency > SUSPECT_EFFICIENCY:
        yield (
            f"an efficiency of {point.efficiency:.0%} is far above the ideal. Check that the "
            "baseline ran undisturbed, and that the work is as the report states it "
            "(samples_per_epoch, samples_per_step, --scaling)."
        )
    if point.speedup < _SUSPECT_SPEEDUP:
        yield "it is more than five times slower than the baseline. Check the units and the work."
    if len(point.runs) > 1 and is_noisy(point):
        yield f"the runs disagree, from {describe_range(point)}."
    params = [steady.run.params for steady in point.runs]
    differing = [
        key
        for key in sorted({key for values in params for key in values})
        if len({values.get(key) for values in params}) > 1
        and not _VARIES_BY_DESIGN.search(key.lower())
    ]
    if differing:
        yield (
            f"runs that differ in {listing(differing)} are averaged. If that changes the time, "
            "give them different strategies."
        )
    if arguments := _differing_arguments([steady.run.training.arguments for steady in point.runs]):
        yield (
            f"runs whose script got different arguments ({listing(arguments, 3)}) are averaged. If "
            "that changes the time, give them different strategies."
        )


def _differing_arguments(commands: Sequence[Sequence[str]]) -> list[str]:
    """Return the options, each with its values, that only some of the commands have."""
    options = [set(re.split(r" (?=--?[^\W\d])", " ".join(words))) for words in commands]
    partial = set.union(*options) - set.intersection(*options)
    names = {text: re.split("[ =]", text)[0].lstrip("-").lower() for text in partial if text}
    return [f"{text:.40}" for text in sorted(names) if not _VARIES_BY_DESIGN.search(names[text])]
