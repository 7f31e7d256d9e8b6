"""The time breakdown of PyTorch profiler traces. Figures and MLflow are imported when needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from scalability_profiling.recording.settings import check_count, check_name
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.traces.analysis import Findings, examine
from scalability_report.traces.rows import as_data

__all__ = ["TraceAnalysis", "analyse_traces"]

PathLike = str | os.PathLike[str]


def analyse_traces(
    paths: PathLike | Iterable[PathLike], *, progress: Callable[[int, int], None] | None = None
) -> TraceAnalysis:
    """Read trace files, or folders of them. Raises InputError if none can be read."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    return TraceAnalysis(examine([Path(path).expanduser() for path in given], progress))


class TraceAnalysis:
    """What `analyse_traces` found, to be printed, drawn or published."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def warnings(self) -> list[str]:
        """Files that were left out, missing ranks, and other doubts."""
        return list(self._findings.warnings)

    def to_dict(self, *, top: int = 10) -> dict[str, Any]:
        """Return what `scalability trace --json` prints, with each rank's `top` longest kernels."""
        return as_data(self._findings, top)

    def to_text(self, *, top: int = 10) -> str:
        """Return the tables for a terminal, with the `top` longest kernels and collectives."""
        from scalability_report.traces.text import describe

        return describe(self._findings, top)

    def __str__(self) -> str:
        return self.to_text()

    def save_figures(
        self, out: PathLike, *, formats: str | Iterable[str] = "png", step: int | None = None
    ) -> list[Path]:
        """Write the figures trace_ranks and trace_timeline into `out`, and return their paths.

        The timeline shows one `step`, by default a middle one.
        """
        from scalability_report.render.staging import check_formats
        from scalability_report.traces.drawing import write_figures

        return write_figures(self._findings, Path(out).expanduser(), check_formats(formats), step)

    def publish(
        self,
        experiment: str,
        strategy: str,
        *,
        tracking_uri: PathLike | None = None,
        run_name: str | None = None,
        batch_size: int | None = None,
        world_size: int | None = None,
    ) -> list[str]:
        """Store a run for each job size in MLflow, and return their ids.

        `batch_size` is per rank, and tells weak scaling from strong. `world_size` is for traces
        that do not state it.
        """
        from scalability_report.traces.publishing import Labels, publish

        labels = Labels(
            check_name("The experiment", experiment),
            check_name("strategy", strategy),
            None if run_name is None else check_name("run_name", run_name),
            None if batch_size is None else check_count("batch_size", batch_size, least=1),
            None if world_size is None else check_count("world_size", world_size, least=1),
        )
        return publish(self._findings, labels, resolve_tracking_uri(tracking_uri))
