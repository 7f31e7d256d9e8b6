"""Put findings into words."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from scalability_profiling.shared.wording import named, printable
from scalability_report.diagnosis.evidence import FLIGHT_RECORDER, WATCHDOG, Evidence
from scalability_report.diagnosis.hangs.graph import Block, as_waits
from scalability_report.diagnosis.hangs.result import Hang, HangCause, Kind
from scalability_report.diagnosis.layout.topology import Topology

#: The ranks that a usual host holds.
RANKS_PER_HOST = 8
#: Few ranks are at most one in this many of a job, and no more than such a host's.
_FEW_ONE_IN = 8


@dataclass(frozen=True)
class Suspicion:
    """Ranks that may have caused a hang, and what they did."""

    ranks: Collection[int]
    kind: Kind
    #: What follows the ranks' names in a sentence.
    predicate: str
    #: The evidence singles these ranks out.
    certain: bool = True


def are_few(count: int, world_size: int) -> bool:
    """Return whether `count` ranks are few for a job of this size.

    A fault of their own then explains them better than how the files were gathered.
    """
    return count <= max(1, min(world_size // _FEW_ONE_IN, RANKS_PER_HOST))


def never_arrived(ranks: Collection[int], block: Block, *, certain: bool = True) -> Suspicion:
    """Return the suspicion that the ranks never issued the call that others wait in."""
    predicate = f"never arrived at {block}, where {_who_waits(block)}"
    return Suspicion(ranks, "never_arrived", predicate, certain)


def no_data(
    topology: Topology, ranks: Collection[int], block: Block, *, certain: bool
) -> Suspicion:
    """Return the suspicion that ranks which left no data hold up a call.

    It is certain only if the caller says so, few ranks lack data and the job's size is known.
    """
    evidence = topology.evidence
    left = {FLIGHT_RECORDER: "left no usable dump", WATCHDOG: "reported no timeout"}
    predicate = f"{left.get(evidence.format, 'left no data')}, while {_who_waits(block)}"
    few = are_few(topology.world_size - len(evidence.ranks), topology.world_size)
    # One rank's word says nothing of how many others there are.
    sized = evidence.world_size is not None or len(evidence.ranks) > 1
    return Suspicion(ranks, "no_data", f"{predicate} in {block}", certain and few and sized)


def _who_waits(block: Block) -> str:
    return f"{named(block.waiters)} {'waits' if len(block.waiters) == 1 else 'wait'}"


def conclude(
    evidence: Evidence, findings: Iterable[Suspicion], blocks: Sequence[Block], otherwise: str = ""
) -> Hang:
    """Return the hang that the findings add up to: the certain ones name its culprits.

    `otherwise` says what is known if there are no findings.
    """
    ordered = sorted(findings, key=lambda finding: (not finding.certain, min(finding.ranks)))
    culprits = {rank for finding in ordered if finding.certain for rank in finding.ranks}
    suspects = {rank for finding in ordered for rank in finding.ranks} - culprits
    causes = tuple(
        HangCause(tuple(sorted(finding.ranks)), finding.kind, _sentence(evidence, finding))
        for finding in ordered
    )
    sure = [finding for finding in ordered if finding.certain]
    if len(sure) == 1:
        headline = f"Hang: {named(culprits)} {sure[0].predicate}."
    elif sure:
        headline = f"Hang: the job waits for {named(culprits)}."
    elif suspects:
        headline = f"Hang, but not enough evidence to name a rank; look at {named(suspects)}."
    else:
        headline = f"Hang, but not enough evidence to name a rank: {otherwise}."
    waits = as_waits(blocks, culprits or suspects)
    return Hang(
        tuple(sorted(culprits)), tuple(sorted(suspects)), causes, waits, printable(headline)
    )


def _sentence(evidence: Evidence, finding: Suspicion) -> str:
    """Return a finding as a sentence, with the lines of code at which its ranks were seen."""
    places: dict[str, list[int]] = {}
    for rank in finding.ranks:
        if rank in evidence.ranks and (line := evidence.ranks[rank].line):
            places.setdefault(line, []).append(rank)
    clauses = [f"{named(finding.ranks)} {finding.predicate}"]
    for line, ranks in list(places.items())[:3]:
        # A dump has the stacks of calls, not that of the moment.
        verb = "last called from" if evidence.format == FLIGHT_RECORDER else "stood at"
        clauses.append(f"{named(ranks)} {verb} {line}")
    return printable(f"R{'; '.join(clauses)[1:]}.")
