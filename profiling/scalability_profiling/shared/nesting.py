"""Parse JSON, TOML and YAML that may be nested deeply enough to exhaust a parser.

Each function raises a ValueError whose text completes a sentence about the file.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
from typing import Any

#: For settings that people write. A study file has 4 levels, and a Hydra configuration about 10.
MAX_LEVELS = 32

# tomllib's time and memory grow with the square of the parts of a key such as a.b.c.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_LEVELS}}}"""
)


class TooDeepError(ValueError):
    """A file is nested deeper than its parser is allowed to go."""

    def __init__(self, limit: str = str(MAX_LEVELS)) -> None:
        super().__init__(f"it is nested deeper than the limit of {limit} levels")


def load_json(data: bytes | str, **options: Any) -> Any:
    """Parse JSON as `json.loads` does, but raise TooDeepError at Python's recursion limit."""
    try:
        return json.loads(data, **options)
    except RecursionError:
        raise TooDeepError("about 1,000") from None


def load_toml(text: str) -> dict[str, Any]:
    """Parse TOML. Raises TooDeepError if it has more than MAX_LEVELS levels."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if _LONG_DOTTED_KEY.search(text):
        raise TooDeepError
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise TooDeepError from None
    level: list[Any] = [values]
    for _ in range(MAX_LEVELS):
        inner = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise TooDeepError
    return values


def check_yaml_depth(data: bytes | str) -> None:
    """Raise TooDeepError if YAML has more than MAX_LEVELS levels.

    Call it before loading: on deep nesting, PyYAML's C loader crashes the process. Other faults are
    left for the loader to report.
    """
    import yaml

    depth = 0
    with contextlib.suppress(yaml.YAMLError):
        for event in yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_LEVELS:
                raise TooDeepError
