"""`scalability doctor`."""

from __future__ import annotations

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import click

from scalability_profiling.errors import InputError
from scalability_report.cli.console import result, tell


@click.command()
@click.option(
    "--tracking-uri", metavar="URI", help="[default: MLFLOW_TRACKING_URI, else mlflow.db]"
)
@click.option(
    "--verify", is_flag=True, help="Check the recorder against known workloads on this node."
)
@click.option("--python", metavar="WORDS", help="Check that this Python can record, as for study.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(tracking_uri: str | None, verify: bool, python: str | None, as_json: bool) -> None:
    """Say what this node can measure, and whether a job here could store its run.

    Run it where the job runs, under the same launcher. It changes nothing.

    With --verify, run it once, without a launcher, on an otherwise idle node. It loads the devices
    for under a minute, and exits with 1 if a check fails.
    """
    if verify:
        if tracking_uri is not None:
            raise InputError("--verify stores nothing in MLflow. Leave out --tracking-uri.")
        if python is not None:
            raise InputError("--verify checks our own Python. Leave out --python.")
        _verify(as_json)
        return
    from scalability_report.bundle import split_words
    from scalability_report.doctor import examine_node

    try:
        words = split_words(python, Path()) if python is not None else ()
    except ValueError as error:
        raise InputError(f"--python: {error}. Give words as a shell takes them.") from None
    checks = []
    for check in examine_node(tracking_uri, words):
        checks.append(asdict(check))
        if not as_json:
            remedy = f"\n{'':<18}Remedy: {check.remedy}" if check.remedy else ""
            found = check.found.replace("\n", "\n" + " " * 18)
            result(f"{'ok' if check.ok else 'no':<4}{check.subject:<14}{found}{remedy}")
    if as_json:
        result(json.dumps({"checks": checks}, indent=1))


def _verify(as_json: bool) -> None:
    """Print the outcome of every check, and exit with 1 if one failed."""
    from scalability_report.verification.node import verify_node
    from scalability_report.verification.text import format_verification

    # A scheduler or a closed terminal then unwinds as Ctrl-C does, which removes the files.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    found = verify_node(on_progress=tell)
    result(json.dumps(asdict(found), indent=1) if as_json else format_verification(found))
    if any(check.status == "fail" for check in found.checks):
        sys.exit(1)
