"""The Python stacks of a rank that is stuck. See docs/formats.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scalability_profiling.shared import schema

#: File, line and function.
Frame = tuple[str, int, str]

#: The most frames kept of a stack: as many as faulthandler writes.
MAX_FRAMES = 100
MAX_THREADS = 16
_MAX_DUMP_BYTES = 2**21

_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_LIBRARY = re.compile(r"/(site|dist)-packages/|^<(frozen|eval_with_key|string>)|/torchinductor_")


def show_frame(frame: Frame) -> str:
    return "{}:{} in {}".format(*frame)


def own_line(stack: Sequence[Frame], libraries: Iterable[str]) -> str | None:
    """Return the innermost frame of the user's code as text, or None if there is none.

    `libraries` are folders that hold none of the user's code.
    """
    folders = tuple(f"{folder}/" for folder in libraries)
    for frame in reversed(stack):
        if not frame[0].startswith(folders) and not _LIBRARY.search(frame[0]):
            return show_frame(frame)
    # `python -c` and generated code have the same file name, but only the first is outermost.
    return show_frame(stack[0]) if stack and stack[0][0] == "<string>" else None


def stuck_record(
    cause: str, since_ns: int, time_ns: int, stack: list[Frame], others: Mapping[str, list[Frame]]
) -> dict[str, Any]:
    """Return a rank's `stuck` record, from its stack and the other threads' stacks by name."""
    return {
        "cause": cause,
        "since_ns": since_ns,
        "time_ns": time_ns,
        "stack": stack,
        "threads": dict(list(others.items())[:MAX_THREADS]),
    }


def read_frozen(path: Path, info: Mapping[str, Any]) -> dict[str, Any] | None:
    """Read faulthandler's dump of a rank whose interpreter stood still, as a `stuck` record.

    Returns None if there is no dump.
    """
    try:
        with path.open("rb") as file:
            threads = _parse(file.read(_MAX_DUMP_BYTES).decode(errors="replace"))
    except OSError:
        return None
    if not threads:
        return None
    watchdog, since_ns = info["watchdog"], info["last_record_ns"]
    # The main thread is written last.
    stack = threads.pop(hex(watchdog["thread"]), None) or threads.popitem()[1]
    time_ns = since_ns + round(watchdog["timeout_s"] * 1e9)
    return stuck_record(schema.STUCK_FROZEN, since_ns, time_ns, stack, threads)


def _parse(dump: str) -> dict[str, list[Frame]]:
    """Return each thread's stack by its id in hexadecimal, with the outermost frame first."""
    threads: dict[str, list[Frame]] = {}
    frames: list[Frame] = []
    for line in dump.splitlines():
        if thread := _THREAD.match(line):
            frames = threads[hex(int(thread[1], 16))] = []
        elif frame := _FRAME.fullmatch(line):
            frames.insert(0, (_unescape(frame[1]), int(frame[2]), _unescape(frame[3])))
    return {name: frames for name, frames in threads.items() if frames}


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), text)
