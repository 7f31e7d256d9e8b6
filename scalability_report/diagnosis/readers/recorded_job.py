"""Convert a recorded job to evidence."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.calls import groups_on_device
from scalability_profiling.shared.job.data import Job, Rank, make_table
from scalability_profiling.shared.job.info import ProcessGroup
from scalability_profiling.shared.job.pace import pace_of
from scalability_profiling.shared.job.tables import Table, select
from scalability_profiling.shared.schema import decode_members
from scalability_profiling.shared.spool.stacks import own_line, show_frame
from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import (
    COMPLETED,
    MAX_RANKS,
    PENDING,
    RECORDING,
    RECV,
    SEND,
    UNKNOWN,
    Evidence,
    Operations,
    RankState,
    Stream,
)
from scalability_report.diagnosis.readers.recorded_pauses import find_excused

_COLUMNS = tuple(schema.TABLES["collectives"])
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)


def evidence_of(job: Job, warnings: Sequence[str] = ()) -> Evidence:
    """Convert a recorded job to evidence. Raises DamagedRunError if it cannot be diagnosed."""
    if job.is_from_traces:
        raise DamagedRunError("it was made from profiler traces, which `scalability trace` reads")
    if not 0 < job.world_size <= MAX_RANKS:
        raise DamagedRunError(f"its world size is {job.world_size}")
    ranks = list(job.ranks.values())
    tables = [_calls(rank) for rank in ranks]
    streams: list[Stream] = []
    members: dict[str, Sequence[int]] = {}
    parts = []
    for rank, table, excused in zip(ranks, tables, find_excused(ranks, tables), strict=True):
        durations_ns = np.nan_to_num(table["duration_ns"], nan=UNKNOWN).astype(np.int64)
        parts.append(
            {
                "stream": table["group"] + len(streams),
                "sequence": table["sequence"],
                "operation": table["operation"],
                "size": table["size_bytes"],
                "time_ns": table["start_ns"],
                "duration_ns": np.where(excused, UNKNOWN, durations_ns),
                "peer": table["peer"],
                "state": table["state"],
            }
        )
        streams += [_stream(rank, group, members) for group in rank.info.groups]
    operations = Operations.of(**{c: np.concatenate([p[c] for p in parts]) for c in parts[0]})
    pace = pace_of(job)
    timed = sum(int(np.isfinite(table["duration_ns"]).sum()) for table in tables)
    kept = int((operations.duration_ns >= 0).sum())
    return Evidence(
        RECORDING,
        operations,
        streams,
        {rank.number: _state(rank) for rank in ranks},
        world_size=job.world_size,
        files=len(ranks),
        skipped_lines=sum(len(rank.info.gaps) for rank in ranks),
        thinned=True,
        warnings=(*warnings, *_cautions(ranks, timed, kept if pace.windows is None else timed)),
        pace=pace,
    )


def _stream(rank: Rank, group: ProcessGroup, known: dict[str, Sequence[int]]) -> Stream:
    """Return a rank's stream for a group. `known` lets all members share one list of ranks."""
    name, text = group.name, group.members
    if text not in known:
        known[text] = decode_members(text)
    description = "" if group.description == "undefined" else group.description
    return Stream(
        rank.number,
        label=f"group {name}",
        # torch can give the same name to groups that have no member in common.
        key=f"group {name} ({text})",
        members=known[text] or None,
        size=group.size,
        description=description,
    )


def _calls(rank: Rank) -> Table:
    """Return a rank's ended, last and unfinished calls, in order of issue and with a `state`."""
    ended = rank.tables["collectives"]
    standing = rank.info.collective_state
    last, unfinished = _table(standing.last), _table(standing.unfinished)
    table = {c: np.concatenate([ended[c], unfinished[c], last[c]]) for c in _COLUMNS}
    identity = _identities(table)
    timed = np.isfinite(table["duration_ns"])
    listed = np.arange(len(timed)) - len(ended["group"])
    pending = np.isin(identity, identity[(listed >= 0) & (listed < len(unfinished["group"]))])
    state = np.select([timed, pending], [COMPLETED, PENDING], UNKNOWN)
    # The table may have left the last call out. On a group whose ends are seen, it is then over.
    if len(unfinished["group"]) < schema.MAX_UNFINISHED:
        over = (listed >= 0) & ~pending & np.isin(table["group"], table["group"][timed])
        state[over] = COMPLETED
    if rank.info.stuck and rank.info.stuck.cause == schema.STUCK_FROZEN:
        # Its last record is from before it froze, and waiting would have freed the interpreter.
        state[state == PENDING] = UNKNOWN
    # An end on a GPU is read only at the rank's next call or step, so such a call may be long over.
    on_device = np.append(groups_on_device(rank), False).take(table["group"], mode="clip")
    state[(state == PENDING) & on_device] = UNKNOWN
    rows = np.unique(identity, return_index=True)[1]
    # The record that named a group may have been lost.
    rows = rows[table["group"][rows] < len(rank.info.groups)]
    # A call can be noted just before its time is.
    starts_ns = np.where(table["start_ns"] < 0, rank.info.last_record_ns, table["start_ns"])
    rows = rows[np.argsort(starts_ns[rows], kind="stable")]
    return select({**table, "start_ns": starts_ns, "state": state}, rows)


def _table(rows: list[list[int]]) -> Table:
    values = np.array(rows, dtype=np.int64).reshape(len(rows), len(_COLUMNS) - 1)
    columns = dict(zip(_COLUMNS, [*values.T, np.full(len(rows), np.nan)], strict=True))
    return make_table("collectives", columns)


def _identities(table: Table) -> NDArray[np.intp]:
    """Return a number for each row, which is equal for the rows of one call."""
    direction = (table["operation"] == SEND) + 2 * (table["operation"] == RECV)
    keys = np.stack([table["sequence"], table["peer"], direction, table["group"]])
    order = np.lexsort(keys)
    identity = np.zeros(len(order), dtype=np.intp)
    identity[order[1:]] = np.cumsum(np.diff(keys[:, order]).any(axis=0))
    return identity


def _state(rank: Rank) -> RankState:
    info, stuck = rank.info, rank.info.stuck
    gave_up = _TIMEOUT.search(info.error or "") and info.collective_state.unfinished
    frames = stuck.stack if stuck else []
    return RankState(
        host=info.host,
        status=rank.status,
        error=info.error,
        timed_out=bool(stuck or gave_up),
        seen_until_ns=max(info.last_record_ns, stuck.time_ns if stuck else 0),
        stack=tuple(map(show_frame, frames)),
        line=own_line(frames, info.watchdog.libraries),
    )


def _cautions(ranks: list[Rank], timed: int, kept: int) -> Iterator[str]:
    """Yield warnings about lost records and calls not recorded or used, and the ranks' notes."""
    if damaged := [rank.number for rank in ranks if rank.info.gaps]:
        yield f"Records were lost from the spool of {named(damaged)}."
    reasons = {rank.info.collectives_reason for rank in ranks} - {None}
    yield from (f"No collectives were recorded: {reason}." for reason in sorted(map(str, reasons)))
    # Notes that differ only in their figures are one matter, told once.
    notes = {"".join(filter(str.isalpha, note)): note for rank in ranks for note in rank.info.notes}
    yield from sorted(notes.values())
    if kept < timed / 2:
        yield (
            f"Of {timed:,} timed calls, {timed - kept:,} say nothing about slow ranks, because "
            "ranks may have waited in them for a named section or for the profiler."
        )
