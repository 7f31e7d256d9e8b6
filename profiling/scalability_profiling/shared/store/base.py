"""What every kind of store offers."""

from __future__ import annotations

import abc
import difflib
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.store.artifacts import PROXIED, places_under, repository
from scalability_profiling.shared.store.uri import local_path

PARENT_TAG = "mlflow.parentRunId"
#: Marks a run that holds a report. Its value is a digest of the files.
REPORT_TAG = "scalability.report"
POINT = np.dtype([("step", "<i8"), ("time_ms", "<i8"), ("value", "<f8")])

#: A metric's values, as an array of POINT in no particular order.
History = NDArray[Any]


class MissingArtifactError(DamagedRunError):
    """The run has no such file, as opposed to one that could not be fetched."""


@dataclass(frozen=True)
class StoredExperiment:
    """An experiment. Only MLflow's client gives the fields after `deleted`."""

    experiment_id: str
    name: str
    deleted: bool
    tags: Mapping[str, str] = field(default_factory=dict)
    artifact_location: str = ""
    created_ms: int | None = None


@dataclass(frozen=True)
class StoredRun:
    """A run as a store lists it, without the values of its metrics."""

    run_id: str
    name: str
    status: str
    start_ms: int
    artifact_uri: str
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    metric_keys: frozenset[str] = frozenset()
    #: A text that changes when the run does. Only stores read through MLflow's client set it.
    revision: str = ""


class Store(abc.ABC):
    """Read-only access to an MLflow store."""

    #: How many threads can usefully fetch at once.
    parallel_reads = 1

    @abc.abstractmethod
    def experiments(self) -> list[StoredExperiment]: ...

    @abc.abstractmethod
    def experiment_tags(self, experiment_id: str) -> dict[str, str]: ...

    @abc.abstractmethod
    def _all_runs(self, experiment_id: str) -> list[StoredRun]:
        """Return the experiment's runs that are not deleted."""

    @abc.abstractmethod
    def histories(self, runs: Sequence[StoredRun], key: str) -> Iterator[tuple[str, History]]:
        """Yield each run's id with all its values of a metric."""

    @abc.abstractmethod
    def artifact(self, run: StoredRun, path: str) -> bytes:
        """Return the content of a run's file. Raises DamagedRunError if it has no such file."""

    def runs(self, experiment_id: str) -> list[StoredRun]:
        """Return the experiment's runs, without deleted ones and those that hold a report."""
        return [run for run in self._all_runs(experiment_id) if REPORT_TAG not in run.tags]

    def experiment(self, name: str) -> StoredExperiment | None:
        """Return the experiment with this name, preferring one that is not deleted."""
        named = (experiment for experiment in self.experiments() if experiment.name == name)
        return min(named, key=lambda experiment: experiment.deleted, default=None)

    def workspaces(self) -> list[str]:
        """Return the workspaces that the store is known to have."""
        return []

    def workspaces_with(self, name: str) -> list[str]:
        """Return the other workspaces that are known to have an experiment of this name."""
        return []

    def forget(self, run: StoredRun) -> None:  # noqa: B027
        """Drop what is cached of a run that proved damaged, so that it is fetched anew."""

    def close(self) -> None:  # noqa: B027
        """Release what the store holds open."""


def history_of(points: Iterable[tuple[int, int, float | None]]) -> History:
    """Return a history of (step, time_ms, value) points. A value of None becomes NaN."""
    return np.array(list(points), dtype=POINT)


def last_per_step(history: History, by: str = "time_ms") -> History:
    """Return one point for each step, in their order: the one whose field `by` is greatest.

    A step can have several, since a value may be replayed, or logged anew on resuming.
    """
    history = history[np.lexsort((history[by], history["step"]))]
    return np.asarray(history[np.diff(history["step"], append=history["step"][-1:] + 1) != 0])


def ancestors_of(run: StoredRun, by_id: Mapping[str, StoredRun]) -> list[StoredRun]:
    """Return the runs that this one is nested in, its parent first."""
    found: dict[str, StoredRun] = {}
    while (parent := by_id.get(run.tags.get(PARENT_TAG, ""))) and parent.run_id not in found:
        found[parent.run_id] = run = parent
    return list(found.values())


def whole_number(text: str | None) -> int | None:
    """Return a param's value as an int if it is a positive whole number, else None."""
    match = re.fullmatch(r"\s*([0-9]{1,18})(\.0*)?\s*", text or "")
    return int(match[1]) or None if match else None


def read_artifact(run: StoredRun, path: str, roots: Sequence[Path]) -> bytes:
    """Read an artifact of a store that we opened directly.

    MLflow keeps absolute artifact paths, which are stale once a store is copied. So first look
    for the same folders under `roots`, beside the store.
    """
    recorded = local_path(run.artifact_uri)
    places = places_under(roots, run.artifact_uri, run.run_id)
    for place in itertools.chain(places, [recorded] if recorded else []):
        try:
            return (place / path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise DamagedRunError(
                f"its artifact cannot be read ({describe_error(error)})"
            ) from None
    if recorded or run.artifact_uri.startswith(PROXIED):
        raise missing_artifact(path)
    return _download(run, path)


def missing_artifact(path: str) -> MissingArtifactError:
    return MissingArtifactError(
        f"its artifact {path} is missing; copy the artifact folder along with the store, or run "
        "`scalability sync` on the job's spool"
    )


def missing_store(path: Path) -> InputError:
    """Return the error for a path without a store, with a similar name if there is one."""
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    near = difflib.get_close_matches(path.name, neighbours, n=1)
    hint = f" Did you mean {path.parent / near[0]}?" if near and near[0] != path.name else ""
    return InputError(
        f"There is no MLflow store at {path}.{hint} Name the store with --tracking-uri, or go to "
        "the folder in which the jobs ran."
    )


def _download(run: StoredRun, path: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="scalability-") as folder:
        try:
            return Path(repository(run.artifact_uri).download_artifacts(path, folder)).read_bytes()
        except Exception as error:
            raise DamagedRunError(
                f"its artifact {path} could not be fetched ({describe_error(error)})"
            ) from None
