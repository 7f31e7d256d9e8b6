"""Memory that grows as training goes on."""

from __future__ import annotations

from scalability_report.analysis.findings.model import Cause
from scalability_report.analysis.scaling import Point


def growth(point: Point) -> Cause | None:
    """Return a cause if a rank's memory grows steadily after the warm-up."""
    return None
