"""`scalability diagnose`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from scalability_report.cli.console import progress, result, tell, tell_all

_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(1, 10**6)


@click.command()
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--log-path", type=_PATH, multiple=True, help="The same as PATHS.")
@click.option("--run", metavar="NAME", help="A recorded run in MLflow, by name or id.")
@click.option("--experiment", metavar="NAME", help="Where to look for --run.  [default: all]")
@click.option(
    "--tracking-uri", metavar="URI", help="[default: MLFLOW_TRACKING_URI, else mlflow.db]"
)
@click.option(
    "--test-type",
    type=click.Choice(["all", "hang", "slow", "parallel"], case_sensitive=False),
    default="all",
    show_default=True,
    help="What to look for; parallel lists the groups.",
)
@click.option(
    "--config-path",
    type=_PATH,
    help="A YAML file with TP, PP and world_size.  [default: config.yaml among the logs]",
)
@click.option("--tp", metavar="N", type=_COUNT, help="Tensor-parallel size.  [default: inferred]")
@click.option("--pp", metavar="N", type=_COUNT, help="Pipeline-parallel size.")
@click.option("--dp", metavar="N", type=_COUNT, help="Data-parallel size.")
@click.option(
    "--world-size", metavar="N", type=_COUNT, help="If the last ranks may have left no file."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every rank's details.")
@click.option("--out", metavar="DIR", type=_PATH, help="Write a page with figures here.")
@click.option("-v", "--verbose", is_flag=True, help="Show every table in full.")
def diagnose(
    paths: tuple[Path, ...],
    log_path: tuple[Path, ...],
    as_json: bool,
    out: Path | None,
    verbose: bool,
    **options: Any,
) -> None:
    """Say why a job died, hung or was slow, which rank is at fault, and what to do next.

    PATHS are files or folders: a job's ordinary output such as slurm-123.out, Megatrace, NCCL or
    RCCL logs, Flight Recorder dumps, or a spool.
    """
    from scalability_report import diagnosis

    with progress("Reading files") as show:
        found = diagnosis.diagnose([*paths, *log_path], progress=show, **options)
    result(json.dumps(found.to_dict(), indent=1) if as_json else found.to_text(verbose=verbose))
    tell_all("Warning", found.warnings, "--json lists all")
    if out:
        tell(f"Saved {found.save(out, verbose=verbose)[0]}")
