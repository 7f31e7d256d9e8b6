"""`diagnose` on synthetic Megatrace logs of 10,000 lines a rank."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

from common import SCALABILITY, WORK, judge, measure

sys.path.insert(0, str(Path(__file__).parents[1]))

from scalability_report.diagnosis.layout.matching import find_topology
from scalability_report.diagnosis.readers import read_evidence
from tests.support.simulator import simulate, sized_scenario

LINES = 10_000


def logs(ranks: int) -> Path:
    folder = WORK / f"megatrace-{ranks}"
    if not (folder / f"rank_{ranks - 1}.log").exists():
        folder.mkdir(parents=True, exist_ok=True)
        simulate(sized_scenario(ranks, LINES, 0)).write(folder)
    return folder


def main() -> int:
    # First, since a child's peak memory starts from its parent's.
    whole = measure([*SCALABILITY, "diagnose", logs(1024), "--json"])
    named = [slow["rank"] for slow in json.loads(whole.output)["slow_ranks"]]
    print(f"1,024 ranks: named {named}; the culprit is {sized_scenario(1024, LINES, 0).rank}")
    matching_s = {}
    for ranks in (128, 1024):
        folder, start_s = logs(ranks), time.process_time()
        (evidence,) = read_evidence([folder])
        read_s = time.process_time()
        find_topology(evidence)
        matching_s[ranks] = time.process_time() - read_s
    rate = len(evidence.operations) / (read_s - start_s) / 1e6
    met = [
        named == [sized_scenario(1024, LINES, 0).rank],
        judge("Million lines parsed per CPU second", rate, least=1),
        judge("Whole command, s", whole.wall_s, most=60),
        judge("Whole command, GB", whole.peak_mib * 2**20 / 1e9, most=4),
        judge(
            "Matching 8 times the ranks, times as long", matching_s[1024] / matching_s[128], most=12
        ),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
