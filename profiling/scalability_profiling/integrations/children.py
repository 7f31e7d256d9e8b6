"""Carry the recording into ranks that a script starts itself."""

from __future__ import annotations

import functools
import multiprocessing.process
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scalability_profiling.integrations import hooks
from scalability_profiling.launcher import initialised_distributed
from scalability_profiling.recording import supervision
from scalability_profiling.recording.supervision import RecordOptions, Supervisor
from scalability_profiling.shared.announce import get_logger

Supervise = Callable[[RecordOptions], AbstractContextManager[Supervisor]]

_log = get_logger()


class Children:
    """Follows `multiprocessing`, and copies of the script that are started with a rank."""

    def __init__(
        self, options: RecordOptions, flags: list[str], command: list[str], supervise: Supervise
    ) -> None:
        self._options, self._flags, self._supervise = options, flags, supervise
        self._target = _target_of(command)
        self._pid = os.getpid()
        #: Children leave word here of what they did.
        self._folder: Path | None = None
        self._processes: list[Any] = []
        self._copied = False

    def watch(self) -> None:
        process: Any = multiprocessing.process.BaseProcess
        popen: Any = subprocess.Popen
        start, join, launch = process.start, process.join, popen.__init__

        @functools.wraps(start)
        def watched_start(child: Any) -> None:
            self._adopt(child)
            start(child)

        @functools.wraps(join)
        def watched_join(child: Any, timeout: float | None = None) -> None:
            join(child, timeout)
            if child in self._processes and self._all_stopped():
                self._processes.clear()
                supervision.current.stop()  # The script would look for results that never came.

        @functools.wraps(launch)
        def watched_launch(child: Any, args: Any, *arguments: Any, **keywords: Any) -> None:
            launch(child, self._recorded(args, keywords.get("env")), *arguments, **keywords)

        process.start, process.join, popen.__init__ = watched_start, watched_join, watched_launch

    def close(self) -> bool:
        """Whether a child was recorded."""
        if self._folder is None or os.getpid() != self._pid:
            return self._copied
        recorded = any(self._folder.iterdir()) or any(p.is_alive() for p in self._open())
        shutil.rmtree(self._folder, ignore_errors=True)
        return recorded or self._copied

    def _open(self) -> list[Any]:
        return [child for child in self._processes if not child._closed]

    def _adopt(self, child: Any) -> None:
        # A loader's or a pool's workers are daemons. A rank is none, as it has workers itself.
        target = getattr(child, "_target", None)
        if child.daemon or os.getpid() != self._pid or not callable(target):
            return
        try:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="scalability-"))
        except OSError:
            return
        child._target = _Rank(target, self._options, self._folder, self._supervise)
        self._processes = [*(p for p in self._open() if p.exitcode in (None, 0)), child][-4096:]

    def _all_stopped(self) -> bool:
        if self._folder is None or os.getpid() != self._pid:
            return False
        ranks = [p for p in self._open() if (self._folder / f"{p.pid}.recorded").exists()]
        return bool(ranks) and all(
            p.exitcode == 0 and (self._folder / f"{p.pid}.stopped").exists() for p in ranks
        )

    def _recorded(self, command: Any, environment: Any) -> Any:
        """Lightning's `ddp` strategy starts its other ranks like this."""
        if not isinstance(command, list | tuple) or not environment or len(command) < 2:
            return command
        if not all(isinstance(word, str) for word in command) or command[0] != sys.executable:
            return command
        has_rank = "LOCAL_RANK" in environment or "RANK" in environment
        if not has_rank or _target_of(command[1:]) != self._target:
            return command
        self._copied = True
        return [command[0], "-m", "scalability_profiling.record", *self._flags, "--", *command[1:]]


def _target_of(command: Sequence[str]) -> list[str]:
    """Return what Python runs for these arguments: -m and a module, or a script's real path."""
    if command[0] == "-m":
        return list(command[:2])
    try:
        return [os.path.realpath(command[0])]
    except OSError:  # The working directory is gone.
        return [command[0]]


@dataclass
class _Rank:
    """A process's target, run under a recording of its own."""

    target: Callable[..., Any]
    options: RecordOptions
    folder: Path
    supervise: Supervise

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        with self.supervise(self.options) as supervisor:
            hooks.listen(_Gate(hooks.listen(None), self))
            self.target(*arguments, **keywords)
        for mark, due in (("recorded", supervisor.recorded), ("stopped", supervisor.stops)):
            if due:
                self.leave_word(mark)

    def leave_word(self, mark: str) -> None:
        if self.folder.is_dir():
            (self.folder / f"{os.getpid()}.{mark}").touch()


class _Gate(hooks.Listener):
    """Lets the recording begin once the process proves to be a rank."""

    def __init__(self, listener: hooks.Listener | None, rank: _Rank) -> None:
        self._listener, self._rank = listener, rank

    def begin_fetch(self, source: hooks.Pass) -> None:
        if self._opens() and self._listener:
            self._listener.begin_fetch(source)

    def made_optimizer(self) -> None:
        if self._opens() and self._listener:
            self._listener.made_optimizer()

    def before_update(self) -> None:
        if not self._opens():
            hooks.listen(None)
            _log.warning(
                "scalability: a process that the script started trains without a process group, "
                "so its place in the job is unknown. It is not recorded, and no limit ends it."
            )

    def _opens(self) -> bool:
        if not initialised_distributed():
            return False
        hooks.listen(self._listener)
        self._rank.leave_word("recorded")
        return True
