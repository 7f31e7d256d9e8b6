"""How often `diagnose` names the right rank, on synthetic logs of 8 to 512 ranks.

Each scenario is written as files and read with no layout given. Usage: [SCENARIOS [FIRST_SEED]].
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scalability_report import diagnose
from tests.support.simulator import random_scenario, simulate

FAULTS = ("slow", "hang", "slow", "mismatch", "slow", "killed")


def main(count: int = 200, first_seed: int = 20_000) -> None:
    runs, right, blamed = Counter[str](), Counter[str](), Counter[str]()
    layouts, costs = Counter[str](), []
    for index in range(2 * count):
        fault = FAULTS[index % len(FAULTS)] if index < count else "none"
        scenario = random_scenario(first_seed + index, fault)
        job = simulate(scenario)
        with tempfile.TemporaryDirectory() as folder:
            job.write(Path(folder))
            found = diagnose(folder).to_dict()
        slow = [one["rank"] for one in found["slow_ranks"]]
        named = set(slow + (found["hang"]["culprits"] if found["hang"] else []))
        if fault == "none":
            correct = not (found["hang"] or slow or found["slow_suspects"])
        else:
            correct = named == {job.culprit} and bool(found["hang"]) == (fault != "slow")
        runs[fault] += 1
        right[fault] += correct
        blamed[fault] += bool(named - {job.culprit})
        truth = {"tp": scenario.tp, "pp": scenario.pp, "dp": scenario.dp}
        layouts[
            {True: "right", False: "wrong"}[found["layout"] == truth] if found["layout"] else "none"
        ] += 1
        if correct and fault == "slow":
            costs.append(abs(found["slow_ranks"][0]["lost_s"] / job.lost_s - 1))
        if not correct:
            print(
                f"seed {scenario.seed}, {fault} {job.culprit}, {truth}: {found['verdict']}",
                flush=True,
            )
    for fault in runs:
        print(
            f"{fault}: right in {right[fault]} of {runs[fault]}; "
            f"a healthy rank named in {blamed[fault]}"
        )
    found_alone = sum(right.values()) - right["none"]
    print(f"the culprit alone: {found_alone / count:.1%} (target 95 %)")
    print(f"alarms on healthy jobs: {1 - right['none'] / count:.1%} (target 1 %)")
    print(f"layouts inferred: {dict(layouts)}")
    print(f"median error of a slow rank's cost: {statistics.median(costs):.0%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
