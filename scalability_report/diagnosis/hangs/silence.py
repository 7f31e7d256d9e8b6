"""What a rank's silence in the watchdog's messages shows, and what it does not.

A rank that reports no timeout never joined the call, was killed before its own timeout, or wrote
to another file. So silence singles a rank out only if all the others have spoken.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from scalability_profiling.shared.wording import counted, named
from scalability_report.diagnosis.hangs.pending import Standing
from scalability_report.diagnosis.hangs.verdict import RANKS_PER_HOST, Suspicion
from scalability_report.diagnosis.layout.topology import Topology

#: Fewer ranks than this in a row may be an excerpt of the output.
_LEAST_WITNESSES: Final = 3


def weigh(topology: Topology, standing: Standing, findings: Sequence[Suspicion]) -> list[Suspicion]:
    """Return the findings with no more certainty than the silent ranks allow.

    Silent ranks that no finding names are added as suspects, unless another rank is singled out.
    """
    evidence, missing = topology.evidence, topology.missing_ranks
    counting = {(s.rank, s.description) for s in evidence.streams if s.last_enqueued is not None}
    # These ranks gave their own count of calls in a group that waits for them.
    admitted = {
        rank
        for block in standing.blocks
        for rank in block.absent
        if (rank, block.communicator) in counting
    }
    complete = not (evidence.thinned or evidence.skipped_lines) and _is_likely_whole(topology)
    weighed = []
    for finding in findings:
        by_silence = finding.kind in ("no_data", "never_arrived") and set(finding.ranks) - admitted
        if by_silence:
            certain = complete and len({*finding.ranks, *missing}) == 1
        else:
            certain = len(missing) <= 1
        weighed.append(replace(finding, certain=finding.certain and certain))
    if any(finding.certain for finding in weighed):
        return weighed
    # With no other lead, so are the ranks that spoke but are in no call.
    idle = [] if findings else [rank for rank in evidence.ranks if rank not in standing.oldest]
    others = {*missing, *idle}.difference(*(finding.ranks for finding in findings))
    if others:
        weighed.append(Suspicion(others, "no_data", "reported no timeout", certain=False))
    if idle and 2 * len(standing.oldest) < len(idle):
        predicate = "timed out, while most ranks were in no call"
        weighed.append(Suspicion(list(standing.oldest), "mismatch", predicate, certain=False))
    return weighed


def _is_likely_whole(topology: Topology) -> bool:
    """Return whether the job's size is stated, or the ranks that are known make a usual one."""
    size = topology.world_size
    if topology.evidence.world_size or any(s.size == size for s in topology.evidence.streams):
        return True
    # Rank 0 alone evaluates and saves, so it is the usual absentee from jobs of any size.
    if size > _LEAST_WITNESSES and topology.missing_ranks == [0]:
        return True
    # Jobs mostly have a power of two of ranks, or whole hosts.
    return size > 2 and (size.bit_count() == 1 or size % RANKS_PER_HOST == 0)


def size_caution(topology: Topology) -> str | None:
    """Return a warning that higher ranks may be missing, unless the job's size is known."""
    if topology.evidence.world_size:
        return None
    return (
        f"The output does not state the job's size. It shows {counted(topology.world_size, 'rank')}"
        ", but higher ranks may be missing, and a silent rank is the likeliest cause. "
        "Give --world-size."
    )


def why_nobody(topology: Topology, standing: Standing) -> str:
    """Return what to say when every rank that is known waits in a call."""
    calls = {str(block) for block in standing.blocks if block.first_for}
    where = calls.pop() if len(calls) == 1 else "different calls"
    ranks = sorted(standing.oldest)
    waits = f"{named(ranks)} {'waits' if len(ranks) == 1 else 'wait'} in {where}"
    if topology.evidence.world_size:
        return f"{waits} and no rank is missing, so the cause may be a device or the network"
    return f"{waits}, and a higher rank may be missing; give --world-size"
