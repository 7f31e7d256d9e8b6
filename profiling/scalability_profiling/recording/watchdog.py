"""Notice that a rank is stuck, and write where to its spool. It only observes."""

from __future__ import annotations

import os
import shlex
import sys
import threading
import traceback
from itertools import islice
from pathlib import Path
from types import FrameType

from scalability_profiling.recording.collective_log import CollectiveLog
from scalability_profiling.recording.freeze_alarm import FreezeAlarm
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.stopwatch import Stopwatch
from scalability_profiling.shared import schema
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.spool import rank_file, stacks_file
from scalability_profiling.shared.spool.stacks import MAX_FRAMES, Frame, own_line, stuck_record
from scalability_profiling.shared.spool.writer import SpoolWriter

#: The watchdog looks so many times within a timeout, at an interval between these bounds.
_LOOKS_PER_TIMEOUT, MIN_INTERVAL_S, MAX_INTERVAL_S = 8, 0.02, 1.0
#: A timeout shorter than a step would otherwise fill the job's output.
MAX_WARNINGS = 5

_log = get_logger()


class Watchdog:
    """A thread that watches for a stall.

    It reads only what the recorder keeps anyway, so it adds no work to a step.
    """

    def __init__(
        self,
        spool: SpoolWriter,
        stopwatch: Stopwatch,
        collectives: CollectiveLog | None,
        job_folder: Path,
        rank: int,
        timeout_s: float,
    ) -> None:
        self._spool = spool
        self._stopwatch = stopwatch
        self._collectives = collectives
        self._job_folder = job_folder
        self._rank = rank
        self._timeout_s = timeout_s
        self._interval_s = min(max(timeout_s / _LOOKS_PER_TIMEOUT, MIN_INTERVAL_S), MAX_INTERVAL_S)
        self._libraries = _library_folders()
        self._alarm: FreezeAlarm | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._position: object = None
        self._moved_ns = 0
        #: The cause and start of the stall that the spool holds.
        self._stall: tuple[str, int] | None = None
        self._renew_ns = 0
        self._warnings = 0

    def start(self) -> None:
        self._look()
        self._spool.flush()  # A rank that froze at once could not say that it was watched.
        with guarded(self._spool, "Watching for a frozen interpreter"):
            path = stacks_file(rank_file(self._job_folder, self._rank))
            self._alarm = FreezeAlarm(path, self._timeout_s + self._interval_s)
            self._alarm.put_off()
        threading.Thread(target=self._watch, name="scalability-watchdog", daemon=True).start()

    def close(self, *, finished: bool) -> None:
        """Stop watching, and withdraw the record of a stall if the script `finished` well.

        A rank that a timeout or a signal took out of its stall keeps the record.
        """
        with self._lock:
            self._closed.set()
            if finished:
                self._withdraw()
        if self._alarm:
            self._alarm.close()

    def _watch(self) -> None:
        with guarded(self._spool, "Watching for a hang"):
            try:
                while not self._closed.wait(self._interval_s):
                    if self._alarm:
                        self._alarm.put_off()
                    with self._lock:
                        warning = None if self._closed.is_set() else self._look()
                    if warning:
                        self._announce(warning)
            finally:
                if self._alarm:
                    self._alarm.close()

    def _announce(self, warning: str) -> None:
        """Flush the spool and then log the warning, since whoever reads it may kill the job."""
        if self._alarm:
            self._alarm.cancel()  # Writing can block, and that is no frozen interpreter.
        self._spool.flush()
        _log.warning("%s", warning)
        if self._alarm:
            self._alarm.put_off()

    def _look(self) -> str | None:
        """Bring the spool's record of a stall up to date. Returns a warning when one begins."""
        if self._thread != self._stopwatch.thread:
            self._thread = self._stopwatch.thread
            facts = {"timeout_s": self._timeout_s, "libraries": self._libraries}
            self._spool.describe(watchdog={**facts, "thread": self._thread})
        now_ns = self._spool.now_ns()
        stall = self._find_stall(now_ns)
        if stall is None:
            self._withdraw()
            return None
        if stall == self._stall and now_ns < self._renew_ns:
            return None
        begins, self._stall = self._stall is None, stall
        cause, since_ns = stall
        # Record it again each time it has doubled in length, so a week takes only a few records.
        self._renew_ns = 2 * now_ns - since_ns
        stack, others = _stacks(self._thread)
        if self._collectives:
            self._collectives.describe_soon()
        self._spool.describe(stuck=stuck_record(cause, since_ns, now_ns, stack, others))
        if not begins or self._warnings >= MAX_WARNINGS:
            return None
        self._warnings += 1
        return self._warning(cause, own_line(stack, self._libraries))

    def _find_stall(self, now_ns: int) -> tuple[str, int] | None:
        """Return the cause and start of a stall that has outlasted the timeout, or None."""
        collectives, limit_ns = self._collectives, now_ns - self._timeout_s * 1e9
        position = (self._stopwatch.position(), collectives.position() if collectives else None)
        if position != self._position:
            self._position, self._moved_ns = position, now_ns
        if self._moved_ns <= limit_ns:
            return schema.STUCK_IDLE, self._moved_ns
        pending_ns = collectives.oldest_pending_ns() if collectives else None
        if pending_ns is not None and pending_ns <= limit_ns:
            return schema.STUCK_PENDING, pending_ns
        return None

    def _withdraw(self) -> None:
        if self._stall:
            self._stall = None
            self._spool.describe(stuck=None)

    def _warning(self, cause: str, line: str | None) -> str:
        what = "made no progress" if cause == schema.STUCK_IDLE else "had a collective pending"
        command = shlex.join(["scalability", "diagnose", str(self._job_folder)])
        return (
            f"scalability: rank {self._rank} has {what} for {self._timeout_s:g} s"
            f"{f', and is at {line}' if line else ''}. To find the rank at fault, also after the "
            f"job has ended, run:\n  {command}"
        )


def _stacks(training_thread: int) -> tuple[list[Frame], dict[str, list[Frame]]]:
    """Return the training thread's stack, and by name those of other threads that are not ours."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {ident: _frames(frame) for ident, frame in sys._current_frames().items()}
    stack = stacks.pop(training_thread, None) or stacks.pop(threading.main_thread().ident or 0, [])
    return stack, {
        f"{names.get(ident, 'Thread')} {ident:#x}": frames
        for ident, frames in stacks.items()
        if not names.get(ident, "").startswith("scalability-")
    }


def _frames(innermost: FrameType) -> list[Frame]:
    """Return a stack's frames, the outermost first.

    Source lines are left out, since they would be read from a disk that may be what hangs.
    """
    walked = islice(traceback.walk_stack(innermost), MAX_FRAMES)
    return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked][::-1]


def _library_folders() -> list[str]:
    """Return the folders of the standard library, torch and this package.

    A path alone does not always show that it is a library's, as when torch is built in place.
    """
    modules = (os, sys.modules.get("torch"), sys.modules["scalability_profiling"])
    files = (getattr(module, "__file__", None) for module in modules)
    return [str(Path(file).parent) for file in files if file]
