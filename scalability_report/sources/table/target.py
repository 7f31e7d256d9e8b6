"""Read how long a row's run took to reach its target, and where its wall time went."""

from __future__ import annotations

import contextlib
import re

from scalability_profiling.shared.job.quality import Quality, Score
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.sources.table import cells
from scalability_report.sources.table.cells import CellError
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.row import Row, RowError


def missed_target(row: Row) -> bool:
    """Return whether the row's run ended before its target, which MLPerf calls aborted."""
    said = re.search(r"(?i)abort|not (reached|converged)|diverged", row.text("status"))
    return bool(said) and not {"time_to_target", "samples_to_target"}.isdisjoint(row.columns)


def read_scores(row: Row) -> dict[str, tuple[Score, ...]]:
    """Return the figures in an epoch's row that no other field holds. They have no time yet."""
    scores: dict[str, tuple[Score, ...]] = {}
    for header in row.layout.having(None) if "epoch" in row.columns else ():
        with contextlib.suppress(CellError):
            scores[header.text] = (Score(cells.quantity(row.cell(header), row.mark)[0]),)
    return scores


def read_quality(row: Row) -> Quality:
    """Return what reaching the target took, as far as the row says."""
    if missed_target(row):
        return Quality(has_target=True)
    time_s = _duration_s(row, "time_to_target") or None
    samples = row.read("samples_to_target", lambda cell: cells.amount(cell, row.mark, None))
    if time_s is None and samples is None:
        return Quality()
    return Quality(has_target=True, time_to_target_s=time_s, samples_to_target=samples)


def read_wall(row: Row) -> WallTime | None:
    """Return the wall time's parts. The time to train includes evaluation, and not start-up."""
    total_s = None if row.layout.is_summary else _duration_s(row, "time_to_target")
    if not total_s or not (row.has("startup_time") or row.has("eval_time")):
        return None
    startup_s, validation_s = _duration_s(row, "startup_time"), _duration_s(row, "eval_time")
    if validation_s is None:
        return WallTime(startup=startup_s, other=total_s)
    if validation_s >= total_s:
        raise row.error(row.columns["eval_time"], "is not less than the time to train")
    return WallTime(startup=startup_s, training=total_s - validation_s, validation=validation_s)


def read_time_tried(row: Row) -> WallTime | None:
    """Return for how long a run trained before it was given up, if the row says."""
    with contextlib.suppress(RowError):
        return WallTime(other=_duration_s(row, "time_to_target"))
    return None


def _duration_s(row: Row, meaning: str) -> float | None:
    def parse(cell: Cell) -> float:
        header = row.columns[meaning]
        if header.factor is None and row.is_bare(header):
            row.note_seconds(header)
        time_s = cells.seconds(cell, row.mark, header)
        if not 0 <= time_s < cells.MAX_VALUE:
            raise CellError("must be 0 or more")
        return time_s

    return row.read(meaning, parse)
