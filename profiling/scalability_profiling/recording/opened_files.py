"""List the files that a study's job reads before it trains, on rank 0.

From the list, the study sees whether a job resumed from another's checkpoint or had other settings.
Only Python's own `open` is seen, which `torch.load` and the readers of settings use.
"""

from __future__ import annotations

import atexit
import contextlib
import heapq
import os
import re
import stat
import sys
import threading
import time
from pathlib import Path
from typing import Any

from scalability_profiling.shared.opened import (
    LIST_VARIABLE,
    SETTINGS_SUFFIXES,
    OpenedFiles,
    file_digest,
)

#: So many of the newest files are listed, and so many files of settings.
_MAX_FILES = 200
#: Caches and the libraries' own records, which jobs share without doing different work for it.
_HARMLESS = re.compile(
    r"^/(proc|sys|dev|etc)/|/(\.cache|\.triton|\.nv|\.git|__pycache__|torchinductor_[^/]*|mlruns"
    r"|wandb|(site|dist)-packages|scalability_profiling|scalability_report)/"
)
_CACHE_VARIABLE = re.compile(r"\w+_CACHE(_DIR|_PATH|_HOME)?|(HF|TORCH)_HOME|TORCH_EXTENSIONS_DIR")


class _Watch:
    def __init__(self, target: Path) -> None:
        self._target, self._pid = target, os.getpid()
        self._began_ns = time.time_ns()
        caches = [v for name, v in os.environ.items() if v and _CACHE_VARIABLE.fullmatch(name)]
        folders = (target.parent, Path(os.__file__).parent, *map(Path, caches))
        self._passed_over = tuple(f"{folder.absolute()}/" for folder in folders)
        self._newest: list[tuple[int, str]] = []
        self._settings: dict[str, str] = {}
        self._busy = threading.local()
        self._is_on = True

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this for every audited event until the process ends, so it must be quick."""
        if self._is_on and event == "open" and not getattr(self._busy, "flag", False):
            self._busy.flag = True
            try:
                with contextlib.suppress(Exception):
                    self._see(arguments[0], arguments[2])
            finally:
                self._busy.flag = False

    def finish(self, *, is_training: bool) -> None:
        if self._is_on and os.getpid() == self._pid:
            self._is_on = False
            modified_ns = {name: at_ns for at_ns, name in self._newest}
            OpenedFiles(modified_ns, dict(self._settings), is_training).save(self._target)

    def _see(self, path: object, flags: int) -> None:
        is_read = flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC
        if not (is_read and isinstance(path, str | bytes | os.PathLike)):
            return
        name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100  Links stay as they are named.
        if name.startswith(self._passed_over) or _HARMLESS.search(name):
            return
        status = Path(name).stat()
        if not (stat.S_ISREG(status.st_mode) and status.st_size):
            return
        if (entry := (status.st_mtime_ns, name)) not in self._newest:
            keep = heapq.heappush if len(self._newest) < _MAX_FILES else heapq.heappushpop
            keep(self._newest, entry)
        is_given = status.st_mtime_ns < self._began_ns  # Or else the job has just made it.
        is_wanted = name.endswith(SETTINGS_SUFFIXES) and len(self._settings) < _MAX_FILES
        if is_given and is_wanted and (digest := file_digest(Path(name))):
            self._settings.setdefault(name, digest)


_watches: list[_Watch] = []


def watch_opened_files() -> None:
    """Begin the list, if a study has named a file for it."""
    if target := os.environ.pop(LIST_VARIABLE, None):
        _watches.append(watch := _Watch(Path(target)))
        sys.addaudithook(watch.audit)
        atexit.register(watch.finish, is_training=False)


def note_training() -> None:
    """End the list, because the first step or epoch is done."""
    while _watches:
        _watches.pop().finish(is_training=True)
