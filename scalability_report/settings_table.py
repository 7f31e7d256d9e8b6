"""Read typed values from a table of settings. Every error names the key or the flag."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from scalability_profiling.errors import InputError
from scalability_profiling.shared.nesting import TooDeepError, load_toml
from scalability_profiling.shared.wording import suggest
from scalability_report.decoding import decode_text, read_limited

Choice = TypeVar("Choice", bound=str)

#: The longest time that a setting may state, which is over 11 days.
_MAX_SECONDS = 10**6
#: A file of settings has about 1 KiB.
_MAX_FILE_BYTES = 2**20


def read_toml(path: Path, remedy: str) -> dict[str, Any]:
    """Return a TOML file's content. Raises InputError, with `remedy` if it cannot be opened."""
    data = read_limited(path, _MAX_FILE_BYTES, remedy)
    try:
        return load_toml(decode_text(data, "strict"))
    except TooDeepError as error:
        raise InputError(f"{path} cannot be read: {error}. Flatten its keys and lists.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


@dataclass(frozen=True)
class Flag:
    """A value from the command line."""

    name: str
    value: Any


@dataclass(frozen=True)
class SettingsTable:
    """One table of a study file or a plan, with the command-line flags that override its keys."""

    values: Mapping[str, Any]
    #: These replace the values of the same key.
    flags: Mapping[str, Flag] = field(default_factory=dict)
    file: Path | None = None
    prefix: str = ""

    def get(self, key: str) -> Any:
        return self.flags[key].value if key in self.flags else self.values.get(key)

    def fail(self, key: str, complaint: str) -> NoReturn:
        """Raise an InputError that names the key, or the flag that replaced it."""
        where = self.flags[key].name if key in self.flags else f"{self.file}: {self.prefix}{key}"
        raise InputError(f"{where}: {complaint}")

    def expected(self, key: str, what: str) -> NoReturn:
        """Raise an InputError that asks for `what` in place of the key's value."""
        self.fail(key, f"give {what}, not {self.get(key)!r:.80}.")

    def allow(self, known: Sequence[str], homes: Mapping[str, str] | None = None) -> None:
        """Raise an InputError for a key not in `known`. `homes` says where other keys belong."""
        for key in self.values:
            if key not in known:
                home = (homes or {}).get(key)
                offer = f"It belongs {home}." if home else suggest(key, known, "keys")
                self.fail(key, f"there is no such key here. {offer}")

    def table(self, key: str, flags: Mapping[str, Flag] | None = None) -> SettingsTable:
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            self.expected(key, f"a table, under the heading [{self.prefix}{key}]")
        return SettingsTable(values, flags or {}, self.file, f"{self.prefix}{key}.")

    def text(self, key: str) -> str | None:
        value = self.get(key)
        if value is not None and not (
            isinstance(value, str) and value.strip() and value.isprintable()
        ):
            self.expected(key, "one line of text")
        return value

    def path(self, key: str) -> Path | None:
        """Return a key's absolute path.

        A file's paths start at its folder, so that the file means the same from anywhere.
        """
        text = self.text(key)
        base = self.file.parent if self.file and key not in self.flags else Path()
        return None if text is None else (base / Path(text).expanduser()).resolve()

    def count(self, key: str, most: int = 10**6) -> int | None:
        value = self.get(key)
        if value is not None and not (type(value) is int and 1 <= value <= most):
            self.expected(key, f"a whole number from 1 to {most:,}")
        return value

    def seconds(self, key: str) -> float | None:
        value = self.get(key)
        if value is not None and not (type(value) in (int, float) and 0 < value <= _MAX_SECONDS):
            self.expected(key, f"a number of seconds, above 0 and up to {_MAX_SECONDS:,}")
        return None if value is None else float(value)

    def number(self, key: str, most: float, *, zero: bool = False) -> float | None:
        """Return a number above 0, or with `zero` from 0, and up to `most`."""
        value = self.get(key)
        if value is None:
            return None
        if not (type(value) in (int, float) and 0 <= value <= most and (value or zero)):
            self.expected(key, f"a number {'from 0' if zero else 'above 0 and'} up to {most:,.15g}")
        return float(value)

    def choice(self, key: str, choices: Sequence[Choice]) -> Choice | None:
        """Return the one of `choices` that the key names, in upper or lower case."""
        value = self.get(key)
        found = next((one for one in choices if one == str(value).lower()), None)
        if value is not None and found is None:
            self.expected(key, " or ".join(f'"{one}"' for one in choices))
        return found

    def switch(self, key: str) -> bool | None:
        value = self.get(key)
        if value is not None and not isinstance(value, bool):
            self.expected(key, "true or false")
        return value

    def words(self, key: str) -> tuple[str, ...]:
        value = self.get(key)
        if value is None:
            return ()
        if not isinstance(value, list | tuple) or not all(map(_is_word, value)):
            self.expected(key, 'a list with a text or number for each item, such as ["--lr", 0.1]')
        return tuple(map(str, value))

    def pairs(self, key: str) -> dict[str, str]:
        table = self.table(key)
        for name, value in table.values.items():
            if not _is_word(value):
                table.expected(name, "a text or a number")
        return {name: str(value) for name, value in table.values.items()}


def holder(tables: Sequence[SettingsTable], key: str) -> SettingsTable:
    """Return the last of the tables that sets `key`, or else the first."""
    return next((one for one in reversed(tables) if one.get(key) is not None), tables[0])


def _is_word(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int or (isinstance(value, str) and "\0" not in value)
