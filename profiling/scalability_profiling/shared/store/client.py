"""A store behind a server, read through MLflow's client."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from scalability_profiling.errors import DamagedRunError, InputError, ScalabilityError
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.store.artifacts import repository
from scalability_profiling.shared.store.base import (
    History,
    Store,
    StoredExperiment,
    StoredRun,
    history_of,
    missing_artifact,
)
from scalability_profiling.shared.store.settings import QUIET, RETRIES, TIMEOUT, defaults

PAGE_SIZE = 1000
# MLflow's defaults block for minutes on a dead server. The first call is small, so it must be
# quick; later ones may be large.
_FIRST_CALL = {RETRIES: "0", TIMEOUT: "6"}
_LATER_CALLS = {RETRIES: "2", TIMEOUT: "60", **QUIET}


class ClientStore(Store):
    """Reads a store through MLflow's client. `name` is what errors call the store."""

    parallel_reads = 4

    def __init__(self, uri: str, name: str | None = None) -> None:
        from mlflow import MlflowClient

        self._uri, self._name = uri, name or redact(uri)
        try:
            self._client = MlflowClient(uri)
        except Exception as error:
            raise InputError(
                f"MLflow cannot open {self._name}: {describe_error(error)[:120]}. Give a path, or "
                "a URI such as sqlite:///mlflow.db or http://host:5000."
            ) from None
        self._settings = contextlib.ExitStack()
        self._settings.enter_context(defaults(_LATER_CALLS))

    def experiment(self, name: str) -> StoredExperiment | None:
        self._settings.close()
        with defaults(_FIRST_CALL), self._errors():
            found = self._client.get_experiment_by_name(name)
        self._settings.enter_context(defaults(_LATER_CALLS))
        return None if found is None else experiment_of(found)

    def experiments(self) -> list[StoredExperiment]:
        return [experiment_of(found) for found in self._pages(self._client.search_experiments)]

    def experiment_tags(self, experiment_id: str) -> dict[str, str]:
        with self._errors():
            return dict(self._client.get_experiment(experiment_id).tags)

    def _all_runs(self, experiment_id: str) -> list[StoredRun]:
        found = self._pages(self._client.search_runs, experiment_ids=[experiment_id])
        # A run that starts while we page shifts the pages, and another then comes twice.
        # A server may also ignore what it was asked for.
        wanted = (str(experiment_id), "active")
        own = (r for r in found if (str(r.info.experiment_id), r.info.lifecycle_stage) == wanted)
        return list({run.info.run_id: _run(run) for run in own}.values())

    def histories(self, runs: Sequence[StoredRun], key: str) -> Iterator[tuple[str, History]]:
        for run in runs:
            with self._errors():
                points = self._client.get_metric_history(run.run_id, key)
            yield run.run_id, history_of((p.step, p.timestamp, p.value) for p in points)

    def artifact(self, run: StoredRun, path: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="scalability-") as folder:
            try:
                files = repository(run.artifact_uri, self._uri)
                return Path(files.download_artifacts(path, folder)).read_bytes()
            except Exception as error:
                failure = describe_error(error)
        # Only a server that answers can tell us that the fault is this run's.
        with self._errors():
            files = repository(run.artifact_uri, self._uri)
            listed = files.list_artifacts(str(PurePosixPath(path).parent))
        if not any(entry.path == path for entry in listed):
            raise missing_artifact(path)
        raise DamagedRunError(f"its artifact {path} could not be fetched ({failure})")

    def close(self) -> None:
        self._settings.close()

    def _pages(self, search: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
        token = None
        while True:
            with self._errors():
                page = search(**arguments, max_results=PAGE_SIZE, page_token=token)
            yield from page
            if not (token := page.token):
                return

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Turn any error in the block into one that names the store and a remedy."""
        try:
            yield
        except Exception as error:
            raise ScalabilityError(
                f"The MLflow store at {self._name} could not be read: {describe_error(error)}. "
                "Check the address and credentials, and that the server is running."
            ) from None


def experiment_of(found: Any) -> StoredExperiment:
    """Convert an experiment that MLflow's client gave."""
    return StoredExperiment(
        experiment_id=str(found.experiment_id),
        name=found.name,
        deleted=found.lifecycle_stage != "active",
        tags=found.tags,
        artifact_location=found.artifact_location or "",
        created_ms=found.creation_time,
    )


def _run(found: Any) -> StoredRun:
    info = found.info
    return StoredRun(
        run_id=info.run_id,
        name=info.run_name or info.run_id,
        status=info.status,
        start_ms=info.start_time or 0,
        artifact_uri=info.artifact_uri,
        tags=dict(found.data.tags),
        params=dict(found.data.params),
        metric_keys=frozenset(found.data.metrics),
        revision=repr((info.end_time, sorted(map(_latest, found.data.to_proto().metrics)))),
    )


def _latest(metric: Any) -> tuple[str, int, int, float]:
    return metric.key, metric.step, metric.timestamp, metric.value
