"""The model that this rank trains."""

from __future__ import annotations

from scalability_profiling.recording.survey import LiveObjects
from scalability_profiling.shared.spool.writer import SpoolWriter


def describe_model(spool: SpoolWriter, objects: LiveObjects) -> None:
    """Record the size and precision of the rank's part of the model."""
