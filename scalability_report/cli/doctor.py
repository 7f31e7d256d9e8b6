"""`scalability doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict

import click

from scalability_report.cli.console import result


@click.command()
@click.option(
    "--tracking-uri", metavar="URI", help="[default: MLFLOW_TRACKING_URI, else mlflow.db]"
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(tracking_uri: str | None, as_json: bool) -> None:
    """Say what this node can measure, and whether a job here could store its run.

    Run it where the job runs, under the same launcher. It changes nothing.
    """
    from scalability_report.doctor import examine_node

    checks = []
    for check in examine_node(tracking_uri):
        checks.append(asdict(check))
        if not as_json:
            remedy = f"\n{'':<18}Remedy: {check.remedy}" if check.remedy else ""
            found = check.found.replace("\n", "\n" + " " * 18)
            result(f"{'ok' if check.ok else 'no':<4}{check.subject:<14}{found}{remedy}")
    if as_json:
        result(json.dumps({"checks": checks}, indent=1))
