"""Read MLflow stores without ever changing them.

MLflow's own client creates a store that is missing and migrates one that is old, so it is used
only for servers.
"""

from __future__ import annotations

from urllib.parse import urlsplit

from scalability_profiling.tracking import local_path, sqlite_path
from scalability_report.sources.stores.base import Store
from scalability_report.sources.stores.files import FileStore
from scalability_report.sources.stores.server import ServerStore
from scalability_report.sources.stores.sql import open_database, open_sqlite

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def open_store(tracking_uri: str) -> Store:
    """`tracking_uri` is one that `resolve_tracking_uri` gave."""
    uri = exact_uri(tracking_uri)
    if (database := sqlite_path(uri)) is not None:
        return open_sqlite(database)
    if (folder := local_path(uri)) is not None:
        return FileStore(folder)
    return open_database(uri) if is_database(uri) else ServerStore(uri)


def exact_uri(tracking_uri: str) -> str:
    """A folder stands for the mlflow.db in it. MLflow would start a file store there."""
    folder = local_path(tracking_uri)
    if folder is not None and (folder / "mlflow.db").is_file():
        return f"sqlite:///{folder / 'mlflow.db'}"
    return tracking_uri


def is_database(uri: str) -> bool:
    return urlsplit(uri).scheme.partition("+")[0] in _DATABASES
