"""What changed between two studies, size by size, beyond the noise."""

from __future__ import annotations

import math
import os
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import counted, printable
from scalability_report.comparison import text
from scalability_report.comparison.changes import Change, measure_change
from scalability_report.comparison.matching import Unmatched, match
from scalability_report.comparison.noise import estimate_noise
from scalability_report.comparison.sides import Side, parse_side, read_side
from scalability_report.report import export
from scalability_report.study import Study

__all__ = ["Comparison", "compare"]

SCHEMA_VERSION = 1
#: Marks a name as an experiment's, in case a file or folder has the same name.
EXPERIMENT_PREFIX = "experiment:"

Source = Study | str | os.PathLike[str]


@dataclass(frozen=True)
class Comparison:
    """What changed from study `a`, the reference, to study `b`."""

    a: str
    b: str
    points: tuple[Change, ...]
    not_compared: tuple[Unmatched, ...]
    max_slowdown_pct: float | None
    #: Remarks on either side as a whole, and not on one point.
    notes: tuple[str, ...]

    @property
    def regressions(self) -> list[Change]:
        """The points that are slower beyond the noise, and by more than any limit."""
        limit = self.max_slowdown_pct or 0
        return [one for one in self.points if one.verdict == "slower" and one.exceeds(limit)]

    @property
    def failed_sizes(self) -> list[Unmatched]:
        """The sizes that A has, and whose run in B failed or was excluded."""
        return [one for one in self.not_compared if one.failed]

    @property
    def passed(self) -> bool | None:
        """Whether B has no regression and no failed size. None if no limit was given."""
        return (
            None if self.max_slowdown_pct is None else not (self.regressions or self.failed_sizes)
        )

    @property
    def warnings(self) -> list[str]:
        """Sentences on what was not compared, what differs and what was assumed."""
        told = [(one, remark) for one in self.points for remark in self._cautions(one)]
        left_out = text.by_place((one, one.reason) for one in self.not_compared)
        return [*(f"Not compared: {line}" for line in left_out), *self.notes, *text.by_place(told)]

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `scalability compare --json` prints."""
        return {
            "schema_version": SCHEMA_VERSION,
            "a": self.a,
            "b": self.b,
            "max_slowdown_pct": self.max_slowdown_pct,
            "passed": self.passed,
            "points": [asdict(one) for one in self.points],
            "not_compared": [asdict(one) for one in self.not_compared],
            "warnings": self.warnings,
        }

    def __str__(self) -> str:
        lines = [text.headline(self.points)]
        if self.not_compared:
            lines.append(f"Not compared: {text.places(self.not_compared)}.")
        if self.max_slowdown_pct is not None:
            limit = f"more than {self.max_slowdown_pct:g} % slower"
            if self.passed:
                lines.append(f"Passed: no point that was compared is {limit}, beyond the noise.")
            if self.regressions:
                lines.append(f"Failed: B is {limit} for {text.places(self.regressions)}.")
            if self.failed_sizes:
                lines.append(f"Failed: B has no usable run for {text.places(self.failed_sizes)}.")
        if self._undecided:
            lines.append(f"Over the limit, but within the noise: {text.places(self._undecided)}.")
        sides = f"A: {printable(self.a)}\nB: {printable(self.b)}"
        return "\n\n".join([sides, *text.tables(self.points), "\n".join(lines)])

    @property
    def _undecided(self) -> list[Change]:
        """The points that are slower by more than the limit, but within the noise."""
        limit = math.inf if self.max_slowdown_pct is None else self.max_slowdown_pct
        return [one for one in self.points if one.verdict == "within_noise" and one.exceeds(limit)]

    def _cautions(self, change: Change) -> list[str]:
        cautions = [f"compared although {difference}" for difference in change.differences]
        limit = self.max_slowdown_pct
        if change in self._undecided:
            cautions.append(
                f"the slowdown is over {limit:g} % but within the noise, so it does not count; "
                "more repeats would decide it"
            )
        elif limit and change.verdict == "within_noise" and change.noise_fraction * 100 > limit:
            cautions.append(f"the noise is over {limit:g} %, so such a slowdown could go unseen")
        if change.assumed_spread:
            cautions.append(
                "no repeats show the spread, so runs are assumed to vary by "
                f"{change.assumed_spread * 100:.0f} % (one standard deviation)"
            )
        return [*cautions, *change.remarks]


def compare(
    a: Source,
    b: Source,
    *,
    tracking_uri: str | os.PathLike[str] | None = None,
    max_slowdown_pct: float | None = None,
    allow_differences: bool = False,
) -> Comparison:
    """Compare `b` with the reference `a`.

    Each is a `Study`, a report.json, a report's folder, or the name of an MLflow experiment.

    Args:
        max_slowdown_pct: The limit that decides `passed`.
        allow_differences: Also compare points that differ in workload, layout or hardware.

    Raises:
        InputError: A side cannot be read, or no point can be compared.
    """
    limit = max_slowdown_pct
    if limit is not None and not (isinstance(limit, Real) and 0 <= float(limit) < math.inf):
        raise InputError(f"The slowdown must be a percentage from 0 up, such as 5, not {limit!r}.")
    first, second = _read(a, tracking_uri), _read(b, tracking_uri)
    pairs, unmatched = match(first, second, allow_differences)
    if not pairs:
        lines = [f"Nothing in A ({first.name}) can be compared with B ({second.name}):"]
        lines += [f"  {line}" for line in text.by_place((u, u.reason) for u in unmatched)[:20]]
        if match(first, second, True)[0]:
            lines.append("If the difference is what you want to measure, add --allow-differences.")
        else:
            lines.append("Run both with the same strategy name, sizes and workload.")
        raise InputError("\n".join(lines))
    noises = zip(pairs, estimate_noise(pairs), strict=True)
    changes = tuple(measure_change(pair, noise, limit) for pair, noise in noises)
    notes = [
        f"{name} leaves out {counted(len(side.excluded), 'run')}; its report says why."
        for name, side in (("A", first), ("B", second))
        if side.excluded
    ]
    if shared := first.run_ids & second.run_ids:
        notes.append(f"A and B share {counted(len(shared), 'run')}, which hides part of a change.")
    return Comparison(first.name, second.name, changes, tuple(unmatched), limit, tuple(notes))


def _read(source: Source, tracking_uri: str | os.PathLike[str] | None) -> Side:
    """Read one side from a study, a report's file or folder, or an MLflow experiment."""
    if isinstance(source, Study):
        return _side_of(source)
    name = os.fspath(source)
    if not name.strip():
        raise InputError("A side is empty. Name an experiment, a report.json or a report's folder.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser raises on ~nobody.
    if os.path.isfile(path / "report.json"):  # noqa: PTH113  Path's raises on a long name.
        return read_side(path / "report.json")
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if not name.startswith(EXPERIMENT_PREFIX) and (
        not isinstance(source, str)
        or name.lower().endswith((".json", "/"))
        or (os.path.lexists(path) and not is_folder)
    ):
        return read_side(path / "report.json" if is_folder else path)
    try:
        study = Study.from_mlflow(name.removeprefix(EXPERIMENT_PREFIX), tracking_uri=tracking_uri)
    except InputError as error:
        found = "a folder without a report.json" if is_folder else "not a file or a report's folder"
        raise InputError(f"“{name}” is {found}, and not a usable experiment. {error}") from None
    return _side_of(study)


def _side_of(study: Study) -> Side:
    from scalability_report.report.explanation import point_fields  # Late: it loads Matplotlib.

    results = study.results
    report = {
        "schema_version": export.SCHEMA_VERSION,
        "points": [
            export.point_row(series, point) | point_fields(series, point) | {"basis": series.basis}
            for series, point in results.measured_points
        ],
        "runs": export.run_rows(results),
        "excluded": list(map(export.exclusion_row, results.excluded)),
    }
    return parse_side(report, f"“{results.records.title}” from {results.records.origin}")
