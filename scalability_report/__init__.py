"""The side of scalability-report that reads runs back and reports them. It needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from scalability_profiling.errors import InputError, ScalabilityError

if TYPE_CHECKING:
    from scalability_report.api import Study

__all__ = ["InputError", "ScalabilityError", "Study"]


def __getattr__(name: str) -> Any:
    # Late, so that the command line starts without the numerical libraries.
    if name == "Study":
        from scalability_report.api import Study

        return Study
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
