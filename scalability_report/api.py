"""`Study`: the runs of an experiment, ready to summarise and report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling.tracking import resolve_tracking_uri
from scalability_report.analysis.results import Options, analyse
from scalability_report.analysis.scaling import Scaling
from scalability_report.document import export
from scalability_report.document.tables import summary_table
from scalability_report.document.terminal import format_table
from scalability_report.sources.mlflow import Progress, read_mlflow
from scalability_report.sources.selection import RunNames
from scalability_report.sources.spool import read_spool
from scalability_report.study import Exclusion, Records

if TYPE_CHECKING:
    import pandas as pd

    from scalability_report.document.folder import Report

__all__ = ["Study"]

_TEXT_COLUMNS = {"gpu_model", "cpu_model", "backend", "launcher"}


class Study:
    """Make one with a `from_` method. They share these keywords:

    Args:
        run_names: Only the runs with these names or ids.
        warmup_epochs: Epochs to leave out at the start of each run. By default one.
        scaling: "strong" or "weak". By default it is inferred from the recorded work.
        include_unfinished: Also count what failed, killed and running jobs completed.

    Raises:
        InputError: The input is wrong, or has no usable run. The message gives the remedy.
        ScalabilityError: The store could not be read.
    """

    def __init__(self, records: Records, options: Options) -> None:
        self._results = analyse(records, options)

    @classmethod
    def from_mlflow(
        cls,
        experiment: str,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        run_names: RunNames = None,
        warmup_epochs: int | None = None,
        scaling: Scaling | None = None,
        include_unfinished: bool = False,
        progress: Progress | None = None,
    ) -> Study:
        """Read an experiment. `progress` is called with the runs read so far and their total."""
        options = Options(warmup_epochs, scaling, include_unfinished)
        uri = resolve_tracking_uri(tracking_uri)
        return cls(read_mlflow(experiment, uri, run_names, progress), options)

    @classmethod
    def from_spool(
        cls,
        spool: str | os.PathLike[str],
        *,
        experiment: str | None = None,
        run_names: RunNames = None,
        warmup_epochs: int | None = None,
        scaling: Scaling | None = None,
        include_unfinished: bool = False,
    ) -> Study:
        """Read jobs from their spool folder. Name the experiment if it holds several."""
        options = Options(warmup_epochs, scaling, include_unfinished)
        return cls(read_spool(Path(spool).expanduser(), experiment, run_names), options)

    @property
    def excluded(self) -> list[Exclusion]:
        """The runs that were left out, each with its `run` name and `reason`."""
        return list(self._results.excluded)

    @property
    def warnings(self) -> list[str]:
        """What was not measured, was scaled up, or looks doubtful."""
        return list(self._results.warnings)

    def summary(self) -> pd.DataFrame:
        """A row per strategy, workload and size, as in summary.csv. NaN means not measured."""
        return _frame(export.point_rows(self._results))

    def runs(self) -> pd.DataFrame:
        """A row per run that counts."""
        return _frame(export.run_rows(self._results))

    def report(
        self, out: str | os.PathLike[str], *, formats: str | Iterable[str] = "png"
    ) -> Report:
        """Write report.pdf, report.json, summary.csv, and the figures in png, svg or pdf."""
        from scalability_report.document.folder import check_formats, write_report

        return write_report(self._results, Path(out).expanduser(), check_formats(formats))

    def __str__(self) -> str:
        results = self._results
        return "\n\n".join(format_table(summary_table(results, basis)) for basis in results.bases)


def _frame(rows: list[export.Row]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(rows)
    unmeasured = [name for name in frame.columns if frame[name].isna().all()]
    return frame.astype({name: float for name in unmeasured if name not in _TEXT_COLUMNS})
