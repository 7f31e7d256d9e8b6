"""The spool of the recorder that is running, for other tools to add their figures to."""

from __future__ import annotations

from collections.abc import Mapping

from scalability_profiling.shared.spool.writer import SpoolWriter

spools: list[SpoolWriter] = []


def log_metrics(values: Mapping[str, float], step: int) -> None:
    """Add metrics to the run that is being recorded. Does nothing if there is none."""
    for spool in spools[-1:]:
        now_ns = spool.now_ns()
        for name, value in values.items():
            spool.add(("metrics", name, step, now_ns, value))
