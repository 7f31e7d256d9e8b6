"""Fill in placeholders such as `{workers}`, in arguments and templates."""

from __future__ import annotations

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


def fill(text: str, values: Mapping[str, int | str], *, strict: bool) -> str:
    """Return the text with its placeholders filled in. They may multiply and divide.

    An unknown name is an error if `strict`. Otherwise, braces that name none of the values are left
    as the user's own text.
    """

    def replace(match: re.Match[str]) -> str:
        body = (match[1] or match[2]).strip()
        names = _NAME.findall(body)
        if not strict and not any(name in values for name in names):
            return match[0]
        if match[1]:
            return match[0][1:-1]
        if unknown := [name for name in names if name not in values]:
            raise InputError(
                f"{match[0]} is not a placeholder. {suggest(unknown[0], [*values], 'names')} "
                f"For the braces themselves, write {{{match[0]}}}."
            )
        return str(values[body]) if body in values else str(_calculate(body, values))

    return _PLACEHOLDER.sub(replace, text)


def unescape_others(text: str, values: Mapping[str, int | str]) -> str:
    """Turn `{{epoch}}` into `{epoch}`, so that a lenient `fill` gives what a strict one would."""

    def replace(match: re.Match[str]) -> str:
        if match[1] and not any(name in values for name in _NAME.findall(match[1])):
            return match[0][1:-1]
        return match[0]

    return _PLACEHOLDER.sub(replace, text)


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
