"""Find the script's model, optimizer, meshes and schedule, without being handed any of them."""

from __future__ import annotations

import gc
import sys
from typing import Any


class LiveObjects:
    """The objects of this process at one moment. Let go of it soon: it keeps them all alive."""

    def __init__(self) -> None:
        self._objects = gc.get_objects()
        self._types = set(map(type, self._objects))

    def of(self, module: str, name: str) -> list[Any]:
        """Return the instances of a class and of its subclasses. Nothing is imported for it."""
        base = vars(sys.modules[module]).get(name) if module in sys.modules else None
        # Not isinstance, which asks each object for its class and so wakes lazy proxies.
        kinds = {kind for kind in self._types if base in kind.__mro__}
        return [item for item in self._objects if type(item) in kinds] if kinds else []
