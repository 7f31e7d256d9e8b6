"""Read what torchrun, srun, mpirun and other launchers say about the processes they started."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from scalability_report.endings.clues import Clue, Exit, Speaker, Stop, Transcript
from scalability_report.endings.spellings import STOPS, TASK_FAILED, TRACEBACK

#: A line that this module reads holds one of these.
SIGNS: Final = (
    *STOPS,
    *("srun: ", "exitcode", "Root Cause", "(local_rank", "host  ", "host :", "=========="),
    *("closing signal", "Unable to shutdown", "terminated with", "exits with return code"),
    *("noticed that", "Process name:", "Exit code:", "Killed", "core dumped", "traceback :"),
    *("died with <Signals", "returned non-zero exit status", "MPI_ABORT was invoked"),
)
#: srun gives a signal in the C library's words.
_SIGNAL_OF_WORDS: Final = {
    "Killed": 9,
    "Out Of Memory": 9,
    "Terminated": 15,
    "Segmentation fault": 11,
    "Bus error": 7,
    "Aborted": 6,
    "Illegal instruction": 4,
    "Floating point exception": 8,
}
#: A shell or a container around a process exits with 128 plus the signal that killed it.
_SIGNAL_OF_STATUS: Final = {135: -7, 137: -9, 139: -11}
#: No node holds more tasks, so a longer range is damage.
_MAX_TASKS_IN_RANGE: Final = 4096
_WORDS: Final = "|".join(_SIGNAL_OF_WORDS)
_SRUN: Final = re.compile(
    rf"srun: error: (?P<host>[\w.-]+): tasks? (?P<tasks>[\d,-]+): "
    rf"(?:{TASK_FAILED} (?P<code>\d{{1,3}})|(?P<words>{_WORDS}))"
)
_SHELL: Final = re.compile(rf"(?:^|: line \d+: +\d+ )(?P<words>{_WORDS})(?: \(core dumped\)|$|  )")
#: Lines that give an exit at once. They name the first process to fail.
_FIRST_EXITS: Final = tuple(
    map(
        re.compile,
        (
            r"failed \(exitcode: (?P<code>-?\d{1,10})\) local_rank: (?P<local_rank>\d{1,4})"
            r"(?: \(pid: (?P<pid>\d{1,8})\))?",
            r"noticed that process rank (?P<task>\d{1,6}) with PID \d+ on node (?P<host>[\w.-]+) "
            r"exited on\s+signal (?P<signal>\d{1,2})",
            r"process (?P<local_rank>\d{1,4}) terminated with "
            r"(?:signal (?P<name>SIG[A-Z]+)|exit code (?P<code>\d{1,3}))",
            r"\[rank: (?P<rank>\d{1,6})\] Child process with PID \d+ terminated with code "
            r"(?P<code>-?\d{1,3})",
            r"exits with return code = (?P<code>-?\d{1,3})",
            # Older launchers raise this. The command in it is their last rank's, whichever failed.
            r"CalledProcessError: Command .*'-u', .*"
            r"(?:died with <Signals\.(?P<name>SIG[A-Z]+): \d+>"
            r"|returned non-zero exit status (?P<code>\d{1,3}))",
            r"MPI_ABORT was invoked on rank (?P<task>\d{1,6}) in communicator MPI_COMM_WORLD"
            r"(?: with errorcode (?P<code>\d{1,3}))?",
            r"Process name: \[\[\d+,\d+\],(?P<task>\d{1,6})\]\s+Exit code: +(?P<code>\d{1,3})",
            r"Process name: \[[\w.@-]+,(?P<task>\d{1,6})\]\s+Exit code: +(?P<code>\d{1,3})",
        ),
    )
)
_SIGNALLED: Final = re.compile(r"Sending process (\d{1,8}) closing signal")
_UNRESPONSIVE: Final = re.compile(r"Unable to shutdown process (\d{1,8})")
_ENTRY_HOST: Final = re.compile(r"host +: ([\w.-]+)")
_ENTRY_RANK: Final = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,4})\)")
_ENTRY_EXIT: Final = re.compile(r"exitcode +: (-?\d{1,10})(?: \(pid: (\d{1,8})\))?")
_SPAWNED: Final = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
_FAILED_NODE: Final = re.compile(r"Node failure on ([\w.-]+)")


class LauncherReader:
    """Adds launchers' lines to a transcript. `clue` gives a line its place there."""

    def __init__(self, found: Transcript, clue: Callable[[Speaker, str], Clue]) -> None:
        self._found = found
        self._clue = clue
        # These are by the launcher that speaks, since several nodes' summaries can be interleaved.
        self._entries: dict[Speaker, Speaker] = {}
        self._in_root_cause: set[Speaker] = set()
        self._quoted: dict[Speaker, Speaker] = {}

    def quoted_by(self, speaker: Speaker) -> Speaker:
        """Return the rank whose traceback a launcher is repeating, or else the speaker itself."""
        return self._quoted.get(speaker, speaker)

    def read(self, speaker: Speaker, text: str, following: str) -> bool:
        """Read a line, and return whether it was a launcher's. `following` is the next one."""
        return (
            self._read_summary(speaker, text)
            or self._read_exit(speaker, text, following)
            or self._read_stop(speaker, text)
        )

    def _read_summary(self, speaker: Speaker, text: str) -> bool:
        """Read a line of the account that torchrun or torch's `spawn` gives of its ranks."""
        entry = self._entries.get(speaker, speaker)
        if text.startswith("=========="):
            self._in_root_cause.discard(speaker)
            self._quoted.pop(speaker, None)
            return True
        if match := _ENTRY_HOST.fullmatch(text):
            self._entries[speaker] = replace(speaker, host=match[1])
            self._quoted.pop(speaker, None)
            return True
        if text.startswith("traceback :") and TRACEBACK in text:
            self._quoted[speaker] = entry
            return False
        if text.startswith("Root Cause"):
            self._in_root_cause.add(speaker)
        elif match := _ENTRY_RANK.match(text):
            self._entries[speaker] = replace(entry, rank=int(match[1]), local_rank=int(match[2]))
        elif match := _ENTRY_EXIT.match(text):
            who = replace(entry, pid=int(match[2]) if match[2] else None)
            self._add_exit(who, text, int(match[1]), is_first=speaker in self._in_root_cause)
        elif match := _SPAWNED.search(text):
            self._quoted[speaker] = replace(speaker, local_rank=int(match[1]))
        elif match := _SIGNALLED.search(text):
            self._found.signalled.add(Speaker(speaker.file, task=speaker.task, pid=int(match[1])))
        elif match := _UNRESPONSIVE.search(text):
            self._found.unresponsive.add(
                Speaker(speaker.file, task=speaker.task, pid=int(match[1]))
            )
        else:
            return False
        self._found.has_agents = True
        return True

    def _read_exit(self, speaker: Speaker, text: str, following: str) -> bool:
        if match := _SRUN.search(text):
            code = int(match["code"]) if match["code"] else -_SIGNAL_OF_WORDS[match["words"]]
            for task in _numbers(match["tasks"]):
                self._add_exit(Speaker(speaker.file, task=task, host=match["host"]), text, code)
            if match["words"] == "Out Of Memory":
                clue = self._clue(Speaker(speaker.file, host=match["host"]), text)
                self._found.stops.append(Stop(**vars(clue), reason="oom_kill"))
            return True
        if match := _SHELL.search(text):
            self._add_exit(speaker, text, -_SIGNAL_OF_WORDS[match["words"]])
            return True
        for pattern in _FIRST_EXITS:
            if (match := pattern.search(f"{text} {following}")) and match.start() < len(text):
                self._add_first_exit(speaker, match)
                return True
        return False

    def _add_first_exit(self, speaker: Speaker, match: re.Match[str]) -> None:
        said = {name: value for name, value in match.groupdict().items() if value}

        def number(name: str) -> int | None:
            return int(said[name]) if name in said else None

        if "name" in said:
            code = -getattr(signal, said["name"], signal.SIGKILL)
        else:
            code = -int(said["signal"]) if "signal" in said else int(said.get("code", 1))
        who = Speaker(
            speaker.file,
            rank=number("rank"),
            local_rank=number("local_rank"),
            task=number("task") if "task" in said else speaker.task,
            host=said.get("host", speaker.host),
            pid=number("pid"),
        )
        self._found.has_agents |= "task" not in said
        self._add_exit(who, match[0], code, is_first=True)

    def _read_stop(self, speaker: Speaker, text: str) -> bool:
        reason = next((reason for sign, reason in STOPS.items() if sign in text), None)
        if reason:
            # The host in a line that cancels a job is only its first node.
            failed = _FAILED_NODE.search(text)
            who = Speaker(speaker.file, task=speaker.task, host=failed[1] if failed else None)
            self._found.stops.append(Stop(**vars(self._clue(who, text)), reason=reason))
            self._found.has_agents |= "signal" in text
        return reason is not None

    def _add_exit(self, who: Speaker, text: str, code: int, *, is_first: bool = False) -> None:
        if code:
            code = _SIGNAL_OF_STATUS.get(code, code)
            clue = self._clue(who, text)
            self._found.exits.append(Exit(**vars(clue), code=code, is_first=is_first))


def _numbers(ranges: str) -> list[int]:
    """Return the numbers in a list such as `0-2,5`."""
    pairs = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ranges)
    spans = (range(int(first), int(last or first) + 1) for first, last in pairs)
    return [number for span in spans if len(span) <= _MAX_TASKS_IN_RANGE for number in span]
