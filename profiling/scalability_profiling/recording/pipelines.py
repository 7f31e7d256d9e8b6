"""This rank's part in a pipeline."""

from __future__ import annotations

from scalability_profiling.recording.survey import LiveObjects
from scalability_profiling.shared.spool.writer import SpoolWriter


def describe_pipeline(spool: SpoolWriter, objects: LiveObjects) -> None:
    """Record the rank's pipeline schedule, if it has one."""
