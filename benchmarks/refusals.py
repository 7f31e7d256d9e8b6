"""How soon input that is far past a limit is refused, beside `import pandas`. It is synthetic."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import SCALABILITY, judge, measure, typical

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.absurd import ABSURD

ROUNDS = 3


def main() -> bool:
    costs = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, (words, name, content) in ABSURD.items():
            Path(folder, name).write_text(content())
            command = [*SCALABILITY, *words.split(), name]
            costs[kind] = typical([measure(command, Path(folder), 2) for _ in range(ROUNDS)])
    pandas = typical([measure([sys.executable, "-c", "import pandas"]) for _ in range(ROUNDS)])
    for kind, cost in costs.items():
        times = cost.wall_s / pandas.wall_s
        print(f"{kind:18}{cost.wall_s:6.2f} s, {times:.1f} times pandas{cost.peak_mib:6.0f} MiB")
    quick = judge("The slowest refusal, in s", max(c.wall_s for c in costs.values()), most=2)
    small = judge("The largest, in MiB", max(c.peak_mib for c in costs.values()), most=953)
    return quick and small


if __name__ == "__main__":
    sys.exit(not main())
