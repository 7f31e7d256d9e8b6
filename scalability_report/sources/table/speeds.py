"""Read a row's speed columns, and choose the one that its run is measured by."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import linear_regression

from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.training import Training
from scalability_report.model import RATES, Basis
from scalability_report.sources import units
from scalability_report.sources.table import cells
from scalability_report.sources.table.cells import CellError, DoubtError
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import SPEEDS, ColumnHeader
from scalability_report.sources.table.jobs import read_size
from scalability_report.sources.table.layout import TableLayout
from scalability_report.sources.table.row import Row, RowError
from scalability_report.sources.table.stated import column_flag

_TIMES: dict[str | None, Basis] = {
    "epoch_time": "epoch",
    "time": "epoch",
    "step_time": "step",
    "time_to_target": "run",
}
_RATE_UNIT = re.compile(
    r"(?:([km])\b\s*)?(?:[a-z]*\s*(?:/|per )\s*(\w+)(?:\s*(?:/|per )\s*\w+)?|fps|[gtp]flops)?"
)
#: No GPU does more FLOP/s than this, which is a GB200's dense peak in FP8.
_MAX_GPU_FLOPS_PER_S = 5e15
#: A whole job's FLOP/s grow with about the first power of its size, and one GPU's do not grow.
_GROWTH_OF_A_TOTAL = 0.25
#: Columns of one figure may differ by this share beyond their rounding, as a mean and a median do.
AGREEMENT = 0.05


@dataclass(frozen=True)
class Speed:
    """One cell's speed, as the whole job's time for an epoch, step, sample, token or FLOP."""

    header: ColumnHeader
    basis: Basis
    time_s: float
    #: The share of the value that the cell's last digit stands for.
    rounding: float

    @property
    def meaning(self) -> str | None:
        return self.header.meaning


class SpeedReader:
    """Reads the speeds of a table's rows."""

    def __init__(self, layout: TableLayout, rows: Sequence[Row]) -> None:
        self._columns = [_with_scope(header, rows) for header in layout.having(*SPEEDS)]

    def read(self, row: Row) -> list[Speed]:
        """Return a speed for each of the row's speed columns that has a value."""
        filled = [header for header in self._columns if row.has(header)]
        # Beside a better column, a slow rate may be rounded to 0, and a bare “time” may be a date.
        filled = [h for h in filled if h.meaning != "time_to_target"] or filled
        telling = [h for h in filled if h.meaning != "time" and re.search("[1-9]", row.text(h))]
        return [_speed(row, header) for header in telling or filled[:1]]


def most_precise(speeds: Sequence[Speed], basis: Basis) -> Speed | None:
    return min((s for s in speeds if s.basis == basis), key=lambda s: s.rounding, default=None)


def choose_speed(row: Row, speeds: Sequence[Speed], facts: JobFacts, training: Training) -> Speed:
    """Return the speed to measure a run by: one whose work is known, with the most digits."""
    order: list[Basis] = ["epoch", "token", "sample", "flop", "step", "run"]
    if row.layout.is_summary:
        if row.has("scaling") or not row.has("speedup"):  # A throughput has no kind of scaling.
            order.insert(1, "step")
        elif row.has("sample_energy"):
            order.insert(1, "sample")
        order.sort(key=lambda basis: basis != row.text("basis"))
    elif facts.global_batch_size or training.tokens_per_step:
        order.insert(1, "step")
    chosen = next(speed for basis in order if (speed := most_precise(speeds, basis)))
    if row.layout.is_summary:
        return chosen
    # How much of each kind of work makes one step or, failing that, one sample.
    work: dict[Basis, float | None] = {"sample": 1, "token": training.sequence_length}
    if facts.global_batch_size or training.tokens_per_step:
        work = {"step": 1, "sample": facts.global_batch_size, "token": training.tokens_per_step}
    best = chosen
    for other in speeds:
        own, theirs = (work.get(speed.basis) for speed in (chosen, other))
        if other.basis == chosen.basis:
            own = theirs = 1
        if not (own and theirs):
            continue
        time_s = other.time_s * theirs / own
        gap, rounding = abs(time_s / chosen.time_s - 1), chosen.rounding + other.rounding
        if gap > rounding + AGREEMENT:
            row.note(
                f"In some rows, “{other.header.text}” does not agree with “{chosen.header.text}”, "
                "which is used. Check their units, the batch and the sequence length. To use the "
                f"other, add {column_flag('ignore', chosen.header.text)}."
            )
        elif gap <= rounding / 2 and other.rounding < best.rounding:
            best = replace(chosen, time_s=time_s, rounding=other.rounding)
    return best


def _with_scope(header: ColumnHeader, rows: Sequence[Row]) -> ColumnHeader:
    """Return the header, settling whether FLOP/s are one GPU's: tables rarely say."""
    says = header.per_worker or re.search("(?i)total|aggregate|node", header.says)
    filled = [row for row in rows if row.has(header)]
    if says or not filled or filled[0].layout.is_summary:
        return header
    units_given = (f"{header.says} {row.text(header)}" for row in filled)
    if not all(units.flops_in(text) and not units.is_per_worker(text) for text in units_given):
        return header
    rates, log_sizes = [], []
    for row in filled:
        with contextlib.suppress(RowError):  # The row is excluded when it is read.
            rate, size = 1 / _speed(row, header).time_s, read_size(row)[0]
            rates.append(rate)
            log_sizes.append(math.log(size))
    is_total = max(rates, default=0) > _MAX_GPU_FLOPS_PER_S or (
        len(set(log_sizes)) > 1
        and linear_regression(log_sizes, [*map(math.log, rates)]).slope > _GROWTH_OF_A_TOTAL
    )
    whose, word = ("the whole job's", "per GPU") if is_total else ("one GPU's", "total")
    filled[0].note(
        f"“{header.text}” is read as {whose}, judging by its values. If that is wrong, add "
        f"{column_flag(f'{header.says} {word}', header.text)}."
    )
    return replace(header, per_worker=not is_total)


def _speed(row: Row, header: ColumnHeader) -> Speed:
    meaning, text = header.meaning, row.text(header)
    per_step = re.search(r"s ?/ ?(it|step)", text)
    is_time = meaning in _TIMES or meaning == "sample_time" or per_step
    unit = f"{header.says} {re.sub(r'^[^a-zA-Z]*', '', text)}"
    basis = _TIMES.get(meaning, "token" if units.counts_tokens(unit) else "sample")
    if meaning == "time" and row.layout.is_summary:  # It is the summary's run_time_s.
        meaning, basis = "time_to_target", "run"
    elif (
        meaning == "step_rate" or units.counts_steps(text) or (per_step and meaning != "epoch_time")
    ):
        basis = "step"
    elif flops := units.flops_in(unit):
        basis, header = "flop", replace(header, factor=flops * (header.factor or 1))

    def parse(cell: Cell) -> float:
        value = cells.seconds(cell, row.mark, header) if is_time else _rate(row, header, cell)
        shown = value / RATES[basis][0] if basis in RATES else value
        if not 1 / cells.MAX_VALUE < shown < cells.MAX_VALUE:
            raise CellError("must be above 0. Correct it, or leave the cell empty")
        return value if is_time else 1 / value

    time_s = row.read(header, parse) or 0
    if meaning == "time" and (epochs := row.count("epochs")):
        row.note(f"“{header.text}” is divided by the number of epochs.")
        time_s /= epochs
    elif meaning == "time":
        row.note(
            f"The column “{header.text}” is read as the time of an epoch. If it is that of a step, "
            f"add {column_flag('step_time', header.text)}."
        )
    if meaning in _TIMES and header.factor is None and row.is_bare(header):
        row.note_seconds(header)
    return Speed(header, basis, time_s, cells.rounding(row.cell(header), row.mark))


def _rate(row: Row, header: ColumnHeader, cell: Cell) -> float:
    """Return the throughput in a cell as that of the whole job, per second."""
    value, unit = cells.quantity(cell, row.mark)
    match = _RATE_UNIT.fullmatch(unit)
    if match is None or (match[2] and match[2] not in units.SECONDS):
        raise CellError(f"has the unit “{unit}”, which is not a rate such as samples/s")
    factor = header.factor or 1
    if match[2]:
        factor = (units.flops_in(unit) or 1) / units.SECONDS[match[2]]
    size, in_nodes = read_size(row)
    workers = size if header.per_worker or units.is_per_worker(unit) else 1
    if units.is_per_node(header.says) or units.is_per_node(unit):
        nodes = size if in_nodes else row.count("nodes")
        if nodes is None:
            raise DoubtError("is per node, so the table needs a column “nodes”, or --set nodes=N")
        workers = nodes
    return value * units.MULTIPLES.get(match[1], 1) * factor * workers
