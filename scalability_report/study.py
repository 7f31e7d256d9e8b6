"""`Study`: the runs of an experiment, ready to summarise and report."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling.errors import InputError
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.analysis.plan import make_plan
from scalability_report.analysis.request import DEFAULT_MIN_EFFICIENCY, Sizes, make_request
from scalability_report.analysis.results import AnalysisOptions, Results, analyse
from scalability_report.analysis.targets import parse_target
from scalability_report.model import Exclusion, FileResult, Records, Scaling
from scalability_report.render.terminal import format_table
from scalability_report.report import export, plan_rows
from scalability_report.report.tables import summary_tables
from scalability_report.sources.metrics import MetricKeys
from scalability_report.sources.mlflow import Progress, read_mlflow
from scalability_report.sources.nccl_tests import read_nccl_tests
from scalability_report.sources.options import Pairs, read_options
from scalability_report.sources.paths import read_one_file, read_paths
from scalability_report.sources.selection import RunNames, select_runs
from scalability_report.sources.spool import read_spool
from scalability_report.sources.table.runs import read_frame

if TYPE_CHECKING:
    import pandas as pd

    from scalability_report.report.folder import Report

__all__ = ["Study"]

_TEXT_COLUMNS = {"gpu_model", "cpu_model", "backend", "launcher", "detail", "precision", "layout"}


class Study:
    """The analysed runs of one experiment. Make one with a `from_` method.

    Those methods share these keywords:

    Args:
        run_names: Only the runs with these names or ids.
        warmup_epochs: Epochs to leave out at the start of each run. By default one.
        scaling: "strong" or "weak". By default it is inferred from the recorded work.
        include_unfinished: Also count what failed, killed and running jobs completed.
        assume_watts: A GPU's power, for an estimate of energy where none was measured.
        peak_tflops: One GPU's dense peak, for the MFU of a GPU that is not in our table.
        target: The quality to reach, such as "val_loss<=3.3". Time to it then decides the advice.

    Raises:
        InputError: The input is wrong, or has no usable run. The message gives the remedy.
        ScalabilityError: The store could not be read.
    """

    def __init__(
        self,
        records: Records,
        options: AnalysisOptions,
        experiment: str | None = None,
        tracking_uri: str | None = None,
    ) -> None:
        self._results = analyse(records, options)
        self._experiment = experiment
        self._tracking_uri = tracking_uri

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
        peak_tflops: float | None = None,
        target: str | None = None,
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
        options = AnalysisOptions(
            warmup_epochs, scaling, include_unfinished, assume_watts, peak_tflops, target
        )
        metrics = (time_metric, step_time_metric, throughput_metric)
        keys = MetricKeys(*metrics, size_key, strategy_key, target and parse_target(target).name)
        uri = resolve_tracking_uri(tracking_uri)
        return cls(
            read_mlflow(experiment, uri, run_names, progress, keys), options, experiment, uri
        )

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
        peak_tflops: float | None = None,
        target: str | None = None,
    ) -> Study:
        """Read jobs from their spool folder. Name the experiment if it holds several."""
        options = AnalysisOptions(
            warmup_epochs, scaling, include_unfinished, assume_watts, peak_tflops, target
        )
        return cls(read_spool(Path(spool).expanduser(), experiment, run_names), options, experiment)

    @classmethod
    def from_files(
        cls,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        experiment: str | None = None,
        run_names: RunNames = None,
        columns: Pairs = None,
        settings: Pairs = None,
        name_pattern: str | None = None,
        table: int | None = None,
        sheet: str | None = None,
        decimal: str | None = None,
        warmup_epochs: int | None = None,
        scaling: Scaling | None = None,
        include_unfinished: bool = False,
        assume_watts: float | None = None,
        peak_tflops: float | None = None,
        target: str | None = None,
        time_metric: str | None = None,
        step_time_metric: str | None = None,
        throughput_metric: str | None = None,
        size_key: str | None = None,
        strategy_key: str | None = None,
    ) -> Study:
        """Read files and folders of any results: job output, tables, TensorBoard's files, spools.

        `files` then says what was made of each. `experiment` is the report's title. The keywords
        from `columns` to `decimal` settle what a file leaves open, as `--column`, `--set` and the
        other flags do, and the metrics and keys are for TensorBoard's files.
        """
        options = AnalysisOptions(
            warmup_epochs, scaling, include_unfinished, assume_watts, peak_tflops, target
        )
        reading = read_options(columns, settings, name_pattern, table, sheet, decimal)
        metrics = (time_metric, step_time_metric, throughput_metric)
        keys = MetricKeys(*metrics, size_key, strategy_key, target and parse_target(target).name)
        records = read_paths(_paths(paths), experiment, reading, keys)
        chosen = select_runs(records.runs, run_names, lambda run: (run.name, run.run_id))
        return cls(replace(records, runs=tuple(chosen)), options, experiment)

    @classmethod
    def from_dataframe(
        cls,
        frame: pd.DataFrame,
        *,
        experiment: str | None = None,
        columns: Pairs = None,
        settings: Pairs = None,
        warmup_epochs: int | None = None,
        scaling: Scaling | None = None,
        assume_watts: float | None = None,
        peak_tflops: float | None = None,
        target: str | None = None,
    ) -> Study:
        """Read a DataFrame with a row per run, whose columns are named as a table's are."""
        options = AnalysisOptions(
            warmup_epochs,
            scaling,
            assume_watts=assume_watts,
            peak_tflops=peak_tflops,
            target=target,
        )
        records = read_frame(frame, read_options(columns, settings))
        title = experiment or records.title
        return cls(replace(records, title=title, root=Path(title)), options, experiment)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        experiment: str | None = None,
        columns: Pairs = None,
        settings: Pairs = None,
        name_pattern: str | None = None,
        table: int | None = None,
        sheet: str | None = None,
        decimal: str | None = None,
        warmup_epochs: int | None = None,
        scaling: Scaling | None = None,
        assume_watts: float | None = None,
        peak_tflops: float | None = None,
        target: str | None = None,
    ) -> Study:
        """Read one file, as `from_files` does. Publishing it stores the report and no runs."""
        options = AnalysisOptions(
            warmup_epochs,
            scaling,
            assume_watts=assume_watts,
            peak_tflops=peak_tflops,
            target=target,
        )
        reading = read_options(columns, settings, name_pattern, table, sheet, decimal)
        return cls(read_one_file(Path(path).expanduser(), experiment, reading), options, experiment)

    @property
    def results(self) -> Results:
        """The analysis itself, for this package's own commands. Its fields may change."""
        return self._results

    @property
    def files(self) -> list[FileResult]:
        """For `from_files`: each file's `name`, `what` was made of it, and if it was `skipped`."""
        return list(self._results.records.results)

    @property
    def excluded(self) -> list[Exclusion]:
        """The runs that were left out, each with its `run` name and `reason`."""
        return list(self._results.excluded)

    @property
    def warnings(self) -> list[str]:
        """The warnings about what was not measured, was scaled up, or looks doubtful."""
        return list(self._results.warnings)

    def summary(self) -> pd.DataFrame:
        """Return a row per strategy, workload and size, as in summary.csv.

        NaN means not measured.
        """
        return _frame(export.point_rows(self._results))

    def best_layouts(self) -> pd.DataFrame:
        """Return a row per workload and size: the fastest layout, and how many were tried."""
        rows = list(map(export.flat, export.best_layout_rows(self._results)))
        return _frame(rows, ["workload", "world_size", "tried", "failed"])

    def runs(self) -> pd.DataFrame:
        """Return a row for each run that is included in the results."""
        return _frame(export.run_rows(self._results))

    def collectives(self) -> pd.DataFrame:
        """Return counts, times and bus bandwidth, per point, operation and message size."""
        return _frame(export.collective_rows(self._results))

    def breakdown(self) -> pd.DataFrame:
        """Return a row per point: the parts of its time, their losses and efficiency factors."""
        from scalability_report.report.explanation import breakdown_rows

        return _frame(breakdown_rows(self._results))

    def findings(self) -> pd.DataFrame:
        """Return a row per cause of lost time at each point, costliest first."""
        from scalability_report.report.explanation import finding_rows

        rows = finding_rows(self._results)
        return _frame(rows, ["kind", "strategy", "world_size", "ranks", "cost_s", "message"])

    def forecast(self, sizes: Sizes = None) -> pd.DataFrame:
        """Return forecast times for sizes that were not run, in a row per series and size.

        By default, each series is forecast at twice its largest size. `low_s` and `high_s` should
        hold the true time 9 times in 10. A size that is refused or doubtful gives a Python warning.
        """
        plan = make_plan(self._results, make_request(forecast=sizes))
        _warn(plan.forecast_warnings)
        return _frame(
            plan_rows.forecast_rows(plan),
            ["strategy", "world_size", "epoch_time_s", "low_s", "high_s"],
        )

    def advice(self, min_efficiency: float | str = DEFAULT_MIN_EFFICIENCY) -> pd.DataFrame:
        """Return a row per series: the size to ask for, and the best for time, cost and energy."""
        request = make_request(forecast=(), min_efficiency=min_efficiency)
        return _frame(plan_rows.advice_rows(make_plan(self._results, request)))

    def allocation(
        self,
        *,
        epochs: float | None = None,
        steps: float | None = None,
        samples: float | None = None,
        tokens: float | None = None,
        runs: int | None = None,
        gpus_per_node: int | None = None,
        price_per_gpu_hour: float | None = None,
        grid_intensity: float | None = None,
        forecast: Sizes = None,
    ) -> pd.DataFrame:
        """Return what `runs` runs of so much work take, per series and size.

        As in the report, one doubling is forecast; `forecast=()` gives only measured sizes.
        `grid_intensity` is in g/kWh. What the totals leave out gives a Python warning.
        """
        request = make_request(
            forecast=forecast,
            epochs=epochs,
            steps=steps,
            samples=samples,
            tokens=tokens,
            runs=runs,
            gpus_per_node=gpus_per_node,
            price_per_gpu_hour=price_per_gpu_hour,
            grid_intensity=grid_intensity,
        )
        if not request.has_work:
            raise InputError(
                "An allocation needs the planned work: epochs, steps, samples or tokens."
            )
        plan = make_plan(self._results, request)
        _warn(plan.warnings)
        return _frame(plan_rows.allocation_rows(plan))

    def report(
        self,
        out: str | os.PathLike[str],
        *,
        formats: str | Iterable[str] = "png",
        nccl_tests: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        title: str | None = None,
        authors: str | Iterable[str] | None = None,
        forecast: Sizes = None,
        min_efficiency: float | str = DEFAULT_MIN_EFFICIENCY,
        epochs: float | None = None,
        steps: float | None = None,
        samples: float | None = None,
        tokens: float | None = None,
        runs: int | None = None,
        gpus_per_node: int | None = None,
        price_per_gpu_hour: float | None = None,
        currency: str | None = None,
        grid_intensity: float | None = None,
        mtbf_hours: float | None = None,
        checkpoint_s: float | None = None,
        publish: bool = False,
        tracking_uri: str | os.PathLike[str] | None = None,
    ) -> Report:
        """Write report.pdf, .html and .json, the tables, and the figures in png, svg or pdf.

        `nccl_tests` names outputs of nccl-tests, which are drawn as the fabric's ceiling. The
        keywords from `forecast` on are those of `forecast`, `advice` and `allocation`, and
        `mtbf_hours` and `checkpoint_s` give an interval between checkpoints. `publish`
        also stores the files in a run of the study's experiment, in `tracking_uri` or else the
        store that it was read from. Results of `from_files` and `from_dataframe` then become runs.
        """
        from scalability_report.render.staging import check_formats
        from scalability_report.report.folder import write_report

        experiment = self._experiment or ""
        if publish and not experiment.strip():
            raise InputError("To publish, make the study with the name of an `experiment`.")
        request = make_request(
            forecast=forecast,
            min_efficiency=min_efficiency,
            epochs=epochs,
            steps=steps,
            samples=samples,
            tokens=tokens,
            runs=runs,
            gpus_per_node=gpus_per_node,
            price_per_gpu_hour=price_per_gpu_hour,
            currency=currency,
            mtbf_hours=mtbf_hours,
            checkpoint_s=checkpoint_s,
            grid_intensity=grid_intensity,
        )
        ceilings = tuple(c for file in _paths(nccl_tests) for c in read_nccl_tests(file))
        results = replace(self._results, ceilings=ceilings)
        names = authors if isinstance(authors, str) else ", ".join(authors or ())
        written = write_report(
            results,
            make_plan(results, request),
            Path(out).expanduser(),
            check_formats(formats),
            (title or "").strip(),
            names.strip(),
        )
        if not publish:
            return written
        from scalability_report.report.publishing import publish_report

        uri = resolve_tracking_uri(tracking_uri or self._tracking_uri)
        read = results if results.records.root else None
        return replace(written, run_id=publish_report(written.files, experiment, uri, read))

    def __str__(self) -> str:
        return "\n\n".join(map(format_table, summary_tables(self._results)))

    def _repr_html_(self) -> str:
        from scalability_report.render.html import as_html
        from scalability_report.report.compose import overview

        plan = make_plan(self._results, make_request(forecast=()))
        return as_html(overview(self._results, plan), None, whole_page=False)


def _paths(given: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    return [Path(path).expanduser() for path in listed]


def _warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=3)


def _frame(rows: list[plan_rows.Row], if_empty: list[str] | None = None) -> pd.DataFrame:
    """Return the rows as a DataFrame, in which a numeric column without values holds NaN."""
    import pandas as pd

    if not rows:
        return pd.DataFrame(columns=if_empty)
    frame = pd.DataFrame(rows)
    unmeasured = [name for name in frame.columns if frame[name].isna().all()]
    return frame.astype({name: float for name in unmeasured if name not in _TEXT_COLUMNS})
