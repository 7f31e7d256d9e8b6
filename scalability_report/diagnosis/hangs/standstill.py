"""Whether logs that end on one call of all ranks show a job that is stuck in it.

A job that finished ends between two steps. A copy of a running job ends where the job spends its
time. What is left is a call within a step that had always been over in a moment.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final

import numpy as np

from scalability_profiling.shared.attribution.arrays import quantile
from scalability_profiling.shared.schema import OPERATIONS
from scalability_report.diagnosis.evidence import MEGATRACE, UNKNOWN, Evidence
from scalability_report.diagnosis.hangs.graph import Block
from scalability_report.diagnosis.hangs.history import as_text
from scalability_report.diagnosis.hangs.log_ends import Ends
from scalability_report.diagnosis.hangs.positions import is_transfer
from scalability_report.diagnosis.hangs.schedule import usual_pause_ns
from scalability_report.diagnosis.hangs.verdict import are_few
from scalability_report.diagnosis.layout.grid import grid_of
from scalability_report.diagnosis.layout.inference import LARGE_SIZE
from scalability_report.diagnosis.layout.topology import Topology

#: How many calls identify the place where a log ends, and the opening of a step's work.
_CONTEXT, _OPENING = 48, 16
#: A script's last barriers can look like calls of a step.
_CLOSING_CALLS: Final = 2
#: How many of the most frequent large calls are tried as the mark of a step's work.
_KINDS_OF_WORK: Final = 4
#: How many earlier steps must agree, and how many are looked at.
_LEAST_STEPS, _MOST_STEPS = 2, 40
#: The size of the sample of ranks whose history is searched.
_RANKS_ASKED: Final = 8
#: An earlier call was over as soon if it took at most this many times the usual pause.
_SIMILAR_PAUSE: Final = 1.5


def find_standstill(topology: Topology, ends: Ends, chance: float) -> Block | None:
    """Return the call of all ranks that the job is stuck in, or None if there is none.

    `chance` is the share of a running job's copies that may be mistaken for a standstill.
    """
    evidence, table = topology.evidence, topology.evidence.operations
    lasts = {
        rank: int(own.stop) - 1
        for rank, state in evidence.ranks.items()
        if (own := evidence.rows_of_rank(rank)).stop > own.start and not state.cut_short
    }
    for group in ends.groups:
        if len(group.members) < topology.world_size:
            continue
        rows = {r: row for r, row in lasts.items() if table.stream[row] == group.streams.get(r)}
        number = max((int(table.sequence[row]) for row in rows.values()), default=UNKNOWN)
        rows = {rank: row for rank, row in rows.items() if table.sequence[row] == number}
        absent = [rank for rank in lasts if rank not in rows]
        if len(rows) < 2 or not are_few(len(absent) - 1, topology.world_size):
            continue
        if not all(ends.lacking[rank] == 1 for rank in absent):
            continue
        asked = {rank: rows[rank] for rank in list(rows)[:: -(-len(rows) // _RANKS_ASKED)]}
        if _share_of_such_moments(topology, ends, asked) > chance:
            continue
        if any(_is_within_a_step(evidence, rank) for rank in asked):
            operation = OPERATIONS[table.operation[min(rows.values())]]
            silent = [rank for rank in group.members if rank not in lasts]
            waiters = list(rows)
            return Block(group.name, operation, number, waiters, absent, (), silent, waiters)
    return None


def _is_within_a_step(evidence: Evidence, rank: int) -> bool:
    """Return whether the rank's log ends within a step, rather than between two."""
    own = evidence.rows_of_rank(rank)
    large = evidence.operations.size[own] >= LARGE_SIZE
    # Exact sizes may change from batch to batch, but gradients must not pass for flags.
    # So large calls get the odd characters.
    kinds = as_text(evidence, own, sizes=False)
    text = "".join(
        chr(2 * ord(kind) + (1 if big else 0))
        for kind, big in zip(kinds, large.tolist(), strict=True)
    )
    busiest = Counter(kind for kind in text[len(text) // 2 :] if ord(kind) % 2)
    return any(
        _lacks_late_calls(evidence, own.start, text, work)
        for work, _ in busiest.most_common(_KINDS_OF_WORK)
    )


def _lacks_late_calls(evidence: Evidence, start: int, text: str, work: str) -> bool:
    """Return whether the log ends before a call that belongs to the end of a step.

    Such a call came before the next step's work in earlier steps, but not before the first step's.
    `text` holds the rank's calls from row `start` on, and `work` is the character of a frequent
    large call.
    """
    since_work = len(text) - 1 - text.rindex(work)
    for closing in range(min(_CLOSING_CALLS, since_work) + 1):
        steps = 0
        for end in _earlier_ends(text[: len(text) - closing]):
            begins = text.find(work, end)
            if not 0 <= begins <= len(text) - _OPENING:
                continue
            first = text.find(text[begins : begins + _OPENING])
            if set(text[end:begins]) <= set(text[:first]):
                return False
            if not steps and _has_gap(evidence, slice(start, start + first + _OPENING)):
                return False  # How the first step began is lost.
            steps += 1
        if steps < _LEAST_STEPS:
            return False
    return True


def _earlier_ends(text: str) -> Iterator[int]:
    """Yield where the ending of `text` also ended earlier in it, latest first."""
    ending, end = text[-min(_CONTEXT, len(text) // 4 + 1) :], len(text)
    for _ in range(_MOST_STEPS):
        if (at := text.rfind(ending, 0, end - 1)) < 0:
            return
        end = at + len(ending)
        yield end


def _has_gap(evidence: Evidence, rows: slice) -> bool:
    """Return whether these first rows of a rank skip a sequence number."""
    table = evidence.operations
    counted = ~is_transfer(evidence, rows) | (evidence.format == MEGATRACE)
    streams, numbers = table.stream[rows][counted], table.sequence[rows][counted]
    return any((np.diff(numbers[streams == s], prepend=0) > 1).any() for s in np.unique(streams))


def _share_of_such_moments(topology: Topology, ends: Ends, asked: Mapping[int, int]) -> float:
    """Return the share of the run's second half in which the logs would have ended like this.

    That is, all on a similar call that was over as soon. `asked` holds the last rows of a sample of
    ranks. Returns 1 if the times do not tell.
    """
    evidence, times_ns = topology.evidence, topology.evidence.operations.time_ns
    own = evidence.rows_of_rank(min(asked))
    middle = (own.start + own.stop) // 2
    span_ns = int(times_ns[own.stop - 1] - times_ns[middle])
    pauses_ns = [pause for r in asked if (pause := usual_pause_ns(evidence, r, 1)) is not None]
    if times_ns[middle] == UNKNOWN or span_ns <= 0 or len(pauses_ns) < 2:
        return 1.0
    # The last to arrive has not waited; the one before it has, for as long as it was absent.
    usual_ns, total_ns = sorted(pauses_ns)[1], 0.0
    large = evidence.operations.size[own.stop - 1] >= LARGE_SIZE
    for group in ends.groups:
        if len(group.members) == topology.world_size and asked.keys() <= group.streams.keys():
            grid = grid_of(evidence, group)
            rows = grid.rows[np.isin(grid.ranks, list(asked))]
            rows = rows[:, rows[0] >= middle]
            rows = rows[:, (evidence.operations.size[rows[0]] >= LARGE_SIZE) == large]
            after = np.minimum(rows + 1, len(times_ns) - 1)
            known = (rows >= 0) & ~np.isin(rows, list(asked.values()))
            stays_ns = np.where(known, times_ns[after] - times_ns[rows], np.nan)
            stays_ns = quantile(stays_ns, 1 / (len(asked) - 1), 0)
            total_ns += float(stays_ns[stays_ns <= _SIMILAR_PAUSE * usual_ns].sum())
    return total_ns / span_ns
