"""Traces that wait in a job's folder, because the rank's Python cannot decode them.

The first reader after the rank's end reduces its trace, and keeps the result for later readers.
"""

from __future__ import annotations

import importlib.util
from dataclasses import asdict
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.spool import compress
from scalability_profiling.shared.spool.handover import read_state, write_state
from scalability_profiling.shared.trace.window import ReducedWindow, TracedWindow

FOLDER = "unreduced"
_COMPILED_PACKAGES = ("msgspec", "isal")


def can_reduce_here() -> bool:
    return all(map(importlib.util.find_spec, _COMPILED_PACKAGES))


def leave_for_later(spool_file: Path, trace: Path, window: TracedWindow) -> None:
    """Put a trace and its window's facts beside the rank's file, in place of earlier ones."""
    folder, name = spool_file.parent / FOLDER, spool_file.stem
    compress(trace, folder / f"{name}.gz")
    write_state(folder, f"{name}.window", **asdict(window))


def reduce_now(spool_file: Path) -> ReducedWindow:
    """Return what the trace that a rank left shows, or the reason why it cannot be used."""
    from scalability_profiling.shared.trace.events import read_trace
    from scalability_profiling.shared.trace.reduction import reduce_window

    folder, name = spool_file.parent / FOLDER, spool_file.stem
    if known := read_state(folder, f"{name}.reduced"):
        return ReducedWindow(**known)
    if not (window := read_state(folder, f"{name}.window")):
        return ReducedWindow({"profile_reason": f"its trace is not in the spool's folder {FOLDER}"})
    try:
        reduced = reduce_window(read_trace(folder / f"{name}.gz"), TracedWindow(**window))
    except InputError as error:
        return ReducedWindow({"profile_reason": f"its trace could not be reduced: {error}"})
    write_state(folder, f"{name}.reduced", **asdict(reduced))
    return reduced
