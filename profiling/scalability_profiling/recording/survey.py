"""Find the script's model, optimizer, meshes and schedule, without being handed any of them."""

from __future__ import annotations

import gc
import operator
import sys
import types
import weakref
from collections import defaultdict
from functools import cached_property
from itertools import chain, compress, starmap
from typing import Any

#: Nearly all of a process's objects are of these types, and none of them is wanted.
_PLAIN = frozenset((tuple, dict, list, set, type, weakref.ref, types.FunctionType, types.CellType))


class LiveObjects:
    """The objects of this process, listed when first asked for."""

    def forget(self) -> None:
        """Let go of the objects. They include this one, so dropping it would not free them."""
        vars(self).pop("_by_type", {}).clear()

    def of(self, module: str, name: str) -> list[Any]:
        """Return the instances of a class and of its subclasses. Nothing is imported for it."""
        base = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
        if base is None:
            return []
        # Not isinstance, which asks each object for its class and so wakes lazy proxies.
        return [one for kind, own in self._by_type.items() if base in kind.__mro__ for one in own]

    @cached_property
    def _by_type(self) -> dict[type, list[Any]]:
        found = _list_objects()
        module = getattr(sys.modules.get("torch.nn"), "Module", None)
        if gc.get_freeze_count() and not any(module in kind.__mro__ for kind in found):
            gc.collect()  # Or today's garbage would be frozen too.
            gc.unfreeze()  # The script built its model before it called gc.freeze().
            found = _list_objects()
            gc.freeze()
        return found


def _list_objects() -> dict[type, list[Any]]:
    # A thread that is filling a tuple fails if anyone else refers to it. So tuples are listed and
    # dropped within one call into C, during which no other thread runs.
    listed: list[Any] = []
    fill = map(listed.extend, starmap(gc.get_objects, [()]))
    wanted = compress(listed, map(operator.not_, map(_PLAIN.__contains__, map(type, listed))))
    try:
        objects = list(chain(fill, wanted, starmap(listed.clear, [()])))
    finally:
        listed.clear()
    by_type = defaultdict(list)
    for one in objects:
        by_type[type(one)].append(one)
    return by_type
