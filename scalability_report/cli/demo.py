"""`scalability demo`."""

from __future__ import annotations

from pathlib import Path

import click

from scalability_report.cli.console import interruptible, tell
from scalability_report.cli.report import present

#: The largest size that the demo accepts.
_MAX_WORKERS = 256


def _parse_sizes(_context: click.Context, _option: object, text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= _MAX_WORKERS for part in parts):
        raise click.BadParameter(
            f"give numbers from 1 to {_MAX_WORKERS} with commas between, such as 1,2,4."
        )
    return sorted(set(map(int, parts)))


@click.command()
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    default="scalability-demo",
    show_default=True,
    help="Where the MLflow store, the jobs' logs and the report go.",
)
@click.option(
    "--workers",
    metavar="N,N",
    callback=_parse_sizes,
    help="The sizes.  [default: 1, 2, 4 and 8, as far as there are GPUs or cores]",
)
@click.option(
    "--repeats",
    metavar="N",
    type=click.IntRange(1, 100),
    help="Runs at each size.  [default: 2 for up to two sizes, else 1]",
)
def demo(out: Path, workers: list[int] | None, repeats: int | None) -> None:
    """Train a small model at several sizes on this machine, and report how it scales."""
    from scalability_profiling.shared.store.settings import configure_process
    from scalability_report.demo import run_demo

    configure_process()
    with interruptible("No job is left running."):
        present(run_demo(out, workers, repeats, tell), out)
