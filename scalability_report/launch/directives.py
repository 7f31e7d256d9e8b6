"""Read and write #SBATCH lines."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence

_LINE = re.compile(r"^#SBATCH\s(.*)\n?", re.MULTILINE)
_SHORT_NAMES = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "N": "nodes",
    "c": "cpus-per-task",
    "n": "ntasks",
    "p": "partition",
    "q": "qos",
    "t": "time",
}


def options_in(template: str) -> list[str]:
    """Return a script's options in order. Those that a study cares for read `--name=value`."""
    return [option for line in _LINE.finditer(template) for option in _options(line[1])]


def by_name(options: Iterable[str]) -> dict[str, str]:
    """Return each option's value by its name. Of two, the later counts, as it does for sbatch."""
    return {name_of(option): option.partition("=")[2] for option in options}


def name_of(option: str) -> str:
    return option.partition("=")[0].removeprefix("--")


def without(template: str, names: Collection[str]) -> str:
    """Return a script without the options of these names. Its other lines stay as they are."""

    def rewrite(line: re.Match[str]) -> str:
        options = list(_options(line[1]))
        kept = [option for option in options if name_of(option) not in names]
        return line[0] if kept == options else "".join(f"{as_lines([one])}\n" for one in kept)

    return _LINE.sub(rewrite, template)


def as_lines(options: Sequence[str]) -> str:
    """Return the options as #SBATCH lines.

    sbatch parses these itself: it knows quotes and backslashes, and expands nothing.
    """
    lines = []
    for option in options:
        name, equals, value = option.partition("=")
        if not re.fullmatch(r"[\w%+,./:=@-]*", value, re.ASCII):
            value = '"{}"'.format(re.sub(r'(["\\])', r"\\\1", value))
        if equals and not name.startswith("--"):
            equals = " "
        lines.append(f"#SBATCH {name}{equals}{value}")
    return "\n".join(lines)


def time_limit_s(text: str) -> float | None:
    """Return the seconds of a limit as sbatch takes it, or None if it is no number or 0."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    # Without days, one number is minutes, and two are minutes and seconds.
    units_s = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units_s, strict=False))
    return int(match[1] or 0) * 86400 + seconds or None


def _options(line: str) -> Iterator[str]:
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        return  # sbatch will say what is wrong with the line.
    while words:
        option = words.pop(0)
        if not option.startswith("--") and len(option) > 1:
            letter, value = option[1], option[2:]
            option = f"--{_SHORT_NAMES[letter]}" if letter in _SHORT_NAMES else option[:2]
            option += f"={value}" if value else ""
        if "=" not in option and words and not words[0].startswith("-"):
            option += f"={words.pop(0)}"
        yield option
