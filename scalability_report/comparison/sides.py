"""One side of a comparison: the points of a report.json, checked."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.nesting import load_json
from scalability_report.model import Basis, Exclusion
from scalability_report.report.export import SCHEMA_VERSION

CATEGORIES = ("compute", "communication", "waiting", "data_loading", "other")

_REMEDY = "Give a report.json as `scalability report` wrote it."
# The first release gave an exclusion no kind. These are its reasons for a job that failed.
_FAILED_JOB = re.compile("its status is |the job |its “")
#: MLflow's run ids are this long. A table's rows have shorter ids, which only number them.
_RUN_ID_LENGTH = 32
#: Numbers beyond these, far from any real time or rate, mean that the report is damaged.
_TINY, _HUGE = 1e-30, 1e30
_COUNTS = ("batch_size", "global_batch_size", "dataset_size", "nodes", "gpus")
#: This reads the stored format: in a released version's report.json, `workload` is one text, and no
#: field holds its name alone. Its words for batch and data depend on which other sizes were run.
_SIZES_IN_WORDS = re.compile(r"(global )?batch [\d,]+|[\d,]+ samples( per worker)?")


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


@dataclass(frozen=True)
class Side:
    """One of the two studies in a comparison."""

    name: str
    points: tuple[ComparedPoint, ...]
    excluded: tuple[Exclusion, ...]
    run_ids: frozenset[str]

    def why_lost(self, strategy: str, world_size: int) -> str | None:
        """Return words for the excluded run that may be why a size has no point, or None."""
        if any((p.strategy, p.world_size) == (strategy, world_size) for p in self.points):
            return None
        for one in self.excluded:
            if one.world_size == world_size and one.strategy in (None, strategy):
                return f"excludes its run ({one.run}: {one.reason})"
        for one in self.excluded:
            if one.world_size is None and one.kind != "unusable":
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
    for index, row in enumerate(rows):
        try:
            points.append(_point(row, runs))
        except ValueError as error:
            raise InputError(f"{name} is damaged at points[{index}]: {error}. {_REMEDY}") from None
    ids = {one for run in runs if len(one := str(run.get("run_id"))) >= _RUN_ID_LENGTH}
    excluded = tuple(map(_exclusion, _objects(report.get("excluded"))))
    return Side(name, tuple(points), excluded, frozenset(ids))


def _point(row: object, runs: list[dict[str, Any]]) -> ComparedPoint:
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
    keys = ("strategy", "workload", "world_size")
    runs = [run for run in runs if all(run.get(key) == row.get(key) for key in keys)]
    times_s = _run_times_s(runs, basis)
    return ComparedPoint(
        strategy=strategy,
        workload=_text(row, "workload"),
        world_size=size,
        size_unit=_text(row, "size_unit") or "rank",
        basis=basis,
        runs=_count(row, "runs") or 1,
        time_s=time_s,
        time_std_s=_number(row, f"{basis}_time_std_s"),
        # Rounding can leave a part that is found by subtraction just below 0.
        breakdown_s={c: _number(parts, c, -1e-6 * time_s) for c in CATEGORIES} if parts else None,
        scaled_up=row.get("scaled_up") is True,
        facts=_facts(row, runs),
        run_times_s=times_s if len(times_s) == _count(row, "runs") else (),
        breakdown_from={key: _text(sources, key) for key in sources if sources[key]},
    )


def _run_times_s(runs: list[dict[str, Any]], basis: Basis) -> tuple[float, ...]:
    key = "samples_per_s" if basis == "sample" else f"{basis}_time_s"
    values = filter(None, (_number(run, key) for run in runs))
    return tuple(1 / value if basis == "sample" else value for value in values)


def _time(row: Mapping[str, Any]) -> tuple[Basis, float]:
    """Return a row's basis, and its seconds per epoch, step or sample."""
    by_epoch = any(row.get(key) is not None for key in ("epoch_time_std_s", "gpu_hours_per_epoch"))
    if row.get("epoch_time_s") is None and (by_epoch or "epoch_time_s" not in row):
        raise ValueError("it lacks epoch_time_s")
    keys: dict[Basis, str] = {"epoch": "epoch_time_s", "step": "step_time_s"}
    # A series that rests on throughput has no scaling law, though it may know its step time.
    if row.get("scaling", "") is None and row.get("samples_per_s") is not None:
        del keys["step"]
    keys["sample"] = "samples_per_s"
    for basis, key in keys.items():
        if (value := _number(row, key, _TINY)) is not None:
            return basis, 1 / value if basis == "sample" else value
    raise ValueError("it has no epoch_time_s, step_time_s or samples_per_s")


def _facts(row: Mapping[str, Any], runs: list[dict[str, Any]]) -> dict[str, str | int]:
    """Return what is known of a point's work, hardware and software, by name."""
    facts: dict[str, str | int | None] = {key: _count(row, key) for key in _COUNTS}
    facts["gpu_model"] = _text(row, "gpu_model") or None
    name = _text(row, "workload")
    if "batch_size" in row:
        words = name.removesuffix(_text(row, "gpu_model")).split(", ")
        name = ", ".join(word for word in words if word and not _SIZES_IN_WORDS.fullmatch(word))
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
    return exclusion.at(row.get("strategy"), row.get("world_size"))
