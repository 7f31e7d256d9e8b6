"""`scalability sync`."""

from __future__ import annotations

from pathlib import Path

import click

from scalability_profiling.shared.wording import counted
from scalability_report.cli.console import fail, result, tell


@click.command()
@click.argument("spool", required=False, type=click.Path(path_type=Path))
@click.option(
    "--tracking-uri",
    metavar="URI",
    help="Where to publish.  [default: MLFLOW_TRACKING_URI, else the store that each job named]",
)
@click.option("--again", is_flag=True, help="Also publish jobs whose runs were purged from MLflow.")
def sync(spool: Path | None, tracking_uri: str | None, again: bool) -> None:
    """Publish to MLflow what jobs could not. Running it again changes nothing.

    SPOOL is a spool or one job's folder in it; by default SCALABILITY_SPOOL, else
    scalability-spool.
    """
    from scalability_profiling.outside.publisher.sync import sync_spool
    from scalability_profiling.shared.spool import default_spool
    from scalability_profiling.shared.store.settings import configure_process

    configure_process()
    faults = []
    for outcome in sync_spool(spool or default_spool(), tracking_uri, again=again):
        (tell if outcome.fault else result)(f"{outcome.job}: {outcome.message}")
        faults += [outcome.fault] if outcome.fault else []
    if "store" in faults:
        fail(
            f"{counted(len(faults), 'job')} could not be published. Nothing is lost: run this "
            "again when the cause is mended, or name another store with --tracking-uri.",
            1,
        )
    if faults:
        fail(f"{counted(len(faults), 'job')} could not be read; the others are published.", 2)
