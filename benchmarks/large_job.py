"""Publish a synthetic job of 10,000 ranks × 1,000 steps to a real MLflow server, and report it.

The server is on loopback with proxied artifacts, and its access log counts the requests. The same
job on a tenth of the ranks shows how the costs grow. Reports are left in `.work/large-job`.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from common import SCALABILITY, WORK, Cost, judge, measure, together
from synthetic import SyntheticJob, spool_of


@contextlib.contextmanager
def server(folder: Path) -> Iterator[tuple[str, Callable[[], int]]]:
    """Its address, and the number of requests that it has answered."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    uri, log = f"http://127.0.0.1:{port}", folder / "server.log"
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"{uri}/health", timeout=5).close()
                break
            time.sleep(0.2)
        else:
            sys.exit(log.read_text())
        yield uri, lambda: sum("/api/" in line for line in log.read_text().splitlines())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def publish_and_report(
    job: SyntheticJob, uri: str, requests: Callable[[], int]
) -> tuple[Cost, int, float]:
    """Their cost together, their requests, and the PDF's MiB."""
    spool, out = spool_of(job), WORK / "large-job" / job.name
    size_mib = sum(path.stat().st_size for path in spool.glob("*/*.spool")) / 2**20
    print(f"{job.name}: a spool of {size_mib:,.0f} MiB")
    commands = {"sync": [spool], "report": ["--experiment", job.name, "--out", out]}
    costs, first = [], requests()
    for name, options in commands.items():
        before = requests()
        costs.append(measure([*SCALABILITY, name, *options, "--tracking-uri", uri]))
        print(f"  {name:7}{costs[-1]}  {costs[-1].cpu_s:.1f} s of CPU", end="")
        print(f"  {requests() - before} requests", flush=True)
    (point,) = json.loads((out / "report.json").read_text())["points"]
    assert point["world_size"] == job.ranks and point["gpu_utilization_pct"], point
    return together(costs), requests() - first, (out / "report.pdf").stat().st_size / 2**20


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=10, help="0 for a job without epochs")
    parser.add_argument("--timed", action="store_true", help='as with collectives="timed"')
    given = parser.parse_args()
    jobs = [
        SyntheticJob(ranks, 1000, given.epochs, timed=given.timed)
        for ranks in (given.ranks // 10, given.ranks)
    ]
    with tempfile.TemporaryDirectory() as folder, server(Path(folder)) as (uri, requests):
        (small, few, _), (large, many, pdf_mib) = (
            publish_and_report(job, uri, requests) for job in jobs
        )
    assert few, "the server's log shows no requests"
    return all(
        [
            judge("Seconds to publish and report", large.wall_s, most=60),
            judge("GB of memory", large.peak_mib * 2**20 / 1e9, most=2),
            judge("Requests added by ten times the ranks", many - few, most=0),
            judge("Ten times the ranks, times the time", large.wall_s / small.wall_s, most=10),
            judge("MiB of PDF", pdf_mib, most=1),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
