"""A job's pipeline: its schedule, and which ranks run which stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scalability_profiling.shared.job.calls import RECV, SEND
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.wording import format_numbers, named

#: The schedules whose bubble is that of filling and draining once, by their recorded names.
_PLAIN_SCHEDULES = {
    "GPipe": "GPipe",
    "1F1B": "1F1B",
    "DeepSpeed": "DeepSpeed's 1F1B",
    "Interleaved1F1B": "interleaved 1F1B",
    "LoopedBFS": "looped BFS",
}
#: These fill the bubble with the weights' gradients, as far as the passes' lengths allow.
_FILLING_SCHEDULES = {
    "InterleavedZeroBubble": "interleaved zero-bubble",
    "ZBVZeroBubble": "zero-bubble V",
    "DualPipeV": "DualPipeV",
}
#: An unbalanced stage is told of once balancing would recover this share of the time. Healthy
#: devices differ by a few percent, and a model can only be split between its layers.
LEAST_IMBALANCE = 0.06
#: On CPUs, equal stages differ by more, since they share their cores with all else on the host.
LEAST_IMBALANCE_ON_CPUS = 0.08


@dataclass(frozen=True)
class Pipeline:
    """A pipeline of `depth` ranks, which a job has once for each replica and tensor shard."""

    depth: int
    micro_batches: int | None = None
    #: As recorded. Empty if it is not known, as when only the layout shows the pipeline.
    schedule: str = ""
    #: For each place in the pipeline: the ranks there, and the stages that each of them runs.
    #: Both are empty if it is not known where the ranks are.
    ranks: tuple[tuple[int, ...], ...] = ()
    stages: tuple[tuple[int, ...], ...] = ()

    @property
    def stages_per_rank(self) -> int:
        return max(map(len, self.stages), default=1)

    @property
    def is_plain(self) -> bool:
        """Whether its schedule is known to have exactly the `implied_bubble`."""
        return self.schedule in _PLAIN_SCHEDULES

    @property
    def fills_bubble(self) -> bool:
        """Whether its schedule is of the zero-bubble kind, and should stay below that."""
        return self.schedule in _FILLING_SCHEDULES

    @property
    def schedule_name(self) -> str | None:
        """The schedule as a sentence names it. None if it is not one that we know."""
        return (_PLAIN_SCHEDULES | _FILLING_SCHEDULES).get(self.schedule)

    @property
    def implied_bubble(self) -> float | None:
        """The share of a step that equal stages idle to fill and drain: (p−1)/(v·m+p−1)."""
        if not self.micro_batches:
            return None
        return (self.depth - 1) / (self.stages_per_rank * self.micro_batches + self.depth - 1)

    def places_of(self, ranks: Sequence[Rank]) -> list[int] | None:
        """Return each rank's place, or None unless all are known and every place has a rank."""
        place_of = {rank: place for place, own in enumerate(self.ranks) for rank in own}
        places = [place_of.get(rank.number, -1) for rank in ranks]
        return places if set(places) == set(range(self.depth)) else None

    def describe_place(self, place: int) -> str:
        """Return words such as `Stage 1 (ranks 2-3)`."""
        stages = self.stages[place]
        kind = "Stage" if len(stages) == 1 else "The set of stages"
        return f"{kind} {format_numbers(stages)} ({named(self.ranks[place])})"


def find_pipeline(ranks: Sequence[Rank], layout: Layout | None) -> Pipeline | None:
    """Return the pipeline that the ranks recorded, else the layout's, else None."""
    seen = {rank.number: rank.info.pipeline for rank in ranks if rank.info.pipeline}
    first = next(iter(seen.values()), None)
    if first and first.depth > 1:
        places: dict[int, list[int]] = defaultdict(list)
        for number, own in seen.items():
            places[own.position].append(number)
        if set(places) != set(range(first.depth)):
            return Pipeline(first.depth, first.micro_batches, first.schedule)
        members = tuple(tuple(places[place]) for place in sorted(places))
        stages = tuple(tuple(seen[own[0]].stages) for own in members)
        return Pipeline(first.depth, first.micro_batches, first.schedule, members, stages)
    if layout is None or layout.pp == 1:
        return None
    chains = _chains(ranks) if layout.world_size > layout.pp else [list(range(layout.pp))]
    if any(len(chain) != layout.pp for chain in chains):
        return Pipeline(layout.pp, layout.accumulation)
    members = tuple(zip(*chains, strict=True))
    return Pipeline(
        layout.pp, layout.accumulation, "", members, tuple((i,) for i in range(layout.pp))
    )


def _chains(ranks: Sequence[Rank]) -> list[list[int]]:
    """Return the sets of ranks that sends connect, each in rising order, as frameworks number."""
    chain_of = {rank.number: {rank.number} for rank in ranks}
    for rank in ranks:
        for _, operation, _, peer, *_ in rank.info.collective_state.last:
            if operation in (SEND, RECV) and peer in chain_of:
                own, other = chain_of[rank.number], chain_of[peer]
                if own is not other:
                    own |= other
                    chain_of.update(dict.fromkeys(other, own))
    return sorted(sorted(chain) for chain in {id(c): c for c in chain_of.values()}.values())
