"""Fill in placeholders such as `{workers}`, in arguments and templates."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from fractions import Fraction

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import suggest

_NUMBER = r"\d+(?:(?:\.\d+)?[eE]\d\d?)?"
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
# Narrow, so that JSON, `{1..4}` and `${HOME}` pass through as they are.
_BODY = rf"\s*(?:{_NUMBER}\s*[*/]\s*)*[A-Za-z_]\w*(?:\s*[-+*/]+\s*[\w.]+)*\s*"
_PLACEHOLDER = re.compile(rf"\{{\{{({_BODY})\}}\}}|(?<!\$)\{{({_BODY})\}}", re.ASCII)
#: These are placeholders only where the workers of a node are known.
NODE_NAMES = ("nodes", "workers_per_node")
#: difflib's ratio from which a name counts as mistyped. Two swapped letters of five give 0.8, and
#: the script's own `{mode}` against `{nodes}` gives 0.67.
_NEAR_MISS = 0.8


def fill(text: str, values: Mapping[str, int | str], *, strict: bool) -> str:
    """Return the text with its placeholders filled in. They may multiply and divide.

    An unknown name is an error if `strict`. Otherwise, braces that neither name one of the values
    nor nearly do are left as the user's own text.
    """

    def replace(match: re.Match[str]) -> str:
        body = (match[1] or match[2]).strip()
        if not strict and not _is_meant_for_us(body, values):
            return match[0]
        if match[1]:
            return match[0][1:-1]
        if unknown := [name for name in _NAME.findall(body) if name not in values]:
            meant = _misspelt(body, values)
            hint = f"Did you mean “{meant}”?" if meant else suggest(unknown[0], [*values], "names")
            raise InputError(
                f"{match[0]} is not a placeholder. {hint} "
                f"For the braces themselves, write {{{match[0]}}}."
            )
        return str(values[body]) if body in values else str(_calculate(body, values))

    return _PLACEHOLDER.sub(replace, text)


def unescape_others(text: str, values: Mapping[str, int | str]) -> str:
    """Turn `{{epoch}}` into `{epoch}`, so that a lenient `fill` gives what a strict one would."""

    def replace(match: re.Match[str]) -> str:
        if match[1] and not _is_meant_for_us(match[1].strip(), values):
            return match[0][1:-1]
        return match[0]

    return _PLACEHOLDER.sub(replace, text)


def _is_meant_for_us(body: str, values: Mapping[str, int | str]) -> bool:
    return any(name in values for name in _NAME.findall(body)) or bool(_misspelt(body, values))


def _misspelt(body: str, values: Mapping[str, int | str]) -> str | None:
    """Return the placeholder that the text between two braces nearly names, if there is one."""
    known = {name.lower(): name for name in (*NODE_NAMES, *values)}
    unknown = [name for name in _NAME.findall(body) if name not in known.values()]
    # The whole comes first, since `master-port` would be read as a difference.
    for word in [body, *unknown] if unknown else []:
        if near := difflib.get_close_matches(word.lower(), known, n=1, cutoff=_NEAR_MISS):
            return known[near[0]]
    return None


def _calculate(body: str, values: Mapping[str, int | str]) -> int:
    for name in _NAME.findall(body):
        if isinstance(values.get(name), str):
            raise InputError(f"{{{body}}} cannot be worked out. Use {{{name}}} by itself.")
    parts = re.split(r"\s*([*/])\s*", body)
    result = Fraction(1)
    for operator, term in zip(["*", *parts[1::2]], parts[::2], strict=True):
        value = Fraction(term) if re.fullmatch(_NUMBER, term) else values.get(term)
        if not isinstance(value, int | Fraction) or value == 0:
            raise InputError(f"{{{body}}} can only use * and /, with whole numbers above 0.")
        result = result * value if operator == "*" else result / value
    if result.denominator != 1:
        # Rounding would give the sizes different amounts of work.
        raise InputError(
            f"{{{body}}} is {float(result):g} for {values['workers']} workers, and must be whole."
        )
    return int(result)
