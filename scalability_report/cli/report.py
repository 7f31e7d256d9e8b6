"""`scalability report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from scalability_report.cli.console import progress, result, tell

if TYPE_CHECKING:
    from scalability_report.api import Study

_MAX_PRINTED = 20


@click.command()
@click.option("--experiment", metavar="NAME", help="The MLflow experiment.")
@click.option(
    "--tracking-uri",
    metavar="URI",
    help="A store's URI or path.  [default: MLFLOW_TRACKING_URI, else mlflow.db]",
)
@click.option(
    "--spool", metavar="DIR", type=click.Path(path_type=Path), help="Read a spool, not MLflow."
)
@click.option("--run-names", metavar="A,B", multiple=True, help="Only these runs, by name or id.")
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path),
    default="report",
    show_default=True,
    help="Where the report goes.",
)
@click.option(
    "--formats",
    metavar="LIST",
    default="png",
    show_default=True,
    help="For the figures: png, svg, pdf.",
)
@click.option(
    "--warmup-epochs",
    metavar="N",
    type=click.IntRange(min=0),
    help="Epochs to leave out at the start of each run.  [default: 1]",
)
@click.option(
    "--scaling",
    type=click.Choice(["auto", "strong", "weak"]),
    default="auto",
    help="Whether the work is fixed (strong) or grows with the workers (weak).  "
    "[default: inferred from the recorded work]",
)
@click.option(
    "--include-unfinished",
    is_flag=True,
    help="Also count what failed, killed and running jobs completed.",
)
def report(
    experiment: str | None,
    tracking_uri: str | None,
    spool: Path | None,
    out: Path,
    formats: str,
    scaling: str,
    **options: Any,
) -> None:
    """Summarise an experiment, and write its figures and PDF."""
    if spool and tracking_uri:
        raise click.UsageError("Give --spool or --tracking-uri, not both.")
    if spool is None and experiment is None:
        raise click.UsageError("Name the experiment with --experiment, or a spool with --spool.")
    from scalability_report.api import Study

    options["scaling"] = None if scaling == "auto" else scaling
    if spool is not None:
        study = Study.from_spool(spool, experiment=experiment, **options)
    else:
        assert experiment is not None
        with progress("Reading runs") as show:
            study = Study.from_mlflow(
                experiment, tracking_uri=tracking_uri, progress=show, **options
            )
    present(study, out, formats)


def present(study: Study, out: Path, formats: str = "png") -> None:
    """Write a study's report, and print its summary."""
    written = study.report(out, formats=formats)
    result(str(study))
    excluded = [f"{exclusion.run}: {exclusion.reason}" for exclusion in study.excluded]
    for prefix, lines in (("Warning", written.warnings), ("Excluded", excluded)):
        for line in lines[:_MAX_PRINTED]:
            tell(f"{prefix}: {line}")
        if len(lines) > _MAX_PRINTED:
            tell(f"{prefix}: {len(lines) - _MAX_PRINTED:,} more; see report.json.")
    result(f"\nReport: {written.pdf}")
