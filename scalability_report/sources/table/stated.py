"""Apply what the user says about a table: `--column`, `--set` and `--name-pattern`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import suggest
from scalability_report.sources import units
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.table.headers import (
    IGNORE,
    LABEL,
    SETTING,
    SPEEDS,
    ColumnHeader,
    read_header,
)

#: One spelling of each key that a user is likely to need, for suggestions.
_KEYS = (
    *("gpus", "nodes", "gpus_per_node", "world_size", "strategy", "model", "gpu_model", "cluster"),
    *("epoch_time_s", "step_time_s", "throughput", "samples_per_s", "tokens_per_s", "cells"),
    *("time_to_target_s", "samples_to_target", "global_batch_size", "batch_size", "micro_batch"),
    *("accumulation", "dataset_size", "sequence_length", "parameters", "precision", "layers"),
    *("hidden_size", "dp", "tp", "pp", "cp", "ep", "zero", "energy_wh", "memory_gib", "mfu"),
    *("status", "epochs", "scaling"),
)
_ROLES = (IGNORE, LABEL, SETTING)
_WORKER_COUNTS = ("world_size", "gpus", "workers")
_SCALES = {
    "memory": units.BYTES,
    "parameters": units.MULTIPLES,
    "energy": units.WATT_HOURS,
    "step_energy": units.WATT_HOURS,
}


def column_flag(meaning: str, header: str) -> str:
    """Return the option that gives a column a meaning, quoted for a shell."""
    return f"--column {shlex.quote(f'{meaning}={header}')}"


def folded(header: str) -> str:
    """Return a header in the form in which two spellings of it are equal."""
    return " ".join(header.casefold().split())


def check_keys(options: ReadOptions, stated: Mapping[str, str]) -> None:
    """Raise InputError if an option names a meaning that does not exist."""
    if options.decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {options.decimal!r}.")
    for key, _ in options.columns:
        if key.casefold() not in _ROLES and read_header(0, key).meaning is None:
            hint = suggest(key, (*_ROLES, *_KEYS), "meanings")
            raise InputError(f"--column does not know the meaning “{key:.60}”. {hint}")
    for key in stated:
        if read_header(0, key).meaning is None:
            flag = "--set" if key in options.settings else "--name-pattern"
            raise InputError(f"{flag} does not know “{key:.60}”. {suggest(key, _KEYS, 'keys')}")


def read_headers(texts: Sequence[str], options: ReadOptions) -> list[ColumnHeader]:
    """Parse a row of headers. A column that `--column` names displaces others of its kind."""
    keys = {folded(text): key for key, text in options.columns}
    headers = [
        named_as(keys[folded(text)], index, text)
        if folded(text) in keys
        else read_header(index, text)
        for index, text in enumerate(texts)
    ]
    taken = {_kind(header) for header in headers if header.is_stated} - set(_ROLES)
    return [
        ColumnHeader(header.index, header.text, IGNORE)
        if _kind(header) in taken and not header.is_stated
        else header
        for header in headers
    ]


def _kind(header: ColumnHeader) -> str | None:
    if header.meaning in SPEEDS and header.meaning != "time_to_target":
        return "speed"
    return "size" if header.meaning in _WORKER_COUNTS else header.meaning


def named_as(key: str, index: int, text: str) -> ColumnHeader:
    """Return a column that has the key's meaning. What the key leaves open, its header may say."""
    if key.casefold() in _ROLES:
        return ColumnHeader(index, text, key.casefold(), is_stated=True)
    meant, own = read_header(index, key), read_header(index, text)
    each = meant.per_worker or own.per_worker or units.is_per_worker(text)
    if meant.factor is not None:
        reading = f"{key} per node" if units.is_per_node(text) else key
        return replace(meant, text=text, reading=reading, per_worker=each, is_stated=True)
    factor = own.factor if own.meaning == meant.meaning else None
    if factor is None and meant.meaning == "throughput":
        factor = units.rate_in_name(text)
    elif factor is None and "time" in (meant.meaning or ""):
        factor = units.SECONDS.get("".join(units.words_of(text)[-1:]))
        factor = factor or units.unit_in_name(text, units.SECONDS)
    elif factor is None:
        factor = _SCALES.get(meant.meaning or "", {}).get("".join(units.words_of(text)[-1:]))
    clock_s = meant.clock_s or own.clock_s
    return ColumnHeader(index, text, meant.meaning, factor, each, clock_s, f"{key} {text}", True)


def add_constants(headers: list[ColumnHeader], values: Mapping[str, str]) -> list[ColumnHeader]:
    """Return the headers, and a constant column for each value that they do not provide."""
    meanings = {header.meaning for header in headers}
    if not meanings.isdisjoint(_WORKER_COUNTS):
        meanings.update(_WORKER_COUNTS)
    texts = {folded(header.text) for header in headers}
    added = list(headers)
    for key, value in values.items():
        header = replace(read_header(len(added), key), constant=value, is_stated=True)
        if folded(key) not in texts if header.meaning in _ROLES else header.meaning not in meanings:
            added.append(header)
    return added
