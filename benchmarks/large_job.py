"""Publish a synthetic job of 10,000 ranks × 1,000 steps to a real MLflow server, and report it.

The server is on loopback with proxied artifacts, and its access log counts the requests. The same
job on a tenth of the ranks shows how the costs grow. Reports are left in `.work/large-job`.
`--ranks 100000 --steps 200` is the largest job, and `--live` follows a job while it is written.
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

from scalability_profiling.shared.spool import write_interval_s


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
    floor = measure(["sh", "-c", "find . -name '*.spool' -exec cat {} + | wc -l"], spool)
    print(f"{job.name}: a spool of {size_mib:,.0f} MiB, read by cat in {floor.wall_s:.1f} s")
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


def follow_live(job: SyntheticJob, folder: Path) -> bool:
    """Write the job's records at their own times, all but the last, beside the real publisher."""
    paths = sorted(spool_of(job).glob("*/*.spool"))
    records = [path.read_bytes().splitlines(keepends=True)[:-1] for path in paths]
    interval_s = write_interval_s(0, job.ranks)
    environment = {**os.environ, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    command = [sys.executable, "-m", "scalability_profiling.outside.publisher", folder]
    publisher, readings, start_s = None, [], time.monotonic()
    try:
        for index in range(len(records[0])):
            time.sleep(max(start_s + index * interval_s - time.monotonic(), 0))
            for path, own in zip(paths, records, strict=True):
                with (folder / path.name).open("ab") as file:
                    file.writelines(own[index : index + 1])
            publisher = publisher or subprocess.Popen(command, env=environment)
            ticks = Path(f"/proc/{publisher.pid}/stat").read_text().split()[13:15]
            readings.append((time.monotonic(), sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")))
        status = Path(f"/proc/{publisher.pid}/status").read_text()
    finally:
        if publisher:
            publisher.kill()
            publisher.wait()
    assert json.loads((folder / "publisher.json").read_text())["status"] == "RUNNING"
    (from_s, from_cpu_s), (until_s, until_cpu_s) = readings[2], readings[-1]
    print(f"{job.name}, live: {from_cpu_s:.1f} s of CPU to start, then {until_s - from_s:.0f} s")
    peak_mb = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    share = (until_cpu_s - from_cpu_s) / (until_s - from_s)
    return all(
        [judge("The publisher's MB", peak_mb, most=300), judge("% of a core", 100 * share, most=2)]
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--live", action="store_true", help="measure the live publisher instead")
    parser.add_argument("--every-second", action="store_true", help="as the first release wrote")
    parser.add_argument("--epochs", type=int, default=10, help="0 for a job without epochs")
    parser.add_argument("--timed", action="store_true", help='as with collectives="timed"')
    given = parser.parse_args()
    jobs = [
        SyntheticJob(
            ranks, given.steps, given.epochs, timed=given.timed, every_second=given.every_second
        )
        for ranks in (given.ranks // 10, given.ranks)
    ]
    if given.live:
        with tempfile.TemporaryDirectory() as folder:
            return follow_live(jobs[1], Path(folder))
    most_s, most_gb = (15, 1) if given.ranks <= 10_000 else (120, 4)
    with tempfile.TemporaryDirectory() as folder, server(Path(folder)) as (uri, requests):
        (small, few, _), (large, many, pdf_mib) = (
            publish_and_report(job, uri, requests) for job in jobs
        )
    assert few, "the server's log shows no requests"
    return all(
        [
            judge("Seconds to publish and report", large.wall_s, most=most_s),
            judge("GB of memory", large.peak_mib * 2**20 / 1e9, most=most_gb),
            judge("Requests added by ten times the ranks", many - few, most=0),
            judge("Ten times the ranks, times the time", large.wall_s / small.wall_s, most=10),
            judge("MiB of PDF", pdf_mib, most=1),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
