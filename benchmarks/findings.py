"""Real gloo jobs with one injected cause each: is it the top finding, and is its cost right?

The true cost is the epoch time less that of the same job without the cause. Usage: [SIZE ...].
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path

from common import judge, measure, torchrun

from scalability_report import Study

JOB = Path(__file__).parents[1] / "tests" / "jobs" / "causes.py"
#: Each with the finding's kind and detail.
CAUSES = {
    "slow_compute": ("straggler", "compute"),
    "slow_input": ("straggler", "input"),
    "data_loading": ("data_loading", None),
    "small_messages": ("communication", "small_messages"),
    "bandwidth": ("communication", "bandwidth"),
    "checkpoint": ("serial", "alone"),
    "periodic_checkpoint": ("serial", "alone"),
    "all_validate": ("serial", "once"),
    "oversubscribed": ("oversubscribed", "cores"),
}
STRENGTHS = (0.5, 0, 1.5)
#: Where ranks leave gloo's threads no core, even a tiny all-reduce takes up to 10 ms, with or
#: without the recorder. A job with much shorter steps is then bound by communication, not healthy.
STEP_S = 0.1


def main(sizes: list[int]) -> int:
    right, errors, alarms = [], [], []
    for size in sizes:
        # Removing oversubscription takes a core for each rank.
        causes = [
            c for c in CAUSES if c != "oversubscribed" or size <= len(os.sched_getaffinity(0))
        ]
        cases = [(f"{cause}-{s}", cause, s) for cause in causes for s in STRENGTHS]
        with tempfile.TemporaryDirectory() as spool:
            os.environ.update(SCALABILITY_SPOOL=spool, SCALABILITY_PUBLISH="0", OMP_NUM_THREADS="1")
            measure([*torchrun(size), JOB, json.dumps([[*case, STEP_S] for case in cases])])
            studies = {name: Study.from_spool(spool, experiment=name) for name, _, _ in cases}
        for name, cause, strength in cases:
            found = studies[name].findings().to_dict("records")
            if not strength:
                alarms.append(bool(found))
                print(f"{size} ranks, {name}:", [f["kind"] for f in found] or "no alarm")
                continue
            with_s, without_s = (studies[n].summary().epoch_time_s[0] for n in (name, f"{cause}-0"))
            top = found[0] if found else {"kind": None, "detail": None, "cost_s": 0}
            kind, detail = CAUSES[cause]
            right.append(top["kind"] == kind and detail in (None, top["detail"]))
            errors.append(abs(top["cost_s"] / (with_s - without_s) - 1))
            print(
                f"{size} ranks, {name}: {top['kind']} ({top['detail']}), {top['cost_s']:.3f} s "
                f"against {with_s - without_s:.3f} s"
            )
    print(f"{len(right)} jobs with a cause, {len(alarms)} without")
    met = [
        judge("Top finding right, %", 100 * sum(right) / len(right), least=95),
        judge("Cost within 20 %, %", 100 * sum(e <= 0.2 for e in errors) / len(errors), least=95),
        judge("Alarms on healthy jobs", sum(alarms), most=0),
    ]
    print(f"Cost error: median {sorted(errors)[len(errors) // 2]:.0%}, largest {max(errors):.0%}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main([int(size) for size in sys.argv[1:]] or [2, 4]))
