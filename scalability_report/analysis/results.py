"""The whole analysis of a study."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from scalability_profiling.errors import InputError
from scalability_report.analysis.cautions import gather_cautions
from scalability_report.analysis.scaling import Point, Series, measure_series
from scalability_report.analysis.series import (
    SeriesRuns,
    describe_workload,
    find_baseline,
    form_groups,
)
from scalability_report.analysis.steady import SteadyRun, steady_run
from scalability_report.model import Basis, Ceiling, Exclusion, NoRunsError, Records, Scaling

#: An assumed power from here up is not that of one GPU.
_MAX_WATTS = 1e6
#: How many excluded runs an error message names.
_MAX_NAMED = 10


@dataclass(frozen=True)
class AnalysisOptions:
    """The user's choices of how runs are analysed, checked when they are made."""

    warmup_epochs: int | None = None
    scaling: Scaling | None = None
    include_unfinished: bool = False
    assume_watts: float | None = None

    def __post_init__(self) -> None:
        warmup = self.warmup_epochs
        if warmup is not None and (not isinstance(warmup, int) or warmup < 0):
            raise InputError(f"warmup_epochs must be a whole number from 0 up, not {warmup!r}.")
        if self.scaling not in (None, "strong", "weak"):
            raise InputError(f"scaling must be 'strong', 'weak' or None, not {self.scaling!r}.")
        watts = self.assume_watts
        if watts is not None and not (isinstance(watts, Real) and 0 < watts < _MAX_WATTS):
            raise InputError(f"assume_watts must be a GPU's power, such as 300, not {watts!r}.")


@dataclass(frozen=True)
class Results:
    """A study's measured series, with the runs that were excluded and the warnings."""

    records: Records
    options: AnalysisOptions
    series: tuple[Series, ...]
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]
    ceilings: tuple[Ceiling, ...] = ()

    @property
    def points(self) -> list[tuple[Series, Point]]:
        """Every measured point, with its series."""
        return [(series, point) for series in self.series for point in series.points]

    @property
    def runs(self) -> list[SteadyRun]:
        return [run for _, point in self.points for run in point.runs]

    @property
    def bases(self) -> list[Basis]:
        return list(dict.fromkeys(series.basis for series in self.series))


def analyse(records: Records, options: AnalysisOptions) -> Results:
    """Group the usable runs into series and measure them. Raise NoRunsError if there are none."""
    judged = [
        steady_run(r, options.warmup_epochs, options.include_unfinished) for r in records.runs
    ]
    usable = [run for run in judged if isinstance(run, SteadyRun)]
    excluded = (*records.excluded, *(run for run in judged if isinstance(run, Exclusion)))
    if not usable:
        raise NoRunsError(_nothing_usable(records.title, excluded))
    groups = form_groups(usable)
    series = tuple(
        measure_series(
            group,
            find_baseline(group, groups),
            options.scaling,
            options.assume_watts,
            workload=", ".join(describe_workload(group).values()),
            label=label,
        )
        for group, label in zip(groups, _labels(groups), strict=True)
    )
    return Results(
        records,
        options,
        series,
        excluded,
        (*records.notes, *gather_cautions(series, options.assume_watts)),
    )


def _labels(groups: Sequence[SeriesRuns]) -> list[str]:
    """Return a unique label for each group: its strategy, and what sets its workload apart."""
    aspects = [{**describe_workload(group), "basis": f"by {group.basis}"} for group in groups]
    labels: list[str] = []
    for group, own in zip(groups, aspects, strict=True):
        siblings = [a for g, a in zip(groups, aspects, strict=True) if g.strategy == group.strategy]
        telling = [text for key, text in own.items() if any(s.get(key) != text for s in siblings)]
        label = f"{group.strategy} ({', '.join(telling)})" if telling else group.strategy
        labels.append(f"{label} [{len(labels) + 1}]" if label in labels else label)
    return labels


def _nothing_usable(title: str, excluded: Sequence[Exclusion]) -> str:
    lines = [f"“{title}” has no usable run:"]
    lines += [f"  {exclusion.run}: {exclusion.reason}" for exclusion in excluded[:_MAX_NAMED]]
    if len(excluded) > _MAX_NAMED:
        lines.append(f"  and {len(excluded) - _MAX_NAMED} more")
    if any(exclusion.kind == "unfinished" for exclusion in excluded):
        lines.append(
            "`scalability sync` publishes jobs that have ended; --include-unfinished counts what "
            "the others completed."
        )
    return "\n".join(lines)
