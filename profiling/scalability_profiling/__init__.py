"""The side of scalability-report that runs inside training."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalability_profiling.recorder import Recorder

__all__ = ["Recorder"]


def __getattr__(name: str) -> Any:
    # Late, so that the publisher and the report side do not load what only a rank needs.
    if name == "Recorder":
        from scalability_profiling.recorder import Recorder

        return Recorder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
