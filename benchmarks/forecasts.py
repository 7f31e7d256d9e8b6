"""Back-test the forecasts: hide a series' largest sizes, and predict them from the others.

    python benchmarks/forecasts.py [TABLE.csv ...]

A table has the columns strategy, world_size and epoch_time_s.
"""

from __future__ import annotations

import csv
import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median

from common import SHARED, judge

from scalability_report.analysis.extrapolation import Costs, extrapolate

SERIES_PER_FAMILY = 200

#: The overhead at x = size / largest size, which reaches 1 at the largest.
FAMILIES: dict[str, Callable[[float, random.Random], float]] = {
    "Amdahl": lambda x, _: x,
    "logarithmic": lambda x, _: math.log2(64 * x) / 6,
    "square root": lambda x, _: math.sqrt(x),
    "Amdahl and tree": lambda x, _: x * (1 + math.log2(64 * x)) / 7,
    "turning upward": lambda x, _: 0.5 * x + 0.5 * x * x,
    "turning up sharply": lambda x, _: x * x,
    "jump at a node's edge": lambda x, r: 0.4 * x + 0.6 * (x > r.choice([1 / 16, 1 / 8, 1 / 4])),
    "superlinear, then Amdahl": lambda x, _: 0.5 * x + 0.02 / math.sqrt(x),
}


def synthetic(family: str) -> Iterator[Costs]:
    """Four to seven sizes, with an efficiency of 30 to 95 % at the last and up to 3 % of noise."""
    chance = random.Random(family)
    for index in range(SERIES_PER_FAMILY):
        sizes = [2**n for n in range(chance.randint(4, 7))]
        overhead, noise = 1 / chance.uniform(0.3, 0.95) - 1, chance.uniform(0, 0.03)
        shapes = [FAMILIES[family](size / sizes[-1], random.Random(index)) for size in sizes]
        yield [
            (size, (1 + overhead * shape) * chance.lognormvariate(0, noise))
            for size, shape in zip(sizes, shapes, strict=True)
        ]


def rows(path: Path) -> list[dict[str, str]]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


def from_table(path: Path) -> list[Costs]:
    series = defaultdict(list)
    for row in rows(path):
        size = int(row["world_size"])
        series[row["strategy"]].append((size, size * float(row["epoch_time_s"])))
    return [sorted(costs) for costs in series.values()]


def published() -> list[Costs]:
    return [
        [
            (int(size), int(size) / float(rate))
            for size, rate in zip(row["gpus"].split(), row["throughput"].split(), strict=True)
        ]
        for row in rows(Path(__file__).with_name("published_scaling.csv"))
    ]


def score(name: str, series: list[Costs], hidden: int = 1) -> tuple[float, float, float]:
    """The mean error, the share of intervals that held, and their median upper reach, in %."""
    errors, plain, held, reaches = [], [], [], []
    for costs in series:
        seen, (size, truth) = costs[:-hidden], costs[-1]
        estimate = extrapolate(seen, size)
        (p0, c0), (p1, c1) = seen[-2:]
        errors.append(abs(estimate.cost / truth - 1))
        plain.append(abs((c1 + (c1 - c0) * (size - p1) / (p1 - p0)) / truth - 1))
        held.append(estimate.low <= truth <= estimate.high)
        reaches.append(estimate.high / estimate.cost - 1)
    narrow = fmean(reach <= 0.2 for reach in reaches)
    print(
        f"{name:38}{len(series):7}{fmean(errors):8.1%}{fmean(plain):9.1%}{fmean(held):7.0%}"
        f"{median(reaches):8.0%}{narrow:9.0%}"
    )
    return 100 * fmean(errors), 100 * fmean(held), 100 * median(reaches)


def main() -> int:
    paths = [Path(a) for a in sys.argv[1:]] or sorted((SHARED / "data" / "tables").glob("*.csv"))
    real = {"published": published(), **{path.name: from_table(path) for path in paths}}
    made = {f"synthetic: {family}": list(synthetic(family)) for family in FAMILIES}
    made["synthetic: all"] = [costs for series in made.values() for costs in series]
    head = f"{'series':>7}{'error':>8}{'a + b/p':>9}{'held':>7}{'reach':>8}{'≤ 20 %':>9}"
    print(f"{'One doubling':38}{head}")
    scores = {name: score(name, series) for name, series in {**real, **made}.items()}
    print(f"\n{'Two doublings':38}{head}")
    for name, series in {**real, "synthetic: all": made["synthetic: all"]}.items():
        score(name, series, hidden=2)
    print("\na + b/p is the error of that curve through the last two sizes.")
    error, held, reach = scores["published"]
    verdicts = [
        judge("Mean error on published series, %", error, most=5),
        judge("Intervals that held, %", held, least=90),
        judge("Median reach of an interval, %", reach, most=20),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
