"""Where the MLflow store is. Ranks import this, so it must stay light."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from scalability_profiling.tracking import redact

_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///(?P<path>[^?]*)")
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def resolve_tracking_uri(given: str | os.PathLike[str] | None) -> str:
    """The store to use, in a form that means the same from any working directory.

    A plain path is a SQLite database if it is a file or is named like one, else a file store.
    """
    from_env = os.environ.get("MLFLOW_TRACKING_URI", "")
    uri = (os.fspath(given) if given else from_env) or "mlflow.db"
    if redact(from_env) == uri:
        uri = from_env  # We print and store URIs without credentials; the variable has them.
    if match := _SQLITE.match(uri):
        return f"sqlite:///{_absolute(match['path'])}{uri[match.end() :]}"
    if uri.startswith("file:"):
        return _absolute(unquote(urlsplit(uri).path)).as_uri()
    if "://" in uri or uri.startswith("databricks"):
        return uri
    path = _absolute(uri)
    if path.is_file() or (path.suffix in _SQLITE_SUFFIXES and not path.is_dir()):
        return f"sqlite:///{path}"
    return path.as_uri()


def sqlite_path(uri: str) -> Path | None:
    match = _SQLITE.match(uri)
    return Path(match["path"]) if match else None


def local_path(uri: str) -> Path | None:
    """The folder that a file store or an artifact location names, if it is local."""
    if uri.startswith("file:"):
        return Path(unquote(urlsplit(uri).path))
    return Path(uri) if uri.startswith(("/", ".")) or uri[1:3] in (":\\", ":/") else None


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()
