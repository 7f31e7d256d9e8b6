"""`scalability compare`."""

from __future__ import annotations

import json
import sys
from typing import Any

import click

from scalability_report.cli.console import result, tell_all


def _parse_percent(_context: click.Context, _option: object, text: str | None) -> float | None:
    try:
        return None if text is None else float(text.strip().removesuffix("%"))
    except ValueError:
        raise click.BadParameter("give a percentage, such as 5 or 2.5.") from None


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--tracking-uri",
    metavar="URI",
    help="The experiments' store.  [default: MLFLOW_TRACKING_URI, else mlflow.db]",
)
@click.option(
    "--max-slowdown",
    "max_slowdown_pct",
    metavar="PCT",
    callback=_parse_percent,
    help="Exit with 1 if some size is slower by more than this percentage, or failed in B.",
)
@click.option(
    "--allow-differences",
    is_flag=True,
    help="Also compare sizes that differ in workload or hardware.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every category's change.")
def compare(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Show what changed from A to B at each size, and in which category.

    Each is an MLflow experiment, a report.json or a report's folder. Where a file or folder has
    an experiment's name, write experiment:NAME for the experiment.
    """
    from scalability_report import comparison

    found = comparison.compare(a, b, **options)
    result(json.dumps(found.to_dict(), indent=1) if as_json else str(found))
    tell_all("Warning", found.warnings, "--json lists all")
    if found.passed is False:
        sys.exit(1)
