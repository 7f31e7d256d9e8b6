"""Our report beside itwinai 0.4.2's, as whole processes, on synthetic stores in both layouts."""

from __future__ import annotations

import csv
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from common import SCALABILITY, SHARED, judge, kept, measure, peer_python, typical
from synthetic import SyntheticJob, spool_of

#: In an epoch, over all ranks.
BATCHES = 2048
MLFLOW = version("mlflow")

# What its command does by default. The command itself imports much that a report does not need.
PEER = """
import sys
from pathlib import Path
from mlflow import MlflowClient
from itwinai.scalability_report import reports
plots = Path("plots")
plots.mkdir(exist_ok=True)
for part in (reports.epoch_time_report, reports.gpu_data_report, reports.computation_data_report):
    print(part(plots, MlflowClient(sys.argv[1]), "virgo"))
"""


def store(repeats: int) -> str:
    """36 jobs in 576 runs at three repeats."""
    tool = SHARED / "tools" / "make_itwinai_store.py"

    def write(folder: Path) -> None:
        measure([sys.executable, tool, _uri(folder), "--repeats", repeats], folder)

    return _uri(kept(f"itwinai-store-{repeats}-{MLFLOW}", write))


def own_store() -> tuple[str, str]:
    """The same 36 jobs as Recorder writes them, with steps of about 0.1 s; and their experiment."""
    with (SHARED / "data" / "tables" / "virgo.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    jobs = []
    for seed, row in enumerate(rows * 3):
        ranks = int(row["world_size"])
        steps = BATCHES // ranks
        step_s = float(row["epoch_time_s"]) / steps
        jobs.append(SyntheticJob(ranks, 10 * steps, 10, step_s, row["strategy"], seed=seed))
    spool = spool_of(*jobs)

    def publish(folder: Path) -> None:
        measure([*SCALABILITY, "sync", spool, "--tracking-uri", _uri(folder)], folder)

    return _uri(kept(f"own-store-{MLFLOW}", publish)), spool.name


def _uri(folder: Path) -> str:
    return f"sqlite:///{folder / 'mlflow.db'}"


def itwinai_command() -> list[str]:
    # Both read one database, whose schema is that of our MLflow.
    needs = ["pandas<3", f"mlflow=={MLFLOW}", "seaborn", "scipy", "typer", "omegaconf"]
    python = peer_python(f"itwinai-{MLFLOW}", ["--no-deps", "itwinai==0.4.2"], needs)
    return [python, "-c", PEER, store(3)]


def main() -> bool:
    def generate(uri: str, experiment: str = "virgo") -> list[str]:
        options = ["--tracking-uri", uri, "--experiment-name", experiment]
        return [*SCALABILITY, "generate-scalability-report", *options]

    commands = {
        "itwinai": itwinai_command(),
        "generate-scalability-report": generate(store(3)),
        "report": [*SCALABILITY, "report", "--tracking-uri", store(3), "--experiment", "virgo"],
        "ten times the runs": generate(store(30)),
        "the jobs in our own layout": generate(*own_store()),
    }
    costs: dict[str, list] = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                costs[name].append(measure(command, Path(folder)))
                assert len(list(Path(folder).glob("*/*.png"))) >= 5, name
    peer, ours, full, large, own = (typical(some) for some in costs.values())
    for name, some in costs.items():
        print(f"{name:28} {typical(some)}")
    return all(
        [
            judge("Times faster than itwinai", peer.wall_s / ours.wall_s, least=25),
            judge("Memory, as a share of itwinai's", ours.peak_mib / peer.peak_mib, most=1),
            judge("The full report, times faster", peer.wall_s / full.wall_s, least=5),
            judge("Ten times the runs, times the time", large.wall_s / ours.wall_s, most=10),
            judge("In our own layout, times faster", peer.wall_s / own.wall_s, least=25),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
