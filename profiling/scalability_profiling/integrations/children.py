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

#: Only the latest child processes are remembered, since a script may start them without end.
_MAX_CHILDREN = 4096

_log = get_logger()


class ChildRanks:
    """Records ranks started by `multiprocessing`, or as copies of the script that have a rank."""

    def __init__(
        self, options: RecordOptions, flags: list[str], command: list[str], supervise: Supervise
    ) -> None:
        self._options, self._flags, self._supervise = options, flags, supervise
        self._target = _target_of(command)
        self._pid = os.getpid()
        #: Where a child creates a marker file once it is recorded, and another if a limit ends it.
        self._folder: Path | None = None
        self._processes: list[Any] = []
        self._copied = False

    def watch(self) -> None:
        """Patch `multiprocessing` and `subprocess`, so that the ranks they start are recorded."""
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
            launch(
                child, self._recording_command(args, keywords.get("env")), *arguments, **keywords
            )

        process.start, process.join, popen.__init__ = watched_start, watched_join, watched_launch

    def close(self) -> bool:
        """Remove the marker files, and return whether a child was recorded or may yet be."""
        if self._folder is None or os.getpid() != self._pid:
            return self._copied
        recorded = any(self._folder.iterdir()) or any(p.is_alive() for p in self._unclosed())
        shutil.rmtree(self._folder, ignore_errors=True)
        return recorded or self._copied

    def _unclosed(self) -> list[Any]:
        return [child for child in self._processes if not child._closed]

    def _adopt(self, child: Any) -> None:
        """Wrap the target of a process that may be a rank, so that it is recorded."""
        # A loader's or a pool's workers are daemons. A rank is not, as it has workers itself.
        target = getattr(child, "_target", None)
        if child.daemon or os.getpid() != self._pid or not callable(target):
            return
        try:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="scalability-"))
        except OSError:
            return
        child._target = _RecordedTarget(target, self._options, self._folder, self._supervise)
        not_failed = [p for p in self._unclosed() if p.exitcode in (None, 0)]
        self._processes = [*not_failed, child][-_MAX_CHILDREN:]

    def _all_stopped(self) -> bool:
        """Return whether children were recorded, and a limit has ended them all."""
        if self._folder is None or os.getpid() != self._pid:
            return False
        ranks = [p for p in self._unclosed() if (self._folder / f"{p.pid}.recorded").exists()]
        return bool(ranks) and all(
            p.exitcode == 0 and (self._folder / f"{p.pid}.stopped").exists() for p in ranks
        )

    def _recording_command(self, command: Any, environment: Any) -> Any:
        """Return the command, put under a recording if it runs this script as another rank.

        Lightning's `ddp` strategy starts its other ranks like this.
        """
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
class _RecordedTarget:
    """A process's target, run under a recording of its own."""

    target: Callable[..., Any]
    options: RecordOptions
    folder: Path
    supervise: Supervise

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        with self.supervise(self.options) as supervisor:
            hooks.listen(_RankGate(hooks.listen(None), self))
            self.target(*arguments, **keywords)
        for mark, due in (("recorded", supervisor.recorded), ("stopped", supervisor.stops)):
            if due:
                self.write_marker(mark)

    def write_marker(self, mark: str) -> None:
        if self.folder.is_dir():
            (self.folder / f"{os.getpid()}.{mark}").touch()


class _RankGate(hooks.Listener):
    """Lets the recording begin once the process proves to be a rank."""

    def __init__(self, listener: hooks.Listener | None, rank: _RecordedTarget) -> None:
        self._listener, self._rank = listener, rank

    def begin_fetch(self, source: hooks.LoaderPass) -> None:
        if self._try_to_open() and self._listener:
            self._listener.begin_fetch(source)

    def made_optimizer(self) -> None:
        if self._try_to_open() and self._listener:
            self._listener.made_optimizer()

    def before_update(self) -> None:
        if not self._try_to_open():
            hooks.listen(None)
            _log.warning(
                "scalability: a process that the script started trains without a process group, "
                "so its place in the job is unknown. It is not recorded, and no limit ends it."
            )

    def _try_to_open(self) -> bool:
        if not initialised_distributed():
            return False
        hooks.listen(self._listener)
        self._rank.write_marker("recorded")
        return True
