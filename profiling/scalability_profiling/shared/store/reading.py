"""Read MLflow stores without ever changing them.

MLflow's own client creates a store that is missing and migrates one that is old, so it is used
only for servers.
"""

from __future__ import annotations

from scalability_profiling.shared.store.base import Store
from scalability_profiling.shared.store.files import FileStore
from scalability_profiling.shared.store.server import ServerStore
from scalability_profiling.shared.store.sql import open_database, open_sqlite
from scalability_profiling.shared.store.uri import database_in, is_database, local_path, sqlite_path


def open_store(tracking_uri: str) -> Store:
    """Open a store for reading, by a URI that `resolve_tracking_uri` returned."""
    if (database := sqlite_path(tracking_uri) or database_in(tracking_uri)) is not None:
        return open_sqlite(database)
    if (folder := local_path(tracking_uri)) is not None:
        return FileStore(folder)
    return open_database(tracking_uri) if is_database(tracking_uri) else ServerStore(tracking_uri)
