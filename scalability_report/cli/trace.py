"""`scalability trace`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from scalability_report.cli.console import progress, result, tell, tell_all


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every rank's details.")
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(0, 200),
    default=10,
    show_default=True,
    help="How many kernels to list.",
)
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write a figure of all ranks and a timeline of one step here.",
)
@click.option("--formats", metavar="LIST", default="png", help="For the figures: png, svg, pdf.")
@click.option("--step", metavar="N", type=int, help="The timeline's step.  [default: a middle one]")
@click.option(
    "--experiment", metavar="NAME", help="Publish the traces as a run of this experiment."
)
@click.option("--strategy", metavar="NAME", help="The series that the run belongs to.")
@click.option(
    "--tracking-uri", metavar="URI", help="[default: MLFLOW_TRACKING_URI, else mlflow.db]"
)
@click.option("--run-name", metavar="NAME")
@click.option(
    "--batch-size",
    metavar="N",
    type=click.IntRange(min=1),
    help="Per rank. It tells weak scaling from strong.",
)
@click.option(
    "--world-size",
    metavar="N",
    type=click.IntRange(1, 10**6),
    help="For traces that do not state it.",
)
def trace(
    paths: tuple[Path, ...],
    as_json: bool,
    top: int,
    out: Path | None,
    formats: str,
    step: int | None,
    **run: Any,
) -> None:
    """Break PyTorch profiler traces down into computation, communication and idle time.

    PATHS are .json or .json.gz files, or folders of them.
    """
    publishing = any(value is not None for value in run.values())
    if publishing and (run["experiment"] is None or run["strategy"] is None):
        raise click.UsageError("To publish the traces, give both --experiment and --strategy.")
    if step is not None and out is None:
        raise click.UsageError("--step chooses the step of the timeline figure. Add --out DIR.")
    from scalability_report.traces import analyse_traces

    with progress("Reading traces") as show:
        analysis = analyse_traces(paths, progress=show)
    result(
        json.dumps(analysis.to_dict(top=top), indent=1) if as_json else analysis.to_text(top=top)
    )
    tell_all("Warning", analysis.warnings, "--json lists all")
    for path in analysis.save_figures(out, formats=formats, step=step) if out else ():
        tell(f"Saved {path}")
    if publishing:
        from scalability_profiling.shared.store.settings import configure_process

        configure_process()
        for run_id in analysis.publish(**run):
            tell(f"Published as run {run_id}.")
        if not all(rank["steps"] for rank in analysis.to_dict(top=0)["ranks"]):
            tell(
                "Warning: a trace that marks no steps is published as one step. Compare only "
                "traces of equal work, or call the profiler's step() in each."
            )
