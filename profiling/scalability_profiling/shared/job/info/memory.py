"""What a rank saw of its memory."""

from __future__ import annotations

import msgspec


class SeenMemory(msgspec.Struct, frozen=True):
    """The rank's use of memory."""
