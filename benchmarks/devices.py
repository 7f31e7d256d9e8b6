"""Jobs on simulated GPUs with a known cause: how close are the figures, and who is named?

The real recorder and analysis run over the simulated device of the tests. Each case runs with the
host in step and four steps ahead, and with default and timed collectives. Usage: [SEEDS].
"""

from __future__ import annotations

import itertools
import sys
from pathlib import Path

from common import judge

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.gpu.ground_truth import CASES, examine


def main(seeds: int = 1) -> int:
    outcomes, alarms = [], 0
    grid = itertools.product(range(seeds), CASES.items(), (0, 4), (True, "timed"))
    for seed, (name, case), ahead, collectives in grid:
        found = examine(case, ahead=ahead, collectives=collectives, seed=seed)
        outcomes.append(found)
        alarms += case.kind is None and bool(found.kinds or "no slow rank" not in found.verdict)
        cost = "/".join(f"{error:.1%}" for error in found.cost_errors) or "-"
        busbw = "-" if found.busbw_error is None else f"{found.busbw_error:.1%}"
        print(
            f"{name}, {ahead} ahead, {'timed' if collectives == 'timed' else 'default'}: step "
            f"{found.step_error:.2%}, exposed {found.exposed_error:.1%}, bandwidth {busbw}, cost "
            f"{cost}, {'right' if found.ranks_right else 'WRONG'} ranks, {found.kinds}",
            flush=True,
        )
    errors = {
        "step time": ([one.step_error for one in outcomes], 1),
        "exposed communication": ([one.exposed_error for one in outcomes], 10),
        "bus bandwidth": ([one.busbw_error or 0 for one in outcomes], 10),
        "a cause's cost": ([error for one in outcomes for error in one.cost_errors], 10),
    }
    print(f"{len(outcomes)} simulated jobs")
    met = [
        judge(f"Largest error of {name}, %", 100 * max(values), most=most)
        for name, (values, most) in errors.items()
    ]
    right = 100 * sum(one.ranks_right for one in outcomes) / len(outcomes)
    met.append(judge("Exactly the right ranks, %", right, least=95))
    met.append(judge("Alarms on healthy jobs", alarms, most=0))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
