"""What a job's output says about its end: errors, exits, and orders to stop."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Literal

Kind = Literal[
    "exception", "out_of_memory", "device_error", "network", "mismatch", "killed", "time_limit"
]
#: What a rank reports when another rank is the trouble: it waited in vain, or lost a peer.
Echo = Literal["timeout", "closed"]
ECHOES: Final = ("timeout", "closed")
#: What is wrong around a script, so that its own code is not what needs mending.
Setup = Literal[
    "shared_memory", "disk", "port", "gpu_choice", "installation", "download", "command"
]
#: "signalled" is a rank's own word, which it also gives when its launcher cleans up after a peer.
StopReason = Literal[
    "time_limit", "oom_kill", "node_failure", "preempted", "cancelled", "cleanup", "signalled"
]
#: Lightning and Hugging Face draw their full bar again after saying that training has ended.
_FULL_BAR: Final = re.compile(r"(Epoch \d+: )?100%\|")
_MAX_REDRAWS: Final = 3
#: A job's number, in SLURM's own lines and in the name that it gives to an output file.
_JOB_IN_LINE: Final = re.compile(r"(?:\*\*\* (?:JOB|STEP) |StepId=)(\d+)")
_JOB_IN_NAME: Final = re.compile(r"slurm-(\d+(?:_\d+)?)\.")


@dataclass(frozen=True)
class Speaker:
    """Who wrote a line, or whom a launcher's line is about. None stands for what is not said."""

    file: Path
    #: The global rank.
    rank: int | None = None
    #: The rank within its node, as in torchrun's `[default3]:`.
    local_rank: int | None = None
    #: srun's or mpirun's number. It is a node's number if each task starts ranks of its own.
    task: int | None = None
    host: str | None = None
    pid: int | None = None


@dataclass(frozen=True)
class Clue:
    """A line that matters, and its place in the output."""

    speaker: Speaker
    text: str
    #: Its place among all clues.
    order: int
    #: How many lines of training progress came before it in its file.
    progress: int


@dataclass(frozen=True)
class ErrorReport(Clue):
    """An exception, or an error that NCCL, gloo or the C++ runtime printed."""

    kind: Kind | Echo = "exception"
    has_traceback: bool = False
    #: Its form shows that it ended its process, as when a traceback begins at the script's top.
    is_fatal: bool = False
    #: The innermost frame of the user's own code, as `file:line in function`.
    code_line: str | None = None


@dataclass(frozen=True)
class Exit(Clue):
    """A launcher's word that a process has failed."""

    #: The exit status, or a signal's number below zero.
    code: int = 1
    #: The launcher took it for the first failure on its node.
    is_first: bool = False


@dataclass(frozen=True)
class Stop(Clue):
    """Word that the job was ended from outside, or that its launcher began to end it."""

    reason: StopReason = "cancelled"


@dataclass
class Transcript:
    """All that was kept from one job's output files."""

    errors: list[ErrorReport] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    #: The latest line that says that training is complete.
    finish: Clue | None = None
    #: That line is a launcher's or a trainer's. A job script's `echo` also runs after a failure.
    is_finish_vouched: bool = False
    #: How many lines of training progress each file has, and the last of all.
    progress: dict[Path, int] = field(default_factory=dict)
    last_progress: str | None = None
    last_progress_of: dict[Path, str] = field(default_factory=dict)
    #: The processes that torchrun signalled, and those that it then had to kill.
    signalled: set[Speaker] = field(default_factory=set)
    unresponsive: set[Speaker] = field(default_factory=set)
    #: The tasks of srun or mpirun start ranks of their own, so their numbers are no ranks.
    has_agents: bool = False
    #: From NCCL's first lines: the rank of each host and process id, and each address's host.
    rank_of_process: dict[tuple[str, int], int] = field(default_factory=dict)
    host_of_address: dict[str, str] = field(default_factory=dict)
    #: The size of the largest communicator.
    world_size: int | None = None

    @property
    def is_empty(self) -> bool:
        """Whether nothing shows that this is a job's output."""
        return not (self.errors or self.exits or self.stops or self.finish or self.last_progress)

    @property
    def slurm_jobs(self) -> list[str]:
        """The SLURM jobs that the output shows, by its lines or else by its files' names.

        The two are not mixed, because an array's task has another number in each.
        """
        in_lines = {m[1] for stop in self.stops if (m := _JOB_IN_LINE.search(stop.text))}
        in_names = {m[1] for path in self.progress if (m := _JOB_IN_NAME.match(path.name))}
        return sorted(in_lines if len(in_lines) >= len(in_names) else in_names)

    @property
    def final_finish(self) -> Clue | None:
        """The word that training is complete, unless more steps show that it was of one phase."""
        later = self.progress_after(self.finish) if self.finish else 0
        is_redrawn = later <= _MAX_REDRAWS and _FULL_BAR.match(self.last_progress or "")
        return self.finish if not later or (is_redrawn and self.is_finish_vouched) else None

    def progress_after(self, clue: Clue) -> int:
        """Return how many lines of training progress follow a clue in its file."""
        return self.progress.get(clue.speaker.file, 0) - clue.progress
