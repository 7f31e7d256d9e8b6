"""When each rank's next call was due, judged by earlier steps.

Logs do not say whom a receive waits for. But a rank that is held up can go on only after the rank
that holds it has, so in every earlier step the culprit's next call came before anyone else's.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Final

import numpy as np
from numpy.typing import NDArray

from scalability_report.diagnosis.evidence import UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.history import as_text
from scalability_report.diagnosis.hangs.positions import collectives
from scalability_report.diagnosis.layout.topology import Communicator, Topology

#: How many earlier steps are compared, and how many collectives back they are looked for.
_EARLIER_STEPS, _MOST_TRIED = 7, 400
#: A place in the step is recognised by the calls before it: this many before a shared
#: collective, and at most this many before the end of a log.
_LEAD_IN, _CONTEXT = 3, 256
#: Only this many of a rank's latest calls are searched.
_RECENT_ROWS: Final = 20_000


def due_times_ns(
    topology: Topology, group: Communicator, ranks: Collection[int]
) -> dict[int, NDArray[np.float64]]:
    """Return when each rank made its next two calls in earlier steps, as a (steps, 2) array.

    Times are on the common clock, and NaN in gaps. Steps are lined up by the collectives of
    `group`, which holds all of the ranks.
    """
    evidence = topology.evidence
    lasts = (collectives(evidence, stream)[-1:] for stream in group.streams.values())
    shared = min(int(evidence.operations.sequence[row].max(initial=UNKNOWN)) for row in lasts)
    numbers = np.arange(shared - 1, max(shared - 1 - _MOST_TRIED, -1), -1)
    times = {rank: _next_calls_ns(topology, group, rank, shared, numbers) for rank in ranks}
    found = np.sum([np.isfinite(own[:, 0]) for own in times.values()], axis=0)
    steps = np.flatnonzero(2 * found > len(times))
    steps = steps[np.argsort(-found[steps], kind="stable")][:_EARLIER_STEPS]
    return {rank: own[steps] for rank, own in times.items()}


def _next_calls_ns(
    topology: Topology, group: Communicator, rank: int, shared: int, numbers: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return one rank's due times after each collective in `numbers`, as (numbers, 2).

    `shared` is the last collective that all members made. A row is NaN unless the rank made the
    same calls around that collective as around `shared`.
    """
    evidence, table = topology.evidence, topology.evidence.operations
    times_ns = np.full((len(numbers), 2), np.nan)
    anchors = collectives(evidence, group.streams[rank])
    row_of = dict(zip(table.sequence[anchors].tolist(), anchors.tolist(), strict=True))
    if shared not in row_of or rank not in topology.clock_offset_ns:
        return times_ns
    own = evidence.rows_of_rank(rank)
    text = as_text(evidence, own, sizes=False)
    # What led up to the shared call tells it from equal ones elsewhere in the step.
    before = min(_LEAD_IN, row_of[shared] - own.start)
    tail = text[row_of[shared] - own.start - before :]
    origin_ns = int(table.time_ns[0]) + topology.clock_offset_ns[rank]
    for index, number in enumerate(numbers.tolist()):
        start = row_of.get(number, -1) - own.start - before
        if start >= 0 and start + len(tail) + 2 <= len(text) and text.startswith(tail, start):
            following = own.start + start + len(tail)
            times_ns[index] = table.time_ns[following : following + 2] - origin_ns
    return times_ns


def usual_pause_ns(evidence: Evidence, rank: int, calls: int) -> int | None:
    """Return how long the rank usually takes for `calls` more calls from where its log ends.

    It is the upper quartile over the last times that it stood at the same place, or None if it
    never did.
    """
    own = evidence.rows_of_rank(rank)
    own = slice(max(own.start, own.stop - _RECENT_ROWS), own.stop)
    text, times_ns = as_text(evidence, own, sizes=False), evidence.operations.time_ns[own]
    length = min(_CONTEXT, len(text) // 3)
    while length:
        pauses_ns: list[int] = []
        end = len(text) - calls
        while len(pauses_ns) < _EARLIER_STEPS and (at := text.rfind(text[-length:], 0, end)) >= 0:
            end = at + length - 1
            pauses_ns.append(int(times_ns[end + calls] - times_ns[end]))
        if pauses_ns:
            return sorted(pauses_ns)[(len(pauses_ns) - 1) * 3 // 4]
        length //= 2
    return None
