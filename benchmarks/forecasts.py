"""Back-test the forecasts: hide a series' largest sizes, and predict them from the others.

    python benchmarks/forecasts.py [TABLE.csv ...]

A table has the columns strategy, world_size and epoch_time_s.

The Ultra-Scale Playbook's layouts are read and forecast as a report does it. The settings were
chosen on its 1B model, so the targets are judged on its 8B model.
"""

from __future__ import annotations

import csv
import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

from common import SHARED, judge

from scalability_report import Study
from scalability_report.analysis.cost_curves import Costs
from scalability_report.analysis.extrapolation import MANY_GPUS, extrapolate
from scalability_report.analysis.forecast import Forecast, forecast_series
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Series

SERIES_PER_FAMILY = 200
CALIBRATED, JUDGED = "1B", "8B"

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


@dataclass(frozen=True)
class Doubling:
    """A measured size that was hidden, and its forecast from the two or more sizes before it."""

    model: str
    forecast: Forecast
    #: The same forecast without the layouts, which leaves the curves.
    by_curves: Forecast
    time_s: float
    #: Whether the hidden run was slower than a smaller one.
    is_slower: bool


def analysed(name: str) -> Results:
    return Study.from_csv(SHARED / "data" / "gpu-runs" / name)._results


def without_layouts(series: Series) -> Series:
    points = []
    for point in series.points:
        first = point.runs[0]
        run = replace(first.run, facts=replace(first.run.facts, layout=None))
        points.append(replace(point, runs=(replace(first, run=run), *point.runs[1:])))
    return replace(series, baseline=points[0], points=tuple(points))


def doublings(all_series: Iterable[Series]) -> list[Doubling]:
    found = []
    for series in all_series:
        for count, hidden in enumerate(series.points[2:], start=2):
            seen = replace(series, points=series.points[:count])
            if hidden.world_size != 2 * seen.points[-1].world_size:
                continue
            (forecast,), _ = forecast_series(seen, [hidden.world_size])
            (by_curves,), _ = forecast_series(without_layouts(seen), [hidden.world_size])
            is_slower = any(hidden.speedup < point.speedup for point in seen.points)
            model = hidden.runs[0].run.workload
            found.append(Doubling(model, forecast, by_curves, hidden.time_s, is_slower))
    return found


def accuracy(pairs: list[tuple[Forecast, float]]) -> tuple[float, float, float]:
    """The median error and the intervals that held, in %, and the median of high over low."""
    return (
        100 * median(abs(forecast.time_s / time_s - 1) for forecast, time_s in pairs),
        100 * fmean(forecast.low_s <= time_s <= forecast.high_s for forecast, time_s in pairs),
        median(forecast.high_s / forecast.low_s for forecast, _ in pairs),
    )


def score_doublings(name: str, cases: list[Doubling]) -> tuple[float, float, float]:
    """Print the accuracy of the forecasts beside that of curves alone, and return the first."""
    ours = accuracy([(case.forecast, case.time_s) for case in cases])
    curves = accuracy([(case.by_curves, case.time_s) for case in cases])
    columns = "".join(f"{a:8.1f}%{b:6.0f}%{c:10.2f}" for a, b, c in (ours, curves))
    print(f"{name:44}{len(cases):6}{columns}")
    return ours


def judge_layouts() -> bool:
    playbook = analysed("ultrascale.csv")
    cases = doublings(playbook.measured)
    print(f"\n{'':50}{'as reported':>26}{'by curves alone':>26}")
    print(f"{'One doubling of a layout':44}{'cases':>6}" + 2 * "   median   held  high/low")
    scores = {}
    for many, sizes in ((False, f"to at most {MANY_GPUS} GPUs"), (True, "to more GPUs")):
        same = [case for case in cases if (case.forecast.world_size > MANY_GPUS) == many]
        kept = [case for case in same if not case.is_slower]
        for model, role in ((CALIBRATED, "calibrated"), (JUDGED, "judged")):
            own = [case for case in kept if case.model == model]
            scores[model, many] = score_doublings(f"{model} ({role}), {sizes}", own)
        score_doublings(f"Both, {sizes}", kept)
        score_doublings(f"  with the {len(same) - len(kept)} slower than a smaller run", same)
    best = doublings(one.series for one in playbook.best_layouts)
    score_doublings("Best layouts of both, none left out", best)
    score_doublings("LLM Foundry, none left out", doublings(analysed("llm-foundry.csv").measured))
    print()
    (error, held, ratio), (_, held_beyond, _) = scores[JUDGED, False], scores[JUDGED, True]
    verdicts = [
        judge(f"{JUDGED}, to at most {MANY_GPUS} GPUs: median error, %", error, most=3.5),
        judge("  Intervals that held, %", held, least=88),
        judge("  Median ratio of high to low", ratio, most=1.4),
        judge(f"{JUDGED}, to more GPUs: intervals that held, %", held_beyond, least=88),
    ]
    return all(verdicts)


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
        judge_layouts(),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
