"""Where the MLflow store is. Ranks import this, so it must stay light."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import redact

_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///(?P<path>[^?]*)")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def resolve_tracking_uri(given: str | os.PathLike[str] | None) -> str:
    """Return the URI of the store to use, in a form that is the same from any working directory.

    A plain path is a SQLite database if it is a file or is named like one. A folder stands for
    its mlflow.db if it has one, and is otherwise a file store.
    """
    from_env = os.environ.get("MLFLOW_TRACKING_URI", "")
    uri = (os.fspath(given) if given else from_env) or "mlflow.db"
    if redact(from_env) == uri:
        uri = from_env  # We print and store URIs without credentials; the variable has them.
    if match := _SQLITE.match(uri):
        if match["path"].startswith("file:"):
            raise InputError(f"{uri} uses SQLite's own form of URI. Give sqlite:///PATH instead.")
        return f"sqlite:///{_absolute(match['path'])}{uri[match.end() :]}"
    if uri.startswith("file:"):
        return _absolute(unquote(urlsplit(uri).path)).as_uri()
    if _has_scheme(uri):
        return uri
    path = _absolute(uri)
    if path.is_file() or (path.suffix in _SQLITE_SUFFIXES and not path.is_dir()):
        return f"sqlite:///{path}"
    return path.as_uri()


def sqlite_path(uri: str) -> Path | None:
    """Return the file that a SQLite URI names, or None for any other URI."""
    match = _SQLITE.match(uri)
    return Path(match["path"]) if match else None


def local_path(uri: str) -> Path | None:
    """Return the folder that a file store or an artifact location names, if it is local."""
    if uri.startswith("file:"):
        return Path(unquote(urlsplit(uri).path))
    return Path(uri) if uri.startswith(("/", ".")) or uri[1:3] in (":\\", ":/") else None


def exact_uri(tracking_uri: str) -> str:
    """Return the URI to give MLflow: for a folder with an mlflow.db, that of the database.

    Given the folder, MLflow would start a file store beside the database.
    """
    if (database := database_in(tracking_uri)) is None:
        return tracking_uri
    if "?" in str(database):
        raise InputError(f"MLflow cannot open {database}, since its path has a ?. Move it.")
    return f"sqlite:///{database}"


def is_database(uri: str) -> bool:
    return urlsplit(uri).scheme.partition("+")[0] in _DATABASES


def database_in(uri: str) -> Path | None:
    """Return the database that a folder stands for, if it holds one."""
    folder = local_path(uri)
    return folder / "mlflow.db" if folder and (folder / "mlflow.db").is_file() else None


def _has_scheme(text: str) -> bool:
    """Return whether the text is a URI for MLflow or a plug-in, such as `arn:aws:sagemaker:...`."""
    if "://" in text or text in ("databricks", "databricks-uc"):
        return True
    could_be_path = text.endswith(_SQLITE_SUFFIXES) or os.path.lexists(text)
    return bool(_SCHEME.match(text)) and not could_be_path


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()
