"""Compare jobs' recipes: the settings that their measurements depend on.

Jobs with different recipes are mixed only if the user asks for it.
"""

from __future__ import annotations

import json
import os
import shlex
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.shared.masking import (
    holds_random_word,
    known_secrets,
    mask,
    mask_param,
    mask_words,
)
from scalability_profiling.shared.opened import OpenedFiles
from scalability_profiling.shared.wording import listing
from scalability_report.launch import inputs
from scalability_report.launch.attempts import Attempt, attempts_in
from scalability_report.launch.commands import training_command
from scalability_report.launch.spec import PlannedJob, Spec, Strategy

_PYTHON = "the ranks' Python"
_COMMAND_LINES = ("the command", "the recording options", "the launcher", _PYTHON)
_CHECKSUMS = 4096


def recipe(spec: Spec, strategy: Strategy) -> dict[str, Any]:
    """Return a strategy's recipe, with its secrets masked.

    The keys are shown to users, and are stored with each attempt. Time limits and the account are
    left out, since they change no measurement.
    """
    parts: dict[str, Any] = {
        "the experiment": spec.experiment,
        "the command": shlex.join(strategy.command),
        "the recording options": shlex.join([*strategy.recording, *strategy.splitting]),
        "the variables": strategy.env,
        "the threads": spec.threads,
        "the launcher": shlex.join([spec.launcher, *spec.launcher_args]),
    }
    if spec.python:
        parts[_PYTHON] = shlex.join(spec.python)
    if spec.launcher == "mpiexec":
        parts["the workers per node"] = spec.slurm.most_per_node
    if spec.launcher == "slurm":
        ignored = ("account", "time", "report_options")
        parts |= {f"slurm.{k}": v for k, v in vars(spec.slurm).items() if k not in ignored}
    return _masked(json.loads(json.dumps(parts)))


def _stored(attempt: Attempt) -> dict[str, Any]:
    """Return an attempt's recipe. One that names no Python ran under the study's own."""
    return _masked({_PYTHON: "", **attempt.facts["recipe"]})


def _masked(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe without its secrets, so that a renewed key is no change to the study.

    A masked word that does not look random may be a setting after all. It leaves a checksum that
    is too short to give it away. Stored recipes pass through here too, since earlier releases kept
    the secrets.
    """
    known, masked = known_secrets(), dict(parts)
    words: list[tuple[str, str]] = []
    for key, value in parts.items():
        if key in _COMMAND_LINES:
            shown = mask_words(shlex.split(value), known)
            masked[key] = shlex.join(shown)
            words += zip(shlex.split(value), shown, strict=True)
        elif isinstance(value, dict):
            masked[key] = {name: mask_param(name, text, known) for name, text in value.items()}
            words += [(value[name], masked[key][name]) for name in sorted(value)]
        elif isinstance(value, list):
            masked[key] = [mask(line, known) for line in value]
        elif isinstance(value, str):
            masked[key] = mask(value, known)
    if doubtful := [word for word, shown in words if word != shown and not holds_random_word(word)]:
        checksum = zlib.crc32(json.dumps(doubtful).encode()) % _CHECKSUMS
        masked.setdefault("a value that is masked as a secret", f"checksum {checksum}")
    return masked


def watched_files(spec: Spec, jobs: Sequence[PlannedJob]) -> dict[str, inputs.Digests]:
    """Return the digests of each job's code and settings files, by the job's name.

    All are read at one moment, so that an edit while the study runs shows too.
    """
    earlier = [one for folder in spec.folder.glob("jobs/*") for one in attempts_in(folder)]
    outputs = {name for one in earlier for name, seen in one.facts["files"].items() if not seen}
    code = {
        one.name: inputs.take_digests(inputs.find_code(one.command, spec.directory), spec.directory)
        for one in spec.strategies
    }
    watched = {}
    for job in jobs:
        settings = inputs.find_settings(training_command(job)[1:], spec.directory)
        found = inputs.take_digests(settings, spec.directory)
        found.update(dict.fromkeys(found.keys() & outputs))
        watched[job.name] = found | code[job.strategy.name]
    return watched


def check_unchanged(spec: Spec, kept: Iterable[Attempt]) -> None:
    """Raise an InputError if a recipe or file has changed since the attempts in `kept` began.

    Those are the attempts that are done or under way.
    """
    if changes := changes_since(spec, kept):
        raise InputError(
            f"{spec.folder} holds jobs that ran before a change to {listing(changes)}. For a new "
            "study, name another --experiment and --out. If the change cannot affect the times, "
            "add --accept-changes."
        )


def changes_since(spec: Spec, attempts: Iterable[Attempt]) -> list[str]:
    """Return the recipe keys and files that have changed since any of the attempts began."""
    recipes = {strategy.name: recipe(spec, strategy) for strategy in spec.strategies}
    changes: dict[str, None] = {}
    for attempt in attempts:
        before, now = _stored(attempt), {_PYTHON: "", **recipes[attempt.facts["strategy"]]}
        for key in (key for key in now if key in before and before[key] != now[key]):
            changes[f"{key} (before: {before[key]!r:.200})"] = None
        changes |= dict.fromkeys(inputs.changed_files(attempt.facts["files"], spec.directory))
        # A file that is not found here may lie inside the ranks' container.
        opened = OpenedFiles.load(attempt.opened_file).settings
        for name in filter(os.path.exists, inputs.changed_files(opened, spec.directory)):
            changes[name.removeprefix(f"{spec.directory}/")] = None
    return list(changes)


def differences(attempts: Iterable[Attempt]) -> list[str]:
    """Return the recipe keys and files that differ among these jobs, as after --accept-changes."""
    first: dict[tuple[str, str], Any] = {}
    found: dict[str, None] = {}
    for attempt in attempts:
        facts, parts = attempt.facts, _stored(attempt)
        opened = OpenedFiles.load(attempt.opened_file).settings
        files = {name.removeprefix(f"{facts['directory']}/"): opened[name] for name in opened}
        entries = [((facts["strategy"], key), value) for key, value in parts.items()]
        entries += [
            (("", name), digest) for name, digest in (files | facts["files"]).items() if digest
        ]
        found |= {key[1]: None for key, value in entries if first.setdefault(key, value) != value}
    return list(found)
