"""What a rank saw of its pipeline."""

from __future__ import annotations

import msgspec


class SeenPipeline(msgspec.Struct, frozen=True):
    """The rank's stages and their schedule."""
