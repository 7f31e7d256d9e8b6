"""The options of `report`, for another command that ends by writing a report."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from scalability_profiling.errors import InputError
from scalability_report.cli.report import OUTPUT_OPTIONS, REQUEST_OPTIONS, report

if TYPE_CHECKING:
    from scalability_report.settings_table import SettingsTable

_READING = ("warmup_epochs", "scaling", "assume_watts", "peak_tflops", "target")
_NAMES = (*_READING, *REQUEST_OPTIONS, *OUTPUT_OPTIONS, "publish")

SHARED = {option.name: option for option in report.params if option.name in _NAMES}


def choose(context: click.Context, table: SettingsTable) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keywords of `AnalysisOptions` and of `Study.report`, both checked.

    A flag overrides the same key in `table`, which is a study file's [report].
    """
    table.allow(_NAMES)
    chosen = {name: context.params[name] for name in _NAMES}
    keyed = []
    for name in table.values:
        value = _convert(context, table, SHARED[name], name)
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            chosen[name] = value
            keyed.append(name)
    try:
        return _checked(chosen)
    except InputError as error:
        # The key at fault is the one that gives this error all by itself.
        defaults = click.Command(None, params=list(SHARED.values())).make_context("", []).params
        for name in keyed:
            try:
                _checked({**defaults, name: chosen[name]})
            except InputError as alone:
                if alone.args == error.args:
                    table.fail(name, str(error))
        raise


def _convert(
    context: click.Context, table: SettingsTable, option: click.Parameter, name: str
) -> Any:
    if name == "publish":
        return table.switch(name)
    given = table.get(name)
    if isinstance(given, bool | dict) or (
        isinstance(given, list) and not (option.multiple or name in ("forecast", "formats"))
    ):
        table.expected(name, "a text or a number")
    words = table.words(name) if isinstance(given, list) else (str(given),)
    if name == "nccl_tests" and table.file:
        words = tuple(os.fspath(table.file.parent / Path(word).expanduser()) for word in words)
    try:
        return option.type_cast_value(context, words if option.multiple else ",".join(words))
    except click.BadParameter as error:
        table.fail(name, error.message)


def _checked(chosen: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Part the options as `choose` does. A wrong one raises InputError before any job has run."""
    from scalability_report.analysis.request import make_request
    from scalability_report.analysis.results import AnalysisOptions
    from scalability_report.render.staging import check_formats
    from scalability_report.sources.nccl_tests import read_nccl_tests

    writing = {**chosen, "scaling": None if chosen["scaling"] == "auto" else chosen["scaling"]}
    writing["nccl_tests"] = [path.expanduser().resolve() for path in chosen["nccl_tests"]]
    reading = {name: writing.pop(name) for name in _READING}
    AnalysisOptions(**reading)
    make_request(**{name: writing[name] for name in REQUEST_OPTIONS})
    check_formats(writing["formats"])
    for path in writing["nccl_tests"]:
        read_nccl_tests(path)
    return reading, writing
