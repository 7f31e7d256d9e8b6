"""Find the best layout at each size without running them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np

from scalability_profiling.errors import InputError
from scalability_report.launch.surrogate import Space, most_promising

L = TypeVar("L", bound=Mapping[str, Any])
#: A layout's value in a form that can be sorted: a number, or else a text.
_Value = tuple[float, str]

#: While nothing has run at a size, its tries count this much, so that it gets twice its share.
_FRUITLESS_WEIGHT = 0.5


def search_layouts(
    candidates: Mapping[int, Iterable[L]],
    measure: Callable[[int, L], float | None],
    budget: float = 0.25,
) -> dict[int, L | None]:
    """Return the fastest layout found at each size, or None where none of those tried ran.

    `candidates` maps a size to its layouts, which are dicts with any keys and values.
    `measure(size, layout)` runs one and returns its throughput, or None if it failed. It is called
    at most once for a layout, and for at most the share `budget` of all layouts. The exception is a
    budget of fewer tries than there are sizes: each size then gets one.

    The same measurements lead to the same tries, whatever the order of the candidates. Raises
    InputError for bad arguments.
    """
    search = Search(candidates, budget)
    if not callable(measure):
        raise InputError(f"measure must be a function of a size and a layout, not {measure!r:.60}.")
    while chosen := next(search.next_tries(), None):
        search.add(*chosen, measure(*chosen))
    return search.best()


class Search(Generic[L]):
    """The state of a search. What it tries next depends only on the results that it was given."""

    def __init__(self, candidates: Mapping[int, Iterable[L]], budget: float) -> None:
        if not (_is_number(budget) and 0 < budget <= 1):
            raise InputError(
                f"The budget must be a share above 0 and up to 1, such as 0.25, not {budget!r:.60}."
            )
        listed = _checked(candidates)
        self._keys = sorted({key for _, layout in listed for key in layout}, key=repr)
        distinct = {self._row(size, layout): (size, layout) for size, layout in listed}
        rows = sorted(distinct)
        self._index = {row: index for index, row in enumerate(rows)}
        self._candidates = [distinct[row] for row in rows]
        self._space = _lay_out(rows)
        self._sizes = sorted(candidates)
        #: Each candidate's size, counted from the smallest. The candidates are sorted by it.
        self._size_of = self._space.places[:, 0].astype(np.intp)
        #: NaN until a candidate is tried, and 0 if it failed.
        self._throughputs = np.full(len(rows), np.nan)
        #: The most layouts that are tried. Rounding first keeps 0.29 × 100 from giving 28.
        self.limit = max(math.floor(round(budget * len(rows), 9)), len(set(self._size_of)))

    def add(self, size: int, layout: L, throughput: float | None) -> None:
        """Take note of a try. A throughput of None, NaN or 0 means that it failed."""
        if throughput is not None and not (
            _is_number(throughput) and (math.isnan(throughput) or 0 <= throughput < math.inf)
        ):
            raise InputError(
                f"measure gave {throughput!r:.60} for {layout!r:.200} at size {size}. It must "
                "return a throughput, or None for a layout that failed."
            )
        index = self._index[self._row(size, layout)]
        self._throughputs[index] = np.nan_to_num(float(throughput or 0))

    def next_tries(self) -> Iterator[tuple[int, L]]:
        """Yield the size and layout to try next, and then those of other sizes that can run too.

        The sizes take turns, so that each learns from the sizes on both sides.
        """
        is_tried = ~np.isnan(self._throughputs)
        tried = np.flatnonzero(is_tried)
        layouts = np.bincount(self._size_of)
        tries = np.bincount(self._size_of[tried], minlength=len(layouts))
        best = np.zeros(len(layouts))
        np.maximum.at(best, self._size_of[tried], self._throughputs[tried])
        speeds = self._throughputs[tried] / np.where(best, best, 1)[self._size_of[tried]]
        # A size with four times the layouts needs more tries, but not four times as many.
        spent = tries * np.where(best, 1, _FRUITLESS_WEIGHT) / np.sqrt(layouts)
        turns = [size for size in np.argsort(spent, kind="stable") if tries[size] < layouts[size]]
        for size in turns[: max(self.limit - len(tried), int((tries == 0).sum()))]:
            untried = np.flatnonzero((self._size_of == size) & ~is_tried)
            yield self._candidates[most_promising(self._space, untried, tried, speeds)]

    def best(self) -> dict[int, L | None]:
        """Return the fastest layout that was tried at each size."""
        ran = np.flatnonzero(self._throughputs > 0)
        slowest_first = ran[np.argsort(self._throughputs[ran], kind="stable")]
        best: dict[int, L | None] = dict.fromkeys(self._sizes)
        best.update(self._candidates[index] for index in slowest_first)
        return best

    def _row(self, size: int, layout: L) -> tuple[_Value, ...]:
        return tuple(map(_sortable, [size, *map(layout.get, self._keys)]))


def _checked(candidates: Mapping[int, Iterable[L]]) -> list[tuple[int, L]]:
    """Return each size with each of its layouts. Raises InputError if they are anything else."""
    example = "such as {8: [{'tp': 1}, {'tp': 2}]}"
    if not isinstance(candidates, Mapping):
        raise InputError(f"candidates must be a dict of each size's layouts, {example}.")
    listed: list[tuple[int, L]] = []
    for size, given in candidates.items():
        if not (_is_number(size) and 0 < size < math.inf):
            raise InputError(f"A size in candidates must be a number above 0, not {size!r:.60}.")
        layouts = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(layout, Mapping) for layout in layouts):
            raise InputError(f"The layouts of size {size} must be a list of dicts, {example}.")
        listed += [(size, layout) for layout in layouts]
    return listed


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _sortable(value: Any) -> _Value:
    return (value, "") if _is_number(value) and abs(value) < math.inf else (0, repr(value))


def _lay_out(rows: list[tuple[_Value, ...]]) -> Space:
    """Place the candidates by the order of each key's values, so that no unit or scale matters."""
    places: list[list[int]] = []
    labels: list[list[int]] = []
    for column in zip(*rows, strict=True):
        order = {value: place for place, value in enumerate(sorted(set(column)))}
        has_text = any(text not in ("", repr(None)) for _, text in order)
        (labels if has_text else places).append([order[value] for value in column])
    return Space(
        np.array(places, float).reshape(len(places) or 1, len(rows)).T,
        np.array(labels, float).reshape(len(labels), len(rows)).T,
    )
