"""What ten times the steps or runs cost to publish and report, from synthetic spools.

Figures are the CPU time of `sync` and `report` on SQLite. Starting them is much of a small case,
so the ratio is also shown without the cost of the least job. For ranks, see large_job.py.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import SCALABILITY, Cost, judge, measure, together
from synthetic import SyntheticJob, spool_of


def publish_and_report(jobs: list[SyntheticJob]) -> Cost:
    spool = spool_of(*jobs)
    with tempfile.TemporaryDirectory() as folder:
        store = ["--tracking-uri", f"sqlite:///{folder}/mlflow.db"]
        commands = (["sync", spool], ["report", "--experiment", spool.name])
        return together([measure([*SCALABILITY, *c, *store], Path(folder)) for c in commands])


def main() -> bool:
    cases = {
        "steps and epochs": lambda n: [SyntheticJob(16, 10_000 * n, epochs=100 * n)],
        "steps without epochs": lambda n: [SyntheticJob(16, 10_000 * n, epochs=0)],
        "runs": lambda n: [SyntheticJob(4 << i % 4, 1000, seed=i) for i in range(12 * n)],
    }
    least_s = publish_and_report([SyntheticJob(2, 40, epochs=2)]).cpu_s
    print(f"The least job: {least_s:.1f} s of CPU")
    met = []
    for what, jobs in cases.items():
        small, large = publish_and_report(jobs(1)), publish_and_report(jobs(10))
        met.append(
            judge(f"Ten times the {what}, times the CPU", large.cpu_s / small.cpu_s, most=10)
        )
        beyond = (
            f"{small.cpu_s - least_s:.1f} and {large.cpu_s - least_s:.1f} s beyond the least job"
        )
        print(f"  {beyond}; {small.peak_mib:.0f} and {large.peak_mib:.0f} MiB", flush=True)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
