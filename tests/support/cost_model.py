"""A made-up cluster's throughput for each layout, to try searches on. Its keys are not ours."""

import itertools
import random

GLOBAL_BATCH = 512


def make_cluster(seed, sizes=(8, 16, 32, 64, 128, 256)):
    """Return each size's pairs of a layout and its throughput, which is None if it does not fit."""
    rng = random.Random(seed)
    weights, activations = rng.uniform(20, 400), rng.uniform(5, 40)
    network, tensor_cost, launch = rng.uniform(1, 30), rng.uniform(0.02, 0.15), rng.uniform(0.1, 1)
    grid = list(itertools.product([1, 2, 4, 8], [1, 2, 4, 8], [1, 2, 4, 8], ["none", "full"]))
    cluster = {size: [] for size in sizes}
    for size, (tensor, stages, chunk, recompute) in itertools.product(sizes, grid):
        replicas = size // (tensor * stages)
        if not replicas or GLOBAL_BATCH % (replicas * chunk):
            continue
        passes = GLOBAL_BATCH // (replicas * chunk)
        kept, redone = (0.2, 1.33) if recompute == "full" else (1, 1)
        memory = weights / (tensor * stages) + kept * activations * chunk / tensor
        one_pass = (chunk / tensor * redone * (1 + tensor_cost * (tensor - 1)) + launch) / stages
        time = (passes + stages - 1) * one_pass + network * (1 - 1 / replicas) / (tensor * stages)
        runs = memory < 80 and rng.random() > 0.03  # A few jobs crash by chance.
        layout = {"tensor": tensor, "stages": stages, "chunk": chunk, "recompute": recompute}
        cluster[size].append((layout, rng.gauss(1, 0.01) * GLOBAL_BATCH / time if runs else None))
    return cluster


def replay(search, cluster, seed, budget=0.25):
    """Search shuffled layouts. Returns the tries, and each size's result as a share of its best."""
    rng, tries = random.Random(seed), []
    speeds = {(size, *one.items()): speed for size in cluster for one, speed in cluster[size]}

    def measure(size, layout):
        tries.append((size, *layout.items()))
        return speeds[tries[-1]]

    candidates = {
        size: rng.sample([layout for layout, _ in cluster[size]], len(cluster[size]))
        for size in rng.sample(list(cluster), len(cluster))
    }
    found = search(candidates, measure, budget)
    best = {size: max(speed or 0 for _, speed in pairs) for size, pairs in cluster.items()}
    return tries, {
        size: speeds[(size, *layout.items())] / best[size] if layout else 0
        for size, layout in found.items()
        if best[size]
    }
