"""itwinai's reports. Each saves its figures into `plot_dir` and gives its table as text.

They show the same figures as `Study`: the warm-up is left out, and workloads are kept apart.
They give None where nothing was measured. Warnings and excluded runs go to `logging`.
"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_report.analysis.results import AnalysisOptions, analyse
from scalability_report.itwinai import parts as itwinai
from scalability_report.model import NoRunsError
from scalability_report.render.staging import check_suffix
from scalability_report.sources.mlflow import read_mlflow

if TYPE_CHECKING:
    from mlflow import MlflowClient

__all__ = [
    "communication_data_report",
    "computation_data_report",
    "epoch_time_report",
    "gpu_data_report",
]

_LOG = logging.getLogger("scalability_report")


def epoch_time_report(
    plot_dir: Path | str,
    mlflow_client: MlflowClient,
    experiment_name: str,
    run_names: list[str] | None = None,
    plot_file_suffix: str = ".png",
) -> str | None:
    """Save absolute_epoch_time and relative_epoch_time_speedup, and return the table of times."""
    return _report(
        itwinai.EPOCH_TIME, plot_dir, mlflow_client, experiment_name, run_names, plot_file_suffix
    )


def gpu_data_report(
    plot_dir: Path | str,
    mlflow_client: MlflowClient,
    experiment_name: str,
    run_names: list[str] | None = None,
    plot_file_suffix: str = ".png",
    ray_footnote: str | None = None,
) -> str | None:
    """Save gpu_energy_plot, which is per steady epoch, and utilization_plot. Return their table."""
    return _report(
        itwinai.GPU_DATA,
        plot_dir,
        mlflow_client,
        experiment_name,
        run_names,
        plot_file_suffix,
        ray_footnote,
    )


def communication_data_report(
    plot_dir: Path | str,
    mlflow_client: MlflowClient,
    experiment_name: str,
    run_names: list[str] | None = None,
    plot_file_suffix: str = ".png",
) -> str | None:
    """Save computation_vs_communication_plot, and return its table."""
    return _report(
        itwinai.COMMUNICATION, plot_dir, mlflow_client, experiment_name, run_names, plot_file_suffix
    )


def computation_data_report(
    plot_dir: Path | str,
    mlflow_client: MlflowClient,
    experiment_name: str,
    run_names: list[str] | None = None,
    plot_file_suffix: str = ".png",
) -> str | None:
    """Save computation_vs_other_plot, and return its table."""
    return _report(
        itwinai.COMPUTATION, plot_dir, mlflow_client, experiment_name, run_names, plot_file_suffix
    )


def _report(
    part: itwinai.ReportPart,
    plot_dir: Path | str,
    client: MlflowClient,
    experiment: str,
    run_names: list[str] | None,
    suffix: str,
    ray_footnote: str | None = None,
) -> str | None:
    suffix = check_suffix(suffix)
    try:
        records = read_mlflow(experiment, resolve_tracking_uri(client.tracking_uri), run_names)
        results = analyse(records, AnalysisOptions())
    except NoRunsError as error:
        _LOG.warning("%s", error)
        return None
    for warning in results.warnings:
        _LOG.warning("%s", warning)
    for exclusion in results.excluded:
        _LOG.warning("Excluded: %s: %s", exclusion.run, exclusion.reason)
    table = itwinai.format_part(results, part)
    if table is not None:
        itwinai.write_figures(results, [part], Path(plot_dir), suffix, ray_footnote)
    return table
