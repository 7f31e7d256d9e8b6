"""`scalability report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from scalability_report.cli.console import progress, result, tell_all

if TYPE_CHECKING:
    from scalability_report.study import Study

_ONLY_WITH = {
    **dict.fromkeys(["tracking_uri", "size_key", "strategy_key"], ("MLflow",)),
    **dict.fromkeys(["time_metric", "step_time_metric", "throughput_metric"], ("MLflow",)),
    **dict.fromkeys(["run_names", "include_unfinished"], ("MLflow", "--spool")),
    **dict.fromkeys(["sheet", "decimal"], ("--csv",)),
}
REQUEST_OPTIONS = (
    *("forecast", "min_efficiency", "epochs", "steps", "samples", "tokens", "runs"),
    *("gpus_per_node", "price_per_gpu_hour", "currency", "grid_intensity"),
)
OUTPUT_OPTIONS = ("formats", "nccl_tests", "title", "authors")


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
@click.option(
    "--csv",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Read a table, CSV or .xlsx, not MLflow.",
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
@click.option(
    "--assume-watts",
    metavar="W",
    type=float,
    help="A GPU's power, for an estimate of energy where none was measured.",
)
@click.option(
    "--peak-tflops",
    metavar="X",
    type=float,
    help="One GPU's dense peak, for MFU.  [default: from a table of GPUs and precisions]",
)
@click.option(
    "--nccl-tests",
    metavar="FILE",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Draw this output of nccl-tests as the fabric's ceiling.",
)
@click.option(
    "--forecast",
    metavar="N,N",
    help="Sizes to forecast, or none.  [default: twice the largest of each series]",
)
@click.option(
    "--min-efficiency",
    metavar="SHARE",
    default="0.7",
    show_default=True,
    help="The efficiency that the advised size must hold, as 0.7 or 70%.",
)
@click.option("--epochs", metavar="N", type=float, help="Allocation: the epochs of a planned run.")
@click.option("--steps", metavar="N", type=float, help="Its steps, for runs without epochs.")
@click.option("--samples", metavar="N", type=float, help="Its samples: equal work at every size.")
@click.option("--tokens", metavar="N", type=float, help="Its tokens, such as 3e11.")
@click.option("--runs", metavar="N", type=int, help="Allocation: the planned runs.  [default: 1]")
@click.option(
    "--gpus-per-node", metavar="N", type=int, help="For node-hours, where the source does not say."
)
@click.option("--price-per-gpu-hour", metavar="PRICE", type=float, help="Allocation: adds money.")
@click.option("--currency", metavar="LABEL", help="The price's label, such as EUR.")
@click.option(
    "--grid-intensity", metavar="G", type=float, help="Allocation: adds CO2, at G grams per kWh."
)
@click.option("--title", metavar="TEXT", help="The report's title.  [default: the experiment]")
@click.option("--authors", metavar="TEXT", multiple=True, help="Shown below the title.")
@click.option("--publish", is_flag=True, help="Also store the report in a run of --experiment.")
@click.option("--time-metric", metavar="KEY", help="Other MLflow runs: the time of an epoch.")
@click.option("--step-time-metric", metavar="KEY", help="Other MLflow runs: the time of a step.")
@click.option("--throughput-metric", metavar="KEY", help="Other MLflow runs: samples per second.")
@click.option(
    "--size-key",
    metavar="KEY",
    help="Other MLflow runs: the param or tag with the number of workers; a*b multiplies.",
)
@click.option(
    "--strategy-key", metavar="KEY", help="Other MLflow runs: the param or tag with the strategy."
)
@click.option("--sheet", metavar="NAME", help="With --csv: the sheet, if several hold a table.")
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="With --csv: the decimal mark, if in doubt."
)
def report(
    experiment: str | None,
    spool: Path | None,
    csv: Path | None,
    out: Path,
    scaling: str,
    publish: bool,
    **options: Any,
) -> None:
    """Summarise an experiment, say what size to ask for, and write the report."""
    if spool and csv:
        raise click.UsageError("Give --spool or --csv, not both.")
    if not (spool or csv) and experiment is None:
        raise click.UsageError("Name what to report with --experiment, --spool or --csv.")
    if publish and not (experiment or "").strip():
        raise click.UsageError("--publish needs --experiment, the experiment to publish in.")
    request = {name: options.pop(name) for name in REQUEST_OPTIONS}
    output = {name: options.pop(name) for name in OUTPUT_OPTIONS}
    if publish and (spool or csv):
        output["tracking_uri"], options["tracking_uri"] = options["tracking_uri"], None
    source = "--spool" if spool else "--csv" if csv else "MLflow"
    for name, sources in _ONLY_WITH.items():
        if source not in sources and options.pop(name):
            raise click.UsageError(f"--{name.replace('_', '-')} does not go with {source}.")
    from scalability_report.analysis.request import make_request
    from scalability_report.study import Study

    make_request(**request)  # A mistake shows before a long read.
    options["scaling"] = None if scaling == "auto" else scaling
    if spool is not None:
        study = Study.from_spool(spool, experiment=experiment, **options)
    elif csv is not None:
        study = Study.from_csv(csv, experiment=experiment, **options)
    else:
        assert experiment is not None
        with progress("Reading runs") as show:
            study = Study.from_mlflow(experiment, progress=show, **options)
    present(study, out, publish=publish, **request, **output)


def present(study: Study, out: Path, **options: Any) -> None:
    """Write a study's report, and print its summary."""
    from scalability_report.report.prose import exclusions_by_reason

    written = study.report(out, **options)
    result("\n\n".join(filter(None, [str(study), written.verdict])))
    tell_all("Warning", written.warnings, "see report.json")
    excluded = [f"{runs}: {reason}" for runs, reason in exclusions_by_reason(study.excluded)]
    tell_all("Excluded", excluded, "see report.json")
    result(f"\nReport: {written.pdf}")
    if written.run_id:
        result(f"Published in run {written.run_id}.")
