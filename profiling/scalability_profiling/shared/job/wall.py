"""Where a job's wall time went, from its process's start to its end."""

from __future__ import annotations

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class WallTime:
    """Seconds that add up to the whole. A part that is None is not known, and lies in `other`."""

    #: Until the first training step.
    startup: float | None = None
    #: What the first steps took beyond a steady step's time, as for compilation.
    warmup: float | None = None
    training: float | None = None
    validation: float | None = None
    checkpoint: float | None = None
    #: Training that was done again after a restart.
    lost: float | None = None
    other: float | None = None

    @property
    def total_s(self) -> float:
        return sum(part or 0.0 for part in astuple(self))
