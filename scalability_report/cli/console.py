"""Print for the commands: results go to stdout; progress, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import click

from scalability_profiling.shared.wording import printable

_MAX_PRINTED = 20
#: The seconds between progress lines. A terminal overwrites its line, but a log keeps every one.
_TERMINAL_INTERVAL_S, _LOG_INTERVAL_S = 0.2, 5.0


def result(text: str) -> None:
    """Print a result to stdout."""
    click.echo(_fit(text, sys.stdout.encoding))


def tell(text: str) -> None:
    """Print progress, a warning or an error to stderr."""
    click.echo(_fit(text, sys.stderr.encoding), err=True)


def tell_all(prefix: str, lines: Sequence[str], rest: str) -> None:
    """Print lines to stderr after a prefix. If they are too many, `rest` says where all are."""
    for line in lines[:_MAX_PRINTED]:
        tell(f"{prefix}: {line}")
    if len(lines) > _MAX_PRINTED:
        tell(f"{prefix}: {len(lines) - _MAX_PRINTED:,} more; {rest}.")


def fail(message: str, status: int) -> NoReturn:
    """Print an error and exit with `status`."""
    tell(f"Error: {message}")
    sys.exit(status)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that prints how far the work has come, once it has taken a second."""
    interval_s = _TERMINAL_INTERVAL_S if sys.stderr.isatty() else _LOG_INTERVAL_S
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


@contextlib.contextmanager
def interruptible(advice: str) -> Iterator[Callable[[], int]]:
    """Treat SIGTERM like Ctrl-C during the block, and exit with `advice` after either.

    Yields a function that returns the signal's exit status, for a block that catches the
    KeyboardInterrupt itself.
    """
    received = signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal received
        received = signal.SIGTERM
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield lambda: 128 + received
    except KeyboardInterrupt:
        fail(f"Interrupted. {advice}".strip(), 128 + received)
    finally:
        signal.signal(signal.SIGTERM, before)


def _fit(text: str, encoding: str | None) -> str:
    """Return the text without control characters, or any that the encoding lacks."""
    text = "\n".join(map(printable, text.split("\n")))
    return text.encode(encoding or "utf-8", errors="replace").decode(encoding or "utf-8")
