"""A job's communicators, and its parallel layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from scalability_report.diagnosis.evidence import Evidence

GLOBAL: Final = "GLOBAL"
TP: Final = "TP"
PP: Final = "PP"
DP: Final = "DP"
OTHER: Final = "other"


@dataclass(frozen=True)
class RankGrid:
    """A job's tensor, pipeline and data parallel sizes.

    Ranks are in Megatron's order: the tensor index runs fastest, then data, then pipeline.
    """

    tp: int
    pp: int
    dp: int

    def __str__(self) -> str:
        return f"TP {self.tp} × PP {self.pp} × DP {self.dp}"

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    def stage(self, rank: int) -> int:
        return rank // (self.tp * self.dp)

    def replica(self, rank: int) -> int:
        """Return which copy of the model `rank` works on, from 0 to dp - 1."""
        return rank // self.tp % self.dp

    def group(self, role: str, rank: int) -> range:
        """Return the ranks of the TP, DP, PP or GLOBAL group that `rank` is in."""
        stride, size = {
            TP: (1, self.tp),
            DP: (self.tp, self.dp),
            PP: (self.tp * self.dp, self.pp),
            GLOBAL: (1, self.world_size),
        }[role]
        first = rank - rank // stride % size * stride
        return range(first, first + size * stride, stride)

    def groups(self, role: str) -> list[range]:
        return list(dict.fromkeys(self.group(role, rank) for rank in range(self.world_size)))


@dataclass(frozen=True)
class Communicator:
    """A group of ranks that call collectives together, with each one's stream."""

    name: str
    #: Global ranks, including those that left no data, where they are known.
    members: Sequence[int]
    #: Each member's position in `Evidence.streams`, for those that have one.
    streams: Mapping[int, int]
    role: str = OTHER
    #: Its members were recovered from calls and times; the source does not state them.
    inferred: bool = False


@dataclass(frozen=True)
class Topology:
    """One source's evidence, with its streams joined into communicators.

    A stream is in at most one communicator.
    """

    evidence: Evidence
    communicators: Sequence[Communicator]
    layout: RankGrid | None
    world_size: int
    #: What to subtract from a rank's times to compare them with its peers', where that is known.
    clock_offset_ns: Mapping[int, int]
    warnings: Sequence[str] = ()

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.evidence.ranks]
