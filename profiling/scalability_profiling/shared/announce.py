"""Tell the user something from inside their training, whatever has become of stderr.

Writing to a closed stderr raises, or makes Python exit with status 120. So nothing is written.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import sys

_STDERR = 2


def get_logger(name: str = "scalability_profiling") -> logging.Logger:
    """Return the logger of this name, which leaves a closed stderr alone."""
    logger = logging.getLogger(name)
    logger.addFilter(_avoid_closed_stderr)
    return logger


def announce(logger: logging.Logger, line: str) -> None:
    """Show a line that the user asked for, whether or not logging is set up."""
    if not logger.hasHandlers():
        if _stderr_is_open():
            print(line, file=sys.stderr, flush=True)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info("%s", line)


def _avoid_closed_stderr(record: logging.LogRecord) -> bool:
    """Let a record pass or, if stderr is closed, hand it to the other handlers only."""
    if _stderr_is_open():
        return True
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        for handler in logger.handlers:
            on_stderr = getattr(handler, "stream", handler) is sys.stderr
            if not on_stderr and record.levelno >= handler.level:
                with contextlib.suppress(Exception):
                    handler.handle(record)
        logger = logger.parent if logger.propagate else None
    return False


def _stderr_is_open() -> bool:
    try:
        if sys.stderr is None or getattr(sys.stderr, "closed", False):
            return False
        if sys.stderr is not sys.__stderr__:
            return True
        # Once the descriptor is closed, the next file that the script opens gets its number.
        # Unlike a real stderr, such a file is not inheritable.
        if not os.get_inheritable(_STDERR):
            return False
    except (OSError, ValueError):
        return False
    faults = select.poll()
    faults.register(_STDERR, select.POLLERR | select.POLLHUP)  # Its reader has gone.
    return not faults.poll(0)
