"""Settings that MLflow takes only from the environment. A user's own values always stand."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

RETRIES, TIMEOUT = "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "MLFLOW_HTTP_REQUEST_TIMEOUT"
WORKSPACE, DEFAULT_WORKSPACE = "MLFLOW_WORKSPACE", "default"

QUIET = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def configure_process() -> None:
    """Turn off MLflow's telemetry and its chatter, for good. Only for processes of our own."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    # Arrow's own allocator keeps tens of megabytes that nothing else can use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


@contextlib.contextmanager
def defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set, within the block, those of the environment variables that are not set already."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def in_workspace(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Use a job's workspace within the block, if it has one and the user has named no other."""
    return defaults({WORKSPACE: name} if name else {})


def workspace() -> str:
    """Return the workspace in use. An experiment's name is unique only within one."""
    return os.environ.get(WORKSPACE, "").strip() or DEFAULT_WORKSPACE
