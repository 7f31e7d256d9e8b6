"""Decide whether the copy of a measuring object measures too.

EMA and checkpoint code copies whatever a model holds, and such a copy must do nothing. But
launchers hand objects to the ranks that they start by pickling them, and there they must work.
"""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, field


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass(frozen=True)
class Original:
    """What a copy knows of the object that it was made from."""

    was_used: bool
    process: tuple[str, int] = field(default_factory=_this_process)

    @property
    def is_handed_over(self) -> bool:
        """Whether the copy replaces the original: that was unused, and is in another process."""
        return not self.was_used and self.process != _this_process()


def is_starting_process() -> bool:
    """Return whether `multiprocessing` is pickling for a new process, rather than for a file."""
    from multiprocessing.context import get_spawning_popen

    return get_spawning_popen() is not None
