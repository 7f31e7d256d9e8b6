"""`scalability proposal`."""

from __future__ import annotations

from pathlib import Path

import click

from scalability_report.cli.console import result, tell_all


@click.command()
@click.argument("plan", metavar="PLAN.toml", type=click.Path(path_type=Path))
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path),
    default="proposal",
    show_default=True,
    help="Where the proposal goes.",
)
@click.option(
    "--axes",
    type=click.Choice(["log", "linear"], case_sensitive=False),
    help="The figure's axes.  [default: the plan's, else log]",
)
@click.option(
    "--paper",
    type=click.Choice(["a4", "letter"], case_sensitive=False),
    help="The size of the pages.  [default: the plan's, else a4]",
)
def proposal(plan: Path, out: Path, **options: str | None) -> None:
    """Turn measurements and a plan into a request for computing time.

    The plan names the measurements and the kinds of run. The proposal is written as PDF, LaTeX,
    Markdown, HTML and JSON.
    """
    from scalability_report.proposal import sentences, tables
    from scalability_report.proposal.budget import make_budget
    from scalability_report.proposal.folder import write_proposal
    from scalability_report.proposal.plan_file import read_plan
    from scalability_report.proposal.source import read_source
    from scalability_report.render.terminal import format_table
    from scalability_report.report.prose import exclusions_by_reason
    from scalability_report.settings_table import Flag

    flags = {key: Flag(f"--{key}", value) for key, value in options.items() if value}
    checked = read_plan(plan.expanduser(), flags)
    budget = make_budget(checked, read_source(checked.table))
    written = write_proposal(budget, out.expanduser())
    result(f"{format_table(tables.request_table(budget))}\n\n{sentences.request(budget)}")
    skipped = [f"{one.name}: {one.what}." for one in budget.results.records.results if one.skipped]
    excluded = [f"{runs}: {why}" for runs, why in exclusions_by_reason(budget.results.excluded)]
    tell_all("Warning", written.warnings, "see proposal.json")
    tell_all("Skipped", skipped, "`scalability report` lists them all")
    tell_all("Excluded", excluded, "`scalability report` lists them all")
    result(f"\nProposal: {written.pdf}")
