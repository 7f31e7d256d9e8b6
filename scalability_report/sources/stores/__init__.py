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

_DATABASES = ("postgresql", "mysql", "mssql")


def open_store(tracking_uri: str) -> Store:
    """`tracking_uri` is one that `resolve_tracking_uri` gave."""
    if (database := sqlite_path(tracking_uri)) is not None:
        return open_sqlite(database)
    if (folder := local_path(tracking_uri)) is not None:
        if (folder / "mlflow.db").is_file():
            return open_sqlite(folder / "mlflow.db")
        return FileStore(folder)
    if urlsplit(tracking_uri).scheme.partition("+")[0] in _DATABASES:
        return open_database(tracking_uri)
    return ServerStore(tracking_uri)
