"""Write to an MLflow store. Only a run that bears our tag can be changed or deleted from here."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.schema import RUNNING
from scalability_profiling.shared.store import artifacts, settings
from scalability_profiling.shared.store.base import StoredExperiment
from scalability_profiling.shared.store.client import PAGE_SIZE, experiment_of
from scalability_profiling.shared.store.opening import open_client
from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.retrying import retried
from scalability_profiling.shared.store.uri import exact_uri, is_database, local_path, sqlite_path

#: By default one call to a dead server blocks for minutes. An upload also gets time for its size.
CALL_TIMEOUT_S = 10
SLOWEST_BYTES_PER_S = 100_000
_WORKSPACES_ON = "MLFLOW_ENABLE_WORKSPACES"


class MetricValue(NamedTuple):
    key: str
    value: float
    timestamp_ms: int
    step: int


class Writer:
    """A store that is open for writing. One that is missing is made, and none is ever migrated."""

    def __init__(self, tracking_uri: str) -> None:
        self.uri = exact_uri(tracking_uri)
        self._defaults = {
            **settings.QUIET,
            settings.RETRIES: "0",
            "MLFLOW_ALLOW_FILE_STORE": "true",
        }
        if is_database(self.uri):
            self._defaults |= _workspace_settings(self.uri)
        with settings.defaults(self._defaults):
            self.client = open_client(self.uri)
            self._has_workspaces = os.environ.get(_WORKSPACES_ON, "").lower() in ("true", "1")

    def call(
        self, method: Callable[..., Any], *arguments: Any, size_bytes: int = 0, **keywords: Any
    ) -> Any:
        """Call an MLflow method and return its result, trying again if a busy store refuses.

        `size_bytes` is how much the call transfers, and lengthens its timeout.
        """
        timeout_s = CALL_TIMEOUT_S + size_bytes // SLOWEST_BYTES_PER_S
        with settings.defaults({**self._defaults, settings.TIMEOUT: str(timeout_s)}):
            return retried(lambda: method(*arguments, **keywords))

    def experiment_named(self, name: str) -> StoredExperiment | None:
        if "'" in name and local_path(self.uri) is not None:
            raise InputError(
                "MLflow's file store cannot hold an experiment with ' in its name; publish to a "
                "database, such as sqlite:///mlflow.db"
            )
        found = self.call(self.client.get_experiment_by_name, name)
        return None if found is None else experiment_of(found)

    def experiment(self, experiment_id: str) -> StoredExperiment | None:
        found = self._unless_missing(self.client.get_experiment, experiment_id)
        return None if found is None else experiment_of(found)

    def run_if_tagged(self, run_id: str, key: str, value: str) -> OwnRun | None:
        """Return the run with this id, if it exists and has this tag."""
        run = self._unless_missing(self.client.get_run, run_id)
        return OwnRun(self, run) if run and run.data.tags.get(key) == value else None

    def experiment_ids(self, most: int) -> list[str]:
        found = self.call(self.client.search_experiments, max_results=most)
        return [str(experiment.experiment_id) for experiment in found]

    def ensure_experiment(
        self, name: str, new_tags: Callable[[Mapping[str, str]], Mapping[str, str]]
    ) -> StoredExperiment:
        """Find or make the experiment. `new_tags` gives the tags to add to those that it has."""
        from mlflow.exceptions import MlflowException

        experiment = self.experiment_named(name)
        if experiment is None:
            location, tags = self._artifact_location(name), dict(new_tags({}))
            try:
                made = self.call(self.client.create_experiment, name, location, tags)
                return StoredExperiment(str(made), name, False, tags, location or "", None)
            except MlflowException:
                experiment = self.experiment_named(name)  # Another job may have been faster.
                if experiment is None:
                    raise
        if experiment.deleted:
            raise InputError(
                f"the experiment {name!r} is deleted, and MLflow keeps its name reserved; restore "
                f"it with `mlflow experiments restore -x {experiment.experiment_id}`"
            )
        self.tag_experiment(experiment, new_tags(experiment.tags))
        return experiment

    def tag_experiment(self, experiment: StoredExperiment, tags: Mapping[str, str]) -> None:
        """Set tags on an experiment, if the store allows it."""
        from mlflow.exceptions import MlflowException

        with contextlib.suppress(MlflowException):  # A server may let us add runs, and no more.
            for key, value in tags.items():
                self.call(self.client.set_experiment_tag, experiment.experiment_id, key, value)

    def runs_tagged(self, experiment_ids: list[str], key: str, value: str) -> list[OwnRun]:
        """Return the runs with this tag of ours: deleted ones last, and in one order for all."""
        # Some servers ignore the filter, and answer with everyone's runs.
        found = self._search(experiment_ids, f"tags.`{key}` = '{value}'")
        own = {run.info.run_id: run for run in found if run.data.tags.get(key) == value}
        return sorted(
            (OwnRun(self, run) for run in own.values()), key=lambda r: (r.deleted, r.run_id)
        )

    def create_run(
        self, experiment_id: str, name: str, tags: Mapping[str, str], started_ms: int | None = None
    ) -> OwnRun:
        """Create a run. If a reply is lost, this can leave a second run with the same tags."""
        run = self.call(self.client.create_run, experiment_id, started_ms, dict(tags), name)
        return OwnRun(self, run)

    def _search(self, experiment_ids: list[str], query: str) -> Iterator[Any]:
        from mlflow.entities import ViewType

        token = None
        while experiment_ids:
            arguments = (experiment_ids, query, ViewType.ALL, PAGE_SIZE)
            page = self.call(self.client.search_runs, *arguments, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _unless_missing(self, method: Callable[[str], Any], identifier: str) -> Any:
        try:
            return self.call(method, identifier)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def _artifact_location(self, experiment: str) -> str | None:
        """Return a folder beside an embedded database, so that the two can be copied together."""
        database = sqlite_path(self.uri)
        if database is None or self._has_workspaces:  # Then MLflow chooses.
            return None
        readable = re.sub(r"[^A-Za-z0-9]+", "-", experiment)[:40].strip("-")
        digest = hashlib.sha256(experiment.encode()).hexdigest()[:8]
        return (database.parent / artifacts.FOLDER / f"{readable}-{digest}".lstrip("-")).as_uri()


class OwnRun:
    """A run that we made, or found by our tag. Its fields are as it was last read or written."""

    def __init__(self, writer: Writer, run: Any) -> None:
        self._writer, self._client = writer, writer.client
        self.run_id: str = run.info.run_id
        self.experiment_id = str(run.info.experiment_id)
        self.deleted: bool = run.info.lifecycle_stage != "active"
        self.status: str = run.info.status
        self.started_ms: int = run.info.start_time
        self.params: set[str] = set(run.data.params)
        self.tags: dict[str, str] = dict(run.data.tags)
        self._metric_keys = list(run.data.metrics)
        self._place = artifacts.place_to_write(run.info.artifact_uri, self.run_id, writer.uri)

    def refresh(self) -> None:
        """Read its params and tags again, which a user or another node may have changed."""
        data = self._writer.call(self._client.get_run, self.run_id).data
        self.params, self.tags = set(data.params), dict(data.tags)

    def points(self) -> Iterator[MetricValue]:
        """Yield its metrics' values. Of several for a step, the one that MLflow shows is last."""
        for key in self._metric_keys:
            history = self._writer.call(self._client.get_metric_history, self.run_id, key)
            for one in sorted(history, key=lambda metric: (metric.timestamp, metric.value)):
                yield MetricValue(key, one.value, one.timestamp, one.step)

    def log(
        self, points: Iterable[MetricValue], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        """Log metrics, params and tags in one batch."""
        from mlflow.entities import Metric, Param, RunTag

        self._writer.call(
            self._client.log_batch,
            self.run_id,
            metrics=[Metric(*point) for point in points],
            params=[Param(key, value) for key, value in params.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        self.params.update(params)
        self.tags.update(tags)

    def set_status(self, status: str, ended_ms: int | None = None) -> None:
        """End the run, by default now, or reopen it with the status RUNNING."""
        if status == RUNNING:
            self._writer.call(self._client.update_run, self.run_id, status=status)
        else:
            self._writer.call(self._client.set_terminated, self.run_id, status, ended_ms)
        self.status = status

    def delete(self) -> None:
        """Delete the run, if the server lets us: some let users add runs and no more."""
        try:
            self._writer.call(self._client.delete_run, self.run_id)
        except Exception as error:
            if not re.search(r"PERMISSION_DENIED|error code 403|'active' state", str(error)):
                raise

    def files_in(self, folder: str | None) -> dict[str, int | None]:
        """Return the names in a folder of the run's artifacts, with each file's size in bytes."""
        listed = self._writer.call(self._files().list_artifacts, folder)
        return {PurePosixPath(entry.path).name: entry.file_size for entry in listed}

    def download(self, path: str, size_bytes: int | None) -> bytes:
        """Return an artifact's content. `size_bytes` is its listed size, which sets the timeout."""
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            download = self._files().download_artifacts
            copy = self._writer.call(download, path, scratch, size_bytes=size_bytes or 0)
            return Path(copy).read_bytes()

    def upload(self, path: Path, folder: str | None = None) -> bool:
        """Upload a file. Return False if the store refuses to replace one of that name."""
        try:
            upload, size_bytes = self._files().log_artifact, path.stat().st_size
            self._writer.call(upload, str(path), folder, size_bytes=size_bytes)
        except Exception as error:
            # Each such store words its refusal differently. No answer at all is no refusal.
            if "API request to" in str(error) or path.name not in self.files_in(folder):
                raise
            return False
        return True

    def _files(self) -> Any:
        return self._writer.call(artifacts.repository, self._place, self._writer.uri)


def _workspace_settings(uri: str) -> dict[str, str]:
    """Return the variables that MLflow's client needs for a database with workspaces.

    They are those that its server would be given.
    """
    named, wanted = {settings.DEFAULT_WORKSPACE}, settings.workspace()
    # A database that is yet to be made has none, and opening it reports any other fault.
    with contextlib.suppress(ScalabilityError), contextlib.closing(open_store(uri)) as store:
        named.update(store.workspaces())
    if wanted not in named:
        raise InputError(
            f"the database has no workspace {wanted!r}; set {settings.WORKSPACE} to one of "
            + ", ".join(sorted(named))
        )
    if len(named) == 1:
        return {}
    variables = {_WORKSPACES_ON: "true", settings.WORKSPACE: wanted}
    if database := sqlite_path(uri):  # Else artifacts would go to the working directory.
        variables["_MLFLOW_SERVER_ARTIFACT_ROOT"] = (database.parent / artifacts.FOLDER).as_uri()
    return variables
