"""Take off what launchers, loggers and web pages put before a line, and learn who wrote it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Final

from scalability_report.endings.clues import Speaker

_PREFIX: Final = re.compile(
    r"\s*(?:"
    r"\[rank(?P<rank>\d{1,6})\]:?"
    r"|\[(?:default|trainer)(?P<local_rank>\d{1,4})\]:"
    r"|\[\d+,(?P<tag>\d{1,6})\] ?<std(?:err|out)>:"
    # A time stamp comes before srun's label, since it can begin with digits and a colon too.
    r"|\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?:?"
    r"|(?P<label>\d{1,6}):(?=\s|$)|\[(?P<bracket>\d{1,6})\] "
    r"|\(\w+ pid=\d+[^)]*\)|[>|│+] |```|[-|]? ?\[?(?:ERROR|CRITICAL)\]?(?: [-|]|:)? "
    # pdsh names the host, which has a digit as no word of a message does, or a rank behind it.
    r"|(?P<host>(?=[\w.-]*\d|\w+-[\w.-]+: \[rank\d)[a-z\d][a-z\d.-]{1,62}): "
    r")"
)
_NCCL_PROCESS: Final = re.compile(r"(?<![\w.-])([\w.-]{1,80}):(\d{1,8}):\d+ \[\d+\] ")
_SYSLOG_HOST: Final = re.compile(r"\d\d:\d\d:\d\d\S* ([\w.-]{1,80}) kernel: ")
#: A place in the default group is a global rank. A bare `[Rank 1]` may be a place in any group.
_IN_DEFAULT_GROUP: Final = re.compile(r"\[PG (?:ID 0 PG GUID )?0 ?(?:\(\w+\))? Rank (\d{1,6})\]")
#: Where another rank's line begins within one that had not ended.
_SPLICE: Final = re.compile(r"(?<=[^\s:])(?=\[(?:rank|default)\d{1,6}\]:)|(?<=\S )(?=\[rank\d+\]:)")


def split_spliced(line: str) -> list[str]:
    """Return the lines of different ranks that have run together into one."""
    parts = [""]
    for part in _SPLICE.split(line):
        if _skip_prefixes(parts[-1] + part, {}) < len(parts[-1].rstrip()):
            parts.append(part)
        else:
            parts[-1] += part
    return parts


def strip_prefixes(line: str, file: Path) -> tuple[Speaker, str]:
    """Return who wrote a line, and its text."""
    said: dict[str, str] = {}
    text = line[_skip_prefixes(line, said) :].strip()
    host, pid = said.get("host"), None
    if "NCCL " in text and (process := _NCCL_PROCESS.search(text)):
        host, pid = process[1], int(process[2])
    if "NVRM" in text and (kernel := _SYSLOG_HOST.search(line)):
        host = kernel[1]
    if "Rank " in text and (logged := _IN_DEFAULT_GROUP.search(text)):
        said.setdefault("rank", logged[1])
    numbers = (
        said.get("rank"),
        said.get("local_rank"),
        said.get("tag") or said.get("label") or said.get("bracket"),
    )
    rank, local_rank, task = (None if number is None else int(number) for number in numbers)
    return Speaker(file, rank, local_rank, task, host, pid), text


def _skip_prefixes(line: str, said: dict[str, str]) -> int:
    """Return where a line's own text begins, and add what its prefixes say to `said`."""
    start = 0
    while match := _PREFIX.match(line, start):
        start = match.end()
        if match.lastgroup:
            said[match.lastgroup] = match[match.lastgroup]
    return start
