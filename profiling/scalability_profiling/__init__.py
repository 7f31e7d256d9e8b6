"""The side of scalability-report that runs inside training."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scalability_profiling.comms import CommsLogger
    from scalability_profiling.recorder import Recorder
    from scalability_profiling.straggler import StragglerDetector

__all__ = ["CommsLogger", "Recorder", "StragglerDetector"]

_HOMES = {"CommsLogger": "comms", "Recorder": "recorder", "StragglerDetector": "straggler"}


def __getattr__(name: str) -> Any:
    # Late, so that the publisher and the report side do not load what only a rank needs.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
