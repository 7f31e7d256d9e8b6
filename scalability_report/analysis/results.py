"""The whole analysis of a study."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import listing
from scalability_report.analysis.cautions import gather_cautions
from scalability_report.analysis.layouts import BestLayouts, find_contests, winners
from scalability_report.analysis.peaks import peak_tflops
from scalability_report.analysis.scaling import Assumptions, Point, Series, measure_series
from scalability_report.analysis.series import (
    SeriesRuns,
    describe_workload,
    find_baseline,
    form_groups,
    group_by,
)
from scalability_report.analysis.steady import SteadyRun, is_untimed, steady_run
from scalability_report.analysis.targets import Target, aim_at, parse_target
from scalability_report.analysis.workloads import find_workloads
from scalability_report.model import Basis, Ceiling, Exclusion, NoRunsError, Records, Run, Scaling

#: An assumed power from here up is not that of one GPU.
_MAX_WATTS = 1e6
#: A peak from here up was given in another unit than TFLOP/s.
_MAX_TFLOPS = 1e6
#: How many excluded runs an error message names.
_MAX_NAMED = 10
#: With more series than the first, no figure can be read, so only the second many are shown.
_MAX_SERIES, _SERIES_OF_MANY = 32, 8


@dataclass(frozen=True)
class AnalysisOptions:
    """The user's choices of how runs are analysed, checked when they are made."""

    warmup_epochs: int | None = None
    scaling: Scaling | None = None
    include_unfinished: bool = False
    assume_watts: float | None = None
    peak_tflops: float | None = None
    #: The quality to reach, such as `val_loss<=3.3`, in place of any that the source has.
    target: str | None = None

    @property
    def parsed_target(self) -> Target | None:
        return None if self.target is None else parse_target(self.target)

    def __post_init__(self) -> None:
        if self.target is not None:
            parse_target(self.target)
        warmup = self.warmup_epochs
        if warmup is not None and (not isinstance(warmup, int) or warmup < 0):
            raise InputError(f"warmup_epochs must be a whole number from 0 up, not {warmup!r}.")
        if self.scaling not in (None, "strong", "weak"):
            raise InputError(f"scaling must be 'strong', 'weak' or None, not {self.scaling!r}.")
        watts = self.assume_watts
        if watts is not None and not (isinstance(watts, Real) and 0 < watts < _MAX_WATTS):
            raise InputError(f"assume_watts must be a GPU's power, such as 300, not {watts!r}.")
        peak = self.peak_tflops
        if peak is not None and not (isinstance(peak, Real) and 0 < peak < _MAX_TFLOPS):
            raise InputError(
                f"peak_tflops must be one GPU's peak in TFLOP/s, such as 312, not {peak!r}."
            )


@dataclass(frozen=True)
class Results:
    """A study's measured series, with the runs that were excluded and the warnings."""

    records: Records
    options: AnalysisOptions
    #: What the report shows. Where a strategy tried several layouts, their best stand for them.
    series: tuple[Series, ...]
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]
    ceilings: tuple[Ceiling, ...] = ()
    #: Every series as it was run, with one for each layout.
    measured: tuple[Series, ...] = ()
    best_layouts: tuple[BestLayouts, ...] = ()
    #: The best layouts of strategies that are each shown. Only the advice needs them as a series.
    advised_too: tuple[Series, ...] = ()
    #: The series for which the document has no room. Its JSON and CSV files have them.
    unshown: tuple[Series, ...] = ()

    @property
    def choices(self) -> list[BestLayouts]:
        """The best layouts of the workloads that tried more than one at some size."""
        return [best for best in self.best_layouts if best.is_choice]

    @property
    def measured_points(self) -> list[tuple[Series, Point]]:
        """Every point of every layout, with its series."""
        return [(series, point) for series in self.measured for point in series.points]

    @property
    def points(self) -> list[tuple[Series, Point]]:
        """Every point that the report shows, with its series."""
        return [(series, point) for series in self.series for point in series.points]

    @cached_property
    def runs(self) -> list[SteadyRun]:
        return [run for _, point in self.measured_points for run in point.runs]

    @property
    def bases(self) -> list[Basis]:
        return list(dict.fromkeys(series.basis for series in self.series))


def analyse(records: Records, options: AnalysisOptions) -> Results:
    """Group the usable runs into series and measure them. Raise NoRunsError if there are none."""
    if target := options.parsed_target:
        records = replace(records, runs=tuple(aim_at(records.runs, target)))
    judged = [
        steady_run(r, options.warmup_epochs, options.include_unfinished) for r in records.runs
    ]
    usable = [run for run in judged if isinstance(run, SteadyRun)]
    excluded = (*records.excluded, *(run for run in judged if isinstance(run, Exclusion)))
    if not usable:
        raise NoRunsError(_nothing_usable(records.title, excluded))
    workloads = find_workloads([steady.run for steady in usable])
    groups = form_groups([replace(s, workload=w) for s, w in zip(usable, workloads, strict=True)])
    untimed = [r for r in records.runs if is_untimed(r) and not r.quality.time_to_target_s]
    measured = _measure(groups, options, untimed)
    contests = find_contests(measured, excluded)
    won = _measure([winners(each) for each in contests], options, untimed)
    best = [BestLayouts(each, series) for each, series in zip(contests, won, strict=True)]
    of_layouts = [series for series, group in zip(measured, groups, strict=True) if group.layout]
    shown, advised_too = _choose_shown(measured, of_layouts, best)
    notes, unshown = [*records.notes, *_unused_scores(records.runs, target)], []
    if len(shown) > _MAX_SERIES:
        longest = set(map(id, sorted(shown, key=lambda s: -len(s.points))[:_SERIES_OF_MANY]))
        unshown = [series for series in shown if id(series) not in longest]
        notes.insert(
            0,
            f"Of {len(shown):,} series, the {_SERIES_OF_MANY} with the most sizes are shown. "
            "summary.csv and report.json have them all.",
        )
        shown = [series for series in shown if id(series) in longest]
    return Results(
        records,
        options,
        tuple(shown),
        excluded,
        (*notes, *gather_cautions(shown, measured, best, options.assume_watts)),
        unshown=tuple(unshown),
        measured=tuple(measured),
        best_layouts=tuple(best),
        advised_too=tuple(advised_too),
    )


def _unused_scores(runs: Sequence[Run], target: Target | None) -> list[str]:
    """Return a note on a table's columns that could be a quality figure, and are not the target."""
    names = dict.fromkeys(n for run in runs if run.source == "table" for n in run.quality.scores)
    unused = [name for name in names if not (target and target.name == name)]
    text = f"These columns are not used, unless --target names one: {listing(unused, 12)}."
    return [text] if unused else []


def _was_meant_for(run: Run, group: SeriesRuns) -> bool:
    """Return whether a run without a time would have been of this group."""
    members = [steady.run for steady in group.representatives]
    alike = [one for one in members if one.world_size == run.world_size]
    facts = ("gpu_model", "global_batch_size", "layout") if alike else ("gpu_model",)
    return any(
        (one.strategy, one.workload) == (run.strategy, run.workload)
        and all(getattr(run.facts, name) in (None, getattr(one.facts, name)) for name in facts)
        for one in alike or members
    )


def _measure(
    groups: Sequence[SeriesRuns], options: AnalysisOptions, untimed: Sequence[Run]
) -> list[Series]:
    """Return a measured, labelled series for each group."""
    workloads = {group.first.workload for group in groups}
    models = [workload.model_words() for workload in workloads]
    telling = {key for words in models for key in words if len({m.get(key) for m in models}) > 1}
    aspects = [
        describe_workload(group)
        | {key: text for key, text in group.first.workload.model_words().items() if key in telling}
        for group in groups
    ]
    one_gpu_model = len({workload.gpu_model for workload in workloads}) == 1
    singles = [group for group in groups if group.first.run.world_size == 1]
    measured = []
    for group, words, label in zip(groups, aspects, _labels(groups, aspects), strict=True):
        # Among several GPU models, the user's peak can only be meant for those that we lack.
        workload = group.first.workload
        needs_peak = one_gpu_model or not peak_tflops(workload.gpu_model, workload.precision)
        peak = options.peak_tflops if needs_peak else None
        given = Assumptions(options.scaling, options.assume_watts, peak)
        baseline = find_baseline(group, singles)
        series = measure_series(group, baseline, given, ", ".join(words.values()), label)
        missed = tuple(run for run in untimed if _was_meant_for(run, group))
        measured.append(replace(series, untimed=missed))
    return measured


def _choose_shown(
    measured: Sequence[Series], of_layouts: Sequence[Series], best: Sequence[BestLayouts]
) -> tuple[list[Series], list[Series]]:
    """Return the series that the report shows, and the further ones that it gives advice for.

    The series `of_layouts` can be hundreds, so their best layouts are shown in their place. Those
    stand for the other strategies that competed too, or a winner would be listed twice.
    """
    owner = {id(point.runs): id(series) for series in measured for point in series.points}
    layouts, replaced = set(map(id, of_layouts)), set()
    partly_unknown = {id(s) for s in measured if not all(p.layout for p in s.points)}
    shown, advised_too = [], []
    for one in best:
        entered = {owner[id(point.runs)] for contest in one.contests for point in contest.points}
        if entered & layouts:
            shown.append(one.series)
            replaced |= (entered & layouts) | (entered - partly_unknown)
        elif one.is_choice and len({owner[id(point.runs)] for point in one.series.points[1:]}) > 1:
            advised_too.append(one.series)
    return [*shown, *(series for series in measured if id(series) not in replaced)], advised_too


def _labels(groups: Sequence[SeriesRuns], workloads: Sequence[dict[str, str]]) -> list[str]:
    """Return a unique label for each group: its strategy, and what sets its workload apart."""
    aspects = [
        {
            **{key: text for key, text in words.items() if not (group.layout and key == "batch")},
            "layout": group.layout,
            "basis": f"by {group.basis}",
            "kind": "independent copies" if group.first.run.facts.independent else "",
        }
        for group, words in zip(groups, workloads, strict=True)
    ]
    by_strategy = group_by(zip(groups, aspects, strict=True), lambda pair: pair[0].strategy)
    varying = {
        (strategy, key)
        for strategy, pairs in by_strategy.items()
        for key in {key for _, own in pairs for key in own}
        if len({own.get(key) for _, own in pairs}) > 1
    }
    labels: dict[str, None] = {}
    for group, own in zip(groups, aspects, strict=True):
        telling = [text for key, text in own.items() if text and (group.strategy, key) in varying]
        label = f"{group.strategy} ({', '.join(telling)})" if telling else group.strategy
        labels[f"{label} [{len(labels) + 1}]" if label in labels else label] = None
    return list(labels)


def _nothing_usable(title: str, excluded: Sequence[Exclusion]) -> str:
    lines = [f"“{title}” has no usable run:"]
    lines += [f"  {exclusion.run}: {exclusion.reason}" for exclusion in excluded[:_MAX_NAMED]]
    if len(excluded) > _MAX_NAMED:
        lines.append(f"  and {len(excluded) - _MAX_NAMED} more")
    if any(exclusion.kind == "unfinished" for exclusion in excluded):
        lines.append(
            "`scalability sync` publishes jobs that have ended; `scalability report "
            "--include-unfinished` counts what the others completed."
        )
    return "\n".join(lines)
