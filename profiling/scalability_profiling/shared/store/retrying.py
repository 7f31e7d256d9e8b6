"""Repeat the calls that a busy store refused, or whose reply was lost."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable
from typing import Any

#: The pause before each further attempt.
PAUSES_S = (0.1, 0.3, 0.8, 1.5)

# MLflow wraps each cause in text. A server that is down or hangs is not worth a second wait.
_TRANSIENT = re.compile(
    r"too many (408|429|5\d\d) error|\b(429|5\d\d) (Client|Server) Error|error code (429|5\d\d)"
    r"|Connection (aborted|broken|reset)|RemoteDisconnected|database is locked"
    # Another node wrote the same row at the same moment. A second try finds it there.
    r"|UniqueViolation|UNIQUE constraint|Duplicate entry|DeadlockDetected"
)


def pause(seconds: float) -> None:
    """Sleep for about so long, at random, so that processes that collided do not collide again."""
    time.sleep(seconds * random.SystemRandom().uniform(0.5, 1.5))


def retried(call: Callable[[], Any]) -> Any:
    """Return the result of `call`, which is tried again after each transient error."""
    for pause_s in PAUSES_S:
        try:
            return call()
        except Exception as error:
            if not _TRANSIENT.search(str(error)):
                raise
        pause(pause_s)
    return call()
