"""`scalability generate-scalability-report`: itwinai's command, with its flags and defaults."""

from __future__ import annotations

from pathlib import Path

import click

from scalability_report.cli.console import progress, result, tell, tell_all

_RAY_FOOTNOTE = "With Ray, workers and energy are those of one trial; a search runs many."


@click.command("generate-scalability-report", context_settings={"show_default": True})
@click.option("--tracking-uri", metavar="URI", default="mllogs/mlflow", help="A URI or a path.")
@click.option("--experiment-name", metavar="NAME", default="unnamed-experiment")
@click.option("--plot-dir", metavar="DIR", type=click.Path(path_type=Path), default="plots")
@click.option("--run-names", metavar="A,B", help="Only these runs.  [default: all]")
@click.option("--plot-file-suffix", metavar="SUFFIX", default=".png")
@click.option(
    "--include-communication/--no-include-communication",
    help="Also report computation against communication.",
)
@click.option(
    "--no-warnings/--no-no-warnings",
    help="Leave out the warnings and the footnote on Ray. Excluded runs are still listed.",
)
def generate_scalability_report(
    tracking_uri: str,
    experiment_name: str,
    plot_dir: Path,
    run_names: str | None,
    plot_file_suffix: str,
    include_communication: bool,
    no_warnings: bool,
) -> None:
    """Write itwinai's tables and figures. `report` gives more, and a PDF."""
    from scalability_profiling.shared.forking import forkable_cores, forked_map
    from scalability_profiling.shared.store.uri import resolve_tracking_uri
    from scalability_report.analysis.results import AnalysisOptions, analyse
    from scalability_report.model import Records
    from scalability_report.render.staging import check_suffix
    from scalability_report.sources.mlflow import read_mlflow

    def read(uri: str) -> Records:
        with progress("Reading runs") as show:
            return read_mlflow(experiment_name, uri, run_names, show, brief=True)

    def load_matplotlib() -> None:
        import scalability_report.itwinai.parts  # noqa: F401

    suffix = check_suffix(plot_file_suffix)
    uri = resolve_tracking_uri(tracking_uri)
    (records,) = forked_map(read, [uri], forkable_cores(), meanwhile=load_matplotlib)
    from scalability_report.itwinai import parts as itwinai

    results = analyse(records, AnalysisOptions())
    parts = [itwinai.EPOCH_TIME, itwinai.GPU_DATA, itwinai.COMPUTATION]
    parts += [itwinai.COMMUNICATION] if include_communication else []
    footnote = None if no_warnings else _RAY_FOOTNOTE
    paths = itwinai.write_figures(results, parts, plot_dir, suffix, footnote, forkable_cores())
    for part in parts:
        result(f"{part.title}\n{itwinai.format_part(results, part) or 'Not measured.'}\n")
    rest = "`scalability report` lists all"
    tell_all("Warning", () if no_warnings else results.warnings, rest)
    tell_all("Excluded", [f"{one.run}: {one.reason}" for one in results.excluded], rest)
    for path in paths:
        tell(f"Saved {path}")
