"""`scalability ui` as a real process."""

import contextlib
import subprocess
import sys

import psutil


@contextlib.contextmanager
def running_ui(*arguments):
    """Gives the process and the address that it printed."""
    command = [sys.executable, "-m", "scalability_report", "ui", "--no-browser", "--port=0"]
    with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            yield process, url
        finally:
            process.terminate()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
