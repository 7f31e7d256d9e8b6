"""Tell, before MLflow opens a database, whether it would migrate it."""

from __future__ import annotations

import contextlib
import shlex
import sqlite3

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.store.reading import is_database, open_store
from scalability_profiling.store.uri import sqlite_path
from scalability_profiling.tracking import describe_error, redact

_QUERY = "SELECT version_num FROM alembic_version"


def require_current_schema(uri: str) -> None:
    """Once migrated, a database is lost to the MLflow that wrote it."""
    if not is_database(uri):
        return
    open_store(uri).close()  # It names what is wrong with a file that is no store at all.
    import mlflow
    from mlflow.store.db.utils import _get_latest_schema_revision

    if _stored_revisions(uri) != [_get_latest_schema_revision()]:
        name = redact(uri)
        raise InputError(
            f"{sqlite_path(uri) or name} was written by another version of MLflow than "
            f"{mlflow.__version__}, and opening it could migrate it for good, so it was left as it "
            "is. Install that version, name another store with --tracking-uri, or back it up and "
            f"run `mlflow db upgrade {shlex.quote(name)}`."
        )


def _stored_revisions(uri: str) -> list[str]:
    import sqlalchemy

    try:
        if (path := sqlite_path(uri)) is not None:
            opened = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=10)
            with contextlib.closing(opened):
                return [revision for (revision,) in opened.execute(_QUERY)]
        with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
            return list(connection.execute(sqlalchemy.text(_QUERY)).scalars())
    except (sqlite3.Error, sqlalchemy.exc.SQLAlchemyError) as error:
        raise ScalabilityError(
            f"The version of {redact(uri)} could not be read: {describe_error(error)}."
        ) from None
