"""What a rank saw of its pipeline."""

from __future__ import annotations

import msgspec


class SeenPipeline(msgspec.Struct, frozen=True):
    """The rank's stages and their schedule."""

    #: The schedule's class without the word "Schedule", such as "1F1B"; or "DeepSpeed".
    schedule: str = ""
    #: The number of ranks that a micro-batch passes through, and this rank's place among them.
    depth: int = 1
    position: int = 0
    #: The stages that this rank runs, from 0. An interleaved schedule gives it several.
    stages: list[int] = []
    micro_batches: int | None = None
