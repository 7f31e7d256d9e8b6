"""Tell, before MLflow opens a database, whether it would migrate it."""

from __future__ import annotations

import shlex
import sqlite3
from typing import Any

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.sql import SQLITE_TIMEOUT_S, connection_limit
from scalability_profiling.shared.store.uri import is_database, sqlite_path

_QUERY = "SELECT version_num FROM alembic_version"


def require_current_schema(uri: str) -> None:
    """Refuse a database that is neither empty nor of this MLflow's version.

    Once migrated, a database is lost to the MLflow that wrote it.
    """
    if not is_database(uri) or (revisions := _stored_revisions(uri)) is None:
        return
    import mlflow
    from mlflow.store.db.utils import _get_latest_schema_revision

    if revisions == [_get_latest_schema_revision()]:
        return
    if not revisions:
        open_store(uri).close()  # It names what is wrong with a database that is no store at all.
    name = redact(uri)
    raise InputError(
        f"{sqlite_path(uri) or name} was written by another version of MLflow than "
        f"{mlflow.__version__}, and opening it could migrate it for good, so it was left as it "
        "is. Publish through an `mlflow server` of that version, name another store with "
        f"--tracking-uri, or back it up and run `mlflow db upgrade {shlex.quote(name)}`."
    )


def _stored_revisions(uri: str) -> list[str] | None:
    """Return the database's schema revisions, or None if MLflow has yet to set it up."""
    import sqlalchemy

    options: dict[str, Any] = {"connect_args": connection_limit(uri)}
    if (path := sqlite_path(uri)) is not None:
        read_only = f"{path.as_uri()}?mode=ro"
        options = {
            "creator": lambda: sqlite3.connect(read_only, uri=True, timeout=SQLITE_TIMEOUT_S)
        }
    try:
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool, **options)
        with engine.connect() as connection:
            tables = sqlalchemy.inspect(connection).get_table_names()
            if "alembic_version" in tables:
                return list(connection.execute(sqlalchemy.text(_QUERY)).scalars())
            # A team may keep tables of its own in the database that MLflow is to use.
            return [] if "experiments" in tables or (path and tables) else None
    except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
        open_store(uri).close()  # It names the cause and the remedy.
        raise ScalabilityError(
            f"The version of {redact(uri)} could not be read: {describe_error(error)}."
        ) from None
