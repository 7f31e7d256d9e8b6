"""What to simulate: a synthetic job, its noise, its logger and its fault."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

import numpy as np

FAULTS = ("none", "slow", "hang", "mismatch", "killed")
RANKS_PER_HOST = 8


@dataclass(frozen=True)
class Scenario:
    tp: int = 2
    pp: int = 2
    dp: int = 2
    steps: int = 20
    seed: int = 0
    fault: str = "none"

    #: The rank that the fault strikes.
    rank: int = 0
    #: What slows or stops: "gpu" or "host". By default a GPU slows and a host stops.
    part: str | None = None
    slow_factor: float = 2.0
    #: Where the fault begins and a slowdown ends, as shares of the steps.
    fault_from: float = 0.4
    fault_until: float = 0.8
    #: What differs in a mismatch: "size" or "operation".
    mismatch: str = "size"

    #: Per step, raised to `pp` if fewer.
    microbatches: int = 4
    #: Per stage. Each makes two TP calls forward and two backward.
    layers: int = 4
    buckets: int = 4
    #: Gradient buckets are reduced during the last backward pass, not after it.
    overlap: bool = True
    #: The GPU's work between two TP calls, as the mean of forward and backward.
    compute_s: float = 0.002
    #: The host's time to enqueue work, over the GPU's time to do it.
    host_share: float = 0.6
    optimizer_s: float = 0.03
    #: The last stage's extra work, as a share of its layers'.
    last_stage_extra: float = 0.15
    #: How many calls, with the kernels between them, a host can be ahead of its GPU.
    queue_calls: int = 48
    #: Megatron's timers, which put a barrier around each part of a step.
    timer_barriers: bool = False

    startup_s: float = 30.0
    #: The most by which healthy GPUs, and healthy hosts, differ in speed for the whole run.
    bias: float = 0.01
    #: How much slower the hosts at `rank`'s TP position are in every stage, fault or no fault.
    position_bias: float = 0.0
    #: The relative deviation of a host's work per call. A GPU's is a third of it.
    jitter: float = 0.04
    #: Pauses of 20 to 90 ms, on average over the whole run.
    hiccups_per_rank: float = 0.2
    #: Each host's clock is off by up to this much, either way.
    clock_offset_s: float = 0.0

    #: The most ring-buffer gaps in one file.
    gaps: int = 2
    #: How many healthy ranks' files end a line short.
    short_files: int = 1
    group_hash: bool = False
    #: Characters after which a line is cut.
    line_limit: int | None = None
    #: The build that writes `ncclAllReduce` and counts per stream from 1.
    nccl_names: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (
            ("fault", FAULTS),
            ("part", (None, "gpu", "host")),
            ("mismatch", ("size", "operation")),
            ("rank", range(self.ranks)),
        ):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be in {allowed}, not {getattr(self, name)!r}")

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def stage_size(self) -> int:
        return self.tp * self.dp

    @property
    def faulty_part(self) -> str:
        return self.part or ("gpu" if self.fault == "slow" else "host")

    def generator(self, purpose: str, index: int = 0) -> np.random.Generator:
        """Draws are kept apart by purpose, so that a fault changes none of the noise."""
        return np.random.default_rng([self.seed, index, *purpose.encode()])


def random_scenario(seed: int, fault: str) -> Scenario:
    """8 to 512 ranks. A seed gives the same job whatever the fault."""
    draw = random.Random(seed)

    def log_uniform(low: float, high: float) -> float:
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    wanted = log_uniform(8, 512)
    tp, pp = draw.choice([(t, p) for t in (1, 2, 4, 8) for p in (1, 2, 4, 8) if t * p <= wanted])
    dp = round(wanted / (tp * pp))
    ranks = tp * pp * dp
    steps = draw.randint(20, 40)
    lines_per_step = draw.uniform(1800, 3500) / steps
    microbatches = max(pp, draw.choice((2, 4, 6, 8)))
    buckets = draw.randint(2, 8) if tp > 1 else draw.randint(16, 40)
    layers = max(1, round(((lines_per_step - 10) / microbatches - 4) / 4))
    compute_s = log_uniform(0.001, 0.008)
    host_share, slow_factor = draw.uniform(0.3, 1.0), draw.uniform(1.3, 3.0)
    # A slowed host that still keeps ahead of its GPU is no fault.
    host_is_slow = draw.random() < 0.35 and host_share * slow_factor >= 1.3
    length = min(1.0, draw.uniform(0.2, 1.1))
    slow_from, stop_at = draw.uniform(0, 1 - length), draw.uniform(0.06, 0.94)
    return Scenario(
        tp=tp,
        pp=pp,
        dp=dp,
        steps=steps,
        seed=seed,
        fault=fault,
        rank=draw.randrange(ranks),
        part="host" if host_is_slow else None,
        slow_factor=slow_factor,
        fault_from=slow_from if fault == "slow" else stop_at,
        fault_until=slow_from + length,
        mismatch=draw.choice(("size", "operation")),
        microbatches=microbatches,
        layers=layers,
        buckets=buckets,
        overlap=draw.random() < 0.6,
        compute_s=compute_s,
        host_share=host_share,
        optimizer_s=draw.uniform(0.05, 0.25) * microbatches * layers * 4 * compute_s,
        last_stage_extra=draw.uniform(0.05, 0.3),
        queue_calls=draw.randint(16, 64),
        timer_barriers=draw.random() < 0.4,
        startup_s=draw.uniform(20, 40),
        bias=draw.uniform(0.002, 0.02),
        jitter=draw.uniform(0.02, 0.08),
        # With a pause somewhere in every step, a large job would lose nothing to a slow rank.
        hiccups_per_rank=min(draw.uniform(0.05, 0.5), 0.5 * steps / ranks),
        clock_offset_s=draw.choice((0.0, log_uniform(0.0005, 0.05), log_uniform(0.05, 300))),
        gaps=draw.choice((0, 1, 2, 2)),
        short_files=draw.choice((0, 1, draw.randint(1, ranks // 8))),
    )


def like_the_real_log(seed: int, slow: bool) -> Scenario:
    """Tuned to the figures of a real 8-rank Megatron job, with one GPU slowed or none."""
    draw = random.Random(seed)
    start = draw.randint(8, 24) / 40
    return Scenario(
        tp=2,
        pp=4,
        dp=1,
        steps=40,
        seed=seed,
        fault="slow" if slow else "none",
        rank=draw.randrange(8),
        slow_factor=2.45,
        fault_from=start,
        fault_until=start + 0.25,
        microbatches=16,
        layers=6,
        buckets=2,
        overlap=False,
        compute_s=0.001,
        host_share=0.8,
        optimizer_s=0.28,
        last_stage_extra=0.1,
        timer_barriers=True,
        startup_s=35.0,
        bias=0.0005,
        position_bias=0.014,
        jitter=0.04,
        hiccups_per_rank=0.1,
        gaps=3,
    )


def sized_scenario(ranks: int, lines_per_rank: int, seed: int = 0) -> Scenario:
    """A job with a slow rank and about this many lines in each file, for benchmarks."""
    tp = math.gcd(ranks, 8 if ranks >= 64 else 2)
    pp = math.gcd(ranks // tp, 8 if ranks >= 256 else 4)
    if tp == 1:
        raise ValueError("ranks must be even, since most lines are TP calls")
    microbatches, layers = 8, 4
    lines_per_step = microbatches * (4 * layers + 4) + 9
    return Scenario(
        tp=tp,
        pp=pp,
        dp=ranks // (tp * pp),
        steps=max(3, round(lines_per_rank / lines_per_step)),
        seed=seed,
        fault="slow",
        rank=random.Random(seed).randrange(ranks),
        microbatches=microbatches,
        layers=layers,
        clock_offset_s=0.005,
        gaps=0,
    )
