"""How close `search_layouts` comes to the best layout with a quarter of the jobs.

It is replayed on the Ultra-Scale Playbook's runs, and on made-up clusters with other keys.
"""

from __future__ import annotations

import csv
import sys
from statistics import fmean

from common import ROOT, SHARED, judge

from scalability_report import search_layouts

sys.path.insert(0, str(ROOT))
from tests.support.cost_model import make_cluster, replay

KEYS = ("dp", "tp", "pp", "zero", "micro_batch", "grad_acc")
SHUFFLES, MADE_UP_CLUSTERS = 3, 20
NEAR_BEST = 0.97

Cluster = dict[int, list[tuple[dict[str, int], float | None]]]


def playbook(model: str, keys: tuple[str, ...]) -> Cluster:
    """A layout with several rows is one candidate, with the mean of those that ran."""
    runs: dict[tuple[int, ...], list[float]] = {}
    with (SHARED / "data" / "gpu-runs" / "ultrascale.csv").open() as file:
        for row in csv.DictReader(file):
            if row["model"] == model:
                speeds = runs.setdefault(tuple(int(row[key]) for key in ("gpus", *keys)), [])
                speeds += [float(row["tokens_per_s"])] if row["status"] == "ok" else []
    cluster: Cluster = {}
    for (size, *values), speeds in runs.items():
        layout = dict(zip(keys, values, strict=True))
        cluster.setdefault(size, []).append((layout, fmean(speeds) if speeds else None))
    return cluster


def score(name: str, clusters: list[Cluster], shuffles: int) -> bool:
    """Judge the worst of the shuffles."""
    spent, near, worst = 0.0, 1.0, 1.0
    for seed in range(shuffles):
        shares: list[float] = []
        for cluster in clusters:
            tries, found = replay(search_layouts, cluster, seed)
            spent = max(spent, len(tries) / sum(map(len, cluster.values())))
            shares += found.values()
        near, worst = min(near, fmean(share >= NEAR_BEST for share in shares)), min(worst, *shares)
    print(f"{name}: {len(shares)} sizes, the worst at {100 * worst:.1f} % of its best")
    cheap = judge("  Jobs run, %", 100 * spent, most=25)
    return judge("  Sizes within 3 % of the best, %", 100 * near, least=85) and cheap


def main() -> int:
    models = ("1B", "8B")
    met = [
        score("Playbook", [playbook(model, KEYS) for model in models], SHUFFLES),
        score("Playbook without dp and grad_acc", [playbook(m, KEYS[1:-1]) for m in models], 1),
        score("Made-up clusters", [make_cluster(seed) for seed in range(MADE_UP_CLUSTERS)], 1),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
