"""Pick the runs that the user named."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import suggest

T = TypeVar("T")
RunNames = str | Iterable[str] | None


def select_runs(
    runs: Sequence[T], wanted: RunNames, names_of: Callable[[T], Sequence[str]]
) -> list[T]:
    """Return the runs that `wanted` names, or all if it names none. An unknown name is an error.

    `names_of` gives a run's name, then anything else that may be used for it, such as its id.
    """
    texts = [wanted] if isinstance(wanted, str) else list(wanted or [])
    known = {name for run in runs for name in names_of(run)}
    chosen = {name for text in texts for name in _split(text, known)}
    if unknown := sorted(chosen - known):
        offer = suggest(unknown[0], [names_of(run)[0] for run in runs], "runs")
        raise InputError(f"There is no run named “{unknown[0]}”. {offer}")
    return [run for run in runs if not chosen or chosen.intersection(names_of(run))]


def _split(text: str, known: set[str]) -> list[str]:
    """Split at commas, except those that are part of a known name."""
    parts, names = text.split(","), []
    most_parts = 1 + max((name.count(",") for name in known), default=0)
    while parts:
        for count in range(min(most_parts, len(parts)), 0, -1):
            name = ",".join(parts[:count])
            name = name if name in known else name.strip()
            if name in known:
                break
        names.append(name)
        del parts[:count]
    return [name for name in names if name]
