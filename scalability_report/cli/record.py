"""`scalability record`."""

from __future__ import annotations

import os
import sys

import click


class _Verbatim(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args  # With the `--`, which click would take out.
        return []


@click.command(cls=_Verbatim)
@click.pass_context
def record(context: click.Context) -> None:
    """Record a training script without changing it."""
    words = context.args
    if words[:1] in (["-h"], ["--help"]):
        from scalability_profiling.record import main

        main(words, prog="scalability record")
    # The script gets this process, and so its signals, but none of the report side's state.
    os.execv(sys.executable, [sys.executable, "-m", "scalability_profiling.record", *words])
