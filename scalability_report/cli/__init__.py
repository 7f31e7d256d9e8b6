"""The `scalability` command. Heavy libraries are imported inside the commands that need them."""

from __future__ import annotations

import gc
import os
from typing import Any

import click

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.error_text import describe_error
from scalability_report.cli.bundle import bundle
from scalability_report.cli.clean import clean
from scalability_report.cli.compare import compare
from scalability_report.cli.console import fail
from scalability_report.cli.demo import demo
from scalability_report.cli.diagnose import diagnose
from scalability_report.cli.doctor import doctor
from scalability_report.cli.interfere import interfere
from scalability_report.cli.itwinai import generate_scalability_report
from scalability_report.cli.proposal import proposal
from scalability_report.cli.record import record
from scalability_report.cli.report import report
from scalability_report.cli.study import study
from scalability_report.cli.sync import sync
from scalability_report.cli.trace import trace
from scalability_report.cli.ui import ui

__all__ = ["main"]

#: These commands build millions of objects, hardly any of them garbage, and then end. Python's
#: collector, which by default runs after every 700 new ones, would search them in vain.
_ANALYSES = (compare, diagnose, generate_scalability_report, proposal, report, sync, trace)
_OBJECTS_PER_COLLECTION, _YOUNG_PER_OLDER_COLLECTION = 200_000, 100


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        try:
            return super().invoke(ctx)
        except ScalabilityError as error:
            fail(str(error), 2 if isinstance(error, InputError) else 1)
        except BrokenPipeError:
            raise
        except OSError as error:
            fail(describe_error(error), 1)


@click.group(
    cls=_Commands,
    commands=[
        bundle,
        clean,
        compare,
        demo,
        diagnose,
        doctor,
        generate_scalability_report,
        interfere,
        proposal,
        record,
        report,
        study,
        sync,
        trace,
        ui,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="scalability-report")
@click.pass_context
def main(context: click.Context) -> None:
    """Find out how well distributed PyTorch training scales."""
    if context.invoked_subcommand in (command.name for command in _ANALYSES):
        gc.set_threshold(_OBJECTS_PER_COLLECTION, _YOUNG_PER_OLDER_COLLECTION)
        # Their matrix products are small, so OpenBLAS's threads would only spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
