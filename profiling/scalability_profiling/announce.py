"""Show a line that the user asked for, whether or not logging is set up."""

from __future__ import annotations

import logging
import sys


def announce(logger: logging.Logger, line: str) -> None:
    if not logger.hasHandlers():
        print(line, file=sys.stderr, flush=True)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info("%s", line)
