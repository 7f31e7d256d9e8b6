"""What a rank saw of the model that it trains."""

from __future__ import annotations

import msgspec


class SeenModel(msgspec.Struct, frozen=True):
    """The rank's part of the model."""
