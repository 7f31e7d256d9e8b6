"""Decide when a rank may wait for its device.

A device that is in a collective whose peer is gone stays there until the job is killed. A rank that
waits for it on its way out would lose its traceback and its status.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic, sleep

from scalability_profiling.device import cuda

POLL_INTERVAL_S = 0.001


class WaitingRule:
    """Allows a wait only while the script is known to be training, or to have ended well."""

    def __init__(self) -> None:
        self._old_exception: object = None
        self._suspended = False
        #: The script has failed, or its device did not answer, so it is never waited for again.
        self.given_up = False

    def carry_on(self) -> None:
        """Note that training goes on. An exception at hand is then an old one, as in a retry."""
        self._old_exception = _identify_exception()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Forbid waiting within a block that cannot see an exception unwind, as in `__del__`."""
        before, self._suspended = self._suspended, True
        try:
            yield
        finally:
            self._suspended = before

    @property
    def may_wait(self) -> bool:
        """Whether a wait is safe: not if an exception may be unwinding, at exit or in a capture.

        A loop that is left looks the same whether a `break` or an exception left it.
        """
        if self.given_up or self._suspended or _is_exiting():
            return False
        return _identify_exception() in (None, self._old_exception) and not cuda.is_capturing()


def has_exception_at_hand() -> bool:
    """Return whether this thread is handling an exception or passing one on."""
    return _identify_exception() is not None


def poll(is_done: Callable[[], bool], limit_s: float) -> bool:
    """Call `is_done` until it is true or `limit_s` has passed, and return whether it was.

    Unlike a synchronisation, this cannot be held up by a stuck device.
    """
    deadline_s = monotonic() + limit_s
    while not is_done():
        if monotonic() >= deadline_s:
            return False
        sleep(POLL_INTERVAL_S)
    return True


def _identify_exception() -> object:
    """Return what tells the exception at hand from others, or None if there is none.

    The exception itself is not kept, since its frames hold tensors. Its address alone would not
    do, because the next exception often gets the same.
    """
    _, error, traceback = sys.exc_info()
    if error is None or isinstance(error, StopIteration):
        return None
    return id(error), traceback and (traceback.tb_frame.f_code, traceback.tb_lasti)


def _is_exiting() -> bool:
    """Return whether this runs in an exit handler, which cannot see a `sys.exit(1)`."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()
