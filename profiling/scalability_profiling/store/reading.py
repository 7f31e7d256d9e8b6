"""Read MLflow stores without ever changing them.

MLflow's own client creates a store that is missing and migrates one that is old, so it is used
only for servers.
"""

from __future__ import annotations

from pathlib import Path
from urllib.parse import urlsplit

from scalability_profiling.errors import InputError
from scalability_profiling.store.base import Store
from scalability_profiling.store.files import FileStore
from scalability_profiling.store.server import ServerStore
from scalability_profiling.store.sql import open_database, open_sqlite
from scalability_profiling.store.uri import local_path, sqlite_path

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def open_store(tracking_uri: str) -> Store:
    """`tracking_uri` is one that `resolve_tracking_uri` gave."""
    if (database := sqlite_path(tracking_uri) or _database_in(tracking_uri)) is not None:
        return open_sqlite(database)
    if (folder := local_path(tracking_uri)) is not None:
        return FileStore(folder)
    return open_database(tracking_uri) if is_database(tracking_uri) else ServerStore(tracking_uri)


def exact_uri(tracking_uri: str) -> str:
    """For MLflow itself, which would start a file store in a folder that holds an mlflow.db."""
    if (database := _database_in(tracking_uri)) is None:
        return tracking_uri
    if "?" in str(database):
        raise InputError(f"MLflow cannot open {database}, since its path has a ?. Move it.")
    return f"sqlite:///{database}"


def is_database(uri: str) -> bool:
    return urlsplit(uri).scheme.partition("+")[0] in _DATABASES


def _database_in(uri: str) -> Path | None:
    folder = local_path(uri)
    return folder / "mlflow.db" if folder and (folder / "mlflow.db").is_file() else None
