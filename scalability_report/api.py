"""`Study`: the runs of an experiment, ready to summarise and report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling.tracking import resolve_tracking_uri
from scalability_report.analysis.results import Options, analyse
from scalability_report.document import export
from scalability_report.document.tables import summary_table
from scalability_report.document.terminal import format_table
from scalability_report.sources.metrics import MetricKeys
from scalability_report.sources.mlflow import Progress, read_mlflow
from scalability_report.sources.nccl_tests import read_nccl_tests
from scalability_report.sources.selection import RunNames
from scalability_report.sources.spool import read_spool
from scalability_report.sources.table.runs import read_table
from scalability_report.study import Exclusion, Records, Scaling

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
        assume_watts: A GPU's power, for an estimate of energy where none was measured.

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
        assume_watts: float | None = None,
        time_metric: str | None = None,
        step_time_metric: str | None = None,
        throughput_metric: str | None = None,
        size_key: str | None = None,
        strategy_key: str | None = None,
        progress: Progress | None = None,
    ) -> Study:
        """Read an experiment. `progress` is called with the runs read so far and their total.

        Runs of `Recorder` and of itwinai are recognised. For others, name one of the three
        metrics, and the param or tag that holds the size and, optionally, the strategy.
        """
        options = Options(warmup_epochs, scaling, include_unfinished, assume_watts)
        keys = MetricKeys(time_metric, step_time_metric, throughput_metric, size_key, strategy_key)
        uri = resolve_tracking_uri(tracking_uri)
        return cls(read_mlflow(experiment, uri, run_names, progress, keys), options)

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
        assume_watts: float | None = None,
    ) -> Study:
        """Read jobs from their spool folder. Name the experiment if it holds several."""
        options = Options(warmup_epochs, scaling, include_unfinished, assume_watts)
        return cls(read_spool(Path(spool).expanduser(), experiment, run_names), options)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        experiment: str | None = None,
        sheet: str | None = None,
        decimal: str | None = None,
        warmup_epochs: int | None = None,
        scaling: Scaling | None = None,
        assume_watts: float | None = None,
    ) -> Study:
        """Read a CSV or .xlsx table with a row per run. `experiment` is the report's title.

        `sheet` and `decimal` ("." or ",") are needed only where the file is ambiguous.
        """
        options = Options(warmup_epochs, scaling, assume_watts=assume_watts)
        return cls(read_table(Path(path).expanduser(), experiment, sheet, decimal), options)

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

    def collectives(self) -> pd.DataFrame:
        """A row per point, operation and message size, with counts, times and bus bandwidth."""
        return _frame(export.collective_rows(self._results))

    def report(
        self,
        out: str | os.PathLike[str],
        *,
        formats: str | Iterable[str] = "png",
        nccl_tests: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    ) -> Report:
        """Write report.pdf, .html and .json, summary.csv, and the figures in png, svg or pdf.

        `nccl_tests` names outputs of nccl-tests, which are drawn as the fabric's ceiling.
        """
        from scalability_report.document.folder import check_formats, write_report

        files = [nccl_tests] if isinstance(nccl_tests, str | os.PathLike) else nccl_tests
        ceilings = tuple(c for file in files for c in read_nccl_tests(Path(file).expanduser()))
        results = replace(self._results, ceilings=ceilings)
        return write_report(results, Path(out).expanduser(), check_formats(formats))

    def __str__(self) -> str:
        results = self._results
        return "\n\n".join(format_table(summary_table(results, basis)) for basis in results.bases)

    def _repr_html_(self) -> str:
        from scalability_report.document.compose import overview
        from scalability_report.document.html import as_html

        return as_html(overview(self._results), None, whole_page=False)


def _frame(rows: list[export.Row]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(rows)
    unmeasured = [name for name in frame.columns if frame[name].isna().all()]
    return frame.astype({name: float for name in unmeasured if name not in _TEXT_COLUMNS})
