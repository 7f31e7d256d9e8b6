"""The calls that a pipeline stage makes, in Megatron's order, and the work between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tests.support.simulator.scenario import Scenario

#: WORLD, STATUS and TIMERS all hold every rank.
GROUPS = ("tensor", "pipeline", "data", "embedding", "model", "world", "status", "timers")
TENSOR, PIPELINE, DATA, EMBEDDING, MODEL, WORLD, STATUS, TIMERS = GROUPS

ACTIVATION = 2_097_152
TOKENS = 2048
SCALAR = ("all_reduce", 1)
SEND, RECV = ("send", ACTIVATION), ("recv", ACTIVATION)
LATENCY_S = 3e-5


@dataclass(frozen=True, slots=True)
class Call:
    """Some work, then one collective or one batch of sends and receives."""

    #: None where there is only the work.
    group: str | None
    #: The operation and size of each line that it logs.
    lines: tuple[tuple[str, int], ...]
    #: -1 during start-up.
    step: int
    host_s: float
    gpu_s: float
    transfer_s: float = LATENCY_S
    #: The stage at the other end of a send or receive.
    neighbour: int | None = None
    #: The host waits for its GPU.
    sync_before: bool = False
    sync_after: bool = False
    #: The GPU computes on while it runs, until the next call that is not overlapped but `joins`.
    overlapped: bool = False
    joins: bool = False
    #: Start-up work, as the slowest rank takes it.
    irregular_s: float = 0.0


def stages_of(scenario: Scenario, call: Call, stage: int) -> tuple[int, ...]:
    """The stages that take part in a call."""
    if call.group in (TENSOR, DATA, None):
        return (stage,)
    if call.neighbour is not None:
        return (min(stage, call.neighbour), max(stage, call.neighbour))
    return (0, scenario.pp - 1) if call.group == EMBEDDING else tuple(range(scenario.pp))


def group_size(scenario: Scenario, group: str) -> int:
    tp, pp, dp = scenario.tp, scenario.pp, scenario.dp
    sizes = {TENSOR: tp, PIPELINE: pp, DATA: dp, EMBEDDING: 2, MODEL: tp * pp}
    return sizes.get(group, scenario.ranks)


def program(scenario: Scenario, stage: int) -> list[Call]:
    writer = _Writer(scenario, stage)
    writer.start_up()
    for writer.step in range(scenario.steps):
        writer.forward_and_backward()
        writer.optimize()
    return writer.calls


class _Writer:
    def __init__(self, scenario: Scenario, stage: int) -> None:
        self.job, self.stage = scenario, stage
        self.first, self.last = stage == 0, stage == scenario.pp - 1
        self.calls: list[Call] = []
        self.step = -1
        self.host_s = self.gpu_s = 0.0
        self.compute_s = scenario.compute_s * scenario.generator("stage", stage).uniform(0.97, 1.03)
        self.head_s = scenario.last_stage_extra * scenario.layers * 4 * self.compute_s
        self.compiled = False

    def work(self, gpu_s: float, host_s: float | None = None) -> None:
        self.gpu_s += gpu_s
        self.host_s += gpu_s * self.job.host_share if host_s is None else host_s

    def call(self, group: str | None, *lines: tuple[str, int], **how: Any) -> None:
        self.calls.append(Call(group, lines, self.step, self.host_s + 4e-5, self.gpu_s, **how))
        self.host_s = self.gpu_s = 0.0

    def tensor_call(self, line: tuple[str, int], **how: Any) -> None:
        if self.job.tp > 1:
            self.call(TENSOR, line, **how)
        else:
            self.call(None, **how)

    def barrier(self) -> None:
        if self.job.timer_barriers:
            self.call(WORLD, SCALAR, sync_after=True)

    def start_up(self) -> None:
        """Every stage draws the same phases: data sets, kernels to build, a checkpoint."""
        draw = self.job.generator("phases")
        shares = draw.dirichlet([0.5] * int(draw.integers(12, 24)))
        self.call(WORLD, SCALAR, sync_after=True, irregular_s=1.0)
        for share in shares:
            group, line = (
                *[(WORLD, SCALAR)] * 3,
                (WORLD, ("broadcast", 24)),
                (DATA, SCALAR),
                (TIMERS, ("all_gather", 8)),
            )[draw.integers(6)]
            self.call(group, line, sync_after=True, irregular_s=0.9 * share * self.job.startup_s)
        self.reduce_embedding()
        self.call(WORLD, SCALAR, sync_after=True)

    def exchange(self, direction: int, *lines: tuple[str, int]) -> None:
        neighbour = self.stage + direction
        if 0 <= neighbour < self.job.pp:
            transfer_s = 0.2 * self.job.compute_s
            self.call(PIPELINE, *lines, neighbour=neighbour, transfer_s=transfer_s, sync_after=True)

    def forward_and_backward(self) -> None:
        """The 1F1B schedule."""
        count = max(self.job.microbatches, self.job.pp)
        warm_up = self.job.pp - 1 - self.stage
        self.barrier()
        for _ in range(warm_up):
            self.exchange(-1, RECV)
            self.forward()
            self.exchange(+1, SEND)
        self.exchange(-1, RECV)
        for left in reversed(range(count - warm_up)):
            self.forward()
            self.exchange(+1, SEND, RECV)
            self.backward(final=not left and not warm_up)
            self.exchange(-1, *((SEND, RECV) if left else (SEND,)))
        for left in reversed(range(warm_up)):
            self.exchange(+1, RECV)
            self.backward(final=not left)
            self.exchange(-1, SEND)
        self.barrier()
        if not self.job.overlap:
            for bucket in range(self.job.buckets):
                self.reduce_bucket(bucket)

    def forward(self) -> None:
        if not self.compiled:
            self.call(None, irregular_s=0.1 * self.job.startup_s / self.job.pp)
            self.compiled = True
        if self.first or self.last:
            self.work(0, 0.3 * self.compute_s)
            self.tensor_call(("broadcast", 8 * TOKENS), sync_after=True)
        for _ in range(2 * self.job.layers):
            self.half_layer(0.75)
        # What follows the last TP call is why a slow GPU's sends leave later than its peers'.
        self.work(0.25 * self.compute_s)
        if self.last:
            self.work(self.head_s / 3)
            # Megatron's cross entropy makes these calls even on a group of one.
            for _ in range(3):
                self.call(TENSOR, ("all_reduce", TOKENS))

    def backward(self, final: bool) -> None:
        if self.last:
            self.work(2 * self.head_s / 3)
        parts, buckets = 2 * self.job.layers, self.job.buckets
        for part in range(parts):
            ready = range(part * buckets // parts, (part + 1) * buckets // parts)
            if not (final and self.job.overlap and ready):
                self.half_layer(1.25)
                continue
            share = 1.25 / (len(ready) + 1)
            self.half_layer(share)
            for bucket in ready:
                self.work(share * self.compute_s)
                self.reduce_bucket(bucket)
        self.work(0.5 * self.compute_s)

    def half_layer(self, share: float) -> None:
        self.work(share * self.compute_s)
        self.tensor_call(("all_reduce", ACTIVATION), transfer_s=0.1 * self.job.compute_s)

    def reduce_bucket(self, bucket: int) -> None:
        job = self.job
        size = 40_000_000 + 4096 * (bucket % 3)
        if bucket == job.buckets - 1 and (self.first or self.last):
            size += 11_511_296 + 2048 * self.last
        transfer_s = 2 * job.layers * job.compute_s / job.buckets * (1 - 1 / job.dp)
        self.call(DATA, ("all_reduce", size), transfer_s=transfer_s, overlapped=job.overlap)

    def reduce_embedding(self) -> None:
        if self.job.pp > 1 and (self.first or self.last):
            size = 51_511_296 // self.job.tp
            self.call(EMBEDDING, ("all_reduce", size), transfer_s=self.job.compute_s)

    def optimize(self) -> None:
        """Few, long kernels, between the `.item()` calls of found-inf, the norm and the loss."""
        job = self.job
        self.call(None, joins=True)
        self.reduce_embedding()
        self.barrier()
        self.work(0.15 * job.optimizer_s, 0.02 * job.optimizer_s)
        self.call(MODEL, SCALAR, sync_after=True)
        self.barrier()
        self.work(0.15 * job.optimizer_s, 0.02 * job.optimizer_s)
        self.call(MODEL, SCALAR, sync_before=True, sync_after=True)
        self.barrier()
        self.work(0.7 * job.optimizer_s, 0.06 * job.optimizer_s)
        self.call(WORLD, SCALAR, sync_before=True, sync_after=True)
        self.barrier()
        if self.last:
            self.call(DATA, ("all_reduce", 2), sync_after=True)
        if self.step % 2:
            self.call(TIMERS, ("all_gather", 96), sync_after=True)
        # Without data parallelism, the model-parallel group is the third that holds every rank.
        self.call(STATUS if job.dp > 1 else WORLD, SCALAR, sync_after=True)
