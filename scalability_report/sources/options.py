"""What the user says about files that leave something open."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from scalability_profiling.errors import InputError

#: Pairs as a dict, or as texts such as `gpus=8`.
Pairs = Mapping[str, object] | Iterable[str] | str | None

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_MAX_PLACEHOLDERS = 8
#: Placeholders for words. All others stand for a number, such as 8, 1.3 or 7B.
_WORDS = re.compile(r"strategy|model|workload|benchmark|gpu_model|precision|cluster|system|machine")


@dataclass(frozen=True)
class ReadOptions:
    """The options `--column`, `--set`, `--name-pattern`, `--table`, `--sheet` and `--decimal`."""

    #: Pairs of a meaning and the header of the column that has it.
    columns: tuple[tuple[str, str], ...] = ()
    #: Values for what a file does not state. The keys are spelt as a table's headers are.
    settings: Mapping[str, str] = field(default_factory=dict)
    name_pattern: str | None = None
    #: The one table to read of a file that has several, from 1.
    table: int | None = None
    sheet: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        table = self.table
        if table is not None and (
            isinstance(table, bool) or not isinstance(table, int) or table < 1
        ):
            raise InputError(f"--table counts a file's tables from 1, so it cannot be {table!r}.")
        if self.name_pattern is not None:
            _compile(self.name_pattern)

    def stated_for(self, path: Path) -> dict[str, str]:
        """Return `settings`, and the values that the name pattern finds in a file's path."""
        return {**self.settings, **(self.named_in(path) or {})}

    def named_in(self, path: Path) -> dict[str, str] | None:
        """Return the pattern's values at its last match in a path, or None if it has none."""
        if self.name_pattern is None:
            return None
        keys, pattern = _compile(self.name_pattern)
        matches = list(pattern.finditer(path.absolute().as_posix()))
        return dict(zip(keys, matches[-1].groups(), strict=True)) if matches else None


def read_options(
    columns: Pairs,
    settings: Pairs,
    name_pattern: str | None = None,
    table: int | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> ReadOptions:
    """Check the user's options, and return them. Raises InputError for a bad one."""
    return ReadOptions(
        tuple(_pairs(columns, "--column", "throughput=Speed")),
        dict(_pairs(settings, "--set", "gpus=8")),
        name_pattern,
        table,
        sheet,
        decimal,
    )


def _pairs(given: Pairs, flag: str, example: str) -> list[tuple[str, str]]:
    """Return the pairs of an option such as `--set`. Raises InputError if one is malformed."""
    if isinstance(given, Mapping):
        pairs = [(str(key), str(value)) for key, value in given.items()]
    else:
        texts = [given] if isinstance(given, str) else given or ()
        pairs = [str(text).partition("=")[::2] for text in texts]
    for key, value in pairs:
        if not (key.strip() and value.strip()):
            raise InputError(f"{flag} needs a name and a value, as in {example}, not “{key:.60}”.")
    return [(key.strip(), value.strip()) for key, value in pairs]


def _compile(text: str) -> tuple[list[str], re.Pattern[str]]:
    """Return a pattern's keys, and an expression with a group for each."""
    parts = _PLACEHOLDER.split(text)
    literals, keys = parts[::2], [key.strip() for key in parts[1::2]]
    is_sound = 0 < len(keys) == len(set(keys)) <= _MAX_PLACEHOLDERS and all(keys + literals[1:-1])
    if not is_sound or re.search("[{}]", "".join(literals)):
        raise InputError(
            f"--name-pattern “{text:.80}” must hold from 1 to {_MAX_PLACEHOLDERS} different names "
            "in braces, with text between them, as in 'n{nodes}' or '{strategy}-{gpus}gpu'."
        )
    expression = "(?<![A-Za-z0-9])" if literals[0][:1].isalnum() or not literals[0] else ""
    for literal, key, following in zip(literals, keys, literals[1:], strict=False):
        number = r"\d+(?:\.\d+)?" + ("" if following[:1].isalpha() else r"(?:[kKmMbBtT]\b)?")
        words = "[^/]{1,100}?" if following else r"[^/.]{1,100}"
        expression += f"{re.escape(literal)}({words if _WORDS.fullmatch(key) else number})"
    return keys, re.compile(expression + re.escape(literals[-1]))
