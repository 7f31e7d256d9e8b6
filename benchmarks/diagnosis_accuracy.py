"""How often `diagnose` points to the right rank, and to a wrong one, on synthetic Megatrace logs.

Each scenario of 8 to 512 ranks is written as files and read with no layout given. There are as many
healthy jobs as faulty ones. Usage: [FAULTY_JOBS [MOST_RANKS [FIRST_SEED]]].
"""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from scalability_report import diagnose
from tests.support.simulator import random_scenario, simulate

FAULTS = ("slow", "hang", "slow", "mismatch", "slow", "killed")
ALONE, SUSPECT, NO_VERDICT = "named alone", "among the suspects", "no verdict"
OTHER_SUSPECTS, WRONG = "only others suspected", "a healthy rank named"


def outcome(found: dict[str, Any], culprit: int | None) -> str:
    """Return how a diagnosis compares with the truth. `culprit` is None for a healthy job."""
    hang = found["hang"] or {"culprits": [], "suspects": []}
    named = {*hang["culprits"], *(one["rank"] for one in found["slow_ranks"])}
    suspects = {*hang["suspects"], *found["slow_suspects"]}
    if named:
        return ALONE if named == {culprit} else WRONG
    if culprit in suspects:
        return SUSPECT
    return OTHER_SUSPECTS if suspects or found["hang"] else NO_VERDICT


def main(count: int = 200, most_ranks: int = 512, first_seed: int = 20_000) -> None:
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    layouts, cost_errors = Counter[str](), []
    seeds = (
        s for s in itertools.count(first_seed) if random_scenario(s, "none").ranks <= most_ranks
    )
    faults = [*itertools.islice(itertools.cycle(FAULTS), count), *["none"] * count]
    for fault, seed in zip(faults, seeds, strict=False):
        scenario = random_scenario(seed, fault)
        job = simulate(scenario)
        with tempfile.TemporaryDirectory() as folder:
            job.write(Path(folder))
            found = diagnose(folder).to_dict()
        result = outcome(found, job.culprit)
        outcomes[fault][result] += 1
        truth = {"tp": scenario.tp, "pp": scenario.pp, "dp": scenario.dp}
        if found["layout"]:
            layouts["right" if found["layout"] == truth else "wrong"] += 1
        else:
            layouts["none"] += 1
        if result == ALONE and found["slow_ranks"] and fault == "slow":
            cost_errors.append(abs(found["slow_ranks"][0]["lost_s"] / job.lost_s - 1))
        if result in (WRONG, OTHER_SUSPECTS):
            print(f"seed {seed}, {fault} {job.culprit}, {truth}: {found['verdict']}", flush=True)
    for fault, counts in outcomes.items():
        told = ", ".join(f"{result} in {jobs}" for result, jobs in counts.most_common())
        print(f"{fault}, {counts.total()} jobs: {told}")
    wrong = sum(counts[WRONG] for counts in outcomes.values())
    print(f"{WRONG} in {wrong} of {2 * count} jobs (target 0)")
    print(f"alarms on healthy jobs: {1 - outcomes['none'][NO_VERDICT] / count:.1%} (target 1 %)")
    print(f"layouts inferred: {dict(layouts)}")
    if cost_errors:
        print(f"median error of a slow rank's cost: {statistics.median(cost_errors):.0%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
