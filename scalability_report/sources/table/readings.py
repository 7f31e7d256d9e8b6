"""Read what a row's GPUs showed: their energy, utilisation and memory."""

from __future__ import annotations

import re

from scalability_profiling.shared.job.memory import Memory
from scalability_report.model import RATES, UNITS, Basis
from scalability_report.sources.table import cells
from scalability_report.sources.table.cells import CellError, DoubtError
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.stated import column_flag
from scalability_report.sources.units import BYTES, WATT_HOURS


def read_energy_wh(row: Row, basis: Basis) -> float | None:
    """Return the energy of all GPUs in one epoch, step, sample, token, FLOP or run."""
    if basis in RATES and row.has(f"{basis}_energy"):
        return (row.read(f"{basis}_energy", row.plain) or 0) / UNITS[basis][0]
    meaning = f"{basis}_energy" if row.has(f"{basis}_energy") else "energy"
    if not row.has(meaning):
        return None
    header = row.columns[meaning]
    per_epoch = "epoch" in header.says.casefold()
    if (
        basis != "run"
        and meaning == "energy"
        and row.has("time_to_target")
        and not per_epoch
        and not row.layout.is_summary
    ):
        row.note(f"The column “{header.text}” is left out, since it may be a whole run's energy.")
        return None
    if basis in RATES or (basis != "epoch" and per_epoch and meaning == "energy"):
        row.note(f"The column “{header.text}” is left out where there is no epoch time.")
        return None
    if meaning == "energy" and not per_epoch and header.text != "energy_wh":
        whose = "the nodes'" if re.search("(?i)node|system", header.says) else "GPUs'"
        row.note(f"The column “{header.text}” is read as all {whose} energy in one {basis}.")

    def parse(cell: Cell) -> float:
        if header.factor is None and row.is_bare(meaning):
            row.note(f"The column “{header.text}” names no unit, and is read as Wh.")
        value = cells.measure(cell, row.mark, WATT_HOURS, header.factor or 1)
        if value <= 0:
            raise CellError("must be above 0. Leave the cell empty if it was not measured")
        return value

    return row.read(meaning, parse)


def read_utilization_pct(row: Row) -> float | None:
    def parse(cell: Cell) -> float:
        value = cells.measure(cell, row.mark, {"%": 1}, 1)
        in_percent = re.search("%|pct|percent", f"{row.columns['utilization'].says}{cell}")
        text = row.columns["utilization"].text
        if 0 < value <= 1 and not in_percent:
            raise DoubtError(
                "may be a fraction or a percentage. If it is in %, add "
                f"{column_flag('utilization_pct', text)}; otherwise {column_flag('ignore', text)}"
            )
        if not 0 <= value <= 100:
            raise CellError("must be from 0 to 100 %")
        return value

    return row.read("utilization", parse)


def read_memory(row: Row, on_gpu: bool) -> Memory:
    """Return the peak memory of one GPU. Of several columns, the highest counts."""
    peaks = []
    for header in filter(row.has, row.layout.having("memory")):
        # A share of the capacity may follow, as in “39.4GiB(41.5%)”.
        cell = re.sub(r"\s*\(.*%\)$", "", str(row.cell(header)))

        def parse(_: Cell, cell: str = cell, factor: float | None = header.factor) -> float:
            value = cells.measure(cell, row.mark, BYTES, factor or 0)
            if value < 0:
                raise CellError("must be 0 or more")
            return value

        peaks.append(row.read(header, parse) or 0)
        if unit := re.search(r"(?i)(?<![a-z])([gm])b\b", f"{header.text} {cell}"):
            letter = unit[1].upper()
            row.note(
                f"In “{header.text}”, {letter}B is read as {letter}iB, as GPU tools count them."
            )
    peak, free_gib = max(peaks, default=0) or None, row.read("headroom", row.plain)
    capacity = peak + free_gib * BYTES["gib"] if peak and free_gib is not None else None
    return Memory(peak, capacity, on_gpu)
