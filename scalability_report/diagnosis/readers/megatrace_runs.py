"""Put Megatrace's rows in order of issue, once each, and keep only the job's latest run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from numpy.typing import NDArray

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import counted, listing
from scalability_report.diagnosis.evidence import RECV, SEND
from scalability_report.diagnosis.readers.scanning import ColumnArrays, Rows, rows_by_value

#: No process ends and starts again sooner.
_RESTART_NS: Final = 10**9
#: Ranks further apart than this did not run together, or do not share a clock.
_APART_NS: Final = 60 * 10**9
#: A run that opens with the same calls as the one before is the same script, started again.
_OPENING: Final = 16


def latest_run(table: ColumnArrays, paths: Sequence[Path], warnings: list[str]) -> tuple[Rows, int]:
    """Return the rows of the latest run, ordered by rank, and how many were dropped as torn."""
    time = table["time_ns"]
    kept: dict[int, Rows] = {}
    restarted, copied = [], []
    torn = 0
    for rank, every in rows_by_value(table["rank"]).items():
        rows = _without_torn(table, every)
        torn += len(every) - len(rows)
        rows, copies = _in_order(table, rows, rank, paths)
        if copies:
            copied.append(rank)
        if start := _last_restart(table, rows):
            restarted.append(rank)
        kept[rank] = rows[start:]
    if copied:
        warnings.append(f"Calls of {_ranks(copied)} are in several files, and were counted once.")
    spans = {rank: (int(time[rows].min()), int(time[rows].max())) for rank, rows in kept.items()}
    if restarted:
        warnings.append(
            f"The logs hold several runs of {_ranks(restarted)}. Only the latest was read."
        )
        start_ns = min(spans[rank][0] for rank in restarted)
        stale = [rank for rank, (_, end) in spans.items() if end < start_ns]
        spans = {rank: span for rank, span in spans.items() if span[1] >= start_ns}
    else:
        stale = []
    if stale := sorted(stale + _left_over(spans, kept, table, warnings)):
        warnings.append(
            f"The logs of {_ranks(stale)} end before the others begin, "
            "and were left out as an earlier run's."
        )
    for rank in stale:
        del kept[rank]
    return np.concatenate(list(kept.values())), torn


def _ranks(ranks: Sequence[int]) -> str:
    return f"{counted(len(ranks), 'rank')} ({listing(ranks)})"


def _without_torn(table: ColumnArrays, rows: Rows) -> Rows:
    """Return the rows without those whose opCount has lost digits, and so is below the last."""
    suspects = table["torn"][rows]
    if not suspects.any():
        return rows
    keep = np.ones(len(rows), bool)
    count, time = table["sequence"][rows], table["time_ns"][rows]
    for same in rows_by_value(table["stream"][rows]).values():
        same = same[np.argsort(time[same], kind="stable")]
        keep[same] = ~suspects[same] | (count[same] >= np.maximum.accumulate(count[same]))
    return rows[keep]


def _in_order(
    table: ColumnArrays, rows: Rows, rank: int, paths: Sequence[Path]
) -> tuple[Rows, bool]:
    """Return a rank's rows in order of issue, once each, and whether files repeat each other."""
    file = table["file"]
    one_file = file[rows[0]] == file[rows[-1]]
    if one_file and (np.diff(table["time_ns"][rows]) > 0).all():
        return rows, False
    keys = [table[name][rows] for name in ("size", "operation", "stream", "sequence", "time_ns")]
    order = np.lexsort(keys)
    ordered = rows[order]
    equal = np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys])
    # On a coarse clock, grouped sends to two peers are equal lines, one after the other.
    transfer = np.isin(table["operation"][ordered[1:]], (SEND, RECV))
    repeat = equal & ~(transfer & (np.diff(order) == 1) & (np.diff(table["save"][ordered]) == 0))
    copies = equal & (np.diff(file[ordered]) != 0)
    if not one_file:
        copying = set(file[ordered[1:][copies]].tolist())
        _refuse_rivals(table, rows[~np.isin(file[rows], list(copying))], rank, paths)
        # A copy's twin lines go with the rest of it.
        first = np.maximum.accumulate(np.where(equal, 0, np.arange(1, len(rows))))
        repeat |= file[ordered[1:]] != file[ordered[first]]
    written = np.sort(ordered[np.concatenate([[True], ~repeat])])
    timed = written[np.argsort(table["time_ns"][written], kind="stable")]
    # When the host's clock is set back, the file has the true order and the times do not.
    if one_file and _falls(table, written) < _falls(table, timed):
        set_back = (np.diff(table["save"][written]) >= 0).all()
        return (written if set_back else timed), False
    return timed, bool(copies.any())


def _refuse_rivals(table: ColumnArrays, rows: Rows, rank: int, paths: Sequence[Path]) -> None:
    """Raise InputError if two files hold different calls of one rank at the same time."""
    time = table["time_ns"][rows]
    parts = rows_by_value(table["file"][rows])
    spans = sorted((time[part].min(), time[part].max(), file) for file, part in parts.items())
    for (_, end, one), (start, _, other) in itertools.pairwise(spans):
        if start < end:
            raise InputError(
                f"{paths[one]} and {paths[other]} hold different calls of rank {rank} at the same "
                "time, so they are of two jobs. Give one job's logs."
            )


def _links(table: ColumnArrays, rows: Rows) -> tuple[Rows, Rows, NDArray[np.int64]]:
    """Return the positions of successive calls on a stream, and opCount's step between them."""
    stream = table["stream"][rows]
    order = np.argsort(stream, kind="stable")
    same = np.diff(stream[order]) == 0
    return order[:-1][same], order[1:][same], np.diff(table["sequence"][rows[order]])[same]


def _falls(table: ColumnArrays, rows: Rows) -> int:
    """Count how often opCount goes down, with the rows in this order."""
    return int(np.count_nonzero(_links(table, rows)[2] < 0))


def _last_restart(table: ColumnArrays, rows: Rows) -> int:
    """Return the position in `rows` at which the last process begins, or 0 if there is only one.

    A restart shows as a pause that no counter runs across.
    """
    save, file = table["save"][rows], table["file"][rows]
    pauses = (np.diff(table["time_ns"][rows]) >= _RESTART_NS) & (np.diff(save) <= 0)
    pauses |= (np.diff(file) != 0) & (np.diff(save) < 0)
    if not pauses.any():
        return 0
    before, after, step = _links(table, rows)

    def crossed(which: NDArray[np.bool_]) -> NDArray[np.bool_]:
        opened = np.bincount(before[which], minlength=len(rows))
        return np.cumsum(opened - np.bincount(after[which], minlength=len(rows)))[:-1] > 0

    pauses &= ~crossed((step > 0) & (save[after] >= save[before]))
    certain = pauses & ((np.diff(save) < 0) | (np.diff(file) != 0))
    start = int(np.flatnonzero(certain)[-1]) + 1 if certain.any() else 0
    fallen = crossed((step < 0) & (before >= start))
    calls = [table[name][rows] for name in ("sequence", "operation", "size")]
    for at in np.flatnonzero(pauses) + 1:
        again = at >= start + _OPENING and all(
            np.array_equal(column[start : start + _OPENING], column[at : at + _OPENING])
            for column in calls
        )
        if at > start and (again or fallen[at - 1]):
            start = int(at)
            fallen = crossed((step < 0) & (before >= start))
    return start


def _left_over(
    spans: Mapping[int, tuple[int, int]],
    kept: Mapping[int, Rows],
    table: ColumnArrays,
    warnings: list[str],
) -> list[int]:
    """Return the ranks whose logs are left over from an earlier run.

    A new run overwrites only the files of the ranks that it starts.
    """
    periods: list[tuple[int, int, list[int]]] = []
    for rank, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if periods and start <= periods[-1][1] + _APART_NS:
            first, last, ranks = periods.pop()
            ranks.append(rank)
            periods.append((first, max(last, end), ranks))
        else:
            periods.append((start, end, [rank]))
    *earlier, (latest_start, latest_end, latest) = periods

    def last_calls(ranks: Sequence[int]) -> set[tuple[int, int, int]]:
        own = [kept[rank] for rank in ranks]
        lasts = [
            rows[part[-1]] for rows in own for part in rows_by_value(table["stream"][rows]).values()
        ]
        columns = (table[name][lasts].tolist() for name in ("sequence", "operation", "size"))
        # The first calls are the same in every run.
        return {call for call in zip(*columns, strict=True) if call[0] >= _OPENING}

    endings = last_calls(latest) if earlier else set()
    stale, shifted = [], []
    for start, end, ranks in earlier:
        lengths = (end - start, latest_end - latest_start)
        # Hosts whose clocks disagree still log for equally long, or up to the same call.
        equally_long = max(lengths) - min(lengths) <= max(lengths) // 4 + _RESTART_NS
        if equally_long or not endings.isdisjoint(last_calls(ranks)):
            shifted += ranks
        else:
            stale += ranks
    if shifted:
        most_s = (latest_start - min(spans[rank][0] for rank in shifted)) / 1e9
        warnings.append(
            f"The logs of {_ranks(sorted(shifted))} begin up to {most_s:,.0f} s before the others. "
            "That was taken for a clock offset; if they are an earlier run's, remove them."
        )
    return stale
