"""A job's raw measurements in memory, as read from a spool or from MLflow."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.info import RankInfo, decode_info
from scalability_profiling.shared.job.tables import Table, count_rows, join
from scalability_profiling.shared.nesting import load_json

#: Work on all ranks takes about this many rows at a time, to bound its memory.
BATCH_ROWS = 2**18

DTYPES: dict[type, Any] = {int: np.int64, float: np.float64, str: object}
#: What a rank raises when a peer vanished. It is then a victim, not the cause.
PEER_LOST = re.compile(
    r"(closed|reset) by (remote )?peer|remote process exited|ncclRemoteError|Broken pipe"
)


@dataclass(frozen=True)
class Rank:
    """One rank's facts and tables."""

    #: Its facts as they are stored, to be written on whole. Read them through `info`.
    stored: dict[str, Any]
    tables: dict[str, Table]

    @cached_property
    def info(self) -> RankInfo:
        return decode_info(self.stored)

    @property
    def number(self) -> int:
        return self.info.rank

    @property
    def status(self) -> str:
        return self.info.status


@dataclass(frozen=True)
class Job:
    """The ranks that left data, in order. There is at least one."""

    ranks: dict[int, Rank]
    #: Where its spool files are, if it was read from them.
    folder: Path | None = None
    #: When rank 0's process ended, or turned to another recording. None if that was not seen.
    exit_ns: int | None = None

    @property
    def info(self) -> RankInfo:
        """The facts of the lowest rank, which speaks for the job."""
        return next(iter(self.ranks.values())).info

    @property
    def world_size(self) -> int:
        return self.info.world_size

    @property
    def format_version(self) -> int:
        """The oldest format that can hold the job."""
        return max(rank.info.format_version for rank in self.ranks.values())

    @property
    def is_from_traces(self) -> bool:
        return self.info.source == schema.FROM_TRACES

    @property
    def has_ended(self) -> bool:
        return all(rank.status != schema.RUNNING for rank in self.ranks.values())

    @property
    def status(self) -> str:
        statuses = {rank.status for rank in self.ranks.values()}
        errors = [r.info.error for r in self.ranks.values() if r.status == schema.FAILED]
        if schema.KILLED in statuses and all(PEER_LOST.search(error or "") for error in errors):
            return schema.KILLED
        if errors:
            return schema.FAILED
        return schema.RUNNING if schema.RUNNING in statuses else schema.FINISHED

    @property
    def absent_ranks(self) -> list[int]:
        return [number for number in range(self.world_size) if number not in self.ranks]

    def merged_with(self, other: Job) -> Job:
        """Return a job with the ranks of both, each from the copy that was recorded further.

        On a tie, this job's copy is kept. From another host a dead rank looks alive for a while, so
        an ending outranks RUNNING.
        """
        ranks = dict(other.ranks)
        for number, rank in self.ranks.items():
            known = ranks.get(number)
            if known is None or _reach(rank) >= _reach(known):
                ranks[number] = rank
        return Job(dict(sorted(ranks.items())), self.folder, self.exit_ns or other.exit_ns)


def _reach(rank: Rank) -> tuple[int, bool]:
    return rank.info.last_record_ns, rank.status != schema.RUNNING


def check_version(version: object) -> None:
    """Raise DamagedRunError unless this is a stored format that this release reads."""
    if str(version) not in map(str, range(1, schema.FORMAT_VERSION + 1)):
        raise DamagedRunError(
            f"it is in format {version}, and this release reads up to {schema.FORMAT_VERSION}; "
            "upgrade scalability-report"
        )


def load_stored(text: bytes | str) -> Any:
    """Parse JSON that a recording holds. Raises ValueError."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):  # It is much faster, but refuses NaN and lone surrogates.
        return load_json(text)


def make_table(name: str, columns: Mapping[str, Any]) -> Table:
    """Return these columns as a typed table. Raises DamagedRunError if one is missing."""
    missing = [column for column in schema.TABLES[name] if column not in columns]
    if missing:
        raise DamagedRunError(f"its {name} table lacks the column {missing[0]}")
    return {
        column: np.asarray(columns[column], dtype=DTYPES[kind])
        for column, kind in schema.TABLES[name].items()
    }


#: Each table without rows, by its name.
EMPTY = {
    name: make_table(name, dict.fromkeys(columns, ())) for name, columns in schema.TABLES.items()
}


def concatenate(name: str, tables: Sequence[Table]) -> Table:
    """Join tables of this name, one after another. A single table is returned without a copy."""
    if len(tables) < 2:
        return tables[0] if tables else EMPTY[name]
    return make_table(name, join(tables, schema.TABLES[name]))


def batches(ranks: Sequence[Rank], name: str) -> Iterator[slice]:
    """Yield slices of `ranks` that each hold about BATCH_ROWS rows of the table of this name."""
    first = rows = 0
    for end, rank in enumerate(ranks, 1):
        rows += count_rows(rank.tables[name])
        if rows >= BATCH_ROWS or end == len(ranks):
            yield slice(first, end)
            first, rows = end, 0


def shared_facts(facts: dict[str, Any], neighbour: Rank | None) -> dict[str, Any]:
    """Return a rank's facts, with the neighbouring rank's objects for those that are equal."""
    known = neighbour.stored if neighbour else {}
    return {
        sys.intern(key): known[key] if key in known and known[key] == value else value
        for key, value in facts.items()
    }
