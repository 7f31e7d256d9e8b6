"""Our report beside itwinai 0.4.2's, as whole processes, on a synthetic store in its layout."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from common import SCALABILITY, SHARED, WORK, judge, measure, peer_python, typical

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
    folder = WORK / f"itwinai-store-{repeats}"
    uri = f"sqlite:///{folder / 'mlflow.db'}"
    if not (folder / ".ready").exists():
        print(f"Writing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        tool = SHARED / "tools" / "make_itwinai_store.py"
        measure([sys.executable, tool, uri, "--repeats", repeats], folder)
        (folder / ".ready").touch()
    return uri


def itwinai_command() -> list[str]:
    needs = ["pandas<3", "mlflow==3.18.*", "seaborn", "scipy", "typer", "omegaconf"]
    return [peer_python("itwinai", ["--no-deps", "itwinai==0.4.2"], needs), "-c", PEER, store(3)]


def main() -> bool:
    def generate(uri: str) -> list[str]:
        options = ["--tracking-uri", uri, "--experiment-name", "virgo"]
        return [*SCALABILITY, "generate-scalability-report", *options]

    commands = {
        "itwinai": itwinai_command(),
        "generate-scalability-report": generate(store(3)),
        "report": [*SCALABILITY, "report", "--tracking-uri", store(3), "--experiment", "virgo"],
        "ten times the runs": generate(store(30)),
    }
    costs: dict[str, list] = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                costs[name].append(measure(command, Path(folder)))
                assert len(list(Path(folder).glob("*/*.png"))) >= 5, name
    peer, ours, full, large = (typical(some) for some in costs.values())
    for name, some in costs.items():
        print(f"{name:28} {typical(some)}")
    return all(
        [
            judge("Times faster than itwinai", peer.wall_s / ours.wall_s, least=10),
            judge("Memory, as a share of itwinai's", ours.peak_mib / peer.peak_mib, most=1),
            judge("The full report, times faster", peer.wall_s / full.wall_s, least=5),
            judge("Ten times the runs, times the time", large.wall_s / ours.wall_s, most=10),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
