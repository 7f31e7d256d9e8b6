"""Run the stages' programs on a host clock and a GPU clock per rank.

What never happens does so at infinity, so a hang spreads by the same arithmetic as a delay.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from tests.support.simulator.program import (
    DATA,
    EMBEDDING,
    MODEL,
    PIPELINE,
    TENSOR,
    Call,
    group_size,
    stages_of,
)
from tests.support.simulator.scenario import Scenario

Times = NDArray[np.float64]
WAKE_S = 1.5e-5


@dataclass(frozen=True)
class Timeline:
    """On the true clock."""

    #: For each stage, when the hosts enqueued each call: calls × the stage's ranks.
    enqueued_s: Sequence[Times]
    #: The positions in the culprit's program that the fault strikes.
    struck: range


def run(scenario: Scenario, programs: Sequence[Sequence[Call]]) -> Timeline:
    struck = _struck(scenario, programs[scenario.rank // scenario.stage_size])
    shape = (scenario.dp, scenario.tp)
    enqueued = [np.empty((len(calls), *shape)) for calls in programs]
    stages = [_stage(scenario, s, calls, struck, enqueued[s]) for s, calls in enumerate(programs)]
    ready: deque[tuple[int, Times | None]] = deque((stage, None) for stage in range(scenario.pp))
    waiting: dict[object, dict[int, Times]] = {}
    made: Counter[object] = Counter()
    while ready:
        stage, start = ready.popleft()
        try:
            call, arrival = stages[stage].send(start)
        except StopIteration:
            continue
        members = stages_of(scenario, call, stage)
        made[stage, call.group, members] += 1
        key = (call.group, members, made[stage, call.group, members])
        waiting.setdefault(key, {})[stage] = arrival
        if len(waiting[key]) == len(members):
            start = _last_member(call.group, reduce(np.maximum, waiting.pop(key).values()))
            ready.extend((member, start) for member in members)
    assert not waiting, "the stages' programs do not fit together"
    return Timeline([times.reshape(len(times), -1) for times in enqueued], struck)


def _last_member(group: str | None, arrival: Times) -> Times:
    """`arrival` is DP × TP."""
    if group in (PIPELINE, EMBEDDING, None):
        return arrival
    return arrival.max(axis={TENSOR: 1, MODEL: 1, DATA: 0}.get(group), keepdims=True)


def _stage(
    scenario: Scenario, stage: int, calls: Sequence[Call], struck: range, enqueued: Times
) -> Generator[tuple[Call, Times], Times, None]:
    """Yields its GPUs' arrival at a call that spans stages, and is sent when the call starts."""
    host_work, gpu_work, wake = _work(scenario, stage, calls)
    mismatched = None
    if stage == scenario.rank // scenario.stage_size and struck:
        place = divmod(scenario.rank % scenario.stage_size, scenario.tp)
        work = gpu_work if scenario.faulty_part == "gpu" else host_work
        if scenario.fault == "slow":
            work[(slice(struck.start, struck.stop), *place)] *= scenario.slow_factor
        elif scenario.fault == "mismatch":
            mismatched = struck.start
        else:
            work[(struck.start, *place)] = np.inf
    # The queue holds kernels, so a place comes free part-way through the work before a call.
    freed_at = scenario.generator("queue", stage).uniform(0.05, 1, len(calls)).tolist()
    queue: deque[Times] = deque()
    host = gpu = overlapped = np.zeros(enqueued.shape[1:])
    for index, call in enumerate(calls):
        begun = np.maximum(gpu, host)
        host = host + host_work[index]
        queue.append(begun + freed_at[index] * gpu_work[index])
        if len(queue) > scenario.queue_calls:
            host = np.maximum(host, queue.popleft() + wake[index])
        gpu = np.maximum(begun + gpu_work[index], host)
        if call.sync_before:
            host = gpu = gpu + wake[index]
        enqueued[index] = host
        arrival = np.maximum(gpu, overlapped) if call.overlapped or call.joins else gpu
        if index == mismatched:
            arrival = arrival.copy()
            arrival[place] = np.inf
        if call.group is None:
            end = arrival
        elif call.group in (TENSOR, DATA):
            end = _last_member(call.group, arrival) + call.transfer_s
        else:
            end = (yield call, arrival) + call.transfer_s
        if call.overlapped:
            overlapped = end
        else:
            gpu = end
        if call.sync_after:
            host = gpu + wake[index]


def _work(scenario: Scenario, stage: int, calls: Sequence[Call]) -> tuple[Times, Times, Times]:
    """A healthy host's work, GPU's work and delay in waking, each calls × DP × TP."""
    draw = scenario.generator("noise", stage)
    shape = (len(calls), scenario.dp, scenario.tp)

    def noisy(nominal_s: list[float], jitter: float) -> Times:
        bias = 1 + draw.uniform(0, scenario.bias, shape[1:])
        return np.array(nominal_s)[:, None, None] * bias * draw.lognormal(0, jitter, shape)

    host = noisy([call.host_s for call in calls], scenario.jitter)
    gpu = noisy([call.gpu_s for call in calls], scenario.jitter / 3)
    host[:, :, scenario.rank % scenario.tp] *= 1 + scenario.position_bias
    by_rank = host.reshape(len(calls), -1)

    busy = by_rank[:, 0] / by_rank[:, 0].sum()
    count = draw.poisson(scenario.hiccups_per_rank * scenario.stage_size)
    where = draw.choice(len(calls), count, p=busy), draw.integers(scenario.stage_size, size=count)
    by_rank[where] += draw.uniform(0.02, 0.09, count)

    irregular = [(index, call) for index, call in enumerate(calls) if call.irregular_s]
    for phase, (index, call) in enumerate(irregular):
        common = scenario.generator("late", phase)
        shares = common.uniform(0.1, 0.6) * common.uniform(0.8, 1, scenario.ranks)
        # Rank 0 builds the data index and the kernels for everyone.
        shares[0 if common.random() < 0.25 else common.integers(scenario.ranks)] = 1
        by_rank[index] += call.irregular_s * shares.reshape(scenario.pp, -1)[stage]
    return host, gpu, draw.exponential(WAKE_S, shape)


def _struck(scenario: Scenario, calls: Sequence[Call]) -> range:
    if scenario.fault == "none":
        return range(0)
    first = next(index for index, call in enumerate(calls) if call.step == 0)
    start, stop = (
        min(len(calls), first + round(share * (len(calls) - first)))
        for share in (scenario.fault_from, scenario.fault_until)
    )
    if scenario.fault == "slow":
        return range(start, stop)
    start = min(start, len(calls) - 1)
    while scenario.fault == "mismatch" and not _can_mismatch(scenario, calls[start]):
        start += 1
    return range(start, start + 1)


def _can_mismatch(scenario: Scenario, call: Call) -> bool:
    return call.group not in (None, PIPELINE) and group_size(scenario, call.group) > 1
