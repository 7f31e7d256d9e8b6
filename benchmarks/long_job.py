"""A rank's memory over a million real steps, and how fast its spool grows.

The real steps are nearly empty, with a collective in every tenth. The day is a synthetic spool.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path

from common import judge, measure

STEPS, EPOCHS = 1_000_000, 10
DAY_S, STEP_S = 86_400, 0.05


def rank_main() -> None:
    import resource

    import torch
    import torch.distributed as dist

    from scalability_profiling import Recorder

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor, peaks_mib = torch.ones(16), []
    with Recorder("long-job", strategy="ddp") as recorder:
        for _ in recorder.epochs(EPOCHS):
            for step in recorder.steps(range(STEPS // EPOCHS)):
                tensor.add_(1)
                if step % 10 == 0:
                    dist.all_reduce(tensor)
            peaks_mib.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(json.dumps(peaks_mib))


def spool_bytes(spool: Path) -> int:
    return sum(path.stat().st_size for path in spool.glob("*/*.spool"))


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SCALABILITY_SPOOL=folder, SCALABILITY_PUBLISH="0")
        peaks_mib = json.loads(measure([sys.executable, __file__, "rank"], Path(folder)).output)
        step_bytes = spool_bytes(Path(folder)) / STEPS
    print("Peak MiB after each 100,000 steps:", *(f"{peak:.0f}" for peak in peaks_mib))

    from synthetic import SyntheticJob, spool_of

    day = spool_of(SyntheticJob(1, round(DAY_S / STEP_S), step_s=STEP_S))
    # A second of such steps waits in memory, so the level is reached only after a few of them.
    added_mib = peaks_mib[-1] - peaks_mib[EPOCHS // 2 - 1]
    return all(
        [
            judge("MiB added by the second half", added_mib, most=8),
            judge("Spool bytes per step", step_bytes, most=64),
            judge("Spool MB per rank in a day of 50 ms steps", spool_bytes(day) / 1e6, most=150),
        ]
    )


if __name__ == "__main__":
    sys.exit(rank_main() if sys.argv[1:] == ["rank"] else not main())
