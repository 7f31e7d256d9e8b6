"""`scalability bundle`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from scalability_report.cli.console import result


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
def bundle(folder: Path) -> None:
    """Copy the training side into FOLDER, to record under a Python with only torch and NumPy.

    There, `python FOLDER` takes the options of `record`, and PYTHONPATH=FOLDER gives a script the
    Recorder. Publish the job afterwards with `scalability sync`.
    """
    from scalability_report.bundle import write_bundle

    write_bundle(folder.resolve())
    result(f"On every rank, run: python {shlex.quote(str(folder.resolve()))} -- train.py")
