"""Results go to stdout; progress, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import click

from scalability_report.wording import printable

_MAX_PRINTED = 20


def result(text: str) -> None:
    click.echo(_fit(text, sys.stdout.encoding))


def tell(text: str) -> None:
    click.echo(_fit(text, sys.stderr.encoding), err=True)


def tell_all(prefix: str, lines: Sequence[str], rest: str) -> None:
    """`rest` says where to find those that are too many to print."""
    for line in lines[:_MAX_PRINTED]:
        tell(f"{prefix}: {line}")
    if len(lines) > _MAX_PRINTED:
        tell(f"{prefix}: {len(lines) - _MAX_PRINTED:,} more; {rest}.")


def fail(message: str, status: int) -> NoReturn:
    tell(f"Error: {message}")
    sys.exit(status)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that shows how far work has come, once it has taken a while."""
    interval_s = 0.2 if sys.stderr.isatty() else 5.0
    due_s, shown = time.monotonic() + 1, False

    def show(done: int, total: int) -> None:
        nonlocal due_s, shown
        if time.monotonic() >= due_s:
            due_s, shown = time.monotonic() + interval_s, True
            end = "\r" if sys.stderr.isatty() else "\n"
            click.echo(f"{activity}: {done:,} of {total:,}{end}", err=True, nl=False)

    try:
        yield show
    finally:
        if shown and sys.stderr.isatty():
            click.echo("\x1b[K", err=True, nl=False)


def _fit(text: str, encoding: str | None) -> str:
    text = "\n".join(map(printable, text.split("\n")))
    return text.encode(encoding or "utf-8", errors="replace").decode(encoding or "utf-8")
