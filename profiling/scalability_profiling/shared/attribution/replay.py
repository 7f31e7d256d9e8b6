"""Replay a few steps of a pipeline with its slow stages mended.

A slow stage costs less than its extra work, because it does some of that while the pipeline fills
and drains. How much less depends on the schedule, so the recorded one is run again.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Integers


@dataclass(frozen=True)
class Program:
    """One rank's calls, each of which holds it until it ends. A batch's calls share their start."""

    start_ns: Integers
    duration_ns: Floats
    #: A number that the call has on all its ranks, and its shortest duration among them.
    match: Integers
    transfer_ns: Floats


#: The work before some calls that start together, and each one's match and transfer.
_Turn = tuple[float, list[tuple[int, float]]]


def felt_share(programs: Sequence[Program], needed: Mapping[int, float]) -> float | None:
    """Return the share of the slow ranks' extra work by which the steps are longer.

    `needed` gives for each slow rank the share of its time that a usual rank would need.
    Returns None if the calls do not fit together as blocking ones.
    """
    turns = [_turns(program) for program in programs]
    extra_ns = max(sum(ns for ns, _ in turns[rank]) * (1 - share) for rank, share in needed.items())
    as_run_ns, mended_ns = _length_ns(turns, {}), _length_ns(turns, needed)
    if as_run_ns is None or mended_ns is None or extra_ns <= 0:
        return None
    return float(np.clip((as_run_ns - mended_ns) / extra_ns, 0, 1))


def _turns(program: Program) -> list[_Turn]:
    """Group a rank's calls by their start, each group with the work that came before it."""
    turns: list[_Turn] = []
    order = np.argsort(program.start_ns, kind="stable")
    columns = (program.start_ns, program.duration_ns, program.match, program.transfer_ns)
    began_ns, free_ns = None, float(program.start_ns.min(initial=np.iinfo(np.int64).max))
    for start_ns, duration_ns, match, transfer_ns in zip(
        *(column[order].tolist() for column in columns), strict=True
    ):
        if start_ns != began_ns:
            turns.append((max(start_ns - free_ns, 0), []))
        turns[-1][1].append((match, transfer_ns))
        began_ns, free_ns = start_ns, max(free_ns, start_ns + duration_ns)
    return turns


def _length_ns(turns: Sequence[list[_Turn]], needed: Mapping[int, float]) -> float | None:
    """Replay the turns and return how long they take, or None if a rank gets stuck.

    Each rank goes on until it lacks a peer, with its work scaled by its share in `needed`.
    """
    absent = Counter(match for own in turns for _, calls in own for match, _ in calls)
    present: dict[int, list[int]] = defaultdict(list)
    latest_ns: dict[int, float] = defaultdict(float)
    now_ns, done = [0.0] * len(turns), [0] * len(turns)
    #: How many calls of its turn each rank still waits for.
    open_calls = [0] * len(turns)
    free = deque(rank for rank, own in enumerate(turns) if own)
    while free:
        rank = free.popleft()
        work_ns, calls = turns[rank][done[rank]]
        arrival_ns = now_ns[rank] + work_ns * needed.get(rank, 1)
        open_calls[rank] = len(calls)
        for match, transfer_ns in calls:
            absent[match] -= 1
            present[match].append(rank)
            latest_ns[match] = max(latest_ns[match], arrival_ns)
            for member in () if absent[match] else present[match]:
                now_ns[member] = max(now_ns[member], latest_ns[match] + transfer_ns)
                open_calls[member] -= 1
                if not open_calls[member]:
                    done[member] += 1
                    if done[member] < len(turns[member]):
                        free.append(member)
    return max(now_ns) if done == [len(own) for own in turns] else None
