"""Keep what a server sent about finished runs, so that it is fetched once."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from pathlib import Path

from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.store.base import StoredRun

#: Entries that were written longer ago than this are removed.
KEPT_FOR_S = 30 * 86400


class RunCache:
    """A cache on disk for one server's finished runs. A fault in it only ever costs a fetch."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._root = _root()
        if self._root is not None:
            with contextlib.suppress(OSError):
                for folder in self._root.glob("run-" + "[0-9a-f]" * 40):
                    if time.time() - folder.stat().st_mtime > KEPT_FOR_S:
                        shutil.rmtree(folder, ignore_errors=True)

    def get(self, run: StoredRun, name: str, max_age_s: float = KEPT_FOR_S) -> bytes | None:
        """Return what is kept of a run under this name, or None if it is missing or too old."""
        if (folder := self._folder(run)) is None:
            return None
        path = folder / _digest(name)
        try:
            fresh = time.time() - path.stat().st_mtime <= max_age_s
            return zlib.decompress(path.read_bytes()) if fresh else None
        except (OSError, zlib.error):
            return None

    def put(self, run: StoredRun, name: str, data: bytes) -> None:
        """Keep data under this name, if the run has finished."""
        if (folder := self._folder(run)) is None:
            return
        with contextlib.suppress(OSError):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(zlib.compress(data, 1))  # For its checksum more than for the size.
            Path(file.name).replace(folder / _digest(name))

    def forget(self, run: StoredRun) -> None:
        if (folder := self._folder(run)) is not None:
            shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, run: StoredRun) -> Path | None:
        if self._root is None or run.status != FINISHED:
            return None
        # A finished run can be resumed, or joined by further ranks. It is then another entry.
        state = (self._server, run.run_id, run.revision, sorted(run.tags.items()))
        return self._root / f"run-{_digest(repr(state))}"


def _root() -> Path | None:
    """Return the cache's folder, or None if it is turned off or has no place."""
    if (named := os.environ.get("SCALABILITY_CACHE")) == "0":
        return None
    if named:
        return Path(named).expanduser()
    try:
        return Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "scalability-report"
        )
    except RuntimeError:  # There is no home folder.
        return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:40]
