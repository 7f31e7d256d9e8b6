"""One side of a comparison: the points of a report.json, checked."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import stdev
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.layout import LAYOUT_KEYS, Layout
from scalability_profiling.shared.nesting import load_json
from scalability_report.analysis.series import group_by
from scalability_report.model import RATES, Basis, Exclusion
from scalability_report.report.export import SCHEMA_VERSION
from scalability_report.sources.table.names import workload_name

CATEGORIES = ("compute", "communication", "waiting", "data_loading", "other")

_REMEDY = "Give a report.json as `scalability report` wrote it."
# The first release gave an exclusion no kind. These are its reasons for a job that failed.
_FAILED_JOB = re.compile("its status is |the job |its “")
#: MLflow's run ids are this long. A table's rows have shorter ids, which only number them.
_RUN_ID_LENGTH = 32
#: Numbers beyond these, far from any real time or rate, mean that the report is damaged.
_TINY, _HUGE = 1e-30, 1e30
_COUNTS = (
    *("batch_size", "global_batch_size", "dataset_size", "nodes", "gpus"),
    *("parameters", "sequence_length"),
)
#: The key of each basis's speed. Where a report does not name its basis, the first with a value is.
_SPEEDS: dict[Basis, str] = {
    "epoch": "epoch_time_s",
    "step": "step_time_s",
    "token": "tokens_per_s",
    "sample": "samples_per_s",
    "flop": "flops_per_s",
}


@dataclass(frozen=True)
class ComparedPoint:
    """A strategy and workload at one size."""

    strategy: str
    workload: str
    world_size: int
    size_unit: str
    basis: Basis
    runs: int
    time_s: float
    time_std_s: float | None
    breakdown_s: Mapping[str, float | None] | None
    scaled_up: bool
    #: What it did and ran on, as far as that is known.
    facts: Mapping[str, str | int]
    #: The time of each run. Empty unless the report gives all of them.
    run_times_s: tuple[float, ...]
    #: What compute and communication were measured with.
    breakdown_from: Mapping[str, str]
    layout: Layout | None = None
    #: Words for the layout, if its strategy has several at this size.
    layout_words: str = ""

    def may_have(self, layout: Layout | None) -> bool:
        """Return whether its layout agrees with another in all that both state."""
        if self.layout is None or layout is None:
            return True
        values = zip(vars(self.layout).values(), vars(layout).values(), strict=True)
        return all(own == other or None in (own, other) for own, other in values)


@dataclass(frozen=True)
class Side:
    """One of the two studies in a comparison."""

    name: str
    points: tuple[ComparedPoint, ...]
    excluded: tuple[Exclusion, ...]
    run_ids: frozenset[str]

    def why_lost(self, point: ComparedPoint) -> str | None:
        """Return words for the excluded run that may be why it lacks the other side's point."""
        place, names = (point.strategy, point.world_size), {None, point.facts["workload"]}
        here = [p for p in self.points if (p.strategy, p.world_size) == place]
        if any(point.may_have(p.layout) and p.facts["workload"] in names for p in here):
            return None
        for one in self.excluded:
            is_there = one.world_size == point.world_size and one.strategy in (None, point.strategy)
            # Beside other points of its size, only a run that says what it tried can be this one.
            is_named = not here or (one.workload is not None and one.workload in names)
            if is_there and point.may_have(one.layout) and is_named:
                return f"excludes its run ({one.run}: {one.reason})"
        for one in self.excluded:
            if not here and one.world_size is None and one.kind != "unusable":
                return f"lacks it, and excludes a run of unknown size ({one.run}: {one.reason})"
        return None


def read_side(path: Path) -> Side:
    """Read a side from a report.json. Raise InputError if it is unreadable or not a report."""
    try:
        with path.open("rb") as file:
            # A PDF or a database that was named by mistake need not be read to its end.
            data = file.read(64)
            if data.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b""):
                data += file.read()
            else:
                raise ValueError("it does not start with {")
        report = load_json(data, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({describe_error(error)}). {_REMEDY}") from None
    except ValueError as error:
        cause = describe_error(error) if data.strip() else "it is empty"
        raise InputError(f"{path} is not a report in JSON: {cause}. {_REMEDY}") from None
    return parse_side(report, str(path))


def parse_side(report: Mapping[str, Any], name: str) -> Side:
    """Check a decoded report.json, and return it as a side. `name` is for messages."""
    rows, version = report.get("points"), report.get("schema_version")
    if not isinstance(rows, list) or type(version) not in (int, float):
        raise InputError(
            f"{name} is not a scalability report: it needs a schema_version and a list of points. "
            + _REMEDY
        )
    if version != SCHEMA_VERSION:
        raise InputError(
            f"{name} has schema_version {version}, and this release reads {SCHEMA_VERSION}. "
            "Upgrade scalability-report."
        )
    if not rows:
        raise InputError(f"{name} has no points. {_REMEDY}")
    runs, points = _objects(report.get("runs")), []
    runs_by_place = group_by(runs, _place)
    for index, row in enumerate(rows):
        try:
            points.append(_point(row, runs_by_place))
        except ValueError as error:
            raise InputError(f"{name} is damaged at points[{index}]: {error}. {_REMEDY}") from None
    ids = {one for run in runs if len(one := str(run.get("run_id"))) >= _RUN_ID_LENGTH}
    excluded = tuple(map(_exclusion, _objects(report.get("excluded"))))
    return Side(name, _with_layout_words(points), excluded, frozenset(ids))


def _with_layout_words(points: list[ComparedPoint]) -> tuple[ComparedPoint, ...]:
    places = group_by(points, lambda point: (point.strategy, point.world_size))
    several = {place for place, some in places.items() if len({p.layout for p in some}) > 1}
    return tuple(
        replace(p, layout_words=str(p.layout))
        if p.layout and (p.strategy, p.world_size) in several
        else p
        for p in points
    )


def _point(row: object, runs_by_place: Mapping[str, list[dict[str, Any]]]) -> ComparedPoint:
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    strategy, size = _text(row, "strategy"), _count(row, "world_size")
    if not strategy or not size:
        raise ValueError("it needs a strategy and a world_size from 1 up")
    basis, time_s = _time(row)
    parts = row.get("breakdown_s")
    if not (parts is None or isinstance(parts, dict)):
        raise ValueError("breakdown_s is not an object")
    if _count(row, "runs") == 0:
        raise ValueError("runs is 0")
    sources = row.get("breakdown_from") or {}
    if not isinstance(sources, dict):
        raise ValueError("breakdown_from is not an object")
    runs, layout = runs_by_place.get(_place(row), []), _layout(row)
    times_s = _times_s(runs, basis)
    times_s = times_s if len(times_s) == _count(row, "runs") else ()
    time_std_s = _number(row, f"{basis}_time_std_s")
    if basis in RATES and len(times_s) > 1:  # A report stores no spread of a throughput.
        time_std_s = stdev(times_s)
    return ComparedPoint(
        strategy=strategy,
        workload=_text(row, "workload"),
        world_size=size,
        size_unit=_text(row, "size_unit") or "rank",
        basis=basis,
        runs=_count(row, "runs") or 1,
        time_s=time_s,
        time_std_s=time_std_s,
        # Rounding can leave a part that is found by subtraction just below 0.
        breakdown_s={c: _number(parts, c, -1e-6 * time_s) for c in CATEGORIES} if parts else None,
        scaled_up=row.get("scaled_up") is True,
        facts=_facts(row, runs, layout),
        run_times_s=times_s,
        breakdown_from={key: _text(sources, key) for key in sources if sources[key]},
        layout=layout,
    )


def _times_s(rows: Sequence[Mapping[str, Any]], basis: Basis) -> tuple[float, ...]:
    """Return the seconds per unit of work of each row that gives its speed in this basis."""
    values = filter(None, (_number(row, _SPEEDS[basis], _TINY) for row in rows))
    return tuple(1 / value if basis in RATES else value for value in values)


def _time(row: Mapping[str, Any]) -> tuple[Basis, float]:
    """Return a row's basis, and its seconds per epoch, step, sample, token or FLOP."""
    by_epoch = any(row.get(key) is not None for key in ("epoch_time_std_s", "gpu_hours_per_epoch"))
    if row.get("epoch_time_s") is None and (by_epoch or "epoch_time_s" not in row):
        raise ValueError("it lacks epoch_time_s")
    # A series that rests on throughput has a speedup and no scaling law. It may know its steps.
    by_rate = row.get("scaling", "") is None and row.get("speedup", "") is not None
    order = sorted(_SPEEDS, key=lambda one: (one != row.get("basis"), by_rate and one == "step"))
    for basis in order:
        if times_s := _times_s([row], basis):
            return basis, times_s[0]
    raise ValueError(f"it has none of {', '.join(_SPEEDS.values())}")


def _layout(row: Mapping[str, Any]) -> Layout | None:
    """Return a row's layout. A released version's report has none."""
    if (stored := row.get("layout")) is None:
        return None
    if not isinstance(stored, dict) or not _count(stored, "dp"):
        raise ValueError("layout is not an object with a dp")
    values = {"accumulation": row.get("accumulation"), **stored}
    return Layout(**{key: n for key in LAYOUT_KEYS if (n := _count(values, key)) is not None})


def _place(row: Mapping[str, Any]) -> str:
    """Return a text that a point shares with its runs."""
    return repr([row.get(key) for key in ("strategy", "workload", "world_size", "layout")])


def _facts(
    row: Mapping[str, Any], runs: list[dict[str, Any]], layout: Layout | None
) -> dict[str, str | int]:
    """Return what is known of a point's work, hardware and software, by name."""
    facts: dict[str, str | int | None] = {key: _count(row, key) for key in _COUNTS}
    facts |= {key: _text(row, key) or None for key in ("gpu_model", "precision")}
    if layout:
        facts["layout"] = str(replace(layout, zero=None, micro_batch=None))
        facts |= {key: getattr(layout, key) for key in ("zero", "micro_batch", "accumulation")}
    name = _text(row, "workload")
    if "batch_size" in row:
        name = workload_name(name, _text(row, "gpu_model"), _text(row, "precision"))
    facts["workload"] = name
    found: dict[str, set[str]] = {}
    for run in runs:
        versions = run["versions"] if isinstance(run.get("versions"), dict) else {}
        told = {key: run.get(key) for key in ("cpu_model", "backend")}
        told |= {key: _count(run, key) for key in ("cpu_cores", "threads")}
        for key, value in {**told, **{f"{k} version": v for k, v in versions.items()}}.items():
            if value is not None:
                found.setdefault(key, set()).add(str(value))
    facts.update({key: " + ".join(sorted(values)) for key, values in found.items()})
    return {key: value for key, value in facts.items() if value is not None}


def _number(row: Mapping[str, Any], key: str, least: float = 0) -> float | None:
    if (value := row.get(key)) is None:
        return None
    if type(value) not in (int, float) or not least <= value < _HUGE:
        raise ValueError(f"{key} is {json.dumps(value)[:40]}, and must be a positive number")
    return float(value)


def _count(row: Mapping[str, Any], key: str) -> int | None:
    value = _number(row, key)
    if value is not None and value != math.floor(value):
        raise ValueError(f"{key} is {value}, and must be a whole number")
    return None if value is None else int(value)


def _text(row: Mapping[str, Any], key: str) -> str:
    value = row.get(key)
    if not (value is None or isinstance(value, str)):
        raise ValueError(f"{key} is {json.dumps(value)[:40]}, and must be text")
    return value or ""


def _objects(value: object) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict. Raise ValueError if a key has two values.

    A merge gone wrong leaves a key twice, and JSON readers silently keep the last.
    """
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"it gives {key} twice")
        found[key] = value
    return found


def _exclusion(row: Mapping[str, Any]) -> Exclusion:
    run, reason = str(row.get("run")), str(row.get("reason"))
    failed = row["kind"] != "unusable" if "kind" in row else _FAILED_JOB.match(reason)
    exclusion = Exclusion(run, reason, kind="failed" if failed else "unusable")
    with contextlib.suppress(ValueError):  # It is still an exclusion, of whichever layout.
        exclusion = replace(exclusion, layout=_layout(row))
    if isinstance(workload := row.get("workload"), str):
        exclusion = replace(exclusion, workload=workload)
    return exclusion.at(row.get("strategy"), row.get("world_size"))
