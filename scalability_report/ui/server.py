"""Run MLflow's server on loopback, for as long as this process wants it."""

from __future__ import annotations

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NoReturn

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.store.uri import local_path, sqlite_path
from scalability_profiling.shared.store.versions import require_current_schema

HOST = "127.0.0.1"
USUAL_PORT = 5000
START_S = 180.0
STOP_S = 5.0


def choose_port(given: int | None) -> int:
    """Return the port to serve on: `given`, or else MLflow's usual one or any that is free.

    A given port of 0 also means any free one.
    """
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As the server will.
        try:
            probe.bind((HOST, USUAL_PORT if given is None else given))
        except OSError as error:
            if given is not None:
                raise InputError(
                    f"Port {given} cannot be used: {error.strerror}. Name another with --port, or "
                    "leave it out to get a free one."
                ) from None
            probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(uri: str, port: int) -> Iterator[Callable[[], NoReturn]]:
    """Run MLflow's server during the `with` block, which starts once the server answers.

    Yields a function that blocks while the server runs, and raises when it stops.
    """
    require_current_schema(uri)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.child", *_arguments(uri, port)],
            env=_environment(uri),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def wait() -> NoReturn:
            process.wait()
            raise ScalabilityError(f"MLflow's server stopped. Its last words:\n{_tail(log)}")

        try:
            deadline_s = time.monotonic() + START_S
            while not _answers(port):
                if process.poll() is not None:
                    wait()
                if time.monotonic() > deadline_s:
                    raise ScalabilityError(
                        f"MLflow's server did not answer within {START_S:.0f} s:\n{_tail(log)}"
                    )
                time.sleep(0.1)
            yield wait
        finally:
            _stop(process)


def _arguments(uri: str, port: int) -> list[str]:
    arguments = ["server", f"--host={HOST}", f"--port={port}", "--workers=1"]
    if (database := sqlite_path(uri)) is not None:
        # A server started in that folder keeps its artifacts here, and so do our jobs.
        artifacts = (database.parent / "mlartifacts").as_uri()
        arguments += [
            f"--artifacts-destination={artifacts}",
            f"--default-artifact-root={artifacts}",
        ]
    elif (folder := local_path(uri)) is not None:
        arguments += [
            f"--artifacts-destination={(folder.parent / 'mlartifacts').as_uri()}",
            f"--default-artifact-root={uri}",
        ]
    return arguments


def _environment(uri: str) -> dict[str, str]:
    return {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",  # Else it may download a list of language models.
        **os.environ,
        # Not as arguments, which would show a database's password to every user of the machine.
        "MLFLOW_BACKEND_STORE_URI": uri,
        "MLFLOW_REGISTRY_STORE_URI": uri,
        "MLFLOW_TRACKING_URI": uri,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    }


def _answers(port: int) -> bool:
    # Not urllib, which would go through the proxy that a cluster's environment names.
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    try:
        process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_S)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _tail(log: IO[bytes]) -> str:
    log.seek(0)
    lines = redact(log.read().decode(errors="replace")).strip().splitlines()
    return "\n".join(f"  {line[:300]}" for line in lines[-6:]) or "  (it wrote nothing)"
