"""A PostgreSQL of the test's own on loopback, from the system's package."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import wait_for
from tests.support.server import free_port


def find_programs():
    """Debian keeps them off the PATH."""
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].resolve().parent if found else None


@contextlib.contextmanager
def postgres(programs):
    # It refuses to run as root, and another user cannot enter pytest's folders.
    user = "nobody" if os.geteuid() == 0 else None
    port = str(free_port())
    with tempfile.TemporaryDirectory(prefix="scalability-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        create = ["-Ddata", "--username=mlflow", "--auth=trust", "--no-sync", "--encoding=UTF8"]
        subprocess.run([programs / "initdb", *create, "--locale=C"], check=True, **options)
        serve = ["-Ddata", "-F", "-h127.0.0.1", f"-p{port}", "--unix_socket_directories="]
        server = subprocess.Popen(
            [programs / "postgres", *serve], stderr=subprocess.STDOUT, **options
        )
        try:
            ready = [programs / "pg_isready", "-q", "-h127.0.0.1", f"-p{port}", "-Umlflow"]
            wait_for(lambda: subprocess.run(ready, check=False).returncode == 0)
            yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()
