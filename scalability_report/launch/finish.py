"""The SLURM job that runs after a study's other jobs, and writes the report."""

from __future__ import annotations

import sys
from pathlib import Path

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared.store.settings import configure_process
from scalability_profiling.shared.store.uri import local_path, resolve_tracking_uri, sqlite_path
from scalability_report.launch.outcomes import Survey
from scalability_report.launch.results import ReportOrder, gather, publish


def finish(folder: Path) -> None:
    """Write the report of the study in `folder`, and publish its runs unless the store is local."""
    configure_process()
    order = ReportOrder.load(folder)
    uri = resolve_tracking_uri(order.tracking_uri)
    try:
        outcomes = Survey(folder).look(order.jobs)
    except ScalabilityError:  # A node need not have squeue, and the jobs have ended.
        outcomes = Survey(folder).look(order.jobs, queue=[])
    study = gather(order, outcomes, uri)
    # The PDF comes first, since this node may have no network.
    print(f"Report: {study.report(folder, **{**order.writing, 'publish': False}).pdf}", flush=True)
    # Files that the login node also writes are not safe to write from here.
    if sqlite_path(uri) or local_path(uri):
        print("To publish the runs to MLflow, run the study again with --report-only.")
    elif fault := publish(folder, outcomes, uri):
        print(f"{fault}. Run the study again with --report-only, on a node with a network.")
    elif order.writing.get("publish"):
        study.report(folder, **order.writing)


if __name__ == "__main__":
    try:
        finish(Path(sys.argv[1]))
    except ScalabilityError as error:
        sys.exit(f"Error: {error}")
