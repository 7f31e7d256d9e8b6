"""What `scalability --help` and the training side's import cost, beside `import pandas`.

Each is the CPU time of a whole process, interpreter included, as the median of interleaved rounds.
"""

from __future__ import annotations

import os
import sys
from statistics import median

from common import SCALABILITY, judge, measure

ROUNDS = 11


def main() -> bool:
    # BLAS threads would only inflate pandas's figure.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    ours = "from scalability_profiling import Recorder"
    commands = {
        "import pandas": [sys.executable, "-c", "import pandas"],
        "scalability --help": [*SCALABILITY, "--help"],
        ours: [sys.executable, "-c", ours],
    }
    rounds = [[measure(command).cpu_s for command in commands.values()] for _ in range(ROUNDS)]
    times_s = dict(zip(commands, map(median, zip(*rounds, strict=True)), strict=True))
    for name, time_s in times_s.items():
        print(f"{name:44}{time_s * 1000:5.0f} ms")
    pandas_s = times_s.pop("import pandas")
    met = [
        judge(f"{name}, in % of pandas", 100 * s / pandas_s, most=33.3)
        for name, s in times_s.items()
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
