"""Work out which of a job's GPUs each power reading covers, on cards that have two dies.

On an AMD MI250 or MI250X the first die reports the whole card, and the second reports nothing. A
recording does not say which dies share a card, so the dies of a node are paired by their count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from scalability_profiling.shared.gpu_models import has_two_dies
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.wording import named

#: A node's board takes four of these cards, so a job with so many dies there has every card whole.
DIES_OF_A_FULL_NODE = 8


@dataclass
class Cards:
    """The job's dies on two-die cards, by UUID. It is empty for any other GPUs."""

    #: First dies whose card is wholly the job's, so that one reading covers two of its GPUs.
    paired: set[str] = field(default_factory=set)
    #: First dies whose reading includes a die that is not the job's.
    unpaired: set[str] = field(default_factory=set)
    #: Dies that never reported power or energy.
    second: set[str] = field(default_factory=set)
    #: Ranks without readings that are taken to have used the second die of a paired card.
    presumed_ranks: list[int] = field(default_factory=list)
    #: Whether dies were paired on a node that the job did not fill, where they may be of two cards.
    pairs_are_assumed: bool = False

    def gpus_covered_by(self, uuid: str) -> int:
        """Return how many of the job's GPUs a power reading of this GPU stands for."""
        return 2 if uuid in self.paired else 1

    def gpus_per_reading(self) -> float:
        """Return the mean of `gpus_covered_by` over the first dies, or 1 if there are none."""
        first = [*self.paired, *self.unpaired]
        return sum(map(self.gpus_covered_by, first)) / len(first) if first else 1

    def cautions(self) -> Iterator[str]:
        """Yield what a reader of the job's energy must know about its cards."""
        if self.unpaired:
            count = len(self.unpaired)
            dies = "1 die that is" if count == 1 else f"{count} dies that are"
            yield (
                f"Energy includes {dies} not the job's, with whatever ran there: an MI250 or "
                "MI250X card has one meter for its two dies. Give the job both dies of each card."
            )
        if self.second and not (self.paired or self.unpaired):
            yield (
                "None of the job's dies reported power. On an MI250 or MI250X card only the first "
                "die does. Give the job both dies of each card."
            )
        if self.presumed_ranks:
            yield (
                f"Energy assumes that {named(self.presumed_ranks)}, which left no "
                "readings, used the second die of a card that was measured."
            )
        if self.pairs_are_assumed:
            yield (
                "Energy is read per MI250 or MI250X card, and assumes that the job's dies on a "
                "node share their cards with one another, as dies 0 and 1 do and 1 and 2 do not."
            )


def find_cards(ranks: Sequence[Rank]) -> Cards:
    """Sort the dies of one job's ranks into first and second dies, and pair them on each node."""
    by_host: dict[str | None, list[Rank]] = defaultdict(list)
    for rank in ranks:
        if _dies_of(rank):
            by_host[rank.info.host].append(rank)
    cards = Cards()
    if not by_host:
        return cards
    silent = set(range(ranks[0].info.world_size))
    silent -= {rank.number for rank in ranks if rank.info.gpus}
    for own in by_host.values():
        dies = [(uuid, rank) for rank in own for uuid in _dies_of(rank)]
        first = list(dict.fromkeys(uuid for uuid, rank in dies if _reports_power(rank, uuid)))
        second = {uuid for uuid, _ in dies}.difference(first)
        presumed = _silent_ranks_on_node(own, silent, wanted=len(first) - len(second))
        silent.difference_update(presumed)
        pairs = len(second) + len(presumed)
        cards.paired.update(first[:pairs])
        cards.unpaired.update(first[pairs:])
        cards.second.update(second)
        cards.presumed_ranks += presumed
        if first and second and len(first) + len(second) < DIES_OF_A_FULL_NODE:
            cards.pairs_are_assumed = True
    return cards


def _dies_of(rank: Rank) -> list[str]:
    """Return the UUIDs of the rank's GPUs that are dies of two-die cards."""
    # torch may know the model where amdsmi does not. Its UUIDs are other ones.
    by_torch = any(has_two_dies(gpu.model) for gpu in rank.info.cuda_gpus)
    return [gpu.uuid for gpu in rank.info.gpus or [] if by_torch or has_two_dies(gpu.model)]


def _reports_power(rank: Rank, uuid: str) -> bool:
    """Whether any of the rank's samples of this GPU has power, or its counter ever rose."""
    table = rank.tables["gpu_samples"]
    rows = table["uuid"] == uuid
    energy_j = table["energy_j"][rows]
    rises_j = np.diff(energy_j[np.isfinite(energy_j)])
    return bool((table["power_w"][rows] > 0).any() or (rises_j > 0).any())


def _silent_ranks_on_node(own: Sequence[Rank], silent: set[int], wanted: int) -> list[int]:
    """Choose up to `wanted` of the `silent` ranks, which have no readings, as this node's.

    Launchers number a node's ranks in a row, so a gap between its `own` ranks is on the node. The
    rank after the last may be on the next node. It is chosen only if it makes every card whole.
    """
    if wanted <= 0:
        return []
    numbers = [rank.number for rank in own]
    chosen = [number for number in range(min(numbers), max(numbers)) if number in silent]
    following = max(numbers) + 1
    if following in silent and len(chosen) + 1 == wanted:
        chosen.append(following)
    return chosen[:wanted]
