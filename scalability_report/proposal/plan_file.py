"""Read and check a proposal's plan. Every error names its key."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import printable
from scalability_report.analysis.request import DEFAULT_MIN_EFFICIENCY, make_request
from scalability_report.model import MAX_WORLD_SIZE, Basis
from scalability_report.proposal.source import SOURCE_KEYS
from scalability_report.render.document import Paper
from scalability_report.settings_table import Flag, SettingsTable, read_toml

Unit = Literal["node-hours", "gpu-hours", "core-hours"]
Axes = Literal["log", "linear"]

_KEYS = (
    *("title", "authors", "description", "unit", "unit_factor", "unit_name", "margin"),
    *("gpus_per_node", "cores_per_node", "min_efficiency", "time_limit", "grid_intensity"),
    *("assume_watts", "axes", "paper", "runs", *SOURCE_KEYS),
)
_WORK: dict[str, Basis] = {
    "epochs": "epoch",
    "steps": "step",
    "samples": "sample",
    "tokens": "token",
}
_RUN_KEYS = (
    *("name", "count", *_WORK, "to_target", "strategy", "workers", "startup_s", "time_limit"),
    *("checkpoint_s", "checkpoint_every", "validation_s", "validation_every"),
)
#: Limits far above any real plan: on work, on seconds, and on factors, watts and grams.
_MAX_WORK, _MAX_SECONDS, _MAX_FACTOR = 1e18, 1e6, 1e6
#: A table of runs is kept on one page, which holds no more rows than this.
_MAX_KINDS = 24
#: The characters of a name that a table's cell has room for.
_MAX_NAME = 80
_SECONDS_IN = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_DURATION = 'a time with its unit, such as "30 min", "24 h", "24:00:00" or "2-00:00:00"'


@dataclass(frozen=True)
class Recurring:
    """What the plan says of validations or checkpoints. None leaves it to the measurements."""

    each_s: float | None = None
    #: The interval, in the unit of the run's work or in seconds of training. At most one is set.
    every: float | None = None
    every_s: float | None = None

    @property
    def has_interval(self) -> bool:
        return bool(self.every or self.every_s)

    @property
    def is_stated(self) -> bool:
        return self.each_s is not None or self.has_interval


@dataclass(frozen=True)
class Kind:
    """One kind of run, which is one [[runs]] table of the plan."""

    #: Where it was read from, so that a mistake that shows only later can name its key.
    table: SettingsTable
    name: str
    count: int
    #: The work of one run is `amount` of these. A run to the target is one "run".
    unit: Basis
    amount: float
    strategy: str | None
    workers: int | None
    startup_s: float | None
    validation: Recurring
    checkpoint: Recurring
    time_limit_s: float | None

    @property
    def to_target(self) -> bool:
        return self.unit == "run"

    @property
    def work_key(self) -> str:
        return "to_target" if self.to_target else f"{self.unit}s"


@dataclass(frozen=True)
class PlanFile:
    """A checked plan."""

    table: SettingsTable
    title: str | None
    authors: str
    description: str
    unit: Unit
    #: What the centre charges for one of `unit`, and what it calls that.
    unit_factor: float
    unit_name: str
    #: A share of the sum, from 0 to 1.
    margin: float
    gpus_per_node: int | None
    cores_per_node: int | None
    min_efficiency: float
    #: In grams of CO₂ per kWh.
    grid_intensity: float | None
    assume_watts: float | None
    axes: Axes
    paper: Paper
    kinds: tuple[Kind, ...]

    @property
    def base_unit_name(self) -> str:
        return _spelt(self.unit)


def read_plan(path: Path, flags: Mapping[str, Flag] | None = None) -> PlanFile:
    """Read a plan, in which `flags` replace keys. Raises InputError for any mistake in it."""
    top = SettingsTable(read_toml(path, "Name a plan's TOML file."), flags or {}, path)
    top.allow(_KEYS, dict.fromkeys(_RUN_KEYS, "under [[runs]]"))
    unit: Unit = top.choice("unit", get_args(Unit)) or "gpu-hours"
    factor = top.number("unit_factor", _MAX_FACTOR) or 1.0
    has_list = isinstance(top.get("authors"), list)
    return PlanFile(
        table=top,
        title=_line(top, "title"),
        authors=", ".join(top.words("authors")) if has_list else _line(top, "authors") or "",
        description=_description(top),
        unit=unit,
        unit_factor=factor,
        unit_name=_name(top, "unit_name") or (unit if factor == 1 else f"weighted {_spelt(unit)}"),
        margin=_margin(top),
        gpus_per_node=top.count("gpus_per_node"),
        cores_per_node=top.count("cores_per_node"),
        min_efficiency=_min_efficiency(top),
        grid_intensity=top.number("grid_intensity", _MAX_FACTOR, zero=True),
        assume_watts=top.number("assume_watts", _MAX_FACTOR),
        axes=top.choice("axes", get_args(Axes)) or "log",
        paper=top.choice("paper", get_args(Paper)) or "a4",
        kinds=_kinds(top),
    )


def _spelt(unit: Unit) -> str:
    return unit.replace("gpu", "GPU")


def _line(table: SettingsTable, key: str) -> str | None:
    """Return a text that is only shown, and so may hold what a word processor puts in."""
    text = table.get(key)
    if text is not None and not (
        isinstance(text, str) and text.strip() and printable(text) == text
    ):
        table.expected(key, "one line of text")
    return text.strip() if text else None


def _name(table: SettingsTable, key: str) -> str | None:
    text = _line(table, key)
    if text and len(text) > _MAX_NAME:
        table.expected(key, f"a name of at most {_MAX_NAME} characters")
    return text


def _description(top: SettingsTable) -> str:
    text = top.values.get("description", "")
    if not isinstance(text, str):
        top.expected("description", "a text")
    return " ".join(text.split())


def _margin(top: SettingsTable) -> float:
    value = top.values.get("margin", 0)
    if type(value) in (int, float) and value == 1:
        top.fail("margin", '1 could mean 1 % or 100 %. Write "1%" or "100%".')
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,3}(?:\.\d+)?)\s?%", value)):
        value = float(match[1]) / 100
    if type(value) not in (int, float) or not 0 <= value <= 1:
        top.expected("margin", 'a share from 0 to 1, such as 0.15 or "15%"')
    return float(value)


def _min_efficiency(top: SettingsTable) -> float:
    value = top.values.get("min_efficiency", DEFAULT_MIN_EFFICIENCY)
    try:
        return make_request(min_efficiency=str(value)).min_efficiency
    except InputError as error:
        top.fail("min_efficiency", str(error).replace("--min-efficiency", "it"))


def _kinds(top: SettingsTable) -> tuple[Kind, ...]:
    tables = top.get("runs")
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        top.fail("runs", "give each kind of run a table of its own, under the heading [[runs]].")
    if len(tables) > _MAX_KINDS:
        top.fail("runs", f"a proposal has room for {_MAX_KINDS} kinds of run. Join similar ones.")
    limit_s = _duration_s(top, "time_limit")
    kinds: list[Kind] = []
    for place, values in enumerate(tables, 1):
        kind = _kind(SettingsTable(values, {}, top.file, f"runs[{place}]."), place, limit_s)
        if any(other.name == kind.name for other in kinds):
            kind.table.fail("name", f"“{kind.name}” is used twice. Give each kind its own name.")
        kinds.append(kind)
    return tuple(kinds)


def _kind(table: SettingsTable, place: int, limit_s: float | None) -> Kind:
    table.allow(_RUN_KEYS, dict.fromkeys(_KEYS, "above the first [[runs]]"))
    amounts = {key: amount for key in _WORK if (amount := table.number(key, _MAX_WORK))}
    if table.switch("to_target"):
        amounts["to_target"] = 1
    if not amounts:
        table.fail(
            "epochs", "give a run's work as epochs, steps, samples or tokens, or to_target = true."
        )
    key, *others = amounts
    if others:
        table.fail(others[0], f"the work is given as {key} too. Keep one of them.")
    return Kind(
        table=table,
        name=_name(table, "name") or f"Runs {place}",
        count=table.count("count") or 1,
        unit=_WORK.get(key, "run"),
        amount=amounts[key],
        strategy=table.text("strategy"),
        workers=table.count("workers", MAX_WORLD_SIZE),
        startup_s=table.number("startup_s", _MAX_SECONDS, zero=True),
        validation=_recurring(table, "validation"),
        checkpoint=_recurring(table, "checkpoint"),
        time_limit_s=_duration_s(table, "time_limit") or limit_s,
    )


def _recurring(table: SettingsTable, name: str) -> Recurring:
    each_s, key = table.number(f"{name}_s", _MAX_SECONDS, zero=True), f"{name}_every"
    if isinstance(table.get(key), str | datetime.time):
        return Recurring(each_s, every_s=_duration_s(table, key))
    every = table.number(key, _MAX_WORK)
    if every and every < 1 / _MAX_FACTOR:
        table.expected(key, "a longer interval")
    return Recurring(each_s, every)


def _duration_s(table: SettingsTable, key: str) -> float | None:
    """Return a time in seconds. A bare number, and "24:00", could each mean several things."""
    if table.get(key) is None:
        return None
    text, seconds = str(table.get(key)).strip().lower(), 0.0
    if match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, rest = (int(part or 0) for part in match.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    elif match := re.fullmatch(
        r"(\d{1,9}(?:\.\d{1,6})?) ?(?:(s)(?:econds?)?|(min)(?:utes?)?|(h)(?:ours?)?|(d)(?:ays?)?)",
        text,
    ):
        seconds = float(match[1]) * _SECONDS_IN[match[match.lastindex or 0]]
    if not seconds:
        table.expected(key, _DURATION)
    return seconds
