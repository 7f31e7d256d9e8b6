"""Read recorded runs back and report how they scale. This package does not need torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from scalability_profiling.errors import InputError, ScalabilityError

if TYPE_CHECKING:
    from scalability_report.comparison import Comparison, compare
    from scalability_report.diagnosis import Diagnosis, diagnose
    from scalability_report.launch.search import search_layouts
    from scalability_report.study import Study
    from scalability_report.traces import TraceAnalysis, analyse_traces

__all__ = [
    "Comparison",
    "Diagnosis",
    "InputError",
    "ScalabilityError",
    "Study",
    "TraceAnalysis",
    "analyse_traces",
    "compare",
    "diagnose",
    "search_layouts",
]

_MODULES = {
    "Comparison": "comparison",
    "compare": "comparison",
    "Diagnosis": "diagnosis",
    "diagnose": "diagnosis",
    "search_layouts": "launch.search",
    "Study": "study",
    "TraceAnalysis": "traces",
    "analyse_traces": "traces",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without the numerical libraries.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
