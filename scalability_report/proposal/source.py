"""Read the measurements that a plan names."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_report.analysis.results import Results
from scalability_report.analysis.targets import parse_target
from scalability_report.settings_table import SettingsTable
from scalability_report.sources.options import ReadOptions
from scalability_report.study import Study

_METRICS = ("time_metric", "step_time_metric", "throughput_metric", "size_key", "strategy_key")
_FOR_FILES = ("set", "column", "name_pattern", "table", "sheet", "decimal")
#: Each but the first is the flag of `scalability report` that has the same name.
SOURCE_KEYS = (
    *("source", "experiment", "tracking_uri", "run_names", "target", "scaling"),
    *("warmup_epochs", "include_unfinished", *_FOR_FILES, *_METRICS),
)
_SQLITE = "sqlite:///"


def read_source(top: SettingsTable) -> Results:
    """Read and analyse the plan's source. Raises InputError, naming a key, if that fails."""
    paths, experiment = _paths(top), top.text("experiment")
    if not paths and not experiment:
        top.fail("source", "name the measurements: a file or folder, or else an experiment.")
    for key in ("tracking_uri",) if paths else _FOR_FILES:
        if top.get(key) is not None:
            top.fail(key, f"this does not go with {'source' if paths else 'experiment'}.")
    warmup = top.get("warmup_epochs")
    if warmup is not None and not (type(warmup) is int and warmup >= 0):
        top.expected("warmup_epochs", "a whole number from 0 up")
    options: dict[str, Any] = {
        "run_names": list(_texts(top, "run_names")) or None,
        "target": _checked(top, "target", parse_target),
        "scaling": top.choice("scaling", ("strong", "weak")),
        "warmup_epochs": warmup,
        "include_unfinished": bool(top.switch("include_unfinished")),
        **{key: top.text(key) for key in _METRICS},
    }
    if paths:
        options |= {
            "settings": _pairs(top, "set"),
            "columns": _pairs(top, "column"),
            "name_pattern": _checked(top, "name_pattern", lambda t: ReadOptions(name_pattern=t)),
            "table": top.count("table"),
            "sheet": top.text("sheet"),
            "decimal": top.choice("decimal", (".", ",")),
        }
    else:
        options["tracking_uri"] = _tracking_uri(top)
    try:
        if paths:
            return Study.from_files(paths, experiment=experiment, **options).results
        return Study.from_mlflow(experiment or "", **options).results
    except InputError as error:
        message = in_plan_words(str(error))
        is_about_target = options["target"] and "quality figure" in message
        top.fail("target" if is_about_target else "source" if paths else "experiment", message)


def in_plan_words(message: str) -> str:
    """Return a message with each flag of `scalability report` spelt as the plan's key."""

    def as_key(match: re.Match[str]) -> str:
        key = match[1].replace("-", "_")
        return f"the key `{key}`" if key in SOURCE_KEYS else match[0]

    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)", as_key, message)


def _checked(top: SettingsTable, key: str, check: Callable[[str], object]) -> str | None:
    """Return a key's text, once `check` has raised no InputError for it."""
    text = top.text(key)
    try:
        if text:
            check(text)
    except InputError as error:
        top.fail(key, in_plan_words(str(error)).partition(" Put it in quotes")[0])
    return text


def _texts(top: SettingsTable, key: str) -> tuple[str, ...]:
    """Return the value of a key that takes a text or a list of them."""
    if isinstance(top.get(key), list):
        return top.words(key)
    return tuple(filter(None, [top.text(key)]))


def _pairs(top: SettingsTable, key: str) -> dict[str, str] | tuple[str, ...]:
    """Return pairs that are given as a table, or as the command line's texts."""
    return top.pairs(key) if isinstance(top.get(key), dict) else _texts(top, key)


def _beside_plan(top: SettingsTable, text: str) -> Path:
    return ((top.file.parent if top.file else Path()) / Path(text).expanduser()).absolute()


def _paths(top: SettingsTable) -> list[Path]:
    texts = _texts(top, "source")
    if not all(text.strip() for text in texts):
        top.expected("source", "a path for each item")
    return [_beside_plan(top, text) for text in texts]


def _tracking_uri(top: SettingsTable) -> str | None:
    """Return the store's address. A relative path in it starts at the plan's folder."""
    uri = top.get("tracking_uri")
    if uri is None:
        return None
    if not (isinstance(uri, str) and uri.strip() and uri.isprintable()):
        top.fail("tracking_uri", "give one line of text.")  # The value may hold a password.
    if uri.startswith(_SQLITE):
        return f"{_SQLITE}{_beside_plan(top, uri.removeprefix(_SQLITE))}"
    return uri if re.match(r"[\w+.-]+:|databricks$", uri) else str(_beside_plan(top, uri))
