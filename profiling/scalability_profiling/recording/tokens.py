"""Find a step's tokens: the integer ids that the model's token embedding is given."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from scalability_profiling.recording.model import Model, Shape

#: How deep a compiled function's arguments are searched for ids.
_MAX_DEPTH = 4


class StepSample:
    """What one watched step showed. Only shapes are read, so no device is waited for."""

    def __init__(self, model: Model) -> None:
        self._model = model
        #: The shapes of the ids: by the `id` of the table that got them, and of compiled calls.
        self._lookups: dict[int, list[Shape]] = {}
        self._compiled_calls: list[Shape] = []
        #: The widths of the products' results, and the lengths that attention worked on.
        self.widths: set[int] = set()
        self.attention_lengths: set[int] = set()
        #: The sizes of the layers that ran, by the precision of their results.
        self.weights_by_precision: Counter[Any] = Counter()
        #: Whether a section is running; and whether what runs without gradients is validation.
        self.suspended = self.evaluating = False

    def see_ids(self, module: object, ids: Any) -> None:
        """Note that a module was called with this, in a training pass."""
        if id(module) in self._model.tables and _is_ids(ids):
            self._lookups.setdefault(id(module), []).append(tuple(ids.shape))

    def see_compiled_call(self, arguments: object) -> bool:
        """Note the first matrix of integers among the arguments. Returns whether there is one."""
        ids = next(_matrices_of_ids(arguments, _MAX_DEPTH), None)
        if ids is not None:
            self._compiled_calls.append(tuple(ids.shape))
        return ids is not None

    def tokens(self) -> tuple[int, set[int]]:
        """Return the step's tokens, and the lengths of their sequences where those are clear."""
        shapes = self._token_shapes()
        lengths = set()
        for shape in shapes:
            if attended := self.attention_lengths.intersection(shape):
                lengths.add(shape[-1] if shape[-1] in attended else max(attended))
            elif len(shape) > 1 and not self._model.time_first:
                lengths.add(shape[-1])
        return sum(map(math.prod, shapes)), lengths

    def _token_shapes(self) -> list[Shape]:
        model, lookups = self._model, self._lookups
        if named := [key for key, (_, is_named) in model.tables.items() if is_named]:
            return [s for key in named for s in lookups.get(key, ())] or self._compiled_calls
        # A table without a telling name may be a recommender's, unless the model works along
        # sequences or predicts the table's rows.
        tables = {
            key: rows
            for key, (rows, _) in model.tables.items()
            if model.has_sequences or self.attention_lengths or rows in self.widths
        }
        if not tables or not lookups:
            return self._compiled_calls if tables else []
        # Positions have no batch dimension, or one of size 1.
        used = [key for key in tables if any(len(shape) > 1 for shape in lookups.get(key, ()))]
        best = max(used, key=lambda key: sum(map(math.prod, lookups[key])), default=None)
        return [] if best is None else lookups[best]


def _is_ids(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_tensor = isinstance(value, torch.Tensor) and not value.is_nested
    return is_tensor and value.dtype in (torch.int64, torch.int32)


def _matrices_of_ids(value: Any, depth: int) -> Iterator[Any]:
    if _is_ids(value) and value.dim() == 2:
        yield value
    elif depth and isinstance(value, Mapping):
        yield from _matrices_of_ids([value.get("input_ids"), *value.values()], depth)
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from _matrices_of_ids(item, depth - 1)
