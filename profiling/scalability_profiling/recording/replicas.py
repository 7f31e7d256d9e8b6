"""How the job splits its work, as far as this rank's objects state it."""

from __future__ import annotations

from scalability_profiling.recording.survey import LiveObjects
from scalability_profiling.shared.spool.writer import SpoolWriter


def describe_layout(spool: SpoolWriter, objects: LiveObjects) -> None:
    """Record what this rank's meshes, groups and frameworks say of the layout."""
