"""`scalability ui`."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

import click

from scalability_report.cli.console import result, tell


@click.command()
@click.option("--experiment", metavar="NAME", help="[default: all, up to 20]")
@click.option(
    "--tracking-uri",
    metavar="URI",
    help="A store's URI or path.  [default: MLFLOW_TRACKING_URI, else mlflow.db]",
)
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    help="[default: 5000, or a free one if that is taken]",
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def ui(
    experiment: str | None, tracking_uri: str | None, port: int | None, no_browser: bool
) -> None:
    """Open MLflow's pages at an experiment's runs, on this machine only, until Ctrl-C.

    For a store that has its own server, print the page's address.
    """
    from scalability_profiling.shared.error_text import redact
    from scalability_profiling.shared.store.uri import exact_uri, resolve_tracking_uri
    from scalability_report.ui.pages import find_page, is_served
    from scalability_report.ui.server import HOST, choose_port, serving

    uri = exact_uri(resolve_tracking_uri(tracking_uri))
    page = find_page(uri, experiment)
    if is_served(uri):
        result(redact(uri).rstrip("/") + page.route)
        return
    port = choose_port(port)
    for warning in page.warnings:
        tell(f"Warning: {warning}")
    tell(f"Starting MLflow on {redact(uri)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serving(uri, port) as wait:
        url = f"http://{HOST}:{port}{page.route}"
        result(url)
        for name, route in page.links:
            tell(f"The runs of “{name}”: http://{HOST}:{port}{route}")
        tell("Press Ctrl-C to stop.")
        if os.environ.get("SSH_CONNECTION"):
            tell(f"From your own computer, first run: ssh -L {port}:{HOST}:{port} THIS_HOST")
        if not no_browser:
            _open_browser(url)
        wait()


def _open_browser(url: str) -> None:
    import webbrowser

    # Without a screen, Python would start a text browser in this terminal.
    if sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
