"""Mask what comes with a structure: params, a command's words, and a rank's facts."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from scalability_profiling.shared.masking.names import is_secret
from scalability_profiling.shared.masking.text import MASK, find_secrets, mask

#: A shorter value would be found by chance in other texts.
MIN_KNOWN_LENGTH = 6

_ASSIGNMENT = re.compile(r"([+~]*([\w./-]+)=)(.*)", re.DOTALL)
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]*")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


def mask_param(name: str, value: str, known: Collection[str] = ()) -> str:
    """Mask the whole value if the name is a secret's, else the secrets that are nested in it.

    A known secret that is a plain word, such as "disabled", is no secret under another name.
    """
    if is_secret(name, value):
        return MASK
    return mask(value, [secret for secret in known if not _PLAIN_WORD.fullmatch(secret)], name)


def mask_words(words: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """Mask a command's arguments: `--name=value`, `--name value` and Hydra's `a.b=value`."""
    return [start + mask_param(name, value, known) for start, name, value in split_arguments(words)]


def split_arguments(words: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield for each word the part before its value, the value's name or "", and the value."""
    for before, word in zip(["", *words], words, strict=False):
        match = _ASSIGNMENT.fullmatch(word)
        if _FLAG.fullmatch(before) and not word.startswith("--") and is_secret(before, word):
            yield "", before, word
        elif match and is_secret(match[2], match[3]):
            yield match[1], match[2], match[3]
        elif match and (inner := _ASSIGNMENT.fullmatch(match[3])) and is_secret(inner[2], inner[3]):
            # The first name only introduces the second, as in --param=password=x.
            yield match[1] + inner[1], inner[2], inner[3]
        else:
            yield "", "", word


def secret_values(settings: Iterable[tuple[str, str]]) -> frozenset[str]:
    """Return the secrets in these (name, value) pairs that can be searched for in other texts.

    Short values and plain numbers are left out, since they would be found by chance.
    """
    values = []
    for name, value in settings:
        if is_secret(name, value):
            values.append(value.strip())
        values += [value[start:end] for start, end in find_secrets(value, name=name)]
    return frozenset(v for v in values if len(v) >= MIN_KNOWN_LENGTH and not v.isdecimal())


def mask_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return a rank's facts with secrets masked in those that can hold the user's own text."""
    masked, known = dict(facts), frozenset[str]()
    if params := facts.get("params"):
        pairs, known = _mask_params(tuple((name, str(value)) for name, value in params.items()))
        masked["params"] = dict(pairs)
    for key, value in facts.items():
        if isinstance(value, str) and (key == "error" or key.endswith("_reason")):
            masked[key] = _mask_repeated(value, known)
    if name := facts.get("run_name"):
        masked["run_name"] = _mask_repeated(name, known)
    if notes := facts.get("notes"):
        masked["notes"] = [_mask_repeated(note, known) for note in notes]
    return masked


# Thousands of ranks say the same, so the answers are kept.
_mask_repeated = functools.lru_cache(maxsize=256)(mask)


@functools.lru_cache(maxsize=16)
def _mask_params(
    pairs: tuple[tuple[str, str], ...],
) -> tuple[list[tuple[str, str]], frozenset[str]]:
    known = secret_values(pairs)
    return [(mask(name), mask_param(name, value, known)) for name, value in pairs], known
