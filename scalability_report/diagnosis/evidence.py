"""What every log, dump and recording becomes: one table of operations, and facts around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.shared.job.pace import Pace
from scalability_profiling.shared.schema import OPERATIONS
from scalability_report import shapes

MEGATRACE: Final = "Megatrace log"
NCCL_LOG: Final = "NCCL debug log"
WATCHDOG: Final = "watchdog messages"
FLIGHT_RECORDER: Final = "Flight Recorder dump"
RECORDING: Final = "recording"

CODES: Final = {name: code for code, name in enumerate(OPERATIONS)}
SEND: Final = CODES["send"]
RECV: Final = CODES["recv"]

#: Stands in any integer column for a value that the source does not give.
UNKNOWN: Final = shapes.UNKNOWN
PENDING: Final = 0
COMPLETED: Final = 1

#: PyTorch's name for the group of all ranks.
DEFAULT_GROUP: Final = "0"

#: A rank or a size beyond this is a damaged field, and its line is skipped.
MAX_RANKS: Final = 1_000_000
#: The largest job that is examined. Every rank costs time and memory, even a silent one.
MAX_WORLD_SIZE: Final = 250_000

_TYPES: Final[dict[str, Any]] = {
    "stream": np.int32,
    "operation": np.int8,
    "peer": np.int32,
    "state": np.int8,
}


@dataclass(frozen=True)
class Stream:
    """One rank's handle on a communicator."""

    rank: int
    #: The source's name for it, which is shown to the user.
    label: str
    #: Equal on all members and on no one else. None if the source has no such name.
    key: str | None = None
    #: The members' global ranks, in the group's order. `size` is their number.
    members: Sequence[int] | None = None
    size: int | None = None
    description: str = ""
    #: Sequence numbers, where the source states them apart from its rows.
    last_enqueued: int | None = None
    last_completed: int | None = None


@dataclass(frozen=True)
class Operations:
    """A table of collectives, sends and receives, in which every column has shape (calls,).

    A rank's rows are together and in the order it issued them; ranks ascend.
    """

    #: A position in `Evidence.streams`.
    stream: NDArray[np.int32]
    #: The same on all members for one collective. A send or receive has the source's number.
    sequence: NDArray[np.int64]
    #: A position in OPERATIONS.
    operation: NDArray[np.int8]
    #: The message's size in the source's unit (elements or bytes), so only fit to be compared.
    size: NDArray[np.int64]
    #: When the host issued it, on that host's clock.
    time_ns: NDArray[np.int64]
    #: The time until it really ended. Only our own recordings have it.
    duration_ns: NDArray[np.int64]
    #: The global rank sent to or received from.
    peer: NDArray[np.int32]
    state: NDArray[np.int8]

    def __len__(self) -> int:
        return len(self.stream)

    @classmethod
    def of(cls, **columns: Any) -> Operations:
        """Build a table from columns. One that is not given is UNKNOWN, and takes no memory."""
        shape = (len(columns["stream"]),)
        types = {f.name: _TYPES.get(f.name, np.int64) for f in fields(cls)}
        unknown = {name: np.broadcast_to(kind(UNKNOWN), shape) for name, kind in types.items()}
        given = {name: np.asarray(values, dtype=types[name]) for name, values in columns.items()}
        return cls(**{**unknown, **given})


@dataclass(frozen=True)
class RankState:
    """What is known of a rank beside its operations."""

    host: str | None = None
    #: A status from schema.py; only recordings have it.
    status: str | None = None
    error: str | None = None
    #: A watchdog or a timeout said that it was stuck.
    timed_out: bool = False
    #: Its last sign of life, on the clock of its operations.
    seen_until_ns: int | None = None
    #: Its training thread while it was stuck, as `file:line in function`, innermost last.
    stack: Sequence[str] = ()
    #: The innermost of those lines that is the user's own code.
    line: str | None = None
    #: The end of its file is lost, so it may have made more calls than it shows.
    cut_short: bool = False


@dataclass(frozen=True)
class Evidence:
    """What was read from all of one job's files of one format."""

    format: str
    operations: Operations
    streams: Sequence[Stream]
    #: The ranks that left anything, even with no operation.
    ranks: Mapping[int, RankState]
    #: None unless the source states it.
    world_size: int | None = None
    #: The job had at least this many ranks, by lines that do not state its size.
    least_world_size: int = 0
    files: int = 0
    #: Lines or entries of this format that could not be read.
    skipped_lines: int = 0
    #: The writer leaves calls out on purpose, so gaps in the sequence are no loss.
    thinned: bool = False
    warnings: Sequence[str] = field(default_factory=tuple)
    #: The verdict on a recording's steps, which a report of it shares.
    pace: Pace | None = None

    @cached_property
    def rank_of_stream(self) -> NDArray[np.int32]:
        return np.array([stream.rank for stream in self.streams], dtype=np.int32)

    @cached_property
    def rank_of_row(self) -> NDArray[np.int32]:
        return self.rank_of_stream[self.operations.stream]

    def rows_of_rank(self, rank: int) -> slice:
        """Return the slice of `operations` that holds a rank's calls."""
        return slice(*np.searchsorted(self.rank_of_row, np.array([rank, rank + 1], np.int32)))

    def rows_of_stream(self, stream: int) -> NDArray[np.intp]:
        """Return the rows of `operations` that hold a stream's calls, in order of issue."""
        order, bounds = self._by_stream
        return order[bounds[stream] : bounds[stream + 1]]

    @cached_property
    def _by_stream(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        counts = np.bincount(self.operations.stream, minlength=len(self.streams))
        order = np.argsort(self.operations.stream, kind="stable")
        return order, np.concatenate([[0], np.cumsum(counts)])
