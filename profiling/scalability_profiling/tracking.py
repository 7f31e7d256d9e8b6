"""Where the MLflow store is, and how to speak of it without its credentials."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///(?P<path>[^?]*)")
# A database's password may hold a slash. Digits before one are a web server's port.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/)\S*@|[^/\s]*@)")
_QUERY_SECRET = re.compile(
    r"(?i)([?&;][\w-]*(?:password|pwd|token|secret|sig|signature|api[_-]?key)=)[^&;\s]*"
)
_SECRET_VARIABLE = re.compile(r"(MLFLOW|DATABRICKS|AWS|AZURE|PG).*(PASSWORD|TOKEN|SECRET|_KEY)$")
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


def redact(text: str) -> str:
    """Remove the credentials from every URI in a text."""
    return _QUERY_SECRET.sub(r"\1***", _USER_INFO.sub("", text))


def describe_error(error: BaseException) -> str:
    """One line about another library's error, fit to print or store."""
    text = " ".join(_without_secrets(str(error)).split()) or type(error).__name__
    # HTTP clients wrap the cause in several lines about pools and retries.
    if cause := re.search(r"\[Errno -?\d+\] ([\w ]+)|(Read timed out|timed out)", text):
        path = getattr(error, "filename", None)
        text = (cause[1] or cause[2]).strip() + (f": {path}" if path else "")
    elif status := re.search(r"(?:too many|with error code) (40[13]|429|5\d\d) ", text):
        refused = status[1] in ("401", "403")
        text = f"the server answered {status[1]}" + ", refusing the credentials" * refused
    elif "Connection aborted" in text:
        text = "the server closed the connection without a reply"
    return redact(text)[:300]


def _without_secrets(text: str) -> str:
    """Libraries and gateways quote a header or a setting that they cannot use."""
    text = re.sub(r"\b(Basic|Bearer) [\w+/=.~-]{8,}", r"\1 ***", text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name):
            for word in value.split():
                text = text.replace(word, "***") if len(word) >= 6 else text
    return text


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()
