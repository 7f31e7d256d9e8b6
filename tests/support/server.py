import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def mlflow_server(folder, backend=None, prefix=sys.prefix):
    """A real server on loopback, with proxied artifacts. `prefix` is its virtual environment."""
    port = free_port()
    command = [
        f"{prefix}/bin/python",
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    backend = backend or f"sqlite:///{folder}/mlflow.db"
    command += ["--workers=1", f"--backend-store-uri={backend}"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment["PATH"] = os.pathsep.join([f"{prefix}/bin", environment["PATH"]])
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        for _ in range(600):
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1).close()
                break
            assert process.poll() is None, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
