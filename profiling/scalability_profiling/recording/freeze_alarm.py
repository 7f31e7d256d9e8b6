"""Leave the Python stacks in a file when no Python thread can run any more.

A C call that never gives up the interpreter lock stops the watchdog too. faulthandler's timer needs
no such lock, so the watchdog keeps putting it off, and it goes off once the watchdog cannot.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import threading
import time
from pathlib import Path

from scalability_profiling.shared.spool import create_file

#: faulthandler reads stacks without a lock, so it must not go off merely because the host is busy.
MIN_DELAY_S = 1.0

_lock = threading.RLock()
#: A process has one such timer.
_armed: FreezeAlarm | None = None


class FreezeAlarm:
    """Dumps all Python stacks to `path` unless `put_off` is called at least every `delay_s`."""

    def __init__(self, path: Path, delay_s: float) -> None:
        self._path = path
        self._delay_s = max(delay_s, MIN_DELAY_S)
        self._suspect_s = float("inf")
        self._descriptor: int | None = create_file(path)
        _guard_forks()

    def put_off(self) -> None:
        """Restart the timer, and erase any stacks that it has dumped."""
        global _armed
        with _lock:
            if self._descriptor is None:
                return
            # The file is touched only if it may hold a dump, since a shared disk can stall.
            if time.monotonic() >= self._suspect_s:
                faulthandler.cancel_dump_traceback_later()
                os.ftruncate(self._descriptor, 0)
            self._suspect_s = time.monotonic() + self._delay_s / 2
            faulthandler.dump_traceback_later(self._delay_s, file=self._descriptor)
            _armed = self

    def cancel(self) -> None:
        global _armed
        with _lock:
            if _armed is self:
                faulthandler.cancel_dump_traceback_later()
                _armed = None

    def close(self) -> None:
        with _lock:
            descriptor, self._descriptor = self._descriptor, None
            self.cancel()
        if descriptor is not None:
            os.close(descriptor)
            self._path.unlink(missing_ok=True)


@functools.cache
def _guard_forks() -> None:
    """Stop the timer around every fork.

    A child would inherit the timer without its thread, and wait for that for ever on exit.
    """
    os.register_at_fork(before=_suspend, after_in_parent=_resume, after_in_child=_forget)


def _suspend() -> None:
    _lock.acquire()
    if _armed:
        faulthandler.cancel_dump_traceback_later()


def _resume() -> None:
    with contextlib.suppress(Exception):
        if _armed:
            _armed.put_off()
    _lock.release()


def _forget() -> None:
    global _armed, _lock
    _armed, _lock = None, threading.RLock()
