"""A store in a SQL database, read with plain queries."""

from __future__ import annotations

import itertools
import operator
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.store.artifacts import roots_beside
from scalability_profiling.shared.store.base import (
    History,
    Store,
    StoredExperiment,
    StoredRun,
    history_of,
    missing_store,
    read_artifact,
)
from scalability_profiling.shared.store.client import ClientStore
from scalability_profiling.shared.store.settings import DEFAULT_WORKSPACE, workspace

Execute = Callable[[str, Mapping[str, Any]], Sequence[Any]]

# MLflow's schema is private. These columns have stood since MLflow 1.3.
_COLUMNS = {
    "experiments": "experiment_id, name, lifecycle_stage",
    "runs": "run_uuid, name, status, start_time, artifact_uri, lifecycle_stage, experiment_id",
    "params": "params.key, value, run_uuid",
    "tags": "tags.key, value, run_uuid",
    "metrics": "metrics.key, value, timestamp, step, is_nan, run_uuid",
    "latest_metrics": "latest_metrics.key, run_uuid",
}
_RUNS_PER_QUERY = 500
#: How long to wait for a SQLite file that is locked, and for a database server to answer.
SQLITE_TIMEOUT_S, _CONNECT_TIMEOUT_S = 10, 6
_OF_EXPERIMENT = "r.experiment_id = :experiment AND r.lifecycle_stage = 'active'"


class SqlStore(Store):
    """Reads MLflow's tables through `execute`. `roots` are the folders that may hold artifacts."""

    def __init__(
        self, name: str, execute: Execute, close: Callable[[], None], roots: Sequence[Path]
    ) -> None:
        self._name = name
        self._execute = execute
        self._close = close
        self._roots = roots

    def has_known_schema(self) -> bool:
        """Return whether the database has the columns that we rely on."""
        try:
            for table, columns in _COLUMNS.items():
                self._query(f"SELECT {columns} FROM {table} WHERE 1 = 0")
        except ScalabilityError:
            return False
        return True

    def experiments(self) -> list[StoredExperiment]:
        return [one for where, one in self._all_experiments() if where == workspace()]

    def workspaces(self) -> list[str]:
        """Return the workspaces. Raises ScalabilityError for a schema from before they existed."""
        return [name for (name,) in self._query("SELECT name FROM workspaces")]

    def workspaces_with(self, name: str) -> list[str]:
        return sorted({where for where, one in self._all_experiments() if one.name == name})

    def _all_experiments(self) -> list[tuple[str, StoredExperiment]]:
        """Return each experiment with its workspace: the current one, if the store has none."""
        try:
            rows = self._query(f"SELECT {_COLUMNS['experiments']}, workspace FROM experiments")
        except ScalabilityError:
            rows = self._query(f"SELECT {_COLUMNS['experiments']} FROM experiments")
            rows = [(*row, workspace()) for row in rows]
        return [
            (where or DEFAULT_WORKSPACE, StoredExperiment(str(key), name, stage != "active"))
            for key, name, stage, where in rows
        ]

    def experiment_tags(self, experiment_id: str) -> dict[str, str]:
        rows = self._query(
            "SELECT t.key, t.value FROM experiment_tags t WHERE t.experiment_id = :experiment",
            experiment=int(experiment_id),
        )
        return {key: value or "" for key, value in rows}

    def _all_runs(self, experiment_id: str) -> list[StoredRun]:
        rows = self._query(
            "SELECT run_uuid, name, status, start_time, artifact_uri FROM runs r "
            f"WHERE {_OF_EXPERIMENT}",
            experiment=int(experiment_id),
        )
        tags, params, metrics = (
            self._pairs(table, experiment_id) for table in ("tags", "params", "latest_metrics")
        )
        return [
            StoredRun(
                run_id,
                tags.get(run_id, {}).get("mlflow.runName") or name or run_id,
                status,
                start_ms or 0,
                artifact_uri or "",
                tags.get(run_id, {}),
                params.get(run_id, {}),
                frozenset(metrics.get(run_id, ())),
            )
            for run_id, name, status, start_ms, artifact_uri in rows
        ]

    def histories(self, runs: Sequence[StoredRun], key: str) -> Iterator[tuple[str, History]]:
        for first in range(0, len(runs), _RUNS_PER_QUERY):
            ids = {
                f"r{i}": run.run_id for i, run in enumerate(runs[first : first + _RUNS_PER_QUERY])
            }
            # The primary key starts with the metric's name, and would tempt SQLite to go through
            # every run of the store for each query. The plus keeps it on the index of runs.
            plus = "+" if self._roots else ""
            rows = self._query(
                "SELECT run_uuid, step, timestamp, "
                "CASE WHEN is_nan = :nan THEN NULL ELSE value END "
                f"FROM metrics m WHERE {plus}m.key = :key AND run_uuid IN (:{', :'.join(ids)}) "
                "ORDER BY run_uuid",
                key=key,
                nan=True,
                **ids,
            )
            found = {
                run_id: history_of(tuple(row[1:]) for row in some)
                for run_id, some in itertools.groupby(rows, operator.itemgetter(0))
            }
            yield from ((run_id, found.get(run_id, history_of([]))) for run_id in ids.values())

    def artifact(self, run: StoredRun, path: str) -> bytes:
        return read_artifact(run, path, self._roots)

    def close(self) -> None:
        self._close()

    def _pairs(self, table: str, experiment_id: str) -> dict[str, dict[str, str]]:
        """Return a table's keys and values for each run of an experiment, by run id."""
        pairs: dict[str, dict[str, str]] = {}
        for run_id, key, value in self._query(
            f"SELECT t.run_uuid, t.key, t.value FROM {table} t "
            f"JOIN runs r ON r.run_uuid = t.run_uuid WHERE {_OF_EXPERIMENT}",
            experiment=int(experiment_id),
        ):
            pairs.setdefault(run_id, {})[key] = value or ""
        return pairs

    def _query(self, statement: str, **values: Any) -> Sequence[Any]:
        try:
            return self._execute(statement, values)
        except Exception as error:  # Each driver has errors of its own.
            raise ScalabilityError(
                f"The store {self._name} could not be read: {describe_error(error)}."
            ) from None


class _CopiedStore(ClientStore):
    """A SQLite store whose schema we do not know. MLflow reads a copy, which it may migrate."""

    parallel_reads = 1

    def __init__(self, path: Path) -> None:
        self._roots = roots_beside(path)
        self._scratch = tempfile.TemporaryDirectory(prefix="scalability-")
        super().__init__(f"sqlite:///{shutil.copy(path, self._scratch.name)}", name=str(path))

    def artifact(self, run: StoredRun, path: str) -> bytes:
        return read_artifact(run, path, self._roots)

    def close(self) -> None:
        super().close()
        self._scratch.cleanup()


def open_sqlite(path: Path) -> Store:
    """Open a SQLite store read-only. One with an unknown schema is read from a copy."""
    if not path.is_file():
        raise missing_store(path)
    try:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode=ro", uri=True, timeout=SQLITE_TIMEOUT_S, check_same_thread=False
        )
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    except sqlite3.OperationalError as error:
        raise ScalabilityError(
            f"The store {path} could not be opened: {error}. Check its permissions, and try again "
            "if a job is writing to it."
        ) from None
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{path} is not a readable MLflow store: {error}. Name the mlflow.db that jobs wrote."
        ) from None
    store = SqlStore(
        str(path),
        lambda statement, values: connection.execute(statement, values).fetchall(),
        connection.close,
        roots_beside(path),
    )
    if store.has_known_schema():
        return store
    store.close()
    if not {"experiments", "alembic_version"} <= tables:
        raise InputError(f"{path} has no MLflow tables. Name the mlflow.db that the jobs wrote.")
    return _CopiedStore(path)


def open_database(uri: str) -> Store:
    """Open a store on a database server, such as PostgreSQL."""
    import sqlalchemy

    try:
        engine = sqlalchemy.create_engine(uri, connect_args=connection_limit(uri))
        engine.connect().close()
    except Exception as error:
        raise ScalabilityError(
            f"The database {redact(uri)} could not be opened: {describe_error(error)}. Check the "
            "address, the credentials and that its Python driver is installed."
        ) from None

    def execute(statement: str, values: Mapping[str, Any]) -> Sequence[Any]:
        with engine.connect() as connection:
            return connection.execute(sqlalchemy.text(statement), values).fetchall()

    store = SqlStore(redact(uri), execute, engine.dispose, [])
    if not store.has_known_schema():
        raise InputError(
            f"{redact(uri)} has no MLflow tables that we know. Check the database's name, or read "
            "it through an MLflow server."
        )
    return store


def connection_limit(uri: str) -> dict[str, int]:
    """Return the driver's arguments that give up soon on a database that does not answer."""
    return {"timeout" if uri.startswith("mssql") else "connect_timeout": _CONNECT_TIMEOUT_S}
