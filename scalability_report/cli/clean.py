"""`scalability clean`."""

from __future__ import annotations

from pathlib import Path

import click

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import counted, number
from scalability_report.cli.console import fail, result, tell


@click.command()
@click.argument("spool", required=False, type=click.Path(path_type=Path))
@click.option(
    "--tracking-uri",
    metavar="URI",
    help="The store to check.  [default: MLFLOW_TRACKING_URI, else the store that each job named]",
)
@click.option("--dry-run", is_flag=True, help="Check each job, and remove nothing.")
def clean(spool: Path | None, tracking_uri: str | None, dry_run: bool) -> None:
    """Remove from a spool the jobs that have ended and are wholly in MLflow.

    Each job's run is downloaded and compared with the spool first. SPOOL is a spool or one job's
    folder in it; by default SCALABILITY_SPOOL, else scalability-spool.
    """
    from scalability_profiling.outside.publisher.clean import clean_spool
    from scalability_profiling.shared.spool import RANK_FILES, default_spool
    from scalability_profiling.shared.store.settings import configure_process
    from scalability_report.launch.attempts import study_holding

    configure_process()
    spool = spool or default_spool()
    if study := study_holding(spool):
        raise InputError(
            f"{spool} belongs to the study in {study}, which would run its jobs again without it. "
            "Once the study is published and done with, delete its whole folder."
        )
    if spool.is_dir() and not any((*spool.glob(RANK_FILES), *spool.glob(f"*/{RANK_FILES}"))):
        result(f"{spool} holds no job, so there is nothing to remove.")
        return
    outcomes, verb = [], "would be removed" if dry_run else "removed"
    for outcome in clean_spool(spool, tracking_uri, dry_run=dry_run):
        outcomes.append(outcome)
        fate = f"kept, because {outcome.kept_because}" if outcome.kept_because else verb
        (tell if outcome.is_fault else result)(f"{outcome.job}: {fate}")
    gone = [outcome.size_bytes for outcome in outcomes if not outcome.kept_because]
    size = f" ({number(sum(gone) / 1e6)} MB)" if gone else ""
    result(f"{len(gone):,} of {counted(len(outcomes), 'job')} {verb}{size}.")
    if faults := sum(outcome.is_fault for outcome in outcomes):
        fail(f"{counted(faults, 'job')} could not be checked or removed, for the reason above.", 1)
