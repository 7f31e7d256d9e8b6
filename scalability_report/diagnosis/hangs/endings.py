"""What a recording's statuses and errors say about why ranks stopped."""

from __future__ import annotations

from collections.abc import Collection

from scalability_profiling.shared.job.data import PEER_LOST
from scalability_profiling.shared.schema import FAILED, FINISHED, KILLED
from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import Evidence, RankState
from scalability_report.diagnosis.hangs.pending import Standing
from scalability_report.diagnosis.hangs.verdict import Suspicion
from scalability_report.diagnosis.layout.topology import Topology

#: The characters of an error that are quoted within a sentence.
_MAX_ERROR_LENGTH = 120


def lost_a_peer(state: RankState) -> bool:
    """Return whether the rank failed because its connection to a peer broke."""
    return state.status == FAILED and bool(PEER_LOST.search(state.error or ""))


def ending(state: RankState, *, peers_lost_it: bool = False) -> str:
    """Return a clause on how an awaited rank ended, or "" if it did not end by itself."""
    if peers_lost_it and state.status == KILLED and not state.timed_out:
        return ", having died"
    if state.status == FINISHED:
        return ", having finished"
    if state.status == FAILED and state.error and not lost_a_peer(state):
        return f", having failed with “{state.error.strip().splitlines()[0][:_MAX_ERROR_LENGTH]}”"
    return ""


def vanished(topology: Topology, standing: Standing) -> list[Suspicion] | None:
    """Return the ranks whose end made others fail, or None if the job was ended as a whole."""
    states = topology.evidence.ranks
    victims = {rank for rank, state in states.items() if lost_a_peer(state)}
    after = f"and {named(victims)} then lost the connection"
    crashed = [r for r, s in states.items() if s.status == FAILED and r not in victims]
    if crashed:
        how = ending(states[crashed[0]]).removeprefix(", having ") or "failed"
        return [Suspicion(crashed, "never_arrived", f"{how}, {after}")]
    if missing := topology.missing_ranks:
        return [Suspicion(missing, "no_data", f"left no data, {after}", len(missing) == 1)]
    awaited = {rank for block in standing.blocks for rank in block.absent}
    gone = {r for r, s in states.items() if s.status not in (FAILED, FINISHED)}
    # A launcher ends the survivors too, but gently enough for them to write their last calls.
    abrupt = gone & (standing.outdated | standing.overtaken.keys())
    killed = {rank for rank in gone if states[rank].status == KILLED}
    if 2 * len(gone) > len(states) and len(abrupt) != 1:
        return None
    ranks = abrupt or killed & awaited or killed or gone & awaited or gone
    if not ranks:
        return []
    certain = len(ranks) == 1 or len(gone) == len(abrupt)
    return [Suspicion(ranks, "never_arrived", f"died, {after}", certain)]


def in_own_code(evidence: Evidence, ranks: Collection[int]) -> list[int]:
    """Return those of the ranks whose stack does not end inside torch.distributed.

    The others wait in something that is not recorded.
    """
    return [
        rank
        for rank in ranks
        if not any("torch/distributed/" in line for line in evidence.ranks[rank].stack[-1:])
    ]
