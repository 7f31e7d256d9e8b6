"""`scalability report`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from scalability_profiling.shared.wording import listing
from scalability_report.cli.console import progress, result, tell_all

if TYPE_CHECKING:
    from scalability_report.study import Study

_METRICS = ("time_metric", "step_time_metric", "throughput_metric", "size_key", "strategy_key")
_READING = ("columns", "settings", "name_pattern", "table", "sheet", "decimal")
_ONLY_WITH = {
    "tracking_uri": ("MLflow",),
    **dict.fromkeys(_METRICS, ("MLflow", "PATH")),
    **dict.fromkeys(["run_names", "include_unfinished"], ("MLflow", "--spool", "PATH")),
    **dict.fromkeys(_READING, ("--csv", "PATH")),
}
REQUEST_OPTIONS = (
    *("forecast", "min_efficiency", "epochs", "steps", "samples", "tokens", "runs"),
    *("gpus_per_node", "price_per_gpu_hour", "currency", "grid_intensity"),
    *("mtbf_hours", "checkpoint_s"),
)
OUTPUT_OPTIONS = ("formats", "nccl_tests", "title", "authors")


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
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
    "--target",
    metavar="'NAME<=X'",
    help="The quality to reach. Time to it decides the advice.  [default: a log's own]",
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
@click.option(
    "--mtbf-hours",
    metavar="H",
    type=float,
    help="A job's mean time between failures, for the interval between checkpoints.  "
    "[default: from restarts]",
)
@click.option(
    "--checkpoint-s", metavar="S", type=float, help="A checkpoint's time.  [default: as measured]"
)
@click.option("--title", metavar="TEXT", help="The report's title.  [default: the experiment]")
@click.option("--authors", metavar="TEXT", multiple=True, help="Shown below the title.")
@click.option(
    "--publish",
    is_flag=True,
    help="Also store the report, and results from a PATH, in --experiment.",
)
@click.option("--time-metric", metavar="KEY", help="Other runs, TensorBoard: the time of an epoch.")
@click.option(
    "--step-time-metric", metavar="KEY", help="Other runs, TensorBoard: the time of a step."
)
@click.option(
    "--throughput-metric", metavar="KEY", help="Other runs, TensorBoard: samples per second."
)
@click.option(
    "--size-key",
    metavar="KEY",
    help="Other runs, TensorBoard: the param or tag with the number of workers; a*b multiplies.",
)
@click.option(
    "--strategy-key",
    metavar="KEY",
    help="Other runs, TensorBoard: the param or tag with the strategy.",
)
@click.option(
    "--column",
    "columns",
    metavar="MEANING=HEADER",
    multiple=True,
    help="Tables: what a column holds, as in throughput=Speed.",
)
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="What the files do not state, as in gpus_per_node=8.",
)
@click.option("--name-pattern", metavar="PATTERN", help="What their paths state, as in 'n{nodes}'.")
@click.option("--table", metavar="N", type=int, help="Tables: read only a file's N-th, from 1.")
@click.option("--sheet", metavar="NAME", help="Tables: the sheet, if several hold a table.")
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="Tables: the decimal mark, if in doubt."
)
def report(
    paths: tuple[Path, ...],
    experiment: str | None,
    spool: Path | None,
    csv: Path | None,
    out: Path,
    scaling: str,
    publish: bool,
    **options: Any,
) -> None:
    """Summarise results, say what size to ask for, and write the report.

    A PATH is a file or folder of job output, tables, TensorBoard's files or spools. Without one,
    --experiment is read from MLflow.
    """
    named = [
        name for name, given in {"PATH": paths, "--spool": spool, "--csv": csv}.items() if given
    ]
    if len(named) > 1:
        raise click.UsageError(f"Give {named[0]} or {named[1]}, not both.")
    if not named and experiment is None:
        raise click.UsageError("Name what to report: a PATH, or --experiment, --spool or --csv.")
    if publish and not (experiment or "").strip():
        raise click.UsageError("--publish needs --experiment, the experiment to publish in.")
    request = {name: options.pop(name) for name in REQUEST_OPTIONS}
    output = {name: options.pop(name) for name in OUTPUT_OPTIONS}
    if publish and named:
        output["tracking_uri"], options["tracking_uri"] = options["tracking_uri"], None
    source = named[0] if named else "MLflow"
    flags = {option.name: option.opts[0] for option in report.params}
    for name, sources in _ONLY_WITH.items():
        if source not in sources and options.pop(name):
            raise click.UsageError(f"{flags[name]} does not go with {source}.")
    from scalability_report.analysis.request import make_request
    from scalability_report.analysis.series import group_by
    from scalability_report.study import Study

    make_request(**request)  # A mistake shows before a long read.
    options["scaling"] = None if scaling == "auto" else scaling
    if paths:
        study = Study.from_files(paths, experiment=experiment, **options)
        for prefix, skipped in (("Read", False), ("Skipped", True)):
            alike = group_by((f for f in study.files if f.skipped == skipped), lambda f: f.what)
            lines = [
                f"{'each of ' if same[1:] and not skipped else ''}"
                f"{listing((f.name for f in same), 3)}: {what}."
                for what, same in alike.items()
            ]
            tell_all(prefix, lines, "see report.json")
    elif spool is not None:
        study = Study.from_spool(spool, experiment=experiment, **options)
    elif csv is not None:
        study = Study.from_csv(csv, experiment=experiment, **options)
    else:
        assert experiment is not None
        with progress("Reading runs") as show:
            study = Study.from_mlflow(experiment, progress=show, **options)
    present(study, out, publish=publish, **request, **output)


def present(study: Study, out: Path, already_told: Collection[str] = (), **options: Any) -> None:
    """Write a study's report, and print its summary, but not why the runs `already_told` failed."""
    from scalability_report.report.prose import exclusions_by_reason

    written = study.report(out, **options)
    result("\n\n".join(filter(None, [str(study), written.verdict])))
    # The terminal shows a forecast only if one was asked for. The PDF has the other's warnings.
    unshown = () if options.get("forecast") else written.forecast_warnings
    tell_all("Warning", [w for w in written.warnings if w not in unshown], "see report.json")
    untold = [one for one in study.excluded if one.run not in already_told]
    excluded = [f"{runs}: {reason}" for runs, reason in exclusions_by_reason(untold)]
    tell_all("Excluded", excluded, "see report.json")
    result(f"\nReport: {written.pdf}")
    if written.run_id:
        result(f"Published in run {written.run_id}.")
