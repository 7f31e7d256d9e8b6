"""Open an MLflow store for writing, safely when several processes do so at once."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling.errors import InputError
from scalability_profiling.publisher.view import VIEW_TAG, saved_view
from scalability_profiling.store.uri import local_path, sqlite_path

if TYPE_CHECKING:
    from mlflow import MlflowClient

CREATION_WAIT_S = 120.0

_PROCESS_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# By default one call to a dead server blocks for minutes. We retry by ourselves.
_PROCESS_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}


def configure_process() -> None:
    """Set MLflow up for publishing. Only for processes of our own."""
    os.environ.update({**_PROCESS_DEFAULTS, **os.environ, **_PROCESS_SETTINGS})


@contextlib.contextmanager
def configured_briefly() -> Iterator[None]:
    """The same in a process that may be the user's: for a while, and with telemetry as it is."""
    settings = {**_PROCESS_DEFAULTS, **_PROCESS_SETTINGS}
    del settings["MLFLOW_DISABLE_TELEMETRY"]
    added = {name: value for name, value in settings.items() if name not in os.environ}
    logger = logging.getLogger("mlflow")
    os.environ.update(added)
    try:
        import mlflow  # noqa: F401  It sets its logger's level, which is the one to restore.

        level = logger.level
        try:
            yield
        finally:
            logger.setLevel(level)
    finally:
        for name in added:
            os.environ.pop(name, None)


def open_client(tracking_uri: str) -> MlflowClient:
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    database = sqlite_path(tracking_uri)
    if database is not None and not database.exists():
        database.parent.mkdir(parents=True, exist_ok=True)
        with _turn_to_create(database):
            if not database.exists():
                _create_database(database)
    elif (folder := local_path(tracking_uri)) is not None:
        folder.parent.mkdir(parents=True, exist_ok=True)
    return MlflowClient(tracking_uri)


def ensure_experiment(client: MlflowClient, tracking_uri: str, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if "'" in name and local_path(tracking_uri) is not None:
        raise InputError(
            "MLflow's file store cannot hold an experiment with ' in its name; publish to a "
            "database, such as sqlite:///mlflow.db"
        )
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            location = _artifact_location(tracking_uri, name)
            return str(client.create_experiment(name, location, {VIEW_TAG: saved_view()}))
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # Another job may have been faster.
            if experiment is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"the experiment {name!r} is deleted, and MLflow keeps its name reserved; restore it "
            f"with `mlflow experiments restore -x {experiment.experiment_id}`"
        )
    if VIEW_TAG not in experiment.tags:
        with contextlib.suppress(MlflowException):  # A server may let us add runs, and no more.
            client.set_experiment_tag(experiment.experiment_id, VIEW_TAG, saved_view())
    return str(experiment.experiment_id)


@contextlib.contextmanager
def _turn_to_create(path: Path) -> Iterator[None]:
    """Creation takes seconds of a core, so let one process do it. It is safe without, too."""
    deadline_s = time.monotonic() + CREATION_WAIT_S
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The file system has no such locks.
            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            while not path.exists() and time.monotonic() < deadline_s:
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.1)
                    continue
                for abandoned in path.parent.glob(f"{glob.escape(_draft_prefix(path))}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                break
        yield


def _draft_prefix(path: Path) -> str:
    return f".{path.name}-draft-{hashlib.sha256(os.uname().nodename.encode()).hexdigest()[:8]}-"


def _create_database(path: Path) -> None:
    """Build it under another name: a creation that is shared or interrupted ruins a database."""
    from mlflow import MlflowClient

    # Named by host, because a lock on a folder holds only among the processes of one.
    with tempfile.TemporaryDirectory(prefix=_draft_prefix(path), dir=path.parent) as folder:
        draft = Path(folder, "draft.db")
        # MLflow roots the default experiment's artifacts in the working directory, for good.
        previous = Path.cwd()
        os.chdir(path.parent)
        try:
            MlflowClient(f"sqlite:///{draft}").search_experiments(max_results=1)
        finally:
            os.chdir(previous)
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        except OSError:  # The file system has no hard links.
            if not path.exists():
                draft.rename(path)


def _artifact_location(tracking_uri: str, experiment: str) -> str | None:
    """Beside an embedded database, so that the two can be copied together."""
    database = sqlite_path(tracking_uri)
    if database is None:
        return None
    readable = re.sub(r"[^A-Za-z0-9]+", "-", experiment)[:40].strip("-")
    digest = hashlib.sha256(experiment.encode()).hexdigest()[:8]
    return (database.parent / "mlartifacts" / f"{readable}-{digest}".lstrip("-")).as_uri()
