"""A real Chromium that can load local files and one server on loopback, and nothing else."""

import contextlib
import os
import shutil

import pytest

_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=program, args=_FLAGS)) as one,
    ):
        yield one


def open_page(browser, width, allowed, **options):
    """Gives a page, and the list of the addresses outside `allowed` that it was refused."""
    context = browser.new_context(
        viewport={"width": width, "height": 900}, service_workers="block", **options
    )
    refused = []

    def refuse(route):
        refused.append(route.request.url)
        route.abort()

    context.route(lambda url: not url.startswith((allowed, "data:", "blob:")), refuse)
    context.set_default_timeout(90_000)
    return context.new_page(), refused
