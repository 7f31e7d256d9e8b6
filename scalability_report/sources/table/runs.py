"""Turn a table's rows into the runs of a study."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import replace
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.wording import listing
from scalability_report.model import (
    MAX_WORLD_SIZE,
    UNNAMED,
    Basis,
    Exclusion,
    Measurement,
    Records,
    Run,
    Scaling,
    assemble,
)
from scalability_report.sources.table import cells
from scalability_report.sources.table.cells import CellError
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import SIZES, SPEEDS, ColumnHeader
from scalability_report.sources.table.layout import find_layout
from scalability_report.sources.table.row import Row
from scalability_report.sources.units import (
    SECONDS,
    WATT_HOURS,
    counts_steps,
    is_per_node,
    is_per_worker,
)

_BASES: dict[str, Basis] = {"epoch_time": "epoch", "time": "epoch", "step_time": "step"}
_SETTINGS = ("strategy", "workload", "batch_size", "global_batch_size", "dataset_size", "gpu_model")
_FAILURE = re.compile(r"fail|kill|crash|error|oom|time.?out|cancel|abort|running", re.IGNORECASE)
_RESULT = re.compile(
    r"loss|acc|speed|effic|std|err|dev|ideal|mem|power|energy|cost|hours|time", re.I
)
_TOTALS = re.compile(r"(grand |sub)?totals?|sum|mean|average|avg|median", re.IGNORECASE)


def read_table(path: Path, title: str | None, sheet: str | None, decimal: str | None) -> Records:
    """Read a CSV or .xlsx table, and return its runs with notes on how it was understood."""
    layout = find_layout(path, sheet, decimal)
    found: list[Run | Exclusion] = []
    notes: dict[str, None] = {}
    above: dict[str, Cell] = {}
    spellings: dict[str, str] = {}
    for number, values in layout.rows:
        row = _RunRow(layout, number, values, notes)
        if row.is_remark():
            found.append(Exclusion(row.name, f"it is no measurement (“{row.first_text:.60}”)"))
            continue
        row.fill_down(above)
        typed = row.strategy()
        folded = " ".join(unicodedata.normalize("NFKC", typed).casefold().rstrip(".").split())
        strategy = spellings.setdefault(folded, typed)
        if strategy != typed:
            row.note(f"“{typed}” is read as the strategy “{strategy}”.")
        found.append(row.to_run(strategy))
    if not found:
        raise InputError(f"{layout.where} has a header and no rows. Add a row for each run.")
    if "epoch" in layout.columns:
        found = _join_epochs(found)
    unused = [header.text for header in layout.headers if header.text and header.meaning is None]
    if unused and "baseline" not in layout.columns:
        notes[f"These columns are not used: {listing(unused, 12)}."] = None
    if layout.comma_assumed:
        notes["Commas are read as decimal marks; --decimal . reads them as thousands."] = None
    records = assemble(title or path.stem, path.name, found)
    return replace(records, notes=tuple(notes), files=(path.resolve(),))


class _RunRow(Row):
    """A row, read as one run."""

    def is_remark(self) -> bool:
        """Return whether the row is a comment, a footnote or a total."""
        filled = [value for value in self.values if value != ""]
        if self.first_text.startswith("#") or _TOTALS.fullmatch(self.first_text.rstrip(":")):
            return True
        texts = [str(self.cell(meaning)) for meaning in (*SIZES, *SPEEDS)]
        worded = len(filled) <= 2 and not any(re.match(r"[-+.]?\d", text) for text in texts)
        return worded and bool(re.search(r"[:.] |\w \w+ \w", " ".join(map(str, filled))))

    def fill_down(self, above: dict[str, Cell]) -> None:
        """Fill empty settings from above, since a merged cell is saved in its first row only.

        `above` holds the last value of each setting, and is updated.
        """
        for meaning in () if "baseline" in self.columns else _SETTINGS:
            if self.cell(meaning) != "":
                above[meaning] = self.cell(meaning)
            elif meaning in above:
                header = self.columns[meaning]
                self.values += [""] * (header.index + 1 - len(self.values))
                self.values[header.index] = above[meaning]
                self.note(f"An empty “{header.text}” is read as that of the row above.")

    def strategy(self) -> str:
        if "strategy" in self.columns and not self.text("strategy"):
            raise self.error(self.columns["strategy"], "is empty. Name the row's strategy")
        return self.text("strategy") or UNNAMED

    def to_run(self, strategy: str) -> Run | Exclusion:
        if any(value != "" for value in self.values[len(self.layout.headers) :]):
            raise InputError(
                f"{self.layout.where}, {self.name} has more cells than the header. If a number "
                "has a decimal comma, put it in quotes or separate with semicolons."
            )
        size, in_nodes = self._size()
        speed = next((m for m in SPEEDS if self.has(m)), None)
        if speed is None:
            header = next(self.columns[meaning] for meaning in SPEEDS if meaning in self.columns)
            reason = f"its “{header.text}” is {self.text(header.meaning) or 'empty'}"
            return Exclusion(self.name, reason, kind="failed").at(strategy, size)
        if _FAILURE.search(self.text("status")):
            reason = f"its status is {self.text('status'):.40}"
            return Exclusion(self.name, reason, kind="unfinished").at(strategy, size)
        by_step = (
            speed == "step_rate"
            or counts_steps(self.text(speed))
            or (speed != "epoch_time" and bool(re.search(r"s ?/ ?(it|step)", self.text(speed))))
        )
        basis = "step" if by_step else _BASES.get(speed, "sample")
        facts = self._facts(size, in_nodes)
        time_s = self._time_s(speed, size)
        if speed == "time" and (epochs := self.count("epochs")):
            self.note(f"“{self.columns[speed].text}” is divided by the number of epochs.")
            time_s /= epochs
        measurement = Measurement(
            time_s,
            number=self.read("epoch", lambda cell: int(cells.quantity(cell, ".")[0])) or 0,
            step_time_s=self._time_s("step_time", size) if self.has("step_time") else None,
            energy_wh=self._energy_wh(basis),
            utilization_pct=self._utilization_pct(),
            scaled_up=self.flag("scaled_up"),
        )
        scaling: dict[str, Scaling] = {"strong": "strong", "weak": "weak"}
        return Run(
            name=self.name,
            run_id=self.text("repeat"),
            strategy=strategy,
            world_size=size,
            source="table",
            basis=basis,
            settled=measurement,
            facts=facts,
            in_nodes=in_nodes,
            workload=self.text("workload"),
            scaling=scaling.get(self.text("scaling").casefold()),
            repeats=self.count("runs") or 1,
            time_std_s=self.read(f"{basis}_time_std", self.plain) if self.has("runs") else None,
            params={
                header.text: str(value)
                for header, value in zip(self.layout.headers, self.values, strict=False)
                if _is_setting(header, value) and "baseline" not in self.columns
            },
            computation_fraction=self.read("computation_fraction", self.fraction),
            computation_vs_other=self.read("computation_vs_other", self.fraction),
            energy_estimated=self.flag("energy_estimated"),
            energy_reason="the table does not give it",
            profile_reason="the table does not give it",
        )

    def _size(self) -> tuple[int, bool]:
        """Return the row's size, and whether it counts nodes."""
        given = [meaning for meaning in SIZES if meaning in self.columns]
        meaning = next((meaning for meaning in given if self.has(meaning)), given[0])
        size = self.count(meaning)
        if size is None:
            raise self.error(self.columns[meaning], "gives no size. Enter the number of workers")
        nodes, each = self.count("nodes"), self.count("gpus_per_node")
        if meaning == "gpus" and nodes and size % nodes:
            raise self.error(
                self.columns[meaning],
                f"does not divide among {nodes} nodes. If it is per node, name it “GPUs per node”",
            )
        size *= (each or 1) if meaning == "nodes" else 1
        if size > MAX_WORLD_SIZE:
            raise self.error(self.columns[meaning], f"is over the limit of {MAX_WORLD_SIZE:,}")
        if in_nodes := meaning == "nodes" and not each:
            if len(given) > 1 or "gpus_per_node" in self.columns:
                raise self.error(self.columns[meaning], "is the row's only size. Add its GPUs")
            self.note(
                "The table counts nodes, so a worker is a node. Add a column “GPUs per node” to "
                "get GPU-hours; without it, --assume-watts is a node's power."
            )
        if meaning == "gpus" and self.has("workers") and self.count("workers") != size:
            self.note(
                f"The size is read from “{self.columns[meaning].text}”, not from the workers."
            )
        return size, in_nodes or self.text("size_unit") == "node"

    def _facts(self, size: int, in_nodes: bool) -> JobFacts:
        batch_size, total = self.count("batch_size"), self.count("global_batch_size")
        if batch_size and not total and self.columns["batch_size"].per_worker:
            total = batch_size * size
        no_gpus = self.has("world_size") and self.cell("gpus") in ("0", 0.0)
        return JobFacts(
            nodes=self.count("nodes"),
            gpus=0 if no_gpus else None if in_nodes else self.count("gpus"),
            gpu_model=self.text("gpu_model") or None,
            batch_size=batch_size,
            global_batch_size=total,
            dataset_size=self.count("dataset_size"),
        )

    def _time_s(self, meaning: str, size: int) -> float:
        header = self.columns[meaning]
        per_step = re.search(r"s ?/ ?(it|step)", self.text(meaning))
        is_time = meaning in _BASES or meaning == "sample_time" or per_step
        nodes = size if self._size()[1] else self.count("nodes")

        def parse(cell: Cell) -> float:
            if is_time:
                value = cells.seconds(cell, self.mark, header)
            else:
                value = _rate(cell, self.mark, header, size, nodes)
            if not 1 / cells.MAX_VALUE < value < cells.MAX_VALUE:
                raise CellError("must be above 0. Correct it, or leave the cell empty")
            return value if is_time else 1 / value

        if meaning == "time" and not self.has("epochs"):
            self.note(f"The column “{header.text}” is read as the time of an epoch.")
        if meaning in _BASES and header.factor is None and self.is_bare(meaning):
            self.note(f"The column “{header.text}” names no unit, and is read as seconds.")
        return self.read(meaning, parse) or 0

    def _energy_wh(self, basis: Basis) -> float | None:
        if basis == "sample" and self.has("sample_energy"):
            return (self.read("sample_energy", self.plain) or 0) / 1e6
        meaning = "step_energy" if basis == "step" and self.has("step_energy") else "energy"
        if not self.has(meaning):
            return None
        header = self.columns[meaning]
        per_epoch = "epoch" in header.text.casefold()
        if basis == "sample" or (basis == "step" and per_epoch and meaning == "energy"):
            self.note(f"The column “{header.text}” is left out where there is no epoch time.")
            return None
        if meaning == "energy" and not per_epoch and header.text != "energy_wh":
            self.note(f"The column “{header.text}” is read as all GPUs' energy in one {basis}.")

        def parse(cell: Cell) -> float:
            if header.factor is None and self.is_bare(meaning):
                self.note(f"The column “{header.text}” names no unit, and is read as Wh.")
            value = cells.measure(cell, self.mark, WATT_HOURS, header.factor or 1)
            if value <= 0:
                raise CellError("must be above 0. Leave the cell empty if it was not measured")
            return value

        return self.read(meaning, parse)

    def _utilization_pct(self) -> float | None:
        def parse(cell: Cell) -> float:
            value = cells.measure(cell, self.mark, {"%": 1}, 1)
            in_percent = re.search("%|pct|percent", f"{self.columns['utilization'].text}{cell}")
            if 0 < value <= 1 and not in_percent:
                raise CellError("may be a fraction or a percentage. Give it in %, and say so")
            if not 0 <= value <= 100:
                raise CellError("must be from 0 to 100 %")
            return value

        return self.read("utilization", parse)


def _rate(
    cell: Cell, mark: str | None, header: ColumnHeader, size: int, nodes: int | None
) -> float:
    """Return the throughput in a cell as that of the whole job, per second."""
    value, unit = cells.quantity(cell, mark)
    match = re.fullmatch(
        r"(?:(k)\b\s*)?(?:[a-z]*\s*(?:/|per )\s*(\w+)(?:\s*(?:/|per )\s*\w+)?|fps)?", unit
    )
    if match is None or (match[2] and match[2] not in SECONDS):
        raise CellError(f"has the unit “{unit}”, which is not a rate such as samples/s")
    per_second = 1 / SECONDS[match[2]] if match[2] else header.factor or 1
    workers = size if header.per_worker or is_per_worker(unit) else 1
    if is_per_node(header.text) or is_per_node(unit):
        if nodes is None:
            raise CellError("is per node, so the table needs a column “nodes”")
        workers = nodes
    return value * (1000 if match[1] else 1) * per_second * workers


def _is_setting(header: ColumnHeader, value: Cell) -> bool:
    """Return whether a cell of an extra column is a setting that tells rows apart, not a result."""
    is_result = _RESULT.search(header.text) or re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*%?", str(value))
    return header.meaning in (None, "other_strategy") and not is_result


def _join_epochs(found: list[Run | Exclusion]) -> list[Run | Exclusion]:
    """Join rows that each hold one epoch into runs.

    Rows with the same settings belong to one run until an epoch number repeats.
    """
    joined: list[Run | Exclusion] = []
    latest: dict[str, tuple[int, Run]] = {}
    for row in found:
        if isinstance(row, Exclusion) or row.basis != "epoch" or row.settled is None:
            joined.append(row)
            continue
        setting = repr((row.strategy, row.world_size, row.workload, row.facts, row.run_id))
        index, run = latest.get(setting, (0, None))
        if run is None or row.settled.number in {epoch.number for epoch in run.epochs}:
            index, run = len(joined), replace(row, name=f"the run from {row.name}", settled=None)
            joined.append(run)
        epochs = sorted((*run.epochs, row.settled), key=lambda epoch: epoch.number)
        joined[index] = run = replace(run, epochs=tuple(epochs))
        latest[setting] = (index, run)
    return joined
