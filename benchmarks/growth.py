"""What ten times the ranks, steps, runs or layouts cost each command, on synthetic inputs.

Figures are CPU time and the largest process's memory, with a SQLite store. Starting a command is
much of a small case, so its time for the least input is shown too. Name cases to run only those.
The commands that are left out take no input that has a size.
"""

from __future__ import annotations

import gzip
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import SCALABILITY, SHARED, Cost, judge, kept, measure
from synthetic import SyntheticJob, spool_of

#: By command.
Costs = dict[str, Cost]

PLAN = """
experiment = "{experiment}"
tracking_uri = "{uri}"

[[runs]]
name = "Training"
steps = 100000
"""


def recorded(*jobs: SyntheticJob) -> Costs:
    """Publish the jobs, and give them to every command that reads a spool or a store."""
    spool = spool_of(*jobs)
    with tempfile.TemporaryDirectory() as folder:
        uri, name = f"sqlite:///{folder}/mlflow.db", spool.name
        Path(folder, "plan.toml").write_text(PLAN.format(experiment=name, uri=uri))
        store = ["--tracking-uri", uri]
        commands = {
            "sync": [spool, *store],
            "report": ["--experiment", name, *store],
            "generate-scalability-report": ["--experiment-name", name, *store],
            "compare": [name, name, *store],
            "proposal": ["plan.toml"],
            "diagnose": ["--run", jobs[-1].name, *store],
            "clean": [spool, "--dry-run", *store],
        }
        if len({job.ranks for job in jobs}) == 1:
            del commands["proposal"]  # It needs several sizes.
        return {c: measure([*SCALABILITY, c, *rest], Path(folder)) for c, rest in commands.items()}


def two_sizes(ranks: int, steps: int, epochs: int) -> Costs:
    return recorded(SyntheticJob(2, steps, epochs), SyntheticJob(ranks, steps, epochs))


def layouts(count: int) -> Costs:
    """So many runs, of which no two have the same size and layout."""
    # A larger `tp` would be overruled, since each synthetic rank reads its own shard.
    splits = itertools.product(range(1, count), (0, 3), (8, 16))
    jobs = [
        SyntheticJob(
            ranks, 400, seed=seed, layout=(("tp", 1), ("zero", zero), ("micro_batch", batch))
        )
        for seed, (batch, zero, ranks) in enumerate(itertools.islice(splits, count))
    ]
    return recorded(*jobs)


def planned(count: int) -> Costs:
    """The scripts and the cost of a study with so many layouts at each of four sizes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").touch()
        axis = "micro_batch=" + ",".join(map(str, range(1, count + 1)))
        options = ["--experiment", "growth", "--workers", "1,2,4,8", "--axis", axis, "--dry-run"]
        command = [*SCALABILITY, "study", *options, "--", "train.py", "{micro_batch}"]
        return {"study": measure(command, Path(folder))}


def traced(ranks: int, steps: int) -> Costs:
    """Synthetic: one real rank's step, again and again and on every rank."""

    def write(folder: Path) -> None:
        real = min((SHARED / "data" / "traces" / "dlrm-8-ranks").iterdir())
        trace = json.loads(gzip.decompress(real.read_bytes()))
        events = [event for event in trace.pop("traceEvents") if "ts" in event]
        texts = []
        for step in range(steps):
            for event in events:
                event["ts"] += 10**7
                if event.get("name", "").startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{step}"
                if "correlation" in event.get("args", ()):
                    event["args"]["correlation"] += 10**7
            texts.append(json.dumps(events)[1:-1])
        body = ",".join(texts)
        for rank in range(ranks):
            trace["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": ranks}
            text = f'{json.dumps(trace)[:-1]}, "traceEvents": [{body}]}}'
            (folder / f"{rank}.json.gz").write_bytes(gzip.compress(text.encode(), 1))

    traces = kept(f"synthetic-traces-{ranks}x{steps}", write)
    with tempfile.TemporaryDirectory() as folder:
        return {"trace": measure([*SCALABILITY, "trace", traces, "--out", folder])}


#: Each takes a factor on its size.
CASES: dict[str, Callable[[int], Costs]] = {
    "ranks": lambda n: two_sizes(512 * n, 400, 10),
    "steps and epochs": lambda n: two_sizes(16, 10_000 * n, 100 * n),
    "steps without epochs": lambda n: two_sizes(16, 10_000 * n, 0),
    "runs": lambda n: recorded(*(SyntheticJob(4 << i % 4, 1000, seed=i) for i in range(24 * n))),
    "layouts": lambda n: layouts(24 * n),
    "planned layouts": lambda n: planned(25 * n),
    "traced ranks": lambda n: traced(100 * n, 1),
    "traced steps": lambda n: traced(4, 25 * n),
}


def main(names: list[str]) -> bool:
    least = two_sizes(4, 40, 2) | planned(1) | traced(2, 1)
    met = []
    for what in names or CASES:
        small, large = CASES[what](1), CASES[what](10)
        print(f"Ten times the {what}")
        for command, after in large.items():
            before = small[command]
            ratios = after.cpu_s / before.cpu_s, after.peak_mib / before.peak_mib
            met.append(judge(f"  {command}, times the CPU or memory", max(ratios), most=10))
            print(
                f"    {before.cpu_s:.1f} and {after.cpu_s:.1f} s ({least[command].cpu_s:.1f} for "
                f"the least input); {before.peak_mib:.0f} and {after.peak_mib:.0f} MiB",
                flush=True,
            )
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
