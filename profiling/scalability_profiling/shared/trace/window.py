"""What a rank knows of its profiler window, and what the window's trace is reduced to.

This needs no compiled package, so that a rank without one can leave the reduction for later.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TracedWindow:
    """The facts without which a window's trace cannot be reduced."""

    #: It counts a rank's windows, of which the last one is used.
    number: int
    #: The row of its first step in the rank's table of steps, and its number of complete steps.
    first_step: int
    steps: int
    on_device: bool
    #: Recording is known to have ended before the device's work did.
    cut_short: bool
    #: Each marked call's group, operation, sequence, peer and bytes, then the time of its mark in
    #: nanoseconds on the spool's clock.
    calls: list[list[int]]


@dataclass
class ReducedWindow:
    """What the spool keeps of a trace."""

    facts: dict[str, Any] = field(default_factory=dict)
    #: Each is a table's name, then its columns.
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    #: Warnings for the report, each with whether the rank should print it too.
    notes: dict[str, bool] = field(default_factory=dict)
