"""Open an MLflow store for writing, safely when several processes do so at once."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling.shared.store.uri import local_path, sqlite_path
from scalability_profiling.shared.store.versions import require_current_schema

if TYPE_CHECKING:
    from mlflow import MlflowClient

#: How long to wait for another process that is creating the same database.
CREATION_WAIT_S = 120.0


def open_client(tracking_uri: str) -> MlflowClient:
    """Return MLflow's client for a store, which is made if it is missing.

    Raises InputError if MLflow would migrate the store.
    """
    from mlflow import MlflowClient

    database = sqlite_path(tracking_uri)
    if database is not None and not database.exists():
        database.parent.mkdir(parents=True, exist_ok=True)
        with _creation_lock(database):
            if not database.exists():
                _create_database(database)
    elif (folder := local_path(tracking_uri)) is not None:
        folder.parent.mkdir(parents=True, exist_ok=True)
    require_current_schema(tracking_uri)
    return MlflowClient(tracking_uri)


@contextlib.contextmanager
def _creation_lock(path: Path) -> Iterator[None]:
    """Wait until this process may create the database, or another one has.

    Creation takes seconds of a core, so only one process should do it. It is safe without the lock
    too.
    """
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
    """Create a database under another name, and then put it in place.

    A creation that is shared or interrupted ruins a database.
    """
    from mlflow import MlflowClient

    # Named by host, because a lock on a folder holds only among the processes of one host.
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
