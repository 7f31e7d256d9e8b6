"""Find the script's model, optimizer, meshes and schedule, without being handed any of them."""

from __future__ import annotations

import gc
import operator
import sys
from itertools import chain, compress, repeat, starmap, tee
from typing import Any


class LiveObjects:
    """The objects of this process at one moment. Let go of it soon: it keeps them all alive."""

    def __init__(self) -> None:
        # A thread that is filling a tuple fails if anyone else refers to it. So tuples are listed
        # and dropped within one call into C, during which no other thread runs.
        items, probes = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
        wanted = map(operator.is_not, map(type, probes), repeat(tuple))
        self._objects = list(compress(items, wanted))
        del items, probes, wanted
        self._types = set(map(type, self._objects))

    def of(self, module: str, name: str) -> list[Any]:
        """Return the instances of a class and of its subclasses. Nothing is imported for it."""
        base = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
        if base is None:
            return []
        # Not isinstance, which asks each object for its class and so wakes lazy proxies.
        kinds = {kind for kind in self._types if base in kind.__mro__}
        return [item for item in self._objects if type(item) in kinds] if kinds else []
